"""Modules, and lists of them such as a rank's pipeline stages. They are loaded strictly by name, in place."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from waypost.errors import MismatchError, UnsavableError
from waypost.format import metadata
from waypost.format.keys import escape, unescape
from waypost.format.record import TensorEntry, ValueEntry
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.state import adapters, in_place, memory, torch_private, versions
from waypost.state.fragments import Fragment
from waypost.state.kinds import structure
from waypost.state.kinds.kind import Kind
from waypost.state.markers import Trainable
from waypost.state.module_view import EXTRA_STATE, ModuleView
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within

_IN_PLACE, _LOOSE = LoadMode(keeps_ties=True), LoadMode(loose=True)


def save(walk: SaveWalk, key: str, given: Any, modules: Sequence[nn.Module | Trainable]) -> Tree:
    seen: dict[str, Any] = {}
    firsts: dict[int, str] = {}
    saved_metadata: dict[str, Any] = {}
    for view in [ModuleView(each, to_save=len(modules) == 1) for each in modules]:
        walk.names.add_module(key, view)
        saved_metadata |= view.metadata()
        names, tensors = view.plain_state() or ([], [])
        if names and walk.add_tensors(list(map(f"{key}/".__add__, names)), tensors, detached=True):
            view.is_described = not view.is_trainable and walk.batches[-1].placed is None
            if 0 in map(torch.Tensor.numel, tensors):
                view.refuse_if_partitioned(key)
            continue
        view.refuse_if_partitioned(key)
        for raw, value in view.state.items():
            name = view.name(raw)
            # A lazy part of a model that has run is one that its data has not reached.
            if name in view.left_out or (type(value) is not torch.Tensor and view.is_unreached(value)):
                continue
            if name not in seen:
                seen[name] = value
                if type(value) is torch.Tensor:
                    walk.add_tensor(value, f"{key}/{name}")
                elif type(value) is Fragment:
                    _save_fragment(walk, f"{key}/{name}", value, firsts)
                else:
                    walk.inside(Within.CONSTRUCTED, walk.entry, value, f"{key}/{name}")
            elif not _same_memory(seen[name], value):
                raise UnsavableError(
                    f"{key} holds two different values called {name}. A list of modules is merged by "
                    "name, as pipeline stages are; put unrelated modules in a dict or an nn.ModuleList."
                )
    return walk.tree(walk.with_metadata(tagged("module", None), saved_metadata), key)


def _save_fragment(walk: SaveWalk, key: str, fragment: Fragment, firsts: dict[int, str]) -> None:
    from waypost.state.kinds import fragments

    fragments.save_tensor(walk, key, [(fragment, fragment.flat)])
    if (first := firsts.setdefault(id(fragment), key)) != key:
        walk.ties[key] = first


def _same_memory(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return one is other
    one, other = (torch_private.local_tensor(t) if torch_private.is_dtensor(t) else t for t in (one, other))
    return one.shape == other.shape and memory.address(one) == memory.address(other)


def contents(modules: Sequence[nn.Module | Trainable]) -> Iterator[tuple[torch.Tensor, int]]:
    for each in modules:
        if isinstance(each, Trainable):
            yield from ((parameter, 1) for parameter in each.model.parameters() if parameter.requires_grad)
        else:
            yield from ((tensor, 1) for tensor in (*each.parameters(), *each.buffers()))


def restore(restorer: Restorer, tree: Tree, key: str, given: Any, modules: Sequence[nn.Module | Trainable]) -> Any:
    entries, findings = restorer.source.entries, restorer.findings
    restorer.taken.add(key)

    @cache
    def inline() -> dict[str, Tree]:
        """Where a state dict was saved in the module's place, its extra state is inside that value."""
        found = restorer.pick(key) if type_of(tree) == "entry" and key in entries else None
        stored = restorer.source.value(found) if found and isinstance(found.entry, ValueEntry) else tree
        branch = restorer.branch(stored.get("value") if type_of(stored) == "object" else stored, key)
        return {part: child for part, _, child in branch.named()} if branch else {}

    views = [ModuleView(module) for module in modules]
    saved_metadata, is_whole = versions.stored(restorer, tree, key)
    for view in views:
        restorer.names.add_module(key, view)
        view.refuse_if_partitioned(key)
        adapting = [prefix for prefix, module in view.submodules if torch_private.adapts_to_loads(module)]
        converting = tuple(versions.give(restorer, key, view, saved_metadata, is_whole=is_whole))
        adapting += converting
        retied = structure.restore(restorer, key, view, is_item=True)
        loaded_frozen, adapted, dropped = [], [], []
        adapter = adapters.as_adapter(view, restorer.source.children.get(key, ())) if "peft" in sys.modules else None
        is_ordinary = not (adapting or retied or adapter or view.quantization)
        for raw, live in _rest_after_bulk(restorer, key, view) if is_ordinary else view.state.items():
            name = view.name(raw)
            below = f"{key}/{adapter.stored.get(name, name) if adapter else name}"
            is_lazy = type(live) is not torch.Tensor and nn.parameter.is_lazy(live)
            if name in retied:
                live = view.state[raw] = retied[name]
            if raw in view.quantization and below in entries:
                _check_quantization(restorer, below, live)
                continue
            if below not in entries and name not in inline():
                if (
                    raw.startswith(converting)
                    and name not in view.left_out
                    and not restorer.terms.allow_missing.covers(below)
                ):
                    dropped.append(raw)
                elif name not in view.left_out and not is_lazy and (adapter is None or name in adapter.names):
                    findings.missing.append(below)
                    findings.wanted |= {below: tuple(live.shape)} if isinstance(live, torch.Tensor | Fragment) else {}
                continue
            if name in view.left_out:
                loaded_frozen.append(name)
            if type(live) is Fragment:
                from waypost.state.kinds import fragments

                fragments.restore_tensor(restorer, below, [(live, live.flat)])
                continue
            is_tensor = isinstance(live, torch.Tensor) and raw.rpartition(".")[2] != EXTRA_STATE
            # What is to be converted gets memory of its own, since a conversion may move it to another's place.
            is_converted = is_tensor and raw.startswith(converting) and type(live) is torch.Tensor and not live.is_meta
            if (
                is_lazy
                or is_converted
                or (is_tensor and adapting and _is_resized(restorer, below, live, raw, adapting))
            ):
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
        for raw in dropped:
            del view.state[raw]
        restorer.then(partial(_load, key, view, loaded_frozen, adapted, bool(converting)), Finishing.MODULES)
        if adapter:
            adapters.check(restorer, key, adapter, saved_metadata.get(""))
    restorer.models.append((key, views))
    return given


def _rest_after_bulk(restorer: Restorer, key: str, view: ModuleView) -> list[tuple[str, Any]]:
    """Match the view's ordinary tensors at once. Returns the entries of its state that need a look of their own."""
    names = dict(zip(view.state, map(view.name, view.state), strict=True))
    keys = {
        raw: f"{key}/{name}"
        for raw, name in names.items()
        if name not in view.left_out and not raw.endswith(EXTRA_STATE)
    }
    with restorer.within(mode=_IN_PLACE):
        done = restorer.decode_in_place(list(keys.values()), list(map(view.state.__getitem__, keys)))
    return [(raw, live) for raw, live in view.state.items() if keys.get(raw) not in done]


def _check_quantization(restorer: Restorer, key: str, live: torch.Tensor) -> None:
    """bitsandbytes cannot load how a weight was quantized, so that must be as it was."""
    stored = restorer.read_now(ENTRY, key, as_rank=restorer.scope.as_rank, to_cpu=True)
    if not (isinstance(stored, torch.Tensor) and stored.dtype == live.dtype and memory.same_bits(stored, live)):
        restorer.findings.problems.append(
            f"{key} differs, and bitsandbytes cannot load it; quantize the same weights in the same way"
        )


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


def _load(key: str, view: ModuleView, loaded_frozen: list[str], adapted: list[str], converts: bool) -> None:
    for raw in adapted:
        own: Any = _own_tensor(view, raw)
        if nn.parameter.is_lazy(own):
            own.materialize(view.state[raw].shape)
    try:
        in_place.load(view)
    except RuntimeError as error:
        if not (adapted or converts):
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


def as_dict(restorer: Restorer, tree: Tree, key: str, live: Any) -> Any:
    """A stored module where there is no live one: its state dict."""
    names = [unescape(name) for name in restorer.source.children.get(key, ())]
    if isinstance(live, dict) and live:
        names = [name for name in live if f"{key}/{escape(str(name))}" in restorer.source.entries]
    kind = "dict" if type(live) is dict else "ordered_dict"
    tensors = restorer.decode_plainly(tagged(kind, dict.fromkeys(names, ENTRY)), key, live)
    try:
        return tensors if kind == "dict" else metadata.as_state_dict(tensors, tree, restorer.decode)
    except ValueError as error:
        raise restorer.malformed(key, error) from None


KIND = Kind(save=save, restore=restore, contents=contents, make=as_dict)
