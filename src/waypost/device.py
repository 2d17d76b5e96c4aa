"""Every call that Waypost makes to an accelerator's runtime.

CUDA has a `Device`. A tensor on any other accelerator is copied as one on the CPU is, by a call that blocks.
"""

from __future__ import annotations

import ctypes
import logging
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

from waypost.event_stream import stall_clock_stopped
from waypost.parallel import Task

log = logging.getLogger("waypost")

_HOST_REGISTER_PORTABLE, _STREAM_NON_BLOCKING, _HIGH_PRIORITY, _CAPTURE_MODE_RELAXED = 1, 1, -1, 2
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class DefaultGenerator(NamedTuple):
    """A device's default random generator."""

    get_state: Callable[[], torch.Tensor]
    set_state: Callable[[torch.Tensor], object]
    seed: Callable[[int], object]


class Arrival:
    """The moment at which a device has done what was queued before. Any thread may ask, also during a capture."""

    def __init__(self, place: torch.device) -> None:
        self._event: torch.cuda.Event = torch.cuda.current_stream(place).record_event()

    def has_come(self) -> bool:
        with _sparing_captures():
            return bool(self._event.query())

    def synchronize(self) -> None:
        with _sparing_captures():
            self._event.synchronize()


class Device:
    """One GPU. Get it from `of` or `holding`. Threads of Waypost's own use it inside `aside`."""

    LANES = 2

    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)

    @staticmethod
    def of(tensor: torch.Tensor) -> Device | None:
        return _device(tensor.get_device()) if tensor.is_cuda else None

    @staticmethod
    def holding(tensors: Iterable[torch.Tensor]) -> list[Device]:
        return list(filter(None, map(_device, {tensor.get_device() for tensor in tensors if tensor.is_cuda})))

    @cached_property
    def streams(self) -> list[torch.cuda.Stream]:
        """Not from torch's pool, which hands the same few streams to everyone, and so to a graph's capture."""
        handles = [ctypes.c_void_p() for _ in range(self.LANES)]
        for handle in handles:
            create = _runtime_call("StreamCreateWithPriority")
            torch.cuda.check_error(create(ctypes.byref(handle), _STREAM_NON_BLOCKING, _HIGH_PRIORITY))
        return [torch.cuda.ExternalStream(handle.value, self.place) for handle in handles]

    def mark(self) -> Arrival:
        """Arrives when what this thread has queued so far is done."""
        return Arrival(self.place)

    def fetch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Arrival]:
        """A copy on the host, which is valid once it has arrived. This does not wait."""
        return tensor.detach().resolve_conj().resolve_neg().to("cpu", non_blocking=True), self.mark()

    @property
    def is_capturing(self) -> bool:
        """Whether what this thread queues goes into a graph, and is not run."""
        return torch.cuda.is_current_stream_capturing()

    @property
    def free_bytes(self) -> int:
        """What this process could still take, besides its allocator's cache."""
        free, total = torch.cuda.mem_get_info(self.place)
        if (share := torch.cuda.get_per_process_memory_fraction(self.place)) < 1:
            return min(free, int(share * total) - torch.cuda.memory_reserved(self.place))
        return free


class Pin:
    """Keeps host memory pinned, and mapped, until it is released or collected. Making one can take seconds.

    The memory is pinned in place, because torch's pinned allocator rounds up to a power of two. Both calls run on
    threads of their own: a failure stays pending on its thread, where the next kernel would raise it, and Ctrl-C must
    not come between a call and the note of its outcome.
    """

    def __init__(self, device: Device, memory: mmap.mmap) -> None:
        view, runtime = memoryview(memory), torch.cuda.cudart()
        address, statuses = ctypes.addressof(ctypes.c_char.from_buffer(view)), [-1]

        def pin() -> None:
            with aside([device]):
                statuses.append(int(runtime.cudaHostRegister(address, len(view), _HOST_REGISTER_PORTABLE)))

        def unpin() -> None:
            pinning.wait()
            with view, aside([device]):
                if statuses[-1] == 0:
                    runtime.cudaHostUnregister(address)

        pinning, unpinning = (Task("waypost-pin", work, daemon=True) for work in (pin, unpin))
        self.release = weakref.finalize(self, unpinning.wait)  # In a fork, a task of the parent's does nothing.
        self.release.atexit = False
        pinning.wait()
        self.has_failed = statuses[-1] != 0
        if self.has_failed:
            log.warning(
                "%d MiB of host memory could not be pinned (CUDA error %d), so copies to and from the GPU are slower.",
                *(len(view) >> 20, statuses[-1]),
            )


@contextmanager
def aside(devices: Iterable[Device], lane: int = 0) -> Iterator[None]:
    """What the block queues runs beside training, on a stream of Waypost's own, and spoils no graph's capture."""
    with ExitStack() as stack:
        for device in devices:
            stack.enter_context(_sparing_captures())
            stack.enter_context(torch.cuda.device(device.place))  # Or a new thread makes a context on the first GPU.
            stack.enter_context(torch.cuda.stream(device.streams[lane]))
        yield


@contextmanager
def awaited(devices: Iterable[Device]) -> Iterator[None]:
    """The block queues work behind the script's own. Leaving it waits for both, whatever it raises.

    A wait on the device would not do, since it holds back no write from the script's other streams.
    """
    with ExitStack() as stack:
        for device in devices:
            stack.callback(_finish, device, device.mark())
        yield


def _finish(device: Device, training: Arrival) -> None:
    with stall_clock_stopped():
        training.synchronize()  # For timing only.
    device.mark().synchronize()


@cache
def _device(index: int) -> Device | None:
    return Device(index) if _runtime_call("ThreadExchangeStreamCaptureMode") else None


@cache
def _runtime_call(name: str) -> Any:
    """A call that torch does not wrap, from the runtime that torch has loaded. None if torch hides its runtime."""
    return getattr(ctypes.PyDLL(None), ("hip" if torch.version.hip else "cuda") + name, None)


@contextmanager
def _sparing_captures() -> Iterator[None]:
    """By default, a wait, a pin or an allocation on any thread makes void a graph that another thread is capturing."""
    exchange, mode = _runtime_call("ThreadExchangeStreamCaptureMode"), ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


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
def drivers_barred(instead: Callable[[], object]) -> Iterator[None]:
    """In this block, whatever would start an accelerator, and take some of its memory, calls `instead`."""
    starts = {name: start for name in ("_cuda_init", "_xpu_init") if (start := getattr(torch._C, name, None))}
    vars(torch._C).update(dict.fromkeys(starts, instead))
    try:
        yield
    finally:
        vars(torch._C).update(starts)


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
