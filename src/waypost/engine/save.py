"""Saving a state into a run, one step after another."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from waypost.catalog.attempts import Attempt
from waypost.catalog.writer import Writer
from waypost.cluster.channel import Operation
from waypost.cluster.groups import job_of
from waypost.engine import arguments, pending
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.collector import without_collector
from waypost.engine.coordinator import Coordinator, Past
from waypost.engine.destination import Destination
from waypost.engine.pending import PendingSave
from waypost.engine.share import Share
from waypost.engine.stage import LiveSnapshot, Staging
from waypost.engine.write import Cargo, check_structure, write
from waypost.errors import CheckpointError, StorageError, UnsavableError
from waypost.format.values import Encoder
from waypost.state.capture import capture
from waypost.state.capture_tensors import Captured
from waypost.state.tracker import Tracker
from waypost.units import format_bytes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("waypost")


@dataclass(frozen=True, kw_only=True)
class Remarks:
    """What is saved besides the state."""

    metrics: Callable[[], Mapping[str, Any] | None] = dict
    """Called once the save has begun, so that a bad metric on one rank fails it on all."""
    healthy: bool = True
    own: Mapping[str, Any] = field(default_factory=dict)
    """Waypost's own state, by name."""
    tracker: Tracker | None = None
    config: bytes | None = None
    trained_seconds: float = 0.0
    restarts: int = 0
    is_durable: bool = True
    """False for a save that is due in the local tier only."""
    called: float = field(default_factory=time.monotonic)
    """When training began to stand still."""


class Saver(pending.Background):
    """With `staging`, saves run in the background and take the global RNGs along; without, they block."""

    _latest_share: ClassVar[Share | None] = None
    """For `waypost.save`, each call of which has a saver of its own."""

    def __init__(
        self, writer: Writer, *, staging: Staging | None, group: ProcessGroup | None, timeout_s: float
    ) -> None:
        super().__init__()
        self.on_commit: Callable[[Checkpoint, int | None], None] = lambda checkpoint, epoch: None
        self._writer, self._staging, self._group, self._timeout_s = writer, staging, group, timeout_s
        self._coordinator, self._share = Coordinator(), Saver._latest_share
        self.cost_s: float | None = None
        """What the last save took from training: its snapshot, and the processor time of its thread."""

    def start(self, state: Mapping[str, Any], step: int, remarks: Remarks, destination: Destination) -> PendingSave:
        """Call on every rank. An error before the snapshot is whole is raised here, and sent to the others."""
        return without_collector(lambda: self._start(state, step, remarks, destination))

    def rehearse(self, state: Mapping[str, Any], remarks: Remarks, *, has_trained: bool) -> None:
        """Call on every rank. Raise now what a save would refuse in `state`; nothing is copied or written."""
        self.join()
        job = job_of(self._group)
        try:
            with job.channel.operation("the check of the state", self._timeout_s) as operation:
                arguments.check_state(state, to_load=False)
                captured = capture(
                    state, job.members, rng=True, own=remarks.own, tracker=remarks.tracker, early=not has_trained
                )
                if has_trained:
                    check_structure(operation, self._share_of(captured), self._coordinator)
                else:
                    operation.from_first(lambda: None, None)
        except UnsavableError as error:
            error.args = (f"The state could never be saved: {error}",)
            raise

    def _start(self, state: Mapping[str, Any], step: int, remarks: Remarks, destination: Destination) -> PendingSave:
        self.join()
        try:
            job = job_of(self._group)
            operation = job.channel.operation(f"save(step={step})", self._timeout_s)
            try:
                began = time.monotonic()
                cargo = self._snapshot(state, step, remarks, job.members)
            except BaseException:
                with operation:
                    raise
        except CheckpointError as error:
            pending.explain(error, step, self.last_good)
            raise
        save, copy_s = PendingSave(step), time.monotonic() - began
        save.stall_seconds = cargo.stall_seconds = time.monotonic() - remarks.called
        work = partial(self._write, operation, cargo, destination, save, copy_s)
        if self._staging is None:
            work()
        else:
            self._launch(save, "waypost-save", self._writer.store.url, work)
        return save

    def _share_of(self, captured: Captured) -> Share:
        if self._share is None or not self._share.fits(captured):
            self._share = Saver._latest_share = Share(captured)
        return self._share

    def _snapshot(self, state: Mapping[str, Any], step: int, remarks: Remarks, members: tuple[int, ...]) -> Cargo:
        arguments.check_state(state, to_load=False)
        encoded = {
            name: Encoder().encode(value, None) for name, value in arguments.plain_metrics(remarks.metrics()).items()
        }
        staging = self._staging
        captured = capture(state, members, rng=staging is not None, own=remarks.own, tracker=remarks.tracker)
        share = self._share_of(captured)
        return Cargo(
            step=step,
            share=share,
            snapshot=staging.snapshot(share, captured) if staging else LiveSnapshot(share.tensors(captured)),
            values=captured.values,
            metrics=encoded,
            epoch=arguments.epoch_of(state),
            is_durable=remarks.is_durable,
            counts_nonfinite=self._writer.pruner is not None,
            healthy=remarks.healthy,
            past=Past(remarks.config, remarks.trained_seconds, remarks.restarts),
        )

    def _write(
        self, operation: Operation, cargo: Cargo, destination: Destination, save: PendingSave, copy_s: float
    ) -> None:
        started, cpu_before = time.monotonic(), time.thread_time()
        try:
            waited = _finish_snapshot(operation, cargo)
            save.stall_seconds = cargo.stall_seconds = cargo.stall_seconds + waited
            while True:
                try:
                    stored, save.size_bytes = write(operation, cargo, destination, self._coordinator, self._claimed)
                    break
                except CheckpointError:
                    agreed, operation = operation.failure and operation.failure.error(), operation.sequel()
                    if not isinstance(agreed, StorageError):
                        raise
                    with operation:
                        another = destination.recover(operation, agreed, cargo)
                    if another is None:
                        raise
                    destination = another
        except BaseException as error:
            pending.explain(error, save.step, self.last_good)
            if self._staging is not None and operation.rank == 0:
                log.warning("%s", error)  # In case the script ends without ever waiting.
            pending.end(save, error)
            return
        save.write_seconds = time.monotonic() - started
        self.last_good, self.cost_s = save.step, copy_s + waited + time.thread_time() - cpu_before
        checkpoint = Checkpoint(stored)
        try:
            self.on_commit(checkpoint, cargo.epoch)
            if operation.rank == 0:
                log.info(
                    "Saved step %d to %s: %s, stalled %.3f s, written in %.3f s",
                    *(save.step, checkpoint.url, format_bytes(save.size_bytes), save.stall_seconds, save.write_seconds),
                )
        finally:
            pending.end(save, checkpoint)
        assert stored.folder is not None
        destination.tidy(operation, stored.folder)

    def _claimed(self, attempt: Attempt) -> None:
        if self.last_good is None and attempt.parent:
            self.last_good = attempt.parent.step


def _finish_snapshot(operation: Operation, cargo: Cargo) -> float:
    """Before any word with other ranks, so that no optimizer waits for them. Returns how long one did wait."""
    try:
        return cargo.snapshot.overlap.copy() if cargo.snapshot.overlap else 0.0
    except BaseException:
        with operation:
            raise
