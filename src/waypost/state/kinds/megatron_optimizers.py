"""Megatron-Core's optimizers, distributed or chained, stored by parameter as any other is; and their scheduler."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from waypost.errors import UnsavableError
from waypost.format.values import ENTRY, Tree, type_of
from waypost.state import megatron_layout
from waypost.state.kinds import fragments, objects
from waypost.state.kinds.fragments import Group, Trained
from waypost.state.kinds.kind import DECLINED, Kind
from waypost.state.kinds.megatron import Models
from waypost.state.phases import Finishing, Planning
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk, Within

_MASTER = "param"
"""The field of a parameter's state that has its master weights."""
_SCALER = "grad_scaler"
_IMPORTED_TENSORS = "optimizer_tensors"
_IMPORTED_MASTER = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?:fp32_)?param\.(.+)")
"""Where the import of a `torch_dist` folder has the master weights."""


def _groups(optimizer: Any, key: str, models: Models, *, to_save: bool) -> list[Group]:
    groups = []
    for member in megatron_layout.members_of(optimizer, key):
        inner, updated = member.optimizer, megatron_layout.updated_by(member)
        for options in inner.param_groups:
            groups.append(Group(inner, options, []))
            for tensor in options["params"]:
                parameter, start, is_master = updated.get(id(tensor), (tensor, 0, False))
                if id(parameter) not in models.regions:
                    raise UnsavableError(
                        f"{key} is a Megatron optimizer, whose state goes by the keys of its model. Put all the model "
                        "chunks that it updates in the state, as a list."
                    )
                regions = [(name, each) for name, each in models.regions[id(parameter)] if each.is_saved or not to_save]
                cuts = [(name, region.cut(start, start + tensor.numel(), tensor)) for name, region in regions]
                state = inner.state.get(tensor, {}) | ({_MASTER: tensor.detach()} if is_master else {})
                groups[-1].members.append(Trained(tensor, [each for each in cuts if each[1].size], state))
    return groups


def _scalers(optimizer: Any, key: str) -> list[Any]:
    """Each optimizer in a chain has its own, and the first scales the loss."""
    found = [getattr(member, _SCALER, None) for member in megatron_layout.members_of(optimizer, key)]
    return [each for each in found if each and each.state_dict()]


def save(walk: SaveWalk, key: str, value: Any, _: object) -> Tree:
    if megatron_layout.is_scheduler(value):
        return DECLINED  # It is saved as any other object is.
    walk.out.optimizers += [member.optimizer for member in megatron_layout.members_of(value, key)]
    walk.notes.setdefault(__name__, []).append((key, walk.part, value))  # Until every parameter has its key.
    return ENTRY


def save_rest(walk: SaveWalk) -> None:
    for key, walk.part, optimizer in walk.notes.get(__name__, ()):  # noqa: B020
        groups = _groups(optimizer, key, Models.of(walk), to_save=True)
        fragments.save_optimizer(walk, key, groups, of_layout=["is_expert_parallel"])
        if scalers := _scalers(optimizer, key):
            walk.within(Within.CONSTRUCTED, [{_SCALER: [each.state_dict() for each in scalers]}], f"{key}/other")


def restore(restorer: Restorer, tree: Tree, key: str, live: Any, _: object) -> Any:
    if megatron_layout.is_scheduler(live):
        return objects.restore(restorer, tree, key, live, None, partial(_load_scheduler, live))
    if f"{key}/param_groups" in restorer.source.entries and type_of(restorer.tree_at(key)) == "optimizer":
        restorer.later(partial(_restore, restorer, key, live), Planning.OPTIMIZERS)
    elif key in restorer.source.entries:
        return DECLINED  # An earlier release stored it as any other object.
    else:
        restorer.findings.missing.append(key)
    return live


def _load_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    scheduler.num_steps = 0  # Its `load_state_dict` adds the stored steps to its own.
    scheduler.load_state_dict(state)


def _restore(restorer: Restorer, key: str, optimizer: Any) -> None:
    groups = _groups(optimizer, key, Models.of(restorer), to_save=False)
    for group, (options, states) in zip(groups, fragments.restore_optimizer(restorer, key, groups), strict=True):
        restorer.then(partial(_install, group, options, states), Finishing.OPTIMIZERS)
    _restore_imported_masters(restorer, [member for group in groups for member in group.members])
    if (other := f"{key}/other") in restorer.source.entries:
        with restorer.within(mode=LoadMode(loose=True), is_buffer=True):
            stored = restorer.decode(ENTRY, other)[0].get(_SCALER, ())
        for number, scaler in enumerate(_scalers(optimizer, key) if stored else ()):
            restorer.then(partial(scaler.load_state_dict, stored[min(number, len(stored) - 1)]), Finishing.OPTIMIZERS)


def _restore_imported_masters(restorer: Restorer, members: Sequence[Trained]) -> None:
    matches = filter(None, map(_IMPORTED_MASTER.fullmatch, restorer.source.children.get(_IMPORTED_TENSORS, ())))
    keys = {match[1]: f"{_IMPORTED_TENSORS}/{match[0]}" for match in matches}
    for tensor, named, state in members if keys else ():
        for name, fragment in named if _MASTER in state else ():
            if stored := keys.get(name.rpartition("/")[2]):
                fragments.restore_tensor(restorer, stored, [(fragment, tensor)])


def _install(group: Group, options: dict[str, Any], states: Sequence[dict[str, Any] | None]) -> None:
    """The fused optimizers of Transformer Engine and Apex count steps in each group, and torch's for each parameter."""
    loaded = [{name: value for name, value in (state or {}).items() if name != _MASTER} for state in states]
    if fragments.is_torchs(group.optimizer):
        for state in filter(None, loaded) if (step := options.pop("step", None)) else ():
            state.setdefault("step", torch.tensor(float(step)))
    elif counts := [int(state.pop("step")) for state in loaded if "step" in state]:
        options["step"] = max(counts)
    fragments.install(group, {name: each for name, each in options.items() if name != "is_expert_parallel"}, loaded)


def contents(claimed: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int]]:
    for group in getattr(claimed[0], "param_groups", ()):
        yield from ((tensor, 3) for tensor in group["params"])  # Master weights, and two moments.


KIND = Kind(save=save, restore=restore, contents=contents, save_rest=save_rest)
