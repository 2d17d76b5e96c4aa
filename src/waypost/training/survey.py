"""Finding the objects in a state that the loop must know of, and the mistakes that no save would show."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from waypost.format import containers
from waypost.format.keys import escape
from waypost.state.markers import PerRank, Trainable
from waypost.state.modules import as_modules

log = logging.getLogger("waypost")
T = TypeVar("T")

# Larger containers hold data, not objects, and this runs at every step.
_MAX_CHILDREN = 32
_MAX_DEPTH = 4
_DATA = frozenset({type(None), bool, int, float, str})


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


def warn_of_mistakes(state: Mapping[str, Any], init_from: object) -> None:
    for name, item in state.items():
        if type(item) is dict and item.keys() == {"state", "param_groups"}:
            log.warning(
                "%s is an optimizer's state_dict(), a copy that training leaves behind. Give the optimizer.", name
            )
    if callable(init_from) and (trainables := find(state, Trainable)):
        log.warning(
            "%s is a Trainable, whose frozen parameters are not saved, and init_from runs only at the first start. "
            "Load those parameters yourself at every start, before resuming.",
            min(trainables),
        )
    elif init_from is not None and not callable(init_from):
        others = {name: item for name, item in state.items() if not as_modules(item)}
        for key in find(others, nn.Module):
            log.warning("init_from loads only the modules that are items of the state, so not %s.", key)


def warn_of_inexact_resume(state: Mapping[str, Any]) -> None:
    """DDP lays out its buckets anew after its first step, and three or more terms round by their order."""
    for key, module in find(state, nn.Module).items():
        ddp = next((each for each in module.modules() if isinstance(each, nn.parallel.DistributedDataParallel)), None)
        if ddp and ddp.process_group.size() > 2 and not ddp.find_unused_parameters:
            log.warning(
                "%s is restored exactly, but DistributedDataParallel on more than 2 ranks rounds its first step "
                "differently from later ones. For a resume that is bit for bit, give it find_unused_parameters=True.",
                key,
            )
