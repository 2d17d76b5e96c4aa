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
from waypost.run.names import MARKS, Folder
from waypost.storage.base import Store

log = logging.getLogger("waypost")

LEASE_SECONDS = 120
MOST_AWAITED = 8
"""How many checkpoints are spared for a follower that has yet to come to them."""
HELD, AWAITED = "in a reader's hands", "a follower has yet to come to it"

_NUMBER = "([0-9]{1,19})"
_NAME = re.compile(rf"lease\.([0-9a-f]{{16}})\.{_NUMBER}\.{_NUMBER}\.([\w-]+)\.([\w-]+)\.(?:{_NUMBER}|none)\.json")


class Terms(NamedTuple):
    reader: str
    serial: int
    expires: int
    """In seconds since 1970."""
    held: Folder | None
    passed: Folder | None
    """The furthest that the reader has come to."""
    first_step: int | None
    """It wants the checkpoints after `passed`, from this step on; with None, only `held`."""

    @classmethod
    def parse(cls, name: str) -> Terms | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        first_step = None if match[6] is None else int(match[6])
        return cls(match[1], int(match[2]), int(match[3]), Folder.parse(match[4]), Folder.parse(match[5]), first_step)

    @property
    def key(self) -> str:
        held, passed = (folder.name if folder else "none" for folder in (self.held, self.passed))
        first = "none" if self.first_step is None else self.first_step
        return f"{MARKS}/lease.{self.reader}.{self.serial}.{self.expires}.{held}.{passed}.{first}.json"

    @property
    def has_run_out(self) -> bool:
        return self.expires < time.time()

    def awaits(self, folder: Folder) -> bool:
        if self.first_step is None or folder.step < self.first_step:
            return False
        return self.passed is None or _in_time(folder) > _in_time(self.passed)


def _in_time(folder: Folder) -> tuple[int, int]:
    return folder.attempt, folder.step


def in_force(leases: Iterable[Terms]) -> list[Terms]:
    newest = {each.reader: each for each in sorted(leases, key=lambda each: each.serial)}
    return [each for each in newest.values() if not each.has_run_out]


def spared(leases: Iterable[Terms], line: Sequence[Folder], *, most_awaited: int = MOST_AWAITED) -> dict[Folder, str]:
    """The checkpoints that stay for their readers, and why."""
    reasons: dict[Folder, str] = {}
    for lease in (current := in_force(leases)):
        reasons |= dict.fromkeys(sorted(filter(lease.awaits, line))[:most_awaited], AWAITED)
    return reasons | {lease.held: HELD for lease in current if lease.held}


class Lease:
    """Renewed by a thread until `close`. Where the run cannot be written, it does nothing."""

    def __init__(self, store: Store, first_step: int | None) -> None:
        self._store, self._process = store, os.getpid()
        self._terms = Terms(secrets.token_hex(8), 0, 0, None, None, first_step)
        self._keys: list[str] = []
        self._lock, self._closed, self._has_warned = threading.Lock(), threading.Event(), False
        self._renew()
        threading.Thread(target=self._keep_alive, name="waypost-lease", daemon=True).start()

    def hold(self, folder: Folder | None) -> None:
        """From now on, in place of the last. Look whether it is still there afterwards."""
        with self._lock:
            passed = max(filter(None, [self._terms.passed, folder]), key=_in_time, default=None)
            self._terms = self._terms._replace(held=folder, passed=passed)
        self._renew()

    def close(self) -> None:
        if os.getpid() != self._process:  # A loader's forked worker must not give up its parent's lease.
            return
        self._closed.set()
        with self._lock, suppress(StorageError):
            while self._keys:
                self._store.delete(self._keys.pop(0))

    def _keep_alive(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 4):
            self._renew()

    def _renew(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._terms = self._terms._replace(serial=self._terms.serial + 1, expires=int(time.time() + LEASE_SECONDS))
            data = sealed.seal(sealed.Sealed(**sealed.current(["lease"])))
            try:
                self._store.write(self._terms.key, [memoryview(data)], len(data))
                self._keys.append(self._terms.key)
                # The one before stays, or a listing that is under way could miss both.
                while len(self._keys) > 2:
                    self._store.delete(self._keys.pop(0))
            except StorageError as error:
                if not self._has_warned:
                    log.warning("Reading without a lease, so retention may delete what is being read. %s", error)
                self._has_warned = True
