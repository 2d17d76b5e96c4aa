"""Loading modules: strictly by name, in place."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from waypost.format.record import ValueEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.state import torch_private
from waypost.state.markers import Trainable
from waypost.state.modules import EXTRA_STATE, ModuleView
from waypost.state.restore_tensors import Wish

if TYPE_CHECKING:
    from waypost.state.restore import Restorer


class _InPlaceAlready(TorchFunctionMode):
    """Skips the copy of a DTensor onto itself, for which a new process would spend milliseconds on each shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and _are_one(*args):
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        return func(*args, **(kwargs or {}))


def _are_one(target: Any, source: Any) -> bool:
    if not all(map(torch_private.is_dtensor, (target, source))):
        return False
    one, other = map(torch_private.local_tensor, (target, source))
    return (
        type(one) is type(other) is torch.Tensor
        and one.dtype == other.dtype
        and one.is_set_to(other)
        and torch_private.dtensor_kind(target) == torch_private.dtensor_kind(source)
    )


def restore(restorer: Restorer, tree: Tree, key: str, modules: Sequence[nn.Module | Trainable]) -> None:
    entries, findings = restorer.source.entries, restorer.findings
    restorer.taken.add(key)

    @cache
    def inline() -> dict[str, Tree]:
        """Where a state dict was saved in the module's place, its extra state is inside that value."""
        found = restorer.pick(key) if type_of(tree) == "entry" and key in entries else None
        stored = restorer.source.value(found) if found and isinstance(found.entry, ValueEntry) else tree
        branch = restorer.branch(stored.get("value") if type_of(stored) == "object" else stored, key)
        return {part: child for part, _, child in branch.named()} if branch else {}

    for view in [ModuleView(module) for module in modules]:
        restorer.names.add_module(key, view)
        loaded_frozen = []
        for raw, live in view.state.items():
            name = view.name(raw)
            below = f"{key}/{name}"
            if below not in entries and name not in inline():
                if name not in view.left_out:
                    findings.missing.append(below)
                continue
            if name in view.left_out:
                loaded_frozen.append(name)
            is_tensor = isinstance(live, torch.Tensor) and raw.rpartition(".")[2] != EXTRA_STATE
            problems = len(findings.problems)
            with restorer.within(wish=Wish(loose=not is_tensor), is_buffer=is_tensor and name not in view.parameters):
                loaded = restorer.decode(ENTRY if below in entries else inline()[name], below, live)
            if is_tensor and loaded is not live and live.layout is torch.strided and len(findings.problems) == problems:
                findings.problems.append(_misfit(below, live, loaded))
            view.state[raw] = loaded

        def load(view: ModuleView = view, names: list[str] = loaded_frozen) -> None:
            # Always, because a hook may have handed out copies, which only this call puts in place.
            with _InPlaceAlready() if any(map(torch_private.is_dtensor, view.state.values())) else nullcontext():
                view.module.load_state_dict(view.state)
            view.keep(names)

        restorer.then(load, turn=0)


def _misfit(key: str, live: torch.Tensor, loaded: Any) -> str:
    if not isinstance(loaded, torch.Tensor):
        return f"{key} is a tensor here, but was saved as a {type(loaded).__name__}"
    if loaded.shape != live.shape:
        return f"{key} has shape {tuple(live.shape)}, but was saved with {tuple(loaded.shape)}"
    return f"{key} cannot hold what was saved: its dtype differs, or its elements share memory"
