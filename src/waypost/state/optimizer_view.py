"""Optimizers: their state by parameter name, whichever rank or stage holds it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from waypost.errors import UnsavableError
from waypost.format.keys import escape
from waypost.state import torch_private
from waypost.state.fragments import Fragment
from waypost.state.markers import is_stateful
from waypost.state.module_view import ParameterNames
from waypost.state.torch_fsdp1 import is_flat_name

_NOT_OPTIONS = ("params", "param_names")
_IN_BLOCKS = ("bitsandbytes.", "torchao.")
"""Their optimizers quantize the state of a shard in blocks, which cannot be cut up by parameter."""


handed_out: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
"""By optimizer, hashes of the state that a load gave to all ranks though only one keeps it up to date."""


class Member(NamedTuple):
    """One parameter of an optimizer."""

    name: str
    parameter: torch.Tensor
    like: Any
    """What says how its state is placed: the parameter, its `Piece`, or one `Fragment` in it."""
    index: int | None  # type: ignore[assignment]
    """Its number in `state_dict()`; None if another rank holds its state."""


def in_fragments(members: Iterable[Member]) -> list[tuple[Member, list[tuple[str, Fragment]]]]:
    """Of the members that are fragments: the first in each parameter, with the names and fragments of all in it."""
    found: dict[int, tuple[Member, list[tuple[str, Fragment]]]] = {}
    for member in members:
        if type(member.like) is Fragment and member.index is not None:
            found.setdefault(id(member.parameter), (member, []))[1].append((member.name, member.like))
    return list(found.values())


def _unwrapped(optimizer: Any) -> Any:
    """Frameworks wrap an optimizer in a subclass that forwards to its `.optimizer`, as do optimizers like Lookahead."""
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


def only_forwards(optimizer: Any) -> bool:
    """Whether `optimizer` is no wrapper, or one whose `state_dict()` is that of the optimizer inside it."""
    inner = _unwrapped(optimizer)
    if inner is optimizer or torch_private.is_zero(inner) or type(optimizer).state_dict is Optimizer.state_dict:
        return True
    outer_state, inner_state = optimizer.state_dict(), inner.state_dict()
    return (
        isinstance(outer_state, dict)
        and isinstance(inner_state, dict)
        and isinstance(inner_state.get("state"), dict)
        and outer_state.keys() == inner_state.keys()
        and isinstance(outer_state.get("state"), dict)
        and list(map(id, outer_state["state"].values())) == list(map(id, inner_state["state"].values()))
    )


def is_optimizer_like(value: Any) -> bool:
    return isinstance(value, Optimizer) or (
        is_stateful(value) and isinstance(getattr(value, "param_groups", None), list)
    )


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Its `param_groups`. One that only joins other optimizers may have none."""
    groups = getattr(optimizer, "param_groups", None)
    return list(groups) if isinstance(groups, Iterable) else []


def identity_of(optimizer: Any) -> tuple[int, ...]:
    """An optimizer and its wrapper are one."""
    return tuple(map(id, groups_of(optimizer) or [optimizer]))


def inner_optimizers(outer: Any) -> dict[str, Any]:
    """By the attribute that holds it, each optimizer that `outer` wraps, and that those wrap."""
    found: dict[str, Any] = {}
    pending, seen = [("", outer)], {id(outer)}
    for prefix, optimizer in pending:
        for name, value in getattr(optimizer, "__dict__", {}).items():
            if name in ("state", "param_groups"):
                continue
            held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            for number, each in enumerate(held):
                if isinstance(each, Optimizer) and id(each) not in seen:
                    seen.add(id(each))
                    found[path := f"{prefix}{escape(name)}.{number}"] = each
                    pending.append((f"{path}.", each))
    return found


def parameters_of(outers: Sequence[Any]) -> list[torch.Tensor]:
    """Those of some optimizers and of all that they wrap, each once."""
    family = [each for outer in outers for each in (outer, *inner_optimizers(outer).values())]
    groups = [group for each in family for group in groups_of(each)]
    parameters = [parameter for group in groups for parameter in group.get("params", ())]
    return list(dict(zip(map(id, parameters), parameters, strict=True)).values())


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
        self.takes_fragments = not type(self.holder).__module__.startswith(_IN_BLOCKS)
        """Otherwise the state of FSDP1's shards is each rank's own."""

    @property
    def is_standard(self) -> bool:
        """Whether `state_dict()` has torch's form. One that does not is stored as any other object is."""
        if not isinstance(self.packed, dict):
            return False
        groups = self.packed.get("param_groups")
        return (
            isinstance(self.packed.get("state"), dict)
            and isinstance(groups, list)
            and all(isinstance(group, dict) for group in groups)
            and [len(group.get("params", ())) for group in groups]
            == [len(group["params"]) for group in groups_of(self.holder)]
            and all(set(map(type, group["params"])) <= {int} for group in groups)
        )

    def named(self, names: ParameterNames, numbers: Iterator[int]) -> list[tuple[Sequence[Any], ...]]:
        """For each group, the fields of its members side by side.

        A parameter that is nowhere else in the state is known by its position, from `numbers`. One that FSDP1 has
        sharded is a member once for each original parameter in it.
        """
        indices: dict[int, int] = {}
        for live, packed in zip(self.holder.param_groups, self.packed["param_groups"], strict=True):
            indices.update(zip(map(id, live["params"]), packed["params"], strict=True))
        groups: list[tuple[Sequence[Any], ...]] = []
        for group in self.outer.param_groups:
            parameters, find = group["params"], names.by_id.get
            known = [find(id(each)) or (f"%#{next(numbers)}", each) for each in parameters]
            if self.takes_fragments and names.fragments:
                inside = [names.fragments.get(id(each), [one]) for each, one in zip(parameters, known, strict=True)]
                pairs = [(each, one) for each, named in zip(parameters, inside, strict=True) for one in named]
                if any(is_flat_name(name) for name, _ in known):  # For whoever matches them by position.
                    pairs.sort(key=lambda pair: names.place_of(pair[1][0]))
                parameters, known = [each for each, _ in pairs], [one for _, one in pairs]
            stored, likes = zip(*known, strict=True) if known else ((), ())
            groups.append((stored, parameters, likes, list(map(indices.get, map(id, parameters)))))
        return groups

    def name_parameters(self, names: ParameterNames, numbers: Iterator[int]) -> None:
        self.groups = [list(map(Member, *fields)) for fields in self.named(names, numbers)]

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
        indices = set().union(*(group["params"] for group in self.packed["param_groups"]))
        other = {name: value for name, value in self.packed.items() if name not in ("state", "param_groups")}
        if not indices.issuperset(self.packed["state"]):
            other["state"] = {name: value for name, value in self.packed["state"].items() if name not in indices}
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
            self.outer.add_param_group(
                {**group, "params": list({id(m.parameter): m.parameter for m in members}.values())}
            )
        if self.holder is not self.outer:
            written: dict[int, Any] = {}
            for live, group in zip(self.outer.param_groups, options, strict=True):
                live.update({name: put_option(live.get(name), value, written) for name, value in group.items()})
        parameters = [parameter for group in self.holder.param_groups for parameter in group["params"]]
        index = {id(parameter): number for number, parameter in enumerate(parameters)}
        groups = [
            {**group, "params": [index[id(parameter)] for parameter in live["params"]]}
            for group, live in zip(options, self.holder.param_groups, strict=False)
        ]
        state = {index[id(member.parameter)]: value for member, value in states if value is not None}
        with loading_exactly(self.holder):
            self.holder.load_state_dict({**other, "state": {**other.get("state", {}), **state}, "param_groups": groups})


@contextmanager
def loading_exactly(outer: Any, *, casts: bool = False) -> Iterator[None]:
    """Within this, `load_state_dict` neither casts the state to its parameter's dtype nor replaces what others hold."""
    with ExitStack() as stack:
        for optimizer in [outer, *inner_optimizers(outer).values()]:
            stack.enter_context(_in_place(optimizer))
            if not casts and torch_private.takes_load_hooks(optimizer) and not torch_private.is_zero(optimizer):
                stack.enter_context(_uncast(optimizer))
        yield


@contextmanager
def _uncast(optimizer: Optimizer) -> Iterator[None]:
    """A hook takes the state out before torch's cast. It is back for `__setstate__`, which converts old state."""
    held: dict[Any, Any] = {}
    set_state = optimizer.__setstate__

    def put_back(attributes: dict[str, Any]) -> None:
        state = attributes.get("state", {})
        try:
            state.update(held)
            set_state(attributes)
        except KeyError:  # The state lacks a field that is converted, as one that a script has filled may.
            state.clear()
            set_state(attributes)
            optimizer.state.update(held)

    def take_out(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        indices = (index for group in given["param_groups"] for index in group["params"])
        parameters = dict(zip(indices, (p for group in optimizer.param_groups for p in group["params"]), strict=False))
        held.update({parameters.get(name, name): value for name, value in given["state"].items()})
        return {**given, "state": {}}

    vars(optimizer)["__setstate__"] = put_back
    try:
        with optimizer.register_load_state_dict_pre_hook(take_out):
            yield
    finally:
        vars(optimizer).pop("__setstate__", None)


@contextmanager
def _in_place(optimizer: Any) -> Iterator[None]:
    """Scripts, wrappers and CUDA graphs hold on to `param_groups`, to `state` and to a tensor `lr`."""
    attributes = getattr(optimizer, "__dict__", {})
    groups, state = attributes.get("param_groups"), attributes.get("state")
    before = [(group, dict(group)) for group in groups] if type(groups) is list else []
    yield
    if isinstance(state, dict) and (loaded := attributes["state"]) is not state:
        state.clear()
        state.update(loaded)
        attributes["state"] = state
    if type(groups) is list:
        loaded, written = list(attributes["param_groups"]), dict[int, Any]()
        for number, ((group, old), new) in enumerate(zip(before, loaded, strict=False)):
            options = {name: put_option(old.get(name), value, written) for name, value in options_of(new).items()}
            kept = {name: new[name] for name in _NOT_OPTIONS if name in new}
            group.clear()
            group.update(kept | options)
            loaded[number] = group
        groups[:] = loaded
        attributes["param_groups"] = groups


def put_option(live: Any, value: Any, written: dict[int, Any]) -> Any:
    """`value`, in the tensors that `live` has. `written` has those already used, since groups may share one."""
    if type(live) in (list, tuple) and type(value) in (list, tuple) and len(live) == len(value):
        return type(value)(put_option(old, new, written) for old, new in zip(live, value, strict=True))
    if not isinstance(live, torch.Tensor) or not isinstance(value, torch.Tensor | int | float):
        return value
    if isinstance(value, torch.Tensor) and (value.shape, value.dtype) != (live.shape, live.dtype):
        return value
    if id(live) in written:
        return live if bool((live == value).all()) else torch.as_tensor(value).to(live, copy=True)
    written[id(live)] = live
    with torch.no_grad():
        return live.copy_(value) if isinstance(value, torch.Tensor) else live.fill_(value)
