"""The mode for a disk that is written at intervals: each save is a whole checkpoint there, and some are uploaded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from waypost.loading.sources import RunSource
from waypost.recovery.tier.beside_location import UploadingTier
from waypost.recovery.tier.destination import TierDestination
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.outcomes import Outcomes, raise_first
from waypost.recovery.tier.settings import Local
from waypost.recovery.tier.tier import Parts
from waypost.run.names import Folder
from waypost.saving.destination import Destination
from waypost.saving.payload import SaveDetails, SaveRequest
from waypost.saving.pending import PendingSave

_LONGEST_REST = 16


class CacheTier(UploadingTier):
    _needs_meeting = True

    def __init__(self, parts: Parts, local: Local, disk: Disk) -> None:
        super().__init__(parts, local, disk)
        self._cache = TierDestination(parts.location, disk, self._nodes, parts.staging, self._uploader.is_reading)
        self._durable, self._local = (
            Outcomes(self._uploader, parts.max_failed_saves),
            Outcomes(parts.saver, None, is_dispensable=True),
        )
        self._rest, self._rested_after = 0, 0
        """How many local saves to leave out, and after how many of the cache's failures that was decided."""

    def take(self, request: SaveRequest) -> PendingSave | None:
        self._begin()
        if self._is_resting():
            return None
        raise_first(self._save_into(self._cache, request))
        return self._local.last

    def save(self, request: SaveRequest) -> PendingSave:
        failures: list[BaseException | None] = []

        def save_locally() -> PendingSave:
            failures.append(
                self._save_into(self._parts.location if self._uploader.found_damage else self._cache, request)
            )
            assert self._local.last is not None
            return self._local.last

        self._begin()
        self._has_missed_a_save = False
        failure = self._upload(request.step, save_locally, request.details)
        raise_first(*failures, failure)
        assert self._durable.last is not None
        return self._durable.last

    def _save_into(self, destination: Destination, request: SaveRequest) -> BaseException | None:
        return self._local.follow(partial(self._saver.save, request, destination), request.details)

    def _upload(self, step: int, local: Callable[[], PendingSave], details: SaveDetails) -> BaseException | None:
        def start() -> None:
            # Started first, so that the ranks' operations stay in step if one of them fails to stage.
            operation = self._ranks.operation(f"upload(step={step})")
            self._uploader.start(operation, local())

        return self._durable.follow(start, details)

    def _is_resting(self) -> bool:
        """A cache that fails is tried less and less often, since each try costs training a copy of the state."""
        if not self._rest:
            self._saver.join()  # So that all ranks count the same failures.
            if (failures := self._cache.failures) != self._rested_after:
                self._rest, self._rested_after = min(2**failures // 2, _LONGEST_REST), failures
        is_resting, self._rest = self._rest > 0, max(0, self._rest - 1)
        return is_resting

    def adopt(self, source: RunSource) -> None:
        self._cache.go_on_from(source.stored.place if source.stored else None)
        super().adopt(source)

    def catch_up(self) -> None:
        if self._has_missed_a_save:
            self._upload_newest(SaveDetails(is_scheduled=True))

    def flush(self) -> None:
        self.has_saved = True
        self._upload_newest(SaveDetails())

    def _upload_newest(self, details: SaveDetails) -> None:
        self._has_missed_a_save = False
        if self._is_ahead() and (newest := self._newest()):
            raise_first(self._upload(newest.step, partial(self._in_files, newest), details))

    def _newest(self) -> Folder | None:
        return self._cache.newest

    def _attempt_number(self) -> int:
        return self._cache.attempt_number
