"""Lightning's checkpoint dict as the items of a Waypost checkpoint, and back. Lightning itself is not needed."""

from __future__ import annotations

import pkgutil
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from waypost.errors import MismatchError, UnsavableError
from waypost.format.containers import name_of
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.state.small_values import SmallEncoder

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")
_VERSIONS = "state_dict_metadata"
_NAMED, _OMEGACONF = "__waypost_named__", "__waypost_omegaconf__"


def is_lightning(checkpoint: Checkpoint) -> bool:
    return {"trainer", "names"} <= stored_of(checkpoint).record().entries.keys()


def check_origin(checkpoint: Checkpoint) -> None:
    if not is_lightning(checkpoint):
        raise MismatchError(
            f"{checkpoint.url} was not saved by a Lightning Trainer. To start from its weights, use waypost.load."
        )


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
    """Hyperparameters play no part in a resume, so no kind of value among them must stop the saves."""
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.Container):
        return {_OMEGACONF: _plain(omegaconf.OmegaConf.to_container(value), key)}
    if isinstance(value, Mapping):
        return {name: _plain(child, f"{key}/{name}") for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(child, f"{key}/{index}") for index, child in enumerate(value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return value
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        for name in (f"{value.__module__}:{each}" for each in (value.__qualname__, value.__name__)):
            if _look_up(name) is value:
                return {_NAMED: name}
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


def _look_up(name: str) -> Any:
    """Among the modules that the program has imported itself."""
    module, _, path = name.partition(":")
    with suppress(KeyError, AttributeError):
        return reduce(getattr, path.split("."), sys.modules[module])
    return None


class _Unimported:
    """A class or function that this program does not have. Pickled, it is found by the program that loads the file."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __repr__(self) -> str:
        return f"<{self._name}, which has not been imported>"


def _revived(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_revived, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {_NAMED}:
        return _look_up(value[_NAMED]) or _Unimported(value[_NAMED])
    if value.keys() == {_OMEGACONF}:
        try:
            from omegaconf import OmegaConf
        except ImportError:
            raise MismatchError("The hyperparameters are OmegaConf's. Install it: pip install omegaconf") from None
        return OmegaConf.create(_revived(value[_OMEGACONF]), flags={"allow_objects": True})
    return {name: _revived(child) for name, child in value.items()}


def without_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    """Lightning's dict, but for the model and the optimizers."""
    check_origin(checkpoint)
    dumped: dict[str, Any] = checkpoint.read("trainer", rank=0)
    return dumped | {key: _revived(dumped[key]) for key in _HYPERPARAMETERS if key in dumped}


def from_items(checkpoint: Checkpoint, *, optimizers: bool) -> dict[str, Any]:
    """The dict that Lightning would have written, with whole tensors on the CPU."""
    dumped = without_tensors(checkpoint)
    dumped["state_dict"] = OrderedDict(checkpoint.read("model", rank=0))
    if versions := dumped.pop(_VERSIONS, None):
        dumped["state_dict"]._metadata = versions
    if optimizers and "optim" in stored_of(checkpoint).record().entries:
        stored = checkpoint.read("optim", rank=0)  # DeepSpeed has only one, which is then the item itself.
        dumped["optimizer_states"] = list(map(_by_position, [stored] if "param_groups" in stored else stored.values()))
    return dumped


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
