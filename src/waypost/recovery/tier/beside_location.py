"""What the two modes share whose folder stands in front of a location: a step can be in the folder alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress

from waypost.errors import StorageError
from waypost.events import TierCleared
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.sources import RunSource
from waypost.recovery import environment
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.on_disk import DiskTier
from waypost.recovery.tier.settings import Local
from waypost.recovery.tier.tier import Parts, Tier
from waypost.recovery.tier.upload import Uploader
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.saving import pending
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Schedule


class UploadingTier(DiskTier, ABC):
    def __init__(self, parts: Parts, local: Local, disk: Disk) -> None:
        super().__init__(parts, local, disk)
        self._uploader = Uploader(parts.location, disk, parts.events)
        self._has_missed_a_save = False
        """The job failed between a local save and its upload."""
        self._must_fall_back = environment.must_fall_back()
        parts.location.writer.found_stored(False)

    @abstractmethod
    def _newest(self) -> Folder | None:
        """The newest step that all ranks hold."""

    @abstractmethod
    def _attempt_number(self) -> int:
        """Of the last local save, or 0."""

    def _uploaded(self) -> list[Folder]:
        return [self._uploader.uploaded] if self._uploader.uploaded else []

    def _is_ahead(self) -> bool:
        """Whether the newest step is in the tier alone. No save may be running."""
        newest = self._newest()
        return newest is not None and all(
            (each.attempt, each.step) < (newest.attempt, newest.step) for each in self._uploaded()
        )

    def _in_files(self, folder: Folder) -> PendingSave:
        return pending.finished(Checkpoint(Stored(self._disk.store, folder)))

    @property
    def is_behind(self) -> bool:
        has_lost_a_save = self._uploader.found_damage and not self._uploader.busy
        return super().is_behind or self._has_missed_a_save or has_lost_a_save

    @property
    def is_saving(self) -> bool:
        return super().is_saving or self._uploader.busy

    def source(self, *, step: int | None, before: int | None) -> RunSource:
        if self._must_fall_back and step is None:
            return Tier.source(self, step=step, before=before)
        return super().source(step=step, before=before)

    def give_up_first_save(self) -> bool:
        is_empty = super().give_up_first_save()
        self._must_fall_back |= is_empty
        return is_empty

    def adopt(self, source: RunSource) -> None:
        shared = source.newest_at_location
        self._has_missed_a_save = self._must_fall_back = False
        self._parts.location.writer.found_stored(shared is not None)
        super().adopt(source)
        uploaded = source.stored.place if source.stored and source.is_at_location else None
        self._uploader.go_on_from(uploaded, shared.step if shared else None)

    def resumed(self, source: RunSource, schedule: Schedule) -> None:
        if source.stored and not source.is_at_location:
            uploaded = self._step_at_location(source)
            self._has_missed_a_save = schedule.was_due_between(uploaded, source.stored.place.step)

    def _step_at_location(self, source: RunSource) -> int:
        return source.newest_at_location.step if source.newest_at_location else 0

    def give_up_newest(self) -> None:
        self._uploader.go_on_from(self._newest(), self._uploader.last_good)

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        if error is None and self.has_saved and not self._is_ahead():
            self._clear()

    def _clear(self) -> None:
        newest = self._newest()
        if attempt := max(self._attempt_number(), newest.attempt if newest else 0):
            with suppress(StorageError):
                self._disk.evict(lambda _: False, up_to_attempt=attempt)
                self._disk.remove_if_empty()
                self._parts.events.emit(TierCleared())
