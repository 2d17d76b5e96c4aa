"""Datasets that cannot draw a random number, and so need no seeding before each sample.

Watching a dataset would not do: one that reads a generator's state, or draws and puts the state back, leaves no trace.
So its code is read instead, and whatever is not understood counts as drawing.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from waypost.data.tokens import TokenFiles

_ARRAYS = {torch.Tensor, np.ndarray, np.memmap}
_SCALARS = {type(None), bool, int, float, str, bytes, range, torch.dtype}
_MOST_LOOKS = 256  # Before each batch. More would cost what the seeding does.
_BUILTINS = {"IndexError", "dict", "divmod", "float", "int", "len", "list", "max", "min", "range", "tuple", "zip"}
_HARMLESS = {
    *("tensor", "as_tensor", "from_numpy", "is_tensor", "LongTensor", "FloatTensor"),
    *("array", "asarray", "stack", "cat"),
    *("astype", "to", "long", "int", "float", "double", "bool", "int64", "int32", "float32", "float16", "bfloat16"),
    *("copy", "clone", "contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("shape", "item", "tolist"),
}
"""Attributes of torch, NumPy and their arrays."""
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ABSENT = object()


class Drawless:
    """True for as long as `dataset` only indexes plain data that it holds, and converts that."""

    def __init__(self, dataset: Any) -> None:
        self._seen: list[tuple[Callable[[], object], object]] = []
        """What the verdict rests on. A script may give its dataset a transform at any time."""
        self._holds = self._judge(dataset) and len(self._seen) <= _MOST_LOOKS

    def __bool__(self) -> bool:
        self._holds = self._holds and all(look() is value for look, value in self._seen)
        return self._holds

    def _look(self, look: Callable[[], Any]) -> Any:
        self._seen.append((look, value := look()))
        return value

    def _judge(self, dataset: Any) -> bool:
        kind: Any = type(dataset)
        if kind is Subset:
            return all(self._judge(self._look(partial(getattr, dataset, name))) for name in ("dataset", "indices"))
        if kind is ConcatDataset:
            return all(map(self._judge, self._look(partial(getattr, dataset, "datasets"))))
        if kind is TensorDataset:
            return _is_data(tuple(dataset.tensors))
        if kind in (TokenFiles, list, tuple, range, *_ARRAYS):
            return True
        function = self._look(partial(getattr, kind, "__getitem__", None))
        return (
            type(function) is FunctionType
            and not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
            and function.__code__.co_argcount == 2
            and kind.__getattribute__ is object.__getattribute__
            and inspect.getattr_static(dataset, "__getitems__", None) is None
            and self._only_indexes(function.__code__, function, dataset)
        )

    def _only_indexes(self, code: CodeType, function: FunctionType, dataset: Any) -> bool:
        """Whether all that `code` names is harmless. Operators are, since it can reach nothing but plain data."""
        own = function.__code__.co_varnames[0]
        for before, each in pairwise(dis.get_instructions(code)):
            variables = before.argval if type(before.argval) is tuple else (before.argval,)
            is_variable = before.opcode in (*dis.haslocal, *dis.hasfree) and before.opname not in (
                "MAKE_CELL",
                "LOAD_CLOSURE",
            )
            if is_variable and own in variables:
                is_read = before.opname.startswith("LOAD") and own not in variables[:-1] and each.opname in _ATTRIBUTE
                is_fine = is_read and not each.is_jump_target and self._holds_data(dataset, each.argval)
            elif each.opname == "LOAD_GLOBAL":
                value = self._look(partial(function.__globals__.get, each.argval, _ABSENT))
                is_fine = (
                    each.argval in _BUILTINS if value is _ABSENT else value is torch or value is np or _is_data(value)
                )
            else:
                is_fine = each.opcode not in dis.hasname or (each.opname in _ATTRIBUTE and each.argval in _HARMLESS)
            if not is_fine:
                return False
        return all(self._only_indexes(each, function, dataset) for each in code.co_consts if type(each) is CodeType)

    def _holds_data(self, dataset: Any, name: str) -> bool:
        # Statically first, since a property would run the dataset's code.
        value = inspect.getattr_static(dataset, name, _ABSENT)
        return _is_data(value) and self._look(partial(getattr, dataset, name, _ABSENT)) is value


def _is_data(value: Any) -> bool:
    """Numbers, strings and arrays, also in a tuple. A list or a dict could be given a transform at any time, unseen."""
    if type(value) is tuple:
        return all(map(_is_data, value))
    return type(value) in _SCALARS or (type(value) in _ARRAYS and not getattr(value.dtype, "hasobject", False))
