"""How far two stored tensors are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from waypost.format.layout import ITEM_BYTES
from waypost.format.record import TensorEntry
from waypost.loading.contents import Contents
from waypost.loading.slabs import read_slabs, slabs
from waypost.loading.tensors import CheckpointReader
from waypost.run.reader import Found
from waypost.state import memory
from waypost.tools.progress import Meter

_SLAB_ELEMENTS = 1 << 21
_AT_ONCE = 1 << 17  # As doubles, this many stay in the CPU's cache.


class Change(NamedTuple):
    changed: int
    elements: int
    max_abs: float | None
    relative: float | None


def measure(old: Contents, new: Contents, pairs: Sequence[tuple[Found, Found]], meter: Meter) -> Iterator[Change]:
    """The change of each pair of tensors, which have one shape."""
    boxes = []
    for held, _ in pairs:
        assert isinstance(held.entry, TensorEntry)
        boxes.append(list(slabs(held.entry.shape, _SLAB_ELEMENTS)))
    first, second = (
        read_slabs(
            CheckpointReader(contents.stored),
            [(pair[side], box, None) for pair, cut in zip(pairs, boxes, strict=True) for box in cut],
        )
        for side, contents in enumerate((old, new))
    )
    for cut in boxes:
        tally = _Tally()
        for _ in cut:
            one, other = next(first).reshape(-1), next(second).reshape(-1)
            for at in range(0, len(one), _AT_ONCE):
                tally.add(one[at : at + _AT_ONCE], other[at : at + _AT_ONCE])
            meter.add(one.nbytes + other.nbytes)
        yield tally.change()


def _wide(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    except RuntimeError:  # Packed bits.
        return None


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    width = ITEM_BYTES[memory.DTYPE_NAMES[tensor.dtype]]
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(width, torch.int64)).view(len(tensor), -1)


def _norm(values: torch.Tensor) -> float:
    """A product takes a fraction of the time of `vector_norm`."""
    return math.sqrt(torch.vdot(values, values).item().real)


class _Tally:
    def __init__(self) -> None:
        self._changed = self._elements = 0
        self._largest = self._change = self._base = 0.0

    def add(self, one: torch.Tensor, other: torch.Tensor) -> None:
        """It may overwrite `other`."""
        self._elements += len(one)
        old, new = _wide(one), _wide(other)
        if one.dtype == other.dtype:
            # By bits, so that a NaN equals itself, and 64-bit integers are not rounded first.
            unequal = _bytes(one).numpy() != _bytes(other).numpy()
            differs = torch.from_numpy(unequal.any(axis=1) if unequal.shape[1] > 1 else unequal[:, 0])
        elif old is None or new is None:
            differs = torch.ones(len(one), dtype=torch.bool, device="cpu")
        else:
            differs = (old != new) & ~(old.isnan() & new.isnan())
        changed = int(np.count_nonzero(differs.numpy()))
        self._changed += changed
        if old is None or new is None:
            self._change = math.nan
            return
        if not math.isfinite(base := _norm(old)):  # Masks hold infinities that never change.
            base = _norm(old[old.isfinite()])
        self._base = math.hypot(self._base, base)
        if changed:
            change = (new - old).abs() if new.is_complex() or old.is_complex() else new.sub_(old).abs_()
            if not math.isfinite(norm := _norm(change)):
                norm = _norm(change.masked_fill_(~differs, 0))
            self._change = math.hypot(self._change, norm)
            self._largest = max(self._largest, float(change.numpy().max()))

    def change(self) -> Change:
        if not math.isfinite(self._change):
            return Change(self._changed, self._elements, None, None)
        return Change(self._changed, self._elements, self._largest, self._change / self._base if self._base else None)
