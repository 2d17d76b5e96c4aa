"""The `Store` protocol's promises, kept over requests that can fail in any way."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from waypost.errors import StorageError
from waypost.storage.base import Listing, ReadHints
from waypost.storage.remote.chunks import Chunks
from waypost.storage.remote.faults import Exists, Missing, RequestFault, Unsupported, log, passing, retrying

T = TypeVar("T")

_HEAD_BYTES = 64 << 10
_SETTLE_SECONDS = (0.25, 5.0)


@dataclass(frozen=True)
class Version:
    """Tells a file from one that replaced it."""

    size: int
    tag: str | None


class Driver(Protocol):
    """Requests to one bucket, each made once. Any failure is a `RequestFault`. Paths start at the bucket."""

    retry_seconds: float
    create_only: bool | None
    """Whether the server turns down a create-only write to an existing file; None until it has been seen."""

    def get(self, path: str, start: int, end: int, known: Version | None) -> tuple[Version, Iterable[memoryview]]:
        """A file's version, and what it has of a range. `known` is what an earlier call found."""

    def put(self, path: str, data: bytes, *, create_only: bool) -> None: ...

    def upload(self, path: str, chunks: Chunks) -> None: ...

    def list(self, path: str) -> Listing: ...

    def delete(self, path: str) -> None: ...


def parse_url(url: str) -> tuple[str, str, str]:
    """The scheme, the bucket and the path, which is taken literally, as the `aws` CLI takes it."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    # These errors do not repeat the URL, as what is wrong with it may be a secret.
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in path:
        raise ValueError(
            f"A location has the form {scheme}://{'profile' if scheme == 'msc' else 'bucket'}/path. "
            "Give keys, tokens and the endpoint in storage_options or the environment, not in the URL."
        )
    parts = [part for part in path.split("/") if part]
    if {".", ".."} & set(parts) or re.search(r"[\x00-\x1f\x7f]", path):
        raise ValueError(f'A {scheme}:// location cannot hold ".", ".." or control characters. Give the plain path.')
    return scheme, bucket, "/".join(parts)


def confirm_missing(driver: Driver, path: str) -> RequestFault:
    """Judge a "not found" that does not say what is missing: the file, the bucket, or a gateway's route."""
    folder, _, name = path.rpartition("/")
    if name in driver.list(folder).files:
        return passing("the server lists the file but does not find it")
    return Missing("the file does not exist")


def _short(count: int, wanted: int) -> RequestFault:
    return passing(f"the reply held {count} bytes instead of {wanted}")


def _head(driver: Driver, path: str, max_bytes: int) -> tuple[Version, bytes]:
    end = min(max(1, max_bytes), 1 << 62)  # HTTP has no empty range.
    version, pieces = driver.get(path, 0, end, None)
    data = b"".join(pieces)
    if len(data) != (wanted := min(version.size, end)):
        raise _short(len(data), wanted)
    return version, data[:max_bytes]


def _scatter(pieces: Iterable[memoryview], buffers: Sequence[memoryview], wanted: int) -> None:
    targets = iter(buffers)
    target = memoryview(b"")
    total = 0
    for piece in pieces:
        total += len(piece)
        if total > wanted:
            break
        while piece:
            while not target:
                target = next(targets)
            count = min(len(piece), len(target))
            target[:count] = piece[:count]
            target, piece = target[count:], piece[count:]
    if total != wanted:
        raise _short(total, wanted)


class _RemoteBlob:
    """Makes no request until it is used."""

    def __init__(self, driver: Driver, path: str, url: str) -> None:
        self._driver = driver
        self._path = path
        self._url = url
        self._version: Version | None = None
        self._start = b""

    def _retrying(self, request: Callable[[], T]) -> T:
        return retrying("read", self._url, self._driver.retry_seconds, request)

    @property
    def size(self) -> int:
        if self._version is None:
            # The request that finds the size also brings the start of the file, which is read next.
            self._version, self._start = self._retrying(lambda: _head(self._driver, self._path, _HEAD_BYTES))
        return self._version.size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        end = offset + sum(map(len, buffers))
        if self._version is not None:
            end = min(end, self._version.size)
        if end <= offset:
            return 0
        if end <= len(start := self._start):
            _scatter([memoryview(start)[offset:end]], buffers, end - offset)
            return end - offset
        return self._retrying(lambda: self._fetch(offset, end, buffers))

    def _fetch(self, offset: int, end: int, buffers: Sequence[memoryview]) -> int:
        try:
            version, pieces = self._driver.get(self._path, offset, end, self._version)
        except RequestFault as fault:
            if self._version is not None or fault.tries is not None or not offset:
                raise
            # Some servers answer nonsense to a range that starts right at the end of the file.
            self._version = _head(self._driver, self._path, 1)[0]
            if offset < self._version.size:
                raise
            return 0
        self._version = self._version or version
        if version != self._version:
            raise RequestFault("the file was replaced while it was being read", "Open it again.")
        count = max(0, min(end, version.size) - offset)
        _scatter(pieces, buffers, count)
        return count

    def close(self) -> None:
        self._start = b""


class _Creation:
    """One call of `create`. Each try starts by doubting what the tries before it achieved."""

    def __init__(self, driver: Driver, path: str, data: bytes, url: str) -> None:
        self._driver = driver
        self._path = path
        self._data = data
        self._url = url
        self.sent = False

    def holds_data(self) -> bool | None:
        """Whether the file holds our data; None if there is no file."""
        try:
            return _head(self._driver, self._path, len(self._data) + 1)[1] == self._data
        except Missing:
            return None

    def _read_back(self) -> bool:
        if (ours := self.holds_data()) is None:
            raise passing("the file was reported to exist but cannot be read")
        return ours

    def _put(self, *, create_only: bool) -> None:
        self.sent = True
        self._driver.put(self._path, self._data, create_only=create_only)

    def _distrust(self) -> None:
        self._driver.create_only = False
        log.warning(
            "The server of %s has no create-only writes. Waypost reads before and after writing instead, "
            "which can miss a second job that starts on the same run at the same moment.",
            self._url,
        )

    def attempt(self) -> bool:
        driver, began = self._driver, time.monotonic()
        if not driver.create_only and (ours := self.holds_data()) is not None:
            return ours
        if driver.create_only is False:
            self._put(create_only=False)
        else:
            try:
                self._put(create_only=True)
                if driver.create_only:
                    return True
                # Some servers ignore the condition. One that heeds it turns down a repeat.
                self._put(create_only=True)
            except Exists:
                driver.create_only = True
                return self._read_back()  # It may be ours, from a try whose reply was lost.
            except Unsupported:
                self._distrust()
                return self.attempt()
            self._distrust()
        # A rival that also saw no file is writing now. Once its write has landed, both read the same winner.
        least, most = _SETTLE_SECONDS
        time.sleep(min(most, max(least, 2 * (time.monotonic() - began))))
        return self._read_back()


class RemoteStore:
    """The files under one prefix of a bucket."""

    # A load holds one request's bytes for each thread, or twice that where it reads through gaps.
    hints = ReadHints(request_bytes=8 << 20, gap_bytes=1 << 20, parallel=8)

    def __init__(self, driver: Driver, url: str) -> None:
        scheme, bucket, self._prefix = parse_url(url)
        self.url = f"{scheme}://{bucket}/{self._prefix}".rstrip("/")
        self._driver = driver

    @property
    def has_create_only(self) -> bool:
        """Whether the server itself has been seen to refuse an overwrite."""
        return bool(self._driver.create_only)

    def _path(self, key: str) -> str:
        return "/".join(filter(None, f"{self._prefix}/{key}".split("/")))

    def _url(self, key: str) -> str:
        return f"{self.url}/{key}".rstrip("/")

    def _retrying(self, action: str, key: str, request: Callable[[str], T]) -> T:
        return retrying(action, self._url(key), self._driver.retry_seconds, lambda: request(self._path(key)))

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        body = Chunks(chunks, size)

        def attempt(path: str) -> None:
            try:
                return self._driver.upload(path, body)
            except RequestFault as caught:
                fault = caught
            body.raise_if_failed()
            again = RequestFault(fault.reason, fault.remedy, tries=fault.tries if body.can_restart else 1)
            again.is_outage = fault.is_outage
            raise again

        self._retrying("write", key, attempt)

    def create(self, key: str, data: bytes) -> bool:
        creation = _Creation(self._driver, self._path(key), data, self._url(key))
        try:
            return self._retrying("write", key, lambda _: creation.attempt())
        except StorageError as error:
            if not creation.sent:
                raise
            failure = error
        try:
            ours = creation.holds_data()  # The last try may have landed.
        except RequestFault:
            ours, failure.may_be_written = None, True
            failure.args = (f"{failure} The file may have been written all the same.",)
        if ours is None:
            raise failure
        return ours

    def read(self, key: str, max_bytes: int) -> bytes:
        return self._retrying("read", key, lambda path: _head(self._driver, path, max_bytes))[1]

    def open(self, key: str) -> _RemoteBlob:
        return _RemoteBlob(self._driver, self._path(key), self._url(key))

    def list(self, folder: str) -> Listing:
        return self._retrying("list", folder, self._driver.list)

    def delete(self, key: str) -> None:
        def attempt(path: str) -> None:
            with suppress(Missing):
                self._driver.delete(path)

        self._retrying("delete", key, attempt)

    def replace(self, key: str, data: bytes) -> None:
        self.write(key, [memoryview(data)], len(data))  # An object appears whole or not at all.

    def remove_folder(self, folder: str) -> None:
        """A folder is only a prefix, and is gone with its last file; but not on Azure with a hierarchical namespace."""
        if folder and self.url.startswith("az:"):
            with suppress(StorageError):
                if self.list(folder) == Listing():
                    self.delete(folder)
