"""The mode with no folder: a lone process keeps a snapshot in memory, and saves it if training is cut short."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from waypost.cluster.channel import Operation
from waypost.errors import StorageError, SupersededError
from waypost.event_stream import stall_clock
from waypost.loading.sources import RunSource
from waypost.recovery.tier.tier import Parts, Tier
from waypost.run.names import Folder
from waypost.saving.destination import RunLocation
from waypost.saving.payload import Payload, SaveRequest
from waypost.saving.schedule import LONGEST_SNAPSHOT_GAP_S, Budget

log = logging.getLogger("waypost")


class _WithoutDeleting(RunLocation):
    """What ended training may have spoilt the state, so the snapshot takes the place of no checkpoint."""

    def tidy(self, operation: Operation, folder: Folder) -> None:
        pass

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> None:
        pass


class MemoryTier(Tier):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Budget())
        self._snapshot: Payload | None = None
        self._expects_close = False

    def expect_close(self) -> None:
        self._expects_close = True

    def _is_time(self) -> bool:
        return self._expects_close and self._ranks.size == 1 and not self._saver.busy and self._schedule.is_time()

    def take(self, request: SaveRequest) -> None:
        def stage() -> None:
            self._snapshot = self._saver.stage(request, buffer_for=lambda _: self.give_up_newest(), may_overlap=False)

        if not request.details.healthy:
            return
        began = stall_clock()
        try:
            self._schedule.saving()
            stage()
            self._schedule.charge(stall_clock() - began)
        except Exception as error:  # A save will say what is wrong.
            log.debug("Step %d has no snapshot: %s", request.step, error)
            self._schedule.charge(LONGEST_SNAPSHOT_GAP_S)
        except BaseException:  # Ctrl-C may have cost the last snapshot, but the state still stands between two steps.
            with suppress(Exception):
                stage()
            raise

    def _begin(self) -> None:
        self.has_saved, self._snapshot = True, None

    def warm(self, state: Mapping[str, Any]) -> None:
        if self._snapshot is None:
            super().warm(state)

    def adopt(self, source: RunSource) -> None:
        self._snapshot = None
        super().adopt(source)

    def distrust(self, *, since: int) -> None:
        if self._snapshot and self._snapshot.step >= since:
            self._snapshot = None

    def give_up_newest(self) -> None:
        self._snapshot = None

    def _end(self, error: BaseException | None) -> None:
        snapshot, self._snapshot = self._snapshot, None
        is_in_vain = isinstance(error, StorageError | SupersededError)
        if snapshot and error and self._ranks.size == 1 and not is_in_vain:
            with self._saver.beginning(snapshot.step) as operation:
                snapshot.details = dataclasses.replace(snapshot.details, is_durable=True, called=stall_clock())
            location = self._parts.location
            self._saver.write(operation, snapshot, _WithoutDeleting(location.writer, location.prefix_strategy)).wait()
            log.warning("Saved step %d, since %s has ended training.", snapshot.step, type(error).__name__)
        super()._end(error)
