"""What trained at the last optimizer step. A save by hand may come in an evaluation, which has changed that."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, call, not_

import torch
from torch import nn

from waypost.state.module_view import ModuleView
from waypost.state.ties import Layout


class LastStep:
    """It goes by ids and weak references, so that whatever training replaces is free to go."""

    def __init__(self, models: Sequence[nn.Module] = ()) -> None:
        """Until there is a step, the models count as they are now."""
        modules = [each for model in models for each in model.modules()]
        self._modules = dict(zip(map(id, modules), map(weakref.ref, modules), strict=True))
        self._in_eval_mode: set[int] = set()
        self.trains: dict[int, bool] = {}
        """By id, whether a parameter required a gradient."""
        self.note([each for model in models for each in model.parameters()])

    def note(self, parameters: Sequence[torch.Tensor]) -> None:
        """This runs at each step, and so only makes bulk calls."""
        self.trains.update(zip(map(id, parameters), map(attrgetter("requires_grad"), parameters), strict=True))
        modes = map(getattr, map(call, self._modules.values()), repeat("training"), repeat(True))
        self._in_eval_mode = set(compress(self._modules, map(not_, modes)))

    def in_eval_mode(self, view: ModuleView) -> list[str]:
        """The stored prefixes of the submodules that were so then, while their model trained, and still are."""
        now = view.in_eval_mode()
        if now == [] or id(view.unwrapped) in self._in_eval_mode or not (now or self._in_eval_mode):
            return []
        # A module that training has added was not watched.
        held = {
            view.name(prefix)
            for prefix, each in view.submodules
            if not each.training and (id(each) in self._in_eval_mode or (now and id(each) not in self._modules))
        }
        return sorted(held if now is None else held.intersection(now))

    def layout(self, now: Layout, built: Layout) -> Layout:
        """`now`, with the parameters training that did so then."""
        as_built = dict(zip(built.names, built.trains, strict=True))
        return now._replace(trains=list(map(self.trains.get, now.ids, map(as_built.get, now.names, now.trains))))
