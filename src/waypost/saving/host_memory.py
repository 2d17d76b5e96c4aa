"""The staging buffer's memory: sized from the state, mapped once, faulted in ahead of time, and pinned for a GPU."""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from waypost.device import Device
from waypost.errors import CheckpointError
from waypost.format import containers
from waypost.parallel import Latch, Task
from waypost.state import torch_private
from waypost.state.markers import PerRank, Piece, Trainable

_ROUNDING_BYTES = 2 << 20
_SLACK_BYTES = 32 << 20
_FAULT_BYTES = 32 << 20
_MADV_WIPEONFORK = 18


def _available_bytes() -> float:
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            return int(found[1]) << 10
    return float("inf")


class HostMemory:
    """Private memory, not /dev/shm, which is often tiny and answers a shortage with SIGBUS.

    A first touch costs several times what the copy does, so pages are kept, also when the size changes.
    """

    def __init__(self) -> None:
        self.map: mmap.mmap | None = None
        self.generation = 0
        """Goes up whenever the memory may have moved, which makes views of it void."""
        self._faulted = 0
        self._unpin: weakref.finalize[[], HostMemory] | None = None
        self._warming: tuple[Task, Latch] | None = None
        """The task that is faulting the memory in, and what tells it to stop."""
        self._giving = threading.Lock()
        self._given: dict[int, int] = {}
        """Stretches that are finished with but not yet freed, from their ends to their starts."""

    @property
    def size(self) -> int:
        return len(self.map) if self.map else 0

    @property
    def is_pinned(self) -> bool:
        return self._unpin is not None and self._unpin.alive

    def warm(self, size: int, *, pin: Device | None) -> None:
        """Make `size` bytes ready in the background. Nobody may be using the memory."""
        if size <= max(self._faulted, _ROUNDING_BYTES) or size - self._faulted > _available_bytes() / 2:
            return
        self.settle()
        with suppress(CheckpointError):  # It is only an estimate; a save will say what it lacks.
            self._resize(max(size, self.size))
            stop = Latch()
            task = Task("waypost-warm", lambda: self._fault_in(stop), daemon=True)
            self._warming = task, stop
            task.start()
            if pin:
                task.wait()
                self._pin(pin)

    def reserve(self, size: int, *, pin: Device | None) -> mmap.mmap:
        """At least `size` bytes, and not much more."""
        self.settle()
        if self.map is None or not size <= self.size <= size + _SLACK_BYTES:
            if size - self._faulted > _available_bytes():
                raise _shortage(size)
            self._resize(size)
        self._faulted = max(self._faulted, size)
        if pin:
            self._pin(pin)
        assert self.map is not None
        return self.map

    def give_back(self, chunks: Sequence[memoryview]) -> None:
        """Free the pages that lie wholly inside `chunks`, which nobody will read again."""
        if self.is_pinned or self.map is None:
            return
        with self._giving:
            for chunk in chunks:
                if chunk.obj is self.map and len(chunk):
                    start = _address(chunk) - _address(self.map)
                    first, end = self._given.pop(start, start), start + len(chunk)
                    # In whole huge pages, or the buffer would be left in small ones.
                    low, high = first + -first % _ROUNDING_BYTES, end - end % _ROUNDING_BYTES
                    if high > low:
                        self.map.madvise(mmap.MADV_DONTNEED, low, high - low)
                        self._faulted = min(self._faulted, low)
                    self._given[end] = max(first, high) if high > low else first

    def take_back(self) -> None:
        """Make what was given back ready again. Nobody may be using the memory."""
        self._fault_in(Latch())

    def forget_given(self) -> None:
        """The memory is about to be filled anew."""
        self._given.clear()

    def release(self) -> None:
        self.settle()
        self._let_move()
        self.map, self._faulted = None, 0

    def settle(self) -> None:
        """Stop the warming, which would write over whatever is put into the memory."""
        if self._warming:
            task, stop = self._warming
            stop.set()
            task.wait()
            self._warming = None

    def _let_move(self) -> None:
        self.generation += 1
        if self._unpin:
            self._unpin()

    def _resize(self, size: int) -> None:
        size = max(size, 1)
        size += -size % _ROUNDING_BYTES
        if size == self.size:
            return
        self._let_move()
        try:
            if self.map is None:
                raise BufferError
            self.map.resize(size)
        except (BufferError, OSError, SystemError):  # Still viewed, or a system without mremap.
            self.map, self._faulted = None, 0
            self.map = _map(size)
        self._faulted = min(self._faulted, size)

    def _fault_in(self, stop: Latch) -> None:
        if self.map is None:
            return
        with memoryview(self.map) as held:  # While it is viewed, the memory can neither move nor be unmapped.
            while (done := self._faulted) < len(held) and not stop.is_set:
                count = min(_FAULT_BYTES, len(held) - done)
                ctypes.memset(_address(held) + done, 0, count)  # Releases the GIL, unlike madvise.
                self._faulted = done + count

    def _pin(self, device: Device) -> None:
        if self.map is not None and not self.is_pinned:
            self._unpin = weakref.finalize(self, device.pin(_address(self.map), self.size))
            self._unpin.atexit = False


def _address(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _shortage(size: int) -> CheckpointError:
    return CheckpointError(
        f"There is not enough host memory to stage {size >> 20} MiB for an asynchronous save. "
        "Free some, or use waypost.save, which needs no staging."
    )


def _map(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise _shortage(size) from error
    if sys.platform == "linux":
        # Without the second, a loader's fork would make the next save copy every page before writing it.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    return memory


def _tensors(value: Any, depth: int = 0) -> Iterator[tuple[torch.Tensor, int]]:
    """Tensors, each with how many of its size to expect."""
    if isinstance(value, torch.Tensor):
        yield value, 1
    elif isinstance(value, Piece):
        yield value.tensor, 1
    elif isinstance(value, PerRank):
        yield from _tensors(value.obj, depth + 1)
    elif isinstance(value, Trainable):
        yield from ((parameter, 1) for parameter in value.model.parameters() if parameter.requires_grad)
    elif isinstance(value, torch.nn.Module):
        yield from ((tensor, 1) for tensor in (*value.parameters(), *value.buffers()))
    elif isinstance(value, torch.optim.Optimizer):
        holder: Any = getattr(value, "optim", value)
        if state := getattr(holder, "state", None):
            yield from _tensors(list(state.values()), depth + 1)
        else:  # It has not stepped yet.
            for group in getattr(holder, "param_groups", ()):
                moments = 2 if "betas" in group else int(bool(group.get("momentum")))
                yield from ((parameter, moments) for parameter in group["params"] if parameter.requires_grad)
    elif depth < 6 and (branch := containers.split(value)):
        children = branch.children.values() if isinstance(branch.children, dict) else branch.children
        for child in children:
            if type(child) not in (int, float, str):
                yield from _tensors(child, depth + 1)


def staging_needs(state: Mapping[str, Any]) -> tuple[int, Device | None]:
    """About how many bytes a save will stage, and a device that any come from. It calls no `state_dict()`."""
    total, device = 0, None
    for tensor, count in _tensors(dict(state)):
        replicas = 1
        if torch_private.is_dtensor(tensor):
            mesh, placements, _ = torch_private.dtensor_spec(tensor)
            for dim, placement in enumerate(placements):
                replicas *= mesh.size(dim) if placement.is_replicate() else 1
            tensor = torch_private.local_tensor(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
            total += 0 if tensor.is_meta else tensor.nbytes * count // replicas
            device = device or Device.of(tensor)
    return total, device
