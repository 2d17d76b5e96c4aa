"""Every call that Waypost makes to an accelerator's runtime.

CUDA has a `Device`. A tensor on any other accelerator is copied as one on the CPU is, by a call that blocks.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch

from waypost.parallel import Task

log = logging.getLogger("waypost")

_HOST_REGISTER_PORTABLE = 1
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class DefaultGenerator(NamedTuple):
    """A device's default random generator."""

    get_state: Callable[[], torch.Tensor]
    set_state: Callable[[torch.Tensor], object]
    seed: Callable[[int], object]


class Arrival(Protocol):
    """Of a copy that the device has yet to make."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device:
    """One GPU. Get it from `of` or `holding`."""

    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)

    @staticmethod
    def of(tensor: torch.Tensor) -> Device | None:
        return _device(tensor.device.index) if tensor.is_cuda else None

    @staticmethod
    def holding(tensors: Iterable[torch.Tensor]) -> list[Device]:
        return [_device(index) for index in {tensor.device.index for tensor in tensors if tensor.is_cuda}]

    def synchronize(self) -> None:
        """Wait for what this thread has queued."""
        torch.cuda.current_stream(self.place).synchronize()

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.place)

    def order_copies(self) -> None:
        """Have the next `start_copies`, on any thread, see all that this thread has queued so far."""
        self._copy_stream.wait_stream(torch.cuda.current_stream(self.place))

    def start_copies(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Into each target from its source, beside the training's own stream."""
        with torch.cuda.device(self.place), torch.cuda.stream(self._copy_stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def finish_copies(self) -> None:
        # Making the current stream wait would not hold back writes from the program's other streams.
        self._copy_stream.synchronize()

    def mark(self) -> Arrival:
        """Arrives when what this thread has queued so far is done."""
        arrival: Arrival = torch.cuda.current_stream(self.place).record_event()
        return arrival

    def fetch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Arrival]:
        """A copy on the host, which is valid once it has arrived. This does not wait."""
        return tensor.detach().to("cpu", non_blocking=True), self.mark()

    def pin(self, address: int, size_bytes: int) -> Callable[[], object] | None:
        """Returns what unpins it, or None if it could not be pinned. This waits, which can take seconds.

        In place, because torch's pinned allocator rounds up to a power of two.
        """
        runtime = torch.cuda.cudart()
        if status := self._aside(runtime.cudaHostRegister, address, size_bytes, _HOST_REGISTER_PORTABLE):
            log.warning(
                "%d MiB of host memory could not be pinned (CUDA error %d), so copies to and from the GPU are slower.",
                *(size_bytes >> 20, status),
            )
            return None
        return partial(self._aside, runtime.cudaHostUnregister, address)

    def _aside(self, call: Callable[..., Any], *arguments: int) -> int:
        """On a thread of its own, because a failure stays pending on its thread, and the next kernel would raise it."""
        statuses = [-1]

        def work() -> None:
            with torch.cuda.device(self.place):  # Otherwise a new thread would make a context on the first GPU.
                statuses.append(int(call(*arguments)))

        Task("waypost-pin", work, daemon=True).wait()
        return statuses[-1]


@cache
def _device(index: int) -> Device:
    return Device(index)


class Accelerator(NamedTuple):
    """Whichever kind torch has: CUDA, MPS, XPU, or one that a package has added."""

    kind: str
    runtime: Any

    @staticmethod
    def find(*, may_start: bool) -> Accelerator | None:
        """Without `may_start`, there is none until the script has used it."""
        if (place := torch.accelerator.current_accelerator()) is None:
            return None
        runtime = torch.get_device_module(place.type)
        is_there = runtime.is_available if may_start else getattr(runtime, "is_initialized", runtime.is_available)
        return Accelerator(place.type, runtime) if is_there() else None

    @property
    def place(self) -> torch.device:
        """This thread's device."""
        return torch.device(self.kind, self.runtime.current_device() if hasattr(self.runtime, "current_device") else 0)

    def generators(self) -> list[DefaultGenerator]:
        """Those of all devices, counted from this thread's, because a rank may come back on another."""
        count = self.runtime.device_count() if hasattr(self.runtime, "get_rng_state") else 0
        return [self._generator((self.place.index + distance) % count) for distance in range(count)]

    def _generator(self, index: int) -> DefaultGenerator:
        place = torch.device(self.kind, index)
        set_state = partial(self.runtime.set_rng_state, device=place)
        return DefaultGenerator(
            partial(self.runtime.get_rng_state, place),
            set_state,
            lambda number: set_state(torch.Generator(place).manual_seed(number).get_state()),
        )


def bad_fork_checks() -> list[Callable[[], bool]]:
    """torch has no public way to ask whether a driver was started before this process was forked."""
    return [
        check for module in (torch.cuda, torch.xpu, torch.mps) if (check := getattr(module, "_is_in_bad_fork", None))
    ]


@contextmanager
def drivers_left_alone() -> Iterator[None]:
    """Many libraries ask on import whether there is a GPU. In this block, that does not start the driver."""
    was_set = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_NVML_CHECK]
