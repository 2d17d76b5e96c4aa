"""Where in its global tensor a live tensor lies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from waypost.errors import UnsavableError
from waypost.format.layout import Box, Runs, Shape, to_runs
from waypost.format.record import Sharding
from waypost.state import torch_private
from waypost.state.memory import box_of
from waypost.state.sharding import Cut, Placement


class Share(NamedTuple):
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
        self._shares: dict[Hashable, list[tuple[Any, Share]]] = {}
        self._meshes: dict[int, tuple[Any, Runs]] = {}

    @property
    def meshes(self) -> list[Any]:
        return [mesh for mesh, _ in self._meshes.values()]

    def share(self, dtensor: Any, key: str) -> Share:
        hashed, compared = torch_private.dtensor_kind(dtensor)
        for other, share in self._shares.get(hashed, ()):
            if other == compared:
                return share
        share = self.place(*torch_private.dtensor_spec(dtensor), tuple(dtensor.shape), key)
        self._shares.setdefault(hashed, []).append((compared, share))
        return share

    def place(self, mesh: Any, placements: Sequence[Any], order: Any, shape: Shape, key: str) -> Share:
        cuts = torch_private.cuts_of(placements, order)
        if cuts is None:
            raise UnsavableError(
                f"{key} has the placements {tuple(placements)}, under which no rank holds its values. "
                "Redistribute it to Shard or Replicate first."
            )
        placement = Placement.of(
            tuple(mesh.shape), self._ranks(mesh), [Cut(m, dim % max(len(shape), 1), n) for m, dim, n in cuts]
        )
        if placement.is_strided_unevenly(shape) and not torch_private.strides_unevenly_as_assumed():
            raise UnsavableError(
                f"{key} has the placements {tuple(placements)} and the uneven shape {shape}, which torch "
                f"{torch.__version__} lays out in a way of its own. Upgrade torch, or redistribute it to Shard."
            )
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return Share(placement, shape, None, [], None)
        return Share(placement, shape, *placement.local(shape, coordinate), placement.replica_at(coordinate))

    def _ranks(self, mesh: Any) -> Runs:
        if id(mesh) not in self._meshes:
            index = {member: rank for rank, member in enumerate(self._members)}
            members = mesh.mesh.flatten().tolist()
            inside = all(member in index for member in members)
            self._meshes[id(mesh)] = mesh, to_runs(index[member] for member in members) if inside else ()
        return self._meshes[id(mesh)][1]


def check_local_shape(share: Share, local: torch.Tensor, key: str) -> None:
    if local.shape != share.local_shape and (share.boxes or local.numel()) and share.local_shape is not None:
        raise UnsavableError(
            f"{key} is a DTensor of shape {share.shape} whose local tensor has shape {tuple(local.shape)}, "
            f"where its placements give {share.local_shape}. Use waypost.Piece for a split of your own."
        )
