"""What is said of a checkpoint after its commit: pins, verdicts of damage, scores, readers' leases, and rules."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import Summary
from waypost.format.values import Decoder, Encoder
from waypost.run.leases import LeaseTerms
from waypost.run.names import MARKS, Folder, numbered_keys
from waypost.storage.base import Store

TRAINERS_BEST = "trainers_best"
"""The score that a run's trainer's best checkpoints get, from 1 up, before all of the run is thinned."""
PIN = "pin"
DAMAGED = "damaged"
_SCORE = re.compile(r"score-([0-9]{1,18})-[0-9a-f]{8}")


class Score(sealed.Sealed, kw_only=True):
    metrics: dict[str, Any]


def put(run: Store, folder: Folder, kind: str) -> None:
    run.create(folder.mark_key(kind), sealed.seal(sealed.Sealed(**sealed.current())))


def remove(run: Store, folder: Folder, kind: str) -> None:
    run.delete(folder.mark_key(kind))


def read_all(run: Store) -> dict[Folder, set[str]]:
    return Marks(run).kinds


def scores_among(kinds: Iterable[str]) -> list[str]:
    """In the order in which they were given."""
    return [kind for _, kind in sorted((int(match[1]), match[0]) for match in map(_SCORE.fullmatch, kinds) if match)]


def put_score(run: Store, folder: Folder, metrics: Mapping[str, Any]) -> str:
    """Returns the kind of the new mark. It is numbered, since the clocks of those who score may differ."""
    earlier = scores_among(read_all(run).get(folder, ()))
    kind = f"score-{int(earlier[-1].split('-')[1]) + 1 if earlier else 1}-{secrets.token_hex(4)}"
    encoded = encoded_numbers(metrics)
    run.create(folder.mark_key(kind), sealed.seal(Score(**sealed.current(["score"]), metrics=encoded)))
    return kind


def encoded_numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Any other value becomes None."""
    return {
        name: Encoder().encode(value, None) if type(value) in (int, float) else None for name, value in metrics.items()
    }


def decoded(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tree if type(tree) is float else Decoder().decode(tree, None) for name, tree in metrics.items()}


def metrics_of(stored: Summary | Score) -> dict[str, Any]:
    return decoded(stored.metrics)


class Marks:
    """One look at a run's marks. A pin is its file's name, so that a torn one still holds."""

    def __init__(self, run: Store, read_before: dict[str, dict[str, Any]] | None = None) -> None:
        """`read_before` has the scores that earlier looks read, which never change. This look adds to it."""
        self._run, self._scores = run, {} if read_before is None else read_before
        self.kinds: dict[Folder, set[str]] = {}
        self.leases: list[LeaseTerms] = []
        names = run.list(MARKS).files
        self.rules = numbered_keys("rules", names)
        for name in names:
            stem, _, kind = name.removesuffix(".json").partition(".")
            if folder := Folder.parse(stem):
                self.kinds.setdefault(folder, set()).add(kind)
            elif lease := LeaseTerms.parse(name):
                self.leases.append(lease)

    def has(self, folder: Folder, kind: str) -> bool:
        return kind in self.kinds.get(folder, ())

    def scores(self, folder: Folder) -> dict[str, Any]:
        """Of two under one name, the later counts."""
        return {name: value for metrics in self.scores_by_key(folder).values() for name, value in metrics.items()}

    def scores_by_key(self, folder: Folder) -> dict[str, dict[str, Any]]:
        """Oldest first. One that is torn was never reported as stored."""
        found = {}
        for key in map(folder.mark_key, scores_among(self.kinds[folder]) if folder in self.kinds else ()):
            with suppress(NotFoundError, CorruptError):
                if key not in self._scores:
                    self._scores[key] = metrics_of(sealed.read(self._run, key, Score))
                found[key] = self._scores[key]
        return found
