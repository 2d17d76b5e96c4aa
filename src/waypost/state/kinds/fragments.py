"""Storing `Fragment`s by parameter name and shape, as any other tensor is stored, so they load into any layout."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
import torch

from waypost.format.keys import escape
from waypost.format.layout import Box, Shape
from waypost.format.record import Form, TensorEntry, VariedEntry
from waypost.format.values import ENTRY, Tree, tagged
from waypost.run.merging import StoredGroup, all_groups
from waypost.run.reader import follow
from waypost.state import memory
from waypost.state.describing import refuse_without_bytes
from waypost.state.fragments import Fragment
from waypost.state.manifest import Spec
from waypost.state.markers import Piece
from waypost.state.optimizer_view import put_option
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within

log = logging.getLogger("waypost")

Held: TypeAlias = tuple[Fragment, torch.Tensor]
"""A fragment, and the tensor to take it from: its own `flat`, or one that is laid out as that is."""
Named: TypeAlias = Sequence[tuple[str, Fragment]]
"""The fragments in one tensor of an optimizer, each with its parameter's key."""

_COUNTS = ("step", "mu_product", "eta", "mu")
"""Scalars of torch's optimizers, which have the shape of a parameter that is a scalar too."""


def save_tensor(walk: SaveWalk, key: str, held: Sequence[Held]) -> None:
    fragment, first = held[0]
    checked: dict[int, torch.Tensor] = walk.notes.setdefault(__name__, {})
    if id(first) not in checked:
        refuse_without_bytes(checked.setdefault(id(first), first), key)
    parts = [part for each, flat in held for part in each.parts(flat)]
    if parts or not all(fragment.shape):
        walk.out.personal.pieces[key] = [box for box, _ in parts]
    walk.described[key] = _spec(first.dtype, fragment.shape, walk.part, first.is_cpu), parts


@lru_cache(maxsize=1 << 12)
def _spec(dtype: torch.dtype, shape: Shape, part: str, is_cpu: bool) -> Spec:
    return Spec(memory.DTYPE_NAMES[dtype], shape, part, Form(accelerator=not is_cpu), in_pieces=True)


def restore_tensor(restorer: Restorer, key: str, held: Sequence[Held]) -> None:
    fragment, first = held[0]
    shape, parts = fragment.shape, [part for each, flat in held for part in each.parts(flat)]
    if key not in restorer.source.entries:
        restorer.findings.missing.append(key)
        restorer.findings.wanted[key] = shape
        return
    entry = restorer.entry_at(key) if fragment.is_padded else None
    if isinstance(entry, TensorEntry) and entry.shape != shape and entry.shape[1:] == shape[1:]:
        restorer.findings.notes.append(f"{key} is padded to {shape[0]} rows here, and was to {entry.shape[0]}.")
        shape, parts = entry.shape, _without_padding(restorer, parts, entry.shape[0])
    pieces = [Piece(part, offset=box.offset, global_shape=shape) for box, part in parts]
    # A rank that holds nothing of the tensor still checks its shape.
    nothing = [Piece(first.new_empty([0] * len(shape)), offset=[0] * len(shape), global_shape=shape)] if shape else []
    if pieces or nothing:
        restorer.decode(ENTRY, key, pieces or nothing)
    restorer.taken.add(key)


def _without_padding(
    restorer: Restorer, parts: list[tuple[Box, torch.Tensor]], rows: int
) -> list[tuple[Box, torch.Tensor]]:
    """What lies in the first `rows`. The rest becomes zero."""
    kept = []
    for box, part in parts:
        count = max(0, min(box.size[0], rows - box.offset[0]))
        restorer.then(part[count:].zero_, Finishing.MEMORY)
        kept += [(Box(box.offset, (count, *box.size[1:])), part[:count])] * bool(count)
    return kept


def save_states(walk: SaveWalk, start: str, tensors: Sequence[tuple[torch.Tensor, Named, Any]]) -> None:
    """For each of an optimizer's tensors: its fragments, and its state. `start` is followed by a parameter's key."""
    held: dict[str, list[Held]] = {}
    others: dict[str, Any] = {}
    for parameter, named, state in tensors:
        fields = [(f"/{escape(name)}", value, _is_elementwise(name, value, parameter)) for name, value in state.items()]
        fields = [(end, value.contiguous() if is_cut else value, is_cut) for end, value, is_cut in fields]
        text = _listing(tuple(state))
        for name, fragment in named if parameter.numel() else ():
            walk.out.values[key := start + name] = text
            for end, value, is_cut in fields:
                if is_cut:
                    held.setdefault(key + end, []).append((fragment, value))
                else:
                    # One object under several keys would keep the `Describer` from knowing the state again.
                    others[key + end] = value.detach() if type(value) is torch.Tensor else value
    for key, each in held.items():
        save_tensor(walk, key, each)
    if others and not walk.add_tensors(list(others), list(others.values())):
        for key, value in others.items():
            walk.within(Within.GROWN, value, key)


def _is_elementwise(name: str, value: Any, parameter: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and value.shape == parameter.shape and (bool(value.dim()) or name not in _COUNTS)


@lru_cache(maxsize=64)
def _listing(fields: tuple[str, ...]) -> bytes:
    return msgspec.json.encode(tagged("dict", dict.fromkeys(fields, ENTRY)) if fields else None)


def restore_state(
    restorer: Restorer, start: str, parameter: torch.Tensor, named: Named, live: Mapping[str, Any], *, on_device: bool
) -> dict[str, Any] | None:
    """The state of one of an optimizer's tensors, once the tensors are read. `live` is filled in place."""
    state: dict[str, Any] = {}
    filled: dict[str, list[Fragment]] = {}
    counts: dict[Any, Any] = {}
    live = {} if restorer.terms.grow.patterns else live  # The state of what has grown begins with zeros.
    for name, fragment in named:
        key = start + name
        if not parameter.numel():
            restorer.take_all(key)
            continue
        for field, below, tree in _fields(restorer, key):
            stored = follow(restorer.source, below)[1] if tree == ENTRY else None
            if isinstance(stored, TensorEntry) and _was_elementwise(restorer, field, stored, name, fragment):
                if field not in filled:
                    state[field] = _room(parameter, memory.torch_dtype(stored.dtype, below), live.get(field))
                filled.setdefault(field, []).append(fragment)
                restore_tensor(restorer, below, [(fragment, state[field])])
                continue
            found = restorer.pick(below) if stored else None
            if isinstance(stored, TensorEntry) and len(stored.shape) > int(restorer.same_world):  # Shards are flat.
                restorer.findings.problems.append(
                    f"{below} is not shaped like its parameter, so it cannot be shared out anew; resume in the "
                    f'layout that saved it, or leave that state out, as with Fork(..., without="{key.split("/")[0]}")'
                )
            elif field not in state or (field == "step" and (found.key if found else tree) not in counts):
                with restorer.within(mode=LoadMode(loose=True, like=parameter, on_device=on_device)):
                    value = restorer.decode(tree, below)
                state.setdefault(field, value)
                counts |= {found.key if found else tree: value} if field == "step" else {}
            restorer.take_all(below)
    for field, done in filled.items():
        for _, fragment in named if len(done) < len(named) else ():  # One never had a gradient, and so has no state.
            if not any(fragment is each for each in done):
                restorer.then(partial(_clear, fragment, state[field]), Finishing.MEMORY)
    if len(counts) > 1:
        restorer.then(partial(_take_highest, named[0][0], state, list(counts.values())), Finishing.MEMORY)
    return state or None


def _fields(restorer: Restorer, key: str) -> list[tuple[str, str, Tree]]:
    """Of one parameter's stored state: each name, with its key and its tree."""
    if key not in restorer.source.entries:
        restorer.findings.missing.append(key)
        return []
    if isinstance(restorer.source.entries[key], VariedEntry) and not (restorer.pick(key) and restorer.tree_at(key)):
        restorer.differs(key)
        return []
    restorer.taken.add(key)
    branch = restorer.branch(restorer.tree_at(key), key)
    return [(name, f"{key}/{part}", child) for part, name, child in branch.named()] if branch else []


def _was_elementwise(restorer: Restorer, field: str, entry: TensorEntry, name: str, fragment: Fragment) -> bool:
    weights = restorer.source.entries.get(name)
    has_shape = entry.shape == fragment.shape or (isinstance(weights, TensorEntry) and entry.shape == weights.shape)
    return has_shape and (bool(entry.shape) or field not in _COUNTS)


def _room(parameter: torch.Tensor, dtype: torch.dtype, live: Any) -> torch.Tensor:
    if type(live) is torch.Tensor and (live.shape, live.dtype) == (parameter.shape, dtype) and live.is_contiguous():
        return live
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)


def _clear(fragment: Fragment, flat: torch.Tensor) -> None:
    for _, part in fragment.parts(flat):
        part.zero_()


def _take_highest(name: str, state: dict[str, Any], counts: list[Any]) -> None:
    state["step"] = max(counts, key=float)
    if (least := min(map(float, counts))) < (most := float(state["step"])):
        log.warning(
            "%s now shares one step count with other parameters, whose counts went from %d to %d. All go on from %d.",
            *(name, least, most, most),
        )


class Trained(NamedTuple):
    """One tensor that an optimizer updates."""

    tensor: torch.Tensor
    named: Named
    state: Mapping[str, Any]


class Group(NamedTuple):
    """One parameter group of an optimizer that a library has built over its own flat tensors."""

    optimizer: Any
    options: dict[str, Any]
    """The live group."""
    members: list[Trained]


def save_optimizer(walk: SaveWalk, key: str, groups: Sequence[Group], *, of_layout: Sequence[str] = ()) -> None:
    """`of_layout` are the options that follow from the parallelism, and so are not stored."""
    save_states(walk, f"{key}/state/", [member for group in groups for member in group.members])
    described = [
        {
            "optimizer": type(optimizer).__name__,
            "options": {name: value for name, value in options.items() if name != "params" and name not in of_layout},
            "params": list(dict.fromkeys(name for member in members for name, _ in member.named)),
        }
        for optimizer, options, members in groups
    ]
    walk.within(Within.CONSTRUCTED, described, f"{key}/param_groups")
    walk.tree(tagged("optimizer", None), key)


def restore_optimizer(
    restorer: Restorer, key: str, groups: Sequence[Group]
) -> list[tuple[dict[str, Any], list[dict[str, Any] | None]]]:
    """For each group, its options and the state of each member. The caller hands those to `install`."""
    restorer.taken.update([key, *restorer.keys_at(f"{key}/param_groups")])
    stored = all_groups(restorer.source, key, restorer.scope.as_rank)
    loaded = []
    for number, (_, live, members) in enumerate(groups):
        options: Any = {}
        if source := _origin(stored, number, {name for member in members for name, _ in member.named}):
            restorer.group_origins[id(live)] = int(source.key.split("/")[-2])
            with restorer.within(mode=LoadMode(loose=True)):
                options = restorer.decode(source.options, source.key, dict(live))
        on_device = bool(live.get("fused") or live.get("capturable"))
        states = [restore_state(restorer, f"{key}/state/", *member, on_device=on_device) for member in members]
        loaded.append((options, states))
    return loaded


def _origin(stored: Sequence[StoredGroup], number: int, names: set[str]) -> StoredGroup | None:
    """The stored group that had these parameters. One in the same place goes first, and stands for an empty one."""
    in_order = sorted(stored, key=lambda group: not group.key.endswith(f"/{number}/options"))
    found = next((group for group in in_order if not names.isdisjoint(group.params)), None)
    return found or next((group for group in in_order[:1] if not names and f"/{number}/" in group.key), None)


def install(group: Group, options: Mapping[str, Any], states: Sequence[dict[str, Any] | None]) -> None:
    """torch's optimizers count steps in tensors. Those of DeepSpeed count in ints."""
    optimizer, live, members = group
    written: dict[int, Any] = {}
    live.update({name: put_option(live.get(name), each, written) for name, each in options.items() if name != "params"})
    for member, state in zip(members, states, strict=True):
        if not state:
            optimizer.state.pop(member.tensor, None)
            continue
        if "step" in state:
            step = state["step"]
            state["step"] = torch.as_tensor(step).float() if is_torchs(optimizer) else int(step)
        optimizer.state[member.tensor] = state


def is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.")
