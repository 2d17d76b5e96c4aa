"""The memory through which a node's launcher, supervisors and trainers talk.

It is one unnamed file, which the launcher holds open. So no cleaner of temporary files can remove it, and no full disk
can refuse a write. Each value has a place of its own and a checksum, so that no process ever waits for a lock.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import struct
import time
import weakref
from typing import Self, TypeVar

import msgspec
import xxhash

T = TypeVar("T")

_NAMES = (
    *("settings", "ending", "heartbeat", "history", "reached", "incidents", "loss", "signals_seen", "runs", "opened"),
    *("raised", "stepped", "collectives", "stops_by_default", "is_final", "trainer", "identities", "checkpoint_path"),
    *("uses_waypost", "script_start", "imports", "stale_import", "compile_caches", "has_replicas"),
    *("turn", "turn_ended", "preload_read", "spares", "regroups_by_plan", "is_leaving"),
    "stream",  # Last, since it has all the room that is left.
)
_VALUE_BYTES, _BOX_BYTES = 512 << 10, 32 << 20  # Pages that are never written take no memory.
_HEAD = struct.Struct("QI")
_CLOSE_ON_EXEC = 1


class Mailbox:
    """One of the boxes in that file: the node's, or a rank's. `address` opens it in any process of the job."""

    def __init__(self, address: str) -> None:
        """Raises `OSError` if the launcher has gone."""
        self.address = address
        self._path, self._name, number = address.split(" ")
        self._start = int(number) * _BOX_BYTES
        self._fd = self._open()
        weakref.finalize(self, os.close, self._fd).atexit = False

    @classmethod
    def create(cls) -> Self:
        """The first box of a new file, which lasts as long as this process."""
        name = f"waypost-run-{secrets.token_hex(8)}"
        # Through libc, since conda's builds of Python lack os.memfd_create.
        if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(f"/proc/{os.readlink('/proc/self')}/fd/{fd} {name} 0")

    def _open(self) -> int:
        if self._name not in os.readlink(self._path):  # Another process has got the launcher's id.
            raise FileNotFoundError(self._path)
        return os.open(self._path, os.O_RDWR)

    def address_of(self, number: int) -> str:
        return f"{self._path} {self._name} {number}"

    def count(self) -> int:
        """How many boxes the file has."""
        return -(-os.fstat(self._fd).st_size // _BOX_BYTES)

    def _place(self, name: str) -> int:
        return self._start + _NAMES.index(name) * _VALUE_BYTES

    def put(self, name: str, value: object) -> None:
        data = msgspec.json.encode(value)
        if _HEAD.size + len(data) <= _VALUE_BYTES:
            os.pwrite(self._fd, _HEAD.pack(xxhash.xxh3_64_intdigest(data), len(data)) + data, self._place(name))

    def get(self, name: str, kind: type[T]) -> T | None:
        place = self._place(name)
        for _ in range(10):  # Another process may be in the middle of a write.
            checksum, size = _HEAD.unpack(os.pread(self._fd, _HEAD.size, place).ljust(_HEAD.size, b"\0"))
            if not size:
                break
            data = os.pread(self._fd, min(size, _VALUE_BYTES), place + _HEAD.size)
            if xxhash.xxh3_64_intdigest(data) == checksum:
                return msgspec.json.decode(data, type=kind)
            time.sleep(0.001)
        return None

    def delete(self, name: str) -> None:
        os.pwrite(self._fd, bytes(_HEAD.size), self._place(name))

    def map(self, name: str, size_bytes: int) -> mmap.mmap:
        """For a value that changes too often for `put`. It begins as zeros."""
        os.posix_fallocate(self._fd, self._place(name), size_bytes)
        return mmap.mmap(self._fd, size_bytes, offset=self._place(name))

    def open_stream(self) -> int:
        """A descriptor to which a signal's handler can write. No byte that it writes may be zero."""
        os.lseek(fd := self._open(), self._place("stream"), os.SEEK_SET)
        return fd

    def stream(self) -> bytes:
        data = b""
        while True:
            part = os.pread(self._fd, mmap.PAGESIZE, self._place("stream") + len(data)).partition(b"\0")[0]
            data += part
            if len(part) < mmap.PAGESIZE:
                return data

    def clear_stream(self) -> None:
        os.pwrite(self._fd, bytes(len(self.stream())), self._place("stream"))
