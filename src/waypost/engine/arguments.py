"""Checking what callers pass, with errors that say what to pass instead."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from waypost.format.keys import OWN_ITEM
from waypost.format.record import stays_inside
from waypost.state.capture import refuse_plain_loader
from waypost.state.markers import is_stateful

_RESERVED = (OWN_ITEM, "__metadata__")


def check_step(step: Any, *, name: str = "step") -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"{name} is a count, so it must be an int, not {step!r}.")
    number = operator.index(step)
    if not 0 <= number < 10**18:
        raise ValueError(f"{name} is a count, so it cannot be {number}.")
    return number


def check_optional(value: Any, kind: type, *, name: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a waypost.{kind.__name__}(...) or None, not {value!r}.")


def check_state(state: Any, *, to_load: bool) -> None:
    if not isinstance(state, MutableMapping if to_load else Mapping):
        raise TypeError(f'state must be a dict of items, such as {{"model": model}}, not a {type(state).__name__}.')
    for name, value in state.items():
        if type(name) is not str:
            raise TypeError(f"The items of state need strings as names, not {name!r}.")
        if not name or name in _RESERVED:
            raise ValueError(f"An item cannot be called {name!r}. Give it another name.")
        refuse_plain_loader(value, name)


def metric_value(name: Any, value: Any) -> Any:
    """A metric as a plain number, string or None."""
    if type(name) is not str or not name.isprintable():
        raise TypeError(f"A metric needs a printable string as its name, not {name!r}.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.item()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"The metric {name} must be one number or a string, not {type(value).__name__}.")


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"loss": 0.3}}, not a {type(metrics).__name__}.')
    return {name: metric_value(name, value) for name, value in (metrics or {}).items()}


def epoch_of(state: Mapping[str, Any]) -> int | None:
    """The item called "epoch", or else the `.epoch` of the first object that has one."""
    candidates = [state.get("epoch"), *(getattr(v, "epoch", None) for v in state.values() if is_stateful(v))]
    return next((epoch for epoch in candidates if type(epoch) is int and 0 <= epoch < 1 << 53), None)


def check_prefix_strategy(strategy: Any) -> None:
    if strategy is not None and (not callable(strategy) or isinstance(strategy, type)):
        raise TypeError(
            f"prefix_strategy must be an instance such as waypost.storage.HexPrefixStrategy(), not {strategy!r}."
        )


def prefix_for(strategy: Callable[[int], str] | None, rank: int) -> str | None:
    if strategy is None:
        return None
    prefix = strategy(rank)
    if type(prefix) is not str or not prefix.isprintable() or not stays_inside(prefix + "x" * 128):
        raise ValueError(
            f"prefix_strategy gave {prefix!r} for rank {rank}. A prefix is a short relative path inside the run."
        )
    return prefix
