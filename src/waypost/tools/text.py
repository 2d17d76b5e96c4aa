"""Stored names and values as text that is safe to show."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from waypost.escapes import printable as printable


def number(value: Any) -> str:
    """A metric."""
    return "" if value is None else f"{value:.5g}" if type(value) is float else str(value)


def brief(value: Any, limit: int = 100) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def settings(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a nested config, under its dotted name."""
    if isinstance(config, dict) and config:
        for name, value in config.items():
            yield from settings(value, f"{key}.{name}" if key else name)
    elif key:
        yield key, config


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_utc(stamp: str) -> str:
    return f"{stamp[:19].replace('T', ' ')} UTC"
