"""A module's `state_dict()` without calling it, for as long as its structure stays the same.

The call costs several times what copying a small tensor does. Its result is trusted only for modules that leave it
wholly to torch, and each save checks again that they do.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from waypost.format import containers, metadata
from waypost.format.keys import unescape
from waypost.state import memory, torch_private


class Index(NamedTuple):
    """Names by position: in `Flat.modules`, or in `Flat.tensors`."""

    signature: list[Any]
    submodules: dict[str, int]
    """By prefix, as `named_modules()` has them."""
    state: dict[str, int]
    """By stored name, as `state_dict()` has them."""
    parameters: dict[str, int]
    """By stored name, as `named_parameters()` has them."""
    metadata: dict[str, Any]


class Flat(NamedTuple):
    names: Index
    modules: list[nn.Module]
    tensors: list[Any]


_indexes: weakref.WeakKeyDictionary[nn.Module, Index] = weakref.WeakKeyDictionary()


def flatten(root: nn.Module, stored_name: Callable[[str], str]) -> Flat | None:
    """None if only `state_dict()` can say what the module saves."""
    if type(root).__hash__ is not object.__hash__ or (modules := torch_private.module_tree(root)) is None:
        return None
    kinds = ("modules", "parameters", "buffers", "non_persistent_buffers_set")
    children, parameters, buffers, _ = members = [torch_private.members_of(modules, kind) for kind in kinds]
    tensors = containers.values_in(parameters + buffers)
    signature = [
        *([list(map(len, each)), list(itertools.chain.from_iterable(filter(None, each)))] for each in members),
        list(map(type, modules)),
        list(map(type, tensors)),
        list(map(type, containers.values_in(children))),
        memory.repeats(list(map(id, modules))),
    ]
    if (index := _indexes.get(root)) is None or index.signature != signature:
        prefixes = [""]
        for prefix, named in zip(prefixes, children, strict=True):  # The list grows as the modules were found.
            prefixes += [f"{prefix}{name}." for name, child in named.items() if child is not None]
        raws = [
            prefix + name
            for each in (parameters, buffers)
            for prefix, own in zip(prefixes, each, strict=True)
            for name in own
        ]
        places = {raw: at for at, raw in enumerate(raws)}
        state = root.state_dict(keep_vars=True)
        if len(places) < len(raws) or not all(
            raw in places and tensors[places[raw]] is each for raw, each in state.items()
        ):
            return None
        positions = {prefix: at for at, prefix in enumerate(prefixes)}
        named = [f"{path}." if path else "" for path, _ in root.named_modules()]
        index = Index(
            signature,
            {prefix: positions[prefix] for prefix in named},
            {stored_name(raw): places[raw] for raw in state},
            {stored_name(raw): places[raw] for raw, _ in root.named_parameters(remove_duplicate=False)},
            unusual_metadata(state, stored_name),
        )
        if len(index.state) < len(state):
            return None
        _indexes[root] = index
    return Flat(index, modules, tensors)


def unusual_metadata(state: dict[str, Any], stored_name: Callable[[str], str]) -> dict[str, Any]:
    """By stored path, the entries of a module's `_metadata` that say more than that it has its first version."""
    unusual = {path: entry for path, entry in (metadata.of(state) or {}).items() if entry != metadata.USUAL}
    return {unescape(stored_name(path and f"{path}.")).removesuffix("."): entry for path, entry in unusual.items()}
