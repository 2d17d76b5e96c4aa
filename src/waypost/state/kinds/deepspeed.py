"""A DeepSpeed engine, stored as a model and an optimizer are: by parameter name, whatever the ranks.

The model's entries are the master weights, since its own are only those in a narrower type.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.keys import escape, unescape
from waypost.format.record import DEFAULT_PART
from waypost.format.values import ENTRY, tagged
from waypost.state import torch_private
from waypost.state.construction import view_of
from waypost.state.kinds import deepspeed_partitions, fragments
from waypost.state.kinds.kind import Kind
from waypost.state.markers import Trainable, is_engine
from waypost.state.module_view import EXTRA_STATE, ModuleView, ParameterNames
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within
from waypost.state.survey import MARK, find

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()
"""By a module whose weights ZeRO's stage 3 has partitioned, its engine."""


def _trains(engine: Any) -> bool:
    optimizer = vars(engine).get("optimizer")
    return optimizer is not None and (not engine.zero_optimization() or hasattr(optimizer, "optimizer"))


def _engines() -> list[Any]:
    """All in this process that train. Nothing leads from a module to its engine."""
    deepspeed: Any = sys.modules.get("deepspeed")
    # The search takes 0.1 s or more, and many a script imports DeepSpeed without using it.
    if not (kind := getattr(deepspeed, "DeepSpeedEngine", None)) or not deepspeed.comm.is_initialized():
        return []
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and _trains(each)]


def _engine_of(item: Any) -> Any:
    """A module under stage 3 has no weights of its own, so it stands for its engine."""
    module = item.model if isinstance(item, Trainable) else item
    if is_engine(module):
        return module if _trains(module) else None
    if not isinstance(module, nn.Module) or not hasattr(next(module.parameters(), None), "ds_tensor"):
        return None
    if module not in _owners:
        _owners.update({each.module: weakref.ref(each) for each in _engines() if each.module is module})
    return _owners[module]() if module in _owners else None


def take_out(state: Mapping[str, Any]) -> tuple[list[Engine], Mapping[str, Any]]:
    """The engines among the items, and the state without them and their optimizers."""
    engines, rest = list[Engine](), state
    for name, item in state.items():
        if (engine := _engine_of(item)) is None:
            continue
        own = [engine.optimizer] + [deepspeed_partitions.inner_optimizer(engine)] * (not engine.zero_optimization())
        given = next((each for each, value in state.items() if any(value is one for one in own)), None)
        if not engine.zero_optimization() and deepspeed_partitions.unsupported(engine):
            continue  # Each rank has its own part, whole, so it is saved as any other module is.
        taken = [*state, *(each.optimizer_name for each in engines)]
        optimizer_name = given or ("optim" if "optim" not in taken else f"{name}_optim")
        engines.append(Engine(name, item, engine, optimizer_name, state))
        rest = {each: value for each, value in rest.items() if each not in (name, optimizer_name)}
    return engines, rest


def refuse_without_optimizer(state: Mapping[str, Any]) -> None:
    """An engine among the objects that `take_out` leaves would be saved as a mere module."""
    objects = find(take_out(state)[1], object)
    for key, value in objects.items():
        engine: Any = value.model if isinstance(value, Trainable) else value
        if is_engine(engine) and _trains(engine) and not any(each is engine.optimizer for each in objects.values()):
            is_odd = not engine.zero_optimization() and deepspeed_partitions.unsupported(engine)
            remedy = "Add its .optimizer to the state" if is_odd else "Make the engine an item of the state itself"
            raise UnsavableError(f"{key} is a DeepSpeed engine whose optimizer would not be saved. {remedy}.")


def follow_weights() -> None:
    """After a load. An engine's next step makes its model's weights anew, so its master weights must have them too."""
    for engine in _engines():
        if engine.zero_optimization_stage() < 3:
            deepspeed_partitions.follow_weights(engine)


class Engine:
    def __init__(self, name: str, item: Any, engine: Any, optimizer_name: str, state: Mapping[str, Any]) -> None:
        self.name, self.optimizer_name, self._engine = name, optimizer_name, engine
        self._key, self._optimizer_key = escape(name), escape(optimizer_name)
        self._item, self._optimizer_item = item, state.get(optimizer_name)
        self._inner = deepspeed_partitions.inner_optimizer(engine)
        # One that is an item of the state is saved as that.
        is_item = any(getattr(value, "scheduler", value) is engine.lr_scheduler for value in state.values())
        self._scheduler = None if is_item else engine.lr_scheduler

    @property
    def constructed(self) -> dict[str, Any]:
        """By key, its parts that have settings."""
        scheduler = {f"{self._optimizer_key}{MARK}lr_scheduler": self._scheduler} if self._scheduler else {}
        return {self._optimizer_key: self._inner, **scheduler}

    def _look(self, names: ParameterNames) -> tuple[ModuleView, dict[str, Any], list[fragments.Group]]:
        """By key, the model's entries; and the optimizer's groups, if it works on flat tensors."""
        deepspeed_partitions.check(self._engine, self._key)
        view, partitions = ModuleView(self._engine.module), deepspeed_partitions.partitions(self._engine)
        masters = deepspeed_partitions.whole_masters(self._engine)
        left_out = ModuleView(self._item).left_out
        if is_engine(getattr(self._item, "model", None)):
            left_out = {name.removeprefix("module.") for name in left_out}
        names.add_module(self._key, view)
        entries, trained, seen = {}, dict[tuple[int, torch.Tensor], list[Any]](), set()
        for raw, value in self._engine.module.state_dict(keep_vars=True).items():
            if (name := view.name(raw)) not in left_out:
                fragment, group = partitions.get(id(value), (None, None))
                key, whole = f"{self._key}/{name}", masters.get(id(value), value)
                entries[key] = fragment.pieces() if fragment else whole.detach() if torch.is_tensor(whole) else whole
                if id(value) not in seen:
                    seen.add(id(value))
                    if fragment and group is not None:
                        trained.setdefault((group, fragment.flat), []).append((key, fragment))
                    elif whole is not value:
                        names.add_tensor(key, whole)
        inner = self._inner
        groups = [fragments.Group(inner, options, []) for options in inner.param_groups]
        for (group, flat), named in trained.items():
            groups[group].members.append(fragments.Trained(flat, named, inner.state.get(flat, {})))
        return view, entries, groups

    def save(self, walk: SaveWalk) -> None:
        engine, key = self._engine, self._optimizer_key
        if (
            engine._is_gradient_accumulation_boundary is None
            and engine.micro_steps % engine.gradient_accumulation_steps()
        ):
            raise UnsavableError(
                f"{self._key} is a DeepSpeed engine in the middle of an accumulation, whose gradients cannot be saved. "
                "Make all the batches of one update within one step."
            )
        _, entries, groups = self._look(walk.names)
        walk.of_compounds.append((self._key, view_of(self._item)))
        for below, value in entries.items():
            if not (isinstance(value, list) and not value):
                walk.within(Within.CONSTRUCTED, value, below)
        walk.tree(tagged("module", None), self._key)
        walk.part = "optim" if key == "optim" else DEFAULT_PART
        progress = {"deepspeed": self._progress()}
        walk.within(Within.CONSTRUCTED, [progress], f"{key}/other")
        if deepspeed_partitions.is_flat(engine):
            fragments.save_optimizer(walk, key, groups)
        elif torch_private.takes_load_hooks(self._inner):
            with self._inner.register_state_dict_post_hook(lambda _, packed: packed.update(progress)):
                walk.entry(self._inner, key)  # With the progress beside whatever else it has in `other`.
        else:
            walk.entry(self._inner, key)

    @property
    def _scaler(self) -> Any:
        optimizer = self._engine.optimizer
        return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None)

    def _progress(self) -> dict[str, Any]:
        scaler = self._scaler
        return {
            **{name: getattr(self._engine, name) for name in COUNTERS},
            "loss_scaler": {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)},
            "lr_scheduler": self._scheduler.state_dict() if self._scheduler else None,
        }

    def restore(self, restorer: Restorer) -> None:
        stored, optimizer_key = restorer.source.entries, self._optimizer_key
        restorer.models.append((self._key, [as_given := view_of(self._item)]))
        restorer.loaded_by_others.append((self._key, as_given))
        if self._was_saved_as_a_module(restorer):
            restorer.decode(ENTRY, self._key, self._item)
            if self._optimizer_item is not None:
                restorer.decode(ENTRY, optimizer_key, self._optimizer_item)
            return
        view, entries, groups = self._look(restorer.names)
        restorer.taken.add(self._key)
        for key, live in entries.items():
            if isinstance(live, list) and not live:
                restorer.taken.add(key)
            elif key in stored:
                self._restore_entry(restorer, view, key, live)
            else:
                restorer.findings.missing.append(key)
                if isinstance(live, torch.Tensor | list):
                    shape = live[0].global_shape if isinstance(live, list) else live.shape
                    restorer.findings.wanted[key] = tuple(shape)
        restorer.then(partial(deepspeed_partitions.spread_masters, self._engine), Finishing.OPTIMIZERS)
        is_flat = deepspeed_partitions.is_flat(self._engine)
        if (
            f"{optimizer_key}/param_groups" if is_flat else optimizer_key
        ) in stored and not restorer.terms.weights_only:
            if is_flat:
                restorer.take_all(optimizer_key)
                for group, loaded in zip(
                    groups, fragments.restore_optimizer(restorer, optimizer_key, groups), strict=True
                ):
                    restorer.then(partial(fragments.install, group, *loaded), Finishing.OPTIMIZERS)
            else:
                restorer.decode(ENTRY, optimizer_key, self._inner)
            self._restore_progress(restorer)
        elif self._optimizer_item is not None:
            restorer.findings.missing.append(optimizer_key)

    def _was_saved_as_a_module(self, restorer: Restorer) -> bool:
        """As an engine without ZeRO is in older runs: by its own `state_dict()`, whose names begin with `module.`."""
        names = restorer.source.children.get(self._key, ())
        is_prefixed = bool(names) and all(name.startswith("module.") for name in names)
        return is_prefixed and not self._engine.zero_optimization() and not hasattr(self._engine.module, "module")

    def _restore_entry(self, restorer: Restorer, view: ModuleView, key: str, live: Any) -> None:
        name = key.removeprefix(f"{self._key}/")
        if name.rpartition(".")[2] != EXTRA_STATE:
            with restorer.within(mode=LoadMode(keeps_ties=True), is_buffer=name not in view.parameters):
                restorer.decode(ENTRY, key, live)
        elif owner := view.owner(unescape(name)):
            with restorer.within(mode=LoadMode(loose=True)):
                restorer.then(partial(owner.set_extra_state, restorer.decode(ENTRY, key, live)), Finishing.OPTIMIZERS)

    def _restore_progress(self, restorer: Restorer) -> None:
        if (key := f"{self._optimizer_key}/other") in restorer.source.entries:
            with restorer.within(mode=LoadMode(loose=True)):
                other = restorer.decode(ENTRY, key, [{"deepspeed": self._progress()}])
            restorer.then(partial(self._put_progress, other[0].get("deepspeed", {})), Finishing.OBJECTS)

    def _put_progress(self, progress: Any) -> None:
        engine, scaler = self._engine, self._scaler
        for name in progress.keys() & set(COUNTERS):
            setattr(engine, name, progress[name])
        if engine._is_gradient_accumulation_boundary is None:  # The accumulation may have changed with the ranks.
            engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False):
            stored = progress.get("loss_scaler", {})
            vars(scaler).update({name: stored[name] for name in _SCALER_FIELDS if stored.get(name) is not None})
        if self._scheduler and progress.get("lr_scheduler"):
            self._scheduler.load_state_dict(progress["lr_scheduler"])


KIND = Kind(take_out=take_out, before_training=refuse_without_optimizer, after_load=follow_weights)
