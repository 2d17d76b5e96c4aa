"""The staging buffer: where each tensor lies in it, and the copy into it."""

from __future__ import annotations

import dataclasses
import logging
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from waypost.device import Device, awaited
from waypost.errors import CheckpointError
from waypost.format.layout import ITEM_BYTES
from waypost.host_memory import HostMemory
from waypost.saving.hash_helper import HashHelper
from waypost.saving.late_parcels import LateParcels, has_room_beside_training
from waypost.saving.overlap import Overlap, OverlapChecks, WhatOverlaps, before_step
from waypost.saving.parcels import Delivery, send
from waypost.saving.payload import StagedBytes
from waypost.saving.plan import Item, SavePlan
from waypost.saving.targets import Route, Targets
from waypost.saving.watching import Fingerprints, SteppedMemory
from waypost.state import memory, torch_private
from waypost.state.manifest import Captured

log = logging.getLogger("waypost")

_Pairs: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""


_PAGE_BYTES = 4096
_WORTH_WAITING_BYTES = 16 << 10  # A smaller tensor is copied sooner than it is fingerprinted.


class Buffer(Protocol):
    """Memory that a payload is copied into."""

    is_dispensable: bool
    """Whether nobody has asked for the snapshot, and an earlier one stays should it be given up."""

    def ready(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> Targets:
        """A place for each source. Those for a GPU's tensors are pinned, if they can be."""


class _Layout(NamedTuple):
    plan: SavePlan
    generations: list[int]
    sizes: list[int]
    """What each memory must hold."""
    targets: Targets


class Staging:
    """Two reused buffers; only that for a GPU's tensors is pinned. Each payload overwrites the one before."""

    is_dispensable = False

    def __init__(self, *, overlap: WhatOverlaps = False) -> None:
        self.memory, self.pinned = self._memories = HostMemory(), HostMemory()
        self.helper = HashHelper()
        self._layout: _Layout | None = None
        self.overlaps, self._has_checked_in_full = overlap is True, False
        self._may_overlap = bool(overlap)
        # On all optimizers, since one outside the state may hold the same parameters.
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(before_step)) if overlap else None

    def warm(self, needs: Mapping[Device | None, int]) -> None:
        """Get the buffers ready in the background. No payload may be in them."""
        self.memory.warm(needs.get(None, 0), pin=None)
        if device := next(filter(None, needs), None):
            self.pinned.warm(sum(needs.values()) - needs.get(None, 0), pin=device)

    @property
    def held_bytes(self) -> int:
        return sum(each.size for each in self._memories)

    def give_back(self) -> None:
        """No payload may be in the buffers. The next save makes them anew."""
        self._layout = None
        self.helper.close()
        for each in self._memories:
            each.release()

    def release(self) -> None:
        self.give_back()
        self.stop_overlapping()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def stop_overlapping(self) -> None:
        """Any thread may call this."""
        self.overlaps = self._may_overlap = False

    def stage(self, plan: SavePlan, captured: Captured, into: Buffer | None, *, may_overlap: bool) -> StagedBytes:
        """Copy the items of `plan`, by default into its own buffers. The copy is complete but for its `overlap`."""
        sources = plan.tensors(captured)
        if not plan.is_copyable:
            sources = [memory.copyable(tensor.detach()) for tensor in sources]
        buffer = into or self
        targets = buffer.ready(plan, sources)
        route = targets.route(sources)
        on_host, from_devices, late = route.on_host(targets.tensors, sources), route.deliveries, None
        is_wanted = self.overlaps or (self._may_overlap and buffer.is_dispensable and bool(route.devices))
        with awaited(route.devices):
            if may_overlap and is_wanted and captured.optimizers:
                with suppress(torch.OutOfMemoryError):  # A copy at once needs no room for digests.
                    on_host, from_devices, late = self._put_off(plan, captured, route, targets, sources)
            send(from_devices, sources)
            _copy_on_host(*on_host)  # While the devices' copies run.
        return dataclasses.replace(targets.staged, overlap=late() if late else None)

    def _put_off(
        self, plan: SavePlan, captured: Captured, route: Route, targets: Targets, sources: list[torch.Tensor]
    ) -> tuple[_Pairs, list[Delivery], partial[Overlap]]:
        """What must be copied now, on the host and from devices; and what makes the `Overlap` for the rest."""
        # A capturable optimizer may step inside a CUDA graph, whose replays call no hook.
        waiting = [each for each in captured.optimizers if self.overlaps or not _is_capturable(each)]
        stepped, keys = SteppedMemory(waiting), [item.key for item in plan.items]
        whole = [captured.tensors[item.part.tensor] for item in plan.items]
        now: _Pairs = [], []
        later: _Pairs = [], []
        fingerprints = Fingerprints(in_full=not self._has_checked_in_full)
        for at in route.host_positions:
            source, is_large = sources[at], plan.items[at].size_bytes >= _WORTH_WAITING_BYTES
            if waits := self.overlaps and is_large and source.is_cpu and stepped.holds(whole[at]):
                stepped.watch(keys[at], whole[at])
                # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
                fingerprints.take(keys[at], source := source.detach())
            pairs = later if waits else now
            pairs[0].append(targets.tensors[at])
            pairs[1].append(source)
        urgent: list[Delivery] = []
        patient: list[Delivery] = []
        has_room = all(map(has_room_beside_training, route.devices))
        for delivery in route.deliveries:
            waits = has_room and all(stepped.holds(whole[at]) for at in delivery.parcel.members)
            (patient if waits else urgent).append(delivery)
        parcels = LateParcels(patient, sources, keys)

        def copy() -> None:
            _copy_on_host(*later)
            parcels.copy()

        def miscopied() -> list[str]:
            return fingerprints.unlike(later[0]) + parcels.miscopied()

        watch = OverlapChecks(stepped.changed if later[0] else None, miscopied, partial(self._vet, fingerprints))
        return now, urgent, partial(Overlap, copy, watch)

    def _vet(self, fingerprints: Fingerprints) -> None:
        """At the step after the first save, whose copy may have won its race by luck. Later ones are only sampled."""
        if fingerprints.in_full and self.overlaps:
            self._has_checked_in_full = True
            if written := fingerprints.written_since():
                self.stop_overlapping()
                log.warning(
                    "%s was written between a save and the next optimizer step, so overlap is now off.", written[0]
                )

    def ready(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> Targets:
        for each in self._memories:
            each.settle()
        layout = self._layout
        if layout and layout[:2] == (plan, [each.generation for each in self._memories]):
            self._reserve(layout.sizes)
            return layout.targets
        self._layout = layout = None  # So that the memory can move.
        sizes, places = _lay_out(plan.items, [plan.has_accelerator and bool(Device.of(each)) for each in sources])
        maps = self._reserve(sizes)
        for device in Device.holding(sources)[:1] if plan.has_accelerator else ():
            self.pinned.pin(device)
        numbers = [-1 - which if each.fd is None else each.fd for which, each in enumerate(self._memories)]
        staged = StagedBytes(
            {numbers[which]: each for which, each in maps.items()},
            [(numbers[which], offset) for which, offset in places],
            self.helper,
            None,
        )
        targets = Targets(plan, sources, staged)
        self._layout = _Layout(plan, [each.generation for each in self._memories], sizes, targets)
        return targets

    def _reserve(self, sizes: Sequence[int]) -> dict[int, mmap.mmap]:
        try:
            return {which: self._memories[which].reserve(size) for which, size in enumerate(sizes) if size}
        except CheckpointError:
            self._layout = None
            raise


def _is_capturable(optimizer: torch.optim.Optimizer) -> bool:
    return any(group.get("capturable") for group in optimizer.param_groups)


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
