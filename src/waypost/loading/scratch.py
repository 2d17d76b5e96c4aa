"""Memory that a load reads into where it cannot read into the tensor itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from waypost.device import Arrival, Device
from waypost.format.layout import Shape
from waypost.format.shard_reader import Segment
from waypost.host_memory import HostMemory
from waypost.state import memory

_WORTH_PINNING_BYTES = 1 << 20
_HALF_BYTES = 128 << 20  # The disk stands idle for a moment between two halves.


class Bounce(NamedTuple):
    """Bytes that pass through scratch memory, as their target is strided, on a device, or to be cast."""

    size_bytes: int
    dtype: torch.dtype
    strides: Shape
    target: torch.Tensor


class Scratch:
    """For a GPU there are two pinned halves, so that one is read into and hashed while the other is copied from."""

    def __init__(self, bounces: Sequence[Bounce], limit_bytes: int) -> None:
        self._devices, self._pinned = Device.holding(bounce.target for bounce in bounces), HostMemory()
        size = min(max(limit_bytes, _HALF_BYTES if self._devices else 0), sum(map(_room, bounces)))
        size += -size % 16
        if self._devices and size >= _WORTH_PINNING_BYTES:
            self._halves = list(
                torch.frombuffer(self._pinned.reserve(2 * size), dtype=torch.uint8)[: 2 * size].chunk(2)
            )
            self._pinned.pin(self._devices[0])
        else:
            self._halves = [torch.empty(size, dtype=torch.uint8, device="cpu")]
        self._copying: list[list[Arrival]] = [[] for _ in self._halves]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for device in self._devices:
            device.synchronize()  # Before the memory goes, and so that the script's other streams see the tensors.
        self._pinned.release()

    def read(self, jobs: Sequence[tuple[int, memoryview | Bounce]], fill: Callable[[list[Segment]], None]) -> None:
        """`jobs` are what to fill from each offset of one shard, in order."""
        segments: list[Segment] = []
        waiting: list[tuple[int, Bounce]] = []
        space, used = memory.bytes_of(self._halves[0]), 0
        for start, job in jobs:
            if isinstance(job, memoryview):
                segments.append((start, job))
                continue
            if used + job.size_bytes > len(space):
                self._flush(segments, waiting, fill)
                segments, waiting, space, used = [], [], memory.bytes_of(self._halves[0]), 0
            segments.append((start, space[used : used + job.size_bytes]))
            waiting.append((used, job))
            used += _room(job)
        self._flush(segments, waiting, fill)

    def _flush(
        self, segments: list[Segment], waiting: list[tuple[int, Bounce]], fill: Callable[[list[Segment]], None]
    ) -> None:
        half = self._halves.pop(0)
        for arrival in self._copying.pop(0):
            arrival.synchronize()
        fill(segments)
        for at, (size_bytes, dtype, strides, target) in waiting:
            source = half[at : at + size_bytes].view(dtype).as_strided(target.shape, strides)
            if target.dtype == dtype and not target.is_conj():
                source, target = memory.copyable(source), memory.copyable(target)
            target.copy_(source, non_blocking=Device.of(target) is not None)
        self._halves.append(half)
        self._copying.append([device.mark() for device in self._devices])


def _room(bounce: Bounce) -> int:
    return bounce.size_bytes + 15 & ~15
