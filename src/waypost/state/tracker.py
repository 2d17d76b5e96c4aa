"""What a state cannot say of itself at a save, and has to be followed from the start of training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from waypost.state import kinds, memory, stale_copies, torch_private
from waypost.state.construction import Constructions
from waypost.state.explaining import explained
from waypost.state.findings import NO_KEYS, Globs
from waypost.state.forgotten import Forgotten
from waypost.state.kinds import settings
from waypost.state.kinds.gradients import mark_applied
from waypost.state.last_step import LastStep
from waypost.state.markers import Trainable
from waypost.state.optimizer_view import groups_of, is_optimizer_like, parameters_of
from waypost.state.survey import Behind, find


class Tracker:
    """Knows which gradients an optimizer has applied, and with which settings the script built its optimizers."""

    def __init__(self, state: Mapping[str, Any], run: str, allow_unsaved: Globs = NO_KEYS) -> None:
        self._state = state
        self._refuse_mistakes()
        self._hook: Any = None
        self.forgotten, self.updates = Forgotten(state, allow_unsaved), 0
        self._on_step: Callable[[], None] = lambda: None
        self.behind_masters: list[torch.Tensor] = []
        """The models' parameters that no optimizer holds, where the optimizers hold copies of their own."""
        self.constructed = settings.Constructed({})
        self.models, self.last_step = Constructions(state, run), LastStep()
        self.is_between_steps = False
        """`steps()` itself is saving, so the script cannot be in the middle of an evaluation."""

    @explained("saved")
    def _refuse_mistakes(self) -> None:
        """Those in a state that no save would show."""
        stale_copies.refuse(self._state)
        for kind in kinds.in_use(is_tracked=True):
            kind.before_training(self._state)

    @explained("saved")
    def start(self) -> None:
        """Look at the state as the script has built it. That may be done again, until training begins."""
        self._refuse_mistakes()
        self.models.note()
        self.forgotten.watch()
        self.look_again()
        compounds, state = kinds.take_out(self._state)
        objects = find(state, object) | Behind(state).objects
        in_compounds = {key: part for each in compounds for key, part in each.constructed.items()}
        self.constructed = settings.Constructed(objects | in_compounds)
        optimizers = [each for each in objects.values() if is_optimizer_like(each)]
        models = [each.model if isinstance(each, Trainable) else each for each in objects.values()]
        in_models = {id(p): p for model in models if isinstance(model, nn.Module) for p in model.parameters()}
        held = {id(parameter): parameter for parameter in parameters_of(optimizers)}
        if held.keys() - in_models.keys() - set(map(id, objects.values())):
            self.behind_masters = [each for at, each in in_models.items() if at not in held]
        if any(getattr(optimizer, "state", None) for optimizer in optimizers):  # They have stepped, unwatched.
            mark_applied([*held.values(), *self.behind_masters])
        if optimizers and self._hook is None:
            self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._stepped))

    @property
    def has_optimizers(self) -> bool:
        return self._hook is not None

    def on_step(self, call: Callable[[], None]) -> None:
        """Have `call` told of every optimizer's step, if the state has an optimizer."""
        self._on_step = call

    def begin_training(self) -> None:
        """A loop or a resume begins, so whatever has changed since the last loop was the script's doing."""
        self.models.take_edits()

    def at_boundary(self, *, is_between_steps: bool) -> None:
        self.is_between_steps = is_between_steps
        self.models.end_pause()

    def pause(self) -> None:
        """No loop trains from here on."""
        self.models.pause()

    def has_finite_parameters(self) -> bool:
        """Whether the state has models, and this rank's part of their parameters is known to be finite."""
        parameters = [each for view in self.models.views() for _, each in view.parameters.values()]
        local = torch_private.local_tensors([each for each in parameters if each.is_floating_point()])
        is_plain = all(type(each) in memory.PLAIN_TENSORS and each.layout is torch.strided for each in local)
        if not is_plain or any(each.is_meta or each.is_nested or not memory.has_memory(each) for each in local):
            return False
        with torch.no_grad():
            ends = [torch.stack(each.aminmax()) for each in local if each.numel() and each.element_size() > 1]
        return bool(local) and all(memory.are_true([each.isfinite().all() for each in ends]))

    def look_again(self) -> None:
        """The models are as training is to go on with them."""
        self.last_step = LastStep([view.module for view in self.models.views()])

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        parameters = list(self.behind_masters)
        for group in groups_of(optimizer):
            parameters += group["params"]
        self._on_step()
        self.updates += 1
        mark_applied(parameters)
        self.last_step.note(parameters)
        for kind in kinds.in_use(is_tracked=True):
            kind.optimizer_stepped(optimizer)

    def close(self) -> None:
        self.forgotten.close()
        if self._hook:
            self._hook.remove()
