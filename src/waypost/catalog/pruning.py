"""Applying a retention policy to a run."""

from __future__ import annotations

import logging
import time
from typing import Any, NamedTuple

from waypost.catalog import marks
from waypost.catalog.attempts import Attempt, check_still_newest
from waypost.catalog.deletion import delete_checkpoint
from waypost.catalog.line import Run
from waypost.catalog.names import Folder
from waypost.catalog.retention import Candidate, Keep, reasons_to_keep
from waypost.catalog.stored import Stored
from waypost.errors import CorruptError, NotFoundError
from waypost.format.record import Summary
from waypost.format.values import Decoder
from waypost.parallel import each
from waypost.storage.base import Store
from waypost.units import format_bytes

log = logging.getLogger("waypost")


class Decision(NamedTuple):
    folder: Folder
    candidate: Candidate
    size_bytes: int
    reasons: list[str]
    """Why it stays; empty if it is to go."""


def metrics_of(summary: Summary) -> dict[str, Any]:
    return {name: Decoder().decode(tree, None) for name, tree in summary.metrics.items()}


class Pruner:
    """Remembers the records that it has read, since they never change."""

    def __init__(self, store: Store, keep: Keep, *, spare: bool = False) -> None:
        self._store, self.keep, self.spare = store, keep, spare
        self._known: dict[Folder, tuple[Candidate, int]] = {}

    def _look_at(self, folder: Folder) -> tuple[Candidate, int] | None:
        if folder not in self._known:
            try:
                summary = Stored(self._store, folder).summary()
                self._known[folder] = (
                    Candidate(folder.step, metrics_of(summary), healthy=summary.healthy),
                    summary.size_bytes,
                )
            except NotFoundError:
                return None
            except CorruptError:
                return Candidate(folder.step, {}, damaged=True), 0
        return self._known[folder]

    def decide(self) -> list[Decision]:
        """A decision for each checkpoint on the line, oldest first. Nothing is changed."""
        folders = list(Run(self._store).line_folders())
        self._known = {folder: self._known[folder] for folder in folders if folder in self._known}
        seen = each(self._look_at, folders, threads=self._store.hints.parallel)
        marked = marks.read_all(self._store)
        line: dict[int, tuple[Folder, Candidate, int]] = {}
        for folder, found in zip(folders, seen, strict=True):
            if found is not None:
                kinds = marked.get(folder, set())
                damaged = found[0].damaged or marks.DAMAGED in kinds
                line.setdefault(
                    folder.step, (folder, found[0]._replace(pinned=marks.PIN in kinds, damaged=damaged), found[1])
                )
        reasons = reasons_to_keep(self.keep, [candidate for _, candidate, _ in line.values()], spare=self.spare)
        return [Decision(*line[step], reasons[step]) for step in sorted(line)]

    def delete(self, decision: Decision) -> bool:
        """Delete the checkpoint, unless it has been pinned since the decision."""
        started = time.monotonic()
        if marks.PIN in marks.read_all(self._store).get(decision.folder, ()):
            return False
        delete_checkpoint(self._store, decision.folder)
        self._known.pop(decision.folder, None)
        log.info(
            "Deleted step %d from %s: %s in %.3f s",
            *(decision.folder.step, self._store.url, format_bytes(decision.size_bytes), time.monotonic() - started),
        )
        return True

    def prune(self, attempt: Attempt) -> None:
        """For the run's writer, after a commit."""
        for decision in self.decide():
            if decision.reasons:
                log.debug("Kept step %d: %s", decision.folder.step, ", ".join(decision.reasons))
            else:
                # Before each, because a successor may be continuing from this very checkpoint.
                check_still_newest(self._store, attempt)
                self.delete(decision)
