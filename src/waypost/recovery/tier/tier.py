"""A Checkpointer's local tier, put together."""

from __future__ import annotations

from functools import partial

from waypost.loading.load import Loaded
from waypost.recovery import hooks
from waypost.recovery.tier.agreement import PooledCheckpoint, PooledLoad
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.saving import TierDestination
from waypost.recovery.tier.settings import Local, interval_of
from waypost.recovery.tier.upload import Uploader
from waypost.run.names import Folder
from waypost.saving.destination import RunLocation
from waypost.saving.snapshot import Staging
from waypost.storage.locations import StorageOptions


class Tier:
    """With a tier, every save is a local one, and those that are due at the location are uploaded from it."""

    def __init__(
        self,
        local: Local,
        disk: Disk,
        location: RunLocation,
        staging: Staging,
        *,
        timeout_s: float,
        storage_options: StorageOptions | None,
    ) -> None:
        self.disk, self._writer = disk, location.writer
        self.described = disk.path, interval_of(local)
        self.nodes = TierDestination(
            location, disk, staging, replicas=local.replicas, timeout_s=timeout_s, storage_options=storage_options
        )
        self.uploader = Uploader(location, self.nodes, disk) if disk.is_cache else None
        self.load = partial(PooledLoad, disk=disk)
        self._writer.is_stored = not disk.is_cache

    def restored(self, loaded: Loaded) -> bool:
        """Returns whether what was loaded is in the local tier alone."""
        summary, stored = loaded.summary, loaded.stored
        folder = Folder(summary.step, summary.attempt) if summary else None
        local_only = self.disk.is_cache and isinstance(stored, PooledCheckpoint) and not stored.places.at_location
        self.nodes.newest = self.nodes.healthy = folder
        self._writer.is_stored = not self.disk.is_cache or loaded.shared is not None
        if self.uploader:
            self.uploader.uploaded = None if local_only else folder
            self.uploader.last_good = loaded.shared.step if loaded.shared else None
        return local_only

    @property
    def is_ahead(self) -> bool:
        """Whether the newest checkpoint is in the cache alone."""
        return self.uploader is not None and self.nodes.newest != self.uploader.uploaded

    def clear(self) -> None:
        """For a job that has ended well, once the location has its newest checkpoint."""
        if self.disk.is_cache and self.nodes.newest and not self.is_ahead:
            self.disk.evict(lambda _: False, up_to_attempt=max(self.nodes.newest.attempt, self.nodes.attempt_number))
            self.disk.remove_if_empty()
            hooks.job_done(self._writer.store.url)
