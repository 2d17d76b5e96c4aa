"""How optimizers are saved: their groups, and their state by parameter name."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from torch import nn
from torch.optim import Optimizer

from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.keys import OWN_ITEM, are_plain, item_of
from waypost.format.record import DEFAULT_PART
from waypost.format.values import ENTRY, Tree, tagged
from waypost.state import torch_private
from waypost.state.fragments import Fragment
from waypost.state.kinds.kind import DECLINED
from waypost.state.markers import Piece
from waypost.state.optimizer_view import (
    Member,
    OptimizerView,
    as_optimizers,
    handed_out,
    in_fragments,
    inner_optimizers,
    only_forwards,
    parameters_of,
)
from waypost.state.save_walk import SaveWalk, Within


def save(walk: SaveWalk, key: str, value: Any, optimizers: Sequence[Optimizer]) -> Tree:
    """One whose `state_dict()` lacks torch's form is declined, and stored as any other object is."""
    given = list(value) if type(value) in (list, tuple) else [value]
    if not all(map(only_forwards, given)):
        return DECLINED
    views = [OptimizerView(optimizer, key) for optimizer in optimizers]
    if not all(view.is_standard for view in views):
        return DECLINED
    walk.out.optimizers += dict.fromkeys(each for view in views for each in (view.outer, view.holder))
    walk.notes.setdefault("optimizers", []).append((key, walk.part, views))  # Until every parameter has its name.
    if item_of(key) != OWN_ITEM:
        walk.optimizers[key] = given
        for number, view in enumerate(views):
            save_inner(walk, view.holder, view.packed, f"{key}/{number}" if len(views) > 1 else key)
    return walk.tree(tagged("optimizer", None), key)


def save_inner(walk: SaveWalk, outer: Any, state: Any, key: str) -> None:
    """A wrapper such as SAM may leave the optimizer inside it out of its `state_dict()`."""
    inner = inner_optimizers(outer)
    covered = set(_dicts_in(state)) if inner else set()
    for name, optimizer in inner.items():
        states = getattr(optimizer, "state", {}).values()
        if as_optimizers(optimizer) == [optimizer] and not any(id(each) in covered for each in states):
            walk.own("inner", f"{key}/{name}", optimizer)


def _dicts_in(value: Any, depth: int = 0) -> Iterator[int]:
    if isinstance(value, dict | list | tuple) and depth < 6:
        yield id(value)
        for child in value.values() if isinstance(value, dict) else value:
            yield from _dicts_in(child, depth + 1)


def save_rest(walk: SaveWalk) -> None:
    for key, walk.part, views in walk.notes.get("optimizers", ()):  # noqa: B020
        groups, numbers, seen = [], itertools.count(), set[str]()
        for view in views:
            for number, fields in enumerate(named := view.named(walk.names, numbers)):
                groups.append({"optimizer": view.kind, "options": view.options(number), "params": list(fields[0])})
                _save_states(walk, f"{key}/state/", *fields, state=view.packed["state"])
            held = set().union(*(names for names, *_ in named)) if len(views) > 1 else set()
            if shared := seen & held:
                raise UnsavableError(
                    f"Two optimizers in {key} update {min(shared)}. A list of optimizers is merged by "
                    "parameter name; put these in a dict."
                )
            seen |= held
        walk.inside(Within.CONSTRUCTED, walk.entry, groups, f"{key}/param_groups")
        if any(other := [view.other() for view in views]):
            walk.inside(Within.CONSTRUCTED, walk.entry, other, f"{key}/other")
        if hashes := {path: each for view in views for path, each in handed_out.get(view.holder, {}).items()}:
            walk.own("handed_out", key, hashes)
    walk.part = DEFAULT_PART
    _save_sole_parameters(walk)


def _save_states(
    walk: SaveWalk,
    prefix: str,
    names: Sequence[str],
    parameters: Sequence[Any],
    likes: Sequence[Any],
    indices: Sequence[Any],
    *,
    state: dict[Any, Any],
) -> None:
    """Of the parameters of one group. Mostly all have the same tensors, and so are taken at once."""
    if Fragment in map(type, likes):
        from waypost.state.kinds import fragments

        members = list(map(Member, names, parameters, likes, indices))
        cut = [(first.parameter, named, state.get(first.index, {})) for first, named in in_fragments(members)]
        fragments.save_states(walk, prefix, cut)
        if not (whole := [member for member in members if type(member.like) is not Fragment]):
            return
        names, _, likes, indices = zip(*whole, strict=True)
    keys, states = list(map(prefix.__add__, names)), list[Any](map(state.get, indices))
    if set(map(type, states)) == {dict} and Piece not in map(type, likes) and len(set(indices)) == len(indices):
        fields, *others = set(map(tuple, states))
        if not others and are_plain(fields):
            ends = [f"/{field}" for field in fields]
            if walk.add_tensors([key + end for key in keys for end in ends], containers.values_in(states)):
                walk.out.values.update(dict.fromkeys(keys, text_of_tensors(fields)))
                return
    for key, (like, index, each) in dict(zip(keys, zip(likes, indices, states, strict=True), strict=True)).items():
        if index is not None:
            walk.like = like
            walk.entry(each, key)
    walk.like = None


def text_of_tensors(fields: Iterable[str]) -> bytes:
    """What is stored for a parameter's state that is a dict of tensors."""
    return msgspec.json.encode(tagged("dict", dict.fromkeys(fields, ENTRY)))


def _save_sole_parameters(walk: SaveWalk) -> None:
    """Those that only an optimizer holds, as master weights are."""
    held = {key: parameters_of(optimizers) for key, optimizers in walk.optimizers.items()}
    if all(map(walk.names.by_id.__contains__, map(id, itertools.chain(*held.values())))):
        return
    # A model may be in the state behind an object of its own.
    stored = {tensor.data_ptr() for batch in walk.batches for tensor in batch.locals}
    stored |= {tensor.data_ptr() for _, parts in walk.described.values() for _, tensor in parts}
    sharded = {each.shape for b in walk.batches for each in b.placed or () if torch_private.is_dtensor(each)}
    for key, parameters in held.items():
        for number, parameter in enumerate(parameters):
            if id(parameter) not in walk.names.by_id:
                if torch_private.is_dtensor(parameter):
                    local = torch_private.local_tensor(parameter)
                    is_stored = local.data_ptr() in stored if local.numel() else parameter.shape in sharded
                else:
                    is_stored = nn.parameter.is_lazy(parameter) or parameter.data_ptr() in stored
                if not is_stored:
                    walk.own("parameters", f"{key}/{number}", parameter.detach())


def contents(optimizers: Sequence[Optimizer]) -> Iterator[tuple[Any, int]]:
    for holder in [getattr(each, "optim", each) for each in optimizers]:
        if state := getattr(holder, "state", None):
            yield list(state.values()), 1
        else:  # It has not stepped yet.
            for group in getattr(holder, "param_groups", ()):
                moments = 2 if "betas" in group else int(bool(group.get("momentum")))
                yield from ((parameter, moments) for parameter in group["params"] if parameter.requires_grad)
