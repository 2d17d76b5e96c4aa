"""What Waypost needs from a place that holds bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True)
class Listing:
    """The names directly inside a folder."""

    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReadHints:
    """How a store likes to be read."""

    request_bytes: int
    """The size of one read."""
    gap_bytes: int
    """Reading this many unwanted bytes costs less than starting another read."""
    parallel: int
    """How many reads to keep in flight."""


class Blob(Protocol):
    """One stored file, open for reading. Several threads may read at once."""

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill `buffers`, one after another, with the bytes from `offset` on.

        Returns the number of bytes read, which falls short only at the end of the file.
        """

    def close(self) -> None: ...


@runtime_checkable
class CachedBlob(Protocol):
    """A `Blob` whose reads pass through the page cache."""

    def bypass_cache(self, start: int, stop: int) -> ReadHints | None:
        """These bytes will be read once. If that is quicker without the cache, returns how to read them now."""


@runtime_checkable
class Replacing(Protocol):
    """A `Store` in which checkpoints can be thinned."""

    def replace(self, key: str, data: bytes) -> None:
        """Swap a small file for another, durably. Whatever happens, readers find the one or the other, whole."""


class Readable(Protocol):
    """The part of a `Store` that reading a known file takes."""

    @property
    def url(self) -> str:
        """The root, as a location that opens it again, without secrets or a trailing slash."""

    @property
    def hints(self) -> ReadHints: ...

    def read(self, key: str, max_bytes: int) -> bytes:
        """The start of a file: all of it, or its first `max_bytes`."""

    def open(self, key: str) -> Blob:
        """A missing file raises `NotFoundError` here, or when the blob is first used."""


class Store(Readable, Protocol):
    """Files under one root. Keys are relative paths with `/` between their parts.

    A missing file raises `NotFoundError`. Every other failure raises `StorageError`: callers take
    the first as damage or as an empty run, so an outage must never look like it. Any thread may call.
    """

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        """Store `size` bytes under `key`, replacing what is there. They are durable on return.

        `chunks` is consumed once, in order, and each chunk stays valid until the call returns.
        A writer that is killed may leave a partial file.
        """

    def create(self, key: str, data: bytes) -> bool:
        """Store a small file durably, unless `key` exists. Returns whether it now holds `data`.

        Where the store allows, the file appears whole or not at all, and of two racing callers one wins.
        """

    def list(self, folder: str) -> Listing:
        """What is directly inside `folder` ("" is the root). A missing folder is empty."""

    def delete(self, key: str) -> None:
        """Remove a file durably. A missing file is no error."""

    def remove_folder(self, folder: str) -> None:
        """Remove `folder` if it holds nothing but this store's own temporary files."""
