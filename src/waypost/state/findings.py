"""What one rank notices while it matches its state with a checkpoint."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable

import msgspec


class Globs:
    """Key patterns. One that matches a key also covers what lies below it, and its optimizer state."""

    def __init__(self, patterns: str | Iterable[str], *, name: str) -> None:
        try:
            listed = self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
            self._pattern = re.compile("|".join(map(fnmatch.translate, listed))) if listed else None
        except TypeError:
            raise TypeError(f'{name} takes key patterns such as ["model/head.*"], not {patterns!r}.') from None

    def covers(self, key: str) -> bool:
        if self._pattern is None:
            return False
        for path in (f"{key}/", key.partition("/state/")[2]):
            while path:
                if self._pattern.match(path):
                    return True
                path = path.rpartition("/")[0]
        return False

    def unused(self, keys: Collection[str]) -> list[str]:
        return [each for each in self.patterns if not any(map(Globs(each, name="keys").covers, keys))]


NO_KEYS = Globs((), name="keys")


class Findings(msgspec.Struct, array_like=True):
    problems: list[str] = []
    missing: list[str] = []
    """Wanted, but not stored."""
    wanted: dict[str, tuple[int, ...]] = {}
    """The shapes of the models' tensors among those."""
    excused: list[str] = []
    misfits: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
    """The live shape and the stored one, where they differ."""
    needs_cast: bool = False
    offered: set[str] = set()
    """Stored inside a value and passed over here; extra unless another rank takes it."""
    accepted: set[str] = set()
    """Taken from inside a value that only some ranks held."""
    per_rank_keys: dict[str, int | str] = {}
    split_anew: list[str] = []
    """Dicts of which this rank wants a part that another saved."""
    derived: list[str] = []
    from_first_rank: list[str] = []
    reset: list[str] = []
    merged: list[str] = []
    cast: list[str] = []
    notes: list[str] = []
    """For the log, once the load has gone well."""
