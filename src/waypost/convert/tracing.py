"""Seeing how tensors are joined, cut and turned, so that any box of the result can be read straight from the files."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from waypost.convert.foreign import ForeignTensor, assembled
from waypost.format.layout import Box, Shape


class Trace(TorchFunctionMode):
    """Run code on the meta device under this. What has passed through any other operation is not known to it."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, ForeignTensor]] = {}

    def note(self, stand_in: torch.Tensor, stored: ForeignTensor) -> None:
        self._known[id(stand_in)] = stand_in, stored

    def stored_as(self, stand_in: Any) -> ForeignTensor | None:
        return self._known[id(stand_in)][1] if id(stand_in) in self._known else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **options)
        is_dunder = name.startswith("__")
        if "out" in options or (name.startswith(("__i", "__set")) if is_dunder else name.endswith("_")):
            self._known.clear()  # Written in place, perhaps through a view.
        elif name in ("cat", "stack") and args:
            parts = [part for each in args[0] if (part := self.stored_as(each))]
            dim = (args[1] if len(args) > 1 else options.get("dim", 0)) % result.dim()
            is_plain = all(part.dtype == parts[0].dtype and all(part.shape) for part in parts)
            if len(parts) == len(args[0]) and is_plain and options.keys() <= {"dim"}:
                self.note(result, _joined([_raised(each, dim) for each in parts] if name == "stack" else parts, dim))
        elif args and (source := self.stored_as(args[0])) and source.shape:
            if name in ("chunk", "split"):
                dim = (args[2] if len(args) > 2 else options.get("dim", 0)) % len(source.shape)
                starts = itertools.accumulate((each.shape[dim] for each in result), initial=0)
                for each, start in zip(result, starts, strict=False):
                    self.note(each, ForeignTensor(source.dtype, tuple(each.shape), partial(_cut, source, dim, start)))
            elif name == "transpose":
                dims = [*args[1:], *(options[each] for each in ("dim0", "dim1") if each in options)]
                self.note(result, ForeignTensor(source.dtype, tuple(result.shape), partial(_turned, source, *dims)))
            elif name in ("contiguous", "clone"):
                self.note(result, source)
        return result


def _with(shape: Shape, dim: int, value: int) -> Shape:
    return (*shape[:dim], value, *shape[dim + 1 :])


def _raised(source: ForeignTensor, dim: int) -> ForeignTensor:
    def fill(box: Box, target: torch.Tensor) -> None:
        source.fill(Box(*((*each[:dim], *each[dim + 1 :]) for each in box)), target.detach().select(dim, 0))

    return ForeignTensor(source.dtype, (*source.shape[:dim], 1, *source.shape[dim:]), fill)


def _joined(parts: Sequence[ForeignTensor], dim: int) -> ForeignTensor:
    *starts, end = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    origin = (0,) * len(parts[0].shape)
    pieces = [
        (Box(_with(origin, dim, start), part.shape), partial(parts.__getitem__, index))
        for index, (start, part) in enumerate(zip(starts, parts, strict=True))
    ]
    return assembled(parts[0].dtype, _with(parts[0].shape, dim, end), pieces)


def _cut(source: ForeignTensor, dim: int, start: int, box: Box, target: torch.Tensor) -> None:
    source.fill(Box(_with(box.offset, dim, box.offset[dim] + start), box.size), target)


def _turned(source: ForeignTensor, one: int, other: int, box: Box, target: torch.Tensor) -> None:
    one, other = one % len(source.shape), other % len(source.shape)
    swapped = (_with(_with(each, one, each[other]), other, each[one]) for each in box)
    source.fill(Box(*swapped), target.detach().transpose(one, other))
