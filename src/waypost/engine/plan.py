"""Deciding how each key is stored and who writes it, from the structure and the ranks' hashes. No I/O."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from waypost.engine.structure import Holding, Structure
from waypost.errors import UnsavableError
from waypost.format.dtypes import ITEM_BYTES
from waypost.format.layout import Grid, Layout, Runs, from_runs, layout_of, to_runs
from waypost.format.record import AliasEntry, Copy, Entry, TensorEntry, ValueEntry, VariedEntry
from waypost.state.manifest import Manifest, Spec

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)
"""From a rank that stages nothing of a tensor."""

_INLINE_BYTES = 4 << 10
_ALL_INLINE_BYTES = 8 << 20
_SMALLEST_SPLIT_BYTES = 4 << 20
_NO_PIECES = {xxhash.xxh3_128_digest(text) for text in (b"[]", b'{"type":"tuple","value":[]}')}


class Orders(msgspec.Struct, array_like=True):
    """What each rank writes. A tensor that is not named here is written by whoever staged it."""

    writers: dict[str, Runs] = {}
    """The ranks that write all they hold of a key. A value that is not named here is in the record."""
    divided: dict[str, int] = {}
    """The keys of which each rank writes the pieces that a layout gives it."""
    layouts: dict[int, Layout] = {}


def digest_keys(manifest: Manifest, compared: Sequence[str]) -> list[str]:
    """The keys whose hashes a rank with this manifest sends, in their order."""
    return [*(key for key in compared if key in manifest.tensors), *manifest.values]


class Plan:
    """The record's entries, and the orders that make them true."""

    def __init__(self, structure: Structure, digests: Sequence[bytes], first_values: Mapping[str, bytes]) -> None:
        """`digests` has each rank's hashes, end to end; `first_values` are the first rank's own values."""
        self._structure = structure
        self._first_values, self._inline_bytes = first_values, 0
        self._load = np.zeros(structure.size, np.int64)
        self._layouts: dict[Layout, int] = {}
        self._mesh_entries: dict[Hashable, TensorEntry] = {}
        self._arrays: dict[int, tuple[list[int], Any]] = {}
        self._hashes = [self._hashes_of(team, digests) for team in range(len(structure.teams))]
        self.orders = Orders()
        self.tensor_bytes = 0
        """What the ranks must write between them for the entries to be whole."""
        compared = set(structure.compared)
        sizes = {key: spec.size_bytes for key in compared if (spec := structure.holdings[key][0].spec)}
        self._even_share = sum(sizes.values()) // structure.size
        # Largest first, which is what makes handing each to the least loaded rank come out even.
        decided = {key: self._entry(key, True) for key in sorted(sizes, key=lambda key: (-sizes[key], key))}
        self.entries: dict[str, Entry] = {
            key: decided.get(key) or self._entry(key, key in compared) for key in structure.holdings
        }

    @property
    def layouts(self) -> list[Layout]:
        return list(self._layouts)

    def _hashes_of(self, team: int, digests: Sequence[bytes]) -> tuple[dict[str, int], Any, list[bool]]:
        """A team's hashes as a table of ranks by keys, its columns, and which of them are all equal."""
        outline, ranks = self._structure.teams[team]
        keys = digest_keys(outline.manifest, self._structure.compared)
        table = np.frombuffer(b"".join(digests[rank] for rank in ranks), np.uint64).reshape(len(ranks), len(keys), 2)
        return (
            {key: column for column, key in enumerate(keys)},
            table,
            (table == table[0]).all(axis=(0, 2)).tolist(),
        )

    def _by_content(self, key: str, teams: tuple[int, ...]) -> dict[bytes, list[int]]:
        views = [(self._structure.teams[team].ranks, *self._hashes[team]) for team in teams]
        if all(equal[columns[key]] for _, columns, _, equal in views):
            firsts = {table[0, columns[key]].tobytes() for _, columns, table, _ in views}
            if len(firsts) == 1:
                return {firsts.pop(): self._structure.ranks_of(teams)}
        groups: dict[bytes, list[int]] = {}
        for ranks, columns, table, _ in views:
            data = table[:, columns[key]].tobytes()
            for at, rank in zip(range(0, len(data), DIGEST_BYTES), ranks, strict=True):
                groups.setdefault(data[at : at + DIGEST_BYTES], []).append(rank)
        return {digest: sorted(ranks) for digest, ranks in groups.items()}

    def _entry(self, key: str, compared: bool) -> Entry:
        structure = self._structure
        holdings = structure.holdings[key]
        if key in structure.aliases:
            return AliasEntry(structure.aliases[key])
        if key in structure.boxes:
            return self._from_pieces(key, holdings)
        spec = holdings[0].spec
        if spec and not compared:
            self.tensor_bytes += spec.size_bytes
            if spec.placement:
                return self._on_mesh(spec, holdings[0].replica)
            return _whole(spec, structure.ranks_of(holdings[0].teams)[0])
        kinds = self._kinds(key, holdings)
        if len(kinds) == 1 and (entry := self._shared_by_all(key, *kinds[0])):
            return entry
        return self._copies(key, kinds)

    def _kinds(self, key: str, holdings: list[Holding]) -> list[tuple[Holding, list[int]]]:
        """Each different thing that is held under `key`, with the ranks that hold it."""
        kinds = []
        meshes: dict[Hashable, list[int]] = {}
        for holding in holdings:
            groups = self._by_content(key, holding.teams)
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

    def _shared_by_all(self, key: str, holding: Holding, ranks: list[int]) -> Entry | None:
        """The better way to store a key on which all agree, if there is one."""
        spec = holding.spec
        if spec is None:
            text = self._first_values.get(key)
            if text and len(text) <= _INLINE_BYTES and self._inline_bytes < _ALL_INLINE_BYTES:
                self._inline_bytes += len(text)
                return ValueEntry(msgspec.Raw(text))
        elif spec.placement is None and spec.shape and spec.size_bytes > self._even_share // 2:
            # One huge embedding would leave its writer with more than its share.
            count = min(len(ranks), spec.shape[0], spec.size_bytes // _SMALLEST_SPLIT_BYTES)
            if count > 1:
                each, more = divmod(spec.shape[0], count)
                rows = [each + 1] * more + [each] * (count - more)
                writers = sorted(sorted(ranks, key=self._load.__getitem__)[:count])
                self._load[writers] += spec.size_bytes // count
                return self._divided(key, spec, Grid.of([rows, *([n] for n in spec.shape[1:])], writers))
        return None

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
                self.orders.writers[key] = to_runs(writers)
                return entry
            copies.append(Copy(to_runs(sorted(ranks)), entry))
        for spec, ranks in loners.items():
            self._load[ranks] += spec.size_bytes if spec else 0
            writers += ranks
            copies.append(Copy(to_runs(sorted(ranks)), _whole(spec, None)))
        self.orders.writers[key] = to_runs(sorted(writers))
        return VariedEntry(tuple(copies))

    def _least_loaded(self, ranks: list[int], size_bytes: int) -> int:
        if len(ranks) <= 8:
            rank = min(ranks, key=self._load.__getitem__)
        else:
            if id(ranks) not in self._arrays:
                self._arrays[id(ranks)] = ranks, np.array(ranks)
            rank = ranks[int(self._load[self._arrays[id(ranks)][1]].argmin())]
        self._load[rank] += size_bytes
        return rank

    def _on_mesh(self, spec: Spec, replica: int) -> TensorEntry:
        if (spec, replica) not in self._mesh_entries:
            assert spec.placement is not None
            layout = self._index(spec.placement.layout(spec.shape, replica)) if spec.size_bytes else None
            self._mesh_entries[spec, replica] = TensorEntry(spec.dtype, spec.shape, spec.part, layout, form=spec.form)
        return self._mesh_entries[spec, replica]

    def _from_pieces(self, key: str, holdings: list[Holding]) -> TensorEntry:
        for holding in holdings:
            if holding.spec is None and not self._by_content(key, holding.teams).keys() <= _NO_PIECES:
                raise UnsavableError(
                    f"{key} is a Piece on some ranks and another value on others. "
                    "A rank without a piece gives an empty list, or leaves the key out."
                )
        spec = next(holding.spec for holding in holdings if holding.spec)
        if not spec.size_bytes:
            return _whole_tensor(spec, None)
        writers = {
            box: self._least_loaded(ranks, math.prod(box.size) * ITEM_BYTES[spec.dtype])
            for box, ranks in self._structure.boxes[key].items()
        }
        return self._divided(key, spec, layout_of(writers, spec.shape))

    def _divided(self, key: str, spec: Spec, layout: Layout) -> TensorEntry:
        index = self.orders.divided[key] = self._index(layout)
        self.orders.layouts[index] = layout
        self.tensor_bytes += spec.size_bytes
        return TensorEntry(spec.dtype, spec.shape, spec.part, index, form=spec.form)

    def _index(self, layout: Layout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))


def _whole_tensor(spec: Spec, rank: int | None) -> TensorEntry:
    return TensorEntry(spec.dtype, spec.shape, spec.part, rank=rank if spec.size_bytes else None, form=spec.form)


def _whole(spec: Spec | None, rank: int | None) -> TensorEntry | ValueEntry:
    return _whole_tensor(spec, rank) if spec else ValueEntry(rank=rank)
