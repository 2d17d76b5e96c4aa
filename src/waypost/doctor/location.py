"""Whether the location is writable, shared and create-only, and how fast it is."""

from __future__ import annotations

import os
import random
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from waypost.doctor import billing
from waypost.doctor.checks import Check, Clinic, Problem
from waypost.errors import CheckpointError, NotFoundError, StorageError
from waypost.host import filesystem_of
from waypost.parallel import Task, each
from waypost.storage.base import CachedBlob, Store
from waypost.storage.local import LocalStore
from waypost.storage.remote.buckets import BucketStore
from waypost.storage.remote.store import RemoteStore
from waypost.units import format_bytes

_LIMIT_S, _VISIBLE_WITHIN_S, TIDY_S = 10.0, 5.0, 5.0
_UNDELETABLE = "Allow deletions, which retention needs, and remove the folder .waypost-doctor-* by hand."
_SIZES = (1 << 20, 8 << 20, 64 << 20)
_MOST_IN_ALL_BYTES, _LONG_ENOUGH_S = 4 << 30, 0.5
_UNREACHABLE = "Check that the location is mounted, or that this node can reach its server."
_NOT_SHARED = "Use a folder on a filesystem that all nodes mount at this path, or a bucket."


class Probe:
    """A folder of its own at the location, whose name no run uses."""

    def __init__(self, clinic: Clinic, store: Store) -> None:
        self._clinic, self._store, self._keys = clinic, store, set[str]()
        path = Path(store.url) if os.path.isabs(store.url) else None
        self._absent = [above for above in (path, *path.parents) if not os.path.lexists(above)] if path else []
        self._folder = f".waypost-doctor-{clinic.gather(secrets.token_hex(8), str)[0]}"
        self._data = b""
        self._seconds = 0.0

    def examine(self, state_bytes: int | None) -> None:
        check = partial(self._clinic.check, limit_s=_LIMIT_S, remedy=_UNREACHABLE)
        if check("writable", self._write):
            is_shared = check("shared", self._see_the_others)
            check("create-only", self._create_twice)
            if is_shared:
                self._time(check)
            if self._clinic.rank == 0 and isinstance(self._store, BucketStore):
                self._tell_billing(self._store, state_bytes)
            check("deletable", self._delete_files, limit_s=TIDY_S, remedy=_UNDELETABLE)

    def _key(self, name: str, rank: int) -> str:
        return f"{self._folder}/{name}-{rank}"

    def _own_key(self, name: str) -> str:
        self._keys.add(key := self._key(name, self._clinic.rank))
        return key

    def _write(self) -> str:
        try:
            self._store.create(key := self._own_key("hello"), b"hello")
        except StorageError as error:
            if not error.may_be_written:  # Deleting it would only fail in the same way.
                self._keys.clear()
            raise
        if self._store.read(key, 64) != b"hello":
            raise Problem(f"{self._store.url} gave back other bytes than were written.", "Use another location.")
        kind = filesystem_of(self._store.url) if isinstance(self._store, LocalStore) else ""
        lost = ", which is in RAM and lost with its node" if kind == "tmpfs" else ""
        return self._store.url + (f", on {kind}{lost}" if kind else "")

    def _see_the_others(self) -> str:
        rank, size, deadline = self._clinic.rank, self._clinic.size, time.monotonic() + _VISIBLE_WITHIN_S
        if size == 1:
            return "not checked on one rank; for that, start this under `waypost run` on all nodes"
        while rank:
            with suppress(NotFoundError):
                self._store.read(self._key("hello", 0), 1)
                break
            if time.monotonic() > deadline:
                raise Problem(f"{self._store.url} is not shared with rank 0, whose file is not there.", _NOT_SHARED)
            time.sleep(0.1)
        return f"all {size} ranks see the same files"

    def _create_twice(self) -> str:
        if self._clinic.rank:
            return ""
        won = self._store.create(key := self._own_key("hello"), b"again")
        if (
            won
            or self._store.read(key, 64) != b"hello"
            or (isinstance(self._store, RemoteStore) and not self._store.has_create_only)
        ):
            raise Problem(
                "The storage overwrites where it should refuse, so two jobs that start at once could both take a run.",
                "Upgrade the server, or reach it as s3://, gs:// or az://. Until then, start one job at a time.",
            )
        return "a file that exists is not overwritten"

    def _time(self, check: Callable[..., bool]) -> None:
        """With larger files for as long as that stays quick. All ranks write at once, and then read another's."""
        clinic, rates = self._clinic, ""
        for size in _SIZES:
            self._data, took = random.Random(self._folder).randbytes(1 << 20) * (size >> 20), []
            for work in (self._write_large, self._read_large):
                if not check("speed", work):
                    return
                took.append(max(clinic.gather(self._seconds, float)))
            write, read = (format_bytes(size * clinic.size / max(seconds, 1e-9)) for seconds in took)
            rates = f"{write}/s to write and {read}/s to read, in all, with {format_bytes(size)} a rank"
            if max(took) > _LONG_ENOUGH_S or 8 * size * clinic.size > _MOST_IN_ALL_BYTES:
                break
        clinic.tell(Check(name="speed", ok=True, detail=rates))

    def _write_large(self) -> str:
        began = time.monotonic()
        self._store.write(self._own_key(f"large-{len(self._data)}"), [memoryview(self._data)], len(self._data))
        self._seconds = time.monotonic() - began
        return ""

    def _read_large(self) -> str:
        other = (self._clinic.rank + max(1, self._clinic.size // 2)) % self._clinic.size
        into, began = memoryview(bytearray(len(self._data))), time.monotonic()
        with closing(self._store.open(self._key(f"large-{len(into)}", other))) as blob:
            hints = (blob.bypass_cache(0, len(into)) if isinstance(blob, CachedBlob) else None) or self._store.hints
            starts = range(0, len(into), hints.request_bytes)
            each(lambda at: blob.read_into(at, [into[at : at + hints.request_bytes]]), starts, threads=hints.parallel)
        self._seconds = time.monotonic() - began
        if into.obj != self._data:
            raise Problem(f"{self._store.url} gave back other bytes than rank {other} wrote.", "Use another location.")
        return ""

    def _tell_billing(self, store: BucketStore, state_bytes: int | None) -> None:
        found = [("the bucket did not say whether it keeps deleted checkpoints", "")]

        def ask() -> None:
            with suppress(CheckpointError):
                found.append(billing.explain(store.url, store.afterlife(self._key("hello", 0)), state_bytes))

        Task("waypost-doctor", ask, daemon=True).wait(_LIMIT_S)
        detail, remedy = found[-1]
        self._clinic.tell(Check(name="billing", ok=True, detail=detail, remedy=remedy))

    def _delete_files(self) -> str:
        for key in self._keys.copy():
            self._store.delete(key)
            self._keys.discard(key)
        return ""

    def tidy(self) -> None:
        """Of ranks that share the folders, the last to come here finds them empty."""
        with suppress(CheckpointError):
            self._delete_files()
        self._store.remove_folder(self._folder)
        for path in self._absent:
            with suppress(OSError):
                path.rmdir()
