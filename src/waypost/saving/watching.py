"""For `overlap`: which memory only an optimizer's step should change, and noticing when something else has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
import xxhash
from torch.optim import Optimizer

from waypost.state import memory, torch_private

_SAMPLES = 64


class SteppedMemory:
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

    def holds(self, tensor: torch.Tensor) -> bool:
        return (tensor.data_ptr(), tensor.nbytes) in self._owners

    def watch(self, key: str, tensor: torch.Tensor) -> None:
        """For a tensor that it holds. `changed` will name it should it change from now on."""
        owners = self._owners[tensor.data_ptr(), tensor.nbytes]
        self._watched.append((key, owners, _changes(owners)))

    def changed(self) -> list[str]:
        return [key for key, owners, count in self._watched if _changes(owners) != count]


def _changes(tensors: tuple[torch.Tensor, ...]) -> int:
    return sum([torch_private.changes(tensor) or 0 for tensor in tensors])


class Fingerprints:
    """What the CPU's tensors held when a save began, to show writes that torch does not count, as through `.data`.

    A hash would take as long as the copy, so unless `in_full`, these are only evenly spaced elements: enough for a
    write to a whole tensor, but not for one to a few of its elements.
    """

    def __init__(self, *, in_full: bool) -> None:
        self.in_full, self._of = in_full, _hash if in_full else _sample
        self._taken: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def take(self, key: str, source: torch.Tensor) -> None:
        self._taken.append((key, source, self._of(source)))

    def unlike(self, copies: Sequence[torch.Tensor]) -> list[str]:
        """The keys whose copy is not what was taken. `copies` are in the order of the calls to `take`."""
        pairs = zip(self._taken, copies, strict=True)
        return [key for (key, _, taken), copy in pairs if not memory.same_bits(taken, self._of(copy))]

    def written_since(self) -> list[str]:
        """The keys of the tensors that hold something else by now."""
        return self.unlike([source for _, source, _ in self._taken])


def _hash(tensor: torch.Tensor) -> torch.Tensor:
    digest = xxhash.xxh3_128_digest(memory.bytes_of(memory.raw_copy(tensor)))
    return torch.frombuffer(bytearray(digest), dtype=torch.uint8)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.take(_places(tensor.numel())) if tensor.numel() > _SAMPLES else tensor.clone()


@lru_cache(maxsize=1024)
def _places(count: int) -> torch.Tensor:
    """With the first and the last, since a write that races the copy leaves a seam between the two."""
    return torch.arange(_SAMPLES, device="cpu") * (count - 1) // (_SAMPLES - 1)
