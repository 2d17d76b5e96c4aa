"""Shards under a prefix strategy, which nothing but the save is told about."""

import pytest
import torch
from kit import assert_same
from ranks import run_ranks
from storage.faulty import damage, half, keys_under, state_at

import waypost
from waypost.storage import (
    BinaryPrefixStrategy,
    DefaultPrefixStrategy,
    HexPrefixStrategy,
    RoundRobinPrefixStrategy,
    S3PrefixStrategyBase,
)
from waypost.storage.locations import open_store

on_s3 = pytest.mark.parametrize("place", ["moto"], indirect=True)


class ByNode(S3PrefixStrategyBase):
    def generate_prefix(self, rank):
        return f"node {rank}/"


# Built here, where there is no process group. Each comes with the prefixes of ranks 0 and 1.
STRATEGIES = {
    "default": (DefaultPrefixStrategy(), ["__0_", "__1_"]),
    "binary": (BinaryPrefixStrategy(epoch_num=3), ["0000000000/epoch_3/__0_", "1000000000/epoch_3/__1_"]),
    "hex": (HexPrefixStrategy(min_prefix_length=2), ["00/__0_", "10/__1_"]),
    "round-robin": (RoundRobinPrefixStrategy(["a/b", "c"]), ["a/b/__0_", "c/__1_"]),
    "slashes": (RoundRobinPrefixStrategy(["a/", "/b//"], 0), ["a/epoch_0/__0_", "b/epoch_0/__1_"]),
    "subclass": (ByNode(), ["node 0/", "node 1/"]),
}


def shards_under(store):
    return [key for key in keys_under(store) if key.endswith(".safetensors")]


def test_every_strategy_spreads_two_ranks_under_the_same_prefixes_at_every_step(moto):
    def save_each(rank, url, options):
        for name, (strategy, _) in STRATEGIES.items():
            for step in (1, 2):
                where = f"{url}/{name}"
                waypost.save(where, half(rank, step), step=step, prefix_strategy=strategy, storage_options=options)
            loaded = half(1 - rank, 0)
            waypost.load(f"{where}/step_00000001-a0001", loaded, storage_options=options)
            assert_same(loaded["weights"].tensor, half(1 - rank, 1)["weights"].tensor)

    url, options = moto.new_url(), moto.options()
    run_ranks(2, save_each, url, options)

    for name, (_, prefixes) in STRATEGIES.items():
        found = [key.partition("step_")[0] for key in shards_under(open_store(f"{url}/{name}", options))]
        assert found == sorted(2 * prefixes), name
        state = {"weights": torch.zeros(8)}
        waypost.load(f"{url}/{name}", state, storage_options=options)
        assert state["weights"].tolist() == [20.0] * 4 + [21.0] * 4


@pytest.mark.usefixtures("no_rival")
def test_spread_shards_are_loaded_verified_pinned_and_deleted_without_the_strategy(place, store):
    options = {"storage_options": place.options}
    first = waypost.save(place.url, state_at(1), step=1, prefix_strategy=HexPrefixStrategy(epoch_num=0), **options)
    waypost.save(place.url, state_at(2), step=2, prefix_strategy=ByNode(), **options)
    kept, doomed = shards_under(store)
    assert kept.startswith("0000000000/epoch_0/__0_step_00000001") and doomed.startswith("node 0/step_00000002")

    [lone], state = waypost.checkpoints(first.url, **options), state_at(0)
    lone.verify()
    lone.pin()
    waypost.load(first.url, state, **options)
    assert_same(state, state_at(1))

    with waypost.Checkpointer(place.url, state, keep=waypost.Keep(last=1), **options) as checkpointer:
        assert checkpointer.resume() == 2
        assert_same(state, state_at(2))
        checkpointer.save(3)
    assert [key for key in keys_under(store) if "step_00000002" in key] == []

    damage(store, kept)
    with pytest.raises(waypost.CorruptError, match=kept):
        lone.verify()


@on_s3
def test_a_checkpoint_folder_at_the_top_of_a_bucket_finds_its_spread_shards(place):
    options = {"storage_options": place.options}
    saved = waypost.save("s3://bucket", state_at(1), step=1, prefix_strategy=HexPrefixStrategy(), **options)
    state = state_at(0)
    waypost.load(saved.url + "/", state, **options)
    assert_same(state, state_at(1))


@on_s3
@pytest.mark.parametrize("prefix", ["../", "/", "s3://other/"])
def test_a_prefix_that_leaves_the_run_is_refused_before_anything_is_written(place, store, prefix):
    with pytest.raises(ValueError, match="inside the run"):
        waypost.save(place.url, state_at(1), prefix_strategy=lambda rank: prefix, storage_options=place.options)
    assert keys_under(store) == []
