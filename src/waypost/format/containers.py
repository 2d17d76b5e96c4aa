"""The containers that a value may be built from: taking each apart, and putting it together again."""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from waypost.errors import MismatchError
from waypost.format.classes import find_class, name_of
from waypost.format.keys import parts_of

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMESPACES: dict[str, Any] = {"namespace": SimpleNamespace, "arguments": argparse.Namespace}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_NAMES = {kind: name for table in (_MAPPINGS, _NAMESPACES, _SEQUENCES) for name, kind in table.items()}
_FACTORIES = {
    kind.__name__: kind for kind in (list, dict, set, tuple, int, float, bool, str, deque, OrderedDict, Counter)
}

KEYED = frozenset({*_MAPPINGS, *_NAMESPACES, "default_dict", "named_tuple", "dataclass"})
ORDERED = frozenset({*_SEQUENCES, "deque", "slice"})
UNORDERED = frozenset({"set", "frozenset"})


class Branch(NamedTuple):
    """A container, taken apart."""

    kind: str
    children: dict[Any, Any] | list[Any]
    detail: Any = None
    """What else it takes to make the container: a class's name, a deque's length, a default factory."""

    def named(self) -> Iterable[tuple[str, Any, Any]]:
        """For each child: its part of a key, its name or index in the container, and the child."""
        if isinstance(self.children, dict):
            return zip(parts_of(self.children), self.children, self.children.values(), strict=True)
        return ((str(index), index, child) for index, child in enumerate(self.children))


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and not issubclass(kind, dict | list | tuple)


def split(value: Any) -> Branch | None:
    """`value` taken apart, or None if it is no container that could be made again exactly."""
    kind = type(value)
    if name := _NAMES.get(kind):
        if name in _SEQUENCES:
            return Branch(name, value if kind is list else list(value))
        return Branch(name, value if name in _MAPPINGS else vars(value))
    if kind is deque:
        return Branch("deque", list(value), value.maxlen)
    if kind is slice:
        return Branch("slice", [value.start, value.stop, value.step])
    if kind is defaultdict:
        factory = value.default_factory
        known = next((name for name, each in _FACTORIES.items() if each is factory), "other")
        return Branch("default_dict", value, None if factory is None else known)
    if _is_named_tuple(kind):
        return Branch("named_tuple", dict(zip(kind._fields, value, strict=True)), name_of(kind))
    if _is_dataclass(kind):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
        return Branch("dataclass", {**fields, **getattr(value, "__dict__", {})}, name_of(kind))
    return None


def build(branch: Branch, live: Any, key: str | None) -> Any:
    """A new container from `branch`. `live` is what stands in its place now, if anything."""
    name, children, detail = branch
    if isinstance(children, list):
        if name == "deque":
            return deque(children, detail)
        return slice(*children) if name == "slice" else _SEQUENCES[name](children)
    if name in _MAPPINGS:
        mapping = _MAPPINGS[name](children)
        if type(mapping) is type(live) is OrderedDict:
            vars(mapping).update(vars(live))  # A module's state_dict() keeps its `_metadata` there.
        return mapping
    if name in _NAMESPACES:
        return _NAMESPACES[name](**children)
    if name == "default_dict":
        # A lambda cannot be stored; the live container is the only place to get it from.
        factory = getattr(live, "default_factory", None) if detail == "other" else detail and _FACTORIES[detail]
        return defaultdict(factory, children)
    kind: Any = find_class(detail, _is_named_tuple if name == "named_tuple" else _is_dataclass, live, key)
    if name == "named_tuple":
        if set(children) != set(kind._fields):
            raise MismatchError(f"{key} was saved with the fields {list(children)}, not {list(kind._fields)}.")
        return tuple.__new__(kind, [children[field] for field in kind._fields])
    # Like pickle, this skips `__init__`, which would repeat the work of `__post_init__`.
    made = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name not in children and hasattr(live, field.name):
            object.__setattr__(made, field.name, getattr(live, field.name))
    for field_name, child in children.items():
        object.__setattr__(made, field_name, child)
    return made


def child_of(branch: Branch | None, name: Any, default: Any = None) -> Any:
    if branch is None:
        return default
    if isinstance(branch.children, dict):
        return branch.children.get(name, default)
    return branch.children[name] if type(name) is int and 0 <= name < len(branch.children) else default


def assign(live: Any, loaded: Any) -> Any:
    """Make `live` equal to `loaded` in place where it can be, and return whichever now holds the value.

    Other references to a live list or dict then see what was loaded.
    """
    if live is loaded or (kind := type(live)) is not type(loaded):
        return loaded
    if kind in (set, bytearray):
        live.clear()
        (live.update if kind is set else live.extend)(loaded)
        return live
    old, new = split(live), split(loaded)
    if old is None or new is None or new.kind in ("frozenset", "slice"):
        return loaded
    children: Any
    if isinstance(new.children, dict):
        assert isinstance(old.children, dict)
        before = old.children.get
        children = dict(zip(new.children, map(assign, map(before, new.children), new.children.values()), strict=True))
    else:
        children = [assign(child_of(old, index), child) for index, child in enumerate(new.children)]
    if new.kind == "dataclass" and not kind.__dataclass_params__.frozen:
        for name in old.children:
            if name not in children:
                object.__delattr__(live, name)
        for name, child in children.items():
            object.__setattr__(live, name, child)
    elif new.kind in ("dataclass", "tuple", "named_tuple") or old.detail != new.detail:
        return build(new._replace(children=children), loaded, None)
    elif isinstance(old.children, dict):
        old.children.clear()
        for name, child in children.items():  # Not `update`, which adds in a Counter.
            old.children[name] = child
    else:
        live.clear()
        live.extend(children)
    return live
