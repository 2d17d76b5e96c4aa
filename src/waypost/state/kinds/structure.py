"""What training changed in a model outside its `state_dict()`. That comes back at a resume, or the resume is refused.

Only the changes are stored, so whatever the script now constructs differently takes effect.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
import torch

from waypost.state import construction, notes, scaling, ties, unsaved_buffers
from waypost.state.kinds.kind import Kind
from waypost.state.manifest import Captured
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing, Planning
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.survey import find
from waypost.state.tracker import Tracker

FEATURE = "structure"


class Changes(msgspec.Struct, omit_defaults=True):
    """By key."""

    requires_grad: dict[str, bool] = {}
    parameters: dict[str, str] = {}
    """As `Layout.objects_since` has them."""
    memory: dict[str, str | None] = {}
    """The parameter whose memory this one has taken, or None if it has got its own."""
    views: list[str] = []
    """Those in `memory` that have it in another shape or order."""
    is_wrapped_anew: bool = False
    """DDP averages the parameters that trained when it was constructed."""
    between: dict[str, str | None] = {}
    """As `memory`, where the other parameter is another model's."""
    eval_mode: list[str] = []
    """The submodules that training has put into it, as it does with a frozen BatchNorm."""
    pauses: int = 0
    """How often training had paused in its process. What a script changes in a later pause goes before these."""
    scaling: dict[str, float] = {}
    buffers: dict[str, unsaved_buffers.BufferNote] = {}


_NONE = Changes()
_BEFOREHAND = "before you make the optimizer and resume"


def save_buffers(walk: SaveWalk) -> None:
    """Several views have one key if they are a rank's pipeline stages."""
    found = walk.notes[FEATURE] = {key: Changes() for key, _ in walk.models}
    for key, view in walk.models:
        built = walk.constructions.of(view).buffers if walk.constructions else None
        found[key].buffers |= unsaved_buffers.save(walk, key, view, built)


def save_changes(walk: SaveWalk, _: Captured) -> None:
    """The `Describer` has just compared the state's tensors with those of the last save, and its memo shows that."""
    if not walk.constructions:
        return
    tracker: Tracker = walk.tracker
    found: dict[str, Changes] = walk.notes[FEATURE]
    state, views, memo = walk.state, walk.models, walk.describer.memo
    before = [tracker.models.of(view) for _, view in views]
    last = memo.get(FEATURE) if all(view.is_described for _, view in views) else None
    if last is None or last[0] != before:
        layouts = [ties.Layout.of(view, built.layout) for (_, view), built in zip(views, before, strict=True)]
        keys = [key for key, _ in views]
        tied = ties.between_models(list(zip(keys, layouts, strict=True)))
        were_tied = ties.between_models([(key, built.layout) for key, built in zip(keys, before, strict=True)])
        last = before, layouts, {n: tied.get(n) for n in sorted(tied | were_tied) if tied.get(n) != were_tied.get(n)}
        memo[FEATURE] = last
    lone, last_step = find(state, torch.Tensor), tracker.last_step
    trains = any(any(layout.trains) for layout in last[1]) or any(each.requires_grad for each in lone.values())
    is_evaluation = not (trains or tracker.is_between_steps)
    for (key, view), built, layout in zip(views, before, last[1], strict=True):
        # Two parameters that share memory may become one, or the reverse, without any change to their tensors.
        is_stale = layout.memories is not None and layout.ids != list(map(id, view.named_parameters()[1]))
        now = ties.Layout.of(view) if is_stale else layout
        modes = view.in_eval_mode() if tracker.is_between_steps else last_step.in_eval_mode(view)
        found[key].eval_mode += [f"{key}/{name}" for name in modes or () if name not in built.in_eval_mode]
        _add_changes(found[key], key, view, built, last_step.layout(now, built.layout) if is_evaluation else now)
    for name, first in last[2].items():
        found[name.rpartition("/")[0]].between[name] = first
    for key, tensor in lone.items():
        as_built = tracker.models.trains.get(id(tensor), tensor.requires_grad)
        if as_built != (last_step.trains.get(id(tensor), as_built) if is_evaluation else tensor.requires_grad):
            found[key] = Changes(requires_grad={key: not as_built})
    for key, changes in found.items():
        if changes != _NONE:
            walk.own(FEATURE, key, msgspec.json.encode(changes).decode())


def _add_changes(
    changes: Changes, key: str, view: ModuleView, built: construction.Construction, layout: ties.Layout
) -> None:
    if layout != built.layout:
        objects, shared = layout.objects_since(built.layout), layout.sharers_since(built.layout)
        changes.requires_grad |= notes.by_key(key, layout.trains_since(built.layout))
        changes.parameters |= {f"{key}/{name}": f"{key}/{keeper}" for name, keeper in objects.items()}
        changes.memory |= {f"{key}/{name}": first and f"{key}/{first}" for name, first in shared.items()}
        changes.views += [
            f"{key}/{name}"
            for name, first in shared.items()
            if first and not ties.are_alike(view.parameters[name][1], view.parameters[first][1])
        ]
        changes.is_wrapped_anew |= bool(changes.requires_grad or objects) and built.is_wrapped_anew(view)
    if changes.requires_grad or changes.eval_mode:
        changes.pauses = built.pauses
    if built.scaling:
        factors = scaling.of(view).items()
        changes.scaling |= {f"{key}/{name}": now for name, now in factors if built.scaling.get(name, now) != now}


def _stored(restorer: Restorer, key: str, view: ModuleView) -> Changes:
    """By the names that the live model has."""
    found, name_of = Changes(), partial(notes.live_name, restorer, key)
    for each in notes.read(restorer, FEATURE, key, Changes):
        for field in ("requires_grad", "parameters", "memory", "scaling", "buffers"):
            # The first rank's buffers are what a rank gets on another number of them.
            setattr(found, field, notes.by_live_name(restorer, key, getattr(each, field)) | getattr(found, field))
        found.eval_mode += [name for name in map(name_of, each.eval_mode) if name is not None]
        found.views += filter(None, map(name_of, each.views))
        found.is_wrapped_anew |= each.is_wrapped_anew
        found.pauses = max(found.pauses, each.pauses)
    known: Any = view.parameters if found.requires_grad or found.parameters or found.memory else {}
    found.requires_grad = {name: trains for name, trains in found.requires_grad.items() if name in known}
    for tied in (found.parameters, found.memory):
        named = {name: other and (name_of(other) or "") for name, other in tied.items()}
        tied.clear()
        tied.update({n: other for n, other in named.items() if n in known and (other is None or other in known)})  # type: ignore[misc]
    return found


def restore(restorer: Restorer, key: str, view: ModuleView, *, is_item: bool) -> Mapping[str, torch.Tensor]:
    """Returns, by name, the memory to load into where that is not the live parameter's.

    A model that is no item is loaded by the object that holds it, and so cannot be tied anew.
    """
    stored = _stored(restorer, key, view)
    if restorer.constructions is None:
        unsaved_buffers.restore(restorer, key, view, None, stored.buffers)
        return {}
    built = restorer.constructions.of(view)
    edited = {name for name, pause in built.edits.items() if pause > stored.pauses}
    stored.requires_grad = {name: each for name, each in stored.requires_grad.items() if name not in edited}
    stored.eval_mode = [name for name in stored.eval_mode if name not in edited]
    unsaved_buffers.restore(restorer, key, view, built.buffers, stored.buffers)
    if factors := (built.scaling if restorer.terms.rewind else {}) | stored.scaling:
        restorer.then(partial(scaling.put, view, factors), Finishing.MODULES)
    if stored.eval_mode or restorer.terms.rewind:
        undone_modes = set(view.in_eval_mode() or ()) - built.in_eval_mode if restorer.terms.rewind else set()
        modes = dict.fromkeys(undone_modes, True) | dict.fromkeys(stored.eval_mode, False)
        restorer.then(partial(_set_modes, view, modes), Finishing.MODULES)
    if not (restorer.terms.rewind or stored.requires_grad or stored.parameters or stored.memory):
        return {}
    layout, rewind = ties.Layout.of(view), restorer.terms.rewind
    retying = ties.Retying(restorer, view, built.layout)
    since = layout.objects_since(built.layout) if rewind else {}
    if since != stored.parameters:
        retying.objects(stored.parameters, since.keys() - stored.parameters.keys(), restorer.optimized())
    replaced, sharers = list(retying.targets), built.layout.sharers()
    undone = {name: sharers.get(name) for name in layout.sharers_since(built.layout)} if rewind else {}
    wanted = {
        name: first for name, first in (undone | stored.memory).items() if {name, first or name} <= set(layout.names)
    }
    retying.memories(wanted, layout.sharers(), stored.views)

    before = dict(zip(built.layout.names, built.layout.trains, strict=True)) if rewind else {}
    trains = {name: each for name, each in (before | stored.requires_grad).items() if name in view.parameters}
    flips = {name: each for name, each in trains.items() if view.parameters[name][1].requires_grad != each}
    restorer.then(partial(_set_requires_grad, view, flips), Finishing.MEMORY)

    def refuse(names: Iterable[str], why: str) -> None:
        keys = [f"{key}/{name}" for name in names if not restorer.terms.allow_missing.covers(f"{key}/{name}")]
        if keys:
            restorer.findings.problems.append(f"{', '.join(keys[:4])}{', ...' * (len(keys) > 4)} {why}")

    as_saved = f"as it was at the save, {_BEFOREHAND}"
    refuse(
        retying.refused if is_item else [*retying.refused, *retying.targets],
        f"was tied or untied by training; tie it {as_saved}",
    )
    if stored.is_wrapped_anew or (rewind and built.is_wrapped_anew(view)):
        refuse(
            [*flips, *replaced],
            f"was changed by training, which then wrapped the model in DDP anew; freeze, tie and wrap it {as_saved}",
        )

    def explain_optimizer() -> None:
        if any("/state/" in each for each in restorer.findings.missing):
            refuse(replaced, f"was tied or untied by training, which also changed an optimizer; tie it {as_saved}")

    restorer.later(explain_optimizer, Planning.REST)
    return retying.targets


def restore_rest(restorer: Restorer) -> None:
    for key, view in restorer.loaded_by_others:
        restore(restorer, key, view, is_item=False)
    if restorer.constructions:
        _restore_between(restorer)


def _restore_between(restorer: Restorer) -> None:
    """For what is no single model's: tensors outside modules, and ties between models, which can only be refused."""
    trains: dict[int, bool] = restorer.constructions.trains
    state, behind = restorer.state, restorer.behind.views
    for key, tensor in find(state, torch.Tensor).items():
        built = [trains[id(tensor)]] if restorer.terms.rewind and id(tensor) in trains else []
        stored = [each for note in notes.read(restorer, FEATURE, key, Changes) for each in note.requires_grad.values()]
        if stored:  # An earlier Checkpointer may have left it so, and yet it was constructed otherwise.
            trains[id(tensor)] = not stored[0]
        if (wanted := stored or built) and tensor.is_leaf and wanted[0] != tensor.requires_grad:
            restorer.then(partial(tensor.requires_grad_, wanted[0]), Finishing.MEMORY)
    views, renamed = [*restorer.names.views, *behind], restorer.source.renamed
    noted = [note for key in dict(views) for note in notes.read(restorer, FEATURE, key, Changes)] if views[1:] else []
    if between := {renamed(name): first and renamed(first) for note in noted for name, first in note.between.items()}:
        tied = ties.between_models([(key, ties.Layout.of(view)) for key, view in views])
        restorer.findings.problems += [
            f"{name} was {f'tied to {first}' if first else 'untied'} by training; do that {_BEFOREHAND}"
            for name, first in between.items()
            if name and tied.get(name) != first and not restorer.terms.allow_missing.covers(name)
        ]


def _set_modes(view: ModuleView, modes: Mapping[str, bool]) -> None:
    for prefix, module in view.submodules if modes else ():
        module.training = modes.get(view.name(prefix), module.training)


def _set_requires_grad(view: ModuleView, flips: Mapping[str, bool]) -> None:
    for name, trains in flips.items():
        parameter = view.parameters[name][1]
        parameter.requires_grad_(trains and (parameter.is_floating_point() or parameter.is_complex()))


KIND = Kind(save_rest=save_buffers, annotate=save_changes, restore_rest=restore_rest)
