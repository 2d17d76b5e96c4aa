"""One rank's share of a save: which boxes it stages, in what order, and which of them it writes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch
import xxhash

from waypost.engine.plan import Orders
from waypost.engine.structure import Outline, choose_replicas
from waypost.format import finite
from waypost.format.dtypes import ITEM_BYTES, in_header
from waypost.format.keys import piece_name
from waypost.format.layout import Box, in_runs
from waypost.format.shard_writer import Content
from waypost.state import memory
from waypost.state.capture_tensors import Captured
from waypost.state.manifest import Spec


class Item(NamedTuple):
    """One box that the rank takes a snapshot of."""

    key: str
    number: int
    """Its place among the rank's boxes of `key`."""
    spec: Spec
    box: Box
    size_bytes: int


class Stretch(NamedTuple):
    """Some of the bytes of an item."""

    item: int
    start: int
    stop: int


def _place(dtype: str, size_bytes: int) -> tuple[int, bool]:
    """Wide elements first keeps all aligned, as safetensors allows no padding.

    Small pieces lie together, so that a rank that wants only those, such as step counts, makes one request.
    """
    return -ITEM_BYTES[dtype], size_bytes > 1024


class Share:
    """Worked out from the structure alone, and reused for as long as that stays the same."""

    def __init__(self, captured: Captured) -> None:
        manifest = self.manifest = captured.manifest
        self.personal, self._replicas = captured.personal, captured.replicas
        self.has_accelerator = any(spec.form.accelerator for spec in manifest.specs)
        self.is_copyable = not any(memory.needs_view(spec.dtype) for spec in manifest.specs)
        chosen = choose_replicas(manifest)
        self.outline = msgspec.msgpack.encode(Outline(manifest, chosen))
        self.outline_digest = xxhash.xxh3_128_digest(self.outline)
        self.personal_digest = xxhash.xxh3_128_digest(msgspec.msgpack.encode(self.personal))
        items = []
        for key, index in manifest.tensors.items():
            spec = manifest.specs[index]
            if key not in manifest.aliases and self._replicas.get(index, 0) == chosen.get(key, 0):
                each = ITEM_BYTES[spec.dtype]
                items += [
                    Item(key, number, spec, box, math.prod(box.size) * each)
                    for number, (box, _) in enumerate(captured.parts[key])
                ]
        # In the order of the files.
        self.items = sorted(items, key=lambda item: (item.spec.part, *_place(item.spec.dtype, item.size_bytes)))
        self._to_write: tuple[Orders, int, dict[str, list[tuple[Content, Stretch]]]] | None = None
        self._weights: tuple[Orders, int, dict[str, list[tuple[str, Stretch]]]] | None = None
        self._by_key: dict[str, list[int]] = {}
        for position, item in enumerate(self.items):
            self._by_key.setdefault(item.key, []).append(position)

    def fits(self, captured: Captured) -> bool:
        return (self.manifest, self.personal, self._replicas) == (
            captured.manifest,
            captured.personal,
            captured.replicas,
        )

    def tensors(self, captured: Captured) -> list[torch.Tensor]:
        parts = captured.parts
        return [parts[item.key][item.number][1] for item in self.items]

    def stretches(self, key: str) -> list[Stretch]:
        """All that is staged of `key`."""
        positions = self._by_key.get(self.manifest.aliases.get(key, key), ())
        return [Stretch(position, 0, self.items[position].size_bytes) for position in positions]

    def to_write(self, orders: Orders, rank: int) -> dict[str, list[tuple[Content, Stretch]]]:
        """For each part, the pieces that this rank's shard holds, in their order."""
        known = self._to_write
        if known is None or known[:2] != (orders, rank):
            known = self._to_write = orders, rank, self._sort_out(orders, rank)
        return known[2].copy()

    def weights(self, orders: Orders, rank: int) -> dict[str, list[tuple[str, Stretch]]]:
        """By their dtype in a header, the pieces of floating-point weights that this rank writes, with their keys."""
        known = self._weights
        if known is None or known[:2] != (orders, rank):
            known = orders, rank, {}
            keys = finite.weight_keys([*self.manifest.tensors, *self.manifest.values])
            for content, stretch in itertools.chain(*self.to_write(orders, rank).values()):
                key, dtype = content.name.partition("@")[0], in_header(content.dtype, ())[0]
                if key in keys and dtype in finite.FLOATS:
                    known[2].setdefault(dtype, []).append((key, stretch))
            self._weights = known
        return known[2]

    def _sort_out(self, orders: Orders, rank: int) -> dict[str, list[tuple[Content, Stretch]]]:
        parts: dict[str, list[tuple[Content, Stretch]]] = {}
        for key, index in self.manifest.tensors.items():
            spec = self.manifest.specs[index]
            for box, stretch in self._pieces(key, orders, rank):
                name = piece_name(key, box.offset, whole=box.size == spec.shape)
                content = Content(name, spec.dtype, box.size, stretch.stop - stretch.start)
                parts.setdefault(spec.part, []).append((content, stretch))
        for pieces in parts.values():
            pieces.sort(key=lambda piece: _place(piece[0].dtype, piece[0].size_bytes))
        return parts

    def _pieces(self, key: str, orders: Orders, rank: int) -> Iterator[tuple[Box, Stretch]]:
        if key in orders.divided:
            for position, _, size in self.stretches(key):
                held = self.items[position].box
                for box, writer in orders.layouts[orders.divided[key]].pieces(held):
                    if writer == rank and box == held:
                        yield box, Stretch(position, 0, size)
                    elif writer == rank:  # Some of the rows of a tensor that the rank holds whole.
                        row = size // held.size[0]
                        yield box, Stretch(position, box.offset[0] * row, (box.offset[0] + box.size[0]) * row)
        elif in_runs(rank, orders.writers[key]) if key in orders.writers else key not in self.manifest.aliases:
            for stretch in self.stretches(key):
                yield self.items[stretch.item].box, stretch
