"""What a Checkpointer does for a script that sets no option."""

import gc
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from command import steps_of
from kit import Box, caught, files_under, scripted
from ranks import run_ranks

import waypost
from waypost.interop.dcp import Writer


@pytest.mark.parametrize(("options", "saved"), [({}, [4, 8, 9]), ({"every": None}, [9])])
def test_it_saves_every_ten_minutes(run, options, saved):
    now = [0.0]
    with waypost.Checkpointer(run, {}, **options) as checkpointer:
        checkpointer._core.schedule._clock = lambda: now[0]
        checkpointer._core.schedule.saving()
        for _ in checkpointer.steps(9):
            now[0] += 151
            checkpointer.wait()
    assert steps_of(run) == saved


def test_a_save_by_hand_replaces_one_that_a_clock_made_of_that_step(run):
    with waypost.Checkpointer(run, {}, every="0.000001s", keep=waypost.Keep(last=5)) as checkpointer:
        assert checkpointer.maybe_save(1).wait().metrics == {}
        checkpointer.save(1, metrics={"val": 0.5})
    assert [each.metrics for each in waypost.checkpoints(run)] == [{"val": 0.5}] and len(list(run.glob("step_*"))) == 1


@pytest.mark.parametrize("callers", [[0, 1, 2], [2]], ids=str)
def test_stop_on_any_rank_saves_one_step_and_ends_the_loop_on_all(run, callers):
    def work(rank):
        with waypost.Checkpointer(run, state := {"n": 0}) as checkpointer:
            for state["n"] in checkpointer.steps(None):
                dist.barrier()
                if state["n"] == 4 and rank in callers:
                    checkpointer.stop()
            return state["n"], steps_of(run), list(checkpointer.steps(7))

    first, *others = run_ranks(3, work)
    step = first[0]
    assert others == [first] * 2 and first == (step, [step], list(range(step + 1, 8)))
    assert step == 4 or (step == 5 and len(callers) == 1)


def test_stop_outside_steps_says_what_to_do(run):
    with waypost.Checkpointer(run, {}) as checkpointer, pytest.raises(ValueError, match=r"call save\(\) and break"):
        checkpointer.stop()


def test_a_loop_that_is_left_says_how_many_steps_are_unsaved(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # Or a snapshot would be saved.
    with waypost.Checkpointer(tmp_path / "a", {}, every=5) as checkpointer:
        for step in checkpointer.steps(20):
            if step == 8:
                break
    assert caplog.text.count("left at step 8, with 3 steps unsaved: the last checkpoint is of step 5") == 1
    with waypost.Checkpointer(tmp_path / "b", {}) as checkpointer:
        checkpointer.maybe_save(1)
    assert "1 step unsaved: there is no checkpoint" in caplog.text


@pytest.mark.parametrize(("bad_from", "steps"), [(0, []), (1, [1])])
def test_what_cannot_be_saved_is_refused_before_much_work_is_done(run, bad_from, steps):
    def work(rank):
        state, done = {"o": Box({"lock": threading.Lock() if (rank, bad_from) == (1, 0) else None})}, []

        def train():
            for step in waypost.Checkpointer(run, state).steps(100):
                done.append(step)
                state["o"].state["lock"] = threading.Lock() if rank else None

        return *caught(train), done

    for kind, text, done in run_ranks(2, work):
        assert (kind, done) == ("UnsavableError", steps) and "could never be saved" in text and "o/lock" in text
    assert files_under(run) == {}


def test_pieces_that_leave_a_gap_are_refused_after_the_first_step(run):
    with waypost.Checkpointer(run, {"w": waypost.Piece(torch.ones(2), offset=[0], global_shape=[3])}) as checkpointer:
        steps = checkpointer.steps(9)
        with pytest.raises(waypost.CheckpointError, match="leave a gap"):
            assert next(steps) == 1 and next(steps)


def test_no_message_claims_a_checkpoint_that_there_is_not(run):
    def refuse(operation, key):
        if operation == "write":
            raise waypost.StorageError("the store is down.")

    for save in (waypost.Checkpointer(scripted(run, refuse), {"x": torch.ones(1)}).save, None):
        kind, text = caught(
            lambda save=save: save(1).wait() if save else waypost.save(f"scripted://{run}", {"x": torch.ones(1)})
        )
        assert kind == "StorageError" and text.endswith("the store is down.")


def test_the_stall_includes_the_wait_for_the_save_before(run):
    go, waited = threading.Event(), []

    def release():
        time.sleep(0.3)
        waited.append(time.monotonic())
        go.set()

    location = scripted(run, lambda operation, key: operation == "write" and go.wait(60))
    with waypost.Checkpointer(location, {}) as checkpointer:
        checkpointer.save(1)
        threading.Thread(target=release).start()
        called, second = time.monotonic(), checkpointer.save(2)
    assert second.stall_seconds >= (waited[0] - called) / 2 > 0


def test_the_context_names_the_run_of_the_latest_checkpoint(tmp_path):
    context, local = waypost.recovery.context(), waypost.Local(tmp_path / "tier")
    with (
        waypost.Checkpointer(tmp_path / "a", {}, local=local) as first,
        waypost.Checkpointer(tmp_path / "b", {}) as second,
    ):
        for step, (checkpointer, name) in enumerate([(first, "a"), (second, "b"), (first, "a")], 1):
            checkpointer.save(step).wait()
            assert (context.checkpoint_path, context.enabled) == (str(tmp_path / name), name == "a")


@pytest.mark.parametrize("order", [1, -1])
def test_the_random_streams_come_from_the_later_of_two_checkpointers_in_either_order(tmp_path, order):
    for name, step in (("rare", 1), ("often", 2)):
        torch.manual_seed(step)
        time.sleep(0.002)
        with waypost.Checkpointer(tmp_path / name, {}) as checkpointer:
            checkpointer.save(step)
    expected = torch.rand(3)
    with waypost.Checkpointer(tmp_path / "rare", {}) as rare, waypost.Checkpointer(tmp_path / "often", {}) as often:
        for each in (rare, often)[::order]:
            each.resume()
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_collector_stays_on_while_dcp_writes_in_the_background(run):
    seen = []
    location = scripted(run, lambda operation, key: operation == "write" and seen.append(gc.isenabled()))
    dcp.async_save({"x": torch.ones(3)}, storage_writer=Writer(location), no_dist=True).result()
    assert seen == [True]


def test_a_script_that_never_closes_its_checkpointer_ends_in_silence(run):
    code = f"import torch, waypost; held = waypost.Checkpointer({str(run)!r}, {{'w': torch.ones(10**7)}}); held.save(1)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr, steps_of(run)) == (0, "", [1])
