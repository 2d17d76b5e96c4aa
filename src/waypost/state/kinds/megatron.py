"""Megatron-Core's model chunks, stored under the keys and the global shapes of Megatron's own checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from waypost.format.keys import OWN_ITEM
from waypost.format.values import ENTRY, Tree, tagged
from waypost.state import megatron_layout
from waypost.state.kinds import fragments
from waypost.state.kinds.kind import DECLINED, Kind
from waypost.state.markers import Trainable, trained_names
from waypost.state.megatron_layout import NAMINGS, Chunk, Region, model_of
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within
from waypost.state.survey import MARK

FEATURE = "megatron"
_IMPORTED_OBJECTS = "objects"
"""The item in which the import of a `torch_dist` folder has the extra states."""


@dataclass
class Models:
    """What the optimizers and the random streams need to know of the models in one save or load."""

    regions: dict[int, list[tuple[str, Region]]] = field(default_factory=dict)
    """By a parameter's id, each with its key."""
    is_laid_out_anew: bool = False

    @classmethod
    def of(cls, walk: SaveWalk | Restorer) -> Models:
        models: Models = walk.notes.setdefault(FEATURE, cls())
        return models

    def add(self, key: str, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            own: dict[int, list[tuple[str, Region]]] = {}
            for region in chunk.regions:
                own.setdefault(id(region.fragment.flat), []).append((f"{key}/{region.name}", region))
            self.regions = own | self.regions


def _views(key: str, items: Sequence[Any]) -> list[tuple[str, ModuleView]]:
    """For what no state dict has. That goes by a chunk's own names, which hold only for one layout."""
    return [(f"{key}{MARK}{number}", ModuleView(item)) for number, item in enumerate(items)]


def _layout(chunks: Sequence[Chunk]) -> str:
    """A digest of this rank's place in the model."""
    group = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group(check_initialized=False)
    boxes = [[(region.name, *(region.fragment.within or ())) for region in chunk.regions] for chunk in chunks]
    return xxhash.xxh3_64_hexdigest(ascii((boxes, group and dist.get_process_group_ranks(group))).encode())


def save(walk: SaveWalk, key: str, given: Any, items: Sequence[nn.Module | Trainable]) -> Tree:
    chunks = [Chunk(item, key) for item in items]
    Models.of(walk).add(key, chunks)
    held: dict[str, list[fragments.Held]] = {}
    parameters = set()
    for chunk in chunks:
        ranges = megatron_layout.updated_ranges(chunk.item)
        for region in chunk.regions:
            tensor = region.fragment.flat
            if region.is_saved and id(tensor) not in chunk.left_out:
                start, stop = ranges.get(id(tensor), (0, tensor.numel()))
                fragment = region.cut(start, stop, tensor)
                held.setdefault(region.name, []).append((fragment._replace(at=fragment.at + start), tensor))
                parameters.update([region.name] * isinstance(tensor, nn.Parameter))
        for name, (_, state) in chunk.extra_states.items():
            if state is not None:
                walk.within(Within.CONSTRUCTED, state, f"{key}/{name}")
    for name, each in held.items():
        fragments.save_tensor(walk, f"{key}/{name}", each)
    walk.out.parameters.append((key, parameters))
    walk.names.views += _views(key, items)
    walk.own(FEATURE, f"layout/{key}", _layout(chunks))
    return walk.tree(tagged("module", None), key)


def _share_stored(restorer: Restorer, key: str, chunks: list[Chunk]) -> float:
    names = {f"{key}/{region.name}" for chunk in chunks for region in chunk.regions}
    return len(names & restorer.source.entries.keys()) / max(len(names), 1)


def _as_stored(restorer: Restorer, key: str, items: Sequence[Any], own: list[Chunk]) -> list[Chunk]:
    """In the naming that the checkpoint has."""
    share = partial(_share_stored, restorer, key)
    if share(own) == 1 or f"{OWN_ITEM}/{FEATURE}/layout/{key}" in restorer.source.entries:
        return own
    return max([own, *([Chunk(item, key, naming) for item in items] for naming in NAMINGS[1:])], key=share)


def restore(restorer: Restorer, tree: Tree, key: str, given: Any, items: Sequence[nn.Module | Trainable]) -> Any:
    entries, models, own = restorer.source.entries, Models.of(restorer), [Chunk(item, key) for item in items]
    chunks, layout_key = _as_stored(restorer, key, items, own), f"{OWN_ITEM}/{FEATURE}/layout/{key}"
    has_local_names = all(f"{key}/{name}" in entries for chunk in chunks for name in chunk.local_names)
    if layout_key not in entries and has_local_names and _share_stored(restorer, key, chunks) < 1:
        return DECLINED  # It was saved as any other module is, by an earlier release or by `torch.save`.
    models.add(key, chunks)
    restorer.taken.add(key)
    for group in (group for item in items for group in megatron_layout.bucket_groups(item)):
        if group.param_gather_handle is not None:
            group.param_gather_handle.wait()  # Or the weights of before the load would arrive after it.
    for chunk in chunks:
        _restore_chunk(restorer, key, chunk)
    restorer.then(partial(_follow_weights, restorer, chunks), Finishing.OBJECTS)
    stored = restorer.same_world and layout_key in entries and restorer.pick(layout_key)
    if stored and restorer.source.value(stored) == _layout(own):
        restorer.loaded_by_others += (views := _views(key, items))
        restorer.models += [(name, [view]) for name, view in views]
    else:
        models.is_laid_out_anew = True
    return given


def _restore_chunk(restorer: Restorer, key: str, chunk: Chunk) -> None:
    entries, loaded_frozen = restorer.source.entries, set()
    for name, fragment, _ in chunk.regions:
        if id(fragment.flat) in chunk.left_out:
            if f"{key}/{name}" not in entries:
                continue
            loaded_frozen.add(id(fragment.flat))
        fragments.restore_tensor(restorer, f"{key}/{name}", [(fragment, fragment.flat)])
    if loaded_frozen and isinstance(item := chunk.item, Trainable):
        names = [name for name, parameter in item.model.named_parameters() if id(parameter) in loaded_frozen]
        restorer.then(partial(trained_names(item).update, names), Finishing.MODULES)
    states = {}
    for name, (local, live) in chunk.extra_states.items():
        places = (f"{key}/{name}", f"{_IMPORTED_OBJECTS}/{name}", f"{_IMPORTED_OBJECTS}/{name}%2Fshard_0_1")
        if stored := next((each for each in places if each in entries), None):
            with restorer.within(mode=LoadMode(loose=True), is_buffer=True):
                states[local] = restorer.decode(ENTRY, stored)
        elif live is not None and not (torch.is_tensor(live) and not live.numel()):
            restorer.findings.notes.append(f"{key} has extra state that was not saved, and which stays as it is.")
    if states:
        restorer.then(partial(chunk.module.load_state_dict, states, strict=False), Finishing.MODULES)


@torch.no_grad()
def _follow_weights(restorer: Restorer, chunks: Sequence[Chunk]) -> None:
    """The next step makes the weights anew from the master weights, so those that were not loaded must have them."""
    loaded = {tensor.untyped_storage().data_ptr() for _, tensor in restorer.tensors.reads}
    for chunk in chunks:
        ranges = megatron_layout.updated_ranges(chunk.item)
        for parameter in chunk.module.parameters():
            master = getattr(parameter, "main_param", None)
            if master is not None and master.untyped_storage().data_ptr() not in loaded:
                start = max(0, ranges.get(id(parameter), (0, 0))[0])
                master.view(-1).copy_(parameter.view(-1)[start : start + master.numel()])


def contents(items: Sequence[nn.Module | Trainable]) -> Iterator[tuple[torch.Tensor, int]]:
    for item in items:
        ranges = megatron_layout.updated_ranges(item)
        for parameter in model_of(item).parameters():
            start, stop = ranges.get(id(parameter), (0, parameter.numel()))
            if parameter.requires_grad or not isinstance(item, Trainable):
                yield parameter.detach().flatten()[max(start, 0) : max(stop, 0)], 1


KIND = Kind(save=save, restore=restore, contents=contents)
