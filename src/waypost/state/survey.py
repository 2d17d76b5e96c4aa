"""Finding the objects in a state, and those behind them, without calling any `state_dict()`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from waypost.format import containers
from waypost.format.keys import escape
from waypost.state.markers import PerRank, is_stateful
from waypost.state.module_view import ModuleView
from waypost.state.optimizer_view import groups_of, identity_of, is_optimizer_like, options_of

T = TypeVar("T")

# Larger containers hold data, not objects, and this runs at every step.
_MAX_CHILDREN = 32
_MAX_DEPTH = 4
_DATA = frozenset({type(None), bool, int, float, str})
MARK = "/."
"""Between the key of an object and the name under which it holds another."""
_MAX_HOLDERS = 3


def _below(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, PerRank):
        value = value.obj
    yield key, value
    is_large = isinstance(value, dict | list | tuple | set | frozenset | deque) and len(value) > _MAX_CHILDREN
    if depth < _MAX_DEPTH and not is_large and (branch := containers.split(value)):
        for part, _, child in branch.named():
            if type(child) not in _DATA:
                yield from _below(child, f"{key}/{part}", depth + 1)


def find(state: Mapping[str, Any], kind: type[T]) -> dict[str, T]:
    """The instances of `kind`, by key: items, and what their small containers hold."""
    found = (pair for name, item in state.items() for pair in _below(item, escape(name), 0))
    return {key: value for key, value in found if isinstance(value, kind)}


class Behind:
    """Models, optimizers and schedulers that are in a state only behind another object, such as a trainer.

    That object's `state_dict()` saves them. They are looked for so that what it leaves out is saved too.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}
        level = {key: value for key, value in find(state, object).items() if is_stateful(value)}
        seen = set(map(_identity, level.values()))
        for _ in range(_MAX_HOLDERS):
            below = {}
            for key, holder in level.items():
                for name, value in find(_reach(holder), object).items():
                    if _has_state(value) and _identity(value) not in seen:
                        seen.add(_identity(value))
                        below[f"{key}{MARK}{escape(name)}"] = value
            self.objects |= (level := below)

    @property
    def optimizers(self) -> dict[str, list[Any]]:
        return {key: [each] for key, each in self.objects.items() if is_optimizer_like(each)}

    @cached_property
    def views(self) -> list[tuple[str, ModuleView]]:
        return [(key, ModuleView(each)) for key, each in self.objects.items() if isinstance(each, nn.Module)]


def _has_state(value: Any) -> bool:
    """By its class, since a config object may answer to any name, or raise on one that it lacks."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _identity(value: Any) -> object:
    return identity_of(value) if is_optimizer_like(value) else id(value)


def _reach(holder: Any) -> dict[str, Any]:
    """Its attributes, and the variables that its `state_dict()` names."""
    if isinstance(holder, nn.Module | LRScheduler):
        return {}
    if is_optimizer_like(holder) and any(map(options_of, groups_of(holder))):  # Otherwise it only joins others.
        return {}
    found = dict(getattr(holder, "__dict__", {}))
    with suppress(TypeError, ValueError):  # It is not written in Python, or a variable has no value yet.
        named = inspect.getclosurevars(holder.state_dict)
        found = {**named.globals, **named.nonlocals, **found}
    return found
