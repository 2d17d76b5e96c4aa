"""A saved state under other keys, and without some of them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from waypost.errors import MismatchError
from waypost.format.keys import OWN_ITEM, SHARED_KEY, ancestors, item_of, unescape
from waypost.format.layout import Box
from waypost.format.record import AliasEntry, Entry, ValueEntry
from waypost.format.shard_reader import Shortcut
from waypost.format.values import Tree
from waypost.run.merging import fields_of, key_below, unwrapped, with_fields
from waypost.run.reader import Found, StateReader, first_held
from waypost.state.findings import Globs

_GRADIENTS, _SETTINGS = f"{OWN_ITEM}/gradients", f"{OWN_ITEM}/settings"
_OWN = re.compile(
    rf"({OWN_ITEM}/(?:base|buffers|files|pretrained|structure|ddp|hooks|handed_out|inner|metrics|parameters|gradients/[^/]+)/)(.*)",
    re.DOTALL,
)
"""Waypost's own keys that end in one of the user's."""


class Renames:
    """Patterns from stored keys to live ones. Each `*` stands for what the one in the same place has matched."""

    def __init__(self, patterns: Mapping[str, str] | None) -> None:
        given = {} if patterns is None else patterns
        if not isinstance(given, Mapping) or not all(
            isinstance(each, str) and each for pair in given.items() for each in pair
        ):
            raise TypeError(
                f'rename maps stored keys to live ones, as {{"model/fc.*": "model/head.*"}}; not {given!r}.'
            )
        for old, new in given.items():
            if old.count("*") != new.count("*"):
                raise ValueError(f"rename cannot turn {old!r} into {new!r}: both need the same number of `*`.")
        self._rules = {
            old: (re.compile("(.*?)".join(map(re.escape, old.split("*"))) + "(/.*)?", re.DOTALL), new.split("*"))
            for old, new in given.items()
        }

    def __bool__(self) -> bool:
        return bool(self._rules)

    def __call__(self, key: str) -> str:
        """By the first pattern that matches the key or what holds it."""
        for pattern, parts in self._rules.values():
            if match := pattern.fullmatch(key):
                return "".join(part + found for part, found in zip(parts, match.groups(""), strict=True))
        return key

    def unused(self, keys: Collection[str]) -> list[str]:
        return [old for old, (pattern, _) in self._rules.items() if not any(map(pattern.fullmatch, keys))]


NO_RENAMES = Renames(None)


def _keys_in_values(reader: StateReader) -> Iterator[str]:
    def below(key: str, tree: Tree) -> Iterator[str]:
        for name, child in (fields_of(unwrapped(tree)) or {}).items():
            yield key_below(key, name)
            yield from below(key_below(key, name), child)

    for key in reader.entries:
        if item_of(key) != OWN_ITEM and isinstance((found := first_held(reader, key)).entry, ValueEntry):
            yield from below(key, reader.value(found))


class Renamed(StateReader):
    """What belongs to a key, such as a parameter's optimizer state, goes where that goes. No byte is read for it."""

    def __init__(self, inner: StateReader, renames: Renames, without: Globs) -> None:
        self._inner, self._renames, self._without = inner, renames, without
        self.url, self.step, self.world_size = inner.url, inner.step, inner.world_size
        self.created, self.is_remote, self.is_thinned = inner.created, inner.is_remote, inner.is_thinned
        self.optional, self.excused = inner.optional, inner.excused
        self._optimizers = {key.removesuffix("/param_groups") for key in inner.entries if key.endswith("/param_groups")}
        keys = list(dict.fromkeys([*inner.entries, *inner.usage(())]))
        if renames.unused(keys) or without.unused(keys):  # Plain values have no entries, and take reads to find.
            keys += _keys_in_values(inner)
        if unused := renames.unused(keys):
            raise MismatchError(
                f"{inner.url} has no key that rename's {unused[0]!r} matches. Nothing was overwritten. The stored name "
                f"comes first, and keys look like {next((k for k in inner.entries if '/' in k), 'model/weight')}."
            )
        self._old = self._sources(inner.entries)
        self.moved = {new for new, old in self._old.items() if new != old}
        self.hidden = list(filter(self._is_hidden, map(self._new, keys))) if without.patterns else []
        self.entries = self._entries()
        self.per_rank = {self._new(key): holders for key, holders in inner.per_rank.items()}

    def _new(self, key: str) -> str:
        if own := _OWN.fullmatch(key):
            return own[1] + self._new(own[2])
        for optimizer in self._optimizers:
            if key.startswith(start := f"{optimizer}/state/"):
                return f"{self._new(optimizer)}/state/{self._renames(key.removeprefix(start))}"
        return key if item_of(key) == OWN_ITEM else self._renames(key)

    def renamed(self, key: str) -> str | None:
        return None if self._is_hidden(new := self._new(key)) else new

    def _is_hidden(self, new: str) -> bool:
        own = _OWN.fullmatch(new)
        return self._without.covers(own[2]) if own else item_of(new) != OWN_ITEM and self._without.covers(new)

    def _sources(self, keys: Iterable[str]) -> dict[str, str]:
        """By new key. What is renamed takes the place of what was stored there, as an average does the model's."""
        pairs, moved = [(self._new(old), old) for old in keys], dict[str, str]()
        for new, old in pairs:
            if new != old and moved.setdefault(new, old) != old:
                raise MismatchError(f"rename gives {moved[new]} and {old} the one key {new}. Nothing was overwritten.")
        return {
            new: old
            for new, old in pairs
            if (new != old or moved.keys().isdisjoint([new, *ancestors(new)])) and not self._is_hidden(new)
        }

    def _entries(self) -> dict[str, Entry]:
        stored, homes = self._inner.entries, {old: new for new, old in self._old.items()}
        entries: dict[str, Entry] = {}
        for new, old in self._old.items():
            entry = stored[old]
            if isinstance(entry, AliasEntry) and (home := homes.setdefault(entry.of, new)) != new:
                entry = AliasEntry(home)
            elif isinstance(entry, AliasEntry):  # The key that has its bytes is left out, so this one stands for that.
                entry = stored[entry.of]
            entries[new] = entry
        self._bytes_at = {new: old for old, new in homes.items() if not isinstance(stored[old], AliasEntry)}
        return entries

    def _stored(self, found: Found) -> Found:
        return Found(self._bytes_at[found.key], found.entry, found.rank)

    def value(self, found: Found) -> Tree:
        tree, old = self._inner.value(stored := self._stored(found)), stored.key
        if old.endswith("/param_groups") and type(tree) is list:
            return [self._with_keys_in(group, "params") for group in tree]
        if (fields := fields_of(tree)) is None or old not in (_GRADIENTS, _SETTINGS, SHARED_KEY):
            return self._container(tree, old)
        start = f"{_GRADIENTS}/" * (old == _GRADIENTS)
        named = {self._new(f"{start}{name}"): each for name, each in fields.items()}
        named = {name.removeprefix(start): each for name, each in named.items() if not self._is_hidden(name)}
        if old == SHARED_KEY:
            return with_fields(tree, {name: self._new(str(first)) for name, first in named.items()})
        return with_fields(tree, {name: self._with_keys_in(each, "of") for name, each in named.items()})

    def _with_keys_in(self, tree: Tree, field: str) -> Tree:
        """`tree` is a dict whose `field` holds a key, or a list of them."""
        fields = fields_of(tree) or {}
        if type(keys := fields.get(field)) is list:
            return with_fields(tree, {**fields, field: [self._new(k) if type(k) is str else k for k in keys]})
        return with_fields(tree, {**fields, field: self._new(keys)}) if type(keys) is str else tree

    def _container(self, tree: Tree, old: str) -> Tree:
        """A dict names its children itself."""
        if (inner := unwrapped(tree)) is not tree:
            return {**tree, "value": self._container(inner, old)}
        if (fields := fields_of(tree)) is None:
            return tree
        kept: dict[str | int, Tree] = {}
        for name, child in fields.items():
            below = key_below(old, name)
            parent, _, part = (new := self._new(below)).rpartition("/")
            if parent == self._new(old) and not self._is_hidden(new):
                is_same = part == below.rpartition("/")[2]
                if not (is_same and name in kept):
                    kept[name if is_same else unescape(part)] = self._container(child, below)
        return with_fields(tree, kept)

    def usage(self, taken: Collection[str]) -> dict[str, bool]:
        used = self._inner.usage({self._old[key] for key in taken if key in self._old})
        return {new: used[old] for new, old in self._sources(used).items()}

    @property
    def bytes_read(self) -> int:
        return self._inner.bytes_read

    def prepare(self, found: Found, box: Box) -> Any:
        return self._inner.prepare(self._stored(found), box)

    def read(self, reads: Sequence[tuple[Any, torch.Tensor]], shortcuts: Mapping[str, Shortcut] | None = None) -> None:
        self._inner.loading_ranks = self.loading_ranks
        self._inner.read(reads, shortcuts)

    def shared_reads(self, reads: Sequence[tuple[Any, torch.Tensor]]) -> dict[str, bytes]:
        return self._inner.shared_reads(reads)
