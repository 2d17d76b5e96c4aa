"""Where a fork began, kept until the fork has a checkpoint of its own.

Meanwhile the parent may train on and prune. A restart must neither begin at a later step, nor find its step deleted.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

import xxhash

from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.format.record import Rollback
from waypost.loading.best import split_step
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.run.leases import LeaseTerms
from waypost.run.line import Run
from waypost.run.marks import Marks
from waypost.run.names import MARKS
from waypost.run.stored import Stored, lone_checkpoint
from waypost.storage.base import Store
from waypost.storage.locations import StorageOptions, open_store
from waypost.training.fork import Fork

_KEY = f"{MARKS}/fork.json"
_SPARED_S = 7 * 24 * 3600
"""For how long the parent spares the checkpoint for a fork that has not saved, since a restart may wait in a queue."""


class Origin(sealed.Sealed, kw_only=True):
    asked_for: str
    """A hash of the fork's location, so that a script which now names another gets that one."""
    below: str
    """What the checkpoint's URL has after that location's. The runs may lie elsewhere at a restart."""
    record: str
    """The checksum of the checkpoint's record."""
    rollbacks: list[Rollback]
    lease: str
    """Its key in the parent run."""


class Origins:
    """Used by the first rank only, but for `url_of`."""

    def __init__(self, fork: Fork, store: Store, storage_options: StorageOptions | None) -> None:
        self._store, self._storage_options = store, storage_options
        self._fork, self._reader = fork, xxhash.xxh3_64_hexdigest(os.fsencode(store.url))

    def _named(self) -> tuple[str, int | None]:
        """The URL that the fork names, and the step. A handle names its run: the script looks it up at each start."""
        if isinstance(self._fork.location, Checkpoint):
            stored = stored_of(self._fork.location)
            return stored.store.url if stored.folder else stored.url, None
        location, step = split_step(self._fork.location, self._storage_options)
        return open_store(location, self._storage_options).url, step

    @property
    def _asked_for(self) -> str:
        url, step = self._named()
        if os.path.isabs(url) and os.path.isabs(self._store.url):
            url = os.path.relpath(url, self._store.url)
        return xxhash.xxh3_128_hexdigest(os.fsencode(f"{url}@{step}"))

    def url_of(self, below: str) -> str:
        return self._named()[0] + below

    def _read(self) -> Origin | None:
        with suppress(NotFoundError, CorruptError):  # One that is torn was being written before the first step.
            return sealed.read(self._store, _KEY, Origin)
        return None

    def _checkpoint(self, url: str) -> Stored:
        return lone_checkpoint(open_store(url, self._storage_options), self._storage_options)

    def earlier(self) -> Origin | None:
        """That of an earlier start of this fork, whose checkpoint is still as it was."""
        if (origin := self._read()) is None or origin.asked_for != self._asked_for:
            self.let_go()
            return None
        url = self.url_of(origin.below)
        with suppress(NotFoundError):
            if sealed.checksum_of(self._checkpoint(url).fetch()) == origin.record:
                return origin
        raise NotFoundError(
            f"This fork began at {url}, which has been deleted or changed before the fork saved a checkpoint of "
            f"its own. To begin anew, name another step in the Fork, or delete {self._store.url}/{_KEY}."
        )

    def note(self, url: str) -> Origin | None:
        """After the first load, from `url`. None if that is another program's, which keeps no run."""
        try:
            record = (stored := self._checkpoint(url)).record()
        except StorageError as error:
            if error.is_outage:
                raise
            return None
        except (NotFoundError, CorruptError):
            return None
        rollbacks, lease = record.rollbacks, ""
        if url.endswith(f"/{stored.place.name}") and stored.place in (run := Run(stored.run)).line_folders():
            # The parent's later rollbacks count too, since it trained on from here without their batches.
            rollbacks = run.rollbacks() or rollbacks
            lease = LeaseTerms(self._reader, 1, int(time.time() + _SPARED_S), stored.place, None, None).key
            with suppress(StorageError):  # An earlier fork at this location may have been deleted before it saved.
                for terms in Marks(stored.run).leases:
                    if terms.reader == self._reader:
                        stored.run.delete(terms.key)
        origin = Origin(
            **sealed.current(["fork"]),
            asked_for=self._asked_for,
            below=url.removeprefix(self.url_of("")),
            record=stored.checksum,
            rollbacks=rollbacks,
            lease=lease,
        )
        _write(self._store, _KEY, origin)
        if lease:
            with suppress(StorageError):  # The parent may be read-only.
                _write(stored.run, lease, sealed.Sealed(**sealed.current(["lease"])))
        return origin

    def let_go(self) -> None:
        """The lease runs out by itself, should this fail."""
        with suppress(CheckpointError):
            if origin := self._read():
                self._store.delete(_KEY)
                if origin.lease:
                    self._checkpoint(self.url_of(origin.below)).run.delete(origin.lease)


def _write(store: Store, key: str, document: sealed.Sealed) -> None:
    data = sealed.seal(document)
    store.write(key, [memoryview(data)], len(data))
