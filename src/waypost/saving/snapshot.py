"""Snapshots: what a save writes. Its tensors are staged at once, staged beside training, or read where they lie."""

from __future__ import annotations

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from waypost.device import Device
from waypost.errors import CheckpointError
from waypost.format.layout import strides_for
from waypost.parallel import Latch, Task
from waypost.saving.host_memory import HostMemory, staging_needs
from waypost.saving.plan import SavePlan, Stretch
from waypost.state import memory, torch_private
from waypost.state.capturer import Captured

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


class Staging:
    """One reused buffer. A snapshot is void once the next is taken."""

    def __init__(self, *, overlap: bool = False) -> None:
        self.memory = HostMemory()
        self._laid_out: tuple[SavePlan, int] | None = None
        self._offsets: list[int] = []
        self._targets: list[torch.Tensor] = []
        # On all optimizers, since one outside the state may hold the same parameters.
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(before_step)) if overlap else None

    def warm(self, state: Mapping[str, Any]) -> None:
        """Get the buffer ready for `state` in the background. No snapshot may be in it."""
        size, device = staging_needs(state)
        self.memory.warm(size, pin=device)

    def release(self) -> None:
        self._laid_out, self._targets = None, []
        self.memory.release()
        if self._hook:
            self._hook.remove()
            self._hook = None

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
        devices = Device.holding(sources) if plan.has_accelerator else []
        for device in devices:
            device.order_copies()
        copy = _copy_from_devices if plan.has_accelerator else _copy_on_host
        if not (self._hook and captured.optimizers):
            copy(self._targets, sources)
            return StagedBytes(self.memory.map, self._offsets, None)
        stepped = SteppedMemory(captured.optimizers)
        now: _Pairs = [], []
        later: _Pairs = [], []
        for item, target, source in zip(plan.items, self._targets, sources, strict=True):
            targets, chosen = later if stepped.watch(item.key, source) else now
            targets.append(target)
            # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
            chosen.append(source.detach())
        copy(*now)
        return StagedBytes(self.memory.map, self._offsets, Overlap(partial(copy, *later), stepped.changed))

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

    def __init__(self, copy: Callable[[], None], changed: Callable[[], list[str]]) -> None:
        """`changed` gives the keys of the tensors that are not what they were when the save began."""
        self._copying = Task("waypost-copy", lambda: self._timed(copy))
        self._error: BaseException | None = None
        self._find_changed: Callable[[], list[str]] | None = changed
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
        return 0.0 if self._held_up_at is None else max(0.0, self._copied_at - self._held_up_at)

    def confirm(self) -> None:
        self._judged.wait(self._copied_at + _GRACE_S - time.monotonic())
        self._judge()
        if changed := self._verdicts[0]:
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            raise CheckpointError(
                f"{changed[0]}{more} changed before the next optimizer step, which overlap=True does not "
                "allow. Call wait() before you change parameters or optimizer state yourself, or turn overlap off."
            )

    def _judge(self) -> None:
        if find_changed := self._find_changed:
            self._verdicts.append(find_changed())
            self._find_changed = None
        self._judged.set()

    def _settle(self) -> None:
        self._copying.wait()
        self._judge()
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


class SteppedMemory:
    """The parameters and the state of some optimizers."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._owners: dict[tuple[int, int], tuple[torch.Tensor, ...]] = {}
        self._watched: list[tuple[str, tuple[torch.Tensor, ...], int]] = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self._add(parameter, ())
            for state in optimizer.state.values():
                for value in state.values() if isinstance(state, dict) else ():
                    self._add(value, ())

    def _add(self, tensor: Any, around: tuple[torch.Tensor, ...]) -> None:
        # A wrapper and what it wraps each count their own changes. An inference tensor counts none.
        if not isinstance(tensor, torch.Tensor) or torch_private.changes(tensor) is None:
            return
        owners = (*around, tensor)
        is_plain = type(tensor) in memory.PLAIN_TENSORS
        if not is_plain and torch_private.is_dtensor(tensor):
            self._add(torch_private.local_tensor(tensor), owners)
        elif not is_plain and (inner := torch_private.inner_tensors(tensor)):
            for each in inner[0].values():
                self._add(each, owners)
        elif tensor.layout is not torch.strided or tensor.is_nested:
            return
        elif is_plain or memory.without_subclass(tensor) is not None:
            place = tensor.data_ptr(), tensor.nbytes
            self._owners[place] = self._owners.get(place, ()) + owners

    def watch(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is such memory. If it is, `changed` will name it should it change from now on."""
        owners = self._owners.get((tensor.data_ptr(), tensor.nbytes))
        if owners:
            self._watched.append((key, owners, _changes(owners)))
        return bool(owners)

    def changed(self) -> list[str]:
        return [key for key, owners, count in self._watched if _changes(owners) != count]


def _changes(tensors: tuple[torch.Tensor, ...]) -> int:
    return sum([torch_private.changes(tensor) or 0 for tensor in tensors])
