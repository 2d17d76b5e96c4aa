"""Sizes and lengths of time as people read and write them: "1.5 GB", "1h30m"."""

from __future__ import annotations

import re
from datetime import timedelta

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_TERM = r"\s*(\d+(?:\.\d+)?|\.\d+)\s*(ms|min|s|m|h|d)\s*"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def to_seconds(duration: str | timedelta, *, name: str) -> float:
    """The positive number of seconds in `duration`; errors call the argument `name`."""
    hint = 'Give a number and a unit (ms, s, m, h or d), as in "30s" or "1h30m", or a timedelta.'
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not isinstance(duration, str):
        raise TypeError(f"{name}={duration!r} is not a duration. {hint}")
    elif re.fullmatch(f"(?:{_TERM})+", duration):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, duration))
    else:
        raise ValueError(f"{name}={duration!r} is not a duration. {hint}")
    if seconds <= 0:
        raise ValueError(f"{name}={duration!r} must be longer than zero.")
    return seconds


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"
    large, small = ("min", "s") if seconds < 3599.5 else ("h", "min") if seconds < 2 * 86400 else ("d", "h")
    whole, rest = divmod(round(seconds / _UNITS[small]), round(_UNITS[large] / _UNITS[small]))
    return f"{whole:,} {large}" + (f" {rest} {small}" if rest else "")


def to_bytes(size: str, *, name: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b?\s*", size, re.IGNORECASE)
    if match is None:
        raise ValueError(f"{name}={size!r} is not a size. Give a number and a unit, as in 500MB or 1.5TiB.")
    base: int = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
