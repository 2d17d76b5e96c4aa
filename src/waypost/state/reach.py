"""What an object holds, and what that holds in turn, as far as a quick look goes."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS, _MOST_CHILDREN, _MOST_DEPTH = 3000, 64, 8
_LEAVES = (type(None), int, float, str, bytes, type, ModuleType, torch.Tensor, np.ndarray, np.generic)
_CALLED = ("__getitem__", "__getitems__", "__iter__", "__call__")


def reachable(roots: Mapping[str, Any], enters: Callable[[Any, str], bool]) -> dict[str, Any]:
    """Each object once, by its shortest path. `enters` says whether to follow a holder's name.

    Large containers are data, and are not entered. A function leads to the variables that it names.
    """
    found, seen = dict[str, Any](), set[int]()
    queue = deque((path, root, 0) for path, root in roots.items())
    while queue and len(found) < _MOST_OBJECTS:
        path, value, depth = queue.popleft()
        if not issubclass(type(value), _LEAVES) and id(value) not in seen:
            seen.add(id(value))
            found[path] = value
            for name, child in _held_by(value) if depth < _MOST_DEPTH else ():
                if enters(value, name):
                    queue.append((f"{path}.{name}", child, depth + 1))
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    """Without a call of its `__getattr__`, which may answer to any name."""
    with suppress(AttributeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _held_by(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        if len(value) <= _MOST_CHILDREN:
            pairs = dict.items(value) if issubclass(kind, dict) else enumerate(value)
            yield from ((str(name), child) for name, child in pairs if isinstance(name, str | int))
    elif kind is MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is FunctionType:
        yield from _named_by(value)
    else:
        yield from attributes_of(value).items()
        yield from ((name, method) for name in _CALLED if type(method := getattr(kind, name, None)) is FunctionType)


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    if str(function.__module__).partition(".")[0] not in ("torch", "accelerate", "datasets", "tqdm", "waypost"):
        with suppress(ValueError):  # A variable that has no value yet.
            named = inspect.getclosurevars(function)
            yield from sorted({**named.globals, **named.nonlocals}.items())
