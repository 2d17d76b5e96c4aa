import random
import threading

import pytest
import torch.distributed as dist

from waypost import RankError
from waypost.cluster.board import name_ranks
from waypost.cluster.channel import Channel
from waypost.cluster.gates import Gate, LockstepGate
from waypost.parallel import each


def on_threads(size, work):
    start = threading.Barrier(size)
    return each(lambda rank: (start.wait(), work(rank))[1], range(size), threads=size)


def gather(channel, message):
    with channel.operation("gather", 30) as operation:
        return operation.agree(message, list, types=(type(message), list[type(message)]))


def test_a_restarted_job_is_not_confused_by_its_predecessors_keys():
    store = dist.HashStore()

    def crash(rank):
        with (
            pytest.raises((RankError, ZeroDivisionError)),
            Channel(store, rank, 3).operation("gather", 30) as operation,
        ):
            operation.agree(1 // rank, list, types=(int, list[int]))

    on_threads(3, crash)
    assert on_threads(3, lambda rank: gather(Channel(store, rank, 3), rank)) == [[0, 1, 2]] * 3


def test_messages_may_be_larger_than_the_store_allows():
    store, messages = dist.HashStore(), [random.Random(rank).randbytes(5 << 20) for rank in range(2)]
    assert on_threads(2, lambda rank: gather(Channel(store, rank, 2), messages[rank])) == [messages] * 2


def test_ranks_are_named_in_spans():
    assert [name_ranks(ranks) for ranks in ([3], [9, *range(1, 8)])] == ["rank 3", "ranks 1-7, 9"]


@pytest.mark.parametrize("seed", range(50))
def test_all_ranks_stop_at_one_boundary_however_far_apart_they_run(seed):
    chance, store = random.Random(seed), dist.HashStore()
    gates, reached, stopped = [Gate(store, "gate") for _ in range(4)], [0] * 4, {}
    wisher, wished_from = chance.randrange(4), chance.randrange(1, 20)
    while running := [rank for rank in range(4) if rank not in stopped]:
        rank = chance.choice(running)
        reached[rank] += 1
        if gates[rank].must_meet(wanted=rank == wisher and reached[rank] >= wished_from):
            stopped[rank] = reached[rank]
    assert len(set(stopped.values())) == 1 and stopped[0] >= wished_from


@pytest.mark.parametrize("wished_at", [1, 2, 7, 20])
def test_ranks_in_lockstep_meet_at_the_very_boundary_where_one_wants_to(wished_at, monkeypatch):
    monkeypatch.setattr("waypost.cluster.gates._PATIENCE_S", 60)
    store = dist.HashStore()

    def pass_boundaries(rank):
        gate = LockstepGate(store, "gate", 4)
        return next(at for at in range(1, 30) if gate.must_meet(wanted=rank == wished_at % 4 and at == wished_at))

    assert on_threads(4, pass_boundaries) == [wished_at] * 4


def test_a_rank_in_lockstep_calls_a_meeting_for_one_that_does_not_come():
    store = dist.HashStore()
    early, late = (LockstepGate(store, "gate", 2) for _ in range(2))
    assert early.must_meet(wanted=False) and late.must_meet(wanted=False)
    early.remove()
    assert store.num_keys() == 0


def test_a_rank_that_comes_just_as_the_other_loses_patience_is_not_left_out_of_a_meeting(monkeypatch):
    monkeypatch.setattr("waypost.cluster.gates._PATIENCE_S", -1)
    store, outcomes = dist.HashStore(), []

    class Overtaken:
        add = store.add

        def compare_set(self, *arguments):
            outcomes.append(LockstepGate(store, "gate", 2).must_meet(wanted=False))
            return store.compare_set(*arguments)

    outcomes.append(LockstepGate(Overtaken(), "gate", 2).must_meet(wanted=False))
    assert outcomes == [False, False]
