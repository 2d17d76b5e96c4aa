"""How a job tells its run from a later one at the same location.

A claim has a random token, and Waypost never changes or deletes one. So the run is the same for as long as a claim that
the job has seen is still there. A copy has the claims of its source, and is the same run as far as it was copied.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError, SupersededError
from waypost.format import sealed
from waypost.run.line import Attempt, Run, read_attempt
from waypost.run.names import Folder, attempt_key
from waypost.run.stored import Stored
from waypost.storage.base import Store


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """One attempt of a run, which stands for the run."""

    attempt: int
    token: str
    device: int | None
    """The filesystem that the run was on, which tells a deleted folder from one that is not mounted."""

    @classmethod
    def of_claim(cls, store: Store, claim: Attempt) -> Identity:
        return cls(claim.attempt, claim.token, device_of(store.url))

    @classmethod
    def of_run(cls, run: Run) -> Identity | None:
        """By its newest claim, or a record if it was put together from checkpoint folders. None if it is empty."""
        for number in reversed(run.claimed):
            if claim := read_attempt(run.store, number):
                return cls.of_claim(run.store, claim)
        for folder in reversed(run.folders):
            if token := _token_of(run.store, folder):
                return cls(folder.attempt, token, device_of(run.store.url))
        return None

    def is_at(self, store: Store, *, but: Folder | None = None) -> bool:
        """`but` is a checkpoint that proves nothing, since the caller has only just written it."""
        try:
            return sealed.read(store, attempt_key(self.attempt), Attempt).token == self.token
        except CorruptError:
            return True
        except NotFoundError:  # A rule that expires old files takes a claim long before the newest checkpoint.
            folders = (each for each in reversed(Run(store).folders) if each.attempt == self.attempt and each != but)
            return any(_token_of(store, folder) == self.token for folder in folders)

    def check(self, store: Store) -> None:
        """Raise unless `store` still holds this run."""
        if not self.is_at(store):
            raise self.loss(store)

    def loss(self, store: Store) -> CheckpointError:
        """The error for a writer whose run is no longer at `store`."""
        if Run(store).claimed:
            return replaced(store)
        if device_of(store.url) != self.device:
            return StorageError(f"The filesystem that held {store.url} is no longer mounted there. Mount it again.")
        return SupersededError(
            f"{store.url} was deleted or moved while this job was using it, and the job does not make it anew. "
            f"If it was moved, move it back, and the job can go on from it. {_STATE_IS_LIVE}"
        )


_STATE_IS_LIVE = (
    "While this process lives, so does its state: to keep that, catch this error and call "
    "waypost.save(NEW_LOCATION, state, step=...)."
)


def replaced(store: Store) -> SupersededError:
    return SupersededError(
        f"{store.url} is now another run: this job's was deleted or moved, and another job has started there. "
        f"Stop this job, or give it a location of its own. {_STATE_IS_LIVE}"
    )


def _token_of(store: Store, folder: Folder) -> str | None:
    with suppress(NotFoundError, CorruptError):
        return Stored(store, folder).summary().token
    return None


def device_of(location: str) -> int | None:
    """The filesystem of a folder, or of the nearest above it that exists. None for a URL."""
    if os.path.isabs(location):
        for path in (Path(location), *Path(location).parents):
            with suppress(OSError):
                return path.stat().st_dev
    return None
