"""A Checkpointer's saves into one place, and what becomes of those that fail."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from waypost.engine import pending
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.pending import PendingSave
from waypost.engine.save import Remarks, Saver
from waypost.errors import StorageError


class Saves:
    """Every rank sees the same outcomes in the same order, and so raises at the same call."""

    def __init__(self, saver: Saver, max_failed: int) -> None:
        self.saver, self._max_failed = saver, max_failed
        self.last: PendingSave | None = None
        self._last_was_scheduled = False
        self.failed_in_a_row = 0

    def resumed(self, checkpoint: Checkpoint | None) -> None:
        self.last, self.failed_in_a_row = None, 0
        self.saver.last_good = checkpoint.step if checkpoint else None
        if checkpoint:
            self.last = PendingSave(checkpoint.step)
            pending.end(self.last, checkpoint)

    @property
    def has_failed(self) -> bool:
        return self.last is not None and pending.has_failed(self.last)

    def holding(self, step: int) -> PendingSave | None:
        """The last save or resume, if it was of `step` and has not failed."""
        return self.last if self.last and self.last.step == step and not self.has_failed else None

    def settle(self, *, forgive: bool) -> BaseException | None:
        """Wait for the last save, and return its error if that is still to be raised.

        With `forgive`, an outage of the storage costs only scheduled saves, until too many have failed.
        """
        self.saver.join()
        if self.last is None or not self.has_failed:
            self.failed_in_a_row = 0
            return None
        error = pending.take_error(self.last)
        if not (self._last_was_scheduled and isinstance(error, StorageError)):
            return error
        self.failed_in_a_row += 1
        if self.failed_in_a_row < self._max_failed:
            return None if forgive else error
        error.args = (f"{error} That makes {self.failed_in_a_row} scheduled saves in a row (max_failed_saves).",)
        return error

    def start(self, state: Mapping[str, Any], step: int, remarks: Remarks, *, scheduled: bool) -> PendingSave:
        # The failure waits until this save has started: another rank may have raised it already, and be here.
        failure = self.settle(forgive=True)
        self.last, self._last_was_scheduled = self.saver.start(state, step, remarks), scheduled
        if failure:
            raise failure
        return self.last
