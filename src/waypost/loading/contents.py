"""What a checkpoint holds, as plain data, where there is no live state and perhaps no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from waypost.errors import CorruptError
from waypost.format import containers
from waypost.format.containers import Branch
from waypost.format.keys import OWN_ITEM, ancestors, item_of, unescape
from waypost.format.layout import ITEM_BYTES, from_runs
from waypost.format.record import DEFAULT_PART, AliasEntry, TensorEntry, ValueEntry, VariedEntry
from waypost.format.sealed import parse
from waypost.format.shard_reader import ShardReader
from waypost.format.values import ENTRY, Decoder, Tree, type_of
from waypost.loading.checkpoint import Checkpoint
from waypost.run.stored import Stored

_AS_DICT = ("dataclass", "named_tuple", "namespace", "arguments", "default_dict", "instance")


class Held(NamedTuple):
    """One stored tensor or value. `key` is where its bytes are, which for a tied tensor is another key."""

    key: str
    entry: TensorEntry | ValueEntry
    rank: int | None


def size_of(entry: TensorEntry) -> int:
    return math.prod(entry.shape) * ITEM_BYTES[entry.dtype]


def matches(key: str, globs: list[str]) -> bool:
    """Whether a glob matches the key or what holds it. No globs match everything."""
    paths = [key, *ancestors(key)]
    return not globs or any(fnmatchcase(path, glob.rstrip("/")) for glob in globs for path in paths)


class Contents:
    def __init__(self, stored: Stored) -> None:
        self.stored, self.record = stored, stored.record()
        self._shards: dict[int, ShardReader] = {}

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The names directly below each key. The items are below ""."""
        children: dict[str, list[str]] = {}
        for key in self.record.entries:
            parent, _, name = key.rpartition("/")
            if item_of(key) != OWN_ITEM:
                children.setdefault(parent, []).append(name)
        return children

    def tensor_keys(self) -> list[str]:
        return [
            key
            for key in self.record.entries
            if item_of(key) != OWN_ITEM and isinstance(next(self.held(key))[1].entry, TensorEntry)
        ]

    def is_varied(self, key: str) -> bool:
        return isinstance(self._follow(key)[1], VariedEntry)

    def _follow(self, key: str) -> tuple[str, TensorEntry | ValueEntry | VariedEntry]:
        entry = self.record.entries.get(key)
        if isinstance(entry, AliasEntry):
            return self._follow(entry.of)
        if entry is None:
            raise CorruptError(f"{self.stored.record_url} is malformed: it lacks {key!r}.")
        return key, entry

    def held(self, key: str) -> Iterator[tuple[int, Held]]:
        """Each different thing under `key`, with the first rank that had it, in the order of those ranks."""
        key, entry = self._follow(key)
        if not isinstance(entry, VariedEntry):
            yield 0, Held(key, entry, entry.rank)
            return
        found = []
        for copy in entry.copies:
            ranks, one = list(from_runs(copy.ranks)), copy.entry
            has_place = bool(one.json) if isinstance(one, ValueEntry) else one.layout is not None or not all(one.shape)
            if has_place or one.rank is not None:
                found.append((min(ranks), Held(key, one, one.rank)))
            else:
                found += [(rank, Held(key, one, rank)) for rank in ranks]
        yield from sorted(found, key=lambda pair: pair[0])

    def tree(self, held: Held) -> Tree:
        assert isinstance(held.entry, ValueEntry)
        if held.entry.json or held.rank is None:
            return parse(held.entry.json, Tree, self.stored.record_url)
        if held.rank not in self._shards:
            file = next((f for f in self.record.files if (f.part, f.rank) == (DEFAULT_PART, held.rank)), None)
            if file is None:
                raise CorruptError(f"{self.stored.record_url} is malformed: rank {held.rank} has no shard of values.")
            self._shards[held.rank] = self.stored.shard(self.record, file)
        shard = self._shards[held.rank]
        return parse(shard.value(held.key), Tree, shard.url)

    def config(self) -> Any:
        return jsonable(Checkpoint(self.stored).config) if self.record.config else None

    def values(self, rank: int = 0) -> dict[str, Any]:
        """By key, all that is not a tensor, as JSON can hold it."""
        found: dict[str, Any] = {}

        def holds_tensor(value: Any) -> bool:
            branch = containers.split(value)
            return isinstance(value, Held) or bool(branch and any(holds_tensor(c) for _, _, c in branch.named()))

        def walk(value: Any, key: str) -> None:
            if isinstance(value, Held):
                return
            branch = containers.split(value)
            has_dicts = type(value) is list and any(isinstance(child, dict) for child in value)
            if branch and ((isinstance(value, dict) and value) or has_dicts or holds_tensor(value)):
                for part, _, child in branch.named():
                    walk(child, f"{key}/{part}")
            else:
                found[key] = jsonable(value)

        for item in self.children.get("", ()):
            walk(PlainDecoder(self, rank).decode(ENTRY, item), item)
        return found


class PlainDecoder(Decoder):
    """Objects become their state dicts, the user's own classes become dicts, and tensors stay unread.

    Where the ranks differed it takes what `rank` had, or else the first one's, and notes the key in `varied`.
    """

    def __init__(self, contents: Contents, rank: int = 0) -> None:
        super().__init__()
        self.contents, self._rank = contents, rank
        self.varied: list[str] = []

    def tensor(self, key: str, held: Held) -> Any:
        return held

    def small(self, tree: Tree, key: str | None) -> Any:
        """One of torch's or NumPy's small values."""
        if type_of(tree) == "numpy_scalar":
            import numpy as np

            try:
                return np.frombuffer(bytes.fromhex(tree["value"]), msgspec.json.decode(tree["of"]))[0].item()
            except (TypeError, ValueError, KeyError, IndexError):
                pass
        return tree.get("value")

    def optimizer(self, groups: list[dict[str, Any]], state: dict[str, Any]) -> dict[str, Any]:
        return {"state": state, "param_groups": groups}

    def branch(self, tree: Tree, key: str | None) -> Branch | None:
        branch = super().branch(tree, key)
        return Branch("dict", branch.children) if branch and branch.kind in _AS_DICT else branch

    def decode(self, tree: Tree, key: str | None, live: Any = None) -> Any:
        return super().decode(tree.get("value") if type_of(tree) in ("enum", "omegaconf") else tree, key)

    def special(self, tree: Tree, key: str | None, live: Any) -> Any:
        kind = type_of(tree)
        if key is None:
            return self.small(tree, key)
        match kind:
            case "entry":
                return self._entry(key)
            case "object":
                state = self.decode(tree.get("value"), key)
                return state.get("state") if tree.get("of") == "boxed" and isinstance(state, dict) else state
            case "module" | "subclass":
                names = self.contents.children.get(key, ())
                return {unescape(name): self.decode(ENTRY, f"{key}/{name}") for name in names}
            case "sparse":
                return self.decode({**tree, "type": "dict"}, key)
            case "generator":
                return self.decode(tree.get("value"), None)
            case "optimizer":
                return self._optimizer(key)
        return self.small(tree, key)

    def _entry(self, key: str) -> Any:
        held = dict(self.contents.held(key))
        mine = held.get(self._rank) or next(iter(held.values()))
        if isinstance(mine.entry, TensorEntry):
            self.varied += [key] * (len(held) > 1)
            return self.tensor(key, mine)
        tree = self.contents.tree(mine)
        if len(held) > 1:
            others = [self.contents.tree(each) for each in held.values() if isinstance(each.entry, ValueEntry)]
            for other in others:
                tree = self._merged(tree, other, key)
        return self.decode(tree, key)

    def _merged(self, tree: Tree, other: Tree, key: str) -> Tree:
        """Pipeline stages each hold some of a dict's keys."""
        if tree == other:
            return tree
        ours, theirs = (each.get("value") if type(each) is dict else None for each in (tree, other))
        if type_of(tree) == type_of(other) == "object":
            return {**tree, "value": self._merged(ours, theirs, key)}
        if type_of(tree) in containers.KEYED and type(ours) is dict and type(theirs) is dict:
            both = {name: self._merged(ours[name], theirs[name], key) for name in ours if name in theirs}
            return {**tree, "value": {**ours, **theirs, **both}}
        self.varied += [key] * (key not in self.varied[-1:])
        return tree

    def _optimizer(self, key: str) -> Any:
        groups_key, groups, state = f"{key}/param_groups", [], dict[str, Any]()
        for _, held in self.contents.held(groups_key):
            try:
                for group in self.decode(self.contents.tree(held), groups_key):
                    names = [name for name in group["params"] if name not in state]
                    state |= {name: self.decode(ENTRY, f"{key}/state/{name}") for name in names}
                    groups += [{**group["options"], "params": names}] if names or not group["params"] else []
            except (TypeError, KeyError) as error:
                raise self.malformed(groups_key, error) from None
        plain = self.optimizer(groups, {name: each for name, each in state.items() if each is not None})
        if f"{key}/other" in self.contents.record.entries:
            plain["other"] = self.decode(ENTRY, f"{key}/other")
        return plain


def jsonable(value: Any) -> Any:
    """`value` as strict JSON holds it. What JSON has no type for, NaN included, becomes text."""
    if value is None or type(value) in (bool, str):
        return value
    if type(value) is int:
        return value if value.bit_length() <= 256 else hex(value)
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if isinstance(value, Mapping):
        return {str(name): jsonable(child) for name, child in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=repr)
    if branch := containers.split(value):
        return jsonable(branch.children) if isinstance(branch.children, dict) else list(map(jsonable, branch.children))
    return str(value)
