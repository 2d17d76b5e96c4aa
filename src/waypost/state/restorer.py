"""What every kind of object needs while it is matched with a checkpoint: lookups, findings, and work for later."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from waypost.format import containers
from waypost.format.record import TensorEntry, ValueEntry, VariedEntry
from waypost.format.values import Tree, type_of
from waypost.run.merging import Merged, fields_of, key_below, unwrapped, with_fields
from waypost.run.reader import Found, StateReader, first_held, held_by
from waypost.state import memory, torch_private
from waypost.state.findings import NO_KEYS, Findings, Globs
from waypost.state.markers import as_pieces
from waypost.state.module_view import ModuleView, ParameterNames
from waypost.state.optimizer_view import is_optimizer_like, parameters_of
from waypost.state.phases import Finishing, Planning
from waypost.state.restore_tensors import LoadMode, TensorRestorer
from waypost.state.sharding import Locator
from waypost.state.small_values import SmallDecoder
from waypost.state.survey import MARK, Behind, find

ABSENT: Any = object()
"""In place of a tree that could not be had. The reason is among the findings."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Who is loading, and what it puts up with."""

    rank: int = 0
    members: Sequence[int] = (0,)
    allow_missing: Globs = NO_KEYS
    allow_extra: Globs = NO_KEYS
    grow: Globs = NO_KEYS
    cast: bool = False
    weights_only: bool = False
    rewind: bool = False
    """This process has run past the checkpoint, so its containers may have grown since."""
    resized: Collection[str] = ()
    """The keys of `PerRank`s whose set of keys has changed, and of dicts that are split anew among the ranks."""


class Scope(NamedTuple):
    """What applies to the part of the state that is being walked."""

    as_rank: int | None
    """The saved rank whose values this rank takes, if there is one."""
    peers: Sequence[int] = ()
    """The saved ranks that must agree with it."""
    mode: LoadMode = LoadMode()
    is_buffer: bool = False


class Restorer(SmallDecoder):
    """One rank's walk through a checkpoint. `LoadPlan` adds the choice of a kind for each value."""

    def __init__(self, source: StateReader, terms: Terms, *, detached: bool = False) -> None:
        super().__init__()
        self.source, self.terms = source, terms
        self.same_world = source.world_size == len(terms.members)
        self.detached = detached
        """It reads for someone who has no live state, and is none of the job's ranks."""
        self.scope = Scope(terms.rank if self.same_world else None)
        self.findings = Findings()
        self.state: Mapping[str, Any] = {}
        self.behind, self.takes_rngs = Behind({}), False
        self.tracker: Any = None
        """A Checkpointer's `Tracker`, or None. That class builds on this one, so it is not imported."""
        self.constructions: Any = None
        self.models: list[tuple[str, list[ModuleView]]] = []
        """Those that a kind has matched, by key. One key has several if they are a rank's pipeline stages."""
        self.loaded_by_others: list[tuple[str, ModuleView]] = []
        """The models whose load is up to another object: those behind a trainer, and those of compounds."""
        self.with_objects: set[str] = set()
        """The keys at which a live object takes what is stored."""
        self.notes: dict[str, Any] = {}
        """By a kind's name, what it keeps from one of its calls to the next."""
        self.taken: set[str] = set()
        self.locator = Locator(terms.members)
        self.names = ParameterNames()
        self.tensors = TensorRestorer(source, self.locator, self.findings, cast=terms.cast, grow=terms.grow)
        self._later: list[deque[Any]] = [deque() for _ in Planning]
        self.optimizers: dict[str, list[Any]] = {}
        self.group_origins: dict[int, int] = {}
        """By the id of a live parameter group, the number of the stored one that it takes its options from."""
        self.assign = containers.Assigner()
        self._actions: list[tuple[Finishing, Callable[[], object]]] = []

    def finish(self) -> None:
        """Once the tensors are read."""
        for _, action in sorted(self._actions, key=lambda pair: pair[0]):
            action()

    def then(self, action: Callable[[], object], phase: Finishing) -> None:
        self._actions.append((phase, action))

    def later(self, work: Callable[[], object], phase: Planning = Planning.OBJECTS) -> None:
        self._later[phase].append((self.scope, work))

    def optimized(self) -> list[torch.Tensor]:
        """The parameters of the live optimizers."""
        return parameters_of([*filter(is_optimizer_like, (find(self.state, object) | self.behind.objects).values())])

    def decode_plainly(self, tree: Tree, key: str | None, live: Any) -> Any:
        """`decode`, without asking whether a kind claims `live`."""
        return super().decode(tree, key, live)

    def decode_opened(self, opened: Tree | Found, key: str, live: Any) -> Any:
        """For what `open` has returned."""
        if opened is ABSENT:
            return live
        if isinstance(opened, Found):
            return self.tensors.restore(key, opened, live, self.scope.mode)
        return self.decode(opened, key, live) if is_anchored(live) else self.decode_plainly(opened, key, live)

    def decode_in_place(self, keys: list[str], lives: list[Any]) -> set[str]:
        """Match many tensors with their entries at once. Returns the keys of those that will be loaded in place.

        It passes over whatever needs a closer look, which the caller then gives to `decode`.
        """
        entries = list(map(self.source.entries.get, keys))
        founds: list[Any] = [
            Found(key, entry, entry.rank)
            if type(entry) is TensorEntry
            else type(entry) is VariedEntry and self.pick(key)
            for key, entry in zip(keys, entries, strict=True)
        ]
        if not all(founds):
            keys, lives, founds = (list(compress(each, founds)) for each in (keys, lives, founds))
        done = self.tensors.restore_all(keys, founds, lives, self.scope.mode)
        keys, lives = list(map(keys.__getitem__, done)), list(map(lives.__getitem__, done))
        if self.scope.mode.like is None:
            self.names.add_tensors(keys, lives)
        self.taken.update(keys)
        return set(keys)

    def entry_at(self, key: str) -> TensorEntry | ValueEntry | None:
        """What this rank would load from `key`, or else the first rank's."""
        found = self._found_at(key)
        return found.entry if found else None

    def _found_at(self, key: str) -> Found | None:
        return (self.pick(key) or first_held(self.source, key)) if key in self.source.entries else None

    def tree_at(self, key: str) -> Tree:
        found = self._found_at(key)
        return self.source.value(found) if found and isinstance(found.entry, ValueEntry) else None

    def stored_fields(self, key: str) -> set[str]:
        """The names in the `state_dict()` of the object that was saved at `key`."""
        tree = self.tree_at(key)
        branch = self.branch(tree.get("value"), key) if type_of(tree) == "object" else None
        return {part for part, _, _ in branch.named()} if branch else set()

    def is_stored(self, key: str) -> bool:
        """Whether `key` has an entry, is a member of a list that is stored as one optimizer, or is held by either."""
        key = key.partition(MARK)[0]
        return key in self.source.entries or f"{key.rpartition('/')[0]}/param_groups" in self.source.entries

    def keys_at(self, key: str) -> list[str]:
        """`key` and the keys below it, of those that are stored."""
        start, stop = (bisect.bisect_left(self._sorted_keys, key + end) for end in "/0")
        return [key] * (key in self.source.entries) + self._sorted_keys[start:stop]

    def keys_from(self, start: str) -> list[str]:
        """The stored keys that begin with `start`."""
        first, last = (bisect.bisect_left(self._sorted_keys, each) for each in (start, f"{start}\U0010ffff"))
        return self._sorted_keys[first:last]

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.source.entries)

    def materialize(self, live: torch.Tensor, key: str) -> torch.Tensor:
        """Memory to load into, for a parameter or buffer on the meta device, whose own it then becomes."""
        if id(live) not in self.tensors.stand_ins:
            entry = self.entry_at(key)
            made = self.tensors.stand_in(live, entry if isinstance(entry, TensorEntry) else None)
            self.then(partial(memory.become, live, made), Finishing.MEMORY)
        return self.tensors.stand_ins[id(live)]

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before, self.scope = self.scope, self.scope._replace(**changes)
        try:
            yield
        finally:
            self.scope = before

    def read_now(self, tree: Tree, key: str, *, as_rank: int | None, to_cpu: bool = False) -> Any:
        """What is stored at `key`, in new memory, with objects as their state dicts."""
        reader = type(self)(self.source, Terms(), detached=True)
        reader.scope = Scope(as_rank)
        reader.tensors.to_cpu = to_cpu
        reader._depth = self._depth
        value = reader.decode(tree, key)
        reader.tensors.read()
        reader.finish()
        self.taken |= reader.taken
        self.findings.problems += reader.findings.problems
        self.findings.missing += reader.findings.missing
        return value

    def take_all(self, key: str) -> None:
        self.taken.update(self.keys_at(key))

    def pick(self, key: str) -> Found | None:
        """What this rank is to load from `key`; None if the ranks differed and it was none of them."""
        self.taken.add(key)
        return held_by(self.source, key, self.scope.as_rank, self.scope.peers)

    def differs(self, key: str) -> None:
        if self.detached:
            remedy = "say whose to read with rank="
        else:
            remedy = (
                f"this rank is none of those {self.source.world_size}; wrap it in "
                "waypost.PerRank(..., on_resize=...) to say what it should get"
            )
        self.findings.problems.append(f"{key} differed between the ranks that saved it: {remedy}")
        self.take_all(key)

    def open(self, tree: Tree, key: str, live: Any) -> Tree | Found:
        """`tree` itself or, where it stands for an entry, that entry: a `Found` tensor, or a value's tree."""
        if type_of(tree) != "entry":
            return tree
        if key not in self.source.entries:
            self.findings.missing.append(key)
            return ABSENT
        found = self.pick(key)
        if found is None and self.scope.is_buffer:
            self.findings.from_first_rank.append(key)
            found = first_held(self.source, key)
        if found is not None and isinstance(found.entry, TensorEntry):
            return found
        return self._value_for(found, key, live)

    def _value_for(self, found: Found | None, key: str, live: Any) -> Tree:
        """The tree that this rank is to load from `key`: its own if it has one, or else its part of them all."""
        own = self.source.value(found) if found else ABSENT
        if found and key not in self.terms.resized:
            if isinstance(self.source.entries[key], VariedEntry) and self._wants_more(unwrapped(own), key, live):
                self.findings.split_anew.append(key)
            return own
        merged = Merged(self.source, key, None, past_conflicts=False)
        if not merged.has_conflict:
            return self._wanted_part(unwrapped(merged.tree), key, live, set() if self.detached else merged.partial)
        if not found:
            self.differs(key)
        return own

    def _wants_more(self, tree: Tree, key: str, live: Any) -> bool:
        """Whether `live` has a tensor that another rank saved, as when stages are split anew."""
        fields, branch = fields_of(tree), containers.split(live)
        return fields is not None and any(
            self._wants_more(fields[name], f"{key}/{part}", child)
            if name in fields
            else f"{key}/{part}" in self.source.entries
            for part, name, child in (branch.named() if branch else ())
        )

    def _wanted_part(self, tree: Tree, key: str, live: Any, partial: set[str]) -> Tree:
        """`tree` without the partial keys that `live` does not have. Some other rank must take those."""
        if (fields := fields_of(tree)) is None:
            return tree
        kept, branch = {}, containers.split(live)
        for name, child in fields.items():
            below, here = key_below(key, name), containers.child_of(branch, name, ABSENT)
            if below in partial:
                (self.findings.offered if here is ABSENT else self.findings.accepted).add(below)
            if here is not ABSENT or below not in partial:
                kept[name] = self._wanted_part(child, below, here, partial)
        return with_fields(tree, kept)

    def malformed(self, key: str | None, why: object) -> Any:
        error = super().malformed(key, why)
        return type(error)(f"{self.source.url}: {error}")


def is_anchored(live: Any) -> bool:
    """Whether `live` is a tensor that other objects depend on, so that it cannot be replaced."""
    return isinstance(live, torch.nn.Parameter) or torch_private.is_dtensor(live) or bool(as_pieces(live))
