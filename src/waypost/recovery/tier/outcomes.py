"""What becomes of saves that fail: which errors are raised, and at which call."""

from __future__ import annotations

from collections.abc import Callable

from waypost.errors import CheckpointError, StorageError
from waypost.loading.checkpoint import Checkpoint
from waypost.saving import pending
from waypost.saving.payload import SaveDetails
from waypost.saving.pending import PendingSave

_MAX_FAILED = 3


class Outcomes:
    """One series of saves. Every rank sees the same outcomes in the same order, and so raises at the same call."""

    def __init__(self, background: pending.Background, max_failed: int | None, *, is_dispensable: bool = False) -> None:
        """`max_failed` is the user's, if given. The failures of a storage that `is_dispensable` are never raised."""
        self._background, self._max_failed, self._is_dispensable = background, max_failed, is_dispensable
        self._details = SaveDetails()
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

    def settle(self, *, forgive: bool) -> BaseException | None:
        """Wait for the last save, and return its error if that is still to be raised.

        With `forgive`, an outage of the storage costs only scheduled saves, until too many have failed.
        """
        self._background.join()
        if self.last is None or not self.has_failed:
            self._failed_in_a_row = 0
            return None
        error = pending.take_error(self.last)
        is_excused = self._is_dispensable or (self._details.is_unasked and self._max_failed is None)
        if isinstance(error, CheckpointError) and error.is_mixed:  # The next save makes up for it.
            return None if forgive or is_excused else error
        if isinstance(error, CheckpointError) and error.gave_way:
            return None
        if not (self._details.is_scheduled and isinstance(error, StorageError)):
            return error
        if is_excused:
            return None
        self._failed_in_a_row += 1
        if self._failed_in_a_row < (self._max_failed or _MAX_FAILED):
            return None if forgive else error
        error.args = (f"{error} That makes {self._failed_in_a_row} scheduled saves in a row (max_failed_saves).",)
        return error

    def follow(self, start: Callable[[], object], details: SaveDetails) -> BaseException | None:
        """Start the next save, and return the last one's error.

        The caller raises that error only afterwards, because another rank may have raised it and be saving again.
        """
        failure = self.settle(forgive=True)
        self._details = details
        start()
        return failure


def raise_first(*failures: BaseException | None) -> None:
    if failure := next(filter(None, failures), None):
        raise failure
