"""A DeepSpeed engine under ZeRO, stored as a model and an optimizer are: by parameter name, whatever the ranks.

The model's entries are the master weights, since its own are only those in a narrower type.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from waypost.errors import UnsavableError
from waypost.format.keys import escape
from waypost.format.record import DEFAULT_PART, TensorEntry
from waypost.format.values import ENTRY, tagged
from waypost.run.merging import all_groups
from waypost.run.reader import first_held
from waypost.state import memory, zero_partitions
from waypost.state.capturer import Capturer, Within
from waypost.state.markers import Trainable
from waypost.state.modules import ModuleView
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.zero_partitions import Fragment

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def take_out(state: Mapping[str, Any]) -> tuple[list[Engine], Mapping[str, Any]]:
    """The engines that use ZeRO, and the state without them and their optimizers."""
    kind: Any = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    engines, rest = list[Engine](), state
    for name, item in state.items() if kind else ():
        engine: Any = item.model if isinstance(item, Trainable) else item
        if isinstance(engine, kind) and engine.zero_optimization() and hasattr(engine.optimizer, "optimizer"):
            taken = [*state, *(each.optimizer_name for each in engines)]
            free = "optim" if "optim" not in taken else f"{name}_optim"
            optimizer_name = next((each for each, value in state.items() if value is engine.optimizer), free)
            engines.append(Engine(name, item, engine, optimizer_name, state))
            rest = {each: value for each, value in rest.items() if each not in (name, optimizer_name)}
    return engines, rest


class Engine:
    def __init__(self, name: str, item: Any, engine: Any, optimizer_name: str, state: Mapping[str, Any]) -> None:
        self.name, self.optimizer_name, self._engine = name, optimizer_name, engine
        self._key, self._optimizer_key, self._is_asked_for = (
            escape(name),
            escape(optimizer_name),
            optimizer_name in state,
        )
        self._inner = engine.optimizer.optimizer
        self._item = item
        # One that is an item of the state is saved as that.
        is_item = any(getattr(value, "scheduler", value) is engine.lr_scheduler for value in state.values())
        self._scheduler = None if is_item else engine.lr_scheduler

    def _look(self) -> tuple[ModuleView, dict[str, Any], dict[str, Fragment]]:
        """By key, the model's entries; and by the first key of each parameter that trains, its fragment."""
        zero_partitions.check(self._engine, self._key)
        view, fragments = ModuleView(self._engine.module), zero_partitions.fragments(self._engine)
        left_out = {name.removeprefix("module.") for name in ModuleView(self._item).left_out}
        entries, trained, seen = {}, {}, set()
        for raw, value in self._engine.module.state_dict(keep_vars=True).items():
            if (name := view.name(raw)) not in left_out:
                fragment, key = fragments.get(id(value)), f"{self._key}/{name}"
                entries[key] = fragment.pieces() if fragment else value.detach() if torch.is_tensor(value) else value
                if fragment and fragment.group is not None and id(value) not in seen:
                    seen.add(id(value))
                    trained[key] = fragment
        return view, entries, trained

    def save(self, walk: Capturer) -> None:
        engine, key = self._engine, self._optimizer_key
        if (
            engine._is_gradient_accumulation_boundary is None
            and engine.micro_steps % engine.gradient_accumulation_steps()
        ):
            raise UnsavableError(
                f"{self._key} is a DeepSpeed engine in the middle of an accumulation, whose gradients cannot be saved. "
                "Make all the batches of one update within one step."
            )
        view, entries, trained = self._look()
        walk.names.add_module(self._key, view)
        for below, value in entries.items():
            if not (isinstance(value, list) and not value):
                walk.within(Within.CONSTRUCTED, value, below)
        walk.tree(tagged("module", None), self._key)
        walk.part = "optim" if key == "optim" else DEFAULT_PART
        for name, fragment in trained.items():
            fields = self._inner.state.get(fragment.flat, {})
            for field, value in fields.items():
                is_flat = torch.is_tensor(value) and value.dim() and value.shape == fragment.flat.shape
                if not is_flat or fragment.size:
                    walk.entry(fragment.pieces(value) if is_flat else value, f"{key}/state/{name}/{escape(field)}")
            walk.tree(tagged("dict", dict.fromkeys(fields, ENTRY)) if fields else None, f"{key}/state/{name}")
        groups = [
            {
                "optimizer": type(self._inner).__name__,
                "options": {name: value for name, value in group.items() if name != "params"},
                "params": [name for name, fragment in trained.items() if fragment.group == number],
            }
            for number, group in enumerate(self._inner.param_groups)
        ]
        walk.within(Within.CONSTRUCTED, groups, f"{key}/param_groups")
        walk.within(Within.CONSTRUCTED, [{"deepspeed": self._progress()}], f"{key}/other")
        walk.tree(tagged("optimizer", None), key)

    def _progress(self) -> dict[str, Any]:
        scaler = getattr(self._engine.optimizer, "loss_scaler", None)
        return {
            **{name: getattr(self._engine, name) for name in COUNTERS},
            "loss_scaler": {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)},
            "lr_scheduler": self._scheduler.state_dict() if self._scheduler else None,
        }

    def restore(self, restorer: Restorer) -> None:
        _, entries, trained = self._look()
        stored = restorer.source.entries
        restorer.taken.add(self._key)
        for key, live in entries.items():
            if isinstance(live, list) and not live:
                restorer.taken.add(key)
            elif key in stored:
                restorer.decode(ENTRY, key, live)
            else:
                restorer.findings.missing.append(key)
        restorer.then(partial(zero_partitions.spread_masters, self._engine.optimizer), turn=1)
        if f"{self._optimizer_key}/param_groups" in stored and not restorer.terms.weights_only:
            self._restore_optimizer(restorer, trained)
        elif self._is_asked_for:
            restorer.findings.missing.append(self._optimizer_key)

    def _restore_optimizer(self, restorer: Restorer, trained: dict[str, Fragment]) -> None:
        key, source = self._optimizer_key, restorer.source
        restorer.take_all(key)
        groups = {name: group for group in all_groups(source, key) for name in group.params}
        states: dict[torch.Tensor, dict[str, Any]] = {}
        options: dict[int, Any] = {}
        for name, fragment in trained.items():
            if name not in groups:
                restorer.findings.missing.append(f"{key}/state/{name}")
                continue
            if fragment.group is not None and fragment.group not in options:
                live = self._inner.param_groups[fragment.group]
                with restorer.within(mode=LoadMode(loose=True)):
                    options[fragment.group] = restorer.decode(groups[name].options, groups[name].key, dict(live))
            state = states.setdefault(fragment.flat, {})
            for field in source.children.get(start := f"{key}/state/{name}", ()):
                entry = first_held(source, f"{start}/{field}").entry
                if isinstance(entry, TensorEntry) and entry.shape == fragment.shape and field != "step":
                    if field not in state:
                        dtype = memory.torch_dtype(entry.dtype, start)
                        state[field] = self._inner.state.get(fragment.flat, {}).get(field)
                        if state[field] is None:
                            state[field] = torch.zeros_like(fragment.flat, dtype=dtype, requires_grad=False)
                    if fragment.size:
                        restorer.decode(ENTRY, f"{start}/{field}", fragment.pieces(state[field]))
                elif field not in state:
                    with restorer.within(mode=LoadMode(loose=True)):
                        state[field] = restorer.decode(ENTRY, f"{start}/{field}")
        other: list[dict[str, Any]] = [{}]
        if f"{key}/other" in source.entries:
            with restorer.within(mode=LoadMode(loose=True)):
                other = restorer.decode(ENTRY, f"{key}/other", [{"deepspeed": self._progress()}])
        restorer.then(partial(self._install, states, options, other[0].get("deepspeed", {})), turn=1)

    def _install(self, states: dict[torch.Tensor, dict[str, Any]], options: dict[int, Any], progress: Any) -> None:
        engine, inner = self._engine, self._inner
        counts_in_ints = not type(inner).__module__.startswith("torch.")  # DeepSpeed's own optimizers do.
        for flat, state in states.items():
            if "step" in state:
                state["step"] = int(state["step"]) if counts_in_ints else torch.as_tensor(state["step"]).float()
            inner.state[flat] = state
        for number, values in options.items():
            inner.param_groups[number].update({name: value for name, value in values.items() if name != "params"})
        for name in progress.keys() & set(COUNTERS):
            setattr(engine, name, progress[name])
        if engine._is_gradient_accumulation_boundary is None:  # The accumulation may have changed with the ranks.
            engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        if scaler := getattr(engine.optimizer, "loss_scaler", None):
            vars(scaler).update(
                {n: v for n, v in progress.get("loss_scaler", {}).items() if n in _SCALER_FIELDS and scaler.dynamic}
            )
        if self._scheduler and progress.get("lr_scheduler"):
            self._scheduler.load_state_dict(progress["lr_scheduler"])
