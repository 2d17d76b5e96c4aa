"""The bytes of a save that blocks, which are read where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from waypost.device import Arrival, Device, aside, awaited
from waypost.format.hashing import digest
from waypost.saving.device_digests import device_digests
from waypost.saving.overlap import Overlap
from waypost.saving.parcels import PARCEL_BYTES, Delivery, Parcel, parcels_of, send
from waypost.saving.plan import SavePlan, Stretch
from waypost.state import memory
from waypost.state.manifest import Captured

_SMALL_BYTES, _JOINED_BYTES = 32 << 10, 512 << 10
_FETCHED_BYTES = 2 * PARCEL_BYTES  # A power of two, to which torch's pinned allocator would round it up.


class LiveBytes:
    """On the CPU there is no copy, except of small tensors, and of one at a time whose memory is not its bytes."""

    def __init__(self, plan: SavePlan, captured: Captured) -> None:
        self._tensors = plan.tensors(captured)
        self._raw = memory.bytes_if_raw(self._tensors)
        self._devices = list(map(Device.of, self._tensors)) if plan.has_accelerator else None
        self.overlap: Overlap | None = None
        with awaited(set(filter(None, self._devices or ()))):
            pass  # Other threads will read the tensors, on other streams.

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        if (devices := self._devices) is None:
            return self._from_host(stretches)
        return itertools.chain.from_iterable(
            _from_gpus(list(map(self._rows, run))) if is_on_gpu else self._from_host(run)
            for is_on_gpu, run in itertools.groupby(stretches, lambda stretch: devices[stretch.item] is not None)
        )

    def _rows(self, stretch: Stretch) -> torch.Tensor:
        tensor = self._tensors[stretch.item]
        if stretch.stop - stretch.start == tensor.nbytes:
            return tensor
        row_bytes = tensor.nbytes // len(tensor)
        return tensor.detach()[stretch.start // row_bytes : stretch.stop // row_bytes]

    def _from_host(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        small: list[memoryview] = []
        size = 0
        for item, start, stop in stretches:
            raw = self._raw[item] or memory.bytes_of(memory.raw_copy(self._tensors[item]))
            is_small = stop - start <= _SMALL_BYTES
            if small and not (is_small and size < _JOINED_BYTES):
                yield memoryview(bytearray().join(small))
                small, size = [], 0
            if is_small:
                small.append(raw if stop - start == len(raw) else raw[start:stop])
                size += stop - start
            else:
                yield raw[start:stop]
        if small:
            yield memoryview(bytearray().join(small))

    def digests(self, groups: Iterable[Iterable[Stretch]]) -> list[bytes]:
        """A GPU digests its own tensors, which spares them a second trip to the host."""
        if (devices := self._devices) is None:
            return [digest(0, self._from_host(group)) for group in groups]
        listed = list(map(list, groups))
        there = [stretch for group in listed for stretch in group if devices[stretch.item]]
        taken = dict(zip(there, device_digests(list(map(self._rows, there))), strict=True))

        def hashed(stretch: Stretch) -> Iterable[memoryview]:
            return [memoryview(taken[stretch])] if stretch in taken else self._from_host([stretch])

        return [digest(0, itertools.chain.from_iterable(map(hashed, group))) for group in listed]

    def hashing(self, stretches: Iterable[Stretch]) -> AbstractContextManager[None]:
        return nullcontext()


def _from_gpus(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """Each batch is on its way while the one before is written."""
    batches: list[list[Parcel]] = []
    room = 0
    for parcel in parcels_of(tensors, range(len(tensors))):
        if (room := room - (size := sum(parcel.sizes))) < 0:
            batches.append([])
            room = _FETCHED_BYTES - size
        batches[-1].append(parcel)
    on_their_way = [_fetch(batch, tensors) for batch in batches[:1]]
    for number in range(1, len(batches) + 1):
        on_their_way += [_fetch(batch, tensors) for batch in batches[number : number + 1]]
        fetched, arrivals = on_their_way.pop(0)
        for arrival in arrivals:
            arrival.synchronize()
        yield memory.bytes_of(fetched)


def _fetch(parcels: list[Parcel], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[Arrival]]:
    """Into memory from torch's pinned allocator, which takes it back only when the store has let go of the bytes."""
    sizes = [sum(parcel.sizes) for parcel in parcels]
    with aside(devices := Device.holding(tensors[parcel.members[0]] for parcel in parcels)):
        fetched = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=True)
        send(map(Delivery, parcels, fetched.split(sizes)), tensors)
        return fetched, [device.mark() for device in devices]
