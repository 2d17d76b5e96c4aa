"""What every foreign format is read into: plain data, and tensors that lie as raw bytes in another program's files."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from waypost.convert.extents import Extent, Filling, Summed, read_together
from waypost.device import Device
from waypost.format.layout import ITEM_BYTES, Box, Shape, span_of, strides_for
from waypost.format.record import Entry, TensorEntry, ValueEntry
from waypost.format.sealed import parse
from waypost.format.shard_reader import Segment, Shortcut
from waypost.format.values import Tree
from waypost.loading.scratch import Bounce, Scratch
from waypost.loading.slabs import slabs
from waypost.parallel import each
from waypost.run.reader import Found, StateReader
from waypost.state import memory

_SCRATCH_BYTES = 8 << 20
_SLAB_BYTES = 32 << 20


@dataclass(eq=False)
class ForeignTensor:
    """A tensor that has not been read. Two are the same tensor only if they are the same object."""

    dtype: str
    shape: Shape
    fill: Callable[[Box, torch.Tensor], None]
    """Puts a box, which is not empty, into a tensor of the box's size and of any dtype."""
    order: Shape | None = None
    """As in a `Form`."""
    run_for: Callable[[Box, torch.Tensor], Filling | None] = lambda box, target: None
    """In place of `fill`, if the box is one run of a file's bytes that the tensor takes as they are."""


_Read: TypeAlias = tuple[tuple[ForeignTensor, Box], torch.Tensor]


class Strided(NamedTuple):
    """Elements in an extent, as torch lays them out in a storage."""

    extent: Extent
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    def tensor(self, what: str) -> ForeignTensor:
        if all(self.shape):
            item = ITEM_BYTES[self.dtype]
            self.extent.part(self.offset * item, span_of(self.shape, self.strides) * item, what)
        order = None
        if self.strides != strides_for(self.shape, None):
            order = memory.order_of(torch.empty_strided(self.shape, self.strides, device="meta"))
        return ForeignTensor(self.dtype, self.shape, self._fill, order, self._run_for)

    def _first(self, box: Box) -> int:
        return self.offset + sum(map(operator.mul, box.offset, self.strides))

    def _run_for(self, box: Box, target: torch.Tensor) -> Filling | None:
        dense = strides_for(box.size, None)
        is_run = dense == self.strides or all(
            n == 1 or a == b for n, a, b in zip(box.size, self.strides, dense, strict=True)
        )
        if is_run and target.dtype is memory.DTYPES.get(self.dtype) and memory.is_raw(target):
            return Filling(self.extent, self._first(box) * target.itemsize, memory.bytes_of(target))
        return None

    def _fill(self, box: Box, target: torch.Tensor) -> None:
        if run := self._run_for(box, target):
            self.extent.read_into(run.offset, run.buffer)
            return
        dtype, first = memory.torch_dtype(self.dtype, self.extent.url), self._first(box)
        for start, part in self._parts(first, target.detach(), _SCRATCH_BYTES // dtype.itemsize):
            scratch = torch.empty(span_of(tuple(part.shape), self.strides), dtype=dtype, device="cpu")
            self.extent.read_into(start * dtype.itemsize, memory.bytes_of(scratch))
            put(part, scratch.as_strided(part.shape, self.strides))

    def _parts(self, start: int, target: torch.Tensor, limit: int) -> Iterator[tuple[int, torch.Tensor]]:
        size = tuple(target.shape)
        if span_of(size, self.strides) <= limit:
            yield start, target
            return
        dim = max(range(len(size)), key=lambda dim: self.strides[dim] * (size[dim] > 1))
        half = size[dim] // 2
        for at, count in ((0, half), (half, size[dim] - half)):
            yield from self._parts(start + at * self.strides[dim], target.narrow(dim, at, count), limit)


def put(target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy bit for bit, or cast."""
    if target.dtype == values.dtype and not target.is_conj():
        target, values = memory.copyable(target), memory.copyable(values)
    target.copy_(values)


def in_memory(values: torch.Tensor) -> ForeignTensor:
    def fill(box: Box, target: torch.Tensor) -> None:
        put(target, memory.box_of(values, *box))

    return ForeignTensor(memory.DTYPE_NAMES[values.dtype], tuple(values.shape), fill)


def assembled(dtype: str, shape: Shape, pieces: Sequence[tuple[Box, Callable[[], ForeignTensor]]]) -> ForeignTensor:
    """A tensor from pieces that cover it. Each is opened when it is first needed."""

    def fill(box: Box, target: torch.Tensor) -> None:
        for place, piece in pieces:
            if common := place.overlap(box):
                within, at = (tuple(a - b for a, b in zip(common.offset, x.offset, strict=True)) for x in (place, box))
                piece().fill(Box(within, common.size), memory.box_of(target, at, common.size))

    return ForeignTensor(dtype, shape, fill)


class ForeignReader(StateReader):
    """Reads a state of foreign tensors. Its values are all inline."""

    step, world_size = 0, 1

    def __init__(
        self, url: str, entries: Mapping[str, Entry], tensors: Mapping[str, ForeignTensor], *, threads: int
    ) -> None:
        self.url, self.per_rank, self._tensors, self._threads = url, {}, tensors, threads
        alike: dict[TensorEntry, TensorEntry] = {}  # A load matches in bulk the tensors that have one entry.
        self.entries = {
            key: alike.setdefault(each, each) if type(each) is TensorEntry else each for key, each in entries.items()
        }
        self._bytes_read, self._lock = 0, threading.Lock()

    @property
    def bytes_read(self) -> int:
        return self._bytes_read

    def value(self, found: Found) -> Tree:
        assert isinstance(found.entry, ValueEntry)
        return parse(found.entry.json, Tree, self.url)

    def prepare(self, found: Found, box: Box) -> tuple[ForeignTensor, Box]:
        return self._tensors[found.key], box

    def read(
        self,
        reads: Sequence[_Read],
        shortcuts: Mapping[str, Shortcut] | None = None,
    ) -> None:
        runs, on_host, on_gpus = list[Filling](), list[_Read](), list[_Read]()
        for job in reads:
            (tensor, box), target = job
            if all(box.size) and (run := tensor.run_for(box, target)):
                runs.append(run)
            else:
                (on_gpus if Device.of(target) else on_host).append(job)
        read_together(runs, threads=self._threads)
        with self._lock:
            self._bytes_read += sum(len(run.buffer) for run in runs)
        # Another thread would copy on another stream than the caller's.
        each(self._fill, on_host, threads=self._threads if all(target.is_cpu for _, target in on_host) else 1)
        self._read_to_gpus(on_gpus)

    @torch.inference_mode()
    def _fill(self, job: _Read) -> None:
        (tensor, box), target = job
        if all(box.size):
            tensor.fill(box, target)
        with self._lock:
            self._bytes_read += math.prod(box.size) * ITEM_BYTES[tensor.dtype]

    @torch.inference_mode()
    def _read_to_gpus(self, reads: Sequence[_Read]) -> None:
        """Through scratch memory, in slabs that fit it."""
        wanted, bounces = [], []
        for (tensor, box), target in reads:
            for slab in slabs(box.size, _SLAB_BYTES // target.itemsize):
                part = memory.box_of(target, *slab)
                wanted.append((tensor, Box(tuple(map(operator.add, box.offset, slab.offset)), slab.size)))
                bounces.append(Bounce(part.nbytes, part.dtype, strides_for(slab.size, None), part))

        def fill(segment: Segment) -> None:
            number, space = segment
            values = torch.frombuffer(space, dtype=bounces[number].dtype).view(wanted[number][1].size)
            self._fill((wanted[number], values))

        with Scratch(bounces, _SLAB_BYTES) as scratch:
            scratch.read(list(enumerate(bounces)), partial(each, fill, threads=self._threads))


@dataclass
class ForeignState:
    """Plain data whose tensors are `ForeignTensor`s. Optimizers have the form of torch's state dicts."""

    format: str
    url: str
    items: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    config: Any = None
    notes: list[str] = field(default_factory=list)
    sums: list[Summed] = field(default_factory=list)
    folder: Any = None
    """For a Hugging Face folder, its `ModelFolder`. That class builds on this module, so it is not imported."""
    chain: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """For a folder of sentence-transformers, each module's weights by its name; None for those that are `model`."""


def as_items(saved: Any) -> dict[str, Any]:
    """A dict of items stays one. A bare state dict becomes the item `model` or `optim`, and anything else `state`."""
    if is_optimizer(saved):
        return {"optim": saved}
    if not isinstance(saved, dict) or not all(type(name) is str and name for name in saved):
        return {"state": saved}
    tensors = [name for name, value in saved.items() if isinstance(value, ForeignTensor)]
    others = [name for name in saved.keys() - tensors if not name.endswith("_extra_state")]
    return {"model": saved} if tensors and not others else dict(saved)


def is_weights(value: Any) -> bool:
    """Whether it is a module's state dict."""
    if not isinstance(value, dict) or not all(type(name) is str for name in value):
        return False
    tensors = [isinstance(each, ForeignTensor) for name, each in value.items() if not name.endswith("_extra_state")]
    return bool(tensors) and all(tensors)


def is_optimizer(value: Any) -> bool:
    """DCP drops empty dicts, so the state of one that has not stepped may be absent."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("state", {}), dict)
        and isinstance(groups := value.get("param_groups"), list)
        and bool(groups)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
        and all(type(name) in (int, str) for group in groups for name in group["params"])
    )


def adam_state(moments: dict[str, dict[str, ForeignTensor]], step: int) -> dict[str, Any]:
    """An optimizer from moments by parameter name. It has no options, so a resume keeps the live ones."""
    state = {name: {"step": in_memory(torch.tensor(float(step))), **each} for name, each in moments.items()}
    return {"state": state, "param_groups": [{"params": list(state)}]}
