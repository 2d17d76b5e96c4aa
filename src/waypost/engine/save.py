"""Saving a state into a run, one step after another."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from waypost.catalog.stored import Stored
from waypost.catalog.writer import Writer
from waypost.cluster.channel import UNANSWERED, Operation
from waypost.cluster.groups import job_of
from waypost.engine import arguments, pending
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.collector import collector_paused
from waypost.engine.coordinator import Coordinator, Past
from waypost.engine.pending import PendingSave
from waypost.engine.share import Share
from waypost.engine.stage import LiveSnapshot, Staging
from waypost.engine.write import Cargo, RankWriter
from waypost.errors import CheckpointError
from waypost.format.record import RECORD_NAME
from waypost.format.values import Encoder
from waypost.state.capture import capture
from waypost.storage.base import MAYBE_WRITTEN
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
    config: bytes | None = None
    trained_seconds: float = 0.0
    restarts: int = 0


class Saver(pending.Background):
    """With `staging`, saves run in the background and take the global RNGs along; without, they block."""

    _latest_share: ClassVar[Share | None] = None
    """For `waypost.save`, each call of which has a saver of its own."""

    def __init__(
        self,
        writer: Writer,
        *,
        staging: Staging | None,
        group: ProcessGroup | None,
        timeout_s: float,
        prefix_strategy: Callable[[int], str] | None,
        ranks: RankWriter | None = None,
    ) -> None:
        self.on_commit: Callable[[Checkpoint, int | None], None] = lambda checkpoint, epoch: None
        self._writer, self._staging = writer, staging
        self._group, self._timeout_s, self._prefix_strategy = group, timeout_s, prefix_strategy
        self._rank_writer = ranks or RankWriter(writer.store, Coordinator(writer))
        self._share = Saver._latest_share
        super().__init__()
        self.cost_s: float | None = None
        """What the last save took from training: its stall, and the processor time of its thread."""

    def start(self, state: Mapping[str, Any], step: int, remarks: Remarks) -> PendingSave:
        """Call on every rank. An error before the snapshot is whole is raised here, and sent to the others."""
        with collector_paused():
            return self._start(state, step, remarks)

    def _start(self, state: Mapping[str, Any], step: int, remarks: Remarks) -> PendingSave:
        called = time.monotonic()
        self.join()
        try:
            job = job_of(self._group)
            operation = job.channel.operation(f"save(step={step})", self._timeout_s)
            try:
                began = time.monotonic()
                cargo = self._snapshot(state, step, remarks, job.members, operation.rank)
            except BaseException:
                with operation:
                    raise
        except CheckpointError as error:
            explain(error, step, self.last_good)
            raise
        save = PendingSave(step)
        save.stall_seconds = time.monotonic() - called
        cargo.stall_seconds = time.monotonic() - began
        if self._staging is None:
            self._write(operation, cargo, save)
        else:
            self._launch("waypost-save", self._writer.store.url, self._write, operation, cargo, save)
            if cargo.snapshot.overlap:
                cargo.snapshot.overlap.hold_steps()
        return save

    def _snapshot(
        self,
        state: Mapping[str, Any],
        step: int,
        remarks: Remarks,
        members: tuple[int, ...],
        rank: int,
    ) -> Cargo:
        arguments.check_state(state, to_load=False)
        encoded = {
            name: Encoder().encode(value, None) for name, value in arguments.plain_metrics(remarks.metrics()).items()
        }
        captured = capture(state, members, rng=self._staging is not None, own=remarks.own)
        if self._share is None or not self._share.fits(captured):
            self._share = Saver._latest_share = Share(captured)
        share, staging = self._share, self._staging
        return Cargo(
            step=step,
            share=share,
            snapshot=staging.snapshot(share, captured) if staging else LiveSnapshot(share.tensors(captured)),
            values=captured.values,
            metrics=encoded,
            epoch=arguments.epoch_of(state),
            prefix=arguments.prefix_for(self._prefix_strategy, rank),
            healthy=remarks.healthy,
            past=Past(remarks.config, remarks.trained_seconds, remarks.restarts),
        )

    def _write(self, operation: Operation, cargo: Cargo, save: PendingSave) -> None:
        started, cpu_before = time.monotonic(), time.thread_time()
        try:
            _finish_snapshot(operation, cargo, save)
            folder, save.size_bytes = self._rank_writer.write(operation, cargo)
        except BaseException as error:
            explain(error, save.step, self.last_good)
            if self._staging is not None and operation.rank == 0:
                log.warning("%s", error)  # In case the script ends without ever waiting.
            pending.end(save, error)
            return
        save.write_seconds = time.monotonic() - started
        self.last_good, self.cost_s = save.step, cargo.stall_seconds + time.thread_time() - cpu_before
        checkpoint = Checkpoint(Stored(self._rank_writer.store, folder))
        self.on_commit(checkpoint, cargo.epoch)
        if operation.rank == 0:
            self._writer.committed(save.step)
            log.info(
                "Saved step %d to %s: %s, stalled %.3f s, written in %.3f s",
                *(
                    save.step,
                    checkpoint.url,
                    format_bytes(save.size_bytes),
                    save.stall_seconds,
                    save.write_seconds,
                ),
            )
        pending.end(save, checkpoint)
        if operation.rank == 0:
            self._writer.tidy()
        self._rank_writer.tidy(operation)


def _finish_snapshot(operation: Operation, cargo: Cargo, save: PendingSave) -> None:
    """Before any word with other ranks, so that no optimizer waits for them."""
    if cargo.snapshot.overlap:
        try:
            waited = cargo.snapshot.overlap.copy()
        except BaseException:
            with operation:
                raise
        save.stall_seconds += waited
        cargo.stall_seconds += waited


def explain(error: BaseException, step: int, last_good: int | None) -> None:
    """Have a save's error say what became of the step, and what is still safe."""
    if isinstance(error, CheckpointError):
        text = str(error)
        is_unsure = (MAYBE_WRITTEN in text and RECORD_NAME in text) or UNANSWERED in text
        safe = "Earlier checkpoints are" if last_good is None else f"Step {last_good} is"
        error.args = (f"Step {step} {'may not have been' if is_unsure else 'was not'} saved: {text} {safe} intact.",)
