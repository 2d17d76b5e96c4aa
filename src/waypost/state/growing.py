"""Loading stored tensors into the leading corners of larger ones."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from waypost.format.layout import Shape
from waypost.format.record import AliasEntry, TensorEntry
from waypost.run.reader import Found, StateReader
from waypost.state.findings import Globs


def can_grow(stored: Sequence[int], live: Sequence[int]) -> bool:
    return len(stored) == len(live) and tuple(stored) != tuple(live) and all(map(int.__le__, stored, live))


class Growth:
    """Makes what is stored look as large as what it is loaded into, and remembers what is really there."""

    def __init__(self, source: StateReader, globs: Globs) -> None:
        self._globs, self.is_on = globs, bool(globs.patterns)
        ties = source.entries.items() if self.is_on else ()
        self._tied = {entry.of for key, entry in ties if isinstance(entry, AliasEntry) and globs.covers(key)}
        self._grown: dict[str, tuple[Shape, Shape]] = {}
        self._real: dict[int, tuple[TensorEntry, Found]] = {}

    def allows(self, key: str, found: Found, shape: Sequence[int]) -> bool:
        """One name of a tied weight speaks for all."""
        is_named = self._globs.covers(key) or self._globs.covers(found.key) or found.key in self._tied
        return is_named and isinstance(found.entry, TensorEntry) and can_grow(found.entry.shape, shape)

    def enlarge(self, key: str, found: Found, shape: Sequence[int]) -> Found:
        assert isinstance(found.entry, TensorEntry)
        self._grown[key] = found.entry.shape, tuple(shape)
        entry = msgspec.structs.replace(found.entry, shape=tuple(shape))
        self._real[id(entry)] = entry, found
        return Found(found.key, entry, found.rank)

    def shape_of_state(self, parameter: str, stored: Shape) -> Shape | None:
        """For an optimizer's tensor. A factored one, such as Adafactor's, grows where it spans its parameter."""
        if parameter not in self._grown or not stored:
            return stored
        before, now = self._grown[parameter]
        if len(stored) != len(before) or not all(size in (1, was) for size, was in zip(stored, before, strict=True)):
            return None
        return tuple(new if size == was else size for size, was, new in zip(stored, before, now, strict=True))

    def real(self, found: Found) -> Found | None:
        """What is stored, if `found` has been enlarged."""
        return self._real[id(found.entry)][1] if id(found.entry) in self._real else None
