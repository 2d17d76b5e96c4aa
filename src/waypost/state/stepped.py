"""The memory that only an optimizer's step should change, and noticing when something else has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from waypost.state import memory, torch_private


class Stepped:
    """The parameters and the state of some optimizers."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._owners: dict[tuple[int, int], tuple[torch.Tensor, ...]] = {}
        self._watched: list[tuple[str, tuple[torch.Tensor, ...], int]] = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self._add(parameter, ())
            for state in optimizer.state.values():
                for value in state.values() if isinstance(state, dict) else ():
                    self._add(value, ())

    def _add(self, tensor: Any, around: tuple[torch.Tensor, ...]) -> None:
        # A wrapper and what it wraps each count their own changes. An inference tensor counts none.
        if not isinstance(tensor, torch.Tensor) or torch_private.changes(tensor) is None:
            return
        owners = (*around, tensor)
        is_plain = type(tensor) in memory.PLAIN_TENSORS
        if not is_plain and torch_private.is_dtensor(tensor):
            self._add(torch_private.local_tensor(tensor), owners)
        elif not is_plain and (inner := torch_private.inner_tensors(tensor)):
            for each in inner[0].values():
                self._add(each, owners)
        elif tensor.layout is not torch.strided or tensor.is_nested:
            return
        elif is_plain or memory.without_subclass(tensor) is not None:
            place = tensor.data_ptr(), tensor.nbytes
            self._owners[place] = self._owners.get(place, ()) + owners

    def watch(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is such memory. If it is, `changed` will name it should it change from now on."""
        owners = self._owners.get((tensor.data_ptr(), tensor.nbytes))
        if owners:
            self._watched.append((key, owners, _changes(owners)))
        return bool(owners)

    def changed(self) -> list[str]:
        return [key for key, owners, count in self._watched if _changes(owners) != count]


def _changes(tensors: tuple[torch.Tensor, ...]) -> int:
    return sum([torch_private.changes(tensor) or 0 for tensor in tensors])
