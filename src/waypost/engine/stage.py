"""Snapshots: the bytes that a save writes, either staged or straight from the live tensors."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from waypost.engine.host_memory import HostMemory
from waypost.engine.overlap import Overlap, before_step
from waypost.engine.share import Share, Stretch
from waypost.state import memory, torch_private
from waypost.state.capture_tensors import Captured
from waypost.state.stepped import Stepped

_Pairs: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""


class Snapshot(Protocol):
    overlap: Overlap | None
    """The copy that is still to be made before the bytes are there."""
    chunk_bytes: int
    """How much to hash before it is written."""

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]: ...


class LiveSnapshot:
    """For a save that blocks: no copy, except of one tensor at a time where its memory is not its bytes."""

    chunk_bytes = 8 << 20  # Still in the processor's cache when it is written.

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self.overlap: Overlap | None = None
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # Other threads will read them, on other streams.

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        for item, start, stop in stretches:
            yield memory.bytes_of(memory.raw_copy(self._tensors[item]))[start:stop]


class StagedSnapshot:
    chunk_bytes = 32 << 20  # After each write, a thread beside training waits up to 5 ms for the GIL.

    def __init__(self, buffer: mmap.mmap, offsets: Sequence[int], overlap: Overlap | None) -> None:
        self._buffer, self._offsets, self.overlap = buffer, offsets, overlap

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        view = memoryview(self._buffer)
        first = last = 0
        for item, start, stop in stretches:
            offset = self._offsets[item]
            if offset + start != last:
                if last > first:
                    yield view[first:last]
                first = offset + start
            last = offset + stop
        if last > first:
            yield view[first:last]


class Staging:
    """One reused buffer. A snapshot is void once the next is taken."""

    def __init__(self, *, overlap: bool = False) -> None:
        self.memory = HostMemory()
        self._laid_out: tuple[Share, int] | None = None
        self._offsets: list[int] = []
        self._targets: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # On all optimizers, since one outside the state may hold the same parameters.
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(before_step)) if overlap else None

    def release(self) -> None:
        self._laid_out, self._targets = None, []
        self.memory.release()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def snapshot(self, share: Share, captured: Captured) -> StagedSnapshot:
        """Copy the items of `share`. The copy is complete on return, but for the snapshot's `overlap`."""
        sources = share.tensors(captured)
        if not share.is_copyable:
            sources = [memory.copyable(tensor.detach()) for tensor in sources]
        self.memory.settle()
        if self._laid_out != (share, self.memory.generation):
            self._lay_out(share, sources)
        assert self.memory.map is not None
        self.memory.forget_given()
        gpus = {source.device for source in sources if source.is_cuda} if share.has_accelerator else set()
        for gpu in gpus:
            if gpu not in self._streams:
                self._streams[gpu] = torch.cuda.Stream(gpu)
            self._streams[gpu].wait_stream(torch.cuda.current_stream(gpu))
        copy = self._copy_from_devices if share.has_accelerator else _copy_on_host
        if not (self._hook and captured.optimizers):
            copy(self._targets, sources)
            return StagedSnapshot(self.memory.map, self._offsets, None)
        stepped = Stepped(captured.optimizers)
        now: _Pairs = [], []
        later: _Pairs = [], []
        for item, target, source in zip(share.items, self._targets, sources, strict=True):
            targets, chosen = later if stepped.watch(item.key, source) else now
            targets.append(target)
            # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
            chosen.append(source.detach())
        copy(*now)
        return StagedSnapshot(self.memory.map, self._offsets, Overlap(partial(copy, *later), stepped.changed))

    @torch.inference_mode()
    def _lay_out(self, share: Share, sources: Sequence[torch.Tensor]) -> None:
        self._laid_out, self._targets, self._offsets = None, [], []
        end, part = 0, None
        for item in share.items:
            if item.spec.part != part:
                end, part = end + -end % 4096, item.spec.part
            self._offsets.append(end)
            end += item.size_bytes
        buffer = self.memory.reserve(end, pin=any(source.is_cuda for source in sources))
        bases = {dtype: torch.frombuffer(buffer, dtype=dtype) for dtype in {source.dtype for source in sources}}
        self._targets = [
            bases[source.dtype].as_strided(
                item.box.size, memory.strides_for(item.box.size, None), offset // source.element_size()
            )
            for item, source, offset in zip(share.items, sources, self._offsets, strict=True)
        ]
        self._laid_out = share, self.memory.generation

    @torch.inference_mode()
    def _copy_from_devices(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for target, source in zip(targets, sources, strict=True):
            by_device.setdefault(source.device, []).append((target, source))
        gpus = [device for device in by_device if device.type == "cuda"]
        for device in gpus:
            with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
                for target, source in by_device.pop(device):
                    target.copy_(source, non_blocking=True)
        for pairs in by_device.values():  # While the GPUs' copies run.
            torch_private.copy_all([target for target, _ in pairs], [source for _, source in pairs])
        for device in gpus:
            # Making the current stream wait would not hold back writes from the program's other streams.
            self._streams[device].synchronize()


@torch.inference_mode()
def _copy_on_host(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch_private.copy_all(targets, sources)
