"""The errors that Waypost raises. Bad arguments raise `ValueError` or `TypeError` instead."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class CheckpointError(Exception):
    """Base of Waypost's errors. Raised itself for a checkpoint that needs a newer Waypost."""

    may_have_committed = False
    """Of a save's error: whether the checkpoint may exist all the same."""
    is_mixed = False
    """Of a save's error: whether it was given up because the state changed under an overlapped copy."""
    gave_way = False
    """Of a save's error: whether nobody had asked for the save, and it was given up because it would do harm."""


class NotFoundError(CheckpointError):
    """There is no such checkpoint or file, or it was deleted while it was being read."""


class AlreadyExistsError(CheckpointError):
    """The save would bury or repeat a checkpoint that the run already has."""


class CorruptError(CheckpointError):
    """Stored bytes are damaged, malformed or missing."""

    file: str | None = None
    """The URL of the one file at fault, if there is one."""
    problem = ""
    """What is wrong with that file, as in "is missing"."""

    @classmethod
    def of_file(cls, file: str, problem: str, remedy: str = "") -> Self:
        error = cls(f"{file} {problem}. {remedy}".rstrip())
        error.file, error.problem = file, problem
        return error


class MismatchError(CheckpointError):
    """The checkpoint and the live state do not fit together."""


class StorageError(CheckpointError):
    """The storage could not be reached, read or written. This says nothing about damage.

    `is_outage` is false where waiting will not help, as with wrong keys. `is_full` says that there is no space left.
    """

    may_be_written = False
    """Of a failed `Store.create`: whether the file may be there all the same."""

    def __init__(self, *args: object, is_outage: bool = True, is_full: bool = False) -> None:
        super().__init__(*args)
        self.is_outage, self.is_full = is_outage and not is_full, is_full


class RankError(CheckpointError):
    """Another rank failed, died or did not take part."""


class SupersededError(CheckpointError):
    """Another writer has taken over the run."""


class UnsavableError(CheckpointError, TypeError, ValueError):
    """The state holds something that could not be loaded again, which also makes it a bad argument."""


class SpikeError(CheckpointError):
    """The guard saw a spike or NaN, and was told to stop or could not roll back."""


class Preempted(SystemExit):
    """A signal asked the job to stop, and all ranks have committed `step`. The exit code is 75."""

    def __init__(self, step: int) -> None:
        super().__init__(75)  # EX_TEMPFAIL: run it again.
        self.step = step

    def __str__(self) -> str:
        return f"Preempted; step {self.step} is saved."


@contextmanager
def noted_on(error: BaseException | None) -> Iterator[None]:
    """A failure in the block does not hide an `error` that is on its way, but becomes a note on it."""
    try:
        yield
    except Exception as failure:
        if error is None:
            raise
        error.add_note(f"Also: {failure}")
