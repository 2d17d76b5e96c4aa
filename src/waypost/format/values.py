"""Python values as typed JSON, and back, without pickle.

None, booleans, strings, lists, and the numbers that every JSON reader keeps exact stand as they are.
Anything else is `{"type": name, "value": ...}`. `Encoder` and `Decoder` are subclassed for what
this layer does not know, such as tensors.
"""

from __future__ import annotations

import enum
import itertools
import math
import re
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec

from waypost.errors import CorruptError, UnsavableError
from waypost.format import containers, metadata, scalars
from waypost.format.containers import Branch, find_class, name_of
from waypost.format.keys import are_plain, parts_of

Tree: TypeAlias = Any
"""Parsed JSON."""

MAX_DEPTH = 64
ENTRY: Tree = {"type": "entry"}
"""Stands for a child that is stored under a key of its own."""

_EXACT_INT = 1 << 53
_SURROGATE = re.compile("[\ud800-\udfff]")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, struct.error)


def tagged(name: str, value: Tree, detail: Tree = None) -> Tree:
    return {"type": name, "value": value} if detail is None else {"type": name, "value": value, "of": detail}


def type_of(tree: Tree) -> str | None:
    name = tree.get("type") if type(tree) is dict else None
    return name if type(name) is str else None


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-_EXACT_INT <= value <= _EXACT_INT)
    if kind is float:
        return math.isfinite(value)
    if kind is str:
        return bool(value.isascii() or not _SURROGATE.search(value))
    return value is None or kind is bool


def _are_plain(values: list[Any]) -> bool:
    """True only if each is, found without a trip through Python for each."""
    kinds = set(map(type, values))
    if kinds == {int}:
        return bool(min(values) >= -_EXACT_INT and max(values) <= _EXACT_INT)
    return math.isfinite(sum(values)) if kinds == {float} else kinds == {str} and "".join(values).isascii()


def _below(key: str | None, part: str) -> str | None:
    return None if key is None else f"{key}/{part}"


def _keys_below(key: str | None, parts: Iterable[str]) -> Iterator[str | None]:
    return itertools.repeat(None) if key is None else map(f"{key}/".__add__, parts)


class Encoder:
    """`key` is a value's place in the state; None inside dict keys and sets, which have no places."""

    def __init__(self) -> None:
        self._depth = 0
        self._place = "A value"
        self.features: set[str] = set()
        """Those of the format that it has used."""

    def special(self, value: Any, key: str | None) -> Tree | None:
        """The tree of a value that only a subclass knows."""
        return None

    def encode(self, value: Any, key: str | None) -> Tree:
        if _is_plain(value):
            return value
        if scalar := scalars.BY_TYPE.get(type(value)):
            return tagged(scalar.name, scalar.pack(value))
        self._place = key or self._place
        if self._depth >= MAX_DEPTH:
            raise UnsavableError(
                f"{self._place[:200]} is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it."
            )
        self._depth += 1
        try:
            tree = self.special(value, key)
            if tree is None and type(value) is OrderedDict:
                tree = self._encode_branch(Branch("ordered_dict", value), key)
            if tree is not None:
                entries = metadata.of(value) if type(value) is OrderedDict else None
                return self.with_metadata(tree, entries) if entries else tree
            if isinstance(value, enum.Enum):
                return tagged("enum", self.encode(value.value, None), name_of(type(value)))
            if branch := containers.split(value):
                return self._encode_branch(branch, key)
        finally:
            self._depth -= 1
        where = key or f"A dict key or set member at {self._place}"
        raise UnsavableError(
            f"{where} is a {type(value).__module__}.{type(value).__qualname__}, which could not be loaded "
            "again. Give it state_dict() and load_state_dict(), turn it into plain data, or leave it out."
        )

    def with_metadata(self, tree: Tree, entries: Mapping[str, Any]) -> Tree:
        self.features.add(metadata.FEATURE)
        return {**tree, metadata.FEATURE: metadata.encoded(entries, self.encode)}

    def _encode_branch(self, branch: Branch, key: str | None) -> Tree:
        kind, children, detail = branch
        if kind in containers.UNORDERED:
            # Sorted, because equal sets must hash equal on every rank.
            return tagged(kind, sorted((self.encode(c, None) for c in children), key=msgspec.json.encode))
        if isinstance(children, list):
            if len(children) > 8 and _are_plain(children):
                trees = children.copy()
            else:
                trees = [c if _is_plain(c) else self.encode(c, _below(key, str(i))) for i, c in enumerate(children)]
            return trees if kind == "list" else tagged(kind, trees, detail)
        trees = list(map(self.encode, children.values(), _keys_below(key, parts_of(children))))
        if are_plain(children) or all(type(name) is str and _is_plain(name) for name in children):
            return tagged(kind, dict(zip(children, trees, strict=True)), detail)
        return tagged(kind, [[self.encode(n, None), t] for n, t in zip(children, trees, strict=True)], detail)


class Decoder:
    """`live` is whatever stands in a value's place now. It is looked at, and never changed."""

    def __init__(self) -> None:
        self._depth = 0

    def special(self, tree: Tree, key: str | None, live: Any) -> Any:
        """The value of a tree whose type only a subclass knows."""
        raise self.malformed(key, f"there is no type {str(tree.get('type'))[:50]!r}")

    def adjust(self, loaded: Branch, live: Branch | None, key: str | None) -> None:
        """A subclass may add to a container's children before it is built."""

    def malformed(self, key: str | None, why: object) -> CorruptError:
        return CorruptError(f"The stored value {key or ''} is malformed: {why}.")

    def branch(self, tree: Tree, key: str | None) -> Branch | None:
        """A container's tree taken apart, with its children still as trees."""
        if type(tree) is list:
            return Branch("list", tree)
        kind = type_of(tree)
        if kind is None or not (kind in containers.KEYED or kind in containers.ORDERED):
            return None
        children = tree.get("value")
        if kind in containers.KEYED and type(children) is list:
            try:
                children = {self.decode(name, None): child for name, child in children}
            except (TypeError, ValueError) as error:
                raise self.malformed(key, error) from None
        if type(children) is not (dict if kind in containers.KEYED else list):
            raise self.malformed(key, f"a {kind} without children")
        return Branch(kind, children, tree.get("of"))

    def decode(self, tree: Tree, key: str | None, live: Any = None) -> Any:
        if type(tree) not in (dict, list):
            return tree
        if self._depth > 2 * MAX_DEPTH:  # An entry of its own takes two levels here.
            raise self.malformed(key and key[:200], f"it is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        try:
            return self._decode(tree, key, live)
        finally:
            self._depth -= 1

    def _decode(self, tree: Tree, key: str | None, live: Any) -> Any:
        kind = type_of(tree)
        branch = self.branch(tree, key)
        if branch is not None:
            branch = self._decode_children(branch, None if kind in containers.UNORDERED else key, live)
        elif kind != "enum" and kind not in scalars.BY_NAME:
            return self.special(tree, key, live)
        try:
            if branch is not None:
                built = containers.build(branch, live, key)
                if kind == "ordered_dict" and (entries := metadata.decoded(tree, self.decode)) is not None:
                    built._metadata = metadata.over(metadata.of(live), entries)
                return built
            if kind == "enum":
                members: Any = find_class(tree["of"], lambda found: issubclass(found, enum.Enum), live, key)
                return members(self.decode(tree["value"], None))
            return scalars.BY_NAME[tree["type"]].unpack(tree["value"])
        except MALFORMED as error:
            raise self.malformed(key, error) from None

    def decode_fields(self, trees: dict[Any, Tree], key: str | None, lives: dict[Any, Any]) -> list[Any]:
        """The values of a keyed container that has a live one in its place."""
        return list(map(self.decode, trees.values(), _keys_below(key, parts_of(trees)), map(lives.get, trees)))

    def _decode_children(self, branch: Branch, key: str | None, live: Any) -> Branch:
        old = containers.split(live)
        if old is not None and isinstance(old.children, dict) and isinstance(trees := branch.children, dict):
            values = self.decode_fields(trees, key, old.children)
        else:
            values = [
                self.decode(child, _below(key, part), containers.child_of(old, name))
                if old is not None or type(child) in (dict, list)
                else child
                for part, name, child in branch.named()
            ]
        children = dict(zip(branch.children, values, strict=True)) if branch.kind in containers.KEYED else values
        loaded = branch._replace(children=children)
        self.adjust(loaded, old, key)
        return loaded
