"""A run's configuration as readable YAML, which is for people and is never turned back into objects."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import os
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import yaml

_MAX_DEPTH = 32
_SECRET = re.compile(
    r"(^|[_.-])(secret|password|passwd|credentials?|(api|access|account|private|sas)_?key"
    r"|(hf|hub|auth|access|session|bearer|sas|api)_?token)($|[_.-])|^token$",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_ABSENT = object()


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, functools.partial):
        return {"partial": value.func, "args": value.args, "keywords": value.keywords}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"config is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if (fields := _fields(value)) is not None:
        return {
            name if type(name) in (str, int) else str(_plain(name, depth + 1)): "(hidden)"
            if isinstance(name, str) and isinstance(child, str | bytes) and child and _SECRET.search(name)
            else _plain(child, depth + 1)
            for name, child in fields.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        children = [_plain(child, depth + 1) for child in value]
        return sorted(children, key=repr) if isinstance(value, set | frozenset) else children
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
    return _ADDRESS.sub("", str(value))  # An address would pass for a change at every resume.


def to_yaml(config: Any) -> bytes:
    if _fields(config) is None:
        raise TypeError(f"config must be a dict, a dataclass or an argparse.Namespace, not {type(config).__name__}.")
    return yaml.safe_dump(_plain(config, 0), sort_keys=False, allow_unicode=True).encode()


def changes(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """One phrase for each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from changes(old.get(name, _ABSENT), new.get(name, _ABSENT), f"{path}.{name}" if path else str(name))
    elif repr(old) != repr(new):  # By their text, so that NaN equals itself and 1 is not True.
        yield f"{path}: {'(unset)' if old is _ABSENT else repr(old)} -> {'(unset)' if new is _ABSENT else repr(new)}"
