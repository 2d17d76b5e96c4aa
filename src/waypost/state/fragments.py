"""Flat shards: a rank holds a range of each parameter's elements, in one long tensor beside other parameters' ranges.

A library with flat shards only says which range lies where, as a `Fragment`. `kinds/fragments.py` stores those.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch

from waypost.format.layout import Box, Shape, strides_for
from waypost.state.markers import Piece


class Fragment(NamedTuple):
    """This rank's elements of one tensor, which may be none."""

    shape: Shape
    """The whole tensor's."""
    start: int
    size: int
    flat: torch.Tensor
    """The contiguous tensor that holds them, from `at` on."""
    at: int
    order: Shape | None = None
    """The dimensions by falling stride, where `start` and `size` do not count row by row."""
    within: Box | None = None
    """The box in which `start` and `size` count, where the tensor is split into boxes before it is flattened."""
    is_padded: bool = False
    """The tensor's last rows are padding, whose length depends on the layout."""

    def parts(self, flat: torch.Tensor | None = None) -> list[tuple[Box, torch.Tensor]]:
        """Views of `self.flat`, or of a contiguous tensor that is laid out as that is."""
        values = (self.flat if flat is None else flat).detach()
        first = int(values.storage_offset()) + self.at
        strides, cuts = _cuts(self.within or Box.whole(self.shape), self.start, self.size, self.order)
        return [(box, values.as_strided(box.size, strides, first + at)) for box, at in cuts]

    def pieces(self, flat: torch.Tensor | None = None) -> list[Piece]:
        return [Piece(part, offset=box.offset, global_shape=self.shape) for box, part in self.parts(flat)]


@lru_cache(maxsize=1 << 14)
def _cuts(within: Box, start: int, size: int, order: Shape | None) -> tuple[Shape, list[tuple[Box, int]]]:
    """The strides of all boxes, and each box with its distance from the first."""
    dims = order or range(len(within.size))
    back, cuts, at = [dims.index(dim) for dim in range(len(dims))], [], 0
    for box in boxes_of(tuple(within.size[dim] for dim in dims), start, start + size):
        offset, extent = (tuple(each[dim] for dim in back) for each in box)
        cuts.append((Box(tuple(map(operator.add, within.offset, offset)), extent), at))
        at += math.prod(extent)
    return strides_for(within.size, order), cuts


def boxes_of(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold a stretch of a row-major tensor, in its order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])

    def within(index: int, first: int, last: int) -> Iterator[Box]:
        for offset, size in boxes_of(shape[1:], first - index * row, last - index * row):
            yield Box((index, *offset), (1, *size))

    low, high = -(-start // row), stop // row
    if low > high:
        yield from within(high, start, stop)
        return
    yield from within(low - 1, start, low * row)
    if high > low:
        yield Box((low, *[0] * len(shape[1:])), (high - low, *shape[1:]))
    yield from within(high, high * row, stop)
