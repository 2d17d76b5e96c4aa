"""However a job is ended, the steps that it has finished are kept."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from command import steps_of
from hurry import snapshot_every_step
from jobs import until
from kit import caught, scripted
from ranks import run_alone, run_ranks
from small_disk import on_a_small_disk

import waypost


def send(number):
    os.kill(os.getpid(), number)


def kill_once_saved(run):
    until(lambda: steps_of(run), "the finished steps", 30)
    os.killpg(0, signal.SIGKILL)


def evaluate_until_killed(run):
    send(signal.SIGTERM)
    kill_once_saved(run)


def map_until_killed(run):
    """The signal ends the worker too, so its result never comes."""
    pool = multiprocessing.get_context("fork").Pool(1)
    threading.Thread(target=kill_once_saved, args=(run,)).start()
    pool.starmap(os.killpg, [(0, signal.SIGTERM)])


def terminate_twice(_):
    for _ in range(100):
        send(signal.SIGTERM)
        time.sleep(0.2)


def hang_up(_):
    send(signal.SIGHUP)
    time.sleep(30)


@pytest.mark.parametrize(
    ("ending", "number"),
    [
        (evaluate_until_killed, signal.SIGKILL),
        (map_until_killed, signal.SIGKILL),
        (terminate_twice, signal.SIGTERM),
        (hang_up, signal.SIGHUP),
    ],
)
def test_a_lone_process_keeps_them_when_a_signal_ends_it_within_a_step(run, ending, number):
    def work(_):
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it.
        snapshot_every_step()
        with waypost.Checkpointer(run, state := {"x": torch.zeros(3)}) as checkpointer:
            for step in range(1, 9):
                state["x"] += 1
                if step == 5:
                    ending(run)
                checkpointer.maybe_save(step)

    assert run_alone(work, may_die=True).code == -number
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(run)] == [(4, 4)]


def test_a_long_step_that_does_end_after_sigterm_is_saved_too(run):
    def work(_):
        snapshot_every_step()
        with pytest.raises(waypost.Preempted), waypost.Checkpointer(run, {}) as checkpointer:
            for step in checkpointer.steps(9):
                if step == 3:
                    send(signal.SIGTERM)
                    until(lambda: steps_of(run), "the finished steps", 30)

    run_alone(work)
    assert steps_of(run) == [2, 3]


def test_a_sighup_that_is_ignored_stays_ignored(run):
    def work(_):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with waypost.Checkpointer(run, {}) as checkpointer:
            return [send(signal.SIGHUP) or step for step in checkpointer.steps(3)]

    assert run_alone(work) == [1, 2, 3]


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize("how", ["break", "return", "exit"])
def test_a_loop_that_is_left_keeps_them_without_the_unfinished_step(run, ram, monkeypatch, how, has_a_tier):
    def train():
        with waypost.Checkpointer(run, state := {"x": torch.zeros(3)}) as checkpointer:
            for step in checkpointer.steps(9):
                checkpointer.wait()
                state["x"] += 1
                if step == 4 and how == "break":
                    break
                if step == 4:
                    return sys.exit() if how == "exit" else None
        return None

    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    with pytest.raises(SystemExit) if how == "exit" else nullcontext():
        train()
    with waypost.Checkpointer(run, state := {"x": torch.zeros(3)}) as checkpointer:
        assert checkpointer.resume() == state["x"][0] == 3


def test_ranks_save_on_sigterm_although_a_step_holds_the_gil(run):
    def work(rank):
        with pytest.raises(waypost.Preempted), waypost.Checkpointer(run, {}) as checkpointer:
            for step in checkpointer.steps(9):
                if step == 3:
                    send(signal.SIGTERM)
                    time.sleep(0.3)
                    ctypes.PyDLL(None).sleep(3 + rank)
                dist.barrier()

    run_ranks(2, work)
    assert steps_of(run) == [3]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_same", [True, False])
def test_a_signal_in_the_last_step_of_one_loop_stops_the_next(tmp_path, ranks, is_same):
    def work(rank):
        made = []
        with pytest.raises(waypost.Preempted):
            for total in (3, 6):
                if total == 3 or not is_same:
                    checkpointer = waypost.Checkpointer(tmp_path / "run", {})
                for step in checkpointer.steps(total):
                    made.append(step)
                    if (step, rank) == (3, ranks - 1):
                        send(signal.SIGTERM)
                    dist.barrier()
                if not is_same:
                    checkpointer.close()
        return made[-1]

    (last,) = set(run_ranks(ranks, work))
    assert last == steps_of(tmp_path / "run")[-1] and (last == 3 if is_same and ranks == 1 else last < 6)


@pytest.mark.parametrize("form", ["with", "close"])
def test_a_job_that_trains_inside_an_except_block_ends_well(run, ram, form):
    try:
        raise FileNotFoundError("no cache yet")
    except FileNotFoundError:
        checkpointer = waypost.Checkpointer(run, {"x": torch.ones(3)}, local=waypost.Local(ram, every=1))
        if form == "with":
            with checkpointer:
                list(checkpointer.steps(3))
        else:
            for step in (1, 2, 3):
                checkpointer.maybe_save(step)
            checkpointer.close()
    assert steps_of(run) == [3] and not list(ram.rglob("*.safetensors"))
    assert (status := waypost.tools.status(run)).state != "failed" and status.failures == []


def test_a_new_error_inside_an_except_block_still_counts(run):
    try:
        raise FileNotFoundError("no cache yet")
    except FileNotFoundError:
        with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, {}, every=1) as checkpointer:
            for step in checkpointer.steps(5):
                1 / (3 - step)
    assert (status := waypost.tools.status(run)).state == "failed" and "ZeroDivision" in status.failures[0].cause


def steps_made(location, made):
    with waypost.Checkpointer(location, {"x": torch.ones(3)}) as checkpointer:
        made.extend(checkpointer.steps(50))


@pytest.mark.parametrize("has_steps", [False, True])
def test_a_location_on_a_read_only_disk_is_refused_after_the_first_step(tmp_path, has_steps):
    def work():
        if has_steps:
            waypost.save(disk / "runs/a", {"x": torch.ones(3)}, step=7)
        read_only_again = 0x21
        assert ctypes.CDLL(None).mount(None, bytes(disk), None, read_only_again, None) == 0
        kind, text = caught(steps_made, disk / "runs/a", made := [])
        assert (kind, len(made)) == ("StorageError", 1) and "Read-only" in text

    on_a_small_disk(disk := tmp_path / "disk", 4, work)


def test_a_store_that_refuses_writes_is_refused_on_all_ranks(run):
    def refuse(operation, _):
        if operation in ("write", "create", "replace"):
            raise waypost.StorageError("access is denied.", is_outage=False)

    def work(_):
        return *caught(steps_made, scripted(run, refuse, with_journal=True), made := []), made

    for kind, text, made in run_ranks(2, work):
        assert (kind, made) == ("StorageError", [1]) and "access is denied" in text


def test_a_job_that_only_reads_needs_no_right_to_write(run):
    def refuse(operation, _):
        if operation in ("write", "create", "replace"):
            raise waypost.StorageError("access is denied.", is_outage=False)

    waypost.save(run, {}, step=7)
    with waypost.Checkpointer(scripted(run, refuse, with_journal=True), {}) as checkpointer:
        assert checkpointer.resume() == 7


def test_a_metric_that_is_no_number_on_one_rank_is_refused_on_all_at_the_first_step(run):
    def work(rank):
        return caught(waypost.Checkpointer(run, {}).maybe_save, 1, metrics={"accuracy": torch.ones(2) if rank else 0.5})

    assert all(kind and "accuracy" in text for kind, text in run_ranks(2, work))


@pytest.mark.parametrize("options", [{}, {"guard": waypost.Guard()}])
@pytest.mark.parametrize("bad", [torch.ones(2), {"top1": 0.5}, (0.1, 0.2)], ids=["tensor", "dict", "tuple"])
def test_a_bad_metric_at_a_later_step_is_left_out_and_costs_no_save(run, caplog, bad, options):
    with waypost.Checkpointer(run, {}, every=2, **options) as checkpointer:
        for step in range(1, 7):
            checkpointer.maybe_save(step, metrics={"loss": 0.5, "accuracy": bad if step > 2 else 0.25})
    assert [sorted(each.metrics) for each in waypost.checkpoints(run)] == [["accuracy", "loss"], ["loss"], ["loss"]]
    assert caplog.text.count("is left out") == 1


LOADING = """
    import os, signal, time
    import torch, waypost

    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(range(999), num_workers=1, multiprocessing_context="forkserver")
        next(batches := iter(loader))
        with waypost.Checkpointer("run", state := {"seen": 0}) as checkpointer:
            for step in checkpointer.steps(99):
                if step == 3:
                    os.killpg(0, signal.SIGTERM)
                    time.sleep(0.3)
                state["seen"] = [next(batches) for _ in range(5)][-1].item()
"""


def test_sigterm_may_reach_a_loaders_fork_server(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(LOADING))
    options = {"cwd": tmp_path, "start_new_session": True, "capture_output": True, "text": True, "timeout": 120}
    job = subprocess.run([sys.executable, "train.py"], **options)
    assert job.returncode == 75 and "Traceback" not in job.stderr, job.stderr
    assert waypost.checkpoints(tmp_path / "run")[-1].read("seen") == 15
