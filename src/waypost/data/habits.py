"""What a loader carries from one epoch to the next: its generators, and what its samplers and streams have changed.

A sampler may shuffle a list in place, or count its epochs. None of that is in a `state_dict()`, so it is read off the
objects. Only what has changed since it was first seen is stored, so that the script's settings stay the script's.
"""

from __future__ import annotations

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from waypost.data import draws, torch_loaders
from waypost.state.reach import attributes_of, reachable
from waypost.state.streams import Stream

_MOST_BYTES = 64 << 20
_LAYOUT = frozenset({"batch_size", "rank", "num_replicas", "num_samples", "total_size", "num_processes"})
_OF_WORKERS = ("dataset", "data_source", "collate_fn", "worker_init_fn")
_MAKERS = ("builtins", "collections", "numpy")
_NUMBERS = (int, float, bool)


def _tensor_of(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.copy())


class _Copier(pickle.Pickler):
    """Pickles serve only as copies in memory, of plain data."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.nbytes <= _MOST_BYTES:
            return _tensor_of, (value.numpy(),)
        if isinstance(value, np.ndarray | np.generic):
            is_plain = not value.dtype.hasobject and value.nbytes <= _MOST_BYTES and type(value) is not np.memmap
        elif isinstance(value, type | BuiltinFunctionType | FunctionType):  # What the others are made with.
            is_plain = value is _tensor_of or str(value.__module__).partition(".")[0] in _MAKERS
        else:
            is_plain = isinstance(value, np.dtype) or type(value) in (deque, defaultdict, OrderedDict, Counter)
        if not is_plain:
            raise TypeError
        return NotImplemented


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _MOST_BYTES:
            raise TypeError
        return super().write(data)


def _copy_of(value: Any) -> bytes | None:
    with suppress(TypeError, RuntimeError, pickle.PicklingError):
        copier = _Copier(copied := _Bounded())
        copier.fast = True  # So that equal values give equal bytes, whichever of their parts are shared.
        with suppress(ValueError):  # It contains itself.
            copier.dump(value)
            return copied.getvalue()
    return None


class _Field(NamedTuple):
    holder: Any
    name: str
    stream: Stream | None = None
    """If the holder is a generator."""
    owner: Any = None
    """What holds that generator, and may make it only when it is first needed."""

    def get(self) -> bytes | None:
        return draws.packed(self.stream.get()) if self.stream else _copy_of(getattr(self.holder, self.name, None))

    def thawed(self, data: bytes) -> Any:
        return data.hex() if self.stream else pickle.loads(data)

    def set(self, value: Any) -> None:
        if self.stream:
            draws.put(self.stream, bytes.fromhex(value))
        elif type(live := getattr(self.holder, self.name, None)) is type(value) is list:
            live[:] = value  # The script may hold the same list.
        else:
            vars(self.holder)[self.name] = value


class LoaderParts:
    """The generators and the attributes that decide what an iterable serves."""

    def __init__(self, iterable: Any, loader: Any) -> None:
        """`loader` is the torch loader behind it, if that is known."""
        has_workers = bool(loader is not None and loader.num_workers)

        def enters(holder: Any, name: str) -> bool:
            return torch_loaders.may_draw(holder, name) and not (has_workers and name in _OF_WORKERS)

        objects = reachable({"loader": iterable} if loader is None else {"loader": loader, "wrapper": iterable}, enters)
        self.streams = draws.own_streams(objects)
        self.fields = {
            path: _Field(objects[path], "", stream, objects.get(path.rpartition(".")[0]))
            for path, stream in self.streams.items()
        }
        data = {id(attributes_of(each).get("dataset")) for each in objects.values()}
        for path, holder in objects.items():
            for name in _names_in(path, holder):
                if id(value := getattr(holder, name)) not in data and not callable(value):
                    self.fields.setdefault(f"{path}.{name}", _Field(holder, name))

    def values(self) -> dict[str, bytes]:
        return {path: data for path, field in self.fields.items() if (data := field.get()) is not None}


def _names_in(path: str, holder: Any) -> Collection[str]:
    kind, names = type(holder), attributes_of(holder).keys()
    if torch_loaders.is_called(holder, "DataLoaderAdapter"):
        return names & {"iteration"}
    if kind.__name__ == "_FabricDataLoader":
        return names & {"_num_iter_calls"}
    is_sampler = path.endswith("sampler") and hasattr(kind, "__iter__")
    if (is_sampler or torch_loaders.is_stream(holder)) and not kind.__module__.startswith("datasets."):
        # A count may start as its class's, and become the object's own with the first pass.
        counts = {name for each in kind.__mro__ for name, value in vars(each).items() if type(value) in (int, float)}
        counts = {name for name in counts if not name.startswith("__")}
        return (names | counts) - _LAYOUT - {"process_index", "data_source", "dataset"}
    return ()


class _Moment:
    def __init__(self, parts: LoaderParts) -> None:
        self.parts, self.values = parts, parts.values()
        self.changed: set[str] = set()
        self._thawed: dict[str, Any] = {}

    def plain(self, paths: set[str]) -> dict[str, Any]:
        for path in paths - self._thawed.keys():
            self._thawed[path] = self.parts.fields[path].thawed(self.values[path])
        return {path: self._thawed[path] for path in sorted(paths)}


class Habits:
    """Of the loader that serves one place in the script, epoch after epoch. It may be a new object each time."""

    def __init__(self) -> None:
        self._first_seen: _Moment | None = None
        self._digests: dict[str, str] = {}
        """Of each value at the run's first pass."""
        self._at_start: _Moment | None = None
        self._at_end: _Moment | None = None
        self._parts: LoaderParts | None = None
        self._reset: set[str] | None = None
        """What the script sets itself before each pass. That is not known before the second."""

    def begin(self, parts: LoaderParts, stored: dict[str, Any] | None, older: Collection[int]) -> None:
        """A pass begins. `stored` is from `at_start` or `at_end`, and `older` the ids of what was there at the load."""
        now = _Moment(parts)
        self._first_seen = self._first_seen or now
        self._digests = _digests(now.values) | self._digests | (stored["first"] if stored else {})
        if stored:
            self._reset = None if stored["reset"] is None else set(stored["reset"])
            untouched = {
                path for path, digest in _digests(now.values).items() if digest == stored["first"].get(path, digest)
            }
            for path, value in stored["values"].items():
                if field := parts.fields.get(path):
                    is_same_object = self._reset is not None or id(field.holder) in older or id(field.owner) in older
                    if "holders" not in stored or (path in untouched and is_same_object):
                        field.set(pickle.loads(pickle.dumps(value)))
            now = _Moment(parts)
        elif self._at_end:
            self._reset = {path for path, data in self._at_end.values.items() if now.values.get(path) != data}
        self._at_start, self._at_end = self._with_changes(now), None

    def _with_changes(self, moment: _Moment) -> _Moment:
        moment.changed = {path for path, each in _digests(moment.values).items() if each != self._digests.get(path)}
        return moment

    def go_on_with(self, parts: LoaderParts) -> None:
        """The pass is over. It may have made more generators than it began with."""
        self._parts = parts

    def end(self) -> None:
        """The code after the pass is over too."""
        if self._parts:
            self._at_end = self._with_changes(_Moment(self._parts))

    def at_start(self) -> dict[str, Any]:
        """With the numbers that have moved since, which a load of the script's state may put where they are now."""
        moment = self._at_start
        assert moment is not None
        numbers = (
            path
            for path, field in moment.parts.fields.items()
            if path in moment.values
            and (
                field.stream
                or (type(getattr(field.holder, field.name)) in _NUMBERS and field.get() != moment.values[path])
            )
        )
        return self._stored(moment, moment.changed.union(numbers))

    def at_end(self) -> dict[str, Any] | None:
        if (moment := self._at_end) is None:
            return None
        paths = moment.changed - (self._reset or set())
        unsure = [moment.parts.fields[path] for path in paths if self._reset is None]
        holders = {type(each).__name__ for field in unsure for each in (field.holder, field.owner) if each is not None}
        return self._stored(moment, paths) | {"holders": sorted(holders)}

    def _stored(self, moment: _Moment, paths: set[str]) -> dict[str, Any]:
        first = {path: self._digests[path] for path in sorted(paths) if path in self._digests}
        return {
            "values": moment.plain(paths),
            "first": first,
            "reset": None if self._reset is None else sorted(self._reset),
        }

    def rewind(self) -> None:
        """Make the objects as they were when this process first saw them, as a new process would find them."""
        if moment := self._first_seen:
            for path, data in moment.values.items():
                if (field := moment.parts.fields[path]).get() != data:
                    field.set(field.thawed(data))


def _digests(values: dict[str, bytes]) -> dict[str, str]:
    return {path: xxhash.xxh3_64_hexdigest(data) for path, data in values.items()}
