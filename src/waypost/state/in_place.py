"""The end of a module's load, whose tensors have mostly been read in place. Torch would copy each onto itself."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from waypost.state import memory, torch_private
from waypost.state.module_view import ModuleView


def load(view: ModuleView) -> None:
    """Give the module `view.state`. Its `load_state_dict()` is left out only where that would change nothing.

    The call takes longer than reading a small model, and its time grows with the square of a `Sequential`'s length.
    """
    hooks = None if view.units else torch_private.hooks_of_a_plain_load(view.module)
    if hooks is not None and (own := _holders_of_state(view)) is not None:
        torch.autograd.graph.increment_version(own)
        for hook in hooks:
            hook()
        return
    with _InPlaceAlready() if any(map(torch_private.is_dtensor, view.state.values())) else nullcontext():
        view.load()


def _holders_of_state(view: ModuleView) -> list[torch.Tensor] | None:
    """The module's parameters and buffers, if `view.state` is exactly those."""
    own: dict[str, torch.Tensor] = {}
    for prefix, module in view.submodules:
        own |= torch_private.own_state(module, prefix)
    if own.keys() == view.state.keys() and all(map(_are_one, own.values(), map(view.state.__getitem__, own))):
        return list(own.values())
    return None


class _InPlaceAlready(TorchFunctionMode):
    """Skips the copy of a DTensor onto itself, for which a new process would spend milliseconds on each shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and _are_one(*args):
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        return func(*args, **(kwargs or {}))


def _are_one(target: Any, source: Any) -> bool:
    if torch_private.is_dtensor(target) and torch_private.is_dtensor(source):
        if torch_private.dtensor_kind(target) != torch_private.dtensor_kind(source):
            return False
        target, source = map(torch_private.local_tensor, (target, source))
    return (
        type(target) in memory.PLAIN_TENSORS
        and type(source) in memory.PLAIN_TENSORS
        and target.layout is source.layout is torch.strided
        and not (target.is_nested or source.is_nested)
        and memory.identity(target) == memory.identity(source)
    )
