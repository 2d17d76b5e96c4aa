"""Saving a state into a run, one step after another."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import xxhash

from waypost.cluster.channel import Operation
from waypost.cluster.groups import job_of
from waypost.errors import CheckpointError, StorageError, UnsavableError
from waypost.format import finite
from waypost.format.keys import VALUE_SUFFIX
from waypost.format.layout import in_runs
from waypost.format.record import DEFAULT_PART, File
from waypost.format.shard_writer import Content, write_shard
from waypost.format.values import Encoder
from waypost.loading.checkpoint import Checkpoint
from waypost.parallel import each
from waypost.run.line import Attempt
from waypost.run.names import Folder, shard_name
from waypost.run.stored import Stored
from waypost.run.writer import RunWriter
from waypost.saving import pending
from waypost.saving.coordinator import Begin, Coordinator, Description, Hello, Inventory, Past, Receipt, shard_key
from waypost.saving.destination import Destination
from waypost.saving.pending import PendingSave
from waypost.saving.plan import Assignments, SavePlan, Stretch
from waypost.saving.snapshot import LiveBytes, Snapshot, Staging
from waypost.saving.structure import NO_DIGEST, Digests, abridge, digest_keys
from waypost.state.capture import capture
from waypost.state.capture_tensors import Captured
from waypost.state.markers import check_state, is_stateful
from waypost.state.memory import without_collector
from waypost.state.small_values import plain_metrics
from waypost.state.tracker import Tracker
from waypost.storage.base import Store
from waypost.units import format_bytes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("waypost")


@dataclass(frozen=True, kw_only=True)
class SaveDetails:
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

    _latest_share: ClassVar[SavePlan | None] = None
    """For `waypost.save`, each call of which has a saver of its own."""

    def __init__(
        self, writer: RunWriter, *, staging: Staging | None, group: ProcessGroup | None, timeout_s: float
    ) -> None:
        super().__init__()
        self.on_commit: Callable[[Checkpoint, int | None], None] = lambda checkpoint, epoch: None
        self._writer, self._staging, self._group, self._timeout_s = writer, staging, group, timeout_s
        self._coordinator, self._share = Coordinator(), Saver._latest_share
        self.cost_s: float | None = None
        """What the last save took from training: its snapshot, and the processor time of its thread."""

    def start(self, state: Mapping[str, Any], step: int, details: SaveDetails, destination: Destination) -> PendingSave:
        """Call on every rank. An error before the snapshot is whole is raised here, and sent to the others."""
        return without_collector(lambda: self._start(state, step, details, destination))

    def rehearse(self, state: Mapping[str, Any], details: SaveDetails, *, has_trained: bool) -> None:
        """Call on every rank. Raise now what a save would refuse in `state`; nothing is copied or written."""
        self.join()
        job = job_of(self._group)
        try:
            with job.channel.operation("the check of the state", self._timeout_s) as operation:
                check_state(state, to_load=False)
                captured = capture(
                    state, job.members, rng=True, own=details.own, tracker=details.tracker, early=not has_trained
                )
                if has_trained:
                    check_structure(operation, self._share_of(captured), self._coordinator)
                else:
                    operation.from_first(lambda: None, None)
        except UnsavableError as error:
            error.args = (f"The state could never be saved: {error}",)
            raise

    def _start(
        self, state: Mapping[str, Any], step: int, details: SaveDetails, destination: Destination
    ) -> PendingSave:
        self.join()
        try:
            job = job_of(self._group)
            operation = job.channel.operation(f"save(step={step})", self._timeout_s)
            try:
                began = time.monotonic()
                snapshot = self._snapshot(state, step, details, job.members)
            except BaseException:
                with operation:
                    raise
        except CheckpointError as error:
            pending.explain(error, step, self.last_good)
            raise
        save, copy_s = PendingSave(step), time.monotonic() - began
        save.stall_seconds = snapshot.stall_seconds = time.monotonic() - details.called
        work = partial(self._write, operation, snapshot, destination, save, copy_s)
        if self._staging is None:
            work()
        else:
            self._launch(save, "waypost-save", self._writer.store.url, work)
        return save

    def _share_of(self, captured: Captured) -> SavePlan:
        if self._share is None or not self._share.fits(captured):
            self._share = Saver._latest_share = SavePlan(captured)
        return self._share

    def _snapshot(
        self, state: Mapping[str, Any], step: int, details: SaveDetails, members: tuple[int, ...]
    ) -> Snapshot:
        check_state(state, to_load=False)
        encoded = {name: Encoder().encode(value, None) for name, value in plain_metrics(details.metrics()).items()}
        staging = self._staging
        captured = capture(state, members, rng=staging is not None, own=details.own, tracker=details.tracker)
        plan = self._share_of(captured)
        return Snapshot(
            step=step,
            plan=plan,
            tensors=staging.snapshot(plan, captured) if staging else LiveBytes(plan.tensors(captured)),
            values=captured.values,
            metrics=encoded,
            epoch=epoch_of(state),
            is_durable=details.is_durable,
            counts_nonfinite=self._writer.pruner is not None,
            healthy=details.healthy,
            past=Past(details.config, details.trained_seconds, details.restarts),
        )

    def _write(
        self, operation: Operation, snapshot: Snapshot, destination: Destination, save: PendingSave, copy_s: float
    ) -> None:
        started, cpu_before = time.monotonic(), time.thread_time()
        try:
            waited = _finish_snapshot(operation, snapshot)
            save.stall_seconds = snapshot.stall_seconds = snapshot.stall_seconds + waited
            while True:
                try:
                    stored, save.size_bytes = write(operation, snapshot, destination, self._coordinator, self._claimed)
                    break
                except CheckpointError:
                    agreed, operation = operation.failure and operation.failure.error(), operation.sequel()
                    if not isinstance(agreed, StorageError):
                        raise
                    with operation:
                        another = destination.recover(operation, agreed, snapshot)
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
            self.on_commit(checkpoint, snapshot.epoch)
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


def _finish_snapshot(operation: Operation, snapshot: Snapshot) -> float:
    """Before any word with other ranks, so that no optimizer waits for them. Returns how long one did wait."""
    try:
        return snapshot.tensors.overlap.copy() if snapshot.tensors.overlap else 0.0
    except BaseException:
        with operation:
            raise


def epoch_of(state: Mapping[str, Any]) -> int | None:
    """The item called "epoch", or else the `.epoch` of the first object that has one."""
    candidates = [state.get("epoch"), *(getattr(v, "epoch", None) for v in state.values() if is_stateful(v))]
    return next((epoch for epoch in candidates if type(epoch) is int and 0 <= epoch < 1 << 53), None)


class Committed(NamedTuple):
    stored: Stored
    size_bytes: int


def write(
    operation: Operation,
    snapshot: Snapshot,
    destination: Destination,
    coordinator: Coordinator,
    on_claim: Callable[[Attempt], None],
) -> Committed:
    """Carry out the save with the other ranks: plan, write the shards, and commit."""
    started: list[str] = []
    commit_round = None
    try:
        with operation:
            prefix = destination.join(operation.rank)
            attempt, assignments = _plan(operation, snapshot, prefix, destination, coordinator, on_claim)
            folder = Folder(snapshot.step, attempt.attempt)
            store = destination.open(operation, attempt, snapshot, assignments)
            commit_round = operation.round
            receipt = _write_shards(operation, store, snapshot, prefix, folder, assignments, started)
            if snapshot.tensors.overlap:
                snapshot.tensors.overlap.confirm()
            return Committed(*destination.commit(operation, folder, receipt, coordinator.record))
    except BaseException:
        # Give the space back, which a full disk needs, but only if there is certainly no record.
        if started and operation.failure and operation.failure.skipped_round == commit_round:
            with suppress(CheckpointError):
                for key in started:
                    store.delete(key)
        raise


def check_structure(operation: Operation, plan: SavePlan, coordinator: Coordinator) -> None:
    """Raise what a save would find wrong with the ranks' states together. Nothing is written."""
    hello = Hello(plan.outline_digest, plan.personal_digest)
    kind = tuple[list[str] | None, list[int], list[str] | None]
    compared, describers, _ = operation.agree(hello, coordinator.recognise, types=(Hello, kind))
    if compared is None:
        _describe(operation, plan, describers, coordinator)


def _describe(operation: Operation, plan: SavePlan, describers: list[int], coordinator: Coordinator) -> list[str]:
    description = Description(plan.outline if operation.rank in describers else b"", plan.personal)
    return operation.agree(description, coordinator.learn, types=(Description, list[str]))


def _plan(
    operation: Operation,
    snapshot: Snapshot,
    prefix: str | None,
    destination: Destination,
    coordinator: Coordinator,
    on_claim: Callable[[Attempt], None],
) -> tuple[Attempt, Assignments]:
    plan = snapshot.plan
    begin = operation.agree(
        Hello(plan.outline_digest, plan.personal_digest),
        lambda hellos: coordinator.begin(snapshot.step, destination.begin(snapshot.step), hellos),
        types=(Hello, Begin),
    )
    on_claim(begin.attempt)
    compared = _describe(operation, plan, begin.describers, coordinator) if begin.compared is None else begin.compared
    whole = sent = Digests(_digests(snapshot, compared))
    if operation.rank not in begin.describers:
        sent = abridge(whole.listed, plan.manifest, compared, begin.suspects)
    assignments: Assignments | None = None
    while assignments is None:  # A second time, and in full, if ranks differ where that was not expected.
        assignments = operation.agree(
            Inventory(sent, prefix, snapshot.metrics, snapshot.epoch, snapshot.healthy, snapshot.stall_seconds),
            lambda contents: coordinator.order(contents, snapshot.values, snapshot.past, destination.announce),
            types=(Inventory, Assignments | None),
        )
        sent = whole
    return begin.attempt, assignments


def _write_shards(
    operation: Operation,
    store: Store,
    snapshot: Snapshot,
    prefix: str | None,
    folder: Folder,
    assignments: Assignments,
    started: list[str],
) -> Receipt:
    rank = operation.rank
    parts = snapshot.plan.to_write(assignments, rank)
    values = {key: text for key, text in snapshot.values.items() if in_runs(rank, assignments.writers.get(key, ()))}
    if values:
        parts.setdefault(DEFAULT_PART, [])

    def write_part(part: str) -> File:
        texts = values if part == DEFAULT_PART else {}
        contents = [content for content, _ in parts[part]]
        contents += [Content(key + VALUE_SUFFIX, "uint8", (len(t),), len(t)) for key, t in texts.items()]
        tensors = snapshot.tensors.bytes_of(stretch for _, stretch in parts[part])
        name = shard_name(part, rank, operation.size)
        key = shard_key(folder, name, prefix)
        started.append(key)
        data = itertools.chain(tensors, map(memoryview, texts.values()))
        written = write_shard(store, key, contents, data, snapshot.tensors.chunk_bytes)
        return File(name if prefix is None else key, part, rank, *written, spread=prefix is not None)

    nonfinite = _nonfinite(snapshot, assignments, rank) if snapshot.counts_nonfinite else None
    files = each(write_part, sorted(parts), threads=min(3, store.hints.parallel))
    return Receipt(files, sum(content.size_bytes for pieces in parts.values() for content, _ in pieces), nonfinite)


def _nonfinite(snapshot: Snapshot, assignments: Assignments, rank: int) -> list[str]:
    def are_finite(dtype: str, stretches: Iterable[Stretch]) -> bool:
        return all(finite.is_finite(dtype, data) for data in snapshot.tensors.bytes_of(stretches))

    return [
        key
        for dtype, pieces in snapshot.plan.weights(assignments, rank).items()
        if not are_finite(dtype, (stretch for _, stretch in pieces))  # The usual, in a few long runs.
        for key, stretch in pieces
        if not are_finite(dtype, [stretch])
    ]


def _digests(snapshot: Snapshot, compared: Sequence[str]) -> bytes:
    digests = []
    for key in digest_keys(snapshot.plan.manifest, compared):
        if key in snapshot.values:
            digests.append(xxhash.xxh3_128_digest(snapshot.values[key]))
        elif stretches := snapshot.plan.stretches(key):
            digest = xxhash.xxh3_128()
            for buffer in snapshot.tensors.bytes_of(stretches):
                digest.update(buffer)
            digests.append(digest.digest())
        else:
            digests.append(NO_DIGEST)
    return b"".join(digests)
