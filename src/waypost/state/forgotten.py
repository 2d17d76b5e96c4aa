"""Refusing a scheduler, a scaler or an optimizer that acts on the state's parameters, and that nobody saves."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from waypost.errors import UnsavableError
from waypost.state import schedulers
from waypost.state.findings import Globs
from waypost.state.markers import LOADER_REMEDY, Trainable, is_engine, is_stateful
from waypost.state.optimizer_view import groups_of, identity_of, is_optimizer_like, parameters_of
from waypost.state.reach import reachable
from waypost.state.survey import Behind, find

_STEPS_WATCHED = 100
"""A second optimizer may take its turn only now and then. Later than this, a refusal would cost more than it saves."""
_NAMES = {"scheduler": "sched", "scaler": "scaler", "optimizer": "optim"}
_open: weakref.WeakSet[Forgotten] = weakref.WeakSet()


class Forgotten:
    def __init__(self, state: Mapping[str, Any], allowed: Globs) -> None:
        self._state, self._allowed = state, allowed
        self._steps = 0
        self._hook: Any = None
        self._stepped: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        """At which steps each optimizer has made an update."""
        self._scalers: weakref.WeakKeyDictionary[Any, weakref.ref[Optimizer]] = weakref.WeakKeyDictionary()
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        _open.add(self)

    def watch(self) -> None:
        if self._hook is None and not self._steps:
            self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._note))

    def close(self) -> None:
        _open.discard(self)
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._hook:
            self._hook.remove()

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        steps = self._stepped.setdefault(optimizer, set())
        steps.add(self._steps)
        frame = inspect.currentframe() if len(steps) <= 2 else None
        while frame:  # Nothing leads from an optimizer to the scaler that steps it.
            if frame.f_code.co_name == "step" and isinstance(
                caller := frame.f_locals.get("self"), torch.amp.GradScaler
            ):
                self._scalers[caller] = weakref.ref(optimizer)
            frame = frame.f_back

    @property
    def is_at_first_step(self) -> bool:
        return not self._steps

    def refuse(self, *, is_epochs: bool, with_schedulers: bool) -> None:
        """After each step."""
        if self._steps >= _STEPS_WATCHED:
            return
        self._steps += 1
        if self._steps == _STEPS_WATCHED:
            self._stop_watching()
        if self._steps == 2 and not is_epochs:
            self._refuse_a_loader()
        for kind, suspect in self._left_out(with_schedulers=with_schedulers):
            name, item = type(suspect).__name__, _NAMES[kind]
            while item in self._state:
                item += "2"
            raise UnsavableError(
                f"The script's {name} acts on the state's parameters, but is not in the state, so a resume would begin "
                f'that {kind} anew. Add it: state["{item}"] = {kind}. If the run has checkpoints already, also give '
                f'the Checkpointer allow_missing="{item}". If you mean to leave it out, give allow_unsaved="{name}".'
            )

    def _suspects(self, *, with_schedulers: bool) -> Iterator[tuple[str, Any, Any]]:
        for optimizer, steps in list(self._stepped.items()):
            if len(steps) > 1:  # One that is made for each step needs no saving.
                yield "optimizer", optimizer, optimizer
        for scaler, stepped in list(self._scalers.items()):
            if scaler.is_enabled():
                yield "scaler", scaler, stepped()
        kinds = [self._schedulers_to_look_for()] if with_schedulers else []
        for kind in kinds:
            kinds += kind.__subclasses__()
        for each in gc.get_referrers(*kinds) if kinds else ():
            if type(each) in kinds:
                yield "scheduler", each, schedulers.optimizer_of(each)

    def _schedulers_to_look_for(self) -> type:
        """The search takes longer with each class. All but one leave their mark on an optimizer."""
        optimizers = [*self._stepped, *filter(is_optimizer_like, _objects_in(self._state).values())]
        is_marked = any("initial_lr" in group for each in optimizers for group in groups_of(each))
        return LRScheduler if is_marked else ReduceLROnPlateau

    def _left_out(self, *, with_schedulers: bool) -> list[tuple[str, Any]]:
        new = [each for each in self._suspects(with_schedulers=with_schedulers) if each[1] not in self._judged]
        if not new:
            return []
        ours, saved = _parameters_in(self._state), {each for other in _open for each in _saved_by(other._state)}
        found = []
        for kind, suspect, optimizer in new:
            has_state = kind != "optimizer" or any(_has_values(each) for each in suspect.state.values())
            acts = optimizer is not None and not ours.isdisjoint(map(id, parameters_of([optimizer])))
            if (
                has_state
                and acts
                and _identity(suspect) not in saved
                and not self._allowed.covers(type(suspect).__name__)
            ):
                found.append((kind, weakref.ref(suspect)))
            else:
                self._judged.add(suspect)
        if found:  # The script may have dropped them long ago.
            del new, suspect
            gc.collect()
        alive = [(kind, each) for kind, held in found if (each := held()) is not None]
        parts = {id(part) for _, each in alive for part in schedulers.parts_of(each)}
        return [(kind, each) for kind, each in alive if id(each) not in parts]

    def _refuse_a_loader(self) -> None:
        """An accelerator in the state stands for its loaders too."""
        objects = find(self._state, object).values()
        if any(
            is_stateful(each) and isinstance(each, Iterable) and not isinstance(each, nn.Module) for each in objects
        ):
            return
        for accelerator in getattr(self._state, "accelerators", ()):
            active = accelerator.gradient_state.active_dataloader
            if any(active is each for each in accelerator._dataloaders) and not self._allowed.covers("DataLoader"):
                raise UnsavableError(
                    "The script trains on a DataLoader that the accelerator has prepared, which does not know how far "
                    f'it has come. {LOADER_REMEDY} If you mean to leave it out, give allow_unsaved="DataLoader".'
                )


def _has_values(state: Any) -> bool:
    return any(each is not None for each in state.values()) if isinstance(state, dict) else state is not None


def _identity(value: Any) -> object:
    """Wrappers share their optimizer's groups."""
    return identity_of(value) if is_optimizer_like(value) else id(value)


def _objects_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return find(state, object) | Behind(state).objects


def _parameters_in(state: Mapping[str, Any]) -> set[int]:
    objects = [each.model if isinstance(each, Trainable) else each for each in _objects_in(state).values()]
    in_models = (parameter for each in objects if isinstance(each, nn.Module) for parameter in each.parameters())
    return {*map(id, objects), *map(id, in_models), *map(id, parameters_of(list(filter(is_optimizer_like, objects))))}


def _saved_by(state: Mapping[str, Any]) -> Iterator[object]:
    """In doubt, what an object holds counts as saved by its `state_dict()`. A plain module saves only tensors."""

    def enters(holder: Any, name: str) -> bool:
        kind = type(holder)
        if isinstance(holder, nn.Module) and not is_engine(holder):
            return kind.state_dict is not nn.Module.state_dict or kind.get_extra_state is not nn.Module.get_extra_state
        is_scheduled = name in ("optimizer", "optimizers") and schedulers.as_scheduler(holder) is not None
        return not (is_scheduled or (isinstance(holder, Optimizer) and name in ("state", "param_groups", "scaler")))

    for key, item in _objects_in(state).items():
        if is_stateful(root := item.model if isinstance(item, Trainable) else item):
            held = reachable({key: root}, enters).values()
            yield from (_identity(each) if isinstance(each, Optimizer) or each is root else id(each) for each in held)
