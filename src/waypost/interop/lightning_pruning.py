"""What `ModelPruning` has done to a model. Lightning's dict has only the pruned weights, or cannot be loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import prune

from waypost.data.torch_loaders import is_called


def _prunable(trainer: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Each parameter's key, module and name, and the copy of its first value that the lottery goes back to."""
    for callback in trainer.callbacks:
        if is_called(callback, "ModelPruning"):
            paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
            for module, name in callback._parameters_to_prune:
                copy = (callback._original_layers or {}).get(id(module))
                first = getattr(copy["data"], name) if copy else None
                yield f"{paths[id(module)]}.{name}".removeprefix("."), module, name, first


def state(trainer: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, module, name, first in _prunable(trainer):
        parameter, found[key] = getattr(module, f"{name}_orig", None), {}
        if parameter is not None:
            found[key] = {"orig": parameter.detach(), "mask": getattr(module, f"{name}_mask")}
        if first is not None:  # On the CPU, the lottery leaves the parameter in the memory of that copy.
            is_shared = parameter is not None and parameter.data_ptr() == first.data_ptr()
            found[key]["first"] = None if is_shared else first.detach()
    return found


def without_masks(weights: dict[str, Any], stored: dict[str, Any]) -> None:
    """For a model that has yet to be pruned."""
    for key in stored:
        if f"{key}_mask" in weights:
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")


def undo(trainer: Any) -> None:
    for _, module, name, _ in _prunable(trainer):
        if hasattr(module, f"{name}_orig"):
            prune.remove(module, name)


@torch.no_grad()
def put(trainer: Any, stored: dict[str, Any]) -> None:
    for key, module, name, first in _prunable(trainer):
        own, parameter = stored.get(key, {}), getattr(module, name)
        if "mask" in own:
            parameter.copy_(own["orig"])
            prune.custom_from_mask(module, name, own["mask"].to(parameter.device))
        if first is not None and "first" in own:
            first.data = parameter.data if own["first"] is None else own["first"].to(first.device)
