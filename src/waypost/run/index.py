"""A long run's index: what its records, claims and scores said, in one file, so that a new process need not read all.

The index is a cache. A run without one loses nothing but speed, and nothing is loaded or deleted on its word alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.layout import Count
from waypost.format.record import Cut
from waypost.run.names import MARKS, attempt_key, next_numbered_key, numbered_keys
from waypost.storage.base import Store

LAG = 12
"""A writer stores a new index once the last one lacks this many files."""


class RecordFacts(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What retention and a resume want to know of one record."""

    step: Count
    attempt: Count
    size_bytes: Count
    metrics: dict[str, Any]
    """Only numbers can rank, so any other value is None."""
    healthy: bool
    thinned: bool
    unasked: bool
    has_mates: bool
    nonfinite: Count | None
    nonfinite_parameters: Count | None


class _OfAttempt(sealed.Sealed, kw_only=True):
    attempt: Count
    token: str


class RunIndex(_OfAttempt, kw_only=True):
    """Its `attempt` and `token` are those of the newest claim that its writer knew."""

    checkpoints: list[RecordFacts]
    parents: dict[Count, Cut | None]
    scores: dict[str, dict[str, Any]]
    """By the key of each score's file."""


def keys_in(run: Store) -> list[str]:
    """Oldest first."""
    return numbered_keys("index", run.list(MARKS).files)


def read_index(run: Store) -> RunIndex | None:
    """The newest index, unless that is damaged, or was written for another run at the same location."""
    for _ in range(2):  # A live job may replace the index between the listing and the read.
        if not (keys := keys_in(run)):
            break
        with suppress(NotFoundError, CorruptError):
            index = sealed.read(run, keys[-1], RunIndex)
            return index if sealed.read(run, attempt_key(index.attempt), _OfAttempt).token == index.token else None
    return None


def put(run: Store, index: RunIndex) -> None:
    if len(data := sealed.seal(index)) <= sealed.MAX_BYTES:
        earlier = keys_in(run)
        run.create(next_numbered_key("index", earlier), data)
        remove(run, earlier)


def remove(run: Store, keys: Sequence[str]) -> None:
    for key in keys:
        run.delete(key)
