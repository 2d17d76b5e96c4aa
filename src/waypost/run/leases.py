"""A reader's claim on a run's checkpoints, which retention heeds until it runs out.

A lease is a file's name, so that one listing shows them all. Renewing it writes the next name.
"""

from __future__ import annotations

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from waypost.errors import StorageError
from waypost.format import sealed
from waypost.run.names import ATTEMPTS, MARKS, Folder
from waypost.storage.base import Store
from waypost.storage.local import LocalStore

log = logging.getLogger("waypost")

LEASE_SECONDS = 120
MOST_AWAITED = 8
"""How many checkpoints are spared for a follower that has yet to come to them."""
HELD, AWAITED = "in a reader's hands", "a follower has yet to come to it"

_NUMBER = "([0-9]{1,19})"
_NAME = re.compile(
    rf"lease\.([0-9a-f]{{16}})\.{_NUMBER}\.{_NUMBER}\.([\w-]+)\.([\w-]+)\.(?:{_NUMBER}|none|(all))\.json"
)


class LeaseTerms(NamedTuple):
    reader: str
    serial: int
    expires: int
    """In seconds since 1970."""
    held: Folder | None
    passed: Folder | None
    """The furthest that the reader has come to."""
    first_step: int | None
    """It wants the checkpoints after `passed`, from this step on; with None, only `held`."""
    is_for_all: bool = False
    """It wants every checkpoint up to `passed`, or all that there are while that is None."""

    @classmethod
    def parse(cls, name: str) -> LeaseTerms | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        first_step = None if match[6] is None else int(match[6])
        held, passed = Folder.parse(match[4]), Folder.parse(match[5])
        return cls(match[1], int(match[2]), int(match[3]), held, passed, first_step, bool(match[7]))

    @property
    def key(self) -> str:
        held, passed = (folder.name if folder else "none" for folder in (self.held, self.passed))
        first = "all" if self.is_for_all else "none" if self.first_step is None else self.first_step
        return f"{MARKS}/lease.{self.reader}.{self.serial}.{self.expires}.{held}.{passed}.{first}.json"

    @property
    def has_run_out(self) -> bool:
        return self.expires < time.time()

    def awaits(self, folder: Folder) -> bool:
        if self.first_step is None or folder.step < self.first_step:
            return False
        return self.passed is None or _in_time(folder) > _in_time(self.passed)

    def covers(self, folder: Folder) -> bool:
        return self.is_for_all and (self.passed is None or _in_time(folder) <= _in_time(self.passed))


def _in_time(folder: Folder) -> tuple[int, int]:
    return folder.attempt, folder.step


def in_force(leases: Iterable[LeaseTerms]) -> list[LeaseTerms]:
    newest = {each.reader: each for each in sorted(leases, key=lambda each: each.serial)}
    return [each for each in newest.values() if not each.has_run_out]


def remove_expired(store: Store, leases: Iterable[LeaseTerms]) -> None:
    for lease in leases:
        if lease.has_run_out:
            store.delete(lease.key)


def spared(leases: Iterable[LeaseTerms], line: Sequence[Folder], *, is_full: bool = False) -> dict[Folder, str]:
    """The checkpoints that stay for their readers, and why.

    On a disk that `is_full`, the job's next checkpoint matters more than what a reader has yet to come to.
    """
    reasons: dict[Folder, str] = {}
    current = in_force(leases)
    for lease in () if is_full else current:
        reasons |= dict.fromkeys(sorted(filter(lease.awaits, line))[:MOST_AWAITED], AWAITED)
        reasons |= dict.fromkeys(filter(lease.covers, line), HELD)
    return reasons | {lease.held: HELD for lease in current if lease.held}


class Lease:
    """Renewed by a thread until `close`. Where the run cannot be written, it does nothing."""

    def __init__(
        self,
        store: Store,
        first_step: int | None,
        *,
        held: Folder | None = None,
        is_for_all: bool = False,
        after_s: float = 0.0,
    ) -> None:
        """A follower gives `first_step`. With `after_s`, nothing is written unless the lease lasts that long."""
        self._store, self._process = store, os.getpid()
        self._terms = LeaseTerms(secrets.token_hex(8), 0, 0, held, held, first_step, is_for_all)
        self._keys: list[str] = []
        self._lock, self._closed, self._has_warned = threading.Lock(), threading.Event(), False
        try:
            if not after_s:
                self._renew()
            threading.Thread(target=self._keep_alive, args=[after_s], name="waypost-lease", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down, and the read can do without renewals.
            pass
        except BaseException:
            self.close()
            raise

    def hold(self, folder: Folder | None) -> None:
        """From now on, in place of the last. Look whether it is still there afterwards."""
        with self._lock:
            passed = max(filter(None, [self._terms.passed, folder]), key=_in_time, default=None)
            self._terms = self._terms._replace(held=folder, passed=passed)
        self._renew()

    def end_at(self, newest: Folder) -> None:
        """For a lease on all: what is saved after `newest` is not wanted."""
        with self._lock:
            self._terms = self._terms._replace(passed=newest)
        self._renew()

    def close(self) -> None:
        if os.getpid() != self._process:  # A loader's forked worker must not give up its parent's lease.
            return
        self._closed.set()
        with self._lock, suppress(StorageError):
            while self._keys:
                self._delete(self._keys.pop(0))

    def _keep_alive(self, after_s: float) -> None:
        pause = after_s or LEASE_SECONDS / 4
        while not self._closed.wait(pause):
            self._renew()
            pause = LEASE_SECONDS / 4

    def _renew(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._terms = self._terms._replace(serial=self._terms.serial + 1, expires=int(time.time() + LEASE_SECONDS))
            try:
                if self._write(self._terms.key, sealed.seal(sealed.Sealed(**sealed.current(["lease"])))):
                    self._keys.append(self._terms.key)
                # The one before stays, or a listing that is under way could miss both.
                while len(self._keys) > 2:
                    self._delete(self._keys.pop(0))
            except StorageError as error:
                if not self._has_warned:
                    # Loading from a run that one may only read is everyday work. Only a follower expects a live job.
                    level = logging.DEBUG if self._terms.first_step is None else logging.WARNING
                    log.log(level, "Reading without a lease, so retention may delete what is being read. %s", error)
                self._has_warned = True

    def _write(self, key: str, data: bytes) -> bool:
        if path := self._path(key):
            with suppress(OSError), open(path, "xb", buffering=0) as file:
                with suppress(OSError):  # On a full disk the name still counts.
                    file.write(data)
                return True
        # A folder that merely holds a downloaded checkpoint is the user's, and gets no files of ours.
        if self._terms.first_step is None and not self._keys and not self._store.list(ATTEMPTS).files:
            return False
        self._store.write(key, [memoryview(data)], len(data))
        return True

    def _delete(self, key: str) -> None:
        if path := self._path(key):
            with suppress(OSError):
                os.unlink(path)
        else:
            self._store.delete(key)

    def _path(self, key: str) -> str | None:
        """A lease need not outlast a power cut, so in a plain folder it is written without the store's syncs."""
        is_plain = type(self._store) is LocalStore and os.path.isabs(self._store.url)
        return os.path.join(self._store.url, key) if is_plain else None
