"""The prefix strategies, against those of the Amazon S3 Connector for PyTorch."""

import pytest
from storage.faulty import run_python

from waypost import storage
from waypost.storage import (
    BinaryPrefixStrategy,
    DefaultPrefixStrategy,
    HexPrefixStrategy,
    NumericPrefixStrategy,
    RoundRobinPrefixStrategy,
    S3PrefixStrategyBase,
)


@pytest.mark.parametrize(
    ("strategy", "rank", "prefix"),
    [
        (DefaultPrefixStrategy(), 7, "__7_"),
        (HexPrefixStrategy(prefix_count=257), 100, "4600000000/__100_"),
        (HexPrefixStrategy(min_prefix_length=1, prefix_count=257), 10, "a00/__10_"),
        (BinaryPrefixStrategy(3, prefix_count=4), 3, "1100000000/epoch_3/__3_"),
        (BinaryPrefixStrategy(0, 1, 4), 5, "10/epoch_0/__5_"),
        (BinaryPrefixStrategy(), 3, "0000000000/__3_"),
        (RoundRobinPrefixStrategy(["a", "b"], 2), 3, "b/epoch_2/__3_"),
        (RoundRobinPrefixStrategy(["/a//b/"]), 0, "a/b/__0_"),
        (RoundRobinPrefixStrategy([""]), 0, "__0_"),
    ],
)
def test_prefixes(strategy, rank, prefix):
    assert strategy(rank) == strategy.generate_prefix(rank) == prefix


@pytest.mark.parametrize("name", ["BinaryPrefixStrategy", "HexPrefixStrategy"])
def test_patterns_and_attributes_equal_the_connectors(name):
    connector = pytest.importorskip("s3torchconnector.dcp.s3_prefix_strategy")
    for count in (None, 1, 2, 15, 16, 17, 256, 257, 1025):
        for arguments in ((None, 10, count), (0, 1, count), (7, 3, count)):
            ours, theirs = (getattr(module, name)(*arguments) for module in (storage, connector))
            assert [ours(rank) for rank in range(300)] == [theirs(rank) for rank in range(300)]
            for attribute in ("base", "epoch_num", "min_prefix_len", "prefix_count", "prefix_map"):
                assert getattr(ours, attribute) == getattr(theirs, attribute)


def test_a_strategy_built_before_the_process_group_still_spreads():
    printed = run_python("""
        from waypost.storage import BinaryPrefixStrategy
        strategy = BinaryPrefixStrategy(min_prefix_length=1)
        print(strategy(6))
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        print(strategy(6), strategy.prefix_count)
    """)
    assert printed.split() == ["0/__6_", "011/__6_", "8"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: HexPrefixStrategy(min_prefix_length=0),
        lambda: HexPrefixStrategy(epoch_num="1"),
        lambda: BinaryPrefixStrategy(prefix_count=0),
        lambda: BinaryPrefixStrategy(prefix_count=2.0),
        lambda: RoundRobinPrefixStrategy([]),
        lambda: RoundRobinPrefixStrategy("abc"),
        lambda: RoundRobinPrefixStrategy(["a"], 1.5),
        lambda: RoundRobinPrefixStrategy(["a", "../b"]),
        lambda: RoundRobinPrefixStrategy(["s3://bucket/a"]),
    ],
)
def test_bad_arguments_are_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()


def test_the_bases_are_abstract_and_a_subclass_is_callable():
    class ByNode(S3PrefixStrategyBase):
        def generate_prefix(self, rank):
            return f"node{rank // 8}/"

    assert ByNode()(17) == "node2/"
    for build in (S3PrefixStrategyBase, lambda: NumericPrefixStrategy(8)):
        with pytest.raises(TypeError, match="abstract"):
            build()
