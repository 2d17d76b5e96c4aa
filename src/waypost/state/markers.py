"""What a state may hold, and the wrappers that tell Waypost what it cannot see for itself."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from waypost.errors import UnsavableError
from waypost.format.keys import OWN_ITEM
from waypost.state import torch_private

T = TypeVar("T")
LOADER_REMEDY = (
    "Keep the loader out of the state, and loop over ckpt.batches(loader) inside ckpt.epochs(n). "
    "Or use waypost.data.Batches in its place."
)
EPOCHS = "epochs"
EPOCHS_KEY = f"{OWN_ITEM}/{EPOCHS}"
"""Of the place in the loop over epochs."""
_RESERVED = (OWN_ITEM, "__metadata__")


class PerRank(Generic[T]):
    """A value that belongs to its rank, or to all ranks with the same `key`.

    `key` is an int or a string, such as the data-parallel rank: each rank then gets back the value saved
    under its key, wherever that rank ran. `on_resize` says what to do when the ranks, or the keys, are
    no longer those that saved: "error", "reset" (keep the live value), or a function that is given the
    saved values in order of rank or key, and returns this rank's. Objects reach it as their state dicts.

    A plain value is loaded into `.obj`.
    """

    def __init__(
        self,
        obj: T,
        *,
        key: int | str | None = None,
        on_resize: Literal["error", "reset"] | Callable[[list[Any]], Any] = "error",
    ) -> None:
        if key is not None and type(key) not in (int, str):
            raise TypeError(f"PerRank's key must be an int or a str, not {type(key).__name__}.")
        if not callable(on_resize) and on_resize not in ("error", "reset"):
            raise ValueError(f'on_resize must be "error", "reset" or a function, not {on_resize!r}.')
        if isinstance(obj, PerRank | Piece):
            raise TypeError(f"A {type(obj).__name__} already says where it belongs; leave out PerRank.")
        self.obj, self.key, self.on_resize = obj, key, on_resize

    def __repr__(self) -> str:
        return f"PerRank({self.obj!r}, key={self.key!r}, on_resize={self.on_resize!r})"


class Piece:
    """`tensor` is the box at `offset` of a larger tensor of `global_shape`.

    The pieces under one key, from all ranks, must cover that shape exactly. Ranks that give the same
    box declare it a replica, and one of them writes it. A rank with several pieces gives a list.
    """

    def __init__(self, tensor: torch.Tensor, *, offset: Sequence[int], global_shape: Sequence[int]) -> None:
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise TypeError(f"A Piece holds a plain tensor, not a {type(tensor).__name__}.")
        try:
            self.offset = tuple(map(operator.index, offset))
            self.global_shape = tuple(map(operator.index, global_shape))
        except TypeError:
            raise TypeError("A Piece's offset and global_shape hold one int for each dimension.") from None
        self.tensor = tensor
        if not len(self.offset) == len(self.global_shape) == tensor.dim() or not all(
            0 <= start <= end - size
            for start, size, end in zip(self.offset, tensor.shape, self.global_shape, strict=True)
        ):
            raise ValueError(f"{self!r} does not lie inside its global shape.")

    def __repr__(self) -> str:
        return f"Piece(shape={tuple(self.tensor.shape)}, offset={self.offset}, global_shape={self.global_shape})"


class Trainable:
    """The part of `model` that training changes: parameters that need gradients, buffers and extra state.

    A parameter that was saved or loaded once stays in, even if it is frozen later. The frozen rest is
    yours to load before resuming.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Trainable wraps a torch.nn.Module, not a {type(model).__name__}.")
        self.model = model
        self._trained: set[str] = set()
        trained_names(self)


def trained_names(trainable: Trainable) -> set[str]:
    """The names of the parameters that are, or ever were seen, in training. Callers may add to it."""
    parameters = torch_private.named_parameters(trainable.model)
    trainable._trained.update(name for name, parameter in parameters if parameter.requires_grad)
    return trainable._trained


def as_pieces(value: Any) -> Sequence[Piece] | None:
    """The pieces of one tensor that `value` stands for, if it does."""
    if isinstance(value, Piece):
        return [value]
    if type(value) in (list, tuple) and value and all(isinstance(each, Piece) for each in value):
        return value if len({each.global_shape for each in value}) == 1 else None
    return None


def is_stateful(value: Any) -> bool:
    return (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    )


def is_engine(value: Any) -> bool:
    """DeepSpeed's."""
    return isinstance(value, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def refuse_plain_loader(value: Any, key: str) -> None:
    """Accelerate's poses as the loader that it wraps, and has a `state_dict()` even where that one has none."""
    if isinstance(value, DataLoader) and not is_stateful(getattr(value, "base_dataloader", value)):
        raise UnsavableError(f"{key} is a DataLoader, which does not know how far it has come. {LOADER_REMEDY}")


def check_state(state: Any, *, to_load: bool) -> None:
    if not isinstance(state, MutableMapping if to_load else Mapping):
        raise TypeError(f'state must be a dict of items, such as {{"model": model}}, not a {type(state).__name__}.')
    for name, value in state.items():
        if type(name) is not str:
            raise TypeError(f"The items of state need strings as names, not {name!r}.")
        if not name or name in _RESERVED:
            raise ValueError(f"An item cannot be called {name!r}. Give it another name.")
        refuse_plain_loader(value, name)


def epoch_of(state: Mapping[str, Any]) -> int | None:
    """The item called "epoch", or else the `.epoch` of the first object that has one."""
    candidates = [state.get("epoch"), *(getattr(v, "epoch", None) for v in state.values() if is_stateful(v))]
    return next((epoch for epoch in candidates if type(epoch) is int and 0 <= epoch < 1 << 53), None)
