"""What must stay small when the ranks are many."""

from pathlib import Path

import pytest
import torch
from crowd import LAYOUTS, crowd, model, traffic
from kit import assert_same
from ranks import run_alone, run_ranks

import waypost
from waypost.saving.coordinator import Coordinator


@pytest.mark.parametrize("layout", LAYOUTS)
def test_neither_the_record_nor_the_messages_grow_with_tensors_times_ranks(run, layout):
    def work(_):
        with crowd(1024) as others, waypost.Checkpointer(run, {"model": model(layout)}) as checkpointer:
            checkpointer.save(1).wait()
            others.received_bytes = 0
            checkpoint = checkpointer.save(2).wait()
            return checkpoint.world_size, Path(checkpoint.url, "checkpoint.json").stat().st_size, others.received_bytes

    ranks, record_bytes, received_bytes = run_alone(work)
    assert ranks == 1024 and record_bytes < 500_000 and received_bytes < 500 * ranks


def test_a_rank_loads_without_the_shards_of_the_others(run):
    def work(_):
        with crowd(1024):
            saved, loaded = model("FSDP2", 50), model("FSDP2", 50)
            with waypost.Checkpointer(run, {"model": saved}) as checkpointer:
                checkpointer.save(1)
            waypost.load(run, {"model": loaded})
            assert_same(*([part.to_local() for part in state.values()] for state in (saved, loaded)))

    run_alone(work)
    assert {path.name.split(".")[1] for path in run.rglob("*.safetensors")} == {"shard_000_of_1024"}


def test_copies_that_begin_to_differ_later_are_all_kept(run):
    """Ranks send one hash over all that has been equal so far, and the rest only when that one differs."""
    odd_ones = [{}, {"a": 2}, {"a": 1}, {"b": 1}, {"n": 2}, {}, {"a": 0, "b": 2, "n": 1}]

    def work(rank):
        order, asked_again, state = Coordinator.order, [], {}

        def watched(*arguments):
            asked_again.append((orders := order(*arguments)) is None)
            return orders

        Coordinator.order = watched
        with waypost.Checkpointer(run, state) as checkpointer:
            for step, odd in enumerate(odd_ones):
                state |= {name: torch.full((3,), step + 100 * (odd.get(name) == rank)) for name in "ab"}
                state["n"] = step + 100 * (odd.get("n") == rank)
                checkpointer.save(step)
        return asked_again.count(True)

    assert run_ranks(3, work)[0] == 3
    for checkpoint, odd in zip(waypost.checkpoints(run), odd_ones, strict=True):
        for name in "abn":
            found = [torch.as_tensor(checkpoint.read(name, rank=rank)).max() for rank in range(3)]
            assert found == [checkpoint.step + 100 * (odd.get(name) == rank) for rank in range(3)]


def test_what_a_rank_asks_of_the_store_for_a_snapshot_does_not_grow_with_the_job(tmp_path, ram):
    few, many = (run_alone(traffic, size, tmp_path / str(size), ram, 1) for size in (64, 4096))
    assert few == many and 2 <= many[0] <= 5
