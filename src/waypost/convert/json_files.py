"""JSON files that other programs wrote, and that people may have edited."""

from __future__ import annotations

import json
from typing import Any, TypeVar

import msgspec

from waypost.errors import CorruptError
from waypost.format import sealed
from waypost.storage.base import Store

T = TypeVar("T")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            raise ValueError(f"it gives two values for {name!r}")
    return found


def parse_json(data: bytes, kind: type[T], url: str) -> T:
    try:
        # From bytes, so that the byte order marks and UTF-16 of Windows editors are understood.
        return msgspec.convert(json.loads(data, object_pairs_hook=_without_repeats), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise CorruptError(f"{url} is truncated or malformed: {error}. Fetch or write it again.") from None


def read_json(store: Store, key: str, kind: type[T]) -> T:
    return parse_json(sealed.fetch(store, key), kind, f"{store.url}/{key}")
