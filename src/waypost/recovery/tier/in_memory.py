"""The mode with no folder: a lone process keeps a snapshot in memory, and saves it if training is cut short."""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError, StorageError, SupersededError
from waypost.event_stream import stall_clock
from waypost.host import available_bytes, spare_bytes
from waypost.loading.sources import RunSource
from waypost.recovery.tier.admission import share_of, slack_bytes
from waypost.recovery.tier.pressure import PressureWatch
from waypost.recovery.tier.tier import Parts, Tier
from waypost.run.names import Folder
from waypost.saving.destination import RunLocation
from waypost.saving.payload import Payload, SaveRequest
from waypost.saving.plan import SavePlan
from waypost.saving.schedule import LONGEST_SNAPSHOT_GAP_S, Budget

log = logging.getLogger("waypost")


class _WithoutDeleting(RunLocation):
    """What ended training may have spoilt the state, so the snapshot displaces no checkpoint that was asked for."""

    def tidy(self, operation: Operation, folder: Folder) -> None:
        if self.writer.pruner and self.writer.pruner.is_by_default:
            super().tidy(operation, folder)

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> None:
        pass


class MemoryTier(Tier):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, Budget())
        self._snapshot: Payload | None = None
        self._turn = threading.RLock()
        """Held by whoever uses the staging buffer. A signal, or a shortage of memory, comes on another thread."""
        self._pressure, self._finiteness = PressureWatch(self._relieve), parts.finiteness
        self._expects_close = self._has_warned = False

    def expect_close(self) -> bool:
        self._expects_close = True
        return True

    def _is_time(self) -> bool:
        return self._expects_close and self._ranks.size == 1 and not self._saver.busy and self._schedule.is_time()

    def take(self, request: SaveRequest) -> None:
        def stage() -> None:
            self._snapshot = self._saver.stage(request, buffer_for=self._make_way, may_overlap=False)

        with self._turn:
            if not request.details.healthy or self._saver.busy:
                return
            began = stall_clock()
            try:
                self._schedule.saving()
                stage()
                self._schedule.charge(stall_clock() - began)
            except Exception as error:  # A save will say what is wrong.
                log.debug("Step %d has no snapshot: %s", request.step, error)
                self._schedule.charge(LONGEST_SNAPSHOT_GAP_S)
            except BaseException:  # Ctrl-C may have cost the last snapshot, but the state stands between two steps.
                with suppress(Exception):
                    stage()
                raise
            if self._snapshot and self._finiteness.needs_a_first_look:
                self._finiteness.spoilt(self._snapshot.nonfinite_parameters())
            self._pressure.start(self._parts.staging.held_bytes)

    def _make_way(self, plan: SavePlan) -> None:
        """For a new snapshot, if the job can spare the memory."""
        self._snapshot, held_bytes = None, self._parts.staging.held_bytes
        if plan.size_bytes > held_bytes and plan.size_bytes > share_of(held_bytes + spare_bytes()):
            self._warn_of_shortage()
            raise MemoryError

    def _relieve(self) -> float:
        slack = slack_bytes(self._parts.staging.held_bytes, available_bytes())
        if slack < 0 and self._snapshot and self._turn.acquire(blocking=False):
            try:
                if self._snapshot:
                    self._snapshot = None
                    self._parts.staging.give_back()
                    self._warn_of_shortage()
            finally:
                self._turn.release()
        return slack if self._snapshot else math.inf

    def _warn_of_shortage(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The job needs its memory, so it keeps no snapshot. An error would cost the unsaved steps.")

    def _begin(self) -> None:
        with self._turn:
            self.has_saved, self._snapshot = True, None

    def warm(self, state: Mapping[str, Any], *, has_trained: bool) -> None:
        with self._turn:
            if self._snapshot is None and not self._saver.busy:
                super().warm(state, has_trained=has_trained)

    def source(self, *, step: int | None, before: int | None) -> RunSource:
        with self._turn:  # A snapshot that is being secured belongs to the run.
            return super().source(step=step, before=before)

    def adopt(self, source: RunSource) -> None:
        self.give_up_newest()
        super().adopt(source)

    def distrust(self, *, since: int) -> None:
        if (snapshot := self._snapshot) and snapshot.step >= since:
            self.give_up_newest()

    def give_up_newest(self) -> None:
        with self._turn:
            self._snapshot = None

    def step_to_secure(self) -> int | None:
        return snapshot.step if (snapshot := self._snapshot) else None

    def secure(self, why: str) -> None:
        if not self._turn.acquire(timeout=self._ranks.timeout_s):
            return
        try:
            snapshot, self._snapshot = self._snapshot, None
            if snapshot and self._ranks.size == 1:
                self._commit(snapshot, why)
            elif self._ranks.size == 1:  # The last step may be on its way already.
                self._saver.join()
        except CheckpointError as error:  # It has been logged, and nobody has asked for this save.
            log.debug("The snapshot was not saved: %s", error)
        finally:
            self._turn.release()

    def _commit(self, snapshot: Payload, why: str) -> None:
        if spoilt := self._finiteness.spoilt(snapshot.nonfinite_parameters()):
            log.warning("Step %d was not saved, since %s holds NaN or infinity.", snapshot.step, spoilt[0])
            return
        with self._saver.beginning(snapshot.step) as operation:
            details = dataclasses.replace(snapshot.details, is_durable=True, is_last=True, called=stall_clock())
        location = _WithoutDeleting(
            self._parts.location.writer, self._parts.location.prefix_strategy, self._parts.location.began
        )
        self._saver.write(operation, dataclasses.replace(snapshot, details=details), location).wait()
        self._saver.join()
        log.warning("Saved step %d, since %s.", snapshot.step, why)

    def _end(self, error: BaseException | None) -> None:
        if error and not isinstance(error, StorageError | SupersededError):
            self.secure(f"{type(error).__name__} has ended training")
        self.give_up_newest()
        super()._end(error)

    def _release(self) -> None:
        self._pressure.stop()
        super()._release()
