"""A state dict's `_metadata`, which holds modules' versions and such things as a TensorDict's shapes.

It is the field `metadata` of the tree of an `ordered_dict` or a `module`. A module's lists only what is not `USUAL`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from operator import methodcaller
from typing import Any

from waypost.errors import UnsavableError

FEATURE = "metadata"
USUAL = {"version": 1}
_ASSIGNS = "assign_to_params_buffers"
"""`load_state_dict(assign=True)` leaves this behind. Given to a module again, it would replace the parameters."""


def of(state: Any) -> dict[str, Any] | None:
    found = getattr(state, "_metadata", None)
    return found if isinstance(found, dict) and set(map(type, found)) <= {str} else None


def encoded(metadata: Mapping[str, Any], encode: Callable[[Any, None], Any]) -> dict[str, Any]:
    """A field that cannot be stored, such as a class, is left to the live object."""
    entries = metadata.values()
    if set(map(type, entries)) <= {dict} and set(map(len, entries)) <= {1}:
        versions = list(map(methodcaller("get", "version"), entries))
        if set(map(type, versions)) <= {int}:
            return {"versions": dict(zip(metadata, versions, strict=True))}

    def can_be_stored(value: Any) -> bool:
        with suppress(UnsavableError):
            encode(value, None)
            return True
        return False

    def kept(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {name: each for name, each in entry.items() if name != _ASSIGNS and can_be_stored(each)}

    storable = {path: kept(each) for path, each in metadata.items() if isinstance(each, dict) or can_be_stored(each)}
    return {"entries": {path: encode(each, None) for path, each in storable.items()}}


def decoded(tree: Any, decode: Callable[[Any, None], Any], names: Iterable[str] = ()) -> dict[str, Any] | None:
    """That of `tree`, if it has any. Raises `ValueError` if it is malformed.

    `names` are those of a module's tensors. Each submodule that leads to one gets an entry.
    """
    if type(tree) is not dict or (stored := tree.get(FEATURE)) is None:
        return None
    if type(stored) is not dict or not set(map(type, stored.values())) <= {dict}:
        raise ValueError("its metadata is not a dict")
    entries = {path: {"version": version} for path, version in stored.get("versions", {}).items()}
    entries |= {path: decode(each, None) for path, each in stored.get("entries", {}).items()}
    paths = {".".join(parts[:end]) for parts in (name.split(".") for name in names) for end in range(len(parts))}
    return {path: dict(USUAL) for path in sorted(paths)} | entries


def united(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """The tree `ours`, with the metadata that only `theirs` has, as another pipeline stage does."""
    first, second = ours.get(FEATURE), theirs.get(FEATURE)
    if type(first) is not dict or type(second) is not dict:
        return ours
    fields = [name for name in first.keys() & second.keys() if type(first[name]) is type(second[name]) is dict]
    return {**ours, FEATURE: second | first | {name: second[name] | first[name] for name in sorted(fields)}}


def over(live: Mapping[str, Any] | None, stored: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with what only the live state dict has."""
    both = dict(live or {})
    for path, entry in stored.items():
        under = both.get(path)
        both[path] = under | entry if isinstance(under, dict) and isinstance(entry, dict) else entry
    return both


def as_state_dict(tensors: dict[str, Any], tree: Any, decode: Callable[[Any, None], Any]) -> dict[str, Any]:
    """A module's tensors, with the metadata of its `tree`."""
    if (entries := decoded(tree, decode, tensors)) is None:
        return tensors
    return carrying(tensors, entries)


def carrying(children: dict[Any, Any], entries: dict[str, Any]) -> dict[Any, Any]:
    made = OrderedDict(children)
    vars(made)["_metadata"] = entries
    return made


def renamed(source: Any, target: dict[Any, Any], rename: Callable[[str], str]) -> dict[Any, Any]:
    """`target`, with the metadata of the state dict `source`, whose names `rename` has changed."""
    if (metadata := of(source)) is None:
        return target
    # A wrapper gets the path of the module inside it, which comes later.
    return carrying(target, {rename(path and f"{path}.").removesuffix("."): each for path, each in metadata.items()})
