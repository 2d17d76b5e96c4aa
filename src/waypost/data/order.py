"""Which sample stands at each position of the endless stream of epochs.

Saved positions point into these orders, so their results must never change.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from waypost.data.permutation import Permutation, derive_key


class Place(NamedTuple):
    """Where a position lies. A group is a token file, or the whole of any other dataset."""

    epoch: int
    group: int
    groups_before: int
    samples_before: int


class Order:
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

    def index(self, position: int) -> int:
        """The dataset index that is served at `position`."""
        if not self.shuffle:
            return position % self.length
        epoch, group, _, offset = self.place(position)
        if self._mix is None or self._mix[0] != (epoch, group):
            key = derive_key("samples", self.seed, epoch, group)
            self._mix = ((epoch, group), Permutation(self._sizes[group], key))
        return self._first_index[group] + self._mix[1][offset]
