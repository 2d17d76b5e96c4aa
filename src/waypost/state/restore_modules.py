"""Loading modules: strictly by name, in place."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from waypost.errors import MismatchError
from waypost.format.keys import OWN_ITEM, unescape
from waypost.format.record import TensorEntry, ValueEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.state import ddp, memory, metrics, torch_private
from waypost.state.adapters import as_adapter
from waypost.state.markers import Trainable
from waypost.state.modules import EXTRA_STATE, ModuleView
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer

log = logging.getLogger("waypost")

_IN_PLACE, _LOOSE = LoadMode(keeps_ties=True), LoadMode(loose=True)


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
        view.refuse_if_partitioned(key)
        adapting = [prefix for prefix, module in view.submodules if torch_private.adapts_to_loads(module)]
        loaded_frozen, adapted = [], []
        adapter = as_adapter(view, restorer.source.children.get(key, ())) if "peft" in sys.modules else None
        for raw, live in view.state.items():
            name = view.name(raw)
            below = f"{key}/{adapter.stored.get(name, name) if adapter else name}"
            is_lazy = type(live) is not torch.Tensor and nn.parameter.is_lazy(live)
            if below not in entries and name not in inline():
                if name not in view.left_out and not is_lazy and (adapter is None or name in adapter.names):
                    findings.missing.append(below)
                    findings.wanted |= {below: tuple(live.shape)} if isinstance(live, torch.Tensor) else {}
                continue
            if name in view.left_out:
                loaded_frozen.append(name)
            is_tensor = isinstance(live, torch.Tensor) and raw.rpartition(".")[2] != EXTRA_STATE
            if is_lazy or (is_tensor and adapting and _is_resized(restorer, below, live, raw, adapting)):
                adapted.append(raw)
                live, is_tensor = None, False
            elif is_tensor and live.is_meta and (own := _own_tensor(view, raw)) is not None:
                live = restorer.materialize(own, below)
            problems, is_buffer = len(findings.problems), (is_tensor or raw in adapted) and name not in view.parameters
            with restorer.within(mode=_IN_PLACE if is_tensor else _LOOSE, is_buffer=is_buffer):
                loaded = restorer.decode(ENTRY if below in entries else inline()[name], below, live)
            if is_tensor and loaded is not live and live.layout is torch.strided and len(findings.problems) == problems:
                findings.problems.append(_misfit(below, live, loaded))
            view.state[raw] = loaded
        for raw, below in _made_by_hooks(restorer, key, view, adapting):
            adapted.append(raw)
            with restorer.within(mode=_LOOSE, is_buffer=True):
                view.state[raw] = restorer.decode(ENTRY, below)
        restorer.then(partial(_load, key, view, loaded_frozen, adapted), turn=0)
        _restore_unsaved_buffers(restorer, key, view)
        if not restorer.terms.weights_only:
            metrics.restore(restorer, key, view)
            ddp.restore(restorer, key, view)


def _own_tensor(view: ModuleView, raw: str) -> torch.Tensor | None:
    """The parameter or buffer itself, of which `state_dict()` gives an alias."""
    tensor = getattr(view.owner(raw), raw.rpartition(".")[2], None)
    return tensor if isinstance(tensor, torch.Tensor) else None


def _is_resized(restorer: Restorer, key: str, live: torch.Tensor, raw: str, adapting: list[str]) -> bool:
    """Whether the shape differs, where a hook may be there to change it."""
    entry = restorer.entry_at(key) if raw.startswith(tuple(adapting)) and type(live) is torch.Tensor else None
    return isinstance(entry, TensorEntry) and entry.shape != live.shape and not restorer.terms.grow.covers(key)


def _made_by_hooks(restorer: Restorer, key: str, view: ModuleView, adapting: list[str]) -> Iterator[tuple[str, str]]:
    """Stored tensors in whose place a module with load hooks has nothing yet, by their raw names and keys."""
    if not adapting:
        return
    known = set(map(view.name, view.state))
    # A wrapper has the same name as the module inside it, which comes later.
    prefixes = {view.name(prefix): prefix for prefix, _ in view.submodules}
    for below in restorer.keys_at(key)[key in restorer.source.entries :]:
        name = below[len(key) + 1 :]
        owner, dot, leaf = name.rpartition(".")
        prefix = prefixes.get(owner + dot)
        if name in known or "/" in name or prefix is None or restorer.terms.allow_extra.covers(below):
            continue
        raw = prefix + unescape(leaf)
        if prefix in adapting or (raw.startswith(tuple(adapting)) and hasattr(view.owner(raw), leaf)):
            yield raw, below


def _load(key: str, view: ModuleView, loaded_frozen: list[str], adapted: list[str]) -> None:
    for raw in adapted:
        own: Any = _own_tensor(view, raw)
        if nn.parameter.is_lazy(own):
            own.materialize(view.state[raw].shape)
    try:
        # Always, because a hook may have handed out copies, which only this call puts in place.
        with _InPlaceAlready() if any(map(torch_private.is_dtensor, view.state.values())) else nullcontext():
            view.module.load_state_dict(view.state)
    except RuntimeError as error:
        if not adapted:
            raise
        raise MismatchError(
            f"{key} has load hooks, but they did not make it fit what was saved, and it is now partly overwritten. "
            f"Build it as it was saved. {error}"
        ) from None
    view.keep(loaded_frozen)


def _misfit(key: str, live: torch.Tensor, loaded: Any) -> str:
    if not isinstance(loaded, torch.Tensor):
        return f"{key} is a tensor here, but was saved as a {type(loaded).__name__}"
    if loaded.shape != live.shape:
        return f"{key} has shape {tuple(live.shape)}, but was saved with {tuple(loaded.shape)}"
    return f"{key} cannot hold what was saved: its dtype differs, or its elements share memory"


def _restore_unsaved_buffers(restorer: Restorer, key: str, view: ModuleView) -> None:
    """A buffer that the script has computed stays, since that may follow from a setting that has changed."""
    empty: list[tuple[str, torch.Tensor, torch.Tensor]] = []
    restorer.then(partial(_fill, restorer, empty), turn=0)
    for name, buffer in view.unsaved_buffers(key):
        stored = f"{OWN_ITEM}/buffers/{name}"
        entry = restorer.entry_at(stored)
        fits = isinstance(entry, TensorEntry) and entry.shape == buffer.shape
        if buffer.is_meta and fits:
            with restorer.within(is_buffer=True), restorer.tensors.casting():
                restorer.decode(ENTRY, stored, restorer.materialize(buffer, stored))
        elif buffer.is_meta and not restorer.terms.allow_missing.covers(name):
            restorer.findings.problems.append(
                f"{name} is a non-persistent buffer on the meta device, and none of its shape is stored; "
                "give it its values first, or build the model on a real device"
            )
        elif fits and type(buffer) is torch.Tensor and _was_left_empty(buffer, view):
            with restorer.within(is_buffer=True):
                empty.append((name, buffer, restorer.decode(ENTRY, stored)))


def _was_left_empty(buffer: torch.Tensor, view: ModuleView) -> bool:
    """As `to_empty` leaves a model: neither the buffer nor most of the parameters have ever been written to."""
    return torch_private.changes(buffer) == 0 and view.is_unwritten


def _fill(restorer: Restorer, buffers: list[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
    """Each has a name, a live tensor and a stored one."""
    pairs = [(buffer, stored.to(buffer)) for _, buffer, stored in buffers]
    for (name, *_), (buffer, stored), is_same in zip(buffers, pairs, memory.have_same_bits(pairs), strict=True):
        if not is_same:
            if restorer.terms.rank == 0:
                log.warning(
                    "%s takes its stored values, since the model looks uninitialised, as after to_empty().", name
                )
            with torch.no_grad():
                buffer.copy_(stored)
