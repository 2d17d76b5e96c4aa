"""JSON files that other programs wrote, and that people may have edited."""

from __future__ import annotations

import json
from typing import Any, TypeVar

import msgspec

from waypost.errors import CorruptError
from waypost.format import sealed
from waypost.storage.base import Store

T = TypeVar("T")


def parse_json(data: bytes, kind: type[T], url: str, **options: Any) -> T:
    try:
        return msgspec.convert(json.loads(data, **options), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise CorruptError.of_file(url, f"is truncated or malformed: {error}", "Fetch or write it again.") from None


def read_json(store: Store, key: str, kind: type[T], **options: Any) -> T:
    return parse_json(sealed.fetch(store, key), kind, f"{store.url}/{key}", **options)
