"""What the modes with a folder on each node share, and the mode in which those folders are the run itself."""

from __future__ import annotations

from waypost.loading.sources import RunSource
from waypost.recovery.tier.destination import TierDestination
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.nodes import Nodes
from waypost.recovery.tier.settings import Local, interval_of, schedule_of
from waypost.recovery.tier.source import TierSource
from waypost.recovery.tier.tier import Parts, Tier, TierFolder
from waypost.saving.payload import SaveRequest
from waypost.saving.pending import PendingSave


class DiskTier(Tier):
    def __init__(self, parts: Parts, local: Local, disk: Disk) -> None:
        super().__init__(parts, schedule_of(local))
        self.folder = TierFolder(disk.path, interval_of(local), disk.path if disk.is_cache else None)
        self._disk, self._nodes = disk, Nodes(disk, local.replicas, parts.ranks.timeout_s)

    def source(self, *, step: int | None, before: int | None) -> RunSource:
        location, timeout_s = self._parts.location, self._ranks.timeout_s
        check = location.writer.check_same_run
        return TierSource(location.store, self._disk, timeout_s, step=step, before=before, check=check)

    def _is_time(self) -> bool:
        """Only the first rank's clock counts. A timed save waits for its turn rather than stall training."""
        return self._ranks.rank == 0 and not self._saver.busy and self._schedule.is_time()

    def _for_the_script(self, save: PendingSave | None) -> PendingSave | None:
        """A script that waited for each save that `maybe_save` returns would otherwise wait at every step."""
        return None if self.is_on_a_budget else save

    def _release(self) -> None:
        super()._release()
        self._nodes.close()
        self._disk.release()
        self._disk.vacate()


class RunTier(DiskTier):
    """With no location, a local save and a durable one are the same: a whole checkpoint on the nodes."""

    _needs_meeting = True

    def __init__(self, parts: Parts, local: Local, disk: Disk) -> None:
        super().__init__(parts, local, disk)
        self._destination = TierDestination(parts.location, disk, self._nodes, parts.staging)
        self._charged: PendingSave | None = None

    def _is_time(self) -> bool:
        if (last := self._saver.last) is not self._charged and not self._saver.busy and self._saver.cost_s:
            self._charged = last
            self._schedule.charge(self._saver.cost_s)
        return super()._is_time()

    def give_up_first_save(self) -> bool:
        return False  # Each node has its own part, and the script has asked for them all.

    def take(self, request: SaveRequest) -> PendingSave | None:
        return self._for_the_script(self.save(request))
