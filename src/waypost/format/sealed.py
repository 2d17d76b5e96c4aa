"""JSON files that carry a hash of themselves: records, attempts, intents and marks."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
import xxhash

from waypost.errors import CheckpointError, CorruptError
from waypost.storage.base import Readable

VERSION = 1
FEATURES = frozenset(
    {"buffers", "ddp", "gradients", "handed_out", "inner", "instances", "metrics", "nonfinite", "parameters"}
    | {"journal", "lease", "packed", "pretrained", "reach", "score", "settings", "shared", "snapshot", "thinned"}
    | {"base", "epochs", "flat", "fork", "hooks", "megatron", "metadata", "rules", "structure", "unasked"}
    | {"files", "index", "phases", "watched"}
)
"""What `requires` may list."""
MAX_BYTES = 64 << 20
_FIRST_READ_BYTES = 4 << 20
_OPENING = b'{"checksum":"'
_BODY_START = len(_OPENING) + 32 + len(b'",')


class Sealed(msgspec.Struct, kw_only=True):
    """The fields that every version of the format keeps."""

    version: int
    requires: list[str]


S = TypeVar("S", bound=Sealed)


def current(requires: Iterable[str] = ()) -> dict[str, Any]:
    """The fields of `Sealed` as this release writes them."""
    return {"version": VERSION, "requires": sorted(requires)}


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def seconds_of(stamp: str) -> float:
    """Since 1970. One that is malformed counts as now."""
    try:
        return datetime.fromisoformat(stamp).timestamp()
    except (TypeError, ValueError, OverflowError):
        return datetime.now(UTC).timestamp()


def seconds_since(stamp: str) -> float:
    return datetime.now(UTC).timestamp() - seconds_of(stamp)


def _opening(body: bytes | memoryview) -> bytes:
    return _OPENING + xxhash.xxh3_128_hexdigest(body).encode() + b'",'


def seal(document: Sealed) -> bytes:
    body = msgspec.json.encode(document)[1:] + b"\n"
    return _opening(body) + body


def checksum_of(data: bytes) -> str:
    """The hash that the sealed file `data` carries."""
    return data[len(_OPENING) : _BODY_START - 2].decode(errors="replace")


def parse(data: bytes | memoryview | msgspec.Raw, kind: Any, url: str) -> Any:
    """`data` as JSON of type `kind`. Whatever is wrong with it becomes a `CorruptError`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise CorruptError.of_file(url, f"is malformed: {error}") from None
    except RecursionError:
        raise CorruptError.of_file(url, "is malformed: it is nested too deeply") from None


def unseal(data: bytes, kind: type[S], url: str) -> S:
    # The hash comes first, so that a flipped digit is damage and not a newer version.
    if data[:_BODY_START] != _opening(memoryview(data)[_BODY_START:]):
        raise CorruptError.of_file(url, "is damaged: it does not match its own checksum")
    head: Sealed = parse(data, Sealed, url)
    if head.version < 1:
        raise CorruptError.of_file(url, f"is malformed: there is no format version {head.version}")
    unknown = [feature for feature in head.requires if feature not in FEATURES]
    if head.version > VERSION or unknown:
        needs = f"format version {head.version}" if head.version > VERSION else ", ".join(unknown)
        raise CheckpointError(f"{url} was written by a newer Waypost (it needs {needs}). Upgrade Waypost.")
    document: S = parse(data, kind, url)
    return document


def fetch(store: Readable, key: str) -> bytes:
    """The bytes of a sealed file. One that is too large is refused without reading it."""
    data = store.read(key, _FIRST_READ_BYTES)
    if len(data) < _FIRST_READ_BYTES:
        return data
    blob = store.open(key)
    try:
        size = blob.size
    finally:
        blob.close()
    if size > MAX_BYTES:
        raise CorruptError.of_file(f"{store.url}/{key}", f"is malformed: {size} bytes is past the limit of {MAX_BYTES}")
    return store.read(key, MAX_BYTES)


def read(store: Readable, key: str, kind: type[S]) -> S:
    return unseal(fetch(store, key), kind, f"{store.url}/{key}")
