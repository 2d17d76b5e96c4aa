"""Snapshots: one copy into a slot, and no word between the ranks. A thread then hashes it, and has it replicated."""

from __future__ import annotations

import copy
import dataclasses
import logging
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from waypost.cluster.channel import Operation
from waypost.cluster.tally import Tally
from waypost.errors import CheckpointError, StorageError
from waypost.event_stream import stall_clock
from waypost.events import SnapshotDone
from waypost.format import sealed
from waypost.parallel import Latch, without_collector
from waypost.recovery.tier.assembling import LazySnapshot
from waypost.recovery.tier.disk import Disk, key_of
from waypost.recovery.tier.mirroring import Mirror
from waypost.recovery.tier.nodes import Nodes
from waypost.recovery.tier.notes import Note, note_name
from waypost.recovery.tier.pressure import PressureWatch
from waypost.recovery.tier.slot_pool import SlotPool
from waypost.recovery.tier.slots import Slot
from waypost.recovery.tier.tier import Parts
from waypost.run.commit import Announcement, delete_remains
from waypost.run.line import Attempt
from waypost.run.names import Folder
from waypost.saving import pending
from waypost.saving.destination import RunLocation
from waypost.saving.payload import Payload, SaveDetails, SaveRequest
from waypost.saving.pending import Background, PendingSave, SaveOutcome, retrying
from waypost.saving.plan import SavePlan
from waypost.saving.schedule import LONGEST_SNAPSHOT_GAP_S, Budget, Schedule

log = logging.getLogger("waypost")


@dataclass
class _Turn:
    """One snapshot, on one rank."""

    step: int
    operation: Operation
    tally: Tally
    attempt: Attempt | None
    """None until one has been claimed for it."""
    slot: Slot | None = None
    payload: Payload | None = None
    error: BaseException | None = None
    looking_s: float = 0.0
    """The processor time of the look for NaN. Like the hashing, it runs beside training without the GIL."""
    named: Latch = field(default_factory=Latch)

    @property
    def folder(self) -> Folder | None:
        return Folder(self.step, self.attempt.attempt) if self.attempt else None


class _Upload(RunLocation):
    """The location, for a snapshot that has its attempt already, and that later ones overtake."""

    def __init__(self, location: RunLocation, turn: _Turn) -> None:
        super().__init__(location.writer, location.prefix_strategy)
        self._turn = turn

    def join(self, rank: int) -> str | None:
        self._turn.named.wait()
        if self._turn.error:
            raise copy.copy(self._turn.error)
        return super().join(rank)

    def begin(self, step: int, details: SaveDetails) -> Attempt:
        assert self._turn.attempt is not None
        self.writer.check()
        return self._turn.attempt

    def announce(self, announcement: Announcement) -> None:
        delete_remains(self.store, announcement.folder, token=announcement.token)
        super().announce(announcement)

    def committed(self, folder: Folder) -> None:
        pass

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> RunLocation | None:
        self.writer.swept, folder = False, self._turn.folder
        return self if folder and self.make_room(operation, error, *folder) else None


class SlotSaver(Background):
    """Call its methods on every rank. A snapshot that is due at the location is saved there from its slot."""

    def __init__(self, parts: Parts, disk: Disk, nodes: Nodes, schedule: Schedule) -> None:
        super().__init__(parts.events)
        self._saver, self._staging, self._location, self._disk = parts.saver, parts.staging, parts.location, disk
        self._nodes, self._schedule, self._ranks = nodes, schedule, parts.ranks
        self._pool, self._mirror = (
            SlotPool(disk, keeps_an_older=parts.is_guarded, gives_way=not parts.is_asked_for),
            Mirror(disk),
        )
        self._turn: _Turn | None = None
        self._turn_before: _Turn | None = None
        self._whole: _Turn | None = None
        """The newest snapshot that all ranks hold, unless it was resumed."""
        self._uploading: Slot | None = None
        self._rests_until = 0.0
        self._has_warned = self._has_had_a_bad_one = False
        self._finiteness = parts.finiteness
        self._pressure = None if parts.is_asked_for else PressureWatch(self._relieve)
        self._slots_in_use = threading.RLock()
        """Held by the training thread while it hands a slot to another."""

    def go_on_from(self, folder: Folder | None) -> None:
        with self._slots_in_use:
            self._turn = self._turn_before = self._whole = None
            self._pool.keep_for_upload(None)
            self._pool.go_on_from(folder)

    def keep_for_upload(self, folder: Folder | None) -> None:
        """Spare a snapshot that an earlier process left, until this is called with None."""
        self._pool.keep_for_upload(folder)

    def close(self) -> None:
        with self._slots_in_use:
            if self._pressure:
                self._pressure.stop()
            self._whole = self._uploading = None
            self._pool.close()

    def _relieve(self) -> float:
        slack = self._pool.slack_bytes()
        if slack < 0 and self._slots_in_use.acquire(blocking=False):
            try:
                if not self.busy:
                    self._pool.give_one_back(but=self._uploading if self._saver.busy else None)
            finally:
                self._slots_in_use.release()
        return slack

    def is_wanted(self) -> bool:
        """Whether all ranks hold the last snapshot, and can afford the next. Call after every step; it never waits."""
        if self.busy:
            return False
        if self._turn is None:
            return self._schedule.is_time()
        tally = self._tally_of(self._turn)
        if tally.is_ready:
            return tally.all_are_ready()
        if self._can_afford_next():
            tally.say_ready()
        return False

    def _can_afford_next(self) -> bool:
        return self._schedule.is_time_next() and time.monotonic() > self._rests_until

    def _tally_of(self, turn: _Turn) -> Tally:
        if not turn.tally.has_voted:  # An interrupt has kept its thread from starting.
            turn.tally.vote(is_good=False, is_ready=False)
        return turn.tally

    def _learn(self) -> bool:
        """Take note of the last snapshot, and say whether it was good on all ranks."""
        self.join()
        if (turn := self._turn) is None or turn is self._whole:
            return True
        if not self._tally_of(turn).outcome() or turn.folder is None:
            return False
        if self._turn_before and turn.operation.rank == 0:
            self._turn_before.tally.remove()
        self._pool.keep(turn.folder)
        self._whole = turn
        return True

    @without_collector
    def take(self, request: SaveRequest) -> None:
        """A snapshot that fails is only warned of. A durable save is then staged elsewhere, or raises."""
        with self._slots_in_use:
            self._take(request)
        if self._pressure:
            self._pressure.start(self._pool.held_bytes)

    def _take(self, request: SaveRequest) -> None:
        step, details = request.step, request.details
        last, was_good = self._turn, self._learn()
        self._has_had_a_bad_one |= not was_good
        began, operation = stall_clock(), self._ranks.operation(f"snapshot(step={step})")
        tally = Tally(self._ranks.job().channel, operation.own_key("tally"))
        turn = _Turn(step, operation, tally, last.attempt if last and last.step < step else None)
        self._turn_before, self._turn = last, turn
        save = PendingSave(step)
        try:
            with self._saver.beginning(step) if details.is_durable else nullcontext() as upload:
                turn.payload = self._saver.stage(
                    request,
                    upload or (None if was_good else operation),  # Perhaps replicas have begun to differ.
                    buffer_for=partial(self._slot_for, turn, details.is_durable),
                )
            save.stall_seconds = turn.payload.stall_seconds = stall_clock() - details.called
        except Exception as error:
            if details.is_durable:
                raise
            self._fail(step, error)
        finally:
            if details.is_durable:
                pending.hand_over(save)
            self._start(save, "waypost-snapshot", partial(self._finish, turn, save, details, stall_clock() - began))
        if details.is_durable and upload and turn.payload:
            self._uploading = turn.slot
            self._saver.write(upload, turn.payload, _Upload(self._location, turn), copy_s=stall_clock() - began)

    def _slot_for(self, turn: _Turn, is_durable: bool, plan: SavePlan) -> Slot | None:
        try:
            turn.slot = self._pool.slot_for(plan, but=self._uploading if self._saver.busy else None)
            is_unasked = not is_durable and isinstance(self._schedule, Budget)
            turn.slot.is_dispensable = is_unasked and self._pool.holds_the_newest
        except StorageError as error:
            if not is_durable:
                raise
            self._fail(turn.step, error)
        return turn.slot

    def _fail(self, step: int, error: Exception) -> None:
        self._rests_until = time.monotonic() + LONGEST_SNAPSHOT_GAP_S
        self._warn(step, error)

    def _warn(self, step: int, error: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Step %d has no snapshot, so a failure would cost more steps: %s", step, error)

    def _finish(
        self, turn: _Turn, save: PendingSave, details: SaveDetails, copy_s: float
    ) -> SaveOutcome | BaseException:
        """Only the claim can fail it, as that does on all ranks alike."""
        began, is_good = time.monotonic(), False
        try:
            if turn.payload and (overlap := turn.payload.tensors.overlap):
                with suppress(Exception):  # Raised again below.
                    copy_s += overlap.copy()
            attempt = turn.attempt = turn.attempt or self._claim(turn, details)
        except BaseException as error:
            turn.error, self._rests_until = copy.copy(error), time.monotonic() + LONGEST_SNAPSHOT_GAP_S
            turn.tally.vote(is_good=False, is_ready=False)
            if details.is_durable:
                return error
            raise
        finally:
            turn.named.set()
        folder, cpu_before = Folder(turn.step, attempt.attempt), time.thread_time()
        self._location.writer.committed(folder)
        try:
            is_good = self._seal(turn, attempt, folder)
        except Exception as error:
            if isinstance(error, CheckpointError) and error.is_mixed:
                self._staging.stop_overlapping()
                log.info("Step %d has no snapshot: %s", turn.step, error)
            else:
                self._pool.give_up(turn.slot)
                self._fail(turn.step, error)
        self._schedule.charge(copy_s + time.thread_time() - cpu_before - turn.looking_s)
        save.write_seconds = time.monotonic() - began
        return SaveOutcome(
            LazySnapshot(self._disk, attempt.token, folder, turn.operation.size),
            SnapshotDone(turn.step, save.stall_seconds) if is_good else None,
            partial(self._share, turn, attempt.token, folder, is_good and details.healthy),
        )

    def _claim(self, turn: _Turn, details: SaveDetails) -> Attempt:
        size_bytes = turn.payload.plan.size_bytes if turn.payload else 0

        def claim(operation: Operation) -> Attempt:
            with operation:
                begin = partial(self._location.claim, turn.step, details)
                return self._nodes.share_out(operation, size_bytes, begin, Attempt)

        def recover(operation: Operation, error: CheckpointError) -> bool:
            with operation:
                return isinstance(error, StorageError) and self._location.make_room(operation, error, turn.step)

        attempt = retrying(turn.operation, claim, recover)[0]
        self._location.claimed(turn.operation, attempt)
        self._disk.inherit_all(attempt)
        if turn.operation.rank in self._nodes.duties.leaders:
            self._pool.clear_out(attempt)
        return attempt

    def _seal(self, turn: _Turn, attempt: Attempt, folder: Folder) -> bool:
        slot, payload, rank, ranks = turn.slot, turn.payload, turn.operation.rank, turn.operation.size
        if slot is None or payload is None or (payload.assumed and not turn.tally.agrees(payload.assumed)):
            return False
        if overlap := payload.tensors.overlap:
            overlap.copy()
        if (named_ties := self._ties_to_name(payload, ranks)) is None:
            return False
        began = time.thread_time()
        nonfinite = payload.nonfinite_parameters()
        turn.looking_s = time.thread_time() - began
        if spoilt := self._finiteness.spoilt(nonfinite):
            self._warn(turn.step, f"{spoilt[0]} holds NaN or infinity. The last snapshot with finite weights stays.")
            return False
        files = slot.seal(payload, rank, ranks, named_ties)
        if overlap:
            overlap.confirm()
        note = sealed.seal(Note.of(payload, attempt, rank, files, nonfinite))
        slot.publish(Path(self._disk.store.url, key_of(attempt.token, folder)), files, note_name(rank, ranks), note)
        slot.folder, slot.payload = folder, payload
        return True

    def _ties_to_name(self, payload: Payload, ranks: int) -> set[str] | None:
        """The keys that need a name of their own in the shard, though they are another key's memory on this rank.

        Ties that all ranks had at the rehearsal are left out. If one of those is gone here, the other ranks' shards
        lack a name, so this returns None. After a bad snapshot, every rank names all its ties.
        """
        aliases, common = payload.plan.manifest.aliases, {} if self._has_had_a_bad_one else self._saver.common_ties
        if ranks == 1:
            return set()
        return aliases.keys() - common.keys() if common.items() <= aliases.items() else None

    def _share(self, turn: _Turn, token: str, folder: Folder, is_good: bool) -> None:
        try:
            self._mirror.keep_only(self._pool.kept)
            if is_good and (owners := self._nodes.duties.replicas.get(turn.operation.rank)):
                self._mirror.pull(owners, turn.operation.size, token, folder, turn.tally)
        finally:
            turn.tally.vote(is_good=is_good, is_ready=self._can_afford_next())

    @property
    def attempt_number(self) -> int:
        return self._turn.attempt.attempt if self._turn and self._turn.attempt else 0

    @property
    def newest(self) -> Folder | None:
        """The newest snapshot that all ranks hold. Any rank may ask alone."""
        self._learn()
        return self._pool.newest

    def upload_newest(self) -> bool:
        """Start saving the newest snapshot to the location, if this job took it and still has it in its slots."""
        with self._slots_in_use:
            return self._upload_newest()

    def _upload_newest(self) -> bool:
        self._learn()
        turn = self._whole
        payload = turn.slot.payload if turn and turn.slot and turn.slot.folder == turn.folder else None
        with self._ranks.operation("close()") as operation:
            if not operation.agree(payload is not None, all, types=(bool, bool)):
                return False
        assert turn and payload
        with self._saver.beginning(turn.step) as operation:
            self._uploading, details = turn.slot, dataclasses.replace(payload.details, called=stall_clock())
        self._saver.write(operation, dataclasses.replace(payload, details=details), _Upload(self._location, turn))
        return True
