"""Taking the state apart for a save: tensors by key, still live, and every other value as JSON."""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.containers import Branch, name_of
from waypost.format.keys import OWN_ITEM, are_plain, escape
from waypost.format.record import DEFAULT_PART
from waypost.format.sealed import FEATURES
from waypost.format.values import ENTRY, MAX_DEPTH, Tree, tagged
from waypost.state import kinds, memory, packing, torch_private
from waypost.state.describing import Describer
from waypost.state.explaining import explained
from waypost.state.kinds.kind import DECLINED
from waypost.state.manifest import Captured
from waypost.state.markers import is_stateful, refuse_plain_loader
from waypost.state.module_view import ModuleView, as_modules
from waypost.state.optimizer_view import (
    as_optimizers,
)
from waypost.state.save_walk import SaveWalk, Within
from waypost.state.survey import Behind
from waypost.state.tracker import Tracker

# Lower case only, because two file names must differ on every filesystem.
_PART_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")

_MAX_PARTS = 8
_MANY = 16
_TOO_MANY_TO_LOOK_AT = 100_000
_ENTRY_TEXT = msgspec.Raw(msgspec.json.encode(ENTRY))


@explained("saved")
def capture(
    state: Mapping[str, Any],
    members: Sequence[int],
    *,
    rng: bool,
    own: Mapping[str, Any] | None = None,
    tracker: Tracker | None = None,
    describer: Describer | None = None,
    early: bool = False,
) -> Captured:
    """Call `state_dict()` on everything in `state`, and refuse by key what could not be loaded again.

    `early` is for a look before the first step, which passes over whatever may not be ready yet.
    """
    torch_private.require_tensors()
    walk = (_EarlyWalk if early else _Walk)(
        members, state, tracker=tracker, describer=describer or Describer(), is_early=early, takes_rngs=rng
    )
    parts = [name for name in state if _has_own_shards(name, state[name])][:_MAX_PARTS]
    compounds, items = kinds.take_out(state)
    for compound in compounds:
        walk.part = compound.name if compound.name in parts else DEFAULT_PART
        compound.save(walk)
    for name, value in items.items():
        walk.part = name if name in parts else DEFAULT_PART
        walk.entry(value, escape(name))
    walk.end_items(items)
    for kind in (in_use := kinds.in_use(is_tracked=tracker is not None)):
        walk.part = DEFAULT_PART
        kind.save_rest(walk)
    for name, value in (own or {}).items():
        walk.entry(value, f"{OWN_ITEM}/{name}")
        walk.features |= {name} & FEATURES
    walk.finish_rows()
    if tracker or walk.shared:
        walk.own("shared", None, dict(walk.shared))
    described = walk.describer.describe(walk.batches, members)
    for kind in in_use:
        kind.annotate(walk, described)
    return walk.complete(described)


def _has_own_shards(name: str, value: Any) -> bool:
    """Models and optimizers get files of their own, so that the weights alone are easy to take."""
    return bool(_PART_NAME.fullmatch(name) and (as_modules(value) or as_optimizers(value)))


class _Walk(SaveWalk):
    """Takes containers and plain tensors itself, and hands every other value to the kind that claims it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.shared: dict[str, str] = {}
        """For a container that is under several keys, the first of them."""
        self._containers: dict[int, tuple[str, Any]] = {}
        self._rows: list[tuple[str, str, Within, Branch, packing.Packed]] = []

    def end_items(self, items: Mapping[str, Any]) -> None:
        # From here on, all is Waypost's own, or is made by training.
        self._within, self.behind = Within.GROWN, Behind(items)
        if not self.is_early:
            behind = self.behind.views if self.constructions else ()
            self.models = self.names.views + [(key, ModuleView(view.module, to_save=True)) for key, view in behind]

    def _add_unusual(self, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
        from waypost.state.kinds import subclasses

        return subclasses.save(self, outer, local, placed, key)

    def encode(self, value: Any, key: str | None) -> Tree:
        if key is not None and self._depth < MAX_DEPTH:
            if isinstance(value, torch.Tensor):
                return self.add_tensor(value, key)
            if type(value) in (bytes, bytearray) and len(value) >= packing.SMALLEST_BYTES:
                return self._packed(packing.pack_bytes(value), key)
        return super().encode(value, key)

    def _encode_branch(self, branch: Branch, key: str | None) -> Tree:
        kind, children, detail = branch
        if key is None or len(children) < _MANY or kind in containers.UNORDERED or self.like is not None:
            return super()._encode_branch(branch, key)
        if not key.endswith("/param_groups") and (packed := packing.pack(branch)):
            self._rows.append((key, self.part, self._within, branch, packed))
            return ENTRY
        tensors = children if isinstance(children, list) else list(children.values())
        if isinstance(tensors[0], torch.Tensor) and (tensors is children or are_plain(children)):
            keys = list(map(f"{key}/".__add__, map(str, range(len(tensors))) if tensors is children else children))
            if self.add_tensors(keys, tensors):
                self.names.add_tensors(keys, tensors)
                trees = [_ENTRY_TEXT] * len(keys) if tensors is children else dict.fromkeys(children, _ENTRY_TEXT)
                return trees if kind == "list" else tagged(kind, trees, detail)
        return super()._encode_branch(branch, key)

    def _packed(self, description: dict[str, Any], key: str) -> Tree:
        self.features.add("packed")
        return tagged("packed", self.inside(Within.GROWN, self.encode, description, key))

    def finish_rows(self) -> None:
        """Long sequences are packed, unless a container or tensor in one is also elsewhere, which only keys can say."""
        while rows := self._rows:
            self._rows, inside = [], [packed.identities for *_, packed in rows]
            tensors = np.unique(packing.addresses_of(itertools.chain(*(batch.locals for batch in self.batches))))
            shared = packing.repeated([np.fromiter(self._containers, np.uint64), tensors, *inside])
            for key, self.part, within, branch, packed in rows:
                if len(shared) and np.isin(packed.identities, shared).any():
                    self.tree(self.inside(within, super()._encode_branch, branch, key), key)
                else:
                    self.tree(self._packed(packed.description, key), key)

    def special(self, value: Any, key: str | None) -> Tree | None:
        if key is None:
            return super().special(value, key)
        if type(value) is dict:
            if self._within is Within.STATE:
                self._note_container(value, key)
            return None
        if type(value) in (np.ndarray, np.memmap):
            return self._array(value, key)
        if (tree := super().special(value, key)) is not None:
            return tree
        refuse_plain_loader(value, key)
        for kind, claimed in kinds.claiming(value):
            if (tree := kind.save(self, key, value, claimed)) is not DECLINED:
                return tree
        if branch := containers.split(value):
            if self._within is Within.STATE and branch.kind in containers.MUTABLE:
                self._note_container(value, key)
            return self._encode_branch(branch, key)
        return None if self._within is Within.STATE or isinstance(value, enum.Enum) else self._pickled(value, key)

    def _note_container(self, value: Any, key: str) -> None:
        if (first := self._containers.setdefault(id(value), (key, value))[0]) != key:
            self.shared[key] = first

    def _pickled(self, value: Any, key: str) -> Tree | None:
        if branch := containers.split_instance(value):
            if held := next((name for name, _, child in branch.named() if is_stateful(child)), None):
                raise UnsavableError(
                    f"{key} is a {name_of(type(value))} that holds another object with a state, as {held}, which could "
                    "not be made again. Give it state_dict() and load_state_dict(), or leave it out."
                )
            self.features.add("instances")
            self._note_container(value, key)
            return self.inside(Within.GROWN, self._encode_branch, branch, key)
        if self._within is Within.CONSTRUCTED and callable(value):
            self.features.add("instances")
            return tagged("function", getattr(value, "__qualname__", type(value).__qualname__))
        return None


class _EarlyWalk(_Walk):
    def add_tensors(self, keys: list[str], values: list[Any], *, detached: bool = False) -> bool:
        return len(keys) > _TOO_MANY_TO_LOOK_AT and super().add_tensors(keys, values, detached=detached)

    def add_tensor(self, tensor: torch.Tensor, key: str) -> Tree:
        is_plain = type(tensor) in memory.PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_nested
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or (is_plain and not memory.has_memory(tensor)):
            return ENTRY
        return super().add_tensor(tensor, key)
