"""Which boxes of a tensor each place on a device mesh holds, and so where a live DTensor lies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import torch

from waypost.errors import UnsavableError
from waypost.format.layout import Box, Grid, Runs, Shape, from_runs, to_runs
from waypost.format.record import Sharding
from waypost.state import torch_private
from waypost.state.memory import box_of

Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Stretches of one dimension, as (start, size), in the order in which a local tensor holds them."""


class Split(NamedTuple):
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
def _slices(size: int, cuts: tuple[Split, ...], mesh: Shape) -> tuple[list[int], list[int]]:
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
    cuts: tuple[Split, ...]

    @classmethod
    def of(cls, mesh: Shape, ranks: Runs, cuts: Sequence[Split]) -> Placement:
        ordered: list[Split] = []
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


class MeshShare(NamedTuple):
    """This rank's share of a DTensor."""

    placement: Placement
    shape: Shape
    local_shape: Shape | None
    """None on a rank that is not in the mesh."""
    boxes: list[tuple[Box, Shape]]
    replica: int | None

    def parts(self, local: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        if len(self.boxes) == 1:
            return [(self.boxes[0][0], local)]
        return [(box, box_of(local, at, box.size)) for box, at in self.boxes]

    def sharding(self) -> Sharding:
        dims = {cut.mesh_dim: cut.dim for cut in self.placement.cuts}
        return Sharding(self.placement.mesh, tuple(map(dims.get, range(len(self.placement.mesh)))))


class Locator:
    """Works out shares, once for all the DTensors that are alike. It lives for one save or load."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = members
        self._shares: dict[Hashable, list[tuple[Any, MeshShare]]] = {}
        self._meshes: dict[int, tuple[Any, Runs]] = {}

    @property
    def meshes(self) -> list[Any]:
        return [mesh for mesh, _ in self._meshes.values()]

    def share(self, dtensor: Any, key: str) -> MeshShare:
        hashed, compared = torch_private.dtensor_kind(dtensor)
        for other, share in self._shares.get(hashed, ()):
            if other == compared:
                return share
        share = self.place(*torch_private.dtensor_spec(dtensor), tuple(dtensor.shape), key)
        self._shares.setdefault(hashed, []).append((compared, share))
        return share

    def place(self, mesh: Any, placements: Sequence[Any], order: Any, shape: Shape, key: str) -> MeshShare:
        cuts = torch_private.cuts_of(placements, order)
        if cuts is None:
            raise UnsavableError(
                f"{key} has the placements {tuple(placements)}, under which no rank holds its values. "
                "Redistribute it to Shard or Replicate first."
            )
        placement = Placement.of(
            tuple(mesh.shape), self._ranks(mesh), [Split(m, dim % max(len(shape), 1), n) for m, dim, n in cuts]
        )
        if placement.is_strided_unevenly(shape) and not torch_private.strides_unevenly_as_assumed():
            raise UnsavableError(
                f"{key} has the placements {tuple(placements)} and the uneven shape {shape}, which torch "
                f"{torch.__version__} lays out in a way of its own. Upgrade torch, or redistribute it to Shard."
            )
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return MeshShare(placement, shape, None, [], None)
        return MeshShare(placement, shape, *placement.local(shape, coordinate), placement.replica_at(coordinate))

    def _ranks(self, mesh: Any) -> Runs:
        if id(mesh) not in self._meshes:
            index = {member: rank for rank, member in enumerate(self._members)}
            members = mesh.mesh.flatten().tolist()
            inside = all(member in index for member in members)
            self._meshes[id(mesh)] = mesh, to_runs(index[member] for member in members) if inside else ()
        return self._meshes[id(mesh)][1]


def check_local_shape(share: MeshShare, local: torch.Tensor, key: str) -> None:
    if local.shape != share.local_shape and (share.boxes or local.numel()) and share.local_shape is not None:
        raise UnsavableError(
            f"{key} is a DTensor of shape {share.shape} whose local tensor has shape {tuple(local.shape)}, "
            f"where its placements give {share.local_shape}. Use waypost.Piece for a split of your own."
        )
