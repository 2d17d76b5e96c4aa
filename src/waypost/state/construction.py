"""Models as the script constructed them. What differs from that at a save is training's doing, and is stored.

A `state_dict()` leaves out which parameters train and which are tied, non-persistent buffers, and adapters' scaling.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from waypost.state import ddp, scaling, zero
from waypost.state.markers import PerRank, Trainable
from waypost.state.modules import ModuleView, as_modules
from waypost.state.survey import Held, find
from waypost.state.ties import Layout
from waypost.state.unsaved_buffers import BuiltBuffers


class Construction:
    def __init__(self, view: ModuleView) -> None:
        self.layout = Layout.of(view)
        self.buffers = BuiltBuffers(view)
        self.in_eval_mode = set(view.in_eval_mode() or ())
        self.scaling = scaling.of(view)
        self.is_settled = False
        """The model is training's now. A later Checkpointer would see only what training has made of it."""
        self.wrappers = _wrappers(view)

    def is_wrapped_anew(self, view: ModuleView) -> bool:
        """A script may wrap its model only after the resume. That is its first wrapper."""
        return bool(self.wrappers) and any(each not in self.wrappers for each in _wrappers(view))


_known: dict[int, Construction] = {}
"""By the id of a module without its wrappers, for as long as that lives."""
trains: dict[int, bool] = {}
"""By id, whether a tensor outside any module required a gradient. Torch cannot swap one that has a weak reference."""


def note(state: Mapping[str, Any]) -> None:
    """Look at the models of `state`. That may be done again, until the first save or resume."""
    items = [each.obj if isinstance(each, PerRank) else each for each in state.values()]
    found = [*items, *find(state, object).values(), *Held(state).objects.values()]
    trains.update({id(each): each.requires_grad for each in found if isinstance(each, torch.Tensor)})
    for model in {id(each): each for value in found for each in as_modules(value) or ()}.values():
        view = view_of(model, to_save=True)
        if (known := _known.get(id(view.unwrapped))) and known.is_settled:
            known.wrappers = _wrappers(view)
        else:
            _look(view)


def view_of(item: nn.Module | Trainable, *, to_save: bool = False) -> ModuleView:
    """A DeepSpeed engine's module is stored under its own names."""
    is_engine = zero.is_engine(item.model if isinstance(item, Trainable) else item)
    return ModuleView(item, inside="module") if is_engine else ModuleView(item, to_save=to_save)


def of(view: ModuleView) -> Construction:
    """A model that training has made counts as constructed when it is first seen."""
    known = _known.get(id(view.unwrapped)) or _look(view)
    known.is_settled = True
    return known


def _wrappers(view: ModuleView) -> list[weakref.ref[Any]]:
    wrapped = ddp.wrapped(view) if dist.is_initialized() and dist.get_world_size() > 1 else ()
    return [weakref.ref(wrapper) for *_, wrapper in wrapped if wrapper is not None]


def _look(view: ModuleView) -> Construction:
    module = view.unwrapped
    assert isinstance(module, nn.Module)
    if id(module) not in _known:
        weakref.finalize(module, _known.pop, id(module), None).atexit = False
    _known[id(module)] = Construction(view)
    return _known[id(module)]
