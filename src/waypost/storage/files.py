"""Single files: on any backend as Python file objects, and their room on a local filesystem."""

from __future__ import annotations

import io
import os
import tempfile
from contextlib import suppress
from typing import IO, Any

from waypost.errors import AlreadyExistsError, NotFoundError
from waypost.storage.base import Blob, Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.storage.replacing import NewFile, replace_files
from waypost.storage.room import reserve_blocks

_SPOOL_BYTES = 64 << 20
_CHUNK_BYTES = 8 << 20
_READ_AHEAD_BYTES = 1 << 20


class _Reader(io.RawIOBase):
    def __init__(self, blob: Blob, name: str, request_bytes: int) -> None:
        self.name = name
        self._blob = blob
        self._request_bytes = request_bytes
        self._position = 0
        self._size = blob.size  # Now, so that a missing file is reported by `open`.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"Cannot seek before the start of {self.name}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self._blob.read_into(self._position, [memoryview(buffer).cast("B")[: self._request_bytes]])
        self._position += count
        return count

    def readall(self) -> bytes:
        # The inherited method would make a request for every 8 KiB.
        data = memoryview(bytearray(max(0, self._size - self._position)))
        filled = 0
        while filled < len(data) and (count := self.readinto(data[filled:])):
            filled += count
        return bytes(data[:filled])

    def close(self) -> None:
        self._blob.close()
        super().close()


class _Writer(io.BufferedIOBase):
    """Gathers a file, whose size a store needs to know, and stores it on `close`."""

    def __init__(self, store: Store, key: str, *, exclusive: bool) -> None:
        self.name = f"{store.url}/{key}"
        self._store = store
        self._key = key
        self._exclusive = exclusive
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._spool.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        self._spool.truncate(size)
        return size

    def write(self, data: Any) -> int:
        return self._spool.write(data)

    def discard(self) -> None:
        self._spool.close()
        super().close()

    def close(self) -> None:
        if self.closed:
            return
        try:
            size = self._spool.seek(0, io.SEEK_END)
            self._spool.seek(0)
            if not self._exclusive:
                chunks = iter(lambda: self._spool.read(_CHUNK_BYTES), b"")
                replace_files(self._store, [NewFile(self._key, size, map(memoryview, chunks))], [self._key])
            elif not self._store.create(self._key, self._spool.read()):
                raise _exists(self.name)
        finally:
            self.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()


class _TextWriter(io.TextIOWrapper):
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        elif isinstance(self.buffer, _Writer):
            self.buffer.discard()


def _exists(name: str) -> AlreadyExistsError:
    return AlreadyExistsError(f'{name} already exists. Use mode "w" to replace it.')


def open(
    url: Location,
    mode: str = "rb",
    *,
    encoding: str | None = None,
    newline: str | None = None,
    storage_options: StorageOptions | None = None,
) -> IO[Any]:
    """Open one file on any backend, to read ("r"), to replace ("w") or to create ("x"); add "b" for bytes.

    Text is UTF-8 unless `encoding` says otherwise. A written file is stored when it is closed, and not at
    all if an exception leaves its `with` block. A missing file raises `NotFoundError`.
    """
    if mode not in {action + kind for action in "rwx" for kind in ("", "t", "b")}:
        raise ValueError(f'mode={mode!r} is not supported. Give "r", "w" or "x", with "b" for bytes.')
    binary = mode.endswith("b")
    if binary and (encoding is not None or newline is not None):
        raise ValueError(f"mode={mode!r} is for bytes, and takes no encoding or newline.")
    encoding = encoding or "utf-8"
    io.TextIOWrapper(io.BytesIO(), encoding, newline=newline)  # Refuses bad ones before there is a file to store.
    open_store(url, storage_options)  # Refuses a name with a secret in it, such as a signed query.
    folder, key = split_location(url)
    if not key:
        raise ValueError(f"{folder} is not a file. Add the file's name.")
    store = open_store(folder, storage_options)
    name = f"{store.url}/{key}"
    file: Any
    if mode[0] == "r":
        reader = _Reader(store.open(key), name, store.hints.request_bytes)
        file = io.BufferedReader(reader, _READ_AHEAD_BYTES)
        return file if binary else io.TextIOWrapper(file, encoding, newline=newline)
    if mode[0] == "x":
        with suppress(NotFoundError):
            store.read(key, 1)
            raise _exists(name)
    file = _Writer(store, key, exclusive=mode[0] == "x")
    return file if binary else _TextWriter(file, encoding, newline=newline)


def allocate(fd: int, offset: int, size: int) -> None:
    """Give the file blocks for these bytes, and extend it to them. What it holds stays.

    A shortage raises `OSError` with ENOSPC. The file must be open to read and write, and nobody may be writing to it.
    """
    if reserve_blocks(fd, offset, size):
        return
    # macOS's F_PREALLOCATE only adds blocks at a file's end, and would leave the holes that `ftruncate` has made.
    stop = offset + size
    while offset < stop:
        count = min(_CHUNK_BYTES, stop - offset)
        offset += os.pwrite(fd, os.pread(fd, count, offset).ljust(count, b"\0"), offset)
