"""Flat shards: a rank holds a range of each parameter's elements, in one long tensor beside other parameters' ranges.

A kind with flat shards only says which range lies where, as a `Fragment`. Weights and optimizer state are then stored
by parameter name and shape, like any other, so they load into any layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from waypost.format.keys import escape
from waypost.format.layout import Box, Shape
from waypost.format.record import TensorEntry
from waypost.format.values import ENTRY, tagged
from waypost.run.merging import all_groups
from waypost.run.reader import first_held
from waypost.state import memory
from waypost.state.markers import Piece
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within


class Fragment(NamedTuple):
    """This rank's elements of one parameter, which may be none."""

    shape: Shape
    start: int
    size: int
    flat: torch.Tensor
    """The master weights that hold them, by which the optimizer also knows its state."""
    at: int
    group: int | None
    """None for a parameter that is frozen."""

    def pieces(self, flat: torch.Tensor | None = None) -> list[Piece]:
        """Of the master weights, or of a tensor that is laid out as they are."""
        values, at, found = (self.flat if flat is None else flat).detach(), self.at, []
        for box in boxes_of(self.shape, self.start, self.start + self.size):
            part = values.narrow(0, at, size := math.prod(box.size)).view(box.size)
            found.append(Piece(part, offset=box.offset, global_shape=self.shape))
            at += size
        return found


def boxes_of(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold a stretch of a row-major tensor, in its order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])

    def within(index: int, first: int, last: int) -> Iterator[Box]:
        for offset, size in boxes_of(shape[1:], first - index * row, last - index * row):
            yield Box((index, *offset), (1, *size))

    low, high = -(-start // row), stop // row
    if low > high:
        yield from within(high, start, stop)
        return
    yield from within(low - 1, start, low * row)
    if high > low:
        yield Box((low, *[0] * len(shape[1:])), (high - low, *shape[1:]))
    yield from within(high, high * row, stop)


def save_optimizer(walk: SaveWalk, key: str, optimizer: Any, trained: dict[str, Fragment]) -> None:
    """`trained` has the fragment of each parameter that trains, by the parameter's key."""
    for name, fragment in trained.items():
        fields = optimizer.state.get(fragment.flat, {})
        for field, value in fields.items():
            is_flat = torch.is_tensor(value) and value.dim() and value.shape == fragment.flat.shape
            if not is_flat or fragment.size:
                walk.entry(fragment.pieces(value) if is_flat else value, f"{key}/state/{name}/{escape(field)}")
        walk.tree(tagged("dict", dict.fromkeys(fields, ENTRY)) if fields else None, f"{key}/state/{name}")
    groups = [
        {
            "optimizer": type(optimizer).__name__,
            "options": {name: value for name, value in group.items() if name != "params"},
            "params": [name for name, fragment in trained.items() if fragment.group == number],
        }
        for number, group in enumerate(optimizer.param_groups)
    ]
    walk.within(Within.CONSTRUCTED, groups, f"{key}/param_groups")
    walk.tree(tagged("optimizer", None), key)


def restore_optimizer(restorer: Restorer, key: str, optimizer: Any, trained: dict[str, Fragment]) -> None:
    source = restorer.source
    restorer.take_all(key)
    groups = {name: group for group in all_groups(source, key) for name in group.params}
    states: dict[torch.Tensor, dict[str, Any]] = {}
    options: dict[int, Any] = {}
    for name, fragment in trained.items():
        if name not in groups:
            restorer.findings.missing.append(f"{key}/state/{name}")
            continue
        if fragment.group is not None and fragment.group not in options:
            live = optimizer.param_groups[fragment.group]
            with restorer.within(mode=LoadMode(loose=True)):
                options[fragment.group] = restorer.decode(groups[name].options, groups[name].key, dict(live))
        state = states.setdefault(fragment.flat, {})
        for field in source.children.get(start := f"{key}/state/{name}", ()):
            entry = first_held(source, f"{start}/{field}").entry
            if isinstance(entry, TensorEntry) and entry.shape == fragment.shape and field != "step":
                if field not in state:
                    dtype = memory.torch_dtype(entry.dtype, start)
                    state[field] = optimizer.state.get(fragment.flat, {}).get(field)
                    if state[field] is None:
                        state[field] = torch.zeros_like(fragment.flat, dtype=dtype, requires_grad=False)
                if fragment.size:
                    restorer.decode(ENTRY, f"{start}/{field}", fragment.pieces(state[field]))
            elif field not in state:
                with restorer.within(mode=LoadMode(loose=True)):
                    state[field] = restorer.decode(ENTRY, f"{start}/{field}")
    restorer.then(partial(_install, optimizer, states, options), Finishing.OPTIMIZERS)


def _install(optimizer: Any, states: dict[torch.Tensor, dict[str, Any]], options: dict[int, Any]) -> None:
    counts_in_ints = not type(optimizer).__module__.startswith("torch.")  # DeepSpeed's own optimizers do.
    for flat, state in states.items():
        if "step" in state:
            state["step"] = int(state["step"]) if counts_in_ints else torch.as_tensor(state["step"]).float()
        optimizer.state[flat] = state
    for number, values in options.items():
        optimizer.param_groups[number].update({name: value for name, value in values.items() if name != "params"})
