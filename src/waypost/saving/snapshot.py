"""Snapshots: what a save writes. Its tensors are staged at once, staged beside training, or read where they lie."""

from __future__ import annotations

import logging
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from waypost.device import Device
from waypost.errors import CheckpointError
from waypost.format.layout import strides_for
from waypost.parallel import Latch, Task
from waypost.saving.host_memory import HostMemory, staging_needs
from waypost.saving.plan import SavePlan, Stretch
from waypost.saving.watching import Fingerprints, SteppedMemory
from waypost.state import memory, torch_private
from waypost.state.capturer import Captured

log = logging.getLogger("waypost")

_Pairs: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""
# torch counts an in-place change only when it is complete. So the counts are read on the training thread, where none
# is under way, or, if that thread does not come by, this long after the copy.
_GRACE_S = 1.0

_unsettled: list[Overlap] = []
os.register_at_fork(after_in_child=_unsettled.clear)


@dataclass
class Snapshot:
    """All that a rank saves at one step. It shares nothing with the live state but what `tensors` does."""

    step: int
    plan: SavePlan
    tensors: TensorBytes
    values: dict[str, bytes]
    metrics: dict[str, Any]
    epoch: int | None
    details: SaveDetails
    stall_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SaveDetails:
    """What the caller says of a save, besides its state."""

    healthy: bool = True
    config: bytes | None = None
    trained_seconds: float = 0.0
    restarts: int = 0
    is_durable: bool = True
    """False for a save that is due in the local tier only."""
    called: float = field(default_factory=time.monotonic)
    """When training began to stand still."""


class TensorBytes(Protocol):
    overlap: Overlap | None
    """The copy that is still to be made before the bytes are there."""
    chunk_bytes: int
    """How much to hash before it is written."""

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]: ...


class LiveBytes:
    """For a save that blocks: no copy, except of one tensor at a time where its memory is not its bytes."""

    chunk_bytes = 8 << 20  # Still in the processor's cache when it is written.

    def __init__(self, plan: SavePlan, captured: Captured) -> None:
        self._tensors = plan.tensors(captured)
        self.overlap: Overlap | None = None
        for device in Device.holding(self._tensors) if plan.has_accelerator else ():
            device.synchronize()  # Other threads will read them, on other streams.

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        for item, start, stop in stretches:
            yield memory.bytes_of(memory.raw_copy(self._tensors[item]))[start:stop]


class StagedBytes:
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


class _Watch(NamedTuple):
    """Over the tensors whose copy waits."""

    changed: Callable[[], list[str]]
    """The keys of those that torch has counted a change to."""
    miscopied: Callable[[], list[str]]
    """Once the copy is made, the keys of those that it does not hold as they were."""
    at_step: Callable[[], None]


class Staging:
    """One reused buffer. A snapshot is void once the next is taken."""

    def __init__(self, *, overlap: bool = False) -> None:
        self.memory = HostMemory()
        self._laid_out: tuple[SavePlan, int] | None = None
        self._offsets: list[int] = []
        self._targets: list[torch.Tensor] = []
        self._overlaps, self._has_checked_in_full = overlap, False
        # On all optimizers, since one outside the state may hold the same parameters.
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(before_step)) if overlap else None

    def warm(self, state: Mapping[str, Any]) -> None:
        """Get the buffer ready for `state` in the background. No snapshot may be in it."""
        size, device = staging_needs(state)
        self.memory.warm(size, pin=device)

    def release(self) -> None:
        self._laid_out, self._targets = None, []
        self.memory.release()
        self.stop_overlapping()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def stop_overlapping(self) -> None:
        """Any thread may call this."""
        self._overlaps = False

    def stage(self, plan: SavePlan, captured: Captured) -> StagedBytes:
        """Copy the items of `plan`. The copy is complete on return, but for its `overlap`."""
        sources = plan.tensors(captured)
        if not plan.is_copyable:
            sources = [memory.copyable(tensor.detach()) for tensor in sources]
        self.memory.settle()
        if self._laid_out != (plan, self.memory.generation):
            self._lay_out(plan, sources)
        assert self.memory.map is not None
        self.memory.forget_given()
        copy = _copy_from_devices if plan.has_accelerator else _copy_on_host
        stepped = SteppedMemory(captured.optimizers) if self._overlaps and captured.optimizers else None
        now, later, watch = (
            self._split(plan, sources, stepped) if stepped else ((self._targets, sources), ([], []), None)
        )
        for device in Device.holding(sources) if plan.has_accelerator else ():
            device.order_copies()  # After the fingerprints, so that those are done when the copies are.
        copy(*now)
        return StagedBytes(self.memory.map, self._offsets, watch and Overlap(partial(copy, *later), watch))

    def _split(
        self, plan: SavePlan, sources: list[torch.Tensor], stepped: SteppedMemory
    ) -> tuple[_Pairs, _Pairs, _Watch]:
        """What must be copied now, what can wait, and how to tell whether that has changed meanwhile."""
        now: _Pairs = [], []
        later: _Pairs = [], []
        fingerprints = Fingerprints(in_full=not self._has_checked_in_full)
        for item, target, source in zip(plan.items, self._targets, sources, strict=True):
            # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
            alias, can_wait = source.detach(), stepped.watch(item.key, source)
            targets, chosen = later if can_wait else now
            targets.append(target)
            chosen.append(alias)
            if can_wait:
                fingerprints.take(item.key, alias)
        return (
            now,
            later,
            _Watch(stepped.changed, partial(fingerprints.unlike, later[0]), partial(self._vet, fingerprints)),
        )

    def _vet(self, fingerprints: Fingerprints) -> None:
        """At the step after the first save, whose copy may have won its race by luck. Later ones are only sampled."""
        if fingerprints.in_full and self._overlaps:
            self._has_checked_in_full = True
            if written := fingerprints.written_since():
                self.stop_overlapping()
                log.warning(
                    "%s was written between a save and the next optimizer step, so overlap is now off.", written[0]
                )

    @torch.inference_mode()
    def _lay_out(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> None:
        self._laid_out, self._targets, self._offsets = None, [], []
        end, part = 0, None
        for item in plan.items:
            if item.spec.part != part:
                end, part = end + -end % 4096, item.spec.part
            self._offsets.append(end)
            end += item.size_bytes
        buffer = self.memory.reserve(end, pin=next(iter(Device.holding(sources)), None))
        bases = {dtype: torch.frombuffer(buffer, dtype=dtype) for dtype in {source.dtype for source in sources}}
        self._targets = [
            bases[source.dtype].as_strided(
                item.box.size, strides_for(item.box.size, None), offset // source.element_size()
            )
            for item, source, offset in zip(plan.items, sources, self._offsets, strict=True)
        ]
        self._laid_out = plan, self.memory.generation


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


class Overlap:
    """Made on the training thread. The save's thread calls `copy` first of all, and `confirm` before the commit.

    From the moment that it is made, an optimizer's step waits for the copy.
    """

    def __init__(self, copy: Callable[[], None], watch: _Watch) -> None:
        self._copying = Task("waypost-copy", lambda: self._timed(copy))
        self._error: BaseException | None = None
        self._find_changed: Callable[[], list[str]] | None = watch.changed
        self._find_miscopied, self._at_step = [watch.miscopied], [watch.at_step]
        """Each is called once, and then lets go of its tensors."""
        self._miscopied: list[str] = []
        self._verdicts: list[list[str]] = []
        """Both threads may look for changes. The first to finish counts."""
        self._trainer = threading.current_thread()
        self._judged = Latch()
        self._copied_at = 0.0
        self._held_up_at: float | None = None
        _unsettled.append(self)

    def _timed(self, copy: Callable[[], None]) -> None:
        try:
            copy()
        except BaseException as error:
            self._error = error
        self._copied_at = time.monotonic()

    def copy(self) -> float:
        """Returns for how long an optimizer's step was kept waiting."""
        self._copying.run()
        self._copying.wait()
        if self._error:
            raise self._error
        self._miscopied = self._find_miscopied.pop()()
        return 0.0 if self._held_up_at is None else max(0.0, self._copied_at - self._held_up_at)

    def confirm(self) -> None:
        self._judged.wait(self._copied_at + _GRACE_S - time.monotonic())
        self._judge()
        if changed := self._verdicts[0] or self._miscopied:
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            error = CheckpointError(
                f"{changed[0]}{more} changed before the next optimizer step, while overlap=True was still copying. "
                "Overlap is now off, so the next save is safe."
            )
            error.is_mixed = True
            raise error

    def _judge(self) -> None:
        if find_changed := self._find_changed:
            self._verdicts.append(find_changed())
            self._find_changed = None
        self._judged.set()

    def _settle(self) -> None:
        self._copying.wait()
        self._judge()
        with suppress(IndexError):
            at_step = self._at_step.pop()
            if self._held_up_at is not None:
                at_step()
        _unsettled[:] = [other for other in _unsettled if other is not self]


def before_step(*_: object) -> None:
    """The hook of every optimizer in the process, on whichever thread it steps."""
    for overlap in _unsettled.copy():
        overlap._held_up_at = overlap._held_up_at or time.monotonic()
        overlap._settle()


def settle_overlaps() -> None:
    """Finish the copies of the saves that this thread began, so that it may change the state, or wait for them."""
    for overlap in _unsettled.copy():
        if overlap._trainer is threading.current_thread():
            overlap._settle()
