"""Plans for a save: what each rank stages, how each key is stored, and who writes it. No I/O."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from waypost.errors import UnsavableError
from waypost.format import finite
from waypost.format.keys import piece_name
from waypost.format.layout import ITEM_BYTES, Box, Grid, Layout, Runs, from_runs, in_header, in_runs, layout_of, to_runs
from waypost.format.record import AliasEntry, Copy, Entry, TensorEntry, ValueEntry, VariedEntry
from waypost.format.shard_writer import Content
from waypost.saving.structure import NO_DIGEST, SAME, Hashes, Holding, Outline, Structure, choose_replicas
from waypost.state import memory
from waypost.state.manifest import Captured, Part, Spec

INLINE_BYTES = 4 << 10
_ALL_INLINE_BYTES = 8 << 20
SMALLEST_SPLIT_BYTES = 4 << 20
_NO_PIECES = {xxhash.xxh3_128_digest(text) for text in (b"[]", b'{"type":"tuple","value":[]}')}


class Assignments(msgspec.Struct, array_like=True):
    """What each rank writes. A tensor that is not named here is written by whoever staged it."""

    writers: dict[str, Runs] = {}
    """The ranks that write all they hold of a key. A value that is not named here is in the record."""
    divided: dict[str, int] = {}
    """The keys of which each rank writes the pieces that a layout gives it."""
    layouts: dict[int, Layout] = {}


class JobPlan(NamedTuple):
    """The record's entries, and the assignments that make them true."""

    entries: dict[str, Entry]
    layouts: list[Layout]
    assignments: Assignments
    tensor_bytes: int
    """What the ranks must write between them for the entries to be whole."""


class Planner:
    """Plans the saves of one structure. Tensors are planned anew only when other ranks have equal copies."""

    def __init__(self, structure: Structure, *, may_divide: bool = True) -> None:
        """Without `may_divide`, each piece is one that some rank holds as it is."""
        self.structure, self._may_divide = structure, may_divide
        self._tensors: tuple[list[Hashable], JobPlan] | None = None
        self._values: dict[str, tuple[Hashable, Entry, Runs]] = {}

    def plan(self, hashes: Hashes, first_values: Mapping[str, bytes]) -> JobPlan:
        """`first_values` are the first rank's own values."""
        self._check_pieces(hashes)
        patterns, known = [hashes.pattern(key) for key in self.structure.compared], self._tensors
        if known is None or known[0] != patterns:
            known = self._tensors = patterns, _Draft(self.structure, hashes).tensors(may_divide=self._may_divide)
        tensors = known[1]
        entries, writers, inline_bytes = tensors.entries.copy(), tensors.assignments.writers.copy(), 0
        for key in self.structure.values:
            pattern, text = hashes.pattern(key), first_values.get(key)
            if pattern == SAME and text and len(text) <= INLINE_BYTES and inline_bytes < _ALL_INLINE_BYTES:
                inline_bytes += len(text)
                entries[key] = ValueEntry(msgspec.Raw(text))
                continue
            if (value := self._values.get(key)) is None or value[0] != pattern:
                value = self._values[key] = pattern, *_Draft(self.structure, hashes).value(key)
            _, entries[key], writers[key] = value
        return tensors._replace(
            entries=entries, assignments=msgspec.structs.replace(tensors.assignments, writers=writers)
        )

    def _check_pieces(self, hashes: Hashes) -> None:
        for key in self.structure.mixed:
            for holding in self.structure.holdings(key):
                if holding.spec is None and not hashes.by_content(key, holding.teams).keys() <= _NO_PIECES:
                    raise UnsavableError(
                        f"{key} is a Piece on some ranks and another value on others. "
                        "A rank without a piece gives an empty list, or leaves the key out."
                    )


class _Draft:
    """A plan while it is being made."""

    def __init__(self, structure: Structure, hashes: Hashes) -> None:
        self._structure, self._hashes = structure, hashes
        self._load = np.zeros(structure.size, np.int64)
        self._layouts: dict[Layout, int] = {}
        self._mesh_entries: dict[Hashable, TensorEntry] = {}
        self._arrays: dict[int, tuple[list[int], Any]] = {}
        self._cuts: dict[int, tuple[int, Any]] = {}
        self.assignments = Assignments()
        self.tensor_bytes = 0

    def value(self, key: str) -> tuple[Entry, Runs]:
        """The entry of a value that is stored in shards, and its writers."""
        return self._copies(key, self._kinds(key, self._structure.holdings(key))), self.assignments.writers[key]

    def tensors(self, *, may_divide: bool) -> JobPlan:
        """The plan for all but the values, whose entries only keep their places."""
        structure = self._structure
        decided: dict[str, Entry] = dict.fromkeys(structure.values, ValueEntry())
        decided.update({key: AliasEntry(first) for key, first in structure.aliases.items()})
        sizes = {key: spec.size_bytes if (spec := structure.holdings(key)[0].spec) else 0 for key in structure.compared}
        even_share = sum(sizes.values()) // structure.size
        # Largest first, which is what makes handing each to the least loaded rank come out even.
        for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
            kinds = self._kinds(key, structure.holdings(key))
            is_huge = may_divide and len(kinds) == 1 and sizes[key] > even_share // 2
            decided[key] = (self._by_rows(key, *kinds[0]) if is_huge else None) or self._copies(key, kinds)
        decided.update({key: self._from_pieces(key) for key in structure.boxes if key not in decided})
        counts = Counter(structure.kind_of.values())
        counts.subtract(structure.kind_of[key] for key in decided)
        plain = {kind: self._plain(structure.kinds[kind][0], count) for kind, count in counts.items() if count}
        entries = {key: decided[key] if key in decided else plain[kind] for key, kind in structure.kind_of.items()}
        layouts = list(self._layouts)
        self.assignments.layouts = {index: layouts[index] for index in self.assignments.divided.values()}
        return JobPlan(entries, layouts, self.assignments, self.tensor_bytes)

    def _plain(self, holding: Holding, count: int) -> TensorEntry:
        """The entry of `count` tensors that one mesh or one rank holds."""
        spec, teams, replica = holding
        assert spec is not None
        self.tensor_bytes += spec.size_bytes * count
        if spec.placement:
            return self._on_mesh(spec, replica)
        return _whole_tensor(spec, self._structure.ranks_of(teams)[0])

    def _kinds(self, key: str, holdings: list[Holding]) -> list[tuple[Holding, list[int]]]:
        """Each different thing that is held under `key`, with the ranks that hold it."""
        kinds = []
        meshes: dict[Hashable, list[int]] = {}
        for holding in holdings:
            groups = self._hashes.by_content(key, holding.teams)
            if holding.spec and (placement := holding.spec.placement):
                digest_of = {rank: digest for digest, ranks in groups.items() for rank in ranks}
                members = list(from_runs(placement.ranks))
                content = b"".join(digest_of[rank] for rank in members if digest_of[rank] != NO_DIGEST)
                same = holding.spec.dtype, holding.spec.shape, placement.mesh, placement.cuts, content
                if same not in meshes:
                    kinds.append((holding, meshes.setdefault(same, [])))
                meshes[same] += members
            else:
                kinds += [(holding, ranks) for ranks in groups.values()]
        return kinds

    def _by_rows(self, key: str, holding: Holding, ranks: list[int]) -> Entry | None:
        """Divide a tensor on which all agree, since one huge embedding would leave its writer with too much."""
        spec = holding.spec
        if spec is None or spec.placement or not spec.shape:
            return None
        count = min(len(ranks), spec.shape[0], spec.size_bytes // SMALLEST_SPLIT_BYTES)
        if count < 2:
            return None
        each, more = divmod(spec.shape[0], count)
        rows = [each + 1] * more + [each] * (count - more)
        held = self._array(ranks)
        writers = np.sort(held[self._load[held].argsort(kind="stable")[:count]])
        self._load[writers] += spec.size_bytes // count
        return self._divided(key, spec, self._index(Grid.of([rows, *([n] for n in spec.shape[1:])], writers.tolist())))

    def _copies(self, key: str, kinds: list[tuple[Holding, list[int]]]) -> Entry:
        copies, writers = [], list[int]()
        loners: dict[Spec | None, list[int]] = {}
        for (spec, _, replica), ranks in kinds:
            self.tensor_bytes += spec.size_bytes if spec else 0
            entry: TensorEntry | ValueEntry
            if spec and spec.placement:
                entry = self._on_mesh(spec, replica)
                writers += from_runs(spec.placement.ranks)
            elif len(ranks) == 1 and len(kinds) > 1:
                # All ranks with a copy of their own share one entry, or the record would grow with them.
                loners.setdefault(spec, []).append(ranks[0])
                continue
            else:
                writers.append(self._least_loaded(ranks, spec.size_bytes) if spec else ranks[0])
                entry = _whole(spec, writers[-1])
            if len(kinds) == 1:
                self.assignments.writers[key] = to_runs(writers)
                return entry
            copies.append(Copy(to_runs(sorted(ranks)), entry))
        for spec, ranks in loners.items():
            self._load[ranks] += spec.size_bytes if spec else 0
            writers += ranks
            copies.append(Copy(to_runs(sorted(ranks)), _whole(spec, None)))
        self.assignments.writers[key] = to_runs(sorted(writers))
        return VariedEntry(tuple(copies))

    def _least_loaded(self, ranks: list[int], size_bytes: int) -> int:
        if len(ranks) <= 8:
            rank = min(ranks, key=self._load.__getitem__)
        else:
            rank = ranks[int(self._load[self._array(ranks)].argmin())]
        self._load[rank] += size_bytes
        return rank

    def _array(self, ranks: list[int]) -> Any:
        if id(ranks) not in self._arrays:
            self._arrays[id(ranks)] = ranks, np.array(ranks)
        return self._arrays[id(ranks)][1]

    def _on_mesh(self, spec: Spec, replica: int) -> TensorEntry:
        if (spec, replica) not in self._mesh_entries:
            assert spec.placement is not None
            layout = self._index(spec.placement.layout(spec.shape, replica)) if spec.size_bytes else None
            self._mesh_entries[spec, replica] = TensorEntry(spec.dtype, spec.shape, spec.part, layout, form=spec.form)
        return self._mesh_entries[spec, replica]

    def _from_pieces(self, key: str) -> TensorEntry:
        spec = next(holding.spec for holding in self._structure.holdings(key) if holding.spec)
        if not spec.size_bytes:
            return _whole_tensor(spec, None)
        holders, item_bytes = self._structure.boxes[key], ITEM_BYTES[spec.dtype]
        if id(holders) in self._cuts:
            index, elements = self._cuts[id(holders)]
            self._load += elements * item_bytes
            return self._divided(key, spec, index)
        before = self._load.copy()
        writers = {box: self._least_loaded(ranks, math.prod(box.size) * item_bytes) for box, ranks in holders.items()}
        index = self._index(layout_of(writers, spec.shape))
        if all(len(ranks) == 1 for ranks in holders.values()):  # No choice, so it holds for all that are cut alike.
            self._cuts[id(holders)] = index, (self._load - before) // item_bytes
        return self._divided(key, spec, index)

    def _divided(self, key: str, spec: Spec, index: int) -> TensorEntry:
        self.assignments.divided[key] = index
        self.tensor_bytes += spec.size_bytes
        return TensorEntry(spec.dtype, spec.shape, spec.part, index, form=spec.form)

    def _index(self, layout: Layout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))


def _whole_tensor(spec: Spec, rank: int | None) -> TensorEntry:
    return TensorEntry(spec.dtype, spec.shape, spec.part, rank=rank if spec.size_bytes else None, form=spec.form)


def _whole(spec: Spec | None, rank: int | None) -> TensorEntry | ValueEntry:
    return _whole_tensor(spec, rank) if spec else ValueEntry(rank=rank)


class Item(NamedTuple):
    """One box that the rank stages."""

    key: str
    part: Part
    spec: Spec
    box: Box
    size_bytes: int


class Stretch(NamedTuple):
    """Some of the bytes of an item."""

    item: int
    start: int
    stop: int


def _place(spec: Spec, size_bytes: int) -> tuple[int, bool, str, int]:
    """Wide elements first keeps all aligned, as safetensors allows no padding.

    Small pieces lie together, so that a rank that wants only those, such as step counts, makes one request.
    A device's pieces go by dtype and size, so that neighbours can leave it in one parcel.
    """
    on_device = (spec.dtype, size_bytes) if spec.form.accelerator else ("", 0)
    return -ITEM_BYTES[spec.dtype], size_bytes > 1024, *on_device


def content_of(key: str, spec: Spec, box: Box) -> Content:
    name = piece_name(key, box.offset, whole=box.size == spec.shape)
    return Content(name, spec.dtype, box.size, math.prod(box.size) * ITEM_BYTES[spec.dtype])


class SavePlan:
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
                    Item(key, part, spec, part.box, math.prod(part.box.size) * each) for part in captured.parts[key]
                ]
        # In the order of the files.
        self.items = sorted(items, key=lambda item: (item.spec.part, *_place(item.spec, item.size_bytes)))
        self.size_bytes = sum(item.size_bytes for item in self.items)
        self._parts, self._order = captured.parts, [item.part.tensor for item in self.items]
        self._cut = [(position, item.part) for position, item in enumerate(self.items) if item.part.at is not None]
        self._to_write: tuple[Assignments, int, dict[str, list[tuple[Content, Stretch]]]] | None = None
        self._weights: tuple[Assignments, int, dict[str, list[tuple[str, Stretch]]]] | None = None
        self._by_key: dict[str, list[int]] = {}
        for position, item in enumerate(self.items):
            self._by_key.setdefault(item.key, []).append(position)

    def fits(self, captured: Captured) -> bool:
        own = self.manifest, self.personal, self._replicas, self._parts
        if own != (captured.manifest, captured.personal, captured.replicas, captured.parts):
            return False
        self.manifest, self._parts = captured.manifest, captured.parts  # The next will compare by identity.
        return True

    def tensors(self, captured: Captured) -> list[torch.Tensor]:
        tensors = list(map(captured.tensors.__getitem__, self._order))
        for position, (box, _, at) in self._cut:
            tensors[position] = memory.box_of(tensors[position], at or (), box.size)
        return tensors

    def stretches(self, key: str) -> list[Stretch]:
        """All that is staged of `key`."""
        positions = self._by_key.get(self.manifest.aliases.get(key, key), ())
        return [Stretch(position, 0, self.items[position].size_bytes) for position in positions]

    def to_write(self, assignments: Assignments, rank: int) -> dict[str, list[tuple[Content, Stretch]]]:
        """For each part, the pieces that this rank's shard holds, in their order."""
        known = self._to_write
        if known is None or known[:2] != (assignments, rank):
            known = self._to_write = assignments, rank, self._sort_out(assignments, rank)
        return known[2].copy()

    def weights(self, assignments: Assignments, rank: int) -> dict[str, list[tuple[str, Stretch]]]:
        """By their dtype in a header, the pieces of floating-point weights that this rank writes, with their keys."""
        known = self._weights
        if known is None or known[:2] != (assignments, rank):
            known = assignments, rank, {}
            keys = finite.weight_keys([*self.manifest.tensors, *self.manifest.values])
            for content, stretch in itertools.chain(*self.to_write(assignments, rank).values()):
                key, dtype = content.name.partition("@")[0], in_header(content.dtype, ())[0]
                if key in keys and dtype in finite.FLOATS:
                    known[2].setdefault(dtype, []).append((key, stretch))
            self._weights = known
        return known[2]

    @cached_property
    def staged_weights(self) -> dict[str, list[tuple[str, Stretch]]]:
        """As `weights`, for all that this rank stages."""
        keys = finite.weight_keys([*self.manifest.tensors, *self.manifest.values])
        found: dict[str, list[tuple[str, Stretch]]] = {}
        for position, item in enumerate(self.items):
            if item.key in keys and (dtype := in_header(item.spec.dtype, ())[0]) in finite.FLOATS:
                found.setdefault(dtype, []).append((item.key, Stretch(position, 0, item.size_bytes)))
        return found

    def _sort_out(self, assignments: Assignments, rank: int) -> dict[str, list[tuple[Content, Stretch]]]:
        parts: dict[str, list[tuple[Content, Stretch]]] = {}
        for key, index in self.manifest.tensors.items():
            spec = self.manifest.specs[index]
            for box, stretch in self._pieces(key, assignments, rank):
                parts.setdefault(spec.part, []).append((content_of(key, spec, box), stretch))
        for pieces in parts.values():
            pieces.sort(key=lambda piece: _place(self.items[piece[1].item].spec, piece[0].size_bytes))
        return parts

    def _pieces(self, key: str, assignments: Assignments, rank: int) -> Iterator[tuple[Box, Stretch]]:
        if key in assignments.divided:
            for position, _, size in self.stretches(key):
                held = self.items[position].box
                for box, writer in assignments.layouts[assignments.divided[key]].pieces(held):
                    if writer == rank and box == held:
                        yield box, Stretch(position, 0, size)
                    elif writer == rank:  # Some of the rows of a tensor that the rank holds whole.
                        row = size // held.size[0]
                        yield box, Stretch(position, box.offset[0] * row, (box.offset[0] + box.size[0]) * row)
        elif (
            in_runs(rank, assignments.writers[key]) if key in assignments.writers else key not in self.manifest.aliases
        ):
            for stretch in self.stretches(key):
                yield self.items[stretch.item].box, stretch
