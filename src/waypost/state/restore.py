"""Putting the state together again: first a plan that changes nothing, then the reads, then the objects."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, MutableMapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from waypost.errors import CorruptError
from waypost.format import containers
from waypost.format.containers import Branch
from waypost.format.keys import OWN_ITEM, SHARED_KEY, escape, item_of, parts_of
from waypost.format.record import TensorEntry, ValueEntry, VariedEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.run.reader import Found, StateReader, first_held
from waypost.state import kinds, torch_private
from waypost.state.kinds.kind import DECLINED
from waypost.state.markers import PerRank, Piece, Trainable, is_stateful
from waypost.state.module_view import as_modules
from waypost.state.phases import Finishing, Planning
from waypost.state.restorer import Restorer, Terms, is_anchored
from waypost.state.streams import stream_of
from waypost.state.survey import Behind
from waypost.state.tracker import Tracker

_NEVER_SPECIAL = frozenset({type(None), bool, int, float, str, bytes, dict})
_MANY = 8


class LoadPlan(Restorer):
    """One rank's plan for loading one checkpoint."""

    def __init__(self, source: StateReader, terms: Terms, *, detached: bool = False) -> None:
        super().__init__(source, terms, detached=detached)
        self._shared: dict[str, str] = {}
        self._twins: dict[str, Any] = {}
        self._were_objects: set[str] = set()
        self._unmade: list[str] = []
        """The keys of stored objects for which the live state has none to load into."""

    def match(
        self,
        state: MutableMapping[str, Any],
        *,
        rng: bool,
        own: Mapping[str, Any] | None = None,
        tracker: Tracker | None = None,
    ) -> None:
        """Match `state` with the checkpoint. This calls `state_dict()`, and changes nothing."""

        def put(name: str, live: Any, loaded: Any) -> None:
            if (value := self.assign(live, loaded)) is not live:
                state[name] = value

        def item(name: str) -> None:
            live = state[name]
            self.then(partial(put, name, live, self.decode(ENTRY, escape(name), live)), Finishing.VALUES)

        torch_private.require_tensors()
        compounds, items = kinds.take_out(state)
        self.state, self.behind, self.takes_rngs = state, Behind(items), rng
        self.tracker, self.constructions = tracker, tracker.models if tracker else None
        self.models += [(key, [view]) for key, view in self.behind.views]
        self.loaded_by_others += self.behind.views if tracker else ()
        self.later(self._learn_sharing)
        # Models first: they give other tensors their meshes, and have first claim on shared memory.
        for compound in compounds:
            self.later(partial(compound.restore, self))
        for name in sorted(items, key=lambda name: as_modules(state[name]) is None):
            self.later(partial(item, name))
        for name, live in (own or {}).items():
            if (key := f"{OWN_ITEM}/{name}") in self.source.entries:
                self.later(partial(self.decode, ENTRY, key, live))
        for kind in kinds.in_use(is_tracked=tracker is not None):
            self.later(partial(kind.restore_rest, self), Planning.REST)
        damage = None
        while queue := next(filter(None, self._later), None):
            self.scope, work = queue.popleft()
            try:
                work()
            except CorruptError as error:
                # Go on: the other ranks may be waiting for this one in a later state_dict().
                damage = damage or error
        if damage:
            raise damage
        self.findings.problems += [
            f"{key} was an object with a state, such as a module, and there is none here to load that into; "
            f'construct it before you resume, and give allow_missing="{key}" for checkpoints that do not have it yet'
            for key in self._unmade
            if key not in self.findings.offered
        ]

    def _learn_sharing(self) -> None:
        if knows := SHARED_KEY in self.source.entries:
            found = self.pick(SHARED_KEY) or first_held(self.source, SHARED_KEY)
            shared = self.decode(self.source.value(found), None) if isinstance(found.entry, ValueEntry) else None
            if not isinstance(shared, dict) or not all(type(first) is str for first in shared.values()):
                raise self.malformed(SHARED_KEY, "it is not a dict of keys")
            self._shared = {first: first for first in shared.values()} | shared
        self.assign = containers.Assigner(has_shared=bool(self._shared), knows_sharing=knows)

    def _decode(self, tree: Tree, key: str | None, live: Any) -> Any:
        value = super()._decode(tree, key, live)
        if self._shared and key in self._shared and type_of(tree) != "entry":
            return self._twins.setdefault(self._shared[key], value)
        return value

    def decode_fields(self, trees: dict[Any, Tree], key: str | None, lives: dict[Any, Any]) -> list[Any]:
        children = list(map(lives.get, trees))
        if key is None or len(trees) < _MANY or not _are_tensors(list(trees.values()), children):
            return super().decode_fields(trees, key, lives)
        keys = list(map(f"{key}/".__add__, parts_of(trees)))
        if len(done := self.decode_in_place(keys, children)) == len(keys):
            return children
        return [
            live if below in done else self.decode(ENTRY, below, live)
            for below, live in zip(keys, children, strict=True)
        ]

    def decode(self, tree: Tree, key: str | None, live: Any = None) -> Any:
        if key is None or type(live) in _NEVER_SPECIAL:
            return super().decode(tree, key, live)
        if isinstance(live, torch.Tensor):
            if self.scope.mode.like is None and (live.requires_grad or type(live) is torch.nn.Parameter):
                self.names.add_tensor(key, live)
            if tree == ENTRY and type(entry := self.source.entries.get(key)) is TensorEntry:  # The usual, at once.
                self.taken.add(key)
                return self.tensors.restore(key, Found(key, entry, entry.rank), live, self.scope.mode)
        elif self._was_none(tree, key) and is_stateful(live):
            return self._not_made_yet(key, live)
        else:
            for kind, claimed in kinds.claiming(live):
                if (value := kind.restore(self, tree, key, live, claimed)) is not DECLINED:
                    return value
        if type_of(tree) not in ("entry", "subclass", "sparse") and is_anchored(live):
            self.findings.problems.append(f"{key} is a tensor here, but was not saved as one")
            return live
        return super().decode(tree, key, live)

    def _was_none(self, tree: Tree, key: str) -> bool:
        entry = self.source.entries.get(key) if tree == ENTRY else None
        return tree is None or (isinstance(entry, ValueEntry) and len(entry.json) == 4 and bytes(entry.json) == b"null")

    def _not_made_yet(self, key: str, live: Any) -> Any:
        """For an object in whose place None was saved. Going back takes it away, as training will make it again."""
        self.taken.add(key)
        if self.terms.allow_missing.covers(key) or not (self.terms.rewind or self.scope.mode.loose):
            self.findings.missing.append(key)
            return live
        return None

    def special(self, tree: Tree, key: str | None, live: Any) -> Any:
        tag = type_of(tree)
        if key is None:
            return super().special(tree, key, live)
        if tag == "entry":
            if live is None and self._are_others_generators(key):
                tag = "generator"
            else:
                return self.decode_opened(self.open(tree, key, live), key, live)
        if tag == "packed":
            return self._unpacked(tree, key, live)
        if tag in ("object", "module", "optimizer"):
            self._were_objects.add(key)
            has_taker = key in self.with_objects or isinstance(live, dict)
            if self.tracker and not has_taker and item_of(key) != OWN_ITEM:
                self._unmade += [key] * (not self.terms.allow_extra.covers(key))
                self.take_all(key)
                return live
        kind = kinds.stored_as(tag)
        return kind.make(self, tree, key, live) if kind else super().special(tree, key, live)

    def _are_others_generators(self, key: str) -> bool:
        """Whether `key` holds generators that differed, none of which is this rank's."""
        is_others = isinstance(self.source.entries.get(key), VariedEntry) and not self.pick(key)
        return is_others and type_of(self.tree_at(key)) == "generator"

    def _unpacked(self, tree: Tree, key: str, live: Any) -> Any:
        from waypost.state.unpacking import Unpacker, new_leaves, refill

        problems = len(self.findings.problems) + len(self.findings.missing)
        description = self.read_now(tree.get("value"), key, as_rank=self.scope.as_rank, to_cpu=True)
        if len(self.findings.problems) + len(self.findings.missing) > problems:
            return live
        loaded = Unpacker(key, self, partial(new_leaves, self.tensors.accelerator)).whole(description)
        if isinstance(loaded, list | deque):
            self.then(lambda: refill(live, loaded, self._filled), Finishing.MEMORY)
        return loaded

    @cached_property
    def _filled(self) -> set[int]:
        return {tensor.data_ptr() for _, tensor in self.tensors.reads}

    def adjust(self, loaded: Branch, live: Branch | None, key: str | None) -> None:
        """Containers come back as saved, but a tensor or object that was asked for must not just vanish."""
        children = loaded.children
        if key is None or live is None or isinstance(live.children, dict) != isinstance(children, dict):
            return
        is_keyed = isinstance(children, dict)
        kept = []
        for part, name, child in () if _has_all(loaded, live) else live.named():
            if not _has(loaded, name):
                below = f"{key}/{part}"
                expected = not (self.scope.mode.loose or self.terms.rewind) and _holds_state(child, is_keyed)
                if expected or (is_keyed and self.terms.allow_missing.covers(below)):
                    self.findings.missing.append(below)
                    kept.append((name, child))
        if self._were_objects and not self.scope.mode.loose:
            # A state dict must not take the place of the object that there is no making again.
            for part, name, _ in reversed(list(loaded.named())):
                if f"{key}/{part}" in self._were_objects and not _has(live, name):
                    self.findings.offered.add(f"{key}/{part}")
                    del children[name]
        if isinstance(children, dict):
            children.update(kept)
        else:
            children += [child for _, child in kept]


def _are_tensors(trees: list[Tree], lives: list[Any]) -> bool:
    """Whether each is a tensor here, and is stored under a key of its own."""
    return all(issubclass(kind, torch.Tensor) for kind in set(map(type, lives))) and trees.count(ENTRY) == len(trees)


def _has(branch: Branch, name: Any) -> bool:
    return name in branch.children if isinstance(branch.children, dict) else name < len(branch.children)


def _has_all(branch: Branch, other: Branch) -> bool:
    if isinstance(branch.children, dict) and isinstance(other.children, dict):
        return branch.children.keys() >= other.children.keys()
    return len(branch.children) >= len(other.children)


def _holds_state(value: Any, plain_tensors: bool, depth: int = 0) -> bool:
    if type(value) in _NEVER_SPECIAL - {dict} or depth > 64:
        return False
    if isinstance(value, PerRank | Piece | Trainable) or is_anchored(value) or is_stateful(value):
        return True
    if isinstance(value, torch.Tensor | np.ndarray) or stream_of(value):
        return plain_tensors
    branch = containers.split(value)
    return branch is not None and any(_holds_state(c, plain_tensors, depth + 1) for _, _, c in branch.named())
