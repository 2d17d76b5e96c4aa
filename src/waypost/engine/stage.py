"""Snapshots: the bytes that a save writes, either staged or straight from the live tensors."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch

from waypost.engine.host_memory import HostMemory
from waypost.engine.share import Share, Stretch
from waypost.state import memory, torch_private


class Snapshot(Protocol):
    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]: ...


class LiveSnapshot:
    """For a save that blocks: no copy, except of one tensor at a time where its memory is not its bytes."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # Other threads will read them, on other streams.

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        for item, start, stop in stretches:
            yield memory.bytes_of(memory.raw_copy(self._tensors[item]))[start:stop]


class StagedSnapshot:
    def __init__(self, buffer: mmap.mmap, offsets: Sequence[int]) -> None:
        self._buffer, self._offsets = buffer, offsets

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

    def __init__(self) -> None:
        self.memory = HostMemory()
        self._laid_out: tuple[Share, int] | None = None
        self._offsets: list[int] = []
        self._targets: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def release(self) -> None:
        self._laid_out, self._targets = None, []
        self.memory.release()

    @torch.inference_mode()
    def snapshot(self, share: Share, tensors: Sequence[torch.Tensor]) -> StagedSnapshot:
        """Copy `tensors`, the items of `share`. The copy is complete on return."""
        sources = [memory.copyable(tensor) for tensor in tensors]
        if self._laid_out != (share, self.memory.generation):
            self._lay_out(share, sources)
        assert self.memory.map is not None
        self.memory.forget_given()
        if any(spec.form.accelerator for spec in share.manifest.specs):
            self._copy_from_devices(sources)
        else:
            torch_private.copy_all(self._targets, sources)
        return StagedSnapshot(self.memory.map, self._offsets)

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

    def _copy_from_devices(self, sources: Sequence[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for target, source in zip(self._targets, sources, strict=True):
            by_device.setdefault(source.device, []).append((target, source))
        gpus = [device for device in by_device if device.type == "cuda"]
        for device in gpus:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            side = self._streams[device]
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                for target, source in by_device.pop(device):
                    target.copy_(source, non_blocking=True)
        for pairs in by_device.values():  # While the GPUs' copies run.
            torch_private.copy_all([target for target, _ in pairs], [source for _, source in pairs])
        for device in gpus:
            # Making the current stream wait would not hold back writes from the program's other streams.
            self._streams[device].synchronize()
