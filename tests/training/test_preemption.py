import os
import signal

import pytest
import torch
import torch.distributed as dist
from kit import scripted
from ranks import run_ranks

import waypost


def job(rank, run, signalled, in_lockstep=True):
    """`signalled` maps a rank to the step during which it gets the signal."""
    try:
        with waypost.Checkpointer(run, state := {"n": 0}, every=1000, stop_on=[signal.SIGTERM]) as checkpointer:
            for state["n"] in checkpointer.steps(None):
                if in_lockstep:
                    dist.all_reduce(torch.ones(1))
                if signalled.get(rank) == state["n"]:
                    os.kill(os.getpid(), signal.SIGTERM)
    except waypost.Preempted as stop:
        return stop.code, stop.step, state["n"]


@pytest.mark.parametrize("in_lockstep", [True, False])
@pytest.mark.parametrize("signalled", [{0: 5}, {2: 5}, {1: 5, 2: 6}], ids=str)
def test_a_signal_to_any_rank_makes_all_commit_one_step_and_exit(run, signalled, in_lockstep):
    ((code, step, reached),) = set(run_ranks(3, job, run, signalled, in_lockstep))
    assert (code, reached) == (75, step) and 5 <= step <= (6 if in_lockstep else 1000)
    assert waypost.checkpoints(run)[-1].read("n") == step


def test_a_signal_during_a_save_lets_it_finish(run):
    def script(operation, key):
        """Also during the journal's last write."""
        if operation == "write" and (step >= 3 or "journal" not in key):
            os.kill(os.getpid(), signal.SIGUSR1)

    location, step = scripted(run, script, with_journal=True), 0
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit) as stop, waypost.Checkpointer(location, {}, every=3, stop_on="USR1") as checkpointer:
        for step in checkpointer.steps(100):
            if step == 4:
                checkpointer.wait()
    assert (stop.type, stop.value.code) == (waypost.Preempted, 75)
    assert [checkpoint.step for checkpoint in waypost.checkpoints(run)] == [3, 4]
    assert signal.getsignal(signal.SIGUSR1) == before


def test_a_loop_that_only_calls_save_stops_there(run):
    with waypost.Checkpointer(run, {}, stop_on=signal.SIGUSR1) as checkpointer:
        checkpointer.save(1)
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(waypost.Preempted):
            checkpointer.save(2)
        assert waypost.checkpoints(run)[-1].step == 2


def test_a_signal_in_the_last_step_lets_the_job_end_well(run):
    with waypost.Checkpointer(run, {}, stop_on=signal.SIGUSR1) as checkpointer:
        for _ in checkpointer.steps(1):
            signal.raise_signal(signal.SIGUSR1)
    assert waypost.checkpoints(run)[-1].step == 1


def test_a_last_save_that_fails_is_not_passed_off_as_a_preemption(run):
    def script(operation, key):
        if operation == "write":
            raise waypost.StorageError("the store is down")

    with waypost.Checkpointer(scripted(run, script), {}, stop_on=signal.SIGUSR1) as checkpointer:
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(waypost.StorageError, match="the store is down"):
            checkpointer.maybe_save(1)
