"""Which boxes of a tensor each place on a device mesh holds. Arithmetic only."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from waypost.format.layout import Box, Grid, Runs, Shape, from_runs

Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Stretches of one dimension, as (start, size), in the order in which a local tensor holds them."""


class Cut(NamedTuple):
    """One mesh dimension's division of one tensor dimension."""

    mesh_dim: int
    dim: int
    factor: int
    """Above 1, the dimension is first split in so many, and each place takes its share of each."""


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """Chunk `index` of `count`, as `torch.chunk` cuts: equal ones, then a smaller one, then empty ones."""
    each = -(-sum(size for _, size in spans) // count)
    low, high = each * index, each * (index + 1)
    taken = []
    for start, size in spans:
        if (length := min(high, size) - max(low, 0)) > 0:
            taken.append((start + max(low, 0), length))
        low, high = low - size, high - size
    return tuple(taken)


def _spans(size: int, steps: Iterable[tuple[int, int, int]]) -> Spans:
    spans: Spans = ((0, size),) if size else ()
    for count, factor, index in steps:
        spans = tuple(s for part in range(factor) for s in _chunk(_chunk(spans, factor, part), count, index))
    return spans


@lru_cache(maxsize=256)
def _slices(size: int, cuts: tuple[Cut, ...], mesh: Shape) -> tuple[list[int], list[int]]:
    """The sizes of one dimension's slices in order, and what each adds to its holder's place in the mesh."""
    slices = []
    for indices in itertools.product(*(range(mesh[cut.mesh_dim]) for cut in cuts)):
        chosen = list(zip(cuts, indices, strict=True))
        place = sum(index * math.prod(mesh[cut.mesh_dim + 1 :]) for cut, index in chosen)
        spans = _spans(size, ((mesh[cut.mesh_dim], cut.factor, index) for cut, index in chosen))
        slices += [(start, length, place) for start, length in spans]
    slices.sort()
    return [length for _, length, _ in slices], [place for _, _, place in slices]


class Placement(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """How a DTensor lies on its mesh. It is the same on every rank of that mesh."""

    mesh: Shape
    ranks: Runs
    """The mesh's ranks in row-major order; empty if some are outside the group that saves."""
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, mesh: Shape, ranks: Runs, cuts: Sequence[Cut]) -> Placement:
        ordered: list[Cut] = []
        for cut in reversed(cuts):
            # FSDP2 over tensor parallelism says "strided" for a plain cut that is made after later ones.
            later = [index for index, other in enumerate(ordered) if other.dim == cut.dim]
            at, factor = 0, 1
            for index in later:
                if factor >= cut.factor or ordered[index].factor != 1:
                    break
                at, factor = index + 1, factor * mesh[ordered[index].mesh_dim]
            ordered.insert(*((at, cut._replace(factor=1)) if factor == cut.factor else (0, cut)))
        return cls(mesh, ranks, tuple(ordered))

    @property
    def replica_dims(self) -> list[int]:
        return [dim for dim in range(len(self.mesh)) if all(cut.mesh_dim != dim for cut in self.cuts)]

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh[dim] for dim in self.replica_dims)

    def is_strided_unevenly(self, shape: Shape) -> bool:
        return any(
            shape[cut.dim] % math.prod(self.mesh[c.mesh_dim] * c.factor for c in self.cuts if c.dim == cut.dim)
            for cut in self.cuts
            if cut.factor > 1
        )

    def replica_at(self, coordinate: Sequence[int]) -> int:
        """Which of the whole copies of the tensor the place `coordinate` is part of."""
        replica = 0
        for dim in self.replica_dims:
            replica = replica * self.mesh[dim] + coordinate[dim]
        return replica

    def local(self, shape: Shape, coordinate: Sequence[int]) -> tuple[Shape, list[tuple[Box, Shape]]]:
        """The shape held at `coordinate`, and each of its boxes with its offset in the local tensor."""
        dims = []
        for dim, size in enumerate(shape):
            cuts = [cut for cut in self.cuts if cut.dim == dim]
            spans = _spans(size, ((self.mesh[c.mesh_dim], c.factor, coordinate[c.mesh_dim]) for c in cuts))
            within = itertools.accumulate((length for _, length in spans), initial=0)
            dims.append([(start, length, at) for (start, length), at in zip(spans, within, strict=False)])
        boxes = [
            (Box(tuple(c[0] for c in cell), tuple(c[1] for c in cell)), tuple(c[2] for c in cell))
            for cell in itertools.product(*dims)
        ]
        return tuple(sum(length for _, length, _ in dim) for dim in dims), boxes

    def layout(self, shape: Shape, replica: int) -> Grid:
        """Where the pieces of a non-empty tensor lie when the ranks of `replica` write them."""
        first = 0
        for dim in reversed(self.replica_dims):
            replica, index = divmod(replica, self.mesh[dim])
            first += index * math.prod(self.mesh[dim + 1 :])
        places = np.array([first])
        sizes = []
        for dim, size in enumerate(shape):
            lengths, adds = _slices(size, tuple(cut for cut in self.cuts if cut.dim == dim), self.mesh)
            sizes.append(lengths)
            places = np.add.outer(places, adds).ravel()
        return Grid.of(sizes, np.fromiter(from_runs(self.ranks), np.int64)[places].tolist())
