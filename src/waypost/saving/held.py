"""For a process that works alone: a recent step in its staging buffer, which is saved if an exception ends training."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from waypost.cluster.channel import Operation
from waypost.cluster.groups import Ranks
from waypost.errors import StorageError, SupersededError
from waypost.event_stream import stall_clock
from waypost.run.names import Folder
from waypost.saving.destination import RunLocation
from waypost.saving.save import Saver
from waypost.saving.schedule import LONGEST_SNAPSHOT_GAP_S, Budget
from waypost.saving.snapshot import SaveDetails, Snapshot

log = logging.getLogger("waypost")


class _WithoutDeleting(RunLocation):
    """What ended training may have spoilt the state, so it takes the place of no other checkpoint."""

    def tidy(self, operation: Operation, folder: Folder) -> None:
        pass

    def recover(self, operation: Operation, error: StorageError, snapshot: Snapshot) -> None:
        pass


class HeldSnapshot:
    def __init__(self, saver: Saver, location: RunLocation, ranks: Ranks) -> None:
        self._saver, self._ranks, self._budget = saver, ranks, Budget()
        self._location = _WithoutDeleting(location.writer, location.prefix_strategy)
        self._snapshot: Snapshot | None = None
        self.is_on = False
        self.is_paused = False
        """After a resume from a chosen step: a save that nobody has asked for must not cut the later ones off."""

    @property
    def is_held(self) -> bool:
        return self._snapshot is not None

    def forget(self, *, since: int = 0) -> None:
        if self._snapshot and self._snapshot.step >= since:
            self._snapshot = None

    def is_due(self) -> bool:
        """Call after every step at which nothing is saved."""
        self._budget.stepped()
        is_able = self.is_on and not (self.is_paused or self._saver.busy) and self._ranks.size == 1
        return is_able and self._budget.is_time()

    def take(
        self, state: Mapping[str, Any], step: int, metrics: Callable[[], Mapping[str, Any] | None], details: SaveDetails
    ) -> None:
        def take() -> None:
            self._snapshot = self._saver.snapshot(
                state, step, metrics, details, buffer_for=lambda _: self.forget(), may_overlap=False
            )

        began = stall_clock()
        try:
            self._budget.saving()
            take()
            self._budget.charge(stall_clock() - began)
        except Exception as error:  # A save will say what is wrong.
            log.debug("Step %d has no snapshot: %s", step, error)
            self._budget.charge(LONGEST_SNAPSHOT_GAP_S)
        except BaseException:  # Ctrl-C may have cost the last one, but the state still stands between two steps.
            with suppress(Exception):
                take()
            raise

    def commit(self, cause: BaseException | None) -> None:
        """Save it, unless the run has its step or `cause` says that it would be in vain."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot and not isinstance(cause, StorageError | SupersededError):
            with self._saver.beginning(snapshot.step) as operation:
                snapshot.details = dataclasses.replace(snapshot.details, called=stall_clock())
            self._saver.write(operation, snapshot, self._location).wait()
            log.warning("Saved step %d, since %s has ended training.", snapshot.step, type(cause).__name__)
