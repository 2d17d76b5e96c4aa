"""Long sequences of small things, such as a replay buffer, as a few arrays.

Each level of nesting is one *column*, whatever rows its values are in, so the work is a few calls for each level and
none for each value. A column is described by a dict, whose "is" says what the rest means.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from waypost.errors import UnsavableError
from waypost.format import containers, scalars
from waypost.format.containers import Branch
from waypost.format.values import Encoder
from waypost.state import memory
from waypost.state.markers import is_stateful

SMALLEST_BYTES = 1 << 20
"""Of a `bytes` that is stored as an array."""

_FEWEST_ROWS = 2048
_LARGEST_LEAF_BYTES = 256 << 10
_TRAVELLING_BYTES = 32 << 20
_MAX_LEVELS = 8
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}

Column = dict[str, Any]


class Packed(NamedTuple):
    description: Column
    identities: Any
    """The ids of the mutable containers in it, and the addresses of its tensors."""


class _UnfitError(Exception):
    """Something in the rows needs a key of its own."""


def pack_bytes(data: bytes | bytearray) -> Column:
    return {"is": type(data).__name__, "data": np.frombuffer(data, np.uint8)}


def pack(rows: Branch) -> Packed | None:
    """None for what is short, is flat already, or holds anything but plain data, small arrays and small tensors."""
    children = rows.children
    if len(children) < _FEWEST_ROWS or rows.kind not in ("list", "deque") or isinstance(children, dict):
        return None
    if all(kind in _SCALARS or issubclass(kind, torch.Tensor) for kind in set(map(type, children))):
        return None
    packer = _Packer()
    try:
        column = packer.column(children, 0)
    except _UnfitError:
        return None
    if len(repeated(packer.identities)):  # On two levels.
        return None
    description = {"is": "rows", "kind": rows.kind, "of": rows.detail, "rows": column}
    return Packed(description, np.concatenate(packer.identities))


def repeated(ids: Sequence[Any]) -> Any:
    """The numbers that are in these arrays more than once."""
    ordered = np.sort(np.concatenate(ids))
    return ordered[1:][ordered[1:] == ordered[:-1]]


def addresses_of(tensors: Iterable[torch.Tensor]) -> Any:
    return np.fromiter(filter(None, map(torch.Tensor.data_ptr, tensors)), np.uint64)


def _numbers(values: Any) -> Any:
    array = values if isinstance(values, np.ndarray) else np.fromiter(values, np.uint32)
    return array.astype(np.min_scalar_type(int(array.max(initial=0))))


class _Packer:
    def __init__(self) -> None:
        self.identities = [np.empty(0, np.uint64)]

    def column(self, values: list[Any], level: int) -> Column:
        kinds = set(map(type, values))
        if kinds <= _SCALARS:
            try:
                return {"is": "scalars", "data": np.frombuffer(msgspec.msgpack.encode(values), np.uint8)}
            except (OverflowError, UnicodeError):
                return _encoded(values)
        if level > _MAX_LEVELS:
            raise _UnfitError
        labels = {kind: None if kind in _SCALARS else kind for kind in kinds}
        if len(kinds) == 1:
            return self._of_one_type(values, level)
        return _grouped(
            values, lambda: map(labels.__getitem__, map(type, values)), lambda each: self.column(each, level)
        )

    def _of_one_type(self, values: list[Any], level: int) -> Column:
        kind = type(first := values[0])
        if kind is np.ndarray:
            return _grouped(values, lambda: map(attrgetter("dtype", "shape"), values), _arrays)
        if kind is torch.Tensor:
            if any(map(attrgetter("is_nested"), values)):
                raise _UnfitError
            alike = attrgetter("dtype", "shape", "device", "layout", "requires_grad")
            column = _grouped(values, lambda: map(alike, values), _tensors)
            self.identities.append(np.unique(addresses_of(values)))
            return column
        if issubclass(kind, np.number | np.bool_) and not issubclass(kind, np.timedelta64):
            return {"is": "numpy_scalars", "data": np.array(values, kind)}
        if (kind in scalars.BY_TYPE and kind is not bytearray) or issubclass(kind, enum.Enum):
            return _encoded(values)
        branch = None if is_stateful(first) else containers.split(first)
        if branch is None or branch.kind == "default_dict" or branch.kind not in {*SEQUENCES, *containers.KEYED}:
            raise _UnfitError
        if branch.kind == "ordered_dict" and any(map(vars, values)):  # A state dict's `_metadata` is no child.
            raise _UnfitError
        if branch.kind not in containers.MUTABLE:
            return self._containers(values, branch, level)
        self.identities.append(np.unique(ids := np.fromiter(map(id, values), np.uint64)))
        return _once_each(values, ids, lambda distinct: self._containers(distinct, branch, level))

    def _containers(self, values: list[Any], like: Branch, level: int) -> Column:
        column: Column = {"is": like.kind, "of": like.detail}
        if like.kind == "named_tuple":
            column["fields"] = list(like.children)
        elif like.kind in containers.KEYED:
            if not isinstance(values[0], dict):
                values = [branch.children for branch in map(containers.split, values) if branch]
            column["names"] = self.column(list(itertools.chain.from_iterable(values)), level + 1)
        items = containers.values_in(values) if "names" in column else list(itertools.chain.from_iterable(values))
        return column | {"lengths": _numbers(map(len, values)), "items": self.column(items, level + 1)}


def _encoded(values: list[Any]) -> Column:
    encoder = Encoder()
    try:
        text = msgspec.json.encode([encoder.encode(value, None) for value in values])
    except UnsavableError:
        raise _UnfitError from None
    return {"is": "json", "data": np.frombuffer(text, np.uint8)}


def _grouped(
    values: list[Any], labels: Callable[[], Iterable[Hashable]], pack: Callable[[list[Any]], Column]
) -> Column:
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels()))}
    if len(numbers) == 1:
        return pack(values)
    which = _numbers(map(numbers.__getitem__, labels()))
    held = np.fromiter(values, object, len(values))
    ends = np.cumsum(np.bincount(which))[:-1]
    return {
        "is": "mixed",
        "which": which,
        "parts": [pack(part.tolist()) for part in np.split(held[which.argsort(kind="stable")], ends)],
    }


def _once_each(values: list[Any], identities: Any, pack: Callable[[list[Any]], Column]) -> Column:
    """What is in several places, as an observation is in two transitions, is stored once and comes back as one."""
    if not len(repeated([identities])):
        return pack(values)
    _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
    order = firsts.argsort()  # Not by address, or equal buffers would not be stored alike.
    distinct = list(map(values.__getitem__, firsts[order].tolist()))
    return {"is": "repeated", "which": _numbers(order.argsort()[inverse]), "distinct": pack(distinct)}


def _arrays(values: list[Any]) -> Column:
    first = values[0]
    if first.nbytes > _LARGEST_LEAF_BYTES or memory.describe_numpy_dtype(first.dtype) is None:
        raise _UnfitError
    ids = np.fromiter(map(id, values), np.uint64)
    return _once_each(values, ids, lambda distinct: {"is": "arrays", "data": np.array(distinct, first.dtype)})


def rows_at_once(row: torch.Tensor) -> int:
    """How many travel between the host and a device in one copy. The device may have no room for them all twice."""
    return max(1, _TRAVELLING_BYTES // max(1, row.nbytes))


def _tensors(values: list[torch.Tensor]) -> Column:
    first = values[0]
    if (
        first.layout is not torch.strided
        or first.requires_grad
        or first.is_meta
        or first.dtype not in memory.DTYPE_NAMES
    ):
        raise _UnfitError
    if first.nbytes > _LARGEST_LEAF_BYTES or not all(map(torch.Tensor.is_contiguous, values)):
        raise _UnfitError
    if any(map(torch.Tensor.is_conj, values)) or any(map(torch.Tensor.is_neg, values)):
        raise _UnfitError
    addresses = np.fromiter(map(torch.Tensor.data_ptr if first.numel() else id, values), np.uint64)
    if min(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, values))) < first.nbytes:
        raise _UnfitError

    def stacked(distinct: list[torch.Tensor]) -> Column:
        data = torch.empty(len(distinct), *first.shape, dtype=first.dtype, device="cpu")
        for start in range(0, len(distinct), count := rows_at_once(first)):
            data[start : start + count] = torch.stack(distinct[start : start + count])
        return {"is": "tensors", "data": data, "on_device": not first.is_cpu}

    if memory.needs_view(memory.DTYPE_NAMES[first.dtype]):
        raise _UnfitError
    return _once_each(values, addresses, stacked)
