"""What training changes on objects that no state dict covers, such as a trainer or its callbacks.

It is read off their attributes. Only what has changed since training began is stored, so that the script's settings
stay the script's. Flags and text are never stored: they tend to say that this process has set something up.
"""

from __future__ import annotations

import re
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

_MOST_VALUES = 50_000
_OF_A_CLOCK = re.compile(r"(^|_)(time|timer|timestamp|clock|elapsed|seconds|deadline)(_|$)")
_YEAR_S = 365 * 86400
_ON_DEVICE = "__waypost_on_device__"
_LEAVES = (int, float, bool, str, bytes, type(None))
_DICTS, _LISTS = (dict, defaultdict, OrderedDict), (list, tuple, deque)
_SAMPLED_TENSORS, _SAMPLED_VALUES = 32, 8


class Carrier(NamedTuple):
    owner: object
    ignored: Collection[str] = ()
    keeps_logs: bool = True
    """Otherwise a list or a dict that began empty is taken for a log of this process, and left out."""

    def attributes(self) -> dict[str, Any]:
        found = getattr(self.owner, "__dict__", {})
        return {name: value for name, value in found.items() if name not in self.ignored}


class _NotPlainError(Exception):
    pass


class _Version(NamedTuple):
    """Equal for as long as a tensor is the same one, and has not been changed in place."""

    identity: int
    count: int  # type: ignore[assignment]


def _copy(value: Any, of_tensor: Callable[[torch.Tensor], Any]) -> Any:
    left = _MOST_VALUES

    def walk(each: Any) -> Any:
        nonlocal left
        left, kind = left - 1, type(each)
        if left < 0:
            raise _NotPlainError
        if kind in _LEAVES:
            return each
        if kind is torch.Tensor:
            return of_tensor(each)
        if isinstance(each, np.number):
            return each.item()
        if kind in _DICTS and all(type(key) in (str, int) for key in each):
            return {key: walk(child) for key, child in each.items()}
        if kind in _LISTS:
            return (tuple if kind is tuple else list)(map(walk, each))
        raise _NotPlainError

    try:
        return walk(value)
    except RecursionError:
        raise _NotPlainError from None


def _to_store(tensor: torch.Tensor) -> Any:
    return tensor.detach() if tensor.is_cpu else {_ON_DEVICE: tensor.detach()}


def _revived(stored: Any, live: Any, device: torch.device) -> Any:
    """In place where that can be, since others may hold the same object, and a container has a type of its own."""
    if isinstance(stored, dict) and _ON_DEVICE in stored:
        stored = stored[_ON_DEVICE].to(device)
    if isinstance(stored, torch.Tensor):
        fits = type(live) is torch.Tensor and (live.shape, live.dtype) == (stored.shape, stored.dtype)
        if fits and not live.is_inference():
            live.detach().copy_(stored)
            return live
        return stored
    if isinstance(stored, dict):
        into = live if type(live) in _DICTS else {}
        children = {key: _revived(child, into.get(key), device) for key, child in stored.items()}
        into.clear()
        into.update(children)
        return into
    if isinstance(stored, list | tuple):
        before = live if type(live) in _LISTS and len(live) == len(stored) else [None] * len(stored)
        items = [_revived(child, each, device) for child, each in zip(stored, before, strict=True)]
        if type(live) not in (list, deque) or type(stored) is tuple:
            return type(stored)(items)
        live.clear()
        live.extend(items)
        return live
    return stored


def _is_worth_a_look(name: str, value: Any) -> bool:
    """A reading of a clock means nothing in another process."""
    if type(value) is float and abs(value - time.time()) < _YEAR_S:
        return False
    is_data = type(value) in (int, float, torch.Tensor, *_DICTS, *_LISTS) or isinstance(value, np.number)
    return is_data and not _OF_A_CLOCK.search(name)


class CarriedValues:
    """Numbers, tensors, and containers of them. Make it once the holders are set up for training."""

    def __init__(self, holders: Mapping[str, Carrier]) -> None:
        self._holders, self._first = holders, dict[tuple[str, str], Any]()
        self._seen: list[torch.Tensor] = []
        """Kept, so that no other tensor gets the id of one of these."""
        self._left_out: set[tuple[str, str]] = set()
        for key, value in self._candidates():
            try:
                self._first[key] = _copy(value, self._first_version)
            except _NotPlainError:
                self._left_out.add(key)
            if type(value) in (*_DICTS, *_LISTS) and not value and not holders[key[0]].keeps_logs:
                self._left_out.add(key)

    def _first_version(self, tensor: torch.Tensor) -> _Version:
        self._seen.append(tensor)
        return _version_of(tensor)

    def _candidates(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, holder in self._holders.items():
            for name, value in holder.attributes().items():
                if (path, name) not in self._left_out and _is_worth_a_look(name, value):
                    yield (path, name), value

    def state(self) -> dict[str, dict[str, Any]]:
        changed = defaultdict[str, dict[str, Any]](dict)
        for key, value in self._candidates():
            with suppress(_NotPlainError):
                if key not in self._first or _copy(value, _version_of) != self._first[key]:
                    changed[key[0]][key[1]] = _copy(value, _to_store)
                    self._first.pop(key, None)
        return dict(changed)

    def load(self, state: Mapping[str, Mapping[str, Any]], device: torch.device, *, is_resized: bool) -> None:
        """After a resize only numbers come back, since the rest may hold one rank's batches."""
        for path, values in state.items():
            live = getattr(self._holders[path].owner, "__dict__", {}) if path in self._holders else {}
            for name, value in values.items():
                if not is_resized or path.startswith("model") or type(value) in (int, float):
                    live[name] = _revived(value, live.get(name), device)
                    self._first.pop((path, name), None)


def _version_of(tensor: torch.Tensor) -> _Version:
    return _Version(id(tensor), 0 if tensor.is_inference() else tensor._version)


class Companions:
    """Modules beside the model, such as a reference model or a loss with weights. A frozen one is never stored."""

    def __init__(self, holders: Mapping[str, Carrier], model: nn.Module) -> None:
        self._modules: dict[str, tuple[nn.Module, list[str]]] = {}
        known: set[int] | None = None
        for path, module in _modules_of(holders):
            known = known or set(map(id, _tensors_in(model).values()))
            if own := {name: each for name, each in _tensors_in(module).items() if id(each) not in known}:
                self._modules[path] = module, list(own)
                known.update(map(id, own.values()))
        self._first = {path: self._sample(path) for path in self._modules}

    def tensors(self, path: str) -> dict[str, torch.Tensor]:
        module, names = self._modules[path]
        found = _tensors_in(module)
        return {name: getattr(found[name], "ds_tensor", found[name]) for name in names if name in found}

    def _sample(self, path: str) -> bytes:
        """By value: an average is usually updated through `.data`, which torch does not count as a change."""
        tensors = [each.detach() for each in self.tensors(path).values() if not each.is_meta]
        some = tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
        local = [each.to_local() if isinstance(each, DTensor) else each for each in some]
        starts = [each.flatten()[:_SAMPLED_VALUES] for each in local if type(each) is torch.Tensor]
        return b"".join(each.cpu().contiguous().view(torch.uint8).numpy().tobytes() for each in starts)

    def trained_by(self, optimizer: Any) -> dict[str, dict[str, torch.Tensor]]:
        """Takes them out of this object's care."""
        stepped = {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}
        found = {path: self.tensors(path) for path in self._modules}
        found = {path: tensors for path, tensors in found.items() if not stepped.isdisjoint(map(id, tensors.values()))}
        for path in found:
            del self._modules[path]
        return found

    def changed(self) -> dict[str, dict[str, torch.Tensor]]:
        for path in [path for path, sample in self._first.items() if path in self._modules]:
            if self._sample(path) != self._first[path]:
                del self._first[path]
        return {path: self.tensors(path) for path in self._modules if path not in self._first}

    def to_load(self, paths: Collection[str]) -> dict[str, dict[str, torch.Tensor]]:
        """Those of `paths` that are there. They count as changed from now on."""
        self._first = {path: sample for path, sample in self._first.items() if path not in paths}
        return {path: self.tensors(path) for path in self._modules if path in paths}


def _modules_of(holders: Mapping[str, Carrier]) -> Iterator[tuple[str, nn.Module]]:
    for path, holder in holders.items():
        for name, value in holder.attributes().items():
            if isinstance(value, nn.Module):
                yield f"{path}.{name}", value
            elif type(value) in (dict, list) and len(value) < 100:
                children = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{path}.{name}.{key}", each) for key, each in children if isinstance(each, nn.Module))


def _tensors_in(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
