"""Optimizers: their state by parameter name, whichever rank or stage holds it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from waypost.errors import UnsavableError
from waypost.state import torch_private
from waypost.state.modules import ParameterNames

_NOT_OPTIONS = ("params", "param_names")


class Member(NamedTuple):
    """One parameter of an optimizer."""

    name: str
    parameter: torch.Tensor
    like: Any
    """What says how its state is placed: the parameter, or its `Piece`."""
    index: int | None  # type: ignore[assignment]
    """Its number in `state_dict()`; None if another rank holds its state."""


def _unwrapped(optimizer: Any) -> Any:
    """Frameworks wrap an optimizer in a subclass that only forwards to its `.optimizer`."""
    while not torch_private.takes_load_hooks(optimizer) and isinstance(
        getattr(optimizer, "optimizer", None), Optimizer
    ):
        optimizer = optimizer.optimizer
    return optimizer


def as_optimizers(value: Any) -> Sequence[Optimizer] | None:
    """The optimizers of an item that is one, or a list of them such as those of a rank's stages."""
    items = value if type(value) in (list, tuple) else [value]
    if not items or not all(isinstance(each, Optimizer) for each in items):
        return None
    items = [_unwrapped(each) for each in items]
    return items if all(map(torch_private.takes_load_hooks, items)) else None


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}


class OptimizerView:
    """One call of an optimizer's `state_dict()`, with a name for each parameter."""

    def __init__(self, optimizer: Optimizer, key: str) -> None:
        self.outer = optimizer
        try:
            # ZeRO's own state_dict() needs all state gathered on one rank; its local optimizer's does not.
            self.holder = torch_private.local_optimizer(optimizer) or optimizer
        except NotImplementedError as error:
            raise UnsavableError(f"{key} cannot be saved or loaded: {error}. Turn that off.") from None
        self.packed: dict[str, Any] = self.holder.state_dict()
        self.groups: list[list[Member]] = []

    @property
    def is_standard(self) -> bool:
        """Whether `state_dict()` has torch's form. One that does not is stored as any other object is."""
        groups = self.packed.get("param_groups")
        return (
            isinstance(self.packed.get("state"), dict)
            and isinstance(groups, list)
            and [len(group.get("params", ())) for group in groups]
            == [len(group["params"]) for group in self.holder.param_groups]
            and all(type(index) is int for group in groups for index in group["params"])
        )

    def name_parameters(self, names: ParameterNames, numbers: Iterator[int]) -> None:
        """A parameter that is nowhere else in the state is known by its position, from `numbers`."""
        indices = {
            id(parameter): index
            for live, packed in zip(self.holder.param_groups, self.packed["param_groups"], strict=True)
            for parameter, index in zip(live["params"], packed["params"], strict=True)
        }

        def member(parameter: torch.Tensor) -> Member:
            name, like = names.by_id.get(id(parameter)) or (f"%#{next(numbers)}", parameter)
            return Member(name, parameter, like, indices.get(id(parameter)))

        self.groups = [[member(parameter) for parameter in group["params"]] for group in self.outer.param_groups]

    @property
    def kind(self) -> str:
        return type(self.holder).__name__

    def options(self, group: int) -> dict[str, Any]:
        if self.holder is self.outer:
            return options_of(self.packed["param_groups"][group])
        # Schedulers change the outer groups, which ZeRO passes on at its next step.
        inner = self.holder.param_groups
        return {
            **(options_of(inner[group]) if group < len(inner) else {}),
            **options_of(self.outer.param_groups[group]),
        }

    def other(self) -> dict[str, Any]:
        """What `state_dict()` holds besides the groups and the parameters' state."""
        indices = {index for group in self.packed["param_groups"] for index in group["params"]}
        other = {name: value for name, value in self.packed.items() if name not in ("state", "param_groups")}
        if loose := {name: value for name, value in self.packed["state"].items() if name not in indices}:
            other["state"] = loose
        return other

    def install(
        self,
        options: list[dict[str, Any]],
        states: list[tuple[Member, Any]],
        other: dict[str, Any],
        new_groups: list[list[Member]],
    ) -> None:
        """Load the options of each group, and the state of each parameter exactly as given."""
        for members, group in zip(new_groups, options[len(self.groups) :], strict=True):
            self.outer.add_param_group({**group, "params": [member.parameter for member in members]})
        if self.holder is not self.outer:
            for live, group in zip(self.outer.param_groups, options, strict=True):
                live.update(group)
        parameters = [parameter for group in self.holder.param_groups for parameter in group["params"]]
        index = {id(parameter): number for number, parameter in enumerate(parameters)}
        groups = [
            {**group, "params": [index[id(parameter)] for parameter in live["params"]]}
            for group, live in zip(options, self.holder.param_groups, strict=False)
        ]
        state = {index[id(member.parameter)]: value for member, value in states if value is not None}
        _load_exactly(
            self.holder,
            {**other, "state": {**other.get("state", {}), **state}, "param_groups": groups},
            parameters,
        )


def _load_exactly(optimizer: Optimizer, packed: dict[str, Any], parameters: list[torch.Tensor]) -> None:
    """`load_state_dict`, except that torch does not get to cast the state to its parameter's dtype.

    The state is taken out by the last hook before torch's own code, and put in by the first one after it.
    """
    held: dict[Any, Any] = {}

    def take_out(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        held.update(given["state"])
        return {**given, "state": {}}

    def put_in(loaded: Optimizer) -> None:
        for name, value in held.items():
            is_index = type(name) is int and 0 <= name < len(parameters)
            loaded.state[parameters[name] if is_index else name] = value

    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_in, prepend=True),
    ):
        optimizer.load_state_dict(packed)
