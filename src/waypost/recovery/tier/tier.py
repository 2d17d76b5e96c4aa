"""A job's local tier, put together."""

from __future__ import annotations

from contextlib import suppress

from waypost.errors import StorageError
from waypost.events import EventStream, TierCleared
from waypost.loading.sources import RunSource
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.saving import TierDestination
from waypost.recovery.tier.settings import Local, interval_of
from waypost.recovery.tier.upload import Uploader
from waypost.saving.destination import RunLocation
from waypost.saving.staging import Staging
from waypost.storage.locations import StorageOptions


class Tier:
    """With a tier, every save is a local one, and those that are due at the location are uploaded from it."""

    def __init__(
        self,
        local: Local,
        disk: Disk,
        location: RunLocation,
        staging: Staging,
        events: EventStream,
        *,
        timeout_s: float,
        storage_options: StorageOptions | None,
    ) -> None:
        self.disk, self._writer, self._events = disk, location.writer, events
        self.described = disk.path, interval_of(local)
        self.nodes = TierDestination(
            location, disk, staging, replicas=local.replicas, timeout_s=timeout_s, storage_options=storage_options
        )
        self.uploader = Uploader(location, self.nodes, disk, events) if disk.is_cache else None
        self._writer.is_stored = not disk.is_cache

    def adopt(self, source: RunSource) -> None:
        """Go on from what was loaded from `source`."""
        folder, shared = source.stored.place if source.stored else None, source.newest_at_location
        self.nodes.newest = self.nodes.healthy = folder
        self._writer.is_stored = not self.disk.is_cache or shared is not None
        if self.uploader:
            self.uploader.uploaded = folder if source.is_at_location else None
            self.uploader.last_good = shared.step if shared else None

    @property
    def is_ahead(self) -> bool:
        """Whether the newest checkpoint is in the cache alone."""
        return self.uploader is not None and self.nodes.newest != self.uploader.uploaded

    def clear(self) -> None:
        """For a job that has ended well, once the location has its newest checkpoint."""
        if self.disk.is_cache and self.nodes.newest and not self.is_ahead:
            with suppress(StorageError):
                last_attempt = max(self.nodes.newest.attempt, self.nodes.attempt_number)
                self.disk.evict(lambda _: False, up_to_attempt=last_attempt)
                self.disk.remove_if_empty()
                self._events.emit(TierCleared())
