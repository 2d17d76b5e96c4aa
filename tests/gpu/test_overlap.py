"""A copy that leaves the GPU beside training never yields a mixed state."""

import threading
from contextlib import contextmanager

import pytest
import torch
from jobs import until
from kit import assert_same
from torch import nn

import waypost
from waypost.events import SnapshotDone
from waypost.saving.late_parcels import LateParcels
from waypost.saving.parcels import Parcel
from waypost.saving.schedule import Budget

pytestmark = pytest.mark.cuda


@contextmanager
def late_copy():
    """Holds the background copy back until the block ends. Yields a list with an entry for each that began."""
    copy, may_go, began = LateParcels.copy, threading.Event(), []

    def held_back(self):
        began.append(len(self._deliveries))
        assert may_go.wait(60)
        copy(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LateParcels, "copy", held_back)
        try:
            yield began
        finally:
            torch.cuda.synchronize()
            may_go.set()


def weights_and_optimizer(dtype=torch.float32):
    """Two that are gathered with a third of another size, and one that travels alone."""
    weights = nn.ParameterList(torch.rand(rows, 256, device="cuda").add(1).to(dtype) for rows in (256, 256, 3, 9000))
    return {"model": weights, "optim": torch.optim.SGD(weights.parameters(), lr=1)}


WRITES = {
    "halved": lambda data: data.mul_(0.5),
    "negated": torch.Tensor.neg_,
    "one element": lambda data: data[1, 45].add_(1),
    "rows swapped": lambda data: data.copy_(data.flip(0)),
    "freed": lambda data: data.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_torch_does_not_count_is_not_committed(tmp_path, write, dtype):
    for number in (3,) if write == "freed" else (1, 3):
        state, run = weights_and_optimizer(dtype), tmp_path / f"{number}"
        with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
            with late_copy():
                pending = checkpointer.save(1)
                WRITES[write](state["model"][number].data)
            with pytest.raises(waypost.CheckpointError, match=f"model/{number} changed"):
                pending.wait()
        assert waypost.checkpoints(run) == []


def test_a_write_that_is_undone_before_the_copy_ends_is_not_committed(run, monkeypatch):
    state, packed = weights_and_optimizer(), Parcel.packed

    def between_two_writes(parcel, tensors, *, is_private=False):
        if not is_private:  # As the save begins.
            return packed(parcel, tensors)
        data = tensors[parcel.members[0]].data.neg_()
        copied = packed(parcel, tensors, is_private=True)
        data.neg_()
        return copied

    monkeypatch.setattr(Parcel, "packed", between_two_writes)
    with (
        waypost.Checkpointer(run, state, overlap=True) as checkpointer,
        pytest.raises(waypost.CheckpointError, match="changed"),
    ):
        checkpointer.save(1).wait()


def test_what_no_optimizer_holds_may_change_at_once(run):
    state = weights_and_optimizer() | {"average": torch.ones(256, 256, device="cuda")}
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        with late_copy():
            pending = checkpointer.save(1)
            state["average"].data.mul_(0.5)
        assert (pending.wait().read("average") == 1).all()


def test_a_parameter_that_is_given_other_memory_is_saved_as_it_was(run):
    state = weights_and_optimizer()
    before = state["model"][3].detach().cpu()
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        with late_copy():
            pending = checkpointer.save(1)
            state["model"][3].data = torch.zeros(9000, 256, device="cuda")
            torch.zeros(9000, 256, device="cuda")  # This would take the memory, had it been freed.
        assert_same(pending.wait().read("model/3").data, before)


@pytest.fixture
def free_snapshots(monkeypatch):
    """So that the budget allows one at every step."""
    monkeypatch.setattr(Budget, "interval_s", -float("inf"))


@pytest.mark.parametrize(
    ("every", "options", "capturable", "expected"),
    [
        ("auto", {"overlap": "snapshots"}, False, [2, 4]),
        ("auto", {}, False, []),
        ("auto", {"overlap": "snapshots"}, True, []),
        (1, {"overlap": "snapshots"}, False, []),
    ],
)
def test_only_snapshots_that_nothing_depends_on_overlap(
    run, ram, monkeypatch, free_snapshots, every, options, capturable, expected
):
    """Not the first, not one that is due at the location, and not those of an interval that the script has given."""
    state, copy, late = weights_and_optimizer(), LateParcels.copy, []
    state["optim"].param_groups[0]["capturable"] = capturable
    monkeypatch.setattr(LateParcels, "copy", lambda self: (late.extend([step] * bool(self._deliveries)), copy(self)))
    with waypost.Checkpointer(run, state, every=3, local=waypost.Local(ram, every=every), **options) as checkpointer:
        for step in range(1, 5):
            checkpointer.maybe_save(step), checkpointer.wait()
    assert late == expected and waypost.checkpoints(run)[-1].step == 4


def test_a_script_that_writes_between_steps_loses_one_snapshot_and_never_its_only_one(run, ram, free_snapshots):
    state, events, held = weights_and_optimizer(), [], {}
    weight = state["model"][3]
    local = waypost.Local(ram, every="auto")
    with waypost.Checkpointer(run, state, every=None, local=local, overlap="snapshots") as checkpointer:
        checkpointer._core.events.listeners.append(events.append)
        for step in range(1, 5):
            held[step] = weight.detach().cpu()
            with late_copy():
                checkpointer.maybe_save(step)
                weight.data.mul_(0.5)
            checkpointer.wait()
    assert [each.step for each in events if isinstance(each, SnapshotDone)] == [1, 3, 4]
    assert_same(waypost.checkpoints(run)[-1].read("model/3").data, held[4])


def test_a_snapshot_is_whole_before_the_next_optimizer_step(run, ram, monkeypatch):
    monkeypatch.setattr("waypost.saving.overlap._GRACE_S", 1000)
    local = waypost.Local(ram, every=1)
    with waypost.Checkpointer(run, weights_and_optimizer(), local=local, overlap=True) as checkpointer:
        until((pending := checkpointer.maybe_save(1)).done, "the snapshot")
        assert pending.wait().read("model/2").shape == (3, 256)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_copy_that_finds_no_memory_beside_training_is_checked_on_the_host(run, monkeypatch, is_written):
    state, packed, asked = weights_and_optimizer(), Parcel.packed, []
    before = state["model"][3].detach().cpu()

    def without_room(parcel, tensors, *, is_private=False):
        if is_private and (asked.append(parcel) or len(asked) > 1):
            raise torch.OutOfMemoryError
        return packed(parcel, tensors, is_private=is_private)

    monkeypatch.setattr(Parcel, "packed", without_room)
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        with late_copy():
            pending = checkpointer.save(1)
            state["model"][3].data.mul_(0.5 if is_written else 1)
        if is_written:
            with pytest.raises(waypost.CheckpointError, match="model/3 changed"):
                pending.wait()
        else:
            assert_same(pending.wait().read("model/3").data, before)
    assert len(asked) == 2
