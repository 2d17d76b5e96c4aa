"""Which sample stands at each position of the endless stream of epochs, and how far that has been consumed.

Saved positions point into these orders, so their results must never change.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import isqrt
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_MOST_REMEMBERED = 1 << 14


def derive_key(*parts: int | str) -> int:
    """A 64-bit key that is unrelated to the key of any other `parts`."""
    return xxh3_64_intdigest("/".join(map(str, parts)).encode())


class _Round(dict[int, int]):
    """One round's function. It has only `side` arguments, so its results are remembered while they are few."""

    def __init__(self, key: int, side: int) -> None:
        self._key, self._side = key, side

    def __missing__(self, half: int) -> int:
        result = xxh3_64_intdigest(half.to_bytes(8, "little"), self._key) % self._side
        if len(self) < _MOST_REMEMBERED:
            self[half] = result
        return result


class Permutation:
    """A shuffle of `range(size)`, chosen by `key` and read at any place in constant time.

    It is a Feistel network on the smallest square that holds `size` numbers. A result that falls
    outside the range goes through the network again, which keeps the mapping one-to-one.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._side = isqrt(max(size - 1, 0)) + 1
        # On a tiny square a round has few outcomes, and six rounds would favour some orders.
        rounds = 6 if size > 1024 else 16
        self._rounds = [_Round(derive_key(key, number), self._side) for number in range(rounds)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        side = self._side
        while True:
            left, right = divmod(index, side)
            for mixed in self._rounds:
                left, right = right, (left + mixed[right]) % side
            index = left * side + right
            if index < self._size:
                return index


class Place(NamedTuple):
    """Where a position lies. A group is a token file, or the whole of any other dataset."""

    epoch: int
    group: int
    groups_before: int
    samples_before: int


class SampleOrder:
    """Each epoch takes the groups one after another; `shuffle` mixes them, and the samples in each."""

    def __init__(self, sizes: Sequence[int], *, seed: int, shuffle: bool) -> None:
        self._sizes = sizes
        self._first_index = [0, *accumulate(sizes)]
        self.length = self._first_index[-1]
        self.seed = seed
        self.shuffle = shuffle
        # Positions are read mostly in sequence, so the last epoch and the last group are kept.
        self._plan: tuple[int, list[int], list[int]] = (-1, [], [])
        self._mix: tuple[tuple[int, int], Permutation] | None = None

    def place(self, position: int) -> Place:
        epoch, offset = divmod(position, self.length)
        if self._plan[0] != epoch:
            groups = list(range(len(self._sizes)))
            if self.shuffle:
                mix = Permutation(len(groups), derive_key("groups", self.seed, epoch))
                groups = [mix[group] for group in groups]
            self._plan = (epoch, groups, [0, *accumulate(self._sizes[group] for group in groups)])
        _, groups, starts = self._plan
        turn = bisect_right(starts, offset) - 1
        return Place(epoch, groups[turn], turn, offset - starts[turn])

    def indices(self, positions: range) -> list[int]:
        """The dataset indices that are served at these consecutive `positions`."""
        if not self.shuffle:
            return [position % self.length for position in positions]
        found: list[int] = []
        while left := len(positions) - len(found):
            epoch, group, _, offset = self.place(positions[len(found)])
            if self._mix is None or self._mix[0] != (epoch, group):
                key = derive_key("samples", self.seed, epoch, group)
                self._mix = ((epoch, group), Permutation(self._sizes[group], key))
            first, mix = self._first_index[group], self._mix[1].__getitem__
            found += [first + mix(at) for at in range(offset, min(offset + left, self._sizes[group]))]
        return found


@dataclass(frozen=True)
class Cursor:
    """The next position to serve. `skips` are sorted, do not touch, and start after `position`."""

    position: int = 0
    skips: tuple[tuple[int, int], ...] = ()

    def without(self, ranges: Iterable[tuple[int, int]]) -> Cursor:
        """This cursor, with the half-open `ranges` left out as well."""
        position = self.position
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*self.skips, *ranges]):
            if start <= position:
                position = max(position, stop)
            elif merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
            elif start < stop:
                merged.append((start, stop))
        return Cursor(position, tuple(merged))

    def advance(self, count: int) -> Cursor:
        """The cursor after `count` more samples have been served."""
        position = self.position + count
        passed = 0
        for start, stop in self.skips:
            if start > position:
                break
            position += stop - start
            passed += 1
        return Cursor(position, self.skips[passed:])

    def peek(self, count: int) -> list[range]:
        """The positions of the next `count` samples."""
        spans = []
        position = self.position
        for start, stop in self.skips:
            if start >= position + count:
                break
            spans.append(range(position, start))
            count -= start - position
            position = stop
        return [*spans, range(position, position + count)]
