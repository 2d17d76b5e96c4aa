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

from waypost.format import secrets
from waypost.format.containers import from_omegaconf

_MAX_DEPTH = 32
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_NAME, _FLAG = re.compile(r"[\w.-]+"), re.compile(r"-[\w.-]+")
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


def _plain(value: Any, depth: int, *, is_secret: bool = False, parent: Any = None) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"config is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if (resolved := from_omegaconf(value, resolve=True)) is not None:
        value = resolved
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if (fields := _fields(value)) is not None:
        # As in the `env` of a Kubernetes container.
        named = {"value": label} if isinstance(label := fields.get("name"), str) else {}
        return {
            name if type(name) is int else str(_plain(name, depth + 1)): _plain(
                child,
                depth + 1,
                is_secret=is_secret or _is_secret(name, child, parent) or _is_secret(named.get(name), child),
                parent=name,
            )
            for name, child in fields.items()
        }
    if isinstance(value, set | frozenset):
        return sorted((_plain(child, depth + 1, is_secret=is_secret) for child in value), key=repr)
    if isinstance(value, list | tuple):
        # What follows `--password` among arguments, or the name in a pair.
        name_like = _NAME if len(value) == 2 else _FLAG
        names = [None, *(each if isinstance(each, str) and name_like.fullmatch(each) else None for each in value)]
        return [
            _plain(child, depth + 1, is_secret=is_secret or _is_secret(name, child))
            for name, child in zip(names, value, strict=False)
        ]
    if is_secret and not (isinstance(value, str) and value in ("", "???")):
        secrets.remember("secret", value)
        return secrets.HIDDEN
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    value = type(value) if isinstance(value, BaseException) else value  # Its text may quote a command.
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
    if isinstance(value, str | os.PathLike):
        secrets.remember("", text := str(os.fsdecode(value)))
        return secrets.without_secrets(text)
    return secrets.without_secrets(_ADDRESS.sub("", str(value)))  # An address would pass for a change at every resume.


def _is_secret(name: Any, value: Any, parent: Any = None) -> bool:
    if not isinstance(name, str):
        return False
    is_within = isinstance(parent, str) and secrets.is_secret_within(parent, name)
    if not (is_within or secrets.is_secret(name, value if isinstance(value, str) else "")):
        return False
    return not isinstance(value, int | float) or "pass" in name.lower()  # A number is a secret only as a password.


def as_plain(config: Any) -> Any:
    """`config` as dicts, lists, numbers and text, with no secret in it."""
    return _plain(config, 0)


def to_yaml(config: Any) -> bytes:
    if _fields(config) is None:
        raise TypeError(f"config must be a dict, a dataclass or an argparse.Namespace, not {type(config).__name__}.")
    return yaml.safe_dump(as_plain(config), sort_keys=False, allow_unicode=True).encode()


def changes(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """One phrase for each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from changes(old.get(name, _ABSENT), new.get(name, _ABSENT), f"{path}.{name}" if path else str(name))
    elif repr(old) != repr(new):  # By their text, so that NaN equals itself and 1 is not True.
        yield f"{path}: {'(unset)' if old is _ABSENT else repr(old)} -> {'(unset)' if new is _ABSENT else repr(new)}"
