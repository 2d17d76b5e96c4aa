"""The driver for `msc://profile/path`, through NVIDIA's Multi-Storage Client."""

from __future__ import annotations

import io
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from waypost.errors import StorageError
from waypost.storage.base import Listing, Store
from waypost.storage.local import LocalStore
from waypost.storage.remote import faults
from waypost.storage.remote.chunks import Chunks
from waypost.storage.remote.faults import RequestFault, passing
from waypost.storage.remote.msc_config import fault_in_config
from waypost.storage.remote.settings import pop_seconds
from waypost.storage.remote.store import RemoteStore, Version, confirm_missing, parse_url

_EMPTY = memoryview(b"")


class _Stream(io.RawIOBase):
    """Chunks as a file. The client measures it with `seek`, reads it in order, and may start over."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._rest = iter(chunks)
        self._current = _EMPTY
        self._position = self._consumed = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._chunks.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if self._position == 0 and self._consumed:
            self._rest, self._current, self._consumed = iter(self._chunks), _EMPTY, 0
        if self._position != self._consumed:
            raise io.UnsupportedOperation("An upload is read in order.")
        # One byte past the end, so that the source finishes and its length is checked.
        left = self._chunks.size + 1 if size is None or size < 0 else size
        pieces = []
        while left and (current := self._current or next(self._rest, _EMPTY)):
            pieces.append(current[:left])
            self._current = current[left:]
            left -= len(pieces[-1])
        data = b"".join(pieces)
        self._position = self._consumed = self._consumed + len(data)
        return data


class _Exit:
    """The client uploads in parts on a thread pool, and pools stop taking work once the main thread returns.

    So the exit waits for uploads under way, and later ones go up in one request.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        self._registered = False

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._uploads = 0
        self._begun = False

    def _wait(self) -> None:
        with self._changed:
            self._begun = True
            self._changed.wait_for(lambda: not self._uploads)

    @contextmanager
    def held_off(self) -> Iterator[bool]:
        """Yields whether pools work, which they then do until the block ends."""
        with self._changed:
            try:
                if not self._registered:
                    # Hooks run newest first, so the pools' own must be there. `atexit` is too late.

                    threading._register_atexit(self._wait)  # type: ignore[attr-defined]
                    self._registered = True
            except RuntimeError:
                self._begun = True
            self._uploads += 1
            in_time = not self._begun
        try:
            yield in_time
        finally:
            with self._changed:
                self._uploads -= 1
                self._changed.notify_all()


_exit = _Exit()


def _diagnose(error: Exception, profile: str) -> RequestFault:
    """The client's messages can quote signed URLs, so only the kind of error and the status are passed on."""
    check = f"Check the profile {profile!r} in the Multi-Storage Client's configuration"
    found = re.search(r"status_code: (\d{3})", str(error))
    status = int(found[1]) if found else None
    kinds = re.findall(r"error[_ ]type: (\w+)", str(error)) or [type(error).__name__]
    said = f"status {status}" if status else kinds[0]
    if isinstance(error, FileNotFoundError):
        return RequestFault(f"the bucket of the profile {profile!r} does not exist", f"Create it. {check}.")
    if isinstance(error, PermissionError) or "Credential" in kinds[0]:
        return RequestFault(f"access was denied ({said})", f"{check}: its keys, and what they may do.")
    retryable = type(error).__name__ == "RetryableError" or (status or 0) >= 500
    if retryable or (status is None and isinstance(error, RuntimeError | ConnectionError | TimeoutError)):
        return passing(f"the request failed ({said})", f"{check}, and the network")
    return RequestFault(f"the request failed ({said})", f"{check}.")


class MscDriver:
    def __init__(self, msc: Any, profile: str, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds
        self.create_only: bool | None = False
        self._msc = msc
        self._profile = profile

    @contextmanager
    def _client(self, *, of_file: str | None = None, to_write: bool = False) -> Iterator[Any]:
        # Looked up for each request, as a forked process gets a client of its own that way.
        client = _resolve(self._msc, self._profile)
        if client._is_rust_client_enabled():
            faults.refuse_after_fork()
        if to_write and client._metadata_provider:
            reason = f"the profile {self._profile!r} has a manifest, so other ranks would not see the change"
            raise RequestFault(reason, "Use a profile without a metadata_provider.")
        try:
            yield client
        except Exception as error:
            if of_file is not None and isinstance(error, FileNotFoundError):
                raise confirm_missing(self, of_file) from None
            raise _diagnose(error, self._profile) from None

    def get(self, path: str, start: int, end: int, known: Version | None) -> tuple[Version, Iterable[memoryview]]:
        with self._client(of_file=path) as client:
            if known is None:
                info = client.info(path, strict=False)
                known = Version(info.content_length, info.etag)
            if (count := min(end, known.size) - start) <= 0:
                return known, ()
            return known, [memoryview(client.read(path, self._msc.types.Range(offset=start, size=count)))]

    def put(self, path: str, data: bytes, *, create_only: bool) -> None:
        with self._client(to_write=True) as client:
            client.write(path, data)

    def upload(self, path: str, chunks: Chunks) -> None:
        with _exit.held_off() as pools_work, self._client(to_write=True) as client:
            if pools_work:
                client.upload_file(path, _Stream(chunks))
            else:
                client.write(path, b"".join(chunks))

    def list(self, path: str) -> Listing:
        prefix = f"{path}/" if path else ""
        with self._client() as client:
            entries = [
                (e.type, e.key.removeprefix(prefix))
                for e in client.list(prefix, include_directories=True)
                if e.key.startswith(prefix)
            ]
        return Listing(
            files=tuple(sorted(name for kind, name in entries if name and kind != "directory")),
            folders=tuple(sorted(name.rstrip("/") for kind, name in entries if name and kind == "directory")),
        )

    def delete(self, path: str) -> None:
        with self._client(of_file=path, to_write=True) as client:
            client.delete(path)


def _resolve(msc: Any, profile: str) -> Any:
    try:
        return msc.resolve_storage_client(f"msc://{profile}/")[0]
    except Exception as error:
        # Its message can quote the configuration, keys included.
        unknown = re.search(r"profile.*not found", str(error), re.IGNORECASE)
        problem = "is not defined" if unknown else f"could not be opened ({type(error).__name__})"
        if fault := fault_in_config(error):
            problem = f"could not be opened: {fault}"
        if isinstance(error, ImportError):
            problem = "needs a package that is not installed, such as multi-storage-client[boto3] for S3"
    raise StorageError(
        f"The Multi-Storage Client profile {profile!r} {problem}. "
        "Check the client's configuration, and that MSC_CONFIG names it.",
        is_outage=False,
    )


def open_msc(url: str, options: Mapping[str, Any]) -> Store:
    _, profile, path = parse_url(url)
    rest = dict(options)
    retry_seconds = pop_seconds(rest, "retry_for") or faults.DEFAULT_RETRY_SECONDS
    if rest:
        raise ValueError(
            f'msc:// takes only "retry_for" in storage_options, not {sorted(rest)}. '
            "Put the other settings in the client's profile."
        )
    try:
        import multistorageclient as msc
    except ImportError as error:
        raise StorageError(
            "msc:// locations need NVIDIA's Multi-Storage Client. "
            "Install Waypost's `msc` extra, or run `pip install multi-storage-client`.",
            is_outage=False,
        ) from error
    client = _resolve(msc, profile)
    store = RemoteStore(MscDriver(msc, profile, retry_seconds), url)
    if not client._metadata_provider:
        # The client's own writes to a folder are neither synced nor create-only.
        with suppress(PermissionError):
            if folder := client.get_posix_path(path):
                return LocalStore(os.path.abspath(folder), url=store.url)
    return store
