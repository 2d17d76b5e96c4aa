"""The one save: plan, stage, write to a destination, commit."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self

from waypost.cluster.channel import Operation
from waypost.cluster.groups import Ranks
from waypost.errors import CheckpointError, StorageError, UnsavableError
from waypost.event_stream import EventStream, stall_clock
from waypost.events import ReplicasDiffer, SaveDone, Stalled
from waypost.format.layout import in_runs
from waypost.format.record import DEFAULT_PART, File
from waypost.format.shard_writer import value_contents, write_shard
from waypost.format.values import Encoder
from waypost.parallel import both, each, without_collector
from waypost.run.line import Attempt
from waypost.run.names import Folder, shard_key, shard_name
from waypost.saving.coordinator import Coordinator, PlanCache, Receipt, agree_on_writers, check_structure
from waypost.saving.destination import Committed, Destination
from waypost.saving.divergence import Expected
from waypost.saving.estimate import staging_needs
from waypost.saving.live import LiveBytes
from waypost.saving.payload import Payload, SaveRequest, StagedBytes, TensorBytes
from waypost.saving.pending import Background, PendingSave, SaveOutcome, explain, retrying
from waypost.saving.plan import Assignments, SavePlan
from waypost.saving.replicas import Dealer
from waypost.saving.staging import Buffer, Staging
from waypost.state.capture import capture
from waypost.state.manifest import Captured
from waypost.state.markers import EPOCHS, check_state, epoch_of
from waypost.state.small_values import plain_metrics
from waypost.state.tracker import Tracker
from waypost.storage.base import Store

_SEARCHED_ASIDE_BYTES = 32 << 20


class Saver(Background):
    """With `staging`, saves run in the background, take the global RNGs along and look for NaN; without, they block."""

    def __init__(
        self,
        ranks: Ranks,
        events: EventStream,
        plans: PlanCache,
        *,
        staging: Staging | None = None,
        own: Mapping[str, Any] | None = None,
        tracker: Tracker | None = None,
        on_divergence: Callable[[ReplicasDiffer], None] = lambda found: None,
        marks_divergence: bool = False,
    ) -> None:
        """`own` is Waypost's own state, by name.

        With `marks_divergence`, a checkpoint whose replicas differ is not healthy. `on_divergence` is called on every
        rank when replicas come apart, and at each save that is marked.
        """
        super().__init__(events, is_blocking=staging is None)
        self._ranks, self._plans, self._staging = ranks, plans, staging
        # With `overlap`, the comparison would take as long as the copy that it is there to spare training.
        self._dealer = Dealer(is_on=staging is not None and not staging.overlaps)
        self._own, self._tracker = {} if own is None else own, tracker
        self._on_divergence, self._marks_divergence = on_divergence, marks_divergence
        self._odd_ranks: list[int] = []
        self.last_was_mixed = False
        """Whether the last save was given up, because training wrote to its tensors during an overlapped copy."""
        self.cost_s: float | None = None
        """What the last save took from training: its copy, and the processor time of its thread."""
        self.common_ties: dict[str, str] = {}
        """From the last rehearsal: this rank's keys that were another key's memory on every rank that had them."""

    @without_collector
    def save(self, request: SaveRequest, destination: Destination) -> PendingSave:
        """Call on every rank. An error before the payload is staged is raised here, and sent to the other ranks."""
        with self.beginning(request.step) as operation:
            began = stall_clock()
            payload = self.stage(request, operation)
        return self.write(operation, payload, destination, copy_s=stall_clock() - began)

    @without_collector
    def stage(
        self,
        request: SaveRequest,
        operation: Operation | None = None,
        *,
        buffer_for: Callable[[SavePlan], Buffer | None] = lambda plan: None,
        may_overlap: bool = True,
    ) -> Payload:
        """Without `operation`, no other rank is asked. Without a buffer, the last payload is overwritten."""
        state, step, metrics, details = request
        with self._dealer.excusing(operation) if operation else nullcontext():
            encoded, captured, assumed = _encoded(metrics()), self._capture(state), b""
            expected = None
            if operation:
                expected = Expected.of(captured, self._ranks.job().members[operation.rank])
                captured = self._dealer.deal(operation, captured)
            else:
                captured, assumed = self._dealer.deal_as_before(captured, self._ranks.rank, self._ranks.size)
        plan = self._plans.plan_for(captured)
        tensors: TensorBytes
        if self._staging:
            tensors = self._staging.stage(plan, captured, buffer_for(plan), may_overlap=may_overlap)
        else:
            tensors = LiveBytes(plan, captured)
        epoch = self._own[EPOCHS].obj.epoch if EPOCHS in self._own else epoch_of(state)
        return Payload(
            step,
            plan,
            tensors,
            captured.values,
            encoded,
            epoch,
            details,
            assumed=assumed,
            expected=expected,
            parameters=captured.parameters,
        )

    def write(
        self, operation: Operation, payload: Payload, destination: Destination, *, copy_s: float = 0.0
    ) -> PendingSave:
        """Call on every rank, with an operation from `beginning`."""
        step, payload = payload.step, dataclasses.replace(payload)  # This copy is emptied at the end.

        def write(operation: Operation, to: Destination) -> Committed:
            coordinator = Coordinator(self._plans)
            with _ShardWriter(operation, payload) as shards, operation:
                prefix = to.join(operation.rank)
                attempt, assignments, divergence = agree_on_writers(
                    operation, payload, coordinator, prefix, partial(to.begin, details=payload.details), to.announce
                )
                if operation.rank == 0 and payload.details.is_unasked and payload.details.gives_way:
                    to.leave_room(coordinator.tensor_bytes)
                if divergence and self._marks_divergence:
                    coordinator.healthy = False
                self._tell_of(divergence)
                self._note_parent(attempt)
                folder, store = Folder(step, attempt.attempt), to.open(operation, attempt, payload, assignments)
                receipt = shards.write(store, folder, prefix, assignments, count_nonfinite=not self._is_blocking)
                return to.commit(operation, folder, receipt, coordinator.record)

        return self._carry_out(operation, payload, destination, write, copy_s=copy_s)

    def rehearse(self, state: Mapping[str, Any], *, has_trained: bool) -> None:
        """Call on every rank. Raise now what a save would refuse in `state`; nothing is copied or written."""
        self.join()
        try:
            with self._ranks.operation("the check of the state") as operation:
                if has_trained:
                    with self._dealer.excusing(operation):
                        captured = self._dealer.deal(operation, self._capture(state))
                    plan = self._plans.plan_for(captured)
                    compared = set(check_structure(operation, plan, Coordinator(self._plans)))
                    self.common_ties = {key: to for key, to in plan.manifest.aliases.items() if key not in compared}
                else:
                    self._capture(state, early=True)
                    operation.barrier()
        except UnsavableError as error:
            error.args = (f"The state could never be saved: {error}",)
            raise

    def warm(self, state: Mapping[str, Any], *, most_bytes: float) -> None:
        """Get staging memory ready for the first save. Any rank may call this alone."""
        needs = staging_needs(state, partial(self._dealer.sharers, self._ranks.size))
        if self._staging and sum(needs.values()) <= most_bytes:
            self._staging.warm(needs)

    @contextmanager
    def beginning(self, step: int) -> Iterator[Operation]:
        """Waits for the last save. An error in the block fails this one on all ranks."""
        self.join()
        self.last_was_mixed = False
        try:
            operation = self._ranks.operation(f"save(step={step})")
            try:
                yield operation
            except BaseException:
                with operation:
                    raise
        except CheckpointError as error:
            explain(error, step, self.last_good)
            raise

    def _capture(self, state: Mapping[str, Any], *, early: bool = False) -> Captured:
        check_state(state, to_load=False)
        members, rng = self._ranks.job().members, self._staging is not None
        describer = None if early else self._plans.describer
        try:
            return capture(
                state, members, rng=rng, own=self._own, tracker=self._tracker, describer=describer, early=early
            )
        except MemoryError:
            raise CheckpointError(
                "There is not enough host memory to encode the state's Python values. Keep large data in tensors or "
                "arrays, which need no encoding."
            ) from None

    def _note_parent(self, attempt: Attempt) -> None:
        if self.last_good is None and attempt.parent:
            self.last_good = attempt.parent.step

    def _tell_of(self, divergence: ReplicasDiffer | None) -> None:
        """Replicas that have come apart stay so, and that is news only once."""
        if divergence and divergence.ranks != self._odd_ranks:
            self._events.emit(divergence)
            self._on_divergence(divergence)
        elif divergence and self._marks_divergence:
            self._on_divergence(divergence)
        self._odd_ranks = divergence.ranks if divergence else []

    def _carry_out(
        self,
        operation: Operation,
        payload: Payload,
        destination: Destination,
        write: Callable[[Operation, Destination], Committed],
        *,
        copy_s: float,
    ) -> PendingSave:
        """Run `write`, and again wherever a destination that the storage has failed says."""
        save = PendingSave(payload.step)
        save.stall_seconds = payload.stall_seconds = stall_clock() - payload.details.called

        def recover(sequel: Operation, error: CheckpointError) -> bool:
            nonlocal destination
            if error.is_mixed and self._staging:
                self._staging.stop_overlapping()
                self.last_was_mixed = True
            if not isinstance(error, StorageError):
                return False
            with sequel:
                another = destination.recover(sequel, error, payload)
            destination = another or destination
            return another is not None

        def work() -> SaveOutcome:
            started, cpu_before = time.monotonic(), time.thread_time()
            try:
                waited = _finish_copy(operation, payload)
                if waited:
                    self._events.emit(Stalled(waited))
                save.stall_seconds = payload.stall_seconds = payload.stall_seconds + waited
                (stored, size), last = retrying(operation, lambda each: write(each, destination), recover)
            finally:
                del payload.tensors, payload.values  # An error's traceback would keep them, through these closures.
            save.size_bytes, save.write_seconds = size, (seconds := time.monotonic() - started)
            self.cost_s = copy_s + waited + time.thread_time() - cpu_before
            done = SaveDone(
                save.step, stored.url, payload.epoch, size, save.stall_seconds, seconds, destination.is_location
            )
            return SaveOutcome(stored, done, partial(destination.tidy, last, stored.place))

        return self._start(save, "waypost-save", work)


def _encoded(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: Encoder().encode(value, None) for name, value in plain_metrics(metrics).items()}


def _finish_copy(operation: Operation, payload: Payload) -> float:
    """Before any word with other ranks, so that no optimizer waits for them. Returns how long one did wait."""
    try:
        return payload.tensors.overlap.copy() if payload.tensors.overlap else 0.0
    except BaseException:
        with operation:
            raise


class _ShardWriter:
    """Writes one rank's shards. Leaving `with` deletes them again if the save has certainly not been committed."""

    def __init__(self, operation: Operation, payload: Payload) -> None:
        self._operation, self._snapshot = operation, payload
        self._started: list[tuple[Store, str]] = []
        self._commit_round: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if (failure := self._operation.failure) and failure.skipped_round == self._commit_round:
            with suppress(CheckpointError):  # A full disk needs the space back.
                for store, key in self._started:
                    store.delete(key)

    def write(
        self, store: Store, folder: Folder, prefix: str | None, assignments: Assignments, *, count_nonfinite: bool
    ) -> Receipt:
        payload, rank, self._commit_round = self._snapshot, self._operation.rank, self._operation.round
        parts = payload.plan.to_write(assignments, rank)
        values = {key: text for key, text in payload.values.items() if in_runs(rank, assignments.writers.get(key, ()))}
        if values:
            parts.setdefault(DEFAULT_PART, [])

        def write_part(part: str) -> File:
            texts = values if part == DEFAULT_PART else {}
            contents = [content for content, _ in parts[part]] + value_contents(texts)
            stretches = [stretch for _, stretch in parts[part]]
            name = shard_name(part, rank, self._operation.size)
            key = shard_key(folder, name, prefix)
            self._started.append((store, key))
            data = itertools.chain(payload.tensors.bytes_of(stretches), map(memoryview, texts.values()))
            with payload.tensors.hashing(stretches) as hashed:
                written = write_shard(store, key, contents, data, hashed)
            return File(name if prefix is None else key, part, rank, *written, spread=prefix is not None)

        def write_parts() -> list[File]:
            return each(write_part, sorted(parts), threads=min(3, store.hints.parallel))

        def search() -> list[str] | None:
            return payload.nonfinite(payload.plan.weights(assignments, rank)) if count_nonfinite else None

        size_bytes = sum(content.size_bytes for pieces in parts.values() for content, _ in pieces)
        # A disk would stand idle during the search for NaN. But lent bytes are gone once they have been written.
        can_wait = isinstance(payload.tensors, StagedBytes) and not payload.tensors.is_lent
        if count_nonfinite and can_wait and size_bytes >= _SEARCHED_ASIDE_BYTES:
            files, nonfinite = both(write_parts, search)
        else:
            nonfinite, files = search(), write_parts()
        if payload.tensors.overlap:
            payload.tensors.overlap.confirm()
        return Receipt(files, size_bytes, nonfinite, payload.parameters_among(nonfinite or ()))
