"""Memory that a load reads into where it cannot read into the tensor itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from waypost.device import Arrival, Device
from waypost.format.layout import Shape
from waypost.format.shard_reader import Segment
from waypost.host_memory import HostMemory
from waypost.state import memory, torch_private

_WORTH_PINNING_BYTES = 1 << 20
_HALF_BYTES = 128 << 20  # The disk stands idle for a moment between two halves.
_SENT_ALONE_BYTES, _PARCEL_BYTES = 4 << 20, 32 << 20


class Bounce(NamedTuple):
    """Bytes that pass through scratch memory, as their target is strided, on a device, or to be cast."""

    size_bytes: int
    dtype: torch.dtype
    strides: Shape
    target: torch.Tensor

    def pair(self, space: torch.Tensor, at: int) -> tuple[torch.Tensor, torch.Tensor]:
        """What to copy into, and what from, if its bytes are at `at` in `space`."""
        source = space[at : at + self.size_bytes].view(self.dtype).as_strided(self.target.shape, self.strides)
        if self.target.dtype == self.dtype and not self.target.is_conj():
            return memory.copyable(self.target), memory.copyable(source)
        return self.target, source

    @property
    def joins_a_parcel(self) -> bool:
        """Whether its bytes go to a GPU together with others, and are put into their target there."""
        target = self.target
        is_direct = self.size_bytes == target.nbytes > _SENT_ALONE_BYTES and self.dtype == target.dtype
        return Device.of(target) is not None and not (is_direct and memory.is_dense(target))


class Scratch:
    """The targets hold their values once `with` is left. Use it in inference mode.

    For a GPU there are two pinned halves, so that one is read into and hashed while the other is copied from. A half is
    filled from both ends, so that the small tensors lie together, and can leave in a few parcels.
    """

    def __init__(self, bounces: Sequence[Bounce], limit_bytes: int) -> None:
        self._devices, self._pinned = Device.holding(bounce.target for bounce in bounces), HostMemory()
        total = sum(map(_room, bounces))
        size = min(max(limit_bytes, _HALF_BYTES if self._devices else 0), total)
        size += -size % 16
        if self._devices and size >= _WORTH_PINNING_BYTES:
            both = size if size == total else 2 * size
            self._halves = list(torch.frombuffer(self._pinned.reserve(both), dtype=torch.uint8)[:both].split(size))
            self._pinned.pin(self._devices[0])
        else:
            self._halves = [torch.empty(size, dtype=torch.uint8, device="cpu")]
        self._copying: list[list[Arrival]] = [[] for _ in self._halves]
        self._low = self._high = 0
        """Where the free part of the current half begins and ends."""
        self._begin_half()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._empty_half()
        finally:
            for device in self._devices:
                # Before the memory goes, and so that the script's other streams see the tensors.
                device.mark().synchronize()
            self._pinned.release()

    def read(self, jobs: Sequence[tuple[int, memoryview | Bounce]], fill: Callable[[list[Segment]], object]) -> None:
        """`jobs` are what to fill from each offset of one shard, in order."""
        segments: list[Segment] = []
        for start, job in jobs:
            if isinstance(job, memoryview):
                segments.append((start, job))
                continue
            if _room(job) > self._high - self._low:
                fill(segments)
                segments = []
                self._empty_half()
                self._begin_half()
            if self._devices and job.joins_a_parcel:
                at = self._high = self._high - _room(job)
                self._in_parcels.append((at, job))
            else:
                at, self._low = self._low, self._low + _room(job)
                self._alone.append((at, job))
            segments.append((start, self._space[at : at + job.size_bytes]))
        fill(segments)

    def _begin_half(self) -> None:
        for arrival in self._copying.pop(0):
            arrival.synchronize()
        self._space = memory.bytes_of(self._halves[0])
        self._low, self._high = 0, len(self._space)
        self._alone: list[tuple[int, Bounce]] = []
        self._in_parcels: list[tuple[int, Bounce]] = []

    def _empty_half(self) -> None:
        half = self._halves.pop(0)
        for at, bounce in self._alone:
            target, source = bounce.pair(half, at)
            target.copy_(source, non_blocking=Device.of(target) is not None)
        parcels: dict[tuple[torch.device, int], list[tuple[int, Bounce]]] = {}
        for at, bounce in reversed(self._in_parcels):
            parcels.setdefault((bounce.target.device, at // _PARCEL_BYTES), []).append((at, bounce))
        for (place, _), members in parcels.items():
            _unpack(half, place, members)
        self._halves.append(half)
        self._copying.append([device.mark() for device in self._devices])


def _unpack(half: torch.Tensor, place: torch.device, members: list[tuple[int, Bounce]]) -> None:
    """One copy to the device, and there one call for all the plain tensors."""
    first, (last, final) = members[0][0], members[-1]
    parcel = half[first : last + _room(final)].to(place, non_blocking=True)
    targets, sources = [], []
    for at, bounce in members:
        target, source = bounce.pair(parcel, at - first)
        if target.dtype == source.dtype and memory.is_dense(target) and source.is_contiguous():
            # As bytes, since a GPU's bulk copy turns every float16 NaN into the same one.
            targets.append(memory.flat_bytes(target.detach()))
            sources.append(parcel[at - first :][: target.nbytes])
        else:
            target.copy_(source)
    torch_private.copy_all(targets, sources)


def _room(bounce: Bounce) -> int:
    return bounce.size_bytes + 15 & ~15
