"""The mode for a RAM disk, and for `every="auto"`: each save is a snapshot in a slot, and some are uploaded."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from waypost.errors import CorruptError, NotFoundError
from waypost.loading.sources import RunSource
from waypost.recovery import environment
from waypost.recovery.tier.beside_location import UploadingTier
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.outcomes import Outcomes, raise_first
from waypost.recovery.tier.settings import Local
from waypost.recovery.tier.slot_saver import SlotSaver
from waypost.recovery.tier.source import TierSource
from waypost.recovery.tier.tier import Parts
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.saving import pending
from waypost.saving.payload import SaveRequest
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Schedule


class SlotTier(UploadingTier):
    def __init__(self, parts: Parts, local: Local, disk: Disk) -> None:
        super().__init__(parts, local, disk)
        self._slots = SlotSaver(parts, disk, self._nodes, self._schedule)
        self._gives_all_back = environment.is_short_of_memory() and not parts.is_asked_for
        self._local = Outcomes(self._slots, None, is_dispensable=True)
        self._resumed: Folder | None = None
        """This snapshot is in files that an earlier process left, and in none of this process's slots."""
        self._interrupted: Folder | None = None
        """The snapshot that an earlier process died uploading. It may be a best or a milestone."""

    def _is_time(self) -> bool:
        return self._slots.is_wanted()

    def take(self, request: SaveRequest) -> PendingSave | None:
        self._begin()
        self._settle_interrupted(wait=self._gives_all_back)
        raise_first(self._take(request))
        return self._for_the_script(self._local.last)

    def save(self, request: SaveRequest) -> PendingSave:
        failures: list[BaseException | None] = []
        self._begin()
        self._settle_interrupted(wait=True)
        self._has_missed_a_save = self._uploader.found_damage = False
        failure = self._durable.follow(lambda: failures.append(self._take(request)), request.details)
        raise_first(*failures, failure)
        assert self._durable.last is not None
        return self._durable.last

    def _take(self, request: SaveRequest) -> BaseException | None:
        return self._local.follow(partial(self._slots.take, request), request.details)

    def warm(self, state: Mapping[str, Any], *, has_trained: bool) -> None:
        """The slots are the staging memory, and the first snapshots make them."""

    @property
    def is_busy(self) -> bool:
        return self.is_saving or self._slots.busy

    def settle(self, *, forgive: bool) -> BaseException | None:
        self._settle_interrupted(wait=True)
        return super().settle(forgive=forgive)

    def _settle_interrupted(self, *, wait: bool) -> None:
        """That upload is given one try. Its failure is logged, and ends no job."""
        if self._interrupted and (wait or not self._uploader.busy):
            self._uploader.join()
            if self._uploader.last:
                pending.take_error(self._uploader.last)
            self._interrupted = None
            self._slots.keep_for_upload(None)

    def adopt(self, source: RunSource) -> None:
        self._resumed, self._interrupted = source.stored.place if source.stored else None, None
        self._slots.go_on_from(self._resumed)
        super().adopt(source)
        self._saver.last_good = self._uploader.last_good

    def resumed(self, source: RunSource, schedule: Schedule) -> None:
        interrupted = source.interrupted_upload if isinstance(source, TierSource) else None
        if self._gives_all_back and not source.is_at_location:  # The snapshot is about to leave the node's memory.
            if interrupted not in (None, self._resumed):
                self._upload_interrupted(interrupted)
                self._settle_interrupted(wait=True)
            interrupted = self._resumed
        self._upload_interrupted(interrupted)
        super().resumed(source, schedule)

    def _upload_interrupted(self, interrupted: Folder | None) -> None:
        if interrupted:
            self._interrupted = interrupted
            self._slots.keep_for_upload(interrupted)
            self._upload_files(interrupted)

    def _step_at_location(self, source: RunSource) -> int:
        return self._interrupted.step if self._interrupted else super()._step_at_location(source)

    def _upload_files(self, folder: Folder) -> PendingSave:
        return self._uploader.start(self._ranks.operation(f"upload(step={folder.step})"), self._in_files(folder))

    def rollback_limits(self, step: int, *, of_replicas: bool, in_vain: int | None) -> list[int]:
        """Replicas are not compared for a snapshot. And after a spike has come again, no snapshot is trusted."""
        if of_replicas:
            return [self._ranks.from_first("rollback", partial(self._after_last_compared, step), int)]
        limits, at_location = super().rollback_limits(step, of_replicas=False, in_vain=in_vain), self._saver.last_good
        if in_vain is None or (at_location is not None and at_location >= in_vain):
            return limits
        return [in_vain if at_location is None else at_location + 1, *limits]

    def _after_last_compared(self, step: int) -> int:
        for stored in Run(self._parts.location.store).line():
            with suppress(CorruptError, NotFoundError):
                if stored.place.step < step and stored.summary().healthy:
                    return stored.place.step + 1
        return 0

    def flush(self) -> None:
        self.has_saved, self._has_missed_a_save = True, False
        if self._is_ahead() and not self._slots.upload_newest() and self._resumed and self._newest() == self._resumed:
            upload = self._upload_files(self._resumed)
            self._uploader.join()
            self._durable.resumed(upload.wait())

    def _newest(self) -> Folder | None:
        return self._slots.newest

    def _attempt_number(self) -> int:
        return self._slots.attempt_number

    def _uploaded(self) -> list[Folder]:
        last = self._durable.last
        saved = [Folder(last.step, last.wait().attempt)] if last and not self._durable.has_failed else []
        return [*super()._uploaded(), *saved]

    def _clear(self) -> None:
        self._slots.close()
        super()._clear()

    def _release(self) -> None:
        self._slots.close()
        super()._release()
