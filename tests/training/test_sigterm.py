"""SIGTERM, with no option set."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
import torch.distributed as dist
from command import steps_of
from jobs import until
from ranks import run_alone, run_ranks

import waypost
from waypost.cluster import presence


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_it_saves_the_step_and_exits_with_75(run):
    def work(_):  # In a process of its own, where no Checkpointer of another test still has the signal.
        with pytest.raises(SystemExit) as stop, waypost.Checkpointer(run, state := {"n": 0}) as checkpointer:
            for state["n"] in checkpointer.steps(100):
                if state["n"] == 3:
                    terminate()
        return stop.value.code, signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)

    assert run_alone(work) == (75, signal.SIG_DFL, -1) and waypost.checkpoints(run)[-1].read("n") == 3


@pytest.mark.parametrize("is_early", [True, False])
def test_a_handler_of_the_scripts_own_is_left_alone(run, is_early):
    def work(_):
        calls = []
        if is_early:
            signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
        with waypost.Checkpointer(run, {}) as checkpointer:
            if not is_early:
                signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
            for _ in checkpointer.steps(3):
                terminate()
                time.sleep(0.1)
        terminate()
        return calls

    assert len(run_alone(work)) == 4


def test_a_checkpointer_on_another_thread_does_without(run):
    thread = threading.Thread(target=lambda: list(waypost.Checkpointer(run, {}).steps(2)))
    thread.start()
    thread.join()
    assert steps_of(run) == [2]


def turned_off(run):
    with waypost.Checkpointer(run, {}, stop_on=()):
        terminate()


def twice(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        for _ in checkpointer.steps(3):
            terminate()
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
            time.sleep(60)


def after_the_loop(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        list(checkpointer.steps(1))
        terminate()
        time.sleep(60)


def with_no_step_to_come(run):
    with waypost.Checkpointer(run, {}):
        terminate()


def dropped(run):
    waypost.Checkpointer(run, {})
    terminate()


@pytest.mark.parametrize("script", [turned_off, twice, after_the_loop, with_no_step_to_come, dropped])
def test_where_no_save_can_follow_it_ends_the_process(run, script):
    assert run_alone(lambda _: script(run), may_die=True, timeout_s=30).code == -signal.SIGTERM


def test_one_that_a_launcher_passes_on_as_well_is_not_a_second(run, monkeypatch):
    def work(_):
        with pytest.raises(waypost.Preempted), waypost.Checkpointer(run, {}) as checkpointer:
            for _ in checkpointer.steps(3):
                for _ in range(2):
                    terminate()
                    time.sleep(0.2)

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    run_alone(work)
    assert steps_of(run) == [1]


def test_a_fork_of_the_trainer_still_dies_of_it(run):
    def work(_):
        with waypost.Checkpointer(run, {}) as checkpointer:
            if (child := os.fork()) == 0:
                terminate()
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), list(checkpointer.steps(2))

    assert run_alone(work) == (-signal.SIGTERM, [1, 2])


@pytest.mark.parametrize("on_one_machine", [True, False])
@pytest.mark.parametrize("has_crashed", [True, False])
def test_a_rank_waits_for_a_slow_one_but_not_for_one_that_has_crashed(run, on_one_machine, has_crashed):
    def work(rank):
        if not on_one_machine:
            presence._host = lambda: f"node {rank}"
        with pytest.raises(waypost.Preempted), waypost.Checkpointer(run, {}) as checkpointer:
            for step in checkpointer.steps(None):
                dist.barrier()
                if step == 2 and rank == 0:
                    terminate()
                if step == 2 and rank == 1 and has_crashed:
                    os.kill(os.getpid(), signal.SIGKILL)
                if step == 2:
                    time.sleep(600 if has_crashed else 5 * rank)  # As in a collective that never ends.

    ended = run_ranks(2, work, may_die=has_crashed, timeout_s=60)
    assert ended[0].code == -signal.SIGTERM if has_crashed else steps_of(run) == [2]


def test_a_loop_that_only_calls_save_stops_on_all_ranks_at_one_step(run):
    def work(rank):
        with pytest.raises(waypost.Preempted) as stop, waypost.Checkpointer(run, {}) as checkpointer:
            for step in range(1, 9):
                dist.barrier()
                if (step, rank) == (3, 1):
                    terminate()
                checkpointer.save(step)
        return stop.value.step

    (step,) = set(run_ranks(3, work))
    assert step in (3, 4) and steps_of(run)[-1] == step


@pytest.mark.parametrize("is_before", [True, False])
def test_two_checkpointers_in_one_loop_both_save_the_same_step(tmp_path, is_before):
    with (
        pytest.raises(waypost.Preempted),
        waypost.Checkpointer(tmp_path / "outer", {}) as outer,
        waypost.Checkpointer(tmp_path / "inner", {}) as inner,
        waypost.Checkpointer(tmp_path / "unused", {}),
    ):
        for step in outer.steps(9):
            if step == 3 and is_before:
                terminate()
            inner.maybe_save(step)
            if step == 3 and not is_before:
                terminate()
    assert steps_of(tmp_path / "outer")[-1] == steps_of(tmp_path / "inner")[-1] == 4 - is_before


LOADING = """
    import multiprocessing, pathlib, sys, time
    import waypost
    import torch

    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(range(999), num_workers=1, multiprocessing_context=sys.argv[1])
        batches, cache = iter(loader), multiprocessing.get_context(sys.argv[1]).Manager().dict()
        next(batches)
        with waypost.Checkpointer("run", state := {"seen": 0}) as checkpointer:
            for step in checkpointer.steps(int(sys.argv[2])):
                if step == 3:
                    pathlib.Path("ready").touch()
                    while not pathlib.Path("sent").exists():
                        time.sleep(0.01)
                    time.sleep(0.3)
                state["seen"] = cache[step] = [next(batches) for _ in range(5)][-1].item()
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_it_may_reach_a_loaders_workers_and_a_manager_that_started_first(tmp_path, start):
    (tmp_path / "train.py").write_text(textwrap.dedent(LOADING))
    command = [sys.executable, "train.py", start, "99"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, stderr=subprocess.PIPE, text=True) as job:
        try:
            until((tmp_path / "ready").exists, "the third step")
            os.killpg(job.pid, signal.SIGTERM)
            (tmp_path / "sent").touch()
            errors = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert job.returncode == 75 and "Traceback" not in errors, errors
    assert waypost.checkpoints(tmp_path / "run")[-1].read("seen") == 15


def test_with_no_checkpointer_open_a_worker_still_ends_on_it():
    def work(_):
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        (worker,) = batches._workers
        worker.terminate()
        worker.join(30)
        return worker.exitcode

    assert run_alone(work) == 0
