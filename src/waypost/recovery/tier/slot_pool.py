"""A rank's slots: which snapshots must stay in them, and which may be overwritten."""

from __future__ import annotations

import errno
import logging
import math
import os
import weakref
from contextlib import suppress

from waypost.errors import CheckpointError, StorageError
from waypost.host import available_bytes, ranks_on_node, spare_bytes
from waypost.recovery import environment
from waypost.recovery.tier.admission import share_of, slack_bytes
from waypost.recovery.tier.disk import REMEDY, Disk
from waypost.recovery.tier.reclaiming import reclaim
from waypost.recovery.tier.slots import Slot
from waypost.run.line import Attempt
from waypost.run.names import Folder
from waypost.saving.plan import SavePlan

log = logging.getLogger("waypost")

_OLDER_FOR = 32
"""For how many snapshots the same older one stays."""
_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()
"""A process may have several Checkpointers, which have one share between them."""


class SlotPool:
    """Two slots take turns. A guard needs a third, and so does an upload that is slower than the snapshots."""

    def __init__(self, disk: Disk, *, keeps_an_older: bool, gives_way: bool) -> None:
        """`keeps_an_older`: the newest snapshot may hold the cause of a spike that shows only a step later.

        `gives_way`: nobody has asked for the tier, so the slots take only a share of the room that the job leaves.
        """
        self._disk, self._keeps_an_older, self._gives_way = disk, keeps_an_older, gives_way
        self._is_in_memory = disk.is_in_memory()
        _pools.add(self)
        self._slots: list[Slot] = []
        self._doomed: list[Slot] = []
        self.newest: Folder | None = None
        """The last that all ranks hold."""
        self._older: Folder | None = None
        self._interrupted: Folder | None = None
        """The snapshot whose upload an earlier process did not finish, while this process uploads it."""
        self._age = 0
        self._inherited: set[Folder] = set()
        self._is_occupied = self._must_clear = self._has_warned = self._is_closed = False
        self._spare_for = 0

    @property
    def kept(self) -> set[Folder]:
        return {each for each in (self.newest, self._older, self._interrupted) if each}

    @property
    def holds_the_newest(self) -> bool:
        """Whether one of its slots has the last snapshot that all ranks hold."""
        return self.newest is not None and any(slot.folder == self.newest for slot in self._slots)

    def go_on_from(self, folder: Folder | None) -> None:
        if self._keeps_an_older and not (folder and self._older and self._older.step < folder.step):
            self._older, self._age = folder, 0
        self.newest, self._must_clear = folder, True
        self._inherited = self.kept - {slot.folder for slot in self._slots}

    def keep_for_upload(self, folder: Folder | None) -> None:
        self._interrupted = folder
        self._inherited |= self.kept - {slot.folder for slot in self._slots} if folder else set()

    def keep(self, folder: Folder) -> None:
        self._age += 1
        if self._keeps_an_older and (self._older is None or self._age >= _OLDER_FOR):
            self._older, self._age = self.newest or folder, 0
        self.newest = folder

    def slot_for(self, plan: SavePlan, *, but: Slot | None) -> Slot:
        """An empty one, of the right size. Without room for another, the last snapshot has to make way."""
        self._tidy(but)
        others = [slot for slot in self._slots if slot is not but]
        if free := [slot for slot in others if slot.folder not in self.kept]:
            # Making a slot costs several copies, so one too many goes only when no upload has needed it for a while.
            self._spare_for = self._spare_for + 1 if len(free) > 1 else 0
            if self._spare_for > _OLDER_FOR:
                self._drop(free.pop())
            return self._fitted(min(free, key=lambda slot: slot.folder or Folder(-1, 0)), plan)
        try:
            return self._fitted(self._new_slot(), plan)
        except StorageError as error:
            if not others:
                if not self._inherited:
                    raise
                self._evict(set())
                return self._fitted(self._new_slot(), plan)
            if not self._has_warned:
                self._has_warned = True
                log.warning("Each snapshot overwrites the last, so a failure during one costs more steps: %s", error)
            return self._fitted(max(others, key=lambda slot: slot.folder or Folder(-1, 0)), plan)

    def _new_slot(self) -> Slot:
        self._slots.append(slot := Slot(self._disk.slots_path))
        return slot

    def _tidy(self, in_use: Slot | None) -> None:
        for slot in [each for each in self._doomed if each is not in_use]:
            self._doomed.remove(slot)
            slot.close()
        if not self._is_occupied:
            self._disk.occupy()
            self._is_occupied = True
        if self._must_clear or self._inherited - self.kept:
            self._evict(self.kept)

    def _evict(self, stays: set[Folder]) -> None:
        """Of what earlier processes have left."""
        if self._must_clear:
            self._disk.remove_dead_slots()
        for token, folder in self._disk.own_folders():
            if folder not in stays and (self._must_clear or folder in self._inherited):
                self._disk.remove(token, folder)
                self._disk.store.remove_folder(token)
        self._inherited &= stays
        self._must_clear = False

    def _fitted(self, slot: Slot, plan: SavePlan) -> Slot:
        try:
            slot.empty()
            if not slot.fits(plan):
                self._make_fit(slot, plan)
        except OSError as error:
            self._drop(slot)
            raise StorageError(
                f"The local tier at {self._disk.path} has no room for another {plan.size_bytes >> 20} MiB, or cannot "
                f"be used: {error.strerror}. {REMEDY}",
                is_outage=False,
            ) from error
        return slot

    def _check_room(self, slot: Slot, plan: SavePlan) -> None:
        """Beforehand, since even a brief try would starve whatever else needs the room."""
        ranks, free_bytes = ranks_on_node(), self._disk.free_bytes()
        if self._gives_way:
            if environment.is_short_of_memory():
                raise OSError(errno.ENOMEM, "the job has run out of memory before")
            left_bytes = min(free_bytes, spare_bytes()) if self._is_in_memory else free_bytes
            others = sum(each._disk.held_bytes() for each in self._in_its_folder() if each is not self)
            wanted = (len(self._slots) + len(self._inherited)) * plan.size_bytes * ranks
            if wanted + others > share_of(self._disk.held_bytes() + others + left_bytes):
                raise OSError(errno.ENOSPC, "the job may need what is left")
        lacking = plan.size_bytes - slot.size_bytes
        share = 1 if len(self._slots) == 1 else 0.75  # The first slot's memory would be needed for any save.
        if self._is_in_memory and lacking * ranks > available_bytes() * share:
            raise OSError(errno.ENOMEM, "the node is short of memory")
        if lacking > free_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _in_its_folder(self) -> list[SlotPool]:
        """The pools that are in use there, itself included."""
        pools = [each for each in _pools.copy() if each._disk.path == self._disk.path]
        others = [each for each in pools if each._disk.location != self._disk.location and not each._is_closed]
        return [self, *others]

    @property
    def held_bytes(self) -> int:
        return sum(slot.size_bytes for slot in list(self._slots))

    def slack_bytes(self) -> float:
        """Any thread may ask."""
        free_bytes = min(self._disk.free_bytes(), available_bytes() if self._is_in_memory else math.inf)
        held_bytes = sum(each.held_bytes for each in self._in_its_folder())
        return slack_bytes(held_bytes * ranks_on_node(), free_bytes) if self._slots else math.inf

    def give_one_back(self, *, but: Slot | None) -> None:
        """The slot with the oldest snapshot."""
        if others := [slot for slot in self._slots if slot is not but]:
            self._drop(min(others, key=lambda slot: slot.folder or Folder(-1, 0)))
            log.warning("The job needs the room in %s, so a snapshot has been given up.", self._disk.path)

    def _make_fit(self, slot: Slot, plan: SavePlan) -> None:
        for is_last in (False, True):
            try:
                self._check_room(slot, plan)
                slot.fit(plan)
                return
            except OSError:
                if is_last or self._has_warned:
                    raise
                reclaim(self._disk, in_need=True)

    def _drop(self, slot: Slot) -> None:
        self._slots.remove(slot)
        with suppress(OSError):
            slot.empty()
        slot.close()

    def give_up(self, slot: Slot | None) -> None:
        """Its files may have been deleted, as when /dev/shm is emptied at a logout."""
        if slot in self._slots:
            self._slots.remove(slot)
            self._doomed.append(slot)
            self._is_occupied = False

    def clear_out(self, attempt: Attempt) -> None:
        """For one rank of the node, once `attempt` is won: nothing else in the cache is on the line any more."""
        with suppress(CheckpointError):
            reclaim(self._disk, in_need=False)
            self._disk.remove_dead_slots()
            for token, folder in self._disk.own_folders():
                if token != attempt.token and folder not in self.kept:
                    self._disk.remove(token, folder)

    def close(self) -> None:
        self._is_closed = True
        for slot in (*self._slots, *self._doomed):
            slot.close()
        self._inherited, self._slots, self._doomed, self._is_occupied = self.kept, [], [], False
