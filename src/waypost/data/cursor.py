"""How far the stream has been consumed, and which parts of the rest are left out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Cursor:
    """The next position to serve. `skips` are sorted, do not touch, and start after `position`."""

    position: int = 0
    skips: tuple[tuple[int, int], ...] = ()

    def without(self, ranges: Iterable[tuple[int, int]]) -> Cursor:
        """This cursor, with the half-open `ranges` left out as well."""
        position = self.position
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*self.skips, *ranges]):
            if start <= position:
                position = max(position, stop)
            elif merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
            elif start < stop:
                merged.append((start, stop))
        return Cursor(position, tuple(merged))

    def advance(self, count: int) -> Cursor:
        """The cursor after `count` more samples have been served."""
        position = self.position + count
        passed = 0
        for start, stop in self.skips:
            if start > position:
                break
            position += stop - start
            passed += 1
        return Cursor(position, self.skips[passed:])

    def peek(self, count: int) -> list[range]:
        """The positions of the next `count` samples."""
        spans = []
        position = self.position
        for start, stop in self.skips:
            if start >= position + count:
                break
            spans.append(range(position, start))
            count -= start - position
            position = stop
        return [*spans, range(position, position + count)]
