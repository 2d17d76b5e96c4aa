"""A Checkpointer's saves, and what becomes of those that fail."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from waypost.cluster.channel import Operation
from waypost.errors import StorageError
from waypost.loading.checkpoint import Checkpoint
from waypost.recovery import hooks
from waypost.recovery.tier.tier import Tier
from waypost.run.stored import Stored
from waypost.saving import pending
from waypost.saving.destination import RunLocation
from waypost.saving.pending import PendingSave
from waypost.saving.save import SaveDetails, Saver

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


class Saves:
    """Saves through `saver`. With a tier beside the location, those are local, and some are uploaded from there."""

    def __init__(
        self,
        saver: Saver,
        location: RunLocation,
        tier: Tier | None,
        operation: Callable[[str], Operation],
        max_failed: int,
    ) -> None:
        self.saver, self._location, self._tier, self._operation = saver, location, tier, operation
        self._uploader = tier.uploader if tier else None
        self.staged = Outcomes(saver, None if self._uploader else max_failed)
        self.durable = Outcomes(self._uploader, max_failed) if self._uploader else self.staged
        self._epoch: int | None = None
        self._rest, self._rested_after = 0, 0
        """How many local saves to leave out, and after how many of the tier's failures that was decided."""
        saver.on_commit = self._committed
        if self._uploader:
            self._uploader.on_commit = self._uploaded

    @property
    def busy(self) -> bool:
        return self.saver.busy or (self._uploader is not None and self._uploader.busy)

    @property
    def owes_the_location(self) -> bool:
        """Whether the tier has lost a checkpoint that was to be uploaded."""
        return self._uploader is not None and self._uploader.lost_its_source and not self._uploader.busy

    def resumed(self, checkpoint: Checkpoint | None, epoch: int | None, *, local_only: bool) -> None:
        self.durable.resumed(None if local_only else checkpoint)
        self.staged.resumed(checkpoint)
        if checkpoint:
            self._committed(checkpoint, epoch)
        if self._uploader:
            self._note(local=checkpoint.step if checkpoint else None, stored=self._uploader.last_good)

    def settle(self, *, forgive: bool) -> BaseException | None:
        failure = self.staged.settle(forgive=forgive)
        return (self.durable.settle(forgive=forgive) if self._uploader else None) or failure

    def start(
        self, state: Mapping[str, Any], step: int, details: SaveDetails, *, scheduled: bool
    ) -> PendingSave | None:
        """None for a local save that is left out, because the tier has been failing."""
        failures: list[BaseException | None] = []

        def stage() -> PendingSave:
            is_bypassed = details.is_durable and self.owes_the_location
            destination = self._tier.nodes if self._tier and not is_bypassed else self._location
            start = partial(self.saver.start, state, step, details, destination)
            failures.append(self.staged.follow(start, scheduled=scheduled))
            assert self.staged.last is not None
            return self.staged.last

        if details.is_durable and self._uploader:
            failures.append(self._upload(step, stage, scheduled=scheduled))
            save = self.durable.last
        else:
            save = stage() if details.is_durable or not self._is_resting() else None
        if failure := next(filter(None, failures), None):
            raise failure
        return save

    def upload_newest(self, *, scheduled: bool) -> None:
        """If the tier has a checkpoint that the location lacks. No save may be running."""
        if self._tier and self._tier.is_ahead and (folder := self._tier.nodes.newest):
            pending.end(local := PendingSave(folder.step), Checkpoint(Stored(self._tier.disk.store, folder)))
            if failure := self._upload(folder.step, lambda: local, scheduled=scheduled):
                raise failure

    def _upload(self, step: int, local: Callable[[], PendingSave], *, scheduled: bool) -> BaseException | None:
        def start() -> None:
            assert self._uploader is not None
            # Started first, so that the ranks' operations stay in step if one of them fails to stage.
            operation = self._operation(f"upload(step={step})")
            self._uploader.start(operation, local())

        return self.durable.follow(start, scheduled=scheduled)

    def _is_resting(self) -> bool:
        """A tier that fails is tried less and less often, since each try costs training a copy of the state."""
        if self._tier and not self._rest:
            self.saver.join()  # So that all ranks count the same failures.
            if (failures := self._tier.nodes.failures) != self._rested_after:
                self._rest, self._rested_after = min(2**failures // 2, _LONGEST_REST), failures
        is_resting, self._rest = self._rest > 0, max(0, self._rest - 1)
        return is_resting

    def _committed(self, checkpoint: Checkpoint, epoch: int | None) -> None:
        self._epoch = epoch
        hooks.tier_in_use(self._tier.described if self._tier else None)
        hooks.checkpoint_known(checkpoint.url, checkpoint.step, epoch, self._location.store.url)
        if self._uploader:
            self._note(local=checkpoint.step)

    def _uploaded(self, checkpoint: Checkpoint) -> None:
        self._note(stored=checkpoint.step)
        if self.saver.last_good == checkpoint.step:  # The local copy may not outlive the job.
            self._committed(checkpoint, self._epoch)

    def _note(self, **steps: int | None) -> None:
        hooks.note_progress(self._location.store.url, **steps)
