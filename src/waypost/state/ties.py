"""Which of a model's parameters train and which are tied, and putting back what training had made of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter, ne
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.state import memory, torch_private
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer


class Layout(NamedTuple):
    """The lists run side by side. It holds no parameter, since torch cannot swap one that is referred to weakly."""

    names: list[str]
    trains: list[bool]
    ids: list[int]
    objects: list[int] | None
    """For each name, the position of the first with the same parameter. None if there are no ties."""
    memories: list[int] | None
    """The same, for parameters that start at the same address."""
    addresses: list[int]

    @classmethod
    def of(cls, view: ModuleView, like: Layout | None = None) -> Layout:
        """It is quick if the model is still `like`, since each save comes here."""
        names, parameters = view.named_parameters()
        trains, addresses = list(map(attrgetter("requires_grad"), parameters)), _addresses(parameters)
        if like and like.memories is None and addresses == like.addresses and list(names) == like.names:
            return like._replace(trains=trains)
        ids = list(map(id, parameters))
        if 0 in addresses:
            addresses = [at or -own for at, own in zip(addresses, ids, strict=True)]
        memories = memory.repeats(addresses)
        return cls(list(names), trains, ids, memories and memory.repeats(ids), memories, addresses)

    def trains_since(self, before: Layout) -> dict[str, bool]:
        if self.names == before.names:
            return dict(compress(zip(self.names, self.trains, strict=True), map(ne, self.trains, before.trains)))
        was = dict(zip(before.names, before.trains, strict=True))
        return {name: now for name, now in zip(self.names, self.trains, strict=True) if was.get(name) != now}

    def objects_since(self, before: Layout) -> dict[str, str]:
        """For each name that was tied or untied by getting another parameter: a name that keeps that parameter.

        A parameter that training made is kept by the first name that has it, which so stands for itself.
        """
        if self.objects == before.objects and (self.objects is None or self.names == before.names):
            return {}
        now, was = dict(zip(self.names, self.ids, strict=True)), dict(zip(before.names, before.ids, strict=True))
        common = [name for name in now if name in was]
        groups, old_groups = _groups(now, common), _groups(was, common)
        return {
            name: next((each for each in groups[name] if now[each] == was[each]), groups[name][0])
            for name in common
            if groups[name] != old_groups[name] and now[name] != was[name]
        }

    def sharers(self) -> dict[str, str]:
        """For each parameter that has the memory of an earlier one, the name of that one."""
        firsts = enumerate(self.memories or ()) if self.memories != self.objects else ()
        return {self.names[at]: self.names[first] for at, first in firsts if self.ids[at] != self.ids[first]}

    def sharers_since(self, before: Layout) -> dict[str, str | None]:
        now, was = self.sharers(), before.sharers()
        return {name: now.get(name) for name in {**was, **now} if now.get(name) != was.get(name)}


def between_models(layouts: Sequence[tuple[str, Layout]]) -> dict[str, str]:
    """By key, for each parameter that has the memory of one under an earlier key: the key of that one."""
    each_model = [set(layout.addresses) for _, layout in layouts] if len(layouts) > 1 else []
    if len(set().union(*each_model)) == sum(map(len, each_model)):
        return {}
    firsts: dict[int, tuple[str, str]] = {}
    found = {}
    for key, layout in sorted(layouts, key=itemgetter(0)):
        for name, address in zip(layout.names, layout.addresses, strict=True):
            if (first := firsts.setdefault(address, (key, name)))[0] != key:
                found[f"{key}/{name}"] = "/".join(first)
    return found


def _addresses(parameters: Sequence[torch.Tensor]) -> list[int]:
    """0 for one that has no plain memory."""
    is_plain = set(map(type, parameters)).issubset(memory.PLAIN_TENSORS)
    local = parameters if is_plain else torch_private.local_tensors(parameters)
    with suppress(RuntimeError):  # One is sparse.
        if is_plain or set(map(type, local)).issubset(memory.PLAIN_TENSORS):
            return list(map(torch.Tensor.data_ptr, local))
    return [each.data_ptr() if _is_plain(each) else 0 for each in local]


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in memory.PLAIN_TENSORS and tensor.layout is torch.strided


def _groups(ids: Mapping[str, int], names: Iterable[str]) -> dict[str, list[str]]:
    by_id: dict[int, list[str]] = {}
    for name in names:
        by_id.setdefault(ids[name], []).append(name)
    return {name: group for group in by_id.values() for name in group}


def are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype, one.device, one.stride()) == (other.shape, other.dtype, other.device, other.stride())


class Retying:
    """Plans one model's ties. The model changes only once its tensors have been read."""

    def __init__(self, restorer: Restorer, view: ModuleView, built: Layout) -> None:
        self._restorer, self._view, self._built = restorer, view, built
        self._live = {name: parameter for name, (_, parameter) in view.parameters.items()}
        self.targets: dict[str, torch.Tensor] = {}
        """By name, the memory to load into, where that is not the live parameter's."""
        self.refused: list[str] = []

    def objects(self, wanted: Mapping[str, str], undone: Iterable[str], spare: Iterable[torch.Tensor]) -> None:
        """`undone` are to get back the parameters that they were constructed with, which `spare` may still have."""
        live, was = dict(self._live), dict(zip(self._built.names, self._built.ids, strict=True))
        by_id = {id(each): each for each in (*spare, *live.values())}
        for name in undone:
            if was[name] not in by_id or by_id[was[name]].shape != live[name].shape:
                by_id[was[name]] = _copy_of(live[name])
            live[name] = by_id[was[name]]  # type: ignore[assignment]
        for name in [name for name, keeper in wanted.items() if keeper == name]:
            if any(each is live[name] and wanted.get(other) != name for other, each in live.items()):
                live[name] = _copy_of(live[name])
        live |= {name: live[keeper] for name, keeper in wanted.items()}
        for name, parameter in live.items():
            if parameter is not (old := self._live[name]):
                raw = self._view.parameters[name][0]
                owner = self._view.owner(raw)
                if owner is None or not (_can_be_retied(old) and _can_be_retied(parameter)):
                    self.refused.append(name)
                    continue
                self._live[name], self._view.parameters[name] = parameter, (raw, parameter)
                self.targets[name] = parameter.detach()
                self._restorer.then(partial(setattr, owner, raw.rpartition(".")[2], parameter), Finishing.MEMORY)

    def memories(self, wanted: Mapping[str, str | None], now: Mapping[str, str], views: Iterable[str]) -> None:
        """`views` shared memory in another shape or order, which a checkpoint does not describe."""
        for name, first in wanted.items():
            if now.get(name) == first:
                continue
            parameter, source = self._live[name], self._live[first or name]
            if name in views or not (_can_be_retied(parameter) and are_alike(parameter, source)):
                self.refused.append(name)
                continue
            data = self.targets.get(first, source.detach()) if first else parameter.detach().clone()
            self.targets |= {other: data for other, each in self._live.items() if each is parameter}
            self._restorer.then(partial(setattr, parameter, "data", data), Finishing.MEMORY)


def _can_be_retied(parameter: torch.Tensor) -> bool:
    """FSDP2 and its kin keep their own references to what they have sharded."""
    return _is_plain(parameter) and not parameter.is_meta


def _copy_of(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach().clone(), requires_grad=parameter.requires_grad)
