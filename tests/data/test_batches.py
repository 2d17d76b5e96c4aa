import json
import multiprocessing

import numpy as np
import pytest
import torch
import torch.distributed as dist
from data.samples import served, take, world
from torch.utils.data import DataLoader, IterableDataset

from waypost import CheckpointError, MismatchError
from waypost.data import Batches


def stream(length, samples, **options):
    return next(Batches(range(length), batch_size=samples, **options)).tolist()


@pytest.mark.parametrize("length", [1, 5, 24, 37])
def test_each_epoch_serves_every_sample_once(length):
    samples = served(world(range(length), 3, batch_size=4), length)
    for epoch in range(12):
        assert sorted(samples[epoch * length : (epoch + 1) * length]) == list(range(length))


def test_the_order_changes_with_the_epoch_and_the_seed():
    first, second = take(Batches(range(50), batch_size=50), 2)
    assert len({tuple(first), tuple(second), tuple(stream(50, 50, seed=1)), tuple(range(50))}) == 4


def test_without_shuffle_samples_come_in_order():
    assert take(Batches(range(5), batch_size=3, shuffle=False), 3) == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]


def test_resizing_repeats_and_loses_no_sample():
    samples, state = [], None
    for size, batch_size, steps in [(4, 3, 3), (1, 1, 1), (3, 5, 4), (8, 7, 1), (2, 2, 9)]:
        ranks = world(range(37), size, state, batch_size=batch_size)
        samples += served(ranks, steps)
        state = json.loads(json.dumps(ranks[0].state_dict()))
        assert all(batches.state_dict() == state for batches in ranks)
        assert ranks[0].position == len(samples)
    assert samples == stream(37, len(samples))


def test_a_resume_reads_only_the_samples_it_serves():
    reads = []

    class Huge:
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            reads.append(index)
            return index

    batches = Batches(Huge(), batch_size=4)
    batches.load_state_dict(batches.state_dict() | {"position": 7 * 10**15 + 123_456_789})
    assert next(batches).tolist() == reads
    assert len(set(reads)) == 4
    assert batches.epoch == 7


def test_epoch_turns_with_the_batch_that_finishes_it():
    batches = Batches(range(10), batch_size=2, rank=1, world_size=2)
    assert (batches.epoch, batches.steps_per_epoch) == (0, 3)
    assert [batches.epoch for _, _ in zip(range(5), batches, strict=False)] == [0, 0, 1, 1, 2]
    assert Batches(range(12), batch_size=4).steps_per_epoch == 3


def test_skipped_positions_are_not_served_after_a_restart_on_another_world_size():
    batches = Batches(range(37), batch_size=4)
    samples = served([batches], 2)
    for start, stop in [(30, 36), (13, 17), (33, 41), (13, 17), (41, 42), (50, 50)]:
        batches.skip(start, stop)
    assert batches.state_dict()["skips"] == [[13, 17], [30, 42]]
    ranks = world(range(37), 3, batches.state_dict(), batch_size=2)
    samples += served(ranks, 6)
    whole = stream(37, 60)
    assert samples == whole[:13] + whole[17:30] + whole[42:]
    assert (ranks[0].position, ranks[0].state_dict()["skips"]) == (60, [])


def test_only_the_part_of_a_skip_that_is_ahead_counts():
    batches = Batches(range(100), batch_size=10, shuffle=False)
    next(batches)
    batches.skip(0, 5)
    assert batches.position == 10
    batches.skip(8, 12)
    assert next(batches).tolist() == list(range(12, 22))


def test_loading_replaces_the_skips():
    batches = Batches(range(100), batch_size=10)
    state = batches.state_dict()
    batches.skip(20, 30)
    batches.load_state_dict(state)
    assert batches.state_dict() == state


def test_a_backward_skip_is_refused():
    with pytest.raises(ValueError, match="stop=3 must be a whole number, 8 or more"):
        Batches(range(9), batch_size=1).skip(8, 3)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (11, {}, "had 10 samples and now has 11"),
        (10, {"seed": 4}, "seed was 0 and is now 4"),
        (10, {"shuffle": False}, "shuffle was True and is now False"),
    ],
)
def test_a_state_of_other_data_is_refused_and_changes_nothing(length, options, message):
    state = Batches(range(10), batch_size=2).state_dict()
    batches = Batches(range(length), batch_size=2, **options)
    next(batches)
    for call in (batches.check_state_dict, batches.load_state_dict):
        with pytest.raises(MismatchError, match=message):
            call(state)
    assert batches.position == 2


def test_checking_a_state_does_not_load_it():
    batches = Batches(range(10), batch_size=2)
    batches.check_state_dict(batches.state_dict() | {"position": 6})
    assert batches.position == 0


@pytest.mark.parametrize(
    "damage", [{"position": -1}, {"position": "3"}, {"skips": [[1]]}, {"version": 0}, {"files": ["a"]}]
)
def test_a_malformed_state_is_refused_by_field(damage):
    batches = Batches(range(10), batch_size=2)
    with pytest.raises(MismatchError, match=f"not a state that Batches saved.*{next(iter(damage))}"):
        batches.load_state_dict(batches.state_dict() | damage)


@pytest.mark.parametrize("state", [None, {}, {"_num_yielded": 3}])
def test_another_loaders_state_is_refused(state):
    with pytest.raises(MismatchError, match="another loader"):
        Batches(range(10), batch_size=2).load_state_dict(state)


def test_a_newer_state_asks_for_an_upgrade():
    with pytest.raises(CheckpointError, match="Upgrade Waypost"):
        Batches(range(10), batch_size=2).load_state_dict({"version": 2})


def _rank(rank, rendezvous, results):
    batches = Batches(range(40), batch_size=2, shuffle=False)
    alone = next(batches).tolist()
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    results.put((rank, alone, take(batches, 2), batches.position, batches.steps_per_epoch))
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_come_from_a_process_group_made_after_construction(tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=_rank, args=(rank, tmp_path / "store", results)) for rank in range(2)]
    for process in ranks:
        process.start()
    found = sorted(results.get(timeout=60) for _ in ranks)
    for process in ranks:
        process.join()
    assert found == [(0, [0, 1], [[2, 3], [6, 7]], 10, 10), (1, [0, 1], [[4, 5], [8, 9]], 10, 10)]


def test_before_the_process_group_ranks_come_from_the_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    batches = Batches(range(40), batch_size=2, shuffle=False)
    assert (batches.steps_per_epoch, next(batches).tolist()) == (5, [4, 5])
    assert Batches(range(40), batch_size=2, rank=0, world_size=1).steps_per_epoch == 20


def test_another_default_device_does_not_break_the_loader():
    batches = Batches(range(4), batch_size=2, shuffle=False, collate_fn=list)
    with torch.device("meta"):
        assert next(batches) == [0, 1]


def test_numpy_integers_are_stored_as_plain_ones():
    batches = Batches(range(9), batch_size=np.int64(2), seed=np.uint32(3))
    next(batches)
    batches.skip(np.int64(4), np.int64(6))
    assert json.loads(json.dumps(batches.state_dict())) == batches.state_dict()


class Stream(IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (Stream(), TypeError, "Stream.*StatefulDataLoader"),
        (iter([1]), TypeError, "map-style"),
        (DataLoader([1]), TypeError, r"loader\.dataset"),
        ("train.bin", TypeError, "TokenFiles"),
        ([], ValueError, "empty"),
    ],
)
def test_an_unusable_dataset_is_refused_with_a_remedy(dataset, error, message):
    with pytest.raises(error, match=message):
        Batches(dataset, batch_size=1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"batch_size": True}, TypeError),
        ({"seed": None}, TypeError),
        ({"seed": -1}, ValueError),
        ({"shuffle": "no"}, TypeError),
        ({"rank": 0}, ValueError),
        ({"rank": 2, "world_size": 2}, ValueError),
        ({"num_workers": -1}, ValueError),
        ({"prefetch_factor": 0}, ValueError),
        ({"collate_fn": "pad"}, TypeError),
        ({"multiprocessing_context": "thread"}, ValueError),
    ],
)
def test_a_bad_argument_is_refused_by_name(options, error):
    with pytest.raises(error, match=f"{next(iter(options))}="):
        Batches(range(4), **{"batch_size": 1} | options)
