"""The driver for S3, GCS and Azure, through obstore."""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from waypost.storage.base import Listing
from waypost.storage.remote import aws, faults, gcs
from waypost.storage.remote.afterlife import Afterlife, find_afterlife
from waypost.storage.remote.chunks import Chunks
from waypost.storage.remote.diagnosis import ChecksumWanted, PastTheEnd, Rejected, Unexplained404, WrongRegion, diagnose
from waypost.storage.remote.faults import Missing, RequestFault, passing
from waypost.storage.remote.settings import (
    BucketSettings,
    cloud_environment,
    common_settings,
    configure_azure,
)
from waypost.storage.remote.store import RemoteStore, Version, confirm_missing, parse_url

_MIB = 1 << 20
_PART_BYTES = 8 * _MIB
_MAX_PARTS = 10_000
_WINDOW_BYTES = 64 * _MIB
_PIECE_BYTES = 256 << 10  # Stays in cache on its way to the caller, and is too small for malloc to map anew.
_MAX_DRIVERS = 32
_SIGNATURE_LASTS_S = 240  # obstore repeats a part without signing it anew.
_UPLOAD_MARK = "waypostupload"
_CLOUDS: dict[str, tuple[Any, Any]] = {
    "s3": (S3Store, aws.configure_s3),
    "gs": (GCSStore, gcs.configure_gcs),
    "az": (AzureStore, configure_azure),
}


def part_bytes(size: int) -> int:
    """The size of every part but the last: whole MiB, and enough to keep within S3's 10,000 parts."""
    return max(_PART_BYTES, -(-size // (_MAX_PARTS * _MIB)) * _MIB)


class BucketDriver:
    """Shared by the stores of one bucket, so that they share connections, credentials and its region."""

    def __init__(self, settings: BucketSettings) -> None:
        self.retry_seconds = settings.deadline_seconds
        self.create_only: bool | None = None
        self._settings = settings
        self._reached = self._has_written = False
        self._lock = threading.Lock()
        # Built now, so that a bad option is refused early.
        self._clients = {0: self._build(0)}

    def _build(self, windows: int) -> Any:
        """A client for single requests (0), or for uploads with `windows` times the usual bytes in flight."""
        settings = self._settings
        # obstore's clock for a silent server also runs while a request's body is being sent.
        stall = timedelta(seconds=settings.stall_seconds * max(1, windows))
        options: dict[str, Any] = {"read_timeout": stall, "timeout": 20 * stall} | settings.client_options
        # Single requests are repeated by the store. The parts of an upload are out of its reach.
        retries = {
            "max_retries": 10_000 if windows else 0,
            "retry_timeout": timedelta(seconds=min(self.retry_seconds, _SIGNATURE_LASTS_S)),
            "backoff": {
                "init_backoff": timedelta(seconds=faults.FIRST_PAUSE_SECONDS),
                "max_backoff": timedelta(seconds=min(faults.LONGEST_PAUSE_SECONDS, max(0.2, self.retry_seconds / 4))),
                "base": 2,
            },
        }
        try:
            if settings.ca_bundle and not (settings.endpoint or "").startswith("http:"):
                with open(settings.ca_bundle, "rb") as bundle:
                    options.setdefault("root_certificate", bundle.read())
            return _CLOUDS[settings.scheme][0](
                settings.bucket,
                config=settings.config,
                client_options=options,
                retry_config=retries,
                credential_provider=settings.credential_provider,
            )
        except (BaseError, ValueError, TypeError, OSError) as error:
            problem = settings.scrub(str(error).partition("\n")[0]).rstrip(".")
        raise ValueError(
            f"The settings for {settings.scheme}://{settings.bucket} are not valid: {problem}. "
            "Correct storage_options or the environment."
        )

    @contextmanager
    def _client(self, windows: int = 0) -> Iterator[Any]:
        faults.refuse_after_fork()
        region, checksum = map(self._settings.config.get, ("region", "checksum_algorithm"))
        if isinstance(credentials := self._settings.credential_provider, aws.AwsCredentials | gcs.GcsCredentials):
            credentials()  # Here its faults keep their words, which they lose on the way through obstore.
        with self._lock:
            client = self._clients.get(windows) or self._build(windows)
            self._clients[windows] = client
        try:
            yield client
        except (BaseError, FileNotFoundError, NotImplementedError) as error:
            fault = diagnose(error, self._settings, reached=self._reached)
            if fault.tries is None and re.search(r"after \d+ retries", str(error)) and "NoSuchUpload" not in str(error):
                fault.tries = 1  # obstore has used up the deadline.
        else:
            self._reached = True
            return
        if isinstance(fault, WrongRegion):
            fault = self._follow_region(region, fault.region)
        elif isinstance(fault, ChecksumWanted) and self._settings.scheme == "s3" and not checksum:
            with self._lock:  # Not from the start, since it takes a pass of SHA-256 over every byte.
                self._settings.config["checksum_algorithm"] = "SHA256"
                self._clients = {}
            fault = passing(fault.reason)
        elif isinstance(fault, Rejected):
            if isinstance(credentials, aws.AwsCredentials):
                credentials.forget()
            self._clients = {}  # Each holds on to the credentials it was given.
        self._reached |= isinstance(fault, Missing)
        raise fault

    def _follow_region(self, tried: str | None, actual: str | None) -> RequestFault:
        settings = self._settings
        actual = actual or (aws.ask_region(settings) if settings.scheme == "s3" else None)
        if not actual or actual == tried or not re.fullmatch(r"[\w-]+", actual):
            remedy = 'Set AWS_REGION or storage_options["region"] to its region, and check the endpoint.'
            return RequestFault(f"the bucket {settings.bucket!r} is not in the region {tried}", remedy, tries=2)
        reason = f"the bucket {settings.bucket!r} is in the region {actual}, not {tried}"
        if settings.region_is_fixed:
            return RequestFault(reason, f'Set storage_options["region"] to "{actual}", or leave it out.')
        with self._lock:
            settings.config["region"] = actual
            self._clients = {}
        return passing(reason, "Check the endpoint")

    @contextmanager
    def _file_client(self, path: str) -> Iterator[Any]:
        try:
            with self._client() as client:
                yield client
        except Unexplained404:
            raise confirm_missing(self, path) from None

    def get(self, path: str, start: int, end: int, known: Version | None) -> tuple[Version, Iterable[memoryview]]:
        with suppress(PastTheEnd), self._file_client(path) as client:
            reply = client.get(path, options={"range": (start, end)})
            return Version(reply.meta["size"], reply.meta["e_tag"]), self._body(reply)
        with self._file_client(path) as client:  # The file is empty, or ends before the range.
            meta = client.head(path)
            return Version(meta["size"], meta["e_tag"]), ()

    def _body(self, reply: Any) -> Iterator[memoryview]:
        try:
            for piece in reply.stream(_PIECE_BYTES):
                yield memoryview(piece)
        except BaseError as error:
            raise diagnose(error, self._settings, reached=True) from None

    def put(self, path: str, data: bytes, *, create_only: bool) -> None:
        with self._client() as client:
            client.put(path, data, mode="create" if create_only else "overwrite", use_multipart=False)
        self._has_written = True

    def upload(self, path: str, chunks: Chunks) -> None:
        part = part_bytes(chunks.size)
        if chunks.size <= part:
            return self.put(path, b"".join(chunks), create_only=False)
        if not self._reached:
            # obstore would retry a wrong address silently, until the deadline.
            with suppress(Missing, Rejected):
                self.get(path, 0, 1, None)
        parts_in_flight = max(2, _WINDOW_BYTES // part)
        mark = secrets.token_hex(16)
        windows = -(-parts_in_flight * part // _WINDOW_BYTES)
        if not self._has_written:  # Only the answer to a part shows that the bucket wants checksums.
            chunks.keep_until_answered(parts_in_flight * part)
        try:
            with self._client(windows) as client:
                client.put(
                    path,
                    iter(chunks),
                    attributes={_UPLOAD_MARK: mark},
                    use_multipart=True,
                    chunk_size=part,
                    max_concurrency=parts_in_flight,
                )
        except RequestFault:
            # When the reply to its last request is lost, a finished upload looks like one that never began.
            if not (chunks.exhausted and self._bears_mark(path, mark)):
                raise
        self._has_written = True
        return None

    def _bears_mark(self, path: str, mark: str) -> bool:
        for _ in range(3):
            try:
                with self._client() as client:
                    return bool(client.get(path, options={"head": True}).attributes.get(_UPLOAD_MARK) == mark)
            except RequestFault as fault:
                if fault.tries is not None:
                    break
        return False

    def list(self, path: str) -> Listing:
        with self._client() as client:
            found = client.list_with_delimiter(path or None)
        start = len(path) + 1 if path else 0
        # Consoles and mounts mark a folder with an empty object of the folder's own name.
        files = sorted(filter(None, (meta["path"][start:] for meta in found["objects"])))
        folders = sorted(filter(None, (prefix[start:] for prefix in found["common_prefixes"])))
        if not files and not folders:
            self._check_server(path)
        return Listing(tuple(files), tuple(folders))

    def _check_server(self, path: str) -> None:
        """obstore takes any web page, such as a gateway's notice of an outage, for an empty listing."""
        with suppress(Missing, Unexplained404, Rejected), self._client() as client:
            client.get(f"{path}/.waypost-absent".lstrip("/"), options={"range": (0, 1)})

    def delete(self, path: str) -> None:
        with self._file_client(path) as client:
            client.delete(path)

    def afterlife(self, path: str) -> Afterlife:
        """What will become of the file at `path` once it is deleted."""
        with self._file_client(path) as client:
            version = client.head(path)["version"]
        return find_afterlife(self._settings, path, version)


class BucketStore(RemoteStore):
    _driver: BucketDriver

    def afterlife(self, key: str) -> Afterlife:
        return self._retrying("read", key, self._driver.afterlife)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(inner)) for name, inner in value.items())
    return value if isinstance(value, Hashable) else id(value)


# No lock, which a fork could leave held. A race costs one spare driver.
_drivers: dict[Hashable, BucketDriver] = {}


def open_bucket(url: str, options: Mapping[str, Any]) -> BucketStore:
    scheme, bucket, _ = parse_url(url)
    settings = common_settings(scheme, bucket, options)
    _CLOUDS[scheme][1](settings)
    key = (scheme, bucket, *map(_frozen, (options, settings.config, cloud_environment())))
    driver = _drivers.pop(key, None) or BucketDriver(settings)
    _drivers[key] = driver
    for oldest in list(_drivers)[:-_MAX_DRIVERS]:
        _drivers.pop(oldest, None)
    return BucketStore(driver, url)
