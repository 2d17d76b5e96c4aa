"""Gradients that wait for an optimizer's step, as they do between the batches of an accumulation."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from waypost.format.keys import OWN_ITEM
from waypost.format.layout import from_runs
from waypost.format.record import VariedEntry
from waypost.format.values import ENTRY
from waypost.run.reader import follow, variants
from waypost.state import memory, torch_features, torch_fsdp, torch_fsdp1, torch_private
from waypost.state.kinds.kind import Kind
from waypost.state.module_view import ModuleView, ParameterNames
from waypost.state.optimizer_view import parameters_of
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.survey import Behind

_KEY = f"{OWN_ITEM}/gradients"
_FLAT = "flat"
_APPLIED = "_waypost_applied"
"""On a gradient: how often it had been changed in place when an optimizer last stepped with it."""
_owners: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def _changes(gradient: torch.Tensor) -> int:
    count = torch_private.changes(gradient) or 0
    if type(gradient) is not torch.Tensor and torch_private.is_dtensor(gradient):
        count += torch_private.changes(torch_private.local_tensor(gradient)) or 0
    return count


def mark_applied(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _APPLIED, _changes(gradient))


def _since_applied(gradient: torch.Tensor) -> int | None:
    applied: int | None = getattr(gradient, _APPLIED, None)
    return None if applied is None else _changes(gradient) - applied


def _are_zero(gradients: list[torch.Tensor]) -> list[bool]:
    """With one wait for each device."""
    local = [torch_private.local_tensor(each) if torch_private.is_dtensor(each) else each for each in gradients]
    flags = [each.any() if each.layout is torch.strided else torch.ones((), dtype=torch.bool) for each in local]
    return [not is_set for is_set in memory.are_true(flags)]


class _Place(NamedTuple):
    """Somewhere that a gradient can wait."""

    parameter: torch.Tensor
    like: Any
    gradient: Any
    holder: torch_fsdp.Holder | None
    """None for the parameter's own `grad`."""
    layout: str | None
    """Under FSDP1, whose gradients are each rank's own: a digest of how this rank's shard is made up."""


def _places(
    optimizers: Mapping[str, list[Any]], names: ParameterNames, behind: Behind, others: Iterable[torch.Tensor]
) -> Iterator[tuple[str, _Place]]:
    optimizers, more = {**optimizers, **behind.optimizers}, ParameterNames()
    more.views = behind.views
    known = more.by_id | names.by_id
    held = {
        id(parameter): (known.get(id(parameter)) or (f"{key}/%#{number}", parameter), parameter)
        for key, each in optimizers.items()
        for number, parameter in enumerate(parameters_of(each))
    } | {id(parameter): (known[id(parameter)], parameter) for parameter in others if id(parameter) in known}
    units = [unit for _, view in names.views + more.views for unit in view.units]
    layouts = {at: layout for unit in units for at, layout in unit.layouts().items()}
    unsynced = {id(parameter) for unit in units if unit.has_whole_gradient for parameter in unit.parameters}
    for at, ((name, like), parameter) in held.items():
        if parameter.is_leaf:
            gradient = None if at in unsynced else parameter.grad
            yield f"grad/{name}", _Place(parameter, like, gradient, None, layouts.get(at))
    for holder in _in_fsdp(names.views + more.views) if held else ():
        if (parameter_name := known.get(id(holder.parameter))) is not None:
            place = _Place(holder.parameter, None, holder.value, holder, layouts.get(id(holder.parameter)))
            yield f"{holder.kind}/{parameter_name[0]}", place


def _in_fsdp(views: list[tuple[str, ModuleView]]) -> Iterator[torch_fsdp.Holder]:
    for _, view in views:
        for _, module in view.instances(torch_features.FSDP):
            yield from torch_fsdp.holders(module)
        for unit in view.units:
            yield from unit.holders()


def _check(walk: SaveWalk, behind: Behind) -> None:
    """Before the first step: refuse a torch in which no save could tell whether gradients wait."""
    if walk.optimizers or behind.optimizers:
        list(_in_fsdp(walk.names.views + behind.views))


def _may_wait(walk: SaveWalk, behind: Behind, others: Iterable[torch.Tensor]) -> bool:
    """A quick look, since after most steps none does."""
    parameters = [*others, *parameters_of([*itertools.chain(*(walk.optimizers | behind.optimizers).values())])]
    gradients = [each.grad for each in parameters if each.is_leaf]
    gradients += [holder.value for holder in _in_fsdp(walk.names.views + behind.views)] if parameters else []
    return any(_since_applied(each) != 0 for each in gradients if each is not None)


def save(walk: SaveWalk) -> None:
    behind, others = walk.behind, walk.tracker.behind_masters
    if walk.is_early:
        _check(walk, behind)
        return
    for key, accelerator in accelerators(walk.optimizers | behind.optimizers):
        walk.own("gradients", f"batches/{key}", accelerator.step)
    if not _may_wait(walk, behind, others):
        return
    places = _places(walk.optimizers, walk.names, behind, others)
    waiting = {
        name: place for name, place in places if place.gradient is not None and _since_applied(place.gradient) != 0
    }
    if not waiting:
        return
    index: dict[str, Any] = {}
    for (name, place), is_zero in zip(waiting.items(), _are_zero([p.gradient for p in waiting.values()]), strict=True):
        gradient, index[name] = place.gradient.detach(), "stored"
        if place.holder:
            place.holder.check()
        is_sharded = torch_private.is_dtensor(gradient)
        # One rank's shard may be zero by chance. All are if the gradient has changed just once since it was applied.
        if is_zero and not place.holder and (not is_sharded or _since_applied(place.gradient) == 1):
            index[name] = "zero"
        elif place.layout:
            index[name] = {_FLAT: place.layout}
            walk.features.add(_FLAT)
            walk.own("gradients", name, gradient)
        elif is_sharded and (place.holder or gradient.placements != place.like.placements):
            index[name] = torch_private.describe_dtensor(gradient)
            walk.own("gradients", name, torch_private.local_tensor(gradient))
        else:
            walk.own("gradients", name, gradient, like=place.like)
    walk.own("gradients", None, index)


def restore(restorer: Restorer) -> None:
    behind, others = restorer.behind, restorer.tracker.behind_masters
    for key, accelerator in accelerators(restorer.optimizers | behind.optimizers):
        if (stored := f"{_KEY}/batches/{key}") in restorer.source.entries:
            restorer.then(partial(setattr, accelerator, "step", restorer.decode(ENTRY, stored)), Finishing.VALUES)
    index: dict[str, Any] = {}
    if _KEY in restorer.source.entries:
        own = restorer.pick(_KEY)
        for found in [own] if own else (each for _, each in variants(restorer.source, _KEY)):
            listed = restorer.decode(restorer.source.value(found), None)
            if not isinstance(listed, dict):
                raise restorer.malformed(_KEY, "it is not a dict")
            index |= {name: how for name, how in listed.items() if index.get(name, "zero") == "zero"}
    stale: list[_Place] = []
    unplaced = {name for name, how in index.items() if isinstance(how, dict) and _FLAT in how}
    # One that another layout stored for an original parameter has no place in a flat one.
    inside = {f"grad/{name}" for named in restorer.names.fragments.values() for name, _ in named} if index else set()
    unplaced |= {name for name in inside if index.get(name, "zero") != "zero"}
    restorer.then(partial(_drop, stale), Finishing.VALUES)
    for name, place in _places(restorer.optimizers, restorer.names, behind, others):
        how, key, has_gradient = index.get(name), f"{_KEY}/{name}", place.gradient is not None
        place = place._replace(gradient=None)  # The plan must not hold a gradient that stays; see `_put`.
        if name in unplaced or (place.layout and how not in (None, "zero")):
            unplaced.add(name)
            # Earlier releases stored it as any other gradient.
            is_as_before = how == "stored" and getattr(restorer.entry_at(key), "shape", None) == place.parameter.shape
            if restorer.same_world and place.layout and (how == {_FLAT: place.layout} or is_as_before):
                unplaced.remove(name)
                restorer.then(partial(_put_flat, place, _stored(restorer, key, place)), Finishing.VALUES)
        elif how is None and has_gradient and not place.holder:
            stale.append(place)
        elif how is None or how == "zero":
            if how or has_gradient or name.startswith("order/"):
                restorer.then(partial(_clear, place), Finishing.VALUES)
        elif restorer.same_world or (how == "stored" and not name.startswith(("order/", "partial/"))):
            if place.holder:
                place.holder.check()
            restorer.then(partial(_put, place, _stored(restorer, key, place), how), Finishing.VALUES)
        elif not name.startswith("order/"):
            restorer.findings.problems.append(
                f"{name.partition('/')[2]} has a gradient that the ranks had not finished adding up; resume on "
                f"{restorer.source.world_size} ranks, and save after an optimizer step, before changing their number"
            )
    if unplaced and (restorer.optimizers or behind.optimizers):
        restorer.findings.problems.append(
            f"{min(unplaced).partition('/')[2]} has a gradient that waits for an optimizer step, which FSDP1 cannot "
            "share out anew; resume in the layout that saved it, and save after an optimizer step, before changing that"
        )


def _put_flat(place: _Place, gradient: torch.Tensor) -> None:
    if place.holder:
        place.holder.put(gradient)
    else:
        torch_fsdp1.put_gradient(place.parameter, gradient)


def _stored(restorer: Restorer, key: str, place: _Place) -> Any:
    if key not in restorer.source.entries:
        raise restorer.malformed(key, "it is listed, but not stored")
    if restorer.pick(key) is not None:
        with restorer.within(mode=LoadMode(loose=True, like=place.like, like_key=key.split("/", 3)[3])):
            return restorer.decode(ENTRY, key)
    # They have yet to be averaged over the ranks, so each new rank may as well begin with that average.
    entry = follow(restorer.source, key)[1]
    assert isinstance(entry, VariedEntry)
    ranks = [rank for copy in entry.copies for rank in from_runs(copy.ranks)]
    restorer.findings.merged.append(key)
    return reduce(torch.add, (restorer.read_now(ENTRY, key, as_rank=rank) for rank in ranks)) / len(ranks)


def _put(place: _Place, gradient: torch.Tensor, how: Any) -> None:
    parameter, gradient = place.parameter, gradient if place.holder else gradient.to(place.parameter.device)
    if how != "stored":
        gradient = torch_private.described_dtensor(gradient, parameter, how)
    # A new object, since torch 2.9 empties a DTensor that is collected with the plan, even while it is some `grad`.
    gradient = gradient.detach()
    if place.holder:
        place.holder.put(gradient)
    elif (live := parameter.grad) is not None and type(live) is torch.Tensor and live.layout is gradient.layout:
        live.copy_(gradient)
    else:
        parameter.grad = gradient


def _clear(place: _Place) -> None:
    if place.holder:
        place.holder.put(None)
    elif (live := place.parameter.grad) is None:
        place.parameter.grad = torch.zeros_like(place.parameter)
    else:
        live.zero_()


def _drop(places: list[_Place]) -> None:
    """Gradients that the checkpoint lacks. Zeros stay, and so does a view, whose buffer something else holds."""
    live = [(place.parameter, gradient) for place in places if (gradient := place.parameter.grad) is not None]
    for (parameter, gradient), is_zero in zip(live, _are_zero([gradient for _, gradient in live]), strict=True):
        if is_zero or torch_private.is_view(gradient):
            gradient.zero_()
        else:
            parameter.grad = None


def accelerators(optimizers: Mapping[str, list[Any]]) -> Iterator[tuple[str, Any]]:
    """By the key of an optimizer, the `Accelerator` that prepared it, which alone knows how far it has accumulated."""
    prepared = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())
    for key, members in optimizers.items():
        for optimizer in members[:1]:
            if isinstance(optimizer, prepared) and optimizer.gradient_state.num_steps > 1:
                if optimizer not in _owners:
                    _owners[optimizer] = list(map(weakref.ref, _search(optimizer)))
                yield from ((key, owner) for each in _owners[optimizer] if (owner := each()) is not None)


def _search(optimizer: Any) -> list[Any]:
    """Nothing leads from an optimizer to its accelerator."""
    kind = sys.modules["accelerate.accelerator"].Accelerator
    kinds = [kind, *kind.__subclasses__()]
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    return [each for each in found if optimizer in getattr(each, "_optimizers", ())][:1]


KIND = Kind(save_rest=save, restore_rest=restore)
