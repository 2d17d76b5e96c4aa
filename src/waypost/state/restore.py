"""Putting the state together again: first a plan that changes nothing, then the reads, then the objects."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, MutableMapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from waypost.errors import CorruptError
from waypost.format import containers, metadata
from waypost.format.containers import Branch
from waypost.format.keys import OWN_ITEM, SHARED_KEY, escape, item_of, unescape
from waypost.format.record import TensorEntry, ValueEntry
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.run.reader import Found, StateReader, first_held
from waypost.state import (
    construction,
    ddp,
    frozen_base,
    gradients,
    loaders,
    metrics,
    restore_modules,
    restore_optimizers,
    restore_per_rank,
    restore_streams,
    restore_subclasses,
    settings,
    structure,
    torch_private,
    zero,
)
from waypost.state.markers import PerRank, Piece, Trainable, as_pieces, is_stateful
from waypost.state.modules import as_modules
from waypost.state.optimizers import as_optimizers, is_optimizer_like, parameters_of
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import ABSENT, Restorer, Terms
from waypost.state.streams import stream_of
from waypost.state.survey import Held, find
from waypost.state.tracker import Tracker
from waypost.state.unpacking import Unpacker, new_leaves, refill

_NEVER_SPECIAL = frozenset({type(None), bool, int, float, str, bytes, dict})


class LoadPlan(Restorer):
    """One rank's plan for loading one checkpoint."""

    def __init__(self, source: StateReader, terms: Terms, *, detached: bool = False) -> None:
        super().__init__(source, terms, detached=detached)
        self._shared: dict[str, str] = {}
        self._twins: dict[str, Any] = {}
        self._were_objects: set[str] = set()
        self._with_objects: set[str] = set()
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
            self.then(partial(put, name, live, self.decode(ENTRY, escape(name), live)), turn=3)

        torch_private.require_tensors()
        self.models = tracker.models if tracker else None
        self.optimized = lambda: parameters_of(
            [*filter(is_optimizer_like, (find(state, object) | held.objects).values())]
        )
        self.later(self._learn_sharing)
        # Models first: they give other tensors their meshes, and have first claim on shared memory.
        engines, rest = zero.take_out(state)
        for engine in engines:
            self.later(partial(engine.restore, self))
            view = construction.view_of(state[engine.name])
            self.later(partial(frozen_base.check, self, escape(engine.name), [view]))
            self.later(partial(structure.restore, self, escape(engine.name), view, is_item=False))
        for name in sorted(rest, key=lambda name: as_modules(state[name]) is None):
            self.later(partial(item, name))
        for name, live in (own or {}).items():
            if (key := f"{OWN_ITEM}/{name}") in self.source.entries:
                self.later(partial(self.decode, ENTRY, key, live))
        if rng:
            self.later(partial(restore_streams.restore_globals, self))
        self.later(partial(restore_optimizers.restore_sole_parameters, self), turn=2)
        held = Held(rest)
        for key, view in () if self.terms.weights_only else held.views:
            for kind in (metrics, ddp):
                self.later(partial(kind.restore, self, key, view), turn=2)
        for key, view in held.views:
            self.later(partial(frozen_base.check, self, key, [view]))
            if tracker:
                self.later(partial(structure.restore, self, key, view, is_item=False))
        if tracker:
            self.later(partial(structure.restore_between, self, tracker.models.trains, state, held.views), turn=2)
            self.later(partial(gradients.restore, self, held, tracker.behind_masters), turn=2)
            self.later(partial(settings.restore, self, tracker.constructed), turn=2)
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
        elif pieces := as_pieces(live):
            self.names.add_pieces(key, pieces)
        elif isinstance(live, PerRank):
            return restore_per_rank.restore(self, tree, key, live)
        elif modules := as_modules(live):
            restore_modules.restore(self, tree, key, modules)
            return live
        elif (optimizers := as_optimizers(live)) and restore_optimizers.restore(self, key, live, optimizers):
            return live
        elif stream := stream_of(live):
            restore_streams.restore(self, tree, key, stream)
            return live
        elif is_stateful(live):
            self.later(lambda: self._object(tree, key, live))
            return live
        if type_of(tree) not in ("entry", "subclass", "sparse") and _is_anchored(live):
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

    def _object(self, tree: Tree, key: str, live: Any) -> None:
        self._with_objects.add(key)
        template = live.state_dict()
        queued = len(self.tensors.reads)
        with self.within(mode=LoadMode(loose=True)):
            opened = self.open(tree, key, template)
            if opened is ABSENT:
                return
            state = self._from_opened(opened, key, {} if template is None else template)
        if hasattr(live, "check_state_dict") and len(self.tensors.reads) == queued and not self.findings.problems:
            live.check_state_dict(state)
        if is_optimizer_like(live):
            restore_optimizers.restore_as_object(self, key, live, state)
        else:
            is_loader = loaders.is_stateful_loader(live)
            load = partial(loaders.load, key=key, rewind=self.terms.rewind) if is_loader else _load_object
            self.then(partial(load, live, state), turn=2)

    def _from_opened(self, opened: Tree | Found, key: str, live: Any) -> Any:
        if opened is ABSENT:
            return live
        if isinstance(opened, Found):
            return self.tensors.restore(key, opened, live, self.scope.mode)
        if _is_anchored(live):
            return self.decode(opened, key, live)
        return super().decode(opened, key, live)

    def special(self, tree: Tree, key: str | None, live: Any) -> Any:
        kind = type_of(tree)
        if key is None:
            return super().special(tree, key, live)
        if kind == "entry":
            if live is None and restore_streams.is_stream(self, key):
                return restore_streams.make(self, key)
            return self._from_opened(self.open(tree, key, live), key, live)
        if kind == "function":
            if not (callable(live) or self.detached):
                self.findings.problems.append(
                    f"{key} was the function {tree.get('value')}, and the live object has none there"
                )
            return tree.get("value") if self.detached else live
        if kind == "packed":
            return self._unpacked(tree, key, live)
        if kind in ("subclass", "sparse"):
            return restore_subclasses.restore(self, tree, key, live)
        if kind in ("object", "module", "optimizer"):
            self._were_objects.add(key)
            has_taker = key in self._with_objects or isinstance(live, dict)
            if self.models and not has_taker and item_of(key) != OWN_ITEM:
                self._unmade += [key] * (not self.terms.allow_extra.covers(key))
                self.take_all(key)
                return live
        if kind == "object" and tree.get("of") == "boxed":
            boxed = self.decode(tree.get("value"), key, {"state": live})
            if not isinstance(boxed, dict) or "state" not in boxed:
                raise self.malformed(key, "an object without its state")
            return boxed["state"]
        if kind == "object":
            return super().decode(tree.get("value"), key, live)
        if kind == "module":
            return self._module_as_dict(tree, key, live)
        if kind == "optimizer":
            return restore_optimizers.as_plain_data(self, key, live)
        if kind == "generator":
            return restore_streams.make(self, key)
        return super().special(tree, key, live)

    def _unpacked(self, tree: Tree, key: str, live: Any) -> Any:
        problems = len(self.findings.problems) + len(self.findings.missing)
        description = self.read_now(tree.get("value"), key, as_rank=self.scope.as_rank, to_cpu=True)
        if len(self.findings.problems) + len(self.findings.missing) > problems:
            return live
        loaded = Unpacker(key, self, partial(new_leaves, self.tensors.accelerator)).whole(description)
        if isinstance(loaded, list | deque):
            self.then(lambda: refill(live, loaded, self._filled), turn=-1)
        return loaded

    @cached_property
    def _filled(self) -> set[int]:
        return {tensor.data_ptr() for _, tensor in self.tensors.reads}

    def _module_as_dict(self, tree: Tree, key: str, live: Any) -> Any:
        names = [unescape(name) for name in self.source.children.get(key, ())]
        if isinstance(live, dict) and live:
            names = [name for name in live if f"{key}/{escape(str(name))}" in self.source.entries]
        kind = "dict" if type(live) is dict else "ordered_dict"
        tensors = super().decode(tagged(kind, dict.fromkeys(names, ENTRY)), key, live)
        try:
            return tensors if kind == "dict" else metadata.as_state_dict(tensors, tree, self.decode)
        except ValueError as error:
            raise self.malformed(key, error) from None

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


def _load_object(live: Any, state: Any) -> None:
    live.load_state_dict(state)


def _has(branch: Branch, name: Any) -> bool:
    return name in branch.children if isinstance(branch.children, dict) else name < len(branch.children)


def _has_all(branch: Branch, other: Branch) -> bool:
    if isinstance(branch.children, dict) and isinstance(other.children, dict):
        return branch.children.keys() >= other.children.keys()
    return len(branch.children) >= len(other.children)


def _is_anchored(live: Any) -> bool:
    """Whether `live` is a tensor that other objects depend on, so that it cannot be replaced."""
    return isinstance(live, torch.nn.Parameter) or torch_private.is_dtensor(live) or bool(as_pieces(live))


def _holds_state(value: Any, plain_tensors: bool, depth: int = 0) -> bool:
    if type(value) in _NEVER_SPECIAL - {dict} or depth > 64:
        return False
    if isinstance(value, PerRank | Piece | Trainable) or _is_anchored(value) or is_stateful(value):
        return True
    if isinstance(value, torch.Tensor | np.ndarray) or stream_of(value):
        return plain_tensors
    branch = containers.split(value)
    return branch is not None and any(_holds_state(c, plain_tensors, depth + 1) for _, _, c in branch.named())
