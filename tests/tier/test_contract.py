"""What every mode of local saving promises, after a kill, an exception, a full tier, a rollback and a clean end."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Died, run_alone, run_ranks
from small_disk import on_a_small_disk

import waypost
from waypost.recovery.tier.disk import Disk
from waypost.saving.schedule import Budget

TOTAL, EVERY, FAULT = 10, 4, 7
ELEMENTS = 1 << 19


@dataclass
class Mode:
    name: str
    ranks: int
    after_a_kill: int
    after_an_exception: int
    """The steps that a job resumes from, when the fault has struck in step `FAULT`."""
    run: Path = Path()
    tier: Path = Path()

    def checkpointer(self, state, **options):
        os.environ["WAYPOST_RECOVERY"] = "0" if self.name == "none" else ""
        Budget.interval_s = -float("inf")
        local = None if self.name in ("none", "memory") else waypost.Local(self.tier, every=1)
        return waypost.Checkpointer(
            None if self.name == "run" else self.run, state, every=EVERY, local=local, **options
        )

    def start(self, work, **options):
        return run_ranks(self.ranks, work, **options) if self.ranks > 1 else [run_alone(work, **options)]

    def stored(self):
        found = waypost.checkpoints(self.tier if self.name == "run" else self.run)
        assert all(torch.equal(each.read("x"), torch.full((ELEMENTS,), float(each.step))) for each in found)
        return [each.step for each in found]


MODES = [
    Mode("none", 1, 4, 4),
    Mode("none", 2, 4, 4),
    Mode("memory", 1, 4, 6),
    *(Mode(name, ranks, 6, 6) for name in ("slots", "cache", "run") for ranks in (1, 2)),
]


@pytest.fixture(params=MODES, ids=lambda mode: f"{mode.name}-{mode.ranks}")
def mode(request, tmp_path, ram):
    mode = request.param
    mode.run, mode.tier = tmp_path / "run", (ram if mode.name == "slots" else tmp_path) / "tier"
    return mode


class CrashError(Exception):
    pass


def crash():
    raise CrashError


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def train(mode, fault=None):
    """Each step adds 1 to every element. Returns the step that the job resumed from."""
    state = {"x": torch.zeros(ELEMENTS)}
    with mode.checkpointer(state) as checkpointer:
        resumed = checkpointer.resume()
        assert torch.equal(state["x"], torch.full((ELEMENTS,), float(resumed)))
        for step in checkpointer.steps(TOTAL):
            checkpointer.wait()
            if dist.is_initialized():
                dist.barrier()
            state["x"] += 1
            if step == FAULT and fault:
                fault()
    return resumed


def assert_ended_well(mode):
    assert mode.stored() == ([TOTAL] if mode.name == "run" else [*mode.stored()[:-2], 8, TOTAL])
    assert mode.name == "run" or not [path for path in mode.tier.rglob("*") if path.is_file()]


def test_a_clean_end_leaves_the_saves_that_were_due_and_no_other_file(mode):
    assert mode.start(lambda _: train(mode)) == [0] * mode.ranks
    assert_ended_well(mode)
    assert mode.name == "run" or mode.stored() == [4, 8, TOTAL]


def test_a_kill_costs_only_the_steps_that_the_mode_does_not_hold(mode):
    ended = mode.start(lambda _: train(mode, kill), may_die=True)
    assert isinstance(ended[0], Died) and ended[0].code == -signal.SIGKILL
    assert mode.start(lambda _: train(mode)) == [mode.after_a_kill] * mode.ranks
    assert_ended_well(mode)


def test_an_exception_is_passed_on_and_the_unfinished_step_is_not_saved(mode):
    def work(_):
        with pytest.raises(CrashError):
            train(mode, crash)

    mode.start(work)
    assert mode.start(lambda _: train(mode)) == [mode.after_an_exception] * mode.ranks
    assert_ended_well(mode)


def test_a_rollback_goes_to_the_newest_step_that_can_be_loaded(mode):
    def work(_):
        state, spikes, went_to = {"x": torch.zeros(ELEMENTS)}, [FAULT], []
        options = {"guard": waypost.Guard(metrics=["loss"]), "on_restore": lambda event: went_to.append(event.to_step)}
        with mode.checkpointer(state, **options) as checkpointer:
            for step in checkpointer.steps(TOTAL):
                checkpointer.wait()
                state["x"] += float("nan") if step in spikes and spikes.pop() else 1
                checkpointer.observe(loss=state["x"][0])
                if dist.is_initialized():
                    dist.barrier()
        return went_to

    assert mode.start(work) == [[mode.after_a_kill]] * mode.ranks
    assert mode.stored()[-1] == TOTAL


@pytest.mark.parametrize("name", ["slots", "cache", "run"])
def test_a_full_tier_costs_no_save_to_the_location(name, tmp_path):
    mode = Mode(name, 1, 0, 0, tmp_path / "run", tmp_path / "tier")

    def work():
        Disk.is_in_memory = lambda _: name == "slots"
        if name == "run":  # There is no other place, so the job has to hear of it.
            with pytest.raises(waypost.StorageError, match="too small"):
                train(mode)
        else:
            train(mode)
        assert not list(mode.tier.rglob("*.safetensors"))

    on_a_small_disk(mode.tier, 1, work)
    assert mode.stored() == ([] if name == "run" else [4, 8, TOTAL])
