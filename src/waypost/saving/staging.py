"""The staging buffer: where each tensor lies in it, and the copy into it."""

from __future__ import annotations

import dataclasses
import logging
import mmap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from waypost.device import Device
from waypost.errors import CheckpointError
from waypost.format.layout import ITEM_BYTES, strides_for
from waypost.host_memory import HostMemory
from waypost.saving.hash_helper import HashHelper
from waypost.saving.overlap import Overlap, Watch, before_step
from waypost.saving.plan import Item, SavePlan
from waypost.saving.snapshot import StagedBytes
from waypost.saving.watching import Fingerprints, SteppedMemory
from waypost.state import memory, torch_private
from waypost.state.manifest import Captured

log = logging.getLogger("waypost")

_Pairs: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""


_PAGE_BYTES = 4096
_WORTH_WAITING_BYTES = 16 << 10  # A smaller tensor is copied sooner than it is fingerprinted.


class Buffer(Protocol):
    """Memory that a snapshot is copied into."""

    def ready(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], StagedBytes]:
        """A target for each source, and how to read them back."""


class _Layout(NamedTuple):
    plan: SavePlan
    generations: list[int]
    sizes: list[int]
    """What each memory must hold."""
    targets: list[torch.Tensor]
    staged: StagedBytes


class Staging:
    """Two reused buffers; only that for a GPU's tensors is pinned. A snapshot is void once the next is taken."""

    def __init__(self, *, overlap: bool = False) -> None:
        self.memory, self.pinned = self._memories = HostMemory(), HostMemory()
        self.helper = HashHelper()
        self._layout: _Layout | None = None
        self._devices: list[Device] = []
        self._device: Device | None = None
        self.overlaps, self._has_checked_in_full = overlap, False
        # On all optimizers, since one outside the state may hold the same parameters.
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(before_step)) if overlap else None

    def warm(self, needs: Mapping[Device | None, int]) -> None:
        """Get the buffers ready in the background. No snapshot may be in them."""
        self.memory.warm(needs.get(None, 0), pin=None)
        if device := next(filter(None, needs), None):
            self.pinned.warm(sum(needs.values()) - needs.get(None, 0), pin=device)

    def release(self) -> None:
        self._layout = None
        self.helper.close()
        for each in self._memories:
            each.release()
        self.stop_overlapping()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def stop_overlapping(self) -> None:
        """Any thread may call this."""
        self.overlaps = False

    def stage(
        self, plan: SavePlan, captured: Captured, into: Buffer | None = None, *, may_overlap: bool = True
    ) -> StagedBytes:
        """Copy the items of `plan`, by default into its own buffers. The copy is complete but for its `overlap`."""
        sources = plan.tensors(captured)
        if not plan.is_copyable:
            sources = [memory.copyable(tensor.detach()) for tensor in sources]
        targets, staged = (into or self).ready(plan, sources)
        devices = Device.holding(sources) if plan.has_accelerator else []
        copy = _copy_from_devices if devices else _copy_on_host
        now: _Pairs = targets, sources
        later: _Pairs = [], []
        watch = None
        if self.overlaps and may_overlap and captured.optimizers:
            now, later, watch = self._split(plan, now, SteppedMemory(captured.optimizers))
        self._devices, self._device = devices, None if into else next(iter(devices), None)
        for device in devices:
            device.order_copies()  # After the fingerprints, so that those are done when the copies are.
        copy(*now)
        return dataclasses.replace(staged, overlap=watch and Overlap(partial(copy, *later), watch))

    def await_devices(self) -> None:
        """Before a snapshot is timed, since the training that a GPU has yet to do is no cost of the snapshot's."""
        for device in self._devices:
            device.synchronize()  # For timing only: the copy orders itself.

    def copied(self) -> None:
        """The snapshot is whole, so a buffer that was not pinned in time for it can be now."""
        if self._device:
            self.pinned.finish_soon(pin=self._device)

    def _split(self, plan: SavePlan, pairs: _Pairs, stepped: SteppedMemory) -> tuple[_Pairs, _Pairs, Watch]:
        """What must be copied now, what can wait, and how to tell whether that has changed meanwhile."""
        now: _Pairs = [], []
        later: _Pairs = [], []
        fingerprints = Fingerprints(in_full=not self._has_checked_in_full)
        for item, target, source in zip(plan.items, *pairs, strict=True):
            if item.size_bytes >= _WORTH_WAITING_BYTES and stepped.watch(item.key, source):
                # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
                later[0].append(target)
                later[1].append(alias := source.detach())
                fingerprints.take(item.key, alias)
            else:
                now[0].append(target)
                now[1].append(source)
        return (
            now,
            later,
            Watch(stepped.changed, partial(fingerprints.unlike, later[0]), partial(self._vet, fingerprints)),
        )

    def _vet(self, fingerprints: Fingerprints) -> None:
        """At the step after the first save, whose copy may have won its race by luck. Later ones are only sampled."""
        if fingerprints.in_full and self.overlaps:
            self._has_checked_in_full = True
            if written := fingerprints.written_since():
                self.stop_overlapping()
                log.warning(
                    "%s was written between a save and the next optimizer step, so overlap is now off.", written[0]
                )

    def ready(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], StagedBytes]:
        for each in self._memories:
            each.settle()
        layout = self._layout
        if layout and layout[:2] == (plan, [each.generation for each in self._memories]):
            self._reserve(layout.sizes)
            return layout.targets, layout.staged
        self._layout = layout = None  # So that the memory can move.
        sizes, places = _lay_out(plan.items, [plan.has_accelerator and bool(Device.of(each)) for each in sources])
        maps = self._reserve(sizes)
        targets = views(plan, sources, maps, places)
        numbers = [-1 - which if each.fd is None else each.fd for which, each in enumerate(self._memories)]
        staged = StagedBytes(
            {numbers[which]: each for which, each in maps.items()},
            [(numbers[which], offset) for which, offset in places],
            self.helper,
            None,
        )
        self._layout = _Layout(plan, [each.generation for each in self._memories], sizes, targets, staged)
        return targets, staged

    def _reserve(self, sizes: Sequence[int]) -> dict[int, mmap.mmap]:
        try:
            return {which: self._memories[which].reserve(size) for which, size in enumerate(sizes) if size}
        except CheckpointError:
            self._layout = None
            raise


@torch.inference_mode()
def views(
    plan: SavePlan, sources: Sequence[torch.Tensor], maps: Mapping[int, mmap.mmap], places: Sequence[tuple[int, int]]
) -> list[torch.Tensor]:
    """For each item, a tensor like its source at its place: a memory's number, and an offset there."""
    kinds = {(which, source.dtype) for (which, _), source in zip(places, sources, strict=True)}
    bases = {
        (which, dtype): torch.frombuffer(maps[which], dtype=dtype, count=len(maps[which]) // dtype.itemsize)
        for which, dtype in kinds
    }
    return [
        bases[which, source.dtype].as_strided(size, strides_for(size, None), offset // source.element_size())
        for size, source, (which, offset) in zip((i.box.size for i in plan.items), sources, places, strict=True)
    ]


def _lay_out(items: Sequence[Item], on_device: Sequence[bool]) -> tuple[list[int], list[tuple[int, int]]]:
    """The size of each memory, and each item's memory and offset.

    An item lies in its page as it will in its file, if the rank writes them all, so that a direct write needs no copy.
    """
    ends, places, in_file, part = [0, 0], [], 0, None
    for item, which in zip(items, on_device, strict=True):
        is_first, part = item.spec.part != part, item.spec.part
        in_file = 0 if is_first else in_file
        period = _PAGE_BYTES if is_first or item.size_bytes > 1024 else ITEM_BYTES[item.spec.dtype]
        places.append((int(which), offset := ends[which] + (in_file - ends[which]) % period))
        ends[which], in_file = offset + item.size_bytes, in_file + item.size_bytes
    return ends, places


@torch.inference_mode()
def _copy_on_host(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch_private.copy_all(targets, sources)


@torch.inference_mode()
def _copy_from_devices(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    by_place: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        by_place.setdefault(source.device, []).append((target, source))
    devices = Device.holding(sources)
    for device in devices:
        device.start_copies(by_place.pop(device.place))
    for pairs in by_place.values():  # While the devices' copies run.
        torch_private.copy_all([target for target, _ in pairs], [source for _, source in pairs])
    for device in devices:
        device.finish_copies()
