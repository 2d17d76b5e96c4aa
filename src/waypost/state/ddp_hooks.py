"""The state of DDP's communication hooks, such as PowerSGD's errors and its count of steps.

That state has no `state_dict()`, and holds process groups among its data. So it is copied attribute by attribute, and
put back into the live objects. A setting that training has left alone stays as the script now gives it.
"""

from __future__ import annotations

import enum
import functools
import inspect
import io
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from waypost.errors import MismatchError
from waypost.format import containers
from waypost.state import torch_ddp
from waypost.state.streams import stream_of

_SCALARS = (type(None), bool, int, float, str)
_DATA = (*_SCALARS, complex, bytes, enum.Enum, np.ndarray, np.generic, torch.Tensor, torch.Size, torch.dtype)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_TORCHS_OWN = ("torch.distributed.algorithms", "torch.distributed.optim.functional")
_FIELDS = "%fields"
"""The one key of a dict that stands for a live object, and holds its attributes or its members."""
_LEFT_OUT: Any = object()

_built: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""By wrapper and path, the numbers and text in its hooks' state before training."""


def _attributes(value: Any) -> dict[Any, Any]:
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    slots = [name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_slot(each)]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and member.__name__ not in ("__dict__", "__weakref__")


def _is_trainer(value: Any) -> bool:
    """Whether it holds the job as a whole, which is the script's to put in the state."""
    members = value.values() if isinstance(value, dict) else _attributes(value).values()
    return any(isinstance(each, torch.optim.Optimizer | DataLoader) for each in members)


def _behind(hook: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What a hook reaches without being given it: its own object, and the variables that it names."""
    if id(hook) in seen:
        return
    seen.add(id(hook))
    named: dict[str, Any] = {}
    if isinstance(hook, functools.partial):
        named = {"func": hook.func, **{str(at): each for at, each in enumerate(hook.args)}, **hook.keywords}
    elif inspect.isfunction(hook):
        with suppress(ValueError):  # A variable has no value yet.
            variables = inspect.getclosurevars(hook)
            named = {**variables.globals, **variables.nonlocals}
    elif not inspect.isbuiltin(hook):
        yield f"{path}self", getattr(hook, "__self__", hook)
    for name, value in named.items():
        if not (inspect.isroutine(value) or isinstance(value, functools.partial)):
            yield path + name, value
        elif getattr(value, "__module__", None) == hook.__module__ or name in ("func", "hook"):
            yield from _behind(value, f"{path}{name}.", seen)


def _roots(ddp: Any) -> dict[str, Any]:
    roots: dict[str, Any] = {}
    for hook, state in torch_ddp.hooks(ddp):
        roots |= {"state": state, **dict(_behind(hook, ".", set()))}
    return roots


class _Copier:
    """One walk through the state of one wrapper's hooks. Its tensors stay the live ones."""

    def __init__(self, ddp: Any) -> None:
        self._names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        homes = [each.__module__ for hook, state in torch_ddp.hooks(ddp) for each in (hook, type(state))]
        self._packages = {"__main__", *(str(home).partition(".")[0] for home in homes)} - {"torch", "builtins"}
        self._open: set[int] = set()
        self.scalars: dict[str, Any] = {}
        self.has_arrays = False

    def copy(self, value: Any, path: str, *, may_be_new: bool = False) -> Any:
        """`may_be_new` is for a member of a container, which a new process may have no object for."""
        if isinstance(value, nn.Parameter | nn.Module | io.IOBase) or id(value) in self._open:
            return _LEFT_OUT
        if type(value) in _SCALARS:
            self.scalars[path] = value
        if is_array := isinstance(value, torch.Tensor | np.ndarray) or stream_of(value) is not None:
            self.has_arrays = True
        if is_array or isinstance(value, (*_DATA, Iterator)):  # The save refuses an iterator, by its key.
            return value.detach() if isinstance(value, torch.Tensor) else value
        if not (isinstance(value, (dict, *_SEQUENCES)) or self._is_hooks_own(value)):
            return _LEFT_OUT
        if path != "state" and _is_trainer(value):
            return _LEFT_OUT
        self._open.add(id(value))
        members, is_container = value if isinstance(value, dict) else _attributes(value), isinstance(value, _SEQUENCES)
        copies = {
            self._key(name): self.copy(each, f"{path}/{self._key(name)}", may_be_new=is_container or members is value)
            for name, each in members.items()
        }
        self._open.remove(id(value))
        kept = {name: each for name, each in copies.items() if each is not _LEFT_OUT}
        if isinstance(value, dict):
            return kept
        is_whole = len(kept) == len(copies) and not any(map(_stands_for_object, kept.values()))
        if is_whole and type(value) in _SEQUENCES:
            return deque(kept.values(), value.maxlen) if type(value) is deque else type(value)(kept.values())
        if is_whole and (may_be_new or is_container) and (containers.split(value) or containers.split_instance(value)):
            return value
        return {_FIELDS: kept}

    def _is_hooks_own(self, value: Any) -> bool:
        home = type(value).__module__
        is_own = home.startswith(_TORCHS_OWN) or home.partition(".")[0] in self._packages
        return isinstance(value, types.SimpleNamespace) or (is_own and not isinstance(value, type))

    def _key(self, name: Any) -> Any:
        """A parameter, or its id, is another in the next process."""
        if isinstance(name, torch.Tensor) and id(name) in self._names:
            return f"%parameter {self._names[id(name)]}"
        return f"%id {self._names[name]}" if type(name) is int and name in self._names else name


def _stands_for_object(saved: Any) -> bool:
    return type(saved) is dict and _FIELDS in saved


def _copy(ddp: Any) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """The state, its numbers and text by path, and whether it has any arrays."""
    copier, state, has_arrays = _Copier(ddp), {}, False
    for path, root in _roots(ddp).items():
        copier.has_arrays = False
        copied = copier.copy(root, path)
        # A variable is as likely to be the script's log or its arguments, so it counts only with arrays in it.
        counts = path == "state" or path.endswith(".self") or (copier.has_arrays and not isinstance(root, list))
        if counts and copied is not _LEFT_OUT and type(copied) not in _SCALARS:
            state[path], has_arrays = copied, has_arrays or copier.has_arrays
    return state, copier.scalars, has_arrays


def note_settings(ddp: Any) -> None:
    """Look at the hooks as the script has built them, unless it is too late for that."""
    if ddp not in _built and torch_ddp.hooks(ddp) and torch_ddp.is_unused(ddp):
        _built[ddp] = _copy(ddp)[1]


def _kinds(ddp: Any) -> list[str]:
    return [type(state).__name__ for _, state in torch_ddp.hooks(ddp)]


def saved_form(ddp: Any) -> dict[str, Any] | None:
    state, scalars, has_arrays = _copy(ddp) if torch_ddp.hooks(ddp) else ({}, {}, False)
    if not state:
        return None
    built = _built.get(ddp, {})
    return {
        "kinds": _kinds(ddp),
        "layout": torch_ddp.bucket_layout(ddp) if has_arrays else None,
        "untouched": [path for path in built if path in scalars and repr(scalars[path]) == repr(built[path])],
        "state": state,
    }


def has_other_buckets(ddp: Any, saved: dict[str, Any]) -> bool:
    return saved["kinds"] == _kinds(ddp) and saved["layout"] not in (None, torch_ddp.bucket_layout(ddp))


def united(forms: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """For another number of ranks. What a hook holds back is averaged later, so each rank may begin with the mean."""
    total = next(forms)
    for count, form in enumerate(forms, 2):
        total["state"] = _mean(total["state"], form["state"], count)
    return total


def _mean(mean: Any, other: Any, count: int) -> Any:
    if isinstance(mean, dict) and isinstance(other, dict):
        return mean | {name: _mean(mean[name], other[name], count) for name in mean if name in other}
    if type(mean) in (list, tuple) and type(other) is type(mean) and len(mean) == len(other):
        return type(mean)(_mean(*pair, count) for pair in zip(mean, other, strict=True))
    if isinstance(mean, torch.Tensor) and isinstance(other, torch.Tensor) and mean.shape == other.shape:
        return mean.lerp(other, 1 / count) if mean.is_floating_point() else mean
    return mean


def put(ddp: Any, saved: dict[str, Any]) -> bool:
    """False if the wrapper has no such hook, which the script may yet register."""
    if saved["kinds"] != _kinds(ddp):
        return False
    note_settings(ddp)
    filler, roots = _Filler(ddp, saved["untouched"]), _roots(ddp)
    _built.setdefault(ddp, {})
    for path, state in saved["state"].items():
        if path in roots:
            filler.fill(roots[path], state, path)
    if filler.changed & {"matrix_approximation_rank", "min_compression_rate", "batch_tensors_with_same_shape"}:
        for name in ("p_memory_dict", "q_memory_dict"):  # PowerSGD's warm start, whose shapes follow from those.
            getattr(roots["state"], name, {}).clear()
    return True


class _Filler:
    def __init__(self, ddp: Any, untouched: Sequence[str]) -> None:
        self._keys: dict[Any, Any] = {}
        for name, parameter in ddp.module.named_parameters():
            self._keys |= {f"%parameter {name}": parameter, f"%id {name}": id(parameter)}
        self._copier, self._untouched, self._built = _Copier(ddp), set(untouched), _built.get(ddp, {})
        self.changed: set[str] = set()
        """The names of the settings that the script now gives otherwise."""

    def fill(self, live: Any, saved: Any, path: str) -> Any:
        """`saved`, in `live` if that can be changed."""
        if path in self._untouched:
            value = self._built.get(path, live)
            self.changed |= {path.rpartition("/")[2]} if repr(value) != repr(saved) else set()
            return value
        if _stands_for_object(saved):
            return self._fill_object(live, saved[_FIELDS], path)
        if type(saved) is dict:
            live = live if isinstance(live, dict) else {}
            filled = {
                (key := self._keys.get(name, name)): self.fill(live.get(key), each, f"{path}/{name}")
                for name, each in saved.items()
            }
            for key in [key for key in live if key not in filled]:
                if self._copier.copy(live[key], f"{path}/") is not _LEFT_OUT:
                    del live[key]
            for key, each in filled.items():
                live[key] = each
            return live
        if type(saved) in (list, deque, set) and type(live) is type(saved):
            before = dict(enumerate(live)) if type(live) is not set else {}
            members = [self.fill(before.get(at), each, f"{path}/{at}") for at, each in enumerate(saved)]
            live.clear()
            live.update(members) if type(live) is set else live.extend(members)
            return live
        if (stream := stream_of(live)) and (stored := stream_of(saved)) and stream.kind == stored.kind:
            stream.set(stored.get())
            return live
        if type(live) is type(saved) is torch.Tensor and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            return live.detach().copy_(saved) if path.count("/") < 2 else saved.to(live.device)
        return saved

    def _fill_object(self, live: Any, fields: dict[Any, Any], path: str) -> Any:
        if live is None:
            raise MismatchError(
                f"The state of DDP's communication hook had an object at {path} that cannot be made again. "
                "Construct it along with the hook's state."
            )
        before = _attributes(live)
        for name, saved in fields.items():
            if (value := self.fill(before.get(name), saved, f"{path}/{name}")) is before.get(name, _LEFT_OUT):
                continue
            if not isinstance(live, _SEQUENCES):
                object.__setattr__(live, name, value)
            elif isinstance(live, list | deque):
                live[name] = value
            elif isinstance(live, tuple) and type(live) is tuple:
                live = (*live[:name], value, *live[name + 1 :])
        return live
