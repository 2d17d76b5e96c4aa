"""A Checkpointer's saves, and what becomes of those that fail."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from waypost.cluster.channel import Operation
from waypost.engine import pending
from waypost.engine.arguments import epoch_of
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.pending import PendingSave
from waypost.engine.save import Remarks, Saver
from waypost.errors import StorageError
from waypost.recovery import hooks
from waypost.recovery.tier.upload import Uploader


def announce(checkpoint: Checkpoint, epoch: int | None) -> None:
    hooks.checkpoint_known(checkpoint.url, checkpoint.step, epoch)


class Outcomes:
    """One series of saves. Every rank sees the same outcomes in the same order, and so raises at the same call."""

    def __init__(self, background: pending.Background, max_failed: int) -> None:
        self._background, self._max_failed = background, max_failed
        self.last: PendingSave | None = None
        self._last_was_scheduled = False
        self._failed_in_a_row = 0

    @property
    def has_failed(self) -> bool:
        return self.last is not None and pending.has_failed(self.last)

    def resumed(self, checkpoint: Checkpoint | None) -> None:
        self.last, self._failed_in_a_row = None, 0
        if checkpoint:
            self.last, self._background.last_good = PendingSave(checkpoint.step), checkpoint.step
            pending.end(self.last, checkpoint)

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
        self._failed_in_a_row += 1
        if self._failed_in_a_row < self._max_failed:
            return None if forgive else error
        error.args = (f"{error} That makes {self._failed_in_a_row} scheduled saves in a row (max_failed_saves).",)
        return error

    def follow(self, start: Callable[[], PendingSave], *, scheduled: bool) -> BaseException | None:
        """Start the next save, and return the last one's error.

        That is raised only afterwards, because another rank may have raised it already, and be saving again.
        """
        failure = self.settle(forgive=True)
        self.last, self._last_was_scheduled = start(), scheduled
        return failure


class Saves:
    """Saves through `saver`; with an `uploader`, those are local, and some go on to the location."""

    def __init__(
        self, saver: Saver, uploader: Uploader | None, operation: Callable[[str], Operation], max_failed: int
    ) -> None:
        self.saver, self._uploader, self._operation = saver, uploader, operation
        self.staged = Outcomes(saver, max_failed)
        self.durable = Outcomes(uploader, max_failed) if uploader else self.staged
        saver.on_commit = announce

    @property
    def busy(self) -> bool:
        return self.saver.busy or (self._uploader is not None and self._uploader.busy)

    def resumed(self, checkpoint: Checkpoint | None, epoch: int | None, *, local_only: bool) -> None:
        self.durable.resumed(None if local_only else checkpoint)
        self.staged.resumed(checkpoint)
        if checkpoint:
            announce(checkpoint, epoch)

    def settle(self, *, forgive: bool) -> BaseException | None:
        failure = self.staged.settle(forgive=forgive)
        return (self.durable.settle(forgive=forgive) if self._uploader else None) or failure

    def start(
        self, state: Mapping[str, Any], step: int, remarks: Remarks, *, scheduled: bool, durable: bool
    ) -> PendingSave:
        failures = []

        def stage() -> PendingSave:
            if not self.staged.holding(step):
                failures.append(self.staged.follow(lambda: self.saver.start(state, step, remarks), scheduled=scheduled))
            assert self.staged.last is not None
            return self.staged.last

        def stage_and_upload() -> PendingSave:
            assert self._uploader is not None
            # Started first, so that the ranks' operations stay in step if one of them fails to stage.
            operation, local = self._operation(f"upload(step={step})"), stage()
            epoch = epoch_of(state)
            return self._uploader.start(operation, local, lambda checkpoint: self._uploaded(checkpoint, epoch))

        if durable and self._uploader:
            failures.append(self.durable.follow(stage_and_upload, scheduled=scheduled))
            save = self.durable.last
        else:
            save = stage()
        if failure := next(filter(None, failures), None):
            raise failure
        assert save is not None
        return save

    def _uploaded(self, checkpoint: Checkpoint, epoch: int | None) -> None:
        if self.saver.last_good == checkpoint.step:  # The local copy may not outlive the job.
            announce(checkpoint, epoch)
