"""A foreign state as the entries that a save of the live objects would have made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from waypost.convert.foreign import ForeignReader, ForeignTensor, in_memory, is_optimizer
from waypost.errors import NotFoundError
from waypost.format import containers, metadata
from waypost.format.keys import OWN_ITEM, escape, item_of
from waypost.format.record import DEFAULT_PART, AliasEntry, Entry, Form, TensorEntry, ValueEntry
from waypost.format.values import ENTRY, Tree, tagged
from waypost.run.models import FILES, PRETRAINED
from waypost.state import memory
from waypost.state.folder_files import Files
from waypost.state.hub_forms import Pretrained
from waypost.state.markers import check_state
from waypost.state.small_values import SmallEncoder

_OWN_SHARDS = ("model", "optim", "optimizer")
_UNKNOWN_KIND = ""
"""Tells a load that the optimizer's class is not known, and that numbered parameters go by position."""


def take(items: dict[str, Any], key: str, url: str, *, remove: bool = False) -> Any:
    """What lies at `key`, a path through dicts and lists."""
    value: Any = items
    trail = []
    for part in key.strip("/").split("/"):
        branch = containers.split(value)
        names = {each: name for each, name, _ in branch.named()} if branch else {}
        if branch is None or part not in names:
            have = ", ".join(list(names)[:12]) or "nothing"
            raise NotFoundError(f"{url} has no {key!r}. In place of {part!r} it has: {have}.")
        trail.append((branch.children, names[part]))
        value = branch.children[names[part]]
    for children, name in reversed(trail) if remove else ():
        del children[name]
        if children:
            break
    return value


def renamed(items: dict[str, Any], rename: Mapping[str, str], url: str) -> dict[str, Any]:
    moved = {new: take(items, old, url) for old, new in rename.items()}
    for old in sorted(rename, key=lambda key: (len(key), key), reverse=True):  # The ends of lists first.
        take(items, old, url, remove=True)
    if clash := moved.keys() & items.keys() or len(moved) < len(rename):
        raise ValueError(f"Renaming would give two items one name{'' if clash is True else f', {min(clash)}'}.")
    return moved | items


class Arrangement(SmallEncoder):
    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__()
        check_state(items, to_load=False)
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[str, ForeignTensor] = {}
        self.notes: list[str] = []
        self._first: dict[ForeignTensor, str] = {}
        for name, value in items.items():
            if not (is_optimizer(value) and self._optimizer(escape(name), value, items)):
                self._entry(value, escape(name))

    def reader(self, url: str, *, threads: int) -> ForeignReader:
        return ForeignReader(url, self.entries, self.tensors, threads=threads)

    def beside(self, key: str, described: Pretrained, files: Files) -> None:
        """What an export of the model at `key` needs, as a save of the live model would store it."""
        for feature, value in ((PRETRAINED, msgspec.json.encode(described).decode()), (FILES, files)):
            if value:
                self._entry(value, f"{OWN_ITEM}/{feature}/{key}")
                self.features.add(feature)

    def as_module(self, key: str, weights: dict[str, Any]) -> None:
        """Have the weights at `key` stand for a module, so that a live dict takes only those that it has."""
        entries, tree = metadata.of(weights), tagged("module", None)
        self._value(self.with_metadata(tree, entries) if entries else tree, key)

    def _entry(self, value: Any, key: str) -> None:
        if (tree := self.encode(value, key)) is not ENTRY:
            self._value(tree, key)

    def _value(self, tree: Tree, key: str) -> None:
        self.entries[key] = ValueEntry(json=msgspec.Raw(msgspec.json.encode(tree)))

    def special(self, value: Any, key: str | None) -> Tree | None:
        form = Form(order=value.order if isinstance(value, ForeignTensor) else None)
        if key is not None and isinstance(value, np.ndarray):
            form = Form(numpy=memory.describe_numpy_dtype(value.dtype))
            value = in_memory(memory.array_as_tensor(np.asarray(value, order="C")))
        if key is None or not isinstance(value, ForeignTensor):
            return super().special(value, key)
        if (first := self._first.setdefault(value, key)) != key:
            self.entries[key] = AliasEntry(first)
        else:
            part = item_of(key) if item_of(key) in _OWN_SHARDS else FILES if item_of(key) == OWN_ITEM else DEFAULT_PART
            self.entries[key] = TensorEntry(value.dtype, value.shape, part, rank=0, form=form)
            self.tensors[key] = value
        return ENTRY

    def _optimizer(self, key: str, saved: dict[str, Any], items: dict[str, Any]) -> bool:
        groups, state = saved["param_groups"], dict(saved.get("state", {}))
        ids = [each for group in groups for each in group["params"]]
        given = [each for group in groups for each in group.get("param_names", group["params"])]
        if len(given) == len(ids) and (owner := _owner(given, items)):
            names = [f"{escape(owner)}/{escape(name)}" for name in given]
        elif all(type(each) is int for each in ids):
            names = [f"%#{position}" for position in range(len(ids))]
        else:
            self.notes.append(f"{key} is kept as plain data, since no item has all the weights that it names.")
            return False
        by_id = dict(zip(ids, names, strict=True))
        self._value(tagged("optimizer", None), key)
        for each, name in by_id.items():
            self._entry(state.pop(each if each in state else _as_number(each), None), f"{key}/state/{name}")
        described = [
            {
                "optimizer": _UNKNOWN_KIND,
                "options": {name: value for name, value in group.items() if name not in ("params", "param_names")},
                "params": [by_id[each] for each in group["params"]],
            }
            for group in groups
        ]
        self._entry(described, f"{key}/param_groups")
        other = {name: value for name, value in saved.items() if name not in ("state", "param_groups")}
        if other := other | ({"state": state} if state else {}):
            self._entry([other], f"{key}/other")
        return True


def _as_number(name: Any) -> Any:
    return int(name) if type(name) is str and name.isascii() and name.isdecimal() else name


def _owner(names: Sequence[Any], items: dict[str, Any]) -> str | None:
    """The item whose weights these are. An average of the model has the same names, so `model` comes first."""
    if not names or not all(type(name) is str for name in names):
        return None
    owners = [
        item
        for item, value in items.items()
        if isinstance(value, dict) and all(name in value or _as_number(name) in value for name in names)
    ]
    return min(owners, key=lambda item: ("ema" in item.lower(), "model" not in item.lower(), len(item)), default=None)
