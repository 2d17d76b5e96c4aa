"""Every call that Waypost makes to an accelerator's runtime.

CUDA has a `Device`. A tensor on any other accelerator is copied as one on the CPU is, by a call that blocks.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import NamedTuple, Protocol

import torch

from waypost.errors import CheckpointError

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
    """One accelerator. Get it from `of`, `holding` or `current`."""

    kind = "cuda"

    def __init__(self, index: int) -> None:
        self.place = torch.device(self.kind, index)

    @staticmethod
    def of(tensor: torch.Tensor) -> Device | None:
        return _device(tensor.device.index) if tensor.is_cuda else None

    @staticmethod
    def holding(tensors: Iterable[torch.Tensor]) -> list[Device]:
        return [_device(index) for index in {tensor.device.index for tensor in tensors if tensor.is_cuda}]

    @staticmethod
    def current(*, may_start: bool) -> Device | None:
        """This thread's. Without `may_start`, there is none until the script has used one."""
        is_there = torch.cuda.is_available() if may_start else torch.cuda.is_initialized()
        return _device(torch.cuda.current_device()) if is_there else None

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
        """Into each pinned target from its source, beside the training's own stream."""
        with torch.cuda.device(self.place), torch.cuda.stream(self._copy_stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def finish_copies(self) -> None:
        # Making the current stream wait would not hold back writes from the program's other streams.
        self._copy_stream.synchronize()

    def fetch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Arrival]:
        """A copy on the host, which is valid once it has arrived. This does not wait."""
        return tensor.detach().to("cpu", non_blocking=True), torch.cuda.current_stream(self.place).record_event()

    def pin(self, address: int, size_bytes: int) -> Callable[[], object]:
        """Returns what unpins it. In place, because torch's pinned allocator rounds up to a power of two."""
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self.place):  # Otherwise a thread that has no device would make a context on the first.
            status = int(runtime.cudaHostRegister(address, size_bytes, _HOST_REGISTER_PORTABLE))
        if status:
            raise CheckpointError(
                f"Could not pin {size_bytes >> 20} MiB of host memory for staging (CUDA error {status}). "
                "Free some host memory, or use waypost.save, which needs no staging."
            )
        return partial(runtime.cudaHostUnregister, address)

    def generators(self) -> list[DefaultGenerator]:
        """Those of all devices, counted from this one, because a rank may come back on another."""
        count = torch.cuda.device_count()
        return [_generator((self.place.index + distance) % count) for distance in range(count)]


@cache
def _device(index: int) -> Device:
    return Device(index)


def _generator(index: int) -> DefaultGenerator:
    return DefaultGenerator(
        partial(torch.cuda.get_rng_state, index),
        partial(torch.cuda.set_rng_state, device=index),
        lambda number: torch.cuda.default_generators[index].manual_seed(number),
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
