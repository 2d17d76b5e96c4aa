"""How optimizers are loaded. The checkpoint says what state there is, and each parameter where it goes."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from torch.optim import Optimizer

from waypost.format import containers
from waypost.format.keys import OWN_ITEM, are_plain, item_of
from waypost.format.record import TensorEntry, ValueEntry
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.run.merging import StoredGroup, all_groups, groups_in, plain_optimizer
from waypost.state import memory, torch_fsdp1
from waypost.state.fragments import Fragment
from waypost.state.kinds.kind import DECLINED, Kind
from waypost.state.kinds.optimizer_owners import Owners
from waypost.state.kinds.optimizer_saves import contents, save, save_rest, text_of_tensors
from waypost.state.optimizer_view import (
    Member,
    OptimizerView,
    groups_of,
    in_fragments,
    inner_optimizers,
    loading_exactly,
    parameters_of,
)
from waypost.state.phases import Finishing, Planning
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer

_IMPORTED = ""
"""The kind of an optimizer that came from another format."""
_NO_OPTIONS = tagged("dict", {})
_LATER_OPTIONS = {"amsgrad", "capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused", "maximize"}
"""Those that torch's optimizers have gained over time, and fill in for older state."""


def restore(restorer: Restorer, tree: Tree, key: str, given: Any, optimizers: Sequence[Optimizer]) -> Any:
    outers = list(given) if type(given) in (list, tuple) else [given]
    entries = restorer.source.entries
    if key in entries and f"{key}/param_groups" not in entries and type_of(restorer.tree_at(key)) != "optimizer":
        return DECLINED  # A wrapper with state of its own, or a `state_dict()` that was saved in its place.
    views = [OptimizerView(optimizer, key) for optimizer in optimizers]
    if not all(view.is_standard for view in views):
        return DECLINED
    restorer.later(partial(_restore, restorer, key, views), Planning.OPTIMIZERS)
    if item_of(key) != OWN_ITEM:
        restorer.optimizers[key] = outers
        for number, view in enumerate(views):
            _restore_inner(restorer, f"{key}/{number}" if len(views) > 1 else key, view.holder)
    return given


def restore_as_object(restorer: Restorer, key: str, live: Any, state: Any) -> None:
    # A plain dict may have been moved or cast since it was taken, and torch's own load undoes that.
    is_plain = type_of(restorer.tree_at(key)) != "object" and type(live).load_state_dict is Optimizer.load_state_dict

    def load() -> None:
        with loading_exactly(live, casts=is_plain):
            live.load_state_dict(state)

    if misfit := _misfit(live, state):
        restorer.findings.problems.append(f"{key} is an optimizer here, but was saved {misfit}")
    restorer.optimizers[key] = [live]
    restorer.then(load, Finishing.OPTIMIZERS)
    _restore_inner(restorer, key, live)


def _misfit(live: Any, state: Any) -> str | None:
    """What torch's own `load_state_dict` would find only once the model has been overwritten, or not at all."""
    if type(live).load_state_dict is not Optimizer.load_state_dict:
        return None
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state):
        return "as plain data that is no optimizer's state_dict()"
    saved, sizes = ([len(group["params"]) for group in each] for each in (state["param_groups"], groups_of(live)))
    if saved != sizes:
        return f"as a state_dict() with groups of {saved} parameters, not {sizes}"
    if any(_defining(live) - group.keys() for group in state["param_groups"]):
        return "as the state_dict() of another kind of optimizer"
    return None


def _defining(optimizer: Any) -> set[str]:
    """The options that any release of its class would have stored."""
    return set(getattr(optimizer, "defaults", ())) - _LATER_OPTIONS


def _restore_inner(restorer: Restorer, key: str, outer: Any) -> None:
    for name, optimizer in inner_optimizers(outer).items():
        if (stored := f"{OWN_ITEM}/inner/{key}/{name}") in restorer.source.entries:
            with restorer.within(mode=LoadMode()):
                restorer.decode(ENTRY, stored, optimizer)


def restore_sole_parameters(restorer: Restorer) -> None:
    for key, optimizers in restorer.optimizers.items():
        if restorer.keys_at(start := f"{OWN_ITEM}/parameters/{key}"):
            for number, parameter in enumerate(parameters_of(optimizers)):
                if f"{start}/{number}" in restorer.source.entries and id(parameter) not in restorer.names.by_id:
                    with restorer.within(mode=LoadMode(keeps_ties=True)):
                        restorer.decode(ENTRY, f"{start}/{number}", parameter.detach())


def _restore(restorer: Restorer, key: str, views: list[OptimizerView]) -> None:
    groups_key = f"{key}/param_groups"
    if groups_key not in restorer.source.entries:
        restorer.findings.missing.append(key)
        return
    restorer.taken.add(key)
    numbers = itertools.count()
    found = restorer.pick(groups_key)
    stored = groups_in(restorer.source, found, restorer.scope.as_rank) if found else []
    # A file that torch.save wrote knows its parameters only by position, and so does its import.
    by_position = bool(stored) and all(g.kind == _IMPORTED and all(n[:2] == "%#" for n in g.params) for g in stored)
    for view in views:
        # Earlier releases stored the state of FSDP1's flat parameters as each rank's own.
        view.takes_fragments &= not any(torch_fsdp1.is_flat_name(name) for group in stored for name in group.params)
        view.name_parameters(restorer.names, numbers)
    if by_position:
        numbers = itertools.count()
        for members in (members for view in views for members in view.groups):
            members[:] = [_numbered(member, next(numbers)) for member in members]
    saved_sizes, sizes = [len(group.params) for group in stored], [len(m) for view in views for m in view.groups]
    if by_position and saved_sizes != sizes:
        restorer.findings.problems.append(
            f"{key} was imported with groups of {saved_sizes} parameters, known by position, but has {sizes} here"
        )
    wanted = {member.name for view in views for members in view.groups for member in members}
    if not wanted <= {name for group in stored for name in group.params}:
        stored = all_groups(restorer.source, key)
    by_name: dict[str, list[StoredGroup]] = {}
    for group in stored:
        for name in group.params:
            by_name.setdefault(name, []).append(group)
    if not wanted & by_name.keys() and any(name.startswith("%#") for name in [*wanted, *by_name]):
        restorer.findings.problems.append(
            f"{key} names its state after the model's parameters, so the model must be in the state "
            "both when it is saved and when it is loaded"
        )
    other = _other(restorer, f"{key}/other", views)
    for view, rest in zip(views, other, strict=True):
        if restorer.terms.rewind and len(views) == 1 and view.holder is view.outer:
            _drop_later_groups(restorer, view, len(stored), by_name)
        added = _added_groups(restorer, view, stored, wanted) if len(views) == 1 else []
        options, states, owners = [], [], Owners(restorer, key, view)
        for index, members in enumerate(view.groups + added):
            live = view.options(index) if index < len(view.groups) else {}
            sources = [group for member in members for group in by_name.get(member.name, ())]
            if not members and len(views) == 1:
                sources = stored[index : index + 1]
            if sources and len(views) == 1 and index < len(view.groups):
                origin = next(number for number, group in enumerate(stored) if group is sources[0])
                restorer.group_origins[id(view.outer.param_groups[index])] = origin
            options.append(_options(restorer, key, view, sources, live))
            loaded = _states(restorer, key, view, members, options[-1], owners)
            if sources and sources[0].kind == _IMPORTED and sources[0].options == _NO_OPTIONS:
                restorer.then(partial(_cast_moments, loaded), Finishing.OPTIMIZERS)
            if restorer.findings.cast:
                restorer.then(partial(_follow_casts, restorer, loaded), Finishing.OPTIMIZERS)
            states += loaded
        restorer.then(partial(view.install, options, states, rest, added), Finishing.OPTIMIZERS)
        owners.remember([pair for pair in states if type(pair[0].like) is not Fragment])
    prefix = f"{groups_key}/"
    restorer.taken.update(each for each in restorer.source.entries if each.startswith(prefix))


def _numbered(member: Member, number: int) -> Member:
    return member._replace(name=f"%#{number}", like=member.like if type(member.like) is Fragment else member.parameter)


def _other(restorer: Restorer, key: str, views: list[OptimizerView]) -> list[dict[str, Any]]:
    live = [view.other() for view in views]
    if key not in restorer.source.entries:
        return live
    with restorer.within(mode=LoadMode(loose=True)):
        other = restorer.decode(ENTRY, key, live)
    if type(other) is list and len(other) == len(views) and all(isinstance(each, dict) for each in other):
        return other
    restorer.findings.problems.append(f"{key} is state of whole optimizers, and their number has changed")
    return live


def _drop_later_groups(restorer: Restorer, view: OptimizerView, count: int, stored: Container[str]) -> None:
    """Going back takes away the groups that training has added since, as it will add them again."""
    if 0 < count < len(view.groups) and not any(m.name in stored for members in view.groups[count:] for m in members):
        del view.groups[count:]
        restorer.then(partial(view.outer.param_groups.__delitem__, slice(count, None)), Finishing.MODULES)


def _added_groups(
    restorer: Restorer, view: OptimizerView, stored: list[StoredGroup], wanted: set[str]
) -> list[list[Member]]:
    """The groups that training added with `add_param_group`, as when it unfreezes layers one by one."""
    trailing = stored[len(view.groups) :]
    if not trailing or view.holder is not view.outer:
        return []
    known = {name: (getattr(like, "tensor", like), like) for name, like in restorer.names.by_id.values()}
    for at, inside in restorer.names.fragments.items() if view.takes_fragments else ():
        known |= {name: (restorer.names.by_id[at][1], fragment) for name, fragment in inside}
    names = [name for group in trailing for name in group.params]
    if not all(name in known and name not in wanted for name in names) or len(set(names)) < len(names):
        return []
    return [[Member(name, *known[name], -1) for name in group.params] for group in trailing]


def _options(
    restorer: Restorer, key: str, view: OptimizerView, sources: Iterable[StoredGroup], live: dict[str, Any]
) -> dict[str, Any]:
    distinct = list({id(group): group for group in sources}.values())
    if not distinct:
        return live
    first = distinct[0]
    if clash := next((group for group in distinct if group.options != first.options), None):
        restorer.findings.problems.append(
            f"{key} has {first.params[0]} and {clash.params[0]} in one group, but they were saved with "
            "different options; group the parameters as they were"
        )
        return live
    as_rank = restorer.scope.as_rank if first.rank is None else first.rank
    with restorer.within(mode=LoadMode(loose=True), as_rank=as_rank):
        options = restorer.decode(first.options, first.key, live)
    if not isinstance(options, dict):
        raise restorer.malformed(first.key, "it is not a dict")
    lacking = _defining(view.holder) - options.keys()
    if first.kind == _IMPORTED:  # Other formats keep fewer options, or none.
        if lacking and options.keys() - live.keys() - {"initial_lr"}:
            restorer.findings.problems.append(f"{key} is a {view.kind}, but was saved by another kind of optimizer")
        return {**live, **options}
    if first.kind != view.kind and lacking:
        restorer.findings.problems.append(f"{key} is a {view.kind}, but was saved by a {first.kind}")
    return options


def _states(
    restorer: Restorer, key: str, view: OptimizerView, members: list[Member], options: dict[str, Any], owners: Owners
) -> list[tuple[Member, Any]]:
    on_device = bool(options.get("fused") or options.get("capturable"))
    states = []
    for first, named in in_fragments(members):
        from waypost.state.kinds import fragments

        live = view.packed["state"].get(first.index, {})
        state = fragments.restore_state(restorer, f"{key}/state/", first.parameter, named, live, on_device=on_device)
        states.append((first, state))
    whole = [member for member in members if member.index is not None and type(member.like) is not Fragment]
    keys = [f"{key}/state/{member.name}" for member in whole]
    lives = [view.packed["state"].get(member.index) for member in whole]
    done = _states_in_place(restorer, keys, lives, whole[0].like) if whole else set()
    for member, below, live in zip(whole, keys, lives, strict=True):
        if below in done:
            states.append((member, dict(live)))
            continue
        mode = LoadMode(loose=True, like=member.like, like_key=member.name, on_device=on_device)
        with restorer.within(mode=mode, as_rank=owners.rank_for(member)):
            states.append((member, restorer.decode(ENTRY, below, live)))
    return states


def _states_in_place(restorer: Restorer, keys: list[str], lives: list[Any], like: Any) -> set[str]:
    """Mostly all parameters of a group have the same tensors. Returns the keys of the states that were taken so."""
    fields = tuple(lives[0]) if type(lives[0]) is dict else ()
    if not (fields and are_plain(fields)):
        return set()
    usual, entries = ValueEntry(msgspec.Raw(text_of_tensors(fields))), restorer.source.entries
    states = {
        key: live
        for key, live in zip(keys, lives, strict=True)
        if type(live) is dict and tuple(live) == fields and entries.get(key) == usual
    }
    below = [f"{key}/{field}" for key in states for field in fields]
    with restorer.within(mode=LoadMode(loose=True, like=like)):
        done = restorer.decode_in_place(below, containers.values_in(states.values()))
    taken = states.keys() - {each.rpartition("/")[0] for each in below if each not in done}
    restorer.taken |= taken
    return taken


def _cast_moments(states: list[tuple[Member, Any]]) -> None:
    """llmq and Megatron keep moments in dtypes of their own, and torch's Adam needs those of the parameters."""
    for member, state in states:
        for name in ("exp_avg", "exp_avg_sq"):
            if isinstance(state, dict) and name in state:
                state[name] = state[name].to(member.parameter.dtype)


def _follow_casts(restorer: Restorer, states: list[tuple[Member, Any]]) -> None:
    """State that had the dtype of its parameter goes on having it, where the load has cast that."""
    cast = set(restorer.findings.cast)
    for member, state in states:
        key = member.name if type(member.like) is Fragment else restorer.names.by_id.get(id(member.parameter), [""])[0]
        if key in cast and isinstance(state, dict) and isinstance(entry := restorer.entry_at(key), TensorEntry):
            for name, value in state.items():
                if (
                    name != "step"
                    and isinstance(value, torch.Tensor)
                    and memory.DTYPE_NAMES[value.dtype] == entry.dtype
                ):
                    state[name] = value.to(member.parameter.dtype) if value.dim() or not entry.shape else value


def as_plain_data(restorer: Restorer, tree: Tree, key: str, live: Any) -> Any:
    """A stored optimizer where there is no live one: its groups, and its state by parameter name."""
    groups_key = f"{key}/param_groups"
    if groups_key not in restorer.source.entries:
        raise restorer.malformed(key, "an optimizer without groups")
    if live:
        restorer.findings.problems.append(f"{key} was saved as an optimizer; pass the optimizer itself")
        restorer.take_all(key)
        return live
    found = restorer.pick(groups_key)
    stored = groups_in(restorer.source, found, restorer.scope.as_rank) if found else all_groups(restorer.source, key)

    def options_of(group: StoredGroup) -> Any:
        with restorer.within(as_rank=restorer.scope.as_rank if group.rank is None else group.rank):
            return restorer.decode(group.options, group.key)

    plain = plain_optimizer(stored, options_of, lambda name: restorer.decode(ENTRY, f"{key}/state/{name}"))
    if f"{key}/other" in restorer.source.entries:
        plain["other"] = restorer.decode(ENTRY, f"{key}/other")
    return plain


KIND = Kind(
    save=save,
    restore=restore,
    contents=contents,
    make=as_plain_data,
    save_rest=save_rest,
    restore_rest=restore_sole_parameters,
)
