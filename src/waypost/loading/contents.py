"""What a checkpoint holds, as plain data, where there is no live state and perhaps no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from waypost.format import containers, metadata
from waypost.format.containers import Branch
from waypost.format.keys import OWN_ITEM, ancestors, item_of, unescape
from waypost.format.layout import ITEM_BYTES
from waypost.format.record import TensorEntry, VariedEntry
from waypost.format.values import ENTRY, Decoder, Tree, type_of
from waypost.loading.checkpoint import Checkpoint
from waypost.run.merging import Merged, all_groups, plain_optimizer
from waypost.run.reader import Found, ValueReader, first_held, follow, held_by
from waypost.run.stored import RecordReader

_AS_DICT = ("dataclass", "named_tuple", "namespace", "arguments", "default_dict", "instance")


def size_of(entry: TensorEntry) -> int:
    return math.prod(entry.shape) * ITEM_BYTES[entry.dtype]


def matches(key: str, globs: list[str]) -> bool:
    """Whether a glob matches the key or what holds it. No globs match everything."""
    paths = [key, *ancestors(key)]
    return not globs or any(fnmatchcase(path, glob.rstrip("/")) for glob in globs for path in paths)


class Contents:
    def __init__(self, reader: RecordReader) -> None:
        self.reader, self.stored, self.record = reader, reader.stored, reader.record

    def tensors(self) -> dict[str, Found]:
        """By key. Where the ranks differed, it is the first one's."""
        found = ((key, first_held(self.reader, key)) for key in self.record.entries if item_of(key) != OWN_ITEM)
        return {key: each for key, each in found if isinstance(each.entry, TensorEntry)}

    def is_varied(self, key: str) -> bool:
        return isinstance(follow(self.reader, key)[1], VariedEntry)

    def config(self) -> Any:
        return jsonable(Checkpoint(self.stored).config) if self.record.config else None

    def values(self, rank: int = 0) -> dict[str, Any]:
        """By key, all that is not a tensor, as JSON can hold it."""
        found: dict[str, Any] = {}

        def holds_tensor(value: Any) -> bool:
            branch = containers.split(value)
            return isinstance(value, Found) or bool(branch and any(holds_tensor(c) for _, _, c in branch.named()))

        def walk(value: Any, key: str) -> None:
            if isinstance(value, Found):
                return
            branch = containers.split(value)
            has_dicts = type(value) is list and any(isinstance(child, dict) for child in value)
            if branch and ((isinstance(value, dict) and value) or has_dicts or holds_tensor(value)):
                for part, _, child in branch.named():
                    walk(child, f"{key}/{part}")
            else:
                found[key] = jsonable(value)

        for item in self.reader.items:
            walk(PlainDecoder(self.reader, rank).decode(ENTRY, item), item)
        return found


class PlainDecoder(Decoder):
    """Objects become their state dicts, the user's own classes become dicts, and tensors stay unread.

    Where the ranks differed it takes what `rank` had, or else the first one's, and notes the key in `varied`.
    """

    def __init__(self, reader: ValueReader, rank: int = 0) -> None:
        super().__init__()
        self.reader, self._rank = reader, rank
        self.varied: list[str] = []

    def tensor(self, key: str, held: Found) -> Any:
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

    def packed(self, description: Tree, key: str) -> Any:
        return self.decode(description, key)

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
                names = self.reader.children.get(key, ())
                tensors = {unescape(name): self.decode(ENTRY, f"{key}/{name}") for name in names}
                try:
                    return metadata.as_state_dict(tensors, tree, self.decode)
                except ValueError as error:
                    raise self.malformed(key, error) from None
            case "sparse":
                return self.decode({**tree, "type": "dict"}, key)
            case "packed":
                return self.packed(tree.get("value"), key)
            case "generator":
                return self.decode(tree.get("value"), None)
            case "optimizer":
                return self._optimizer(key)
        return self.small(tree, key)

    def _entry(self, key: str) -> Any:
        merged = Merged(self.reader, key, self._rank, past_conflicts=True)
        self.varied += [key] * merged.has_conflict
        if merged.tree is ENTRY:
            return self.tensor(key, held_by(self.reader, key, self._rank) or first_held(self.reader, key))
        return self.decode(merged.tree, key)

    def _optimizer(self, key: str) -> Any:
        named = plain_optimizer(
            all_groups(self.reader, key, self._rank),
            lambda group: self.decode(group.options, group.key),
            lambda name: self.decode(ENTRY, f"{key}/state/{name}"),
        )
        plain = self.optimizer(named["param_groups"], named["state"])
        if f"{key}/other" in self.reader.entries:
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
