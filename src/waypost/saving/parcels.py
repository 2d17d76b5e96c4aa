"""Parcels: how tensors leave a device. Small ones are gathered there, and large ones are cut up.

Each copy to the host has a fixed cost, which for a small tensor is many times that of its bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from waypost.format.layout import Box
from waypost.loading.slabs import slabs
from waypost.state import memory, torch_private

PARCEL_BYTES = 32 << 20
"""The largest, which bounds what a save takes of a device's memory."""
_GATHERED_BYTES = 4 << 20


class Parcel(NamedTuple):
    """Whole tensors of one dtype on one device, end to end; or a slab of one tensor."""

    members: list[int]
    """Positions in the list of tensors that it was made for."""
    sizes: list[int]
    """The bytes that it has of each member."""
    slab: Box | None = None
    start: int = 0
    """Where the slab's bytes begin among those of its tensor."""

    def packed(self, tensors: Sequence[torch.Tensor], *, is_private: bool = False) -> torch.Tensor:
        """The bytes of its values, on their device. Unless `is_private`, that may be a tensor's own memory."""
        held = list(map(tensors.__getitem__, self.members))
        if memory.copyable(held[0]) is not held[0]:
            held = list(map(memory.copyable, held))
        source = memory.box_of(held[0], *self.slab) if self.slab else held[0]
        if len(held) > 1:
            source = torch_private.joined(held)
        elif is_private or not memory.is_dense(source):
            # On the device, since a copy to the host would apply a lazy conjugation before its bytes have come.
            source = torch.empty(source.shape, dtype=source.dtype, device=source.device).copy_(source)
        return memory.flat_bytes(source)


def parcels_of(
    tensors: Sequence[torch.Tensor], positions: Iterable[int], may_follow: Callable[[int, int], bool] = lambda *_: True
) -> Iterator[Parcel]:
    """For the tensors at `positions`, in that order. How a tensor is cut depends on its shape and dtype alone."""
    parcel, room, kind = Parcel([], []), 0, None
    for at in positions:
        size, kind_before, kind = (tensor := tensors[at]).nbytes, kind, (tensor.dtype, tensor.device)
        if parcel.members and not (
            size <= min(room, _GATHERED_BYTES) and kind == kind_before and may_follow(parcel.members[-1], at)
        ):
            yield parcel
            parcel = Parcel([], [])
        if size > _GATHERED_BYTES:
            start = 0
            for slab in slabs(tuple(tensor.shape), PARCEL_BYTES // tensor.itemsize):
                yield Parcel([at], [part := math.prod(slab.size) * tensor.itemsize], slab, start)
                start += part
        elif size:
            room = (room if parcel.members else PARCEL_BYTES) - size
            parcel.members.append(at)
            parcel.sizes.append(size)
    if parcel.members:
        yield parcel


class Delivery(NamedTuple):
    parcel: Parcel
    target: torch.Tensor
    """As many bytes on the host."""


@torch.inference_mode()
def send(deliveries: Iterable[Delivery], tensors: Sequence[torch.Tensor]) -> None:
    """Queue the copies on this thread's streams."""
    for parcel, target in deliveries:
        try:
            target.copy_(parcel.packed(tensors), non_blocking=True)
        except torch.OutOfMemoryError:
            if len(parcel.members) == 1:
                raise
            singles = (Parcel([at], [size]) for at, size in zip(parcel.members, parcel.sizes, strict=True))
            send(map(Delivery, singles, target.split(parcel.sizes)), tensors)
