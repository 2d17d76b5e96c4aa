"""A save that nobody asked for takes no run from a live job, and cuts no line."""

import signal
from contextlib import suppress

import pytest
from command import steps_of
from hurry import die, settle, snapshot_every_step, ten_minutes_pass
from jobs import needs_proc, until
from ranks import run_alone

import waypost

ENDINGS = [("interrupt", False), ("sigterm", False), ("timer", False), ("leave", False)]
ENDINGS += [("error", True), ("sigterm", True), ("leave", True)]


def try_a_few_steps(_, run, tier, ending, step=None):
    """Returns the exit code, if the job was made to exit."""
    snapshot_every_step(tier)
    try:
        with suppress(KeyboardInterrupt, KeyError), waypost.Checkpointer(run, {"n": -1}) as checkpointer:
            first = checkpointer.resume(step=step) + 1
            for step in range(first, first + 3):
                if step > first and ending == "timer":
                    ten_minutes_pass(checkpointer)
                if step > first and ending == "sigterm":
                    signal.raise_signal(signal.SIGTERM)
                checkpointer.maybe_save(step)
                settle(checkpointer)
            if error := {"interrupt": KeyboardInterrupt, "error": KeyError}.get(ending):
                raise error
    except SystemExit as stop:
        return stop.code
    return None


@needs_proc
@pytest.mark.parametrize(("ending", "has_a_tier"), ENDINGS)
def test_a_second_copy_leaves_the_run_to_the_live_job(run, ram, ending, has_a_tier):
    with waypost.Checkpointer(run, state := {"n": 0}, every=2) as checkpointer:
        for state["n"] in checkpointer.steps(4):
            if state["n"] == 3:
                checkpointer.wait()
                until(lambda: waypost.tools.status(run).alive, "the journal")
                code = run_alone(try_a_few_steps, run, ram if has_a_tier else None, ending)
    assert code == (143 if ending == "sigterm" else None)
    assert [(each.step, each.read("n")) for each in waypost.checkpoints(run)] == [(2, 2), (4, 4)]


@needs_proc
def test_a_job_that_was_killed_is_no_rival(run):
    def killed(_):
        with waypost.Checkpointer(run, {"n": 0}) as checkpointer:
            checkpointer.save(2).wait()
            checkpointer.maybe_save(3)
            until(lambda: waypost.tools.status(run).alive, "the journal")
            die()

    assert run_alone(killed, may_die=True).code == -signal.SIGKILL
    run_alone(try_a_few_steps, run, None, "interrupt")
    assert steps_of(run) == [2, 5]


@pytest.mark.parametrize(("ending", "has_a_tier"), ENDINGS)
def test_a_look_at_an_old_step_cuts_nothing_off(run, ram, ending, has_a_tier):
    for step in (10, 20, 30):
        waypost.save(run, {"n": step}, step=step)
    code = run_alone(try_a_few_steps, run, ram if has_a_tier else None, ending, 10)
    assert code == (143 if ending == "sigterm" else None) and steps_of(run) == [10, 20, 30]


def test_a_save_by_hand_goes_on_from_an_old_step_and_snapshots_follow(run, monkeypatch):
    snapshot_every_step(patch=monkeypatch)
    for step in (10, 20):
        waypost.save(run, {}, step=step)
    with pytest.raises(KeyError), waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(checkpointer.resume(step=10) + 1).wait()
        settle(checkpointer)
        checkpointer.maybe_save(12)
        raise KeyError
    assert steps_of(run) == [10, 11, 12]
