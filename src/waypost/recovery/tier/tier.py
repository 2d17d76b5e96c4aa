"""A Checkpointer's local tier, put together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from waypost.catalog.names import Folder
from waypost.catalog.pruning import Pruner
from waypost.engine.load import Loaded
from waypost.engine.save import Saver
from waypost.engine.stage import Staging
from waypost.recovery import hooks
from waypost.recovery.tier.agreement import PooledCheckpoint, PooledLoad
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.saving import NodeWriter, TierWriter
from waypost.recovery.tier.settings import Local, folder_of
from waypost.recovery.tier.upload import Uploader
from waypost.storage.base import Store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Tier:
    """With a tier, every save is a local one, and those that are due at the location are uploaded from it."""

    def __init__(
        self,
        local: Local,
        location: Store | None,
        pruner_for: Callable[[Store], Pruner | None],
        staging: Staging,
        *,
        group: ProcessGroup | None,
        timeout_s: float,
        prefix_strategy: Callable[[int], str] | None,
    ) -> None:
        self.disk = Disk(folder_of(local), location.url if location else None)
        store = location or self.disk.store
        self.writer = TierWriter(store, pruner_for(store))
        self.nodes = NodeWriter(self.writer, self.disk, staging, replicas=local.replicas, timeout_s=timeout_s)
        self.saver = Saver(
            self.writer, staging=staging, group=group, timeout_s=timeout_s, prefix_strategy=None, ranks=self.nodes
        )
        self.uploader = Uploader(self.writer, self.nodes, self.disk, prefix_strategy) if location else None
        self.load = partial(PooledLoad, disk=self.disk)
        self.writer.has_shared = location is None
        if location:
            hooks.may_rescue(location.url, self.disk.path)

    def restored(self, loaded: Loaded) -> bool:
        """Returns whether what was loaded is in the local tier alone."""
        summary, stored = loaded.summary, loaded.stored
        folder = Folder(summary.step, summary.attempt) if summary else None
        local_only = self.disk.is_cache and isinstance(stored, PooledCheckpoint) and not stored.places.at_location
        self.nodes.newest = self.nodes.healthy = folder
        self.writer.has_shared = not self.disk.is_cache or loaded.shared is not None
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
            hooks.job_done()
