"""A job's local tier, put together."""

from __future__ import annotations

from contextlib import suppress

from waypost.cluster.groups import Ranks
from waypost.errors import StorageError
from waypost.event_stream import EventStream
from waypost.events import TierCleared
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.sources import RunSource
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.nodes import Nodes
from waypost.recovery.tier.saving import TierDestination
from waypost.recovery.tier.settings import Local, interval_of, schedule_of
from waypost.recovery.tier.snapshots import Snapshots
from waypost.recovery.tier.source import TierSource
from waypost.recovery.tier.upload import Uploader
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.saving import pending
from waypost.saving.destination import RunLocation
from waypost.saving.pending import PendingSave
from waypost.saving.save import Saver
from waypost.saving.staging import Staging


class Tier:
    """With a tier, every save is a local one first, and those that are due at the location are uploaded from it.

    It holds snapshots, or else whole checkpoints: where it is the run itself, or a disk that is written at intervals.
    """

    def __init__(
        self,
        local: Local,
        disk: Disk,
        *,
        location: RunLocation,
        saver: Saver,
        staging: Staging,
        ranks: Ranks,
        events: EventStream,
        is_guarded: bool,
    ) -> None:
        self.disk, self._writer, self._saver, self._events = disk, location.writer, saver, events
        self.described, self.schedule = (disk.path, interval_of(local)), schedule_of(local)
        self._nodes = Nodes(disk, local.replicas, ranks.timeout_s)
        self.checkpoints = TierDestination(location, disk, self._nodes, staging)
        self.uploader = Uploader(location, self.checkpoints, disk, events) if disk.is_cache else None
        self.snapshots = None
        self.owed: Folder | None = None
        """A snapshot that an earlier process died uploading. It may be a best or a milestone."""
        if disk.is_cache and (local.every == "auto" or disk.is_in_memory()):
            self.snapshots = Snapshots(
                saver=saver,
                staging=staging,
                location=location,
                disk=disk,
                nodes=self._nodes,
                schedule=self.schedule,
                ranks=ranks,
                events=events,
                is_guarded=is_guarded,
            )
        else:
            staging.memory.will_be_lent = disk.is_in_memory()
            saver.on_cost = self.schedule.charge
        self._writer.is_stored = not disk.is_cache

    def adopt(self, source: RunSource, *, pays_debt: bool) -> None:
        """Go on from what was loaded from `source`."""
        folder, shared = source.stored.place if source.stored else None, source.newest_at_location
        self.checkpoints.newest = self.checkpoints.healthy = folder
        self._writer.is_stored = not self.disk.is_cache or shared is not None
        if self.snapshots:
            self.owed = source.owed if pays_debt and isinstance(source, TierSource) else None
            self.snapshots.go_on_from(folder, self.owed)
        if self.uploader:
            self.uploader.uploaded = folder if source.is_at_location else None
            self.uploader.last_good = shared.step if shared else None

    def held(self, folder: Folder) -> PendingSave:
        """What stands for the save of a checkpoint that the tier has."""
        pending.end(local := PendingSave(folder.step), Checkpoint(Stored(self.disk.store, folder)))
        return local

    def upload_held(self, folder: Folder, ranks: Ranks) -> PendingSave:
        """Start uploading a checkpoint from its files."""
        assert self.uploader is not None
        return self.uploader.start(ranks.operation(f"upload(step={folder.step})"), self.held(folder))

    def settle_debt(self, *, wait: bool) -> None:
        """The upload of `owed` is given one try. Its failure is logged, and ends no job."""
        if self.owed and self.uploader and self.snapshots and (wait or not self.uploader.busy):
            self.uploader.join()
            if self.uploader.last:
                pending.take_error(self.uploader.last)
            self.owed = None
            self.snapshots.paid()

    @property
    def newest(self) -> Folder | None:
        return self.snapshots.newest if self.snapshots else self.checkpoints.newest

    @property
    def is_ahead(self) -> bool:
        """Whether the newest checkpoint is in the cache alone. No save may be running."""
        if self.uploader is None or (newest := self.newest) is None or newest == self.uploader.uploaded:
            return False
        if self.snapshots and (last := self._saver.last) and not pending.has_failed(last):
            return (last.wait().attempt, last.step) < (newest.attempt, newest.step)
        return True

    def give_up_newest(self) -> None:
        """Training has ended, and steps after the location's newest are of no use to anyone."""
        if self.uploader:
            self.uploader.uploaded = self.newest

    def close(self) -> None:
        self.checkpoints.close()
        if self.snapshots:
            self.snapshots.close()
        self._nodes.close()
        self.disk.vacate()

    def clear(self) -> None:
        """For a job that has ended well, once the location has its newest checkpoint."""
        if self.disk.is_cache and not self.is_ahead:
            attempts = [self.checkpoints.attempt_number, *(each.attempt for each in [self.newest] if each)]
            attempts += [self.snapshots.attempt_number] if self.snapshots else []
            if self.snapshots:
                self.snapshots.close()
            if max(attempts):
                with suppress(StorageError):
                    self.disk.evict(lambda _: False, up_to_attempt=max(attempts))
                    self.disk.remove_if_empty()
                    self._events.emit(TierCleared())
