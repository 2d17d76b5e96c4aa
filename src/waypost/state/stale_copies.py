"""Refusing a `state_dict()` that stands in a Checkpointer's state for an object that training goes on with.

Such a dict is a copy: a save would store it as it was at the start, and a resume would fill only the copy. One that is
kept beside its object, as the best so far is, is data like any other.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.keys import escape
from waypost.state import memory, schedulers, torch_private
from waypost.state.markers import PerRank, Trainable, is_engine, is_stateful
from waypost.state.module_view import EXTRA_STATE
from waypost.state.optimizer_view import groups_of, inner_optimizers, is_optimizer_like, parameters_of
from waypost.state.survey import Behind

T = TypeVar("T")

_MAX_CHILDREN = 256
_MAX_DEPTH = 16
_SCALER = frozenset({"scale", "growth_factor", "backoff_factor", "growth_interval"})
_SCHEDULER = frozenset({"_step_count", "_last_lr", "base_lrs", "_schedulers"})


def refuse(state: Mapping[str, Any]) -> None:
    found = [pair for name, item in state.items() for pair in _below(item, escape(name), 0)]
    copies = [(key, value, kind) for key, value in found if (kind := _kind(value))]
    if not copies:
        return
    job = _Job([value for _, value in found if not _kind(value)] + list(Behind(state).objects.values()))
    weights = [value for _, value, kind in copies if kind == "model"]
    job.add_aliased(weights)
    for key, value, kind in copies:
        if not job.has(kind, value):
            unless = " If the script itself updates these tensors, give dict(...) of it." * (kind == "model")
            raise UnsavableError(
                f"{key} is the state_dict() of {'an' if kind == 'optimizer' else 'a'} {kind}: a copy that training "
                f"leaves behind, and that a resume would fill in vain. Give the {kind} itself under the same name; it "
                f"then takes over what the run has stored there.{unless}"
            )


def _kind(value: Any) -> str | None:
    if not isinstance(value, dict):
        return None
    groups = value.get("param_groups")
    if isinstance(value.get("state"), dict) and type(groups) is list and groups:
        return "optimizer" if all(isinstance(each, dict) and "params" in each for each in groups) else None
    if "_last_lr" in value or ("last_epoch" in value and any(name in value for name in _SCHEDULER)):
        return "scheduler"
    if all(name in value for name in _SCALER):
        return "scaler"
    return "model" if value and "_metadata" in getattr(value, "__dict__", ()) else None


def _below(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    value = value.obj if isinstance(value, PerRank) else value
    yield key, value.model if isinstance(value, Trainable) else value
    is_large = isinstance(value, dict | list | tuple | set) and len(value) > _MAX_CHILDREN
    is_leaf = depth == _MAX_DEPTH or is_large or _kind(value) or is_stateful(value)
    if not is_leaf and (branch := containers.split(value)) and len(branch.children) <= _MAX_CHILDREN:
        for part, _, child in branch.named():
            yield from _below(child, f"{key}/{part}", depth + 1)


def _alive(kind: type[T]) -> list[T]:
    """Nothing leads from a dict to the object that made it."""
    gc.collect()
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _address(tensor: torch.Tensor) -> Any:
    local = torch_private.local_tensor(tensor) if torch_private.is_dtensor(tensor) else tensor
    is_plain = type(local) in memory.PLAIN_TENSORS and local.layout is torch.strided
    return local.data_ptr() if is_plain else None


class _Job:
    """The live objects in a state."""

    def __init__(self, objects: list[Any]) -> None:
        for engine in [each for each in objects if is_engine(each)]:
            objects += [engine.optimizer, engine.lr_scheduler]
        optimizers = [each for each in objects if is_optimizer_like(each)]
        self._objects = objects + [inner for each in optimizers for inner in inner_optimizers(each).values()]
        self._objects += [scheduler for each in objects if (scheduler := schedulers.as_scheduler(each))]
        self._objects += [part for each in self._objects if is_stateful(each) for part in schedulers.parts_of(each)]
        self._models = [each for each in objects if isinstance(each, nn.Module)]
        self._has_aliases = False

    def add_aliased(self, weights: list[dict[str, Any]]) -> None:
        """A model's `state_dict()` shares the parameters' memory, until the model is moved or the dict is copied."""
        if weights and not self._models:
            shared = {_address(each) for each in _alive(nn.Parameter) if not nn.parameter.is_lazy(each)}
            self._has_aliases = any(
                not any(str(name).endswith(EXTRA_STATE) for name in each)
                and any(_address(tensor) in shared for tensor in each.values() if isinstance(tensor, torch.Tensor))
                for each in weights
            )

    def has(self, kind: str, copy: dict[str, Any]) -> bool:
        """Whether the object that `copy` came from is in the state too."""
        if kind == "model":
            return bool(self._models) or self._has_aliases
        if kind == "scaler":
            return any(hasattr(type(each), "get_growth_factor") for each in self._objects)
        if kind == "scheduler":
            alike = [each for each in _alive(LRScheduler) if "optimizer" in vars(each) and _has_fields(each, copy)]
            others = [each for each in self._objects if not isinstance(each, LRScheduler)]
            return self._are_in(alike, [each.optimizer for each in alike], any(map(schedulers.as_scheduler, others)))
        sizes = [len(group["params"]) for group in copy["param_groups"]]
        same = [each for each in _alive(Optimizer) if [len(g["params"]) for g in groups_of(each)] == sizes]
        return self._are_in(same, same, not same and any(map(is_optimizer_like, self._objects)))

    def _are_in(self, candidates: list[Any], optimizers: list[Any], has_other: bool) -> bool:
        """One must be, and none that acts on the state's parameters may be left out."""
        inside = set(map(id, self._objects))
        ours = {id(parameter) for model in self._models for parameter in model.parameters()}
        return (has_other or not inside.isdisjoint(map(id, candidates))) and not any(
            id(each) not in inside and not ours.isdisjoint(map(id, parameters_of([optimizer])))
            for each, optimizer in zip(candidates, optimizers, strict=True)
        )


def _has_fields(scheduler: LRScheduler, copy: dict[str, Any]) -> bool:
    return all(name in vars(scheduler) for name in copy)
