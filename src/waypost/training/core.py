"""One job's hold on a run: its saves, what becomes of those that fail, and what it goes on from.

A `Checkpointer` decides when to call it, and so does each framework's adapter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from waypost.cluster.groups import Ranks
from waypost.errors import CheckpointError, StorageError
from waypost.event_stream import EventStream
from waypost.events import CheckpointAdopted, LoadReport, Waiting
from waypost.format import secrets
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.load import LoadOptions, load_into
from waypost.loading.sources import RunSource
from waypost.options import RunOptions
from waypost.recovery import environment, identities
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.settings import folder_of
from waypost.recovery.tier.source import TierSource
from waypost.recovery.tier.tier import Tier
from waypost.run.identity import Identity
from waypost.run.pruning import Pruner
from waypost.run.retention import Keep
from waypost.run.writer import RunWriter
from waypost.saving import pending
from waypost.saving.coordinator import PlanCache
from waypost.saving.destination import RunLocation
from waypost.saving.held import HeldSnapshot
from waypost.saving.overlap import WhatOverlaps
from waypost.saving.pending import PendingSave, await_writes
from waypost.saving.save import Saver
from waypost.saving.snapshot import SaveDetails
from waypost.saving.staging import Staging
from waypost.storage.locations import is_open_to_parent, open_store

_LONGEST_REST = 16


class Outcomes:
    """One series of saves. Every rank sees the same outcomes in the same order, and so raises at the same call."""

    def __init__(self, background: pending.Background, max_failed: int | None) -> None:
        """With `max_failed` None, the storage is dispensable, and its failures are never raised."""
        self._background, self._max_failed = background, max_failed
        self._last_was_scheduled = False
        self._failed_in_a_row = 0

    @property
    def last(self) -> PendingSave | None:
        return self._background.last

    @property
    def has_failed(self) -> bool:
        return self.last is not None and pending.has_failed(self.last)

    def resumed(self, checkpoint: Checkpoint | None) -> None:
        self._failed_in_a_row = 0
        self._background.resumed(checkpoint)

    def holding(self, step: int) -> PendingSave | None:
        """The last save or resume, if it was of `step` and has not failed."""
        return self.last if self.last and self.last.step == step and not self.has_failed else None

    def settle(self, *, forgive: bool) -> BaseException | None:
        """Wait for the last save, and return its error if that is still to be raised.

        With `forgive`, an outage of the storage costs only scheduled saves, until too many have failed.
        """
        self._background.join()
        if self.last is None or not self.has_failed:
            self._failed_in_a_row = 0
            return None
        error = pending.take_error(self.last)
        if isinstance(error, CheckpointError) and error.is_mixed:  # The next save makes up for it.
            return None if forgive or self._max_failed is None else error
        if not (self._last_was_scheduled and isinstance(error, StorageError)):
            return error
        if self._max_failed is None:
            return None
        self._failed_in_a_row += 1
        if self._failed_in_a_row < self._max_failed:
            return None if forgive else error
        error.args = (f"{error} That makes {self._failed_in_a_row} scheduled saves in a row (max_failed_saves).",)
        return error

    def follow(self, start: Callable[[], object], *, scheduled: bool) -> BaseException | None:
        """Start the next save, and return the last one's error.

        That is raised only afterwards, because another rank may have raised it already, and be saving again.
        """
        failure = self.settle(forgive=True)
        self._last_was_scheduled = scheduled
        start()
        return failure


class Core:
    """Call its methods on every rank, unless they say otherwise.

    With a tier beside the location, all saves are local, and some are uploaded from there.
    """

    def __init__(
        self,
        options: RunOptions,
        ranks: Ranks,
        *,
        prefix_strategy: Callable[[int], str] | None,
        overlap: WhatOverlaps = False,
        spare: bool = False,
        max_failed: int = 1,
    ) -> None:
        """`spare` keeps the checkpoint before the newest. The `max_failed`th scheduled save in a row to fail raises."""
        location, local, keep = options.location, options.local, options.keep
        self.ranks, self.storage_options = ranks, options.storage_options
        secrets.remember("", self.storage_options)
        store = None if location is None else open_store(location, self.storage_options)
        disk = Disk(folder_of(local), store.url if store else None, self.storage_options) if local else None
        if store is None:
            assert disk is not None
            store, keep = disk.store, keep or Keep(last=1)  # A node's memory has no room for them all.
        self.store, self.events = store, EventStream(store.url, lambda: ranks.rank)
        pruner = Pruner(store, keep, spare=spare, is_partial=location is None) if keep else None
        if location is None:  # A node may come back empty from a restart, and the run be the same.
            self.writer = RunWriter(store, pruner=pruner)
        else:
            known, remember = identities.before_restart(store.url), partial(identities.remember, store.url)
            self.writer = RunWriter(store, pruner=pruner, identity=known, on_identity=remember)
        self._is_restart = environment.is_supervised() and environment.restart_count() > 0
        self._location, self.tier = RunLocation(self.writer, prefix_strategy), None
        self.staging = Staging(overlap=overlap)
        self.saver = Saver(ranks, self.events, PlanCache(), staging=self.staging, counts_nonfinite=keep is not None)
        if local and disk:
            self.tier = Tier(
                local,
                disk,
                location=self._location,
                saver=self.saver,
                staging=self.staging,
                ranks=ranks,
                events=self.events,
                is_guarded=spare,
            )
        self.held = HeldSnapshot(self.saver, self._location, ranks)
        self.snapshots = self.tier.snapshots if self.tier else None
        self._uploader = self.tier.uploader if self.tier and not self.snapshots else None
        self.durable = Outcomes(self._uploader or self.saver, max_failed)
        self.staged = Outcomes(self.snapshots or self.saver, None) if self.tier and self.tier.uploader else self.durable
        self.has_staged = False
        self._rest, self._rested_after = 0, 0
        """How many local saves to leave out, and after how many of the tier's failures that was decided."""

    @property
    def busy(self) -> bool:
        return self.uploads or (self.snapshots is not None and self.snapshots.busy)

    @property
    def uploads(self) -> bool:
        """Whether a save would have to wait for one that is on its way to the location."""
        uploader = self.tier.uploader if self.tier else None
        return self.saver.busy or (uploader is not None and uploader.busy)

    @property
    def needs_script(self) -> bool:
        """Whether it takes more to reach the location than the launcher knows."""
        return bool(self.storage_options) or not is_open_to_parent(self.store.url)

    @property
    def owes_the_location(self) -> bool:
        """Whether the tier has lost a checkpoint that was to be uploaded."""
        return self._uploader is not None and self._uploader.lost_its_source and not self._uploader.busy

    def source(self, *, step: int | None = None, before: int | None = None) -> RunSource:
        """The run's checkpoints, once this process's own saves into it have ended."""
        await_writes(self.store.url)
        if self._is_restart:  # The first rank's node may be new to the job.
            with self.ranks.operation("resume()") as operation:
                kind: Any = Identity | None
                self.writer.identify(operation.agree(self.writer.identity, identities.newest, types=(kind, kind)))
            self._is_restart = False
        check = self.writer.check_same_run
        if self.tier:
            return TierSource(self.store, self.tier.disk, self.ranks.timeout_s, step=step, before=before, check=check)
        return RunSource(self.store, self.storage_options, step=step, before=before, to_resume=True, check=check)

    def load(self, state: MutableMapping[str, Any], source: RunSource, options: LoadOptions) -> LoadReport | None:
        return load_into(state, source, options, self.ranks, self.events)

    def adopt(self, source: RunSource, *, pays_debt: bool = False) -> None:
        """The state is now what was loaded from `source`, so that counts as its last save."""
        stored, shared = source.stored, source.newest_at_location
        checkpoint = Checkpoint(stored) if stored else None
        self.held.forget()
        if self.tier:
            self.tier.adopt(source, pays_debt=pays_debt)
        self.durable.resumed(checkpoint if source.is_at_location else None)
        self.staged.resumed(checkpoint)
        if self.snapshots:
            self.saver.last_good = shared.step if shared else None
        url, step, epoch = (stored.url, stored.place.step, stored.record().epoch) if stored else (None, None, None)
        created = stored.record().created if stored else None
        self.events.emit(CheckpointAdopted(url, step, epoch, shared.step if shared else None, created))

    def continue_from(self, source: RunSource) -> None:
        """`adopt`, and have the next save claim an attempt that continues from there."""
        self.adopt(source, pays_debt=True)
        self.writer.identify(source.offer.identity)
        self.writer.resumed(source.cut, source.offer.next_attempt, source.rollbacks)
        if self.tier and self.tier.owed:
            self.tier.upload_held(self.tier.owed, self.ranks)

    def warm(self, state: Mapping[str, Any]) -> None:
        """Get staging memory ready for the first save. Any rank may call this alone."""
        if not (self.has_staged or self.snapshots or self.held.is_held):
            self.saver.warm(state)

    def settle(self, *, forgive: bool) -> BaseException | None:
        if self.tier:
            self.tier.settle_debt(wait=True)
        failure = self.staged.settle(forgive=forgive)
        return (None if self.durable is self.staged else self.durable.settle(forgive=forgive)) or failure

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not. Any rank may call this alone."""
        with self.events.stalling():
            self.events.emit(Waiting())
            if failure := self.settle(forgive=False):
                raise failure

    def release(self) -> None:
        """Give back the staging memory and the tier, unless a save still needs them. Any rank may call this alone."""
        if not self.busy:
            self.held.forget()
            self.staging.release()
            self.has_staged = False
            if self.tier:
                self.tier.close()

    def start(
        self,
        state: Mapping[str, Any],
        step: int,
        metrics: Callable[[], Mapping[str, Any] | None],
        details: SaveDetails,
        *,
        scheduled: bool,
    ) -> PendingSave | None:
        """None for a local save that is left out, because the tier has been failing."""
        failures: list[BaseException | None] = []
        self.has_staged = True  # First, since warming would write over a snapshot.
        self.held.forget()
        self.held.is_paused = False
        if self.tier:
            self.tier.settle_debt(wait=details.is_durable)

        def stage() -> PendingSave:
            is_bypassed = details.is_durable and self.owes_the_location
            destination = self.tier.checkpoints if self.tier and not is_bypassed else self._location
            start: Callable[[], object] = partial(self.saver.save, state, step, destination, metrics, details)
            if self.snapshots:
                start = partial(self.snapshots.take, state, step, metrics, details)
            failures.append(self.staged.follow(start, scheduled=scheduled))
            assert self.staged.last is not None
            return self.staged.last

        if details.is_durable and self._uploader:
            failures.append(self._upload(step, stage, scheduled=scheduled))
            save = self.durable.last
        elif details.is_durable and self.snapshots:
            failures.append(self.durable.follow(stage, scheduled=scheduled))
            save = self.durable.last
        else:
            save = stage() if details.is_durable or not self._is_resting() else None
        if failure := next(filter(None, failures), None):
            raise failure
        return save

    def upload_newest(self, *, scheduled: bool) -> None:
        """If the tier has a checkpoint that the location lacks. No save may be running."""
        if not (self.tier and self.tier.uploader and self.tier.is_ahead and (folder := self.tier.newest)):
            return
        if self.snapshots is None:
            local = self.tier.held(folder)
            if failure := self._upload(folder.step, lambda: local, scheduled=scheduled):
                raise failure
        elif not self.snapshots.upload_newest() and folder == self.tier.checkpoints.newest:  # The one it resumed.
            upload = self.tier.upload_held(folder, self.ranks)
            self.tier.uploader.join()
            self.durable.resumed(upload.wait())

    def _upload(self, step: int, local: Callable[[], PendingSave], *, scheduled: bool) -> BaseException | None:
        def start() -> None:
            assert self._uploader is not None
            # Started first, so that the ranks' operations stay in step if one of them fails to stage.
            operation = self.ranks.operation(f"upload(step={step})")
            self._uploader.start(operation, local())

        return self.durable.follow(start, scheduled=scheduled)

    def _is_resting(self) -> bool:
        """A tier that fails is tried less and less often, since each try costs training a copy of the state."""
        if self.tier and not self.snapshots and not self._rest:
            self.saver.join()  # So that all ranks count the same failures.
            if (failures := self.tier.checkpoints.failures) != self._rested_after:
                self._rest, self._rested_after = min(2**failures // 2, _LONGEST_REST), failures
        is_resting, self._rest = self._rest > 0, max(0, self._rest - 1)
        return is_resting
