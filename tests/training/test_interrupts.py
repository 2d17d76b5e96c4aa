"""An exception on the training thread, wherever it strikes, costs no checkpoint and leaves no wrong one."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading

import pytest
import torch
from kit import files_under, flip, scripted
from ranks import run_alone

import waypost

SEED = int(os.environ.get("TEST_SEED", "0"))
EFFORT = int(os.environ.get("WAYPOST_SOAK", "1"))
SOURCE = os.path.dirname(waypost.__file__)
TOTAL = 4


class Interrupter:
    """Raises KeyboardInterrupt at the `at`-th line of Waypost that this thread runs. The lines are in `seen`."""

    def __init__(self, at=None):
        self.at, self.seen, self.fired = at, [], False

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line":
            self.seen.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.seen) - 1 == self.at:
                self.fired = True
                raise KeyboardInterrupt
        return self.trace

    def __enter__(self):
        sys.settrace(self.trace)
        return self

    def __exit__(self, kind, *_):
        sys.settrace(None)
        return kind is KeyboardInterrupt


def fresh():
    model = torch.nn.Linear(1024, 700)  # Large enough for its staging buffer to be warmed.
    for parameter in model.parameters():
        parameter.detach().zero_()
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=1.0), "n": 0}


def update(state):
    tracer = sys.gettrace()
    sys.settrace(None)  # The step is whole, so that a handler may save it.
    for parameter in state["model"].parameters():
        parameter.grad = torch.full_like(parameter, -1.0)
    state["optim"].step()
    state["n"] += 1
    sys.settrace(tracer)


def check_run(run, at_least):
    found = waypost.checkpoints(run)
    assert found[-1].step >= at_least
    for checkpoint in found:
        assert checkpoint.read("n") == checkpoint.step and (checkpoint.read("model/weight") == checkpoint.step).all()


def trial(folder, options, reaction, at):
    run, state = folder / "run", fresh()
    update(state)
    waypost.save(run, state, step=1)
    state = fresh()
    local = waypost.Local(folder / "tier", every=1) if options.get("local") else None
    checkpointer = waypost.Checkpointer(run, state, every=2, keep=waypost.Keep(last=1), **options | {"local": local})
    with Interrupter(at) as interrupter:
        for step in checkpointer.steps(TOTAL):
            update(state)
            if step == 3:
                checkpointer.save(step).done()
        checkpointer.wait()
        checkpointer.close()
    assert gc.isenabled()
    if not checkpointer._closing.is_closed and reaction == "save":
        try:
            checkpointer.save(state["n"])
            checkpointer.wait()
            check_run(run, state["n"])
        except waypost.CheckpointError as error:
            assert any(text in str(error) for text in ("partly overwritten", "did not resume")), error
    if not checkpointer._closing.is_closed:
        for _ in checkpointer.steps(TOTAL):
            update(state)
    checkpointer.close()
    assert state["n"] == TOTAL and (state["model"].weight == TOTAL).all()
    check_run(run, TOTAL)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return interrupter


@pytest.mark.timeout(300 * EFFORT)
@pytest.mark.parametrize("reaction", ["save", "go on"])
@pytest.mark.parametrize("options", [{}, {"local": True}, {"overlap": True}], ids=str)
def test_seeded_interrupts(tmp_path, options, reaction):
    def work(_):
        seen, draw = (
            trial(tmp_path / "whole", options, reaction, None).seen,
            random.Random(f"{SEED}{options}{reaction}"),
        )
        # By line, so that the few which hand over the buffer count as much as the loops over tensors.
        moments = {}
        for at, line in enumerate(seen):
            if "/state/" not in line[0] and "/format/" not in line[0]:
                moments.setdefault(line, []).append(at)
        count = min(len(moments), 40 * EFFORT)
        chosen = [draw.choice(each) for each in draw.sample(list(moments.values()), count)]
        fired = 0
        for number, at in enumerate(chosen + draw.sample(range(len(seen)), 5)):
            try:
                fired += trial(tmp_path / str(number), options, reaction, at).fired
            except BaseException as error:
                error.add_note(f"interrupted near {seen[at]}")
                raise
        return fired

    assert run_alone(work, timeout_s=280 * EFFORT) >= 35


def test_ctrl_c_while_a_save_waits_for_the_one_before(run):
    def work(_):
        go, state = threading.Event(), {"w": torch.ones(1000)}
        location = scripted(run, lambda operation, key: operation == "write" and go.wait(60))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with waypost.Checkpointer(location, state) as checkpointer:
            checkpointer.save(1)
            state["w"] += 1
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                checkpointer.save(2)
            threading.Timer(0.1, go.set).start()
            checkpointer.save(2)

    run_alone(work)
    assert [each.read("w").unique().item() for each in waypost.checkpoints(run)] == [1, 2]


def cell(checkpointer, state, interrupt_at=None):
    with contextlib.suppress(KeyboardInterrupt):
        for step in checkpointer.steps(10):
            state["n"] += 1
            if step == interrupt_at:
                raise KeyboardInterrupt


def test_steps_after_a_step_that_was_cut_short_goes_back_and_says_so(run, caplog):
    with waypost.Checkpointer(run, state := {"n": 0}, every=5) as checkpointer:
        cell(checkpointer, state, 8)
        cell(checkpointer, state)
    assert (
        state["n"] == 10
        and "Step 8 was cut short, so the state has gone back to the checkpoint of step 5" in caplog.text
    )


def test_it_goes_back_on_its_own_line_and_not_forward_to_one_that_it_left(run):
    with waypost.Checkpointer(run, state := {"n": 0}, every=3) as checkpointer:
        cell(checkpointer, state)
        checkpointer.resume(step=3)
        cell(checkpointer, state, 5)
        assert next(checkpointer.steps(10)) == 4


def test_with_no_checkpoint_it_refuses_and_the_remedy_works(run):
    with waypost.Checkpointer(run, state := {"n": 0}) as checkpointer:
        cell(checkpointer, state, 3)
        for again in (checkpointer.resume, lambda: cell(checkpointer, state)):
            with pytest.raises(waypost.NotFoundError, match=r"Step 3 was cut short.*save\(3\)"):
                again()
        checkpointer.save(3)
        cell(checkpointer, state)
    assert state["n"] == 10


def test_a_state_that_a_failed_load_has_half_overwritten_is_not_saved(run):
    with waypost.Checkpointer(run, {"w": torch.ones(100_000)}) as checkpointer:
        shard = next(run.glob(f"*{checkpointer.save(1).wait().step}-*/*.safetensors"))
        flip(shard, shard.stat().st_size // 2)
        before = files_under(run)
        with pytest.raises(waypost.CorruptError):
            checkpointer.resume()
        with pytest.raises(waypost.CheckpointError, match="partly overwritten"):
            checkpointer.save(2)
    assert files_under(run) == before


def test_seeded_interrupts_in_save_and_load(tmp_path):
    def attempt(run, at):
        state = {"w": torch.full((700_000,), 1.0)}
        waypost.save(run, state, step=1)
        with Interrupter(at) as interrupter:
            waypost.save(run, {"w": state["w"] + 1}, step=2)
            waypost.load(run, state)
        step = waypost.load(run, state).step
        assert (state["w"] == step).all() and gc.isenabled()
        waypost.save(run, state, step=3).verify()
        return interrupter

    lines = len(attempt(tmp_path / "whole", None).seen)
    moments = random.Random(SEED).sample(range(lines), min(lines, 40 * EFFORT))
    assert sum(attempt(tmp_path / str(at), at).fired for at in moments) >= 30
