"""Where each rank's files go, so that S3's limit on requests for each prefix does not bind.

The classes, arguments and results are those of the Amazon S3 Connector for PyTorch.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _check_epoch(epoch_num: int | None) -> None:
    if epoch_num is not None and not _is_int(epoch_num):
        raise ValueError(f"epoch_num must be an int or None, not {epoch_num!r}.")


def _ending(epoch_num: int | None, rank: int) -> str:
    return f"__{rank}_" if epoch_num is None else f"epoch_{epoch_num}/__{rank}_"


def _world_size() -> int:
    # Nobody has a process group without having imported torch, which this package must not do.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


class S3PrefixStrategyBase(ABC):
    """Gives each rank the start of its files' paths. Subclasses define `generate_prefix`."""

    def __call__(self, rank: int) -> str:
        return self.generate_prefix(rank)

    @abstractmethod
    def generate_prefix(self, rank: int) -> str:
        """The start of the paths of `rank`'s files, relative to the run."""


class DefaultPrefixStrategy(S3PrefixStrategyBase):
    """`__{rank}_`"""

    def generate_prefix(self, rank: int) -> str:
        return _ending(None, rank)


class NumericPrefixStrategy(S3PrefixStrategyBase):
    """`{pattern}/epoch_{n}/__{rank}_`, where the pattern is `rank % prefix_count`, padded and reversed.

    Without a `prefix_count`, the world size is looked up at each use, so a strategy may be built before
    the process group.
    """

    def __init__(
        self,
        base: int,
        epoch_num: int | None = None,
        min_prefix_length: int = 10,
        prefix_count: int | None = None,
    ) -> None:
        _check_epoch(epoch_num)
        if not _is_int(min_prefix_length) or min_prefix_length < 1:
            raise ValueError(f"min_prefix_length must be a positive int, not {min_prefix_length!r}.")
        if prefix_count is not None and (not _is_int(prefix_count) or prefix_count < 1):
            raise ValueError(f"prefix_count must be a positive int or None, not {prefix_count!r}.")
        self.base = base
        self.epoch_num = epoch_num
        self.min_prefix_len = min_prefix_length
        self._prefix_count = prefix_count

    @property
    def prefix_count(self) -> int:
        return self._prefix_count or _world_size()

    @property
    def prefix_map(self) -> list[str]:
        """Every pattern, in the order of the ranks that first use them."""
        count = self.prefix_count
        return [self._pattern(number, count) for number in range(count)]

    def generate_prefix(self, rank: int) -> str:
        count = self.prefix_count
        return f"{self._pattern(rank % count, count)}/{_ending(self.epoch_num, rank)}"

    def _pattern(self, number: int, count: int) -> str:
        length = len(self._format_number(count - 1, self.min_prefix_len))
        # Reversed, so that neighbouring ranks differ in the first character.
        return self._format_number(number, length)[::-1]

    @abstractmethod
    def _format_number(self, number: int, length: int) -> str:
        """`number` in this strategy's base, padded with zeros to `length` digits."""


class BinaryPrefixStrategy(NumericPrefixStrategy):
    """Patterns in binary: rank 3 of 4 gets `1100000000/__3_`."""

    def __init__(
        self, epoch_num: int | None = None, min_prefix_length: int = 10, prefix_count: int | None = None
    ) -> None:
        super().__init__(2, epoch_num, min_prefix_length, prefix_count)

    def _format_number(self, number: int, length: int) -> str:
        return f"{number:0{length}b}"


class HexPrefixStrategy(NumericPrefixStrategy):
    """Patterns in hexadecimal: rank 100 of 257 gets `4600000000/__100_`."""

    def __init__(
        self, epoch_num: int | None = None, min_prefix_length: int = 10, prefix_count: int | None = None
    ) -> None:
        super().__init__(16, epoch_num, min_prefix_length, prefix_count)

    def _format_number(self, number: int, length: int) -> str:
        return f"{number:0{length}x}"


class RoundRobinPrefixStrategy(S3PrefixStrategyBase):
    """`{prefix}/epoch_{n}/__{rank}_`, where the ranks take turns through `user_prefixes`.

    Spare slashes in a prefix are dropped. The connector keeps them, but a key with `//` cannot be copied to a folder.
    """

    def __init__(self, user_prefixes: Iterable[str], epoch_num: int | None = None) -> None:
        _check_epoch(epoch_num)
        prefixes = [] if isinstance(user_prefixes, str) else list(user_prefixes or ())
        if not prefixes or not all(isinstance(prefix, str) for prefix in prefixes):
            raise ValueError(f"user_prefixes must be a list of one or more strings, not {user_prefixes!r}.")
        if outside := [prefix for prefix in prefixes if "://" in prefix or ".." in prefix.split("/")]:
            raise ValueError(f"user_prefixes must be paths inside the run, not {outside[0]!r}.")
        self.user_prefixes = prefixes
        self.epoch_num = epoch_num

    def generate_prefix(self, rank: int) -> str:
        folders = self.user_prefixes[rank % len(self.user_prefixes)].split("/")
        return "/".join([*filter(None, folders), _ending(self.epoch_num, rank)])
