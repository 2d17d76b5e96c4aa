"""Learning-rate schedulers as flat settings, and what they would make of other ones."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from waypost.format.containers import from_omegaconf
from waypost.state import torch_private
from waypost.state.markers import is_stateful
from waypost.state.optimizer_view import is_optimizer_like

Settings: TypeAlias = dict[str, Any]

CODE = "arguments"
"""Ends the name of the numbers that a schedule's function was given, which no `state_dict()` has."""
_PARTS, _FUNCTIONS = "_schedulers", "lr_lambdas"


class _NotPlainError(Exception):
    pass


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.number | np.bool_) or (
        isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta
    ):
        return value.item()
    if (resolved := from_omegaconf(value, resolve=True)) is not None:
        value = resolved
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) in (dict, Counter):
        return type(value)({_plain(name): _plain(child) for name, child in value.items()})
    raise _NotPlainError


def plain_settings(values: Mapping[str, Any]) -> Settings:
    """Copies of those that are numbers, text, or containers of them."""
    settings = {}
    for name, value in values.items():
        with suppress(_NotPlainError):
            settings[_plain(name)] = _plain(value)
    return {name: value for name, value in settings.items() if type(name) is str}


def as_scheduler(value: Any) -> Any:
    """The scheduler that `value` is, or wraps as Accelerate's does; or None.

    One that is written by hand has a state, a `step()` and an optimizer, and unlike a trainer, no other parts.
    """
    if not is_stateful(value) or isinstance(value, torch.nn.Module) or is_optimizer_like(value):
        return None
    is_named = any("schedul" in kind.__name__.lower() for kind in type(value).__mro__)
    holds_more = any(
        hasattr(type(each), "state_dict") for each in _attributes(value) if not isinstance(each, Optimizer)
    )
    if optimizer_of(value) is not None and (is_named or (hasattr(value, "step") and not holds_more)):
        return value
    return as_scheduler(getattr(value, "scheduler", None)) if is_named else None


def steps_for_each_process(wrapper: Any) -> bool:
    """As Accelerate's does, unless it is told otherwise."""
    fields = getattr(wrapper, "__dict__", {})
    return bool(fields.get("step_with_optimizer")) and not fields.get("split_batches")


def optimizer_of(scheduler: Any) -> Any:
    if hasattr(named := getattr(scheduler, "optimizer", None), "param_groups"):
        return named
    return next((each for each in _attributes(scheduler) if isinstance(each, Optimizer)), None)


def _attributes(value: Any) -> list[Any]:
    return list(getattr(value, "__dict__", {}).values())


def parts_of(scheduler: Any) -> list[Any]:
    return torch_private.chained_schedulers(scheduler)


def kind_of(scheduler: Any) -> str:
    parts = ", ".join(map(kind_of, parts_of(scheduler)))
    return type(scheduler).__name__ + (f"({parts})" if parts else "")


def steps_of(scheduler: Any) -> int | None:
    steps = getattr(scheduler, "last_epoch", None)
    return steps if type(steps) is int else next(map(steps_of, parts_of(scheduler)), None)


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_object(function: Any) -> bool:
    return hasattr(function, "__dict__") and not inspect.isroutine(function)


def places_of(scheduler: Any, prefix: str = "") -> dict[str, tuple[dict[str, Any], str]]:
    """For each attribute of the scheduler, its parts and its callable objects: the dict that has it, and its name."""
    attributes = getattr(scheduler, "__dict__", {})
    places = {prefix + name: (attributes, name) for name in attributes}
    for number, part in enumerate(parts_of(scheduler)):
        places |= places_of(part, f"{prefix}{number}.")
    for number, function in enumerate(attributes.get(_FUNCTIONS, ())):
        if _is_object(function):
            places |= {f"{prefix}{_FUNCTIONS}.{number}.{name}": (vars(function), name) for name in vars(function)}
    return places


def settings_of(scheduler: Any) -> Settings:
    values = {path: owner[name] for path, (owner, name) in places_of(scheduler).items()}
    for path, functions in [(path, values[path]) for path in values if leaf(path) == _FUNCTIONS]:
        values |= {f"{path}.{number}.{CODE}": _arguments(each) for number, each in enumerate(functions)}
    return plain_settings(values)


def _arguments(function: Any) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        given = {**{str(at): each for at, each in enumerate(function.args)}, **function.keywords}
        function = function.func
    if inspect.isfunction(function):
        with suppress(ValueError):  # A variable that has no value yet.
            seen = inspect.getclosurevars(function)
            given = {**seen.globals, **seen.nonlocals, **given}
        # As in `args.warmup`.
        names = function.__code__.co_names
        for owner, value in list(given.items()):
            if not inspect.ismodule(value):
                given |= {
                    f"{owner}.{name}": vars(value)[name] for name in names if name in getattr(value, "__dict__", ())
                }
    return {name: value for name, value in given.items() if type(value) in (int, float)}


def can_replay(scheduler: Any) -> bool:
    """Whether it goes by its count of steps alone."""
    needs = inspect.signature(scheduler.step).parameters.values() if isinstance(scheduler, LRScheduler) else None
    return (
        needs is not None
        and steps_of(scheduler) is not None
        and not any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in needs)
    )


def replay(optimizer: Any, groups: list[Settings], schedulers: Sequence[tuple[Any, Settings, int]]) -> None:
    """Step copies of schedulers from their settings to their counts. Only `groups` and the settings change."""
    stand_in = object.__new__(Optimizer)
    stand_in.param_groups, stand_in.defaults = groups, getattr(optimizer, "defaults", {})
    copies, turns = [], list[tuple[float, int]]()
    for number, (live, settings, steps) in enumerate(schedulers):
        copies.append(_copy(live, stand_in))
        for path, (owner, name) in places_of(copies[-1]).items():
            if path in settings:
                owner[name] = copy.deepcopy(settings[path])
        count = steps - (steps_of(copies[-1]) or 0)
        turns += [((turn + 1) / count, number) for turn in range(count)]  # One may count epochs, and another batches.
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
        for _, number in sorted(turns):
            copies[number].step()
    for made, (_, settings, _) in zip(copies, schedulers, strict=True):
        settings |= {path: value for path, value in settings_of(made).items() if not path.endswith(CODE)}


def _copy(scheduler: Any, optimizer: Optimizer) -> Any:
    made = object.__new__(type(scheduler))
    vars(made).update(vars(scheduler), optimizer=optimizer)
    if parts := parts_of(scheduler):
        setattr(made, _PARTS, [_copy(part, optimizer) for part in parts])
    if functions := vars(made).get(_FUNCTIONS):
        setattr(
            made,
            _FUNCTIONS,
            [copy.copy(each) if _is_object(each) else each for each in functions[: len(optimizer.param_groups)]],
        )
    return made
