"""Models as the script constructed them. What differs from that at a save is training's doing, and is stored.

A `state_dict()` leaves out which parameters train and which are tied, non-persistent buffers, and adapters' scaling.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from waypost.state import scaling
from waypost.state.markers import PerRank, Trainable, is_engine
from waypost.state.module_view import ModuleView, as_modules
from waypost.state.survey import Behind, find
from waypost.state.ties import Layout
from waypost.state.unsaved_buffers import BuiltBuffers


class _Look(NamedTuple):
    layout: Layout
    modes: dict[str, bool]
    """By stored prefix, whether a submodule is in training mode."""
    scaling: dict[str, float]

    @classmethod
    def of(cls, view: ModuleView) -> _Look:
        modes = {view.name(prefix): module.training for prefix, module in view.submodules}
        return cls(Layout.of(view), modes, scaling.of(view))


class Construction:
    def __init__(self, view: ModuleView) -> None:
        self.layout = Layout.of(view)
        self.buffers = BuiltBuffers(view)
        self.in_eval_mode = set(view.in_eval_mode() or ())
        self.scaling = scaling.of(view)
        self.is_settled = False
        """The model is training's now. A later Checkpointer of the run would see only what training has made of it."""
        self.wrappers = _wrappers(view)
        self.left: _Look | None = None
        """As training left it, for as long as no loop trains."""
        self.pauses = 0
        self.edits: dict[str, int] = {}
        """By name, the pause in which the script last changed a parameter's `requires_grad` or a submodule's mode."""

    def is_wrapped_anew(self, view: ModuleView) -> bool:
        """A script may wrap its model only after the resume. That is its first wrapper."""
        return bool(self.wrappers) and any(each not in self.wrappers for each in _wrappers(view))

    def take_edits(self, view: ModuleView) -> None:
        """What the script has changed since training left the model counts as constructed so."""
        if (left := self.left) is None:
            return
        now = self.left = _Look.of(view)
        edited = now.layout.trains_since(left.layout)
        trains = dict(zip(self.layout.names, self.layout.trains, strict=True)) | edited
        is_tied_as_built = not (left.layout.objects_since(self.layout) or left.layout.sharers_since(self.layout))
        layout = now.layout if is_tied_as_built else self.layout  # A tie that training made must still be stored.
        pairs = zip(layout.names, layout.trains, strict=True)
        self.layout = layout._replace(trains=[trains.get(name, each) for name, each in pairs])
        if view.in_eval_mode() is None:
            self.left = now._replace(modes=left.modes)
        else:
            modes = dict(now.modes.items() - left.modes.items())
            self.in_eval_mode = (self.in_eval_mode - modes.keys()) | {name for name in modes if not modes[name]}
            edited |= modes
        self.edits |= dict.fromkeys(edited, self.pauses)


_known: dict[int, dict[str, Construction]] = {}
"""By the id of a module without its wrappers, for as long as that lives, and by run."""


class Constructions:
    """Those of one state in one run. Another run takes a model as it finds it."""

    def __init__(self, state: Mapping[str, Any], run: str) -> None:
        self._state, self._run = state, run
        self.trains: dict[int, bool] = {}
        """By id, whether a tensor outside any module required a gradient. Torch cannot swap one that is weakly held."""
        self._left: dict[int, bool] | None = None
        """The same, as training left them."""
        self._paused: list[Construction] = []

    def note(self) -> None:
        """Look at the models. That may be done again, until the first save or resume."""
        self.trains, self._paused = self._lone_tensors(), []
        for view in self.views(to_save=True):
            if (known := self._by_run(view).get(self._run)) and known.is_settled:
                known.wrappers = _wrappers(view)
                known.take_edits(view)
                self._paused.append(known)
            else:
                self._by_run(view)[self._run] = Construction(view)

    def of(self, view: ModuleView) -> Construction:
        """A model that training has made counts as constructed when it is first seen."""
        if (known := (by_run := self._by_run(view)).get(self._run)) is None:
            known = by_run[self._run] = Construction(view)
        known.is_settled = True
        return known

    def pause(self) -> None:
        """No loop trains from here on."""
        if self._left is None:
            self._left = self._lone_tensors()
        for view in self.views():
            if (known := self._by_run(view).get(self._run)) and known.left is None:
                known.left, known.pauses = _Look.of(view), known.pauses + 1
                self._paused.append(known)

    def take_edits(self) -> None:
        """A loop begins or a resume does, so whatever has changed in the pause was the script's doing."""
        for view in self.views() if self._paused else ():
            if known := self._by_run(view).get(self._run):
                known.take_edits(view)
        if self._left:
            self.trains |= dict(self._lone_tensors().items() - self._left.items())
        self.end_pause()

    def end_pause(self) -> None:
        for known in self._paused:
            known.left = None
        self._left, self._paused = None, []

    def views(self, *, to_save: bool = False) -> list[ModuleView]:
        models = {id(each): each for value in self._objects() for each in as_modules(value) or ()}
        return [view_of(model, to_save=to_save) for model in models.values()]

    def _objects(self) -> list[Any]:
        items = [each.obj if isinstance(each, PerRank) else each for each in self._state.values()]
        return [*items, *find(self._state, object).values(), *Behind(self._state).objects.values()]

    def _lone_tensors(self) -> dict[int, bool]:
        return {id(each): each.requires_grad for each in find(self._state, torch.Tensor).values()}

    @staticmethod
    def _by_run(view: ModuleView) -> dict[str, Construction]:
        module = view.unwrapped
        assert isinstance(module, nn.Module)
        if id(module) not in _known:
            weakref.finalize(module, _known.pop, id(module), None).atexit = False
        return _known.setdefault(id(module), {})


def view_of(item: nn.Module | Trainable, *, to_save: bool = False) -> ModuleView:
    """A DeepSpeed engine's module is stored under its own names."""
    if is_engine(item.model if isinstance(item, Trainable) else item):
        return ModuleView(item, inside="module")
    return ModuleView(item, to_save=to_save)


def _wrappers(view: ModuleView) -> list[weakref.ref[Any]]:
    if not (dist.is_initialized() and dist.get_world_size() > 1):
        return []
    from waypost.state.kinds.ddp import wrapped

    return [weakref.ref(wrapper) for *_, wrapper in wrapped(view) if wrapper is not None]
