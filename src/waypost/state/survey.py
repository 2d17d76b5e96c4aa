"""Finding objects of a kind in a state, without calling any `state_dict()`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from waypost.format import containers
from waypost.format.keys import escape
from waypost.state.markers import PerRank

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
