"""Lightning's checkpoint dict as the items of a Waypost checkpoint, and back."""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from waypost.api import load
from waypost.errors import MismatchError, UnsavableError
from waypost.format.containers import name_of
from waypost.interop.framework_run import items_of
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.state.small_values import SmallEncoder

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")
_VERSIONS = "state_dict_metadata"


def to_items(dumped: dict[str, Any]) -> dict[str, Any]:
    rest = dict(dumped)
    items = {"model": rest.pop("state_dict", {}), "epoch": rest.get("epoch")}
    if "optimizer_states" in rest:
        items["optim"] = {str(index): each for index, each in enumerate(rest.pop("optimizer_states"))}
    if versions := getattr(items["model"], "_metadata", None):
        rest[_VERSIONS] = versions
    for key in _HYPERPARAMETERS:
        if key in rest:
            rest[key] = _plain(rest[key], f"trainer/{key}")
    for key in _THEIR_TYPES:
        if isinstance(rest.get(key), type):
            rest[key] = name_of(rest[key])  # Lightning takes a name as well as a class.
    return {**items, "trainer": rest}


def _plain(value: Any, key: str) -> Any:
    """Hyperparameters play no part in a resume, so a class or a function among them must not stop the saves."""
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.Container):
        value = omegaconf.OmegaConf.to_container(value)
    if isinstance(value, Mapping):
        return {name: _plain(child, f"{key}/{name}") for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(child, f"{key}/{index}") for index, child in enumerate(value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return value
    try:
        SmallEncoder().encode(value, key)
    except UnsavableError:
        warnings.warn(
            f"{key} is not plain data, and Waypost stores no pickle, so its repr() is saved in its place. "
            "To leave it out, name it in save_hyperparameters(ignore=...).",
            stacklevel=1,
        )
        return repr(value)
    return value


def _check_origin(checkpoint: Checkpoint) -> None:
    if not {"trainer", "names"} <= items_of(checkpoint):
        raise MismatchError(
            f"{checkpoint.url} was not saved by a Lightning Trainer. To start from its weights, use waypost.load."
        )


def from_items(checkpoint: Checkpoint, *, optimizers: bool) -> dict[str, Any]:
    """The dict that Lightning would have written, with whole tensors on the CPU."""
    _check_origin(checkpoint)
    dumped: dict[str, Any] = checkpoint.read("trainer", rank=0)
    dumped["state_dict"] = OrderedDict(checkpoint.read("model", rank=0))
    if versions := dumped.pop(_VERSIONS, None):
        dumped["state_dict"]._metadata = versions
    if optimizers and "optim" in items_of(checkpoint):
        dumped["optimizer_states"] = [_by_position(each) for each in checkpoint.read("optim", rank=0).values()]
    return dumped


def load_sharded(checkpoint: Checkpoint, module: Any, optimizers: Sequence[Any], timeout: timedelta) -> dict[str, Any]:
    """Load `module` and `optimizers` in place, and return the rest of Lightning's dict. Call on every rank."""
    _check_origin(checkpoint)
    state = {"model": module}
    were_sharded = "optim/0/param_groups" in stored_of(checkpoint).record().entries
    if optimizers and were_sharded:
        state["optim"] = {str(index): each for index, each in enumerate(optimizers)}
    lenient = () if module.strict_loading else "model"
    load(checkpoint, state, allow_missing=lenient, allow_extra=lenient, cast=True, timeout=timeout)
    for index, optimizer in enumerate(() if were_sharded else optimizers):
        _shard_into(optimizer, checkpoint.read(f"optim/{index}", rank=0))
    rest: dict[str, Any] = checkpoint.read("trainer", rank=0)
    return rest


def _shard_into(optimizer: torch.optim.Optimizer, whole: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, like in enumerate(parameters):
        state = whole["state"].get(index, {})
        for name, value in state.items():
            if isinstance(like, DTensor) and isinstance(value, torch.Tensor) and value.shape == like.shape:
                state[name] = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    optimizer.load_state_dict(whole)


def _by_position(optimizer: dict[str, Any]) -> dict[str, Any]:
    """An optimizer that was saved sharded knows its parameters by name; torch's own form counts them."""
    names = [name for group in optimizer.get("param_groups", ()) for name in group["params"]]
    if not any(isinstance(name, str) for name in names):
        return optimizer
    index = {name: position for position, name in enumerate(names)}
    return {
        "state": {index[name]: state for name, state in optimizer["state"].items()},
        "param_groups": [{**g, "params": [index[name] for name in g["params"]]} for g in optimizer["param_groups"]],
    }
