"""The containers that a value may be built from: taking each apart, and putting it together again."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from operator import is_, methodcaller
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from waypost.errors import MismatchError
from waypost.format import scalars
from waypost.format.keys import parts_of

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMESPACES: dict[str, Any] = {"namespace": SimpleNamespace, "arguments": argparse.Namespace}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_NAMES = {kind: name for table in (_MAPPINGS, _NAMESPACES, _SEQUENCES) for name, kind in table.items()}
_FACTORIES = {
    kind.__name__: kind for kind in (list, dict, set, tuple, int, float, bool, str, deque, OrderedDict, Counter)
}

KEYED = frozenset({*_MAPPINGS, *_NAMESPACES, "default_dict", "named_tuple", "dataclass", "instance"})
ORDERED = frozenset({*_SEQUENCES, "deque", "slice"})
UNORDERED = frozenset({"set", "frozenset"})

MUTABLE = frozenset({*_MAPPINGS, *_NAMESPACES, "default_dict", "dataclass", "instance", "list", "set", "deque"})
_ITEMS = "[items]"
"""Among an instance's attributes, what it holds as a dict or a list."""
_OWN_WAYS = ("__reduce__", "__reduce_ex__", "__getstate__")


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, fits: Callable[[type], bool], live: object, key: str | None) -> type:
    """The class `name`, provided that it `fits`: that of `live`, or one that the program has defined."""
    module, _, qualname = name.partition(":")
    # The live value's class may have moved to another module, or out of `__main__`.
    if type(live).__name__ == qualname.rpartition(".")[2] and fits(type(live)):
        return type(live)
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and fits(found):
        return found
    # A class made inside a function has no name that leads to it.
    seen: set[int] = set()
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if kind.__qualname__ == qualname and kind.__module__ == module and fits(kind):
            return kind
        children: list[type] = type.__subclasses__(kind)
        children = [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
        pending += children
    raise MismatchError(
        f"{key or 'A value'} was saved as a {name}, which this program has not defined. "
        f"Import {module} before loading: Waypost imports nothing that a checkpoint names."
    )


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


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, so that making one runs none of the class's code."""
    base: Any = next((each for each in (dict, list) if issubclass(kind, each)), object)
    return (
        kind.__new__ is base.__new__
        and kind is not base
        and all(getattr(kind, name) is getattr(object, name) for name in _OWN_WAYS)
        and not any(hasattr(kind, name) for name in ("__setstate__", "__del__"))
    )


def split_instance(value: Any) -> Branch | None:
    """An object of a plain class, taken apart."""
    if not _is_plain_class(type(value)):
        return None
    try:
        state = value.__reduce_ex__(2)[2]
    except TypeError:  # Part of it is in C.
        return None
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    children = {**(in_dict or {}), **(in_slots or {})}
    if isinstance(value, dict | list):
        children[_ITEMS] = dict(value) if isinstance(value, dict) else list(value)
    return Branch("instance", children, name_of(type(value)))


def _build_instance(kind: Any, children: dict[Any, Any]) -> Any:
    made = kind.__new__(kind)
    for name, child in children.items():
        if name == _ITEMS:
            dict.update(made, child) if isinstance(made, dict) else list.extend(made, child)
        elif isinstance(getattr(kind, name, None), MemberDescriptorType):
            object.__setattr__(made, name, child)
        else:
            vars(made)[name] = child
    return made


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
    if name == "instance":
        return _build_instance(find_class(detail, _is_plain_class, live, key), children)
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


class Assigner:
    """Makes live values equal to loaded ones, in place where it can, so that other references see what was loaded.

    One serves a whole load: a live container under two keys takes one value, and what was loaded as one stays one.
    """

    def __init__(self, *, has_shared: bool = False, knows_sharing: bool = True) -> None:
        """Without `knows_sharing`, a live container under two keys stays one if it gets equal values for both."""
        self._has_shared, self._knows_sharing = has_shared, knows_sharing
        self._homes: dict[int, tuple[Any, Any]] = {}
        """By the id of a loaded container: itself, and what now holds its value."""
        self._filled: dict[int, Any] = {}

    def __call__(self, live: Any, loaded: Any) -> Any:
        """Returns whichever now holds the value."""
        kind = type(loaded)
        if live is loaded or (type(live) is not kind and not self._has_shared):
            return loaded
        new = Branch("set", []) if kind is bytearray else split(loaded)
        if new is None or new.kind in ("frozenset", "slice"):
            return loaded
        if new.kind not in MUTABLE:
            return self._fill(live if type(live) is kind else loaded, loaded, new)
        if id(loaded) not in self._homes:
            if type(live) is not kind:
                live = loaded
            elif id(live) in self._filled:
                if not self._knows_sharing and _are_equal(live, loaded):
                    return live
                live = loaded
            self._filled[id(live)] = live
            self._homes[id(loaded)] = loaded, self._fill(live, loaded, new)
        return self._homes[id(loaded)][1]

    def _fill(self, live: Any, loaded: Any, new: Branch) -> Any:
        if new.kind == "set":
            if live is not loaded:
                live.clear()
                (live.update if type(live) is set else live.extend)(loaded)
            return live
        old = split(live)
        assert old is not None
        template = None if live is loaded else old
        children: Any
        if (
            template
            and isinstance(new.children, dict)
            and isinstance(old.children, dict)
            and _are_same(old.children, new.children)
        ):
            children = dict(new.children)
        elif isinstance(new.children, dict):
            children = {name: self(child_of(template, name), child) for name, child in new.children.items()}
        else:
            children = [self(child_of(template, index), child) for index, child in enumerate(new.children)]
        if new.kind == "dataclass" and not type(live).__dataclass_params__.frozen:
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
            if type(live) is OrderedDict:
                vars(live).update(vars(loaded))
        else:
            live.clear()
            live.extend(children)
        return live


def _are_same(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    """As a dict of tensors that were loaded in place."""
    return list(one) == list(other) and all(map(is_, one.values(), other.values()))


def _are_equal(one: Any, other: Any) -> bool:
    """Tensors and objects count as equal only if they are the same."""
    if one is other or type(one) is not type(other):
        return one is other
    first, second = split(one), split(other)
    if first is None or second is None or first.kind in UNORDERED:
        return (first is not None or type(one) in scalars.BY_TYPE) and bool(one == other)
    pairs = list(first.named()), list(second.named())
    return len(pairs[0]) == len(pairs[1]) and all(
        a[0] == b[0] and _are_equal(a[2], b[2]) for a, b in zip(*pairs, strict=True)
    )


def from_omegaconf(value: Any, *, resolve: bool | None = None) -> Any:
    """An OmegaConf container as dicts and lists; None for anything else.

    By default, only a part of a larger config has its interpolations resolved, as they may lead out of it.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(value, omegaconf.Container):
        return None
    plain = omegaconf.OmegaConf.to_container(value)
    if not (value._get_parent() is not None if resolve is None else resolve) or plain is None or type(plain) is str:
        return plain
    children = dict(plain) if isinstance(plain, dict) else dict(enumerate(plain))
    for name in children:
        with suppress(omegaconf.errors.OmegaConfBaseException):  # One that is unset, or leads nowhere, stays text.
            below = from_omegaconf(child := value[name], resolve=True)
            children[name] = child if below is None else below
    return children if isinstance(plain, dict) else type(plain)(children.values())


def values_in(dicts: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(methodcaller("values"), filter(None, dicts))))
