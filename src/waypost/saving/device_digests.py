"""The digest that a device takes of a tensor, to compare replicas and to check an overlapped copy.

A tensor's bytes are read as 32-bit words, in rows. Each word is multiplied by a random 64-bit weight for its place in
the row, and the row is summed modulo 2^64. The host hashes the sums in their order. Two different rows have the same
sum with a chance of at most 2^-33, whatever the difference is, and near 2^-64 unless only the words' top bits differ.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
import xxhash

from waypost.device import Device, awaited
from waypost.saving.parcels import Parcel, parcels_of
from waypost.state import memory

_ROW_WORDS = 16 << 10


class RowSums:
    """Of parcels, as they pass. The sums stay on their devices until `digests` fetches them all at once."""

    def __init__(self) -> None:
        self._blocks: dict[torch.device, list[tuple[list[int], torch.Tensor]]] = defaultdict(list)
        """Some tensors' positions, and a line of sums for each."""

    def add(self, parcel: Parcel, packed: torch.Tensor) -> None:
        """Queue the work on this thread's stream. Neighbours of one size are summed together."""
        weights, blocks, first, start = _weights(packed.device), self._blocks[packed.device], 0, 0
        for size, alike in itertools.groupby(parcel.sizes):
            members = parcel.members[first : (first := first + len(list(alike)))]
            data = packed[start : (start := start + size * len(members))].view(-1, size)
            if size % 4 or data.storage_offset() % 4:
                data = torch.cat([data, data.new_zeros(len(members), 4 - size % 4)], 1)[:, : size + -size % 4]
            words = data.view(torch.int32)
            rows, rest = divmod(words.shape[1], _ROW_WORDS)
            if rows:
                body = words[:, :-rest] if rest else words
                blocks.append((members, (body.view(-1, rows, _ROW_WORDS) * weights).sum(2)))
            if rest:
                blocks.append((members, (words[:, -rest:] * weights[:rest]).sum(1, keepdim=True)))

    def digests(self) -> dict[int, bytes]:
        """By position. Call once the devices have done the work. This is one copy from each."""
        sums: dict[int, list[memoryview]] = defaultdict(list)
        for blocks in self._blocks.values():
            fetched, start = memory.bytes_of(torch.cat([block.view(-1) for _, block in blocks]).cpu()), 0
            for members, block in blocks:
                size = block.nbytes // len(members)
                for at in members:
                    sums[at].append(fetched[start : (start := start + size)])
        return {at: xxhash.xxh3_128_digest(b"".join(parts)) for at, parts in sums.items()}


@torch.inference_mode()
def device_digests(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Of each tensor's value, however it lies in memory and whatever else is in the list."""
    sums, kinds = RowSums(), [(each.get_device(), each.itemsize, id(each.dtype), each.nbytes) for each in tensors]
    try:
        with awaited(Device.holding(tensors)):  # For timing only, since fetching the sums waits too.
            for parcel in parcels_of(tensors, sorted(range(len(tensors)), key=kinds.__getitem__)):
                sums.add(parcel, parcel.packed(tensors))
        digests = sums.digests()
    except torch.OutOfMemoryError:  # The CPU comes to the same sums.
        return [device_digests([memory.raw_copy(tensor)])[0] for tensor in tensors]
    return [digests.get(at, b"") for at in range(len(tensors))]


@cache
def _weights(place: torch.device) -> torch.Tensor:
    """The same on every rank."""
    weights = torch.empty(_ROW_WORDS, dtype=torch.int64, device="cpu")
    return weights.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0)).to(place)
