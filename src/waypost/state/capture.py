"""Taking the state apart for a save: tensors by key, still live, and every other value as JSON."""

from __future__ import annotations

import enum
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from waypost.device import Accelerator
from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.containers import Branch, name_of
from waypost.format.keys import OWN_ITEM, are_plain, escape, item_of
from waypost.format.record import DEFAULT_PART
from waypost.format.values import ENTRY, MAX_DEPTH, Tree, tagged
from waypost.state import (
    construction,
    ddp,
    frozen_base,
    gradients,
    memory,
    metrics,
    packing,
    pretrained,
    settings,
    structure,
    torch_private,
    zero,
)
from waypost.state.capturer import Capturer, Within
from waypost.state.describing import Describer
from waypost.state.explaining import explained
from waypost.state.manifest import Captured
from waypost.state.markers import PerRank, Piece, Trainable, as_pieces, is_stateful, refuse_plain_loader
from waypost.state.modules import ModuleView, as_modules
from waypost.state.optimizers import (
    OptimizerView,
    as_optimizers,
    handed_out,
    inner_optimizers,
    is_optimizer_like,
    only_forwards,
    parameters_of,
)
from waypost.state.streams import Stream, global_streams, stream_of
from waypost.state.survey import Held
from waypost.state.tracker import Tracker

# Lower case only, because two file names must differ on every filesystem.
_PART_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")

_MAX_PARTS = 8
_MANY = 16
_TOO_MANY_TO_LOOK_AT = 100_000
_ENTRY_TEXT = msgspec.Raw(msgspec.json.encode(ENTRY))


@explained("saved")
def capture(
    state: Mapping[str, Any],
    members: Sequence[int],
    *,
    rng: bool,
    own: Mapping[str, Any] | None = None,
    tracker: Tracker | None = None,
    describer: Describer | None = None,
    early: bool = False,
) -> Captured:
    """Call `state_dict()` on everything in `state`, and refuse by key what could not be loaded again.

    `early` is for a look before the first step, which passes over whatever may not be ready yet.
    """
    torch_private.require_tensors()
    walk = _Look(members) if early else Capture(members, models=tracker.models if tracker else None)
    parts = [name for name in state if _has_own_shards(name, state[name])][:_MAX_PARTS]
    given, (engines, state) = state, zero.take_out(state)
    for engine in engines:
        walk.part = engine.name if engine.name in parts else DEFAULT_PART
        engine.save(walk)
    for name, value in state.items():
        walk.part = name if name in parts else DEFAULT_PART
        walk.entry(value, escape(name))
    walk.finish_optimizers()
    walk.part = DEFAULT_PART
    walk.keep_sole_parameters()
    views, held = walk.names.views.copy(), Held(state)
    behind = [(key, ModuleView(view.module, to_save=True)) for key, view in held.views] if walk.models else []
    models = [] if early else views + behind
    buffers = structure.save_buffers(walk, models)
    if not early:
        adapted = [(escape(each.name), construction.view_of(given[each.name])) for each in engines]
        frozen_base.save(walk, models + adapted)
    for key, view in () if early else views:
        pretrained.save(walk, key, view)
    for key, view in views + held.views:
        if "torchmetrics" in sys.modules:
            metrics.save(walk, key, view)
        ddp.save(walk, key, view)
    if tracker and early:
        gradients.check(walk, held)
    elif tracker:
        gradients.save(walk, held, tracker.behind_masters)
        settings.save(walk, tracker.constructed)
    for name, value in (own or {}).items():
        walk.entry(value, f"{OWN_ITEM}/{name}")
    if rng:
        for key, stream in global_streams(Accelerator.find(may_start=False)).items():
            walk.stream(stream, key)
    walk.finish_rows()
    if tracker or walk.shared:
        walk.own("shared", None, dict(walk.shared))
    described = walk.describe(describer := describer or Describer())
    if tracker and not early:
        structure.save(walk, tracker, given, models, buffers, describer.memo)
    captured = walk.complete(described)
    if len(members) > 1 and not early:
        captured.copies = ddp.copies([view for _, view in views + held.views])
    return captured


def _has_own_shards(name: str, value: Any) -> bool:
    """Models and optimizers get files of their own, so that the weights alone are easy to take."""
    return bool(_PART_NAME.fullmatch(name) and (as_modules(value) or as_optimizers(value)))


class Capture(Capturer):
    def __init__(self, members: Sequence[int], *, models: construction.Constructions | None = None) -> None:
        super().__init__(members, models=models)
        self.shared: dict[str, str] = {}
        """For a container that is under several keys, the first of them."""
        self._containers: dict[int, tuple[str, Any]] = {}
        self._optimizers: list[tuple[str, str, list[OptimizerView]]] = []
        self._rows: list[tuple[str, str, Within, Branch, packing.Packed]] = []

    def encode(self, value: Any, key: str | None) -> Tree:
        if key is not None and self._depth < MAX_DEPTH:
            if isinstance(value, torch.Tensor):
                return self._tensor(value, key)
            if type(value) in (bytes, bytearray) and len(value) >= packing.SMALLEST_BYTES:
                return self._packed(packing.pack_bytes(value), key)
        return super().encode(value, key)

    def _encode_branch(self, branch: Branch, key: str | None) -> Tree:
        kind, children, detail = branch
        if key is None or len(children) < _MANY or kind in containers.UNORDERED or self._like is not None:
            return super()._encode_branch(branch, key)
        if not key.endswith("/param_groups") and (packed := packing.pack(branch)):
            self._rows.append((key, self.part, self._within, branch, packed))
            return ENTRY
        tensors = children if isinstance(children, list) else list(children.values())
        if isinstance(tensors[0], torch.Tensor) and (tensors is children or are_plain(children)):
            keys = list(map(f"{key}/".__add__, map(str, range(len(tensors))) if tensors is children else children))
            if self._batch(keys, tensors):
                if any(map(attrgetter("requires_grad"), tensors)) or nn.Parameter in map(type, tensors):
                    for below, tensor in zip(keys, tensors, strict=True):
                        if tensor.requires_grad or type(tensor) is nn.Parameter:
                            self.names.add_tensor(below, tensor)
                trees = [_ENTRY_TEXT] * len(keys) if tensors is children else dict.fromkeys(children, _ENTRY_TEXT)
                return trees if kind == "list" else tagged(kind, trees, detail)
        return super()._encode_branch(branch, key)

    def _packed(self, description: dict[str, Any], key: str) -> Tree:
        self.features.add("packed")
        return tagged("packed", self._inside(Within.GROWN, self.encode, description, key))

    def finish_rows(self) -> None:
        """Long sequences are packed, unless a container or tensor in one is also elsewhere, which only keys can say."""
        while rows := self._rows:
            self._rows, inside = [], [packed.identities for *_, packed in rows]
            tensors = np.unique(packing.addresses_of(itertools.chain(*(batch.locals for batch in self._batches))))
            shared = packing.repeated([np.fromiter(self._containers, np.uint64), tensors, *inside])
            for key, self.part, within, branch, packed in rows:
                if len(shared) and np.isin(packed.identities, shared).any():
                    self.tree(self._inside(within, super()._encode_branch, branch, key), key)
                else:
                    self.tree(self._packed(packed.description, key), key)

    def special(self, value: Any, key: str | None) -> Tree | None:
        if key is None:
            return super().special(value, key)
        if type(value) is dict:
            if self._within is Within.STATE:
                self._note_container(value, key)
            return None
        if type(value) in (np.ndarray, np.memmap):
            return self._array(value, key)
        if (tree := super().special(value, key)) is not None:
            return tree
        if isinstance(value, PerRank):
            self.out.personal.per_rank[key] = value.key
            return self.entry(value.obj, key)
        if pieces := as_pieces(value):
            return self._pieces(pieces, key)
        if modules := as_modules(value):
            return self._modules(modules, key)
        if (optimizers := as_optimizers(value)) and (tree := self._standard_optimizers(value, optimizers, key)):
            return tree
        if stream := stream_of(value):
            return self.stream(stream, key)
        if is_stateful(value):
            return self._stateful(value, key)
        refuse_plain_loader(value, key)
        if branch := containers.split(value):
            if self._within is Within.STATE and branch.kind in containers.MUTABLE:
                self._note_container(value, key)
            return self._encode_branch(branch, key)
        return None if self._within is Within.STATE or isinstance(value, enum.Enum) else self._pickled(value, key)

    def _note_container(self, value: Any, key: str) -> None:
        if (first := self._containers.setdefault(id(value), (key, value))[0]) != key:
            self.shared[key] = first

    def _pickled(self, value: Any, key: str) -> Tree | None:
        if branch := containers.split_instance(value):
            if held := next((name for name, _, child in branch.named() if is_stateful(child)), None):
                raise UnsavableError(
                    f"{key} is a {name_of(type(value))} that holds another object with a state, as {held}, which could "
                    "not be made again. Give it state_dict() and load_state_dict(), or leave it out."
                )
            self.features.add("instances")
            self._note_container(value, key)
            return self._inside(Within.GROWN, self._encode_branch, branch, key)
        if self._within is Within.CONSTRUCTED and callable(value):
            self.features.add("instances")
            return tagged("function", getattr(value, "__qualname__", type(value).__qualname__))
        return None

    def _stateful(self, value: Any, key: str) -> Tree:
        if type(value).__module__.startswith("deepspeed.runtime.zero"):
            raise UnsavableError(
                f"{key} is partitioned by DeepSpeed. Make its engine an item of the state, beside it or in its place."
            )
        state = value.state_dict()
        if is_optimizer_like(value):
            self.optimizers[key] = [value]
            self._keep_inner(value, state, key)
        return self._inside(Within.CONSTRUCTED, self._object, state, key)

    def _standard_optimizers(self, value: Any, optimizers: Sequence[Optimizer], key: str) -> Tree | None:
        given = list(value) if type(value) in (list, tuple) else [value]
        if not all(map(only_forwards, given)):
            return None
        views = [OptimizerView(optimizer, key) for optimizer in optimizers]
        if not all(view.is_standard for view in views):
            return None
        self.out.optimizers += dict.fromkeys(each for view in views for each in (view.outer, view.holder))
        self._optimizers.append((key, self.part, views))  # Until every parameter has its name.
        if item_of(key) != OWN_ITEM:
            self.optimizers[key] = given
            for number, view in enumerate(views):
                self._keep_inner(view.holder, view.packed, f"{key}/{number}" if len(views) > 1 else key)
        return self.tree(tagged("optimizer", None), key)

    def _keep_inner(self, outer: Any, state: Any, key: str) -> None:
        """A wrapper such as SAM may leave the optimizer inside it out of its `state_dict()`."""
        inner = inner_optimizers(outer)
        covered = set(_dicts_in(state)) if inner else set()
        for name, optimizer in inner.items():
            states = getattr(optimizer, "state", {}).values()
            if as_optimizers(optimizer) == [optimizer] and not any(id(each) in covered for each in states):
                self.own("inner", f"{key}/{name}", optimizer)

    def keep_sole_parameters(self) -> None:
        """Those that only an optimizer holds, as master weights are."""
        held = {key: parameters_of(optimizers) for key, optimizers in self.optimizers.items()}
        if all(map(self.names.by_id.__contains__, map(id, itertools.chain(*held.values())))):
            return
        # A model may be in the state behind an object of its own.
        stored = {tensor.data_ptr() for batch in self._batches for tensor in batch.locals}
        stored |= {tensor.data_ptr() for _, parts in self._described.values() for _, tensor in parts}
        sharded = {each.shape for b in self._batches for each in b.placed or () if torch_private.is_dtensor(each)}
        for key, parameters in held.items():
            for number, parameter in enumerate(parameters):
                if id(parameter) not in self.names.by_id:
                    if torch_private.is_dtensor(parameter):
                        local = torch_private.local_tensor(parameter)
                        is_stored = local.data_ptr() in stored if local.numel() else parameter.shape in sharded
                    else:
                        is_stored = nn.parameter.is_lazy(parameter) or parameter.data_ptr() in stored
                    if not is_stored:
                        self.own("parameters", f"{key}/{number}", parameter.detach())

    def stream(self, stream: Stream, key: str) -> Tree:
        return self.tree(tagged("generator", self.encode(stream.get(), None), stream.kind), key)

    def _object(self, state: Any, key: str) -> Tree:
        branch = containers.split(state)
        if branch is not None and branch.kind in containers.KEYED and not is_stateful(state):
            return self.tree(tagged("object", self.encode(state, key)), key)
        # In a box, since the state may need an entry of its own, and this key is taken.
        return self.tree(tagged("object", self.encode({"state": state}, key), "boxed"), key)

    def _modules(self, modules: Sequence[nn.Module | Trainable], key: str) -> Tree:
        seen: dict[str, Any] = {}
        versions: dict[str, Any] = {}
        for view in [ModuleView(each, to_save=len(modules) == 1) for each in modules]:
            self.names.add_module(key, view)
            versions |= view.metadata()
            names, tensors = view.plain_state() or ([], [])
            if names and self._batch(list(map(f"{key}/".__add__, names)), tensors, detached=True):
                view.is_described = not view.is_trainable and self._batches[-1].placed is None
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
                        self._tensor(value, f"{key}/{name}")
                    else:
                        self._inside(Within.CONSTRUCTED, self.entry, value, f"{key}/{name}")
                elif not _same_memory(seen[name], value):
                    raise UnsavableError(
                        f"{key} holds two different values called {name}. A list of modules is merged by "
                        "name, as pipeline stages are; put unrelated modules in a dict or an nn.ModuleList."
                    )
        return self.tree(self.with_metadata(tagged("module", None), versions), key)

    def finish_optimizers(self) -> None:
        self._within = Within.GROWN
        for key, self.part, views in self._optimizers:  # noqa: B020
            groups, numbers, seen = [], itertools.count(), set[str]()
            for view in views:
                for number, (names, _, likes, indices) in enumerate(named := view.named(self.names, numbers)):
                    groups.append({"optimizer": view.kind, "options": view.options(number), "params": list(names)})
                    self._states(f"{key}/state/", names, likes, indices, view.packed["state"])
                held = set().union(*(names for names, *_ in named)) if len(views) > 1 else set()
                if shared := seen & held:
                    raise UnsavableError(
                        f"Two optimizers in {key} update {min(shared)}. A list of optimizers is merged by "
                        "parameter name; put these in a dict."
                    )
                seen |= held
            self._inside(Within.CONSTRUCTED, self.entry, groups, f"{key}/param_groups")
            if any(other := [view.other() for view in views]):
                self._inside(Within.CONSTRUCTED, self.entry, other, f"{key}/other")
            if hashes := {path: each for view in views for path, each in handed_out.get(view.holder, {}).items()}:
                self.own("handed_out", key, hashes)

    def _states(
        self, prefix: str, names: Sequence[str], likes: Sequence[Any], indices: Sequence[Any], state: dict[Any, Any]
    ) -> None:
        """Of the parameters of one group. Mostly all have the same tensors, and so are taken at once."""
        keys, states = list(map(prefix.__add__, names)), list[Any](map(state.get, indices))
        if set(map(type, states)) == {dict} and Piece not in map(type, likes) and len(set(indices)) == len(indices):
            fields, *others = set(map(tuple, states))
            if not others and are_plain(fields):
                ends = [f"/{field}" for field in fields]
                if self._batch([key + end for key in keys for end in ends], containers.values_in(states)):
                    text = msgspec.json.encode(tagged("dict", dict.fromkeys(fields, ENTRY)))
                    self.out.values.update(dict.fromkeys(keys, text))
                    return
        for key, (like, index, each) in dict(zip(keys, zip(likes, indices, states, strict=True), strict=True)).items():
            if index is not None:
                self._like = like
                self.entry(each, key)
        self._like = None


class _Look(Capture):
    def _batch(self, keys: list[str], values: list[Any], *, detached: bool = False) -> bool:
        return len(keys) > _TOO_MANY_TO_LOOK_AT and super()._batch(keys, values, detached=detached)

    def _tensor(self, tensor: torch.Tensor, key: str) -> Tree:
        is_plain = type(tensor) in memory.PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_nested
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or (is_plain and not memory.has_memory(tensor)):
            return ENTRY
        return super()._tensor(tensor, key)

    def _stateful(self, value: Any, key: str) -> Tree:
        """A loader's `state_dict()` may start its workers, and any object's may need a first step."""
        try:
            return ENTRY if hasattr(value, "__iter__") else super()._stateful(value, key)
        except UnsavableError:
            raise
        except Exception:
            return ENTRY


def _dicts_in(value: Any, depth: int = 0) -> Iterator[int]:
    if isinstance(value, dict | list | tuple) and depth < 6:
        yield id(value)
        for child in value.values() if isinstance(value, dict) else value:
            yield from _dicts_in(child, depth + 1)


def _same_memory(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return one is other
    one, other = (torch_private.local_tensor(t) if torch_private.is_dtensor(t) else t for t in (one, other))
    return one.shape == other.shape and memory.address(one) == memory.address(other)
