"""One job's hold on a run: its saves, and what it goes on from. The `Loop` says when."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, NamedTuple

from waypost.cluster.groups import Ranks
from waypost.errors import CheckpointError, StorageError
from waypost.event_stream import EventStream, Listener
from waypost.events import CheckpointAdopted, Event, LoadReport, Waiting
from waypost.format import sealed, secrets
from waypost.loading.load import LoadOptions, load_into
from waypost.loading.sources import RunSource
from waypost.options import RunOptions
from waypost.recovery import environment, identities
from waypost.recovery.tier.admission import Finiteness
from waypost.recovery.tier.modes import open_tier, open_writer
from waypost.recovery.tier.tier import Parts
from waypost.run.identity import Identity
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.retention import rankings
from waypost.run.writable import refuse_unwritable
from waypost.saving import pending
from waypost.saving.coordinator import PlanCache
from waypost.saving.destination import RunLocation
from waypost.saving.overlap import WhatOverlaps
from waypost.saving.payload import SaveDetails, SaveRequest
from waypost.saving.pending import PendingSave, await_writes
from waypost.saving.save import Saver
from waypost.saving.staging import Staging
from waypost.state.findings import Globs
from waypost.state.tracker import Tracker
from waypost.training.best import Best
from waypost.training.journal_store import JournalStore
from waypost.training.observer import Metrics, Observer

log = logging.getLogger("waypost")


class Framework(NamedTuple):
    """What a trainer's adapter adds to a run."""

    collect: Callable[[], Mapping[str, Any]] | None = None
    """Builds the items of a save. The state then has only the live objects that a resume loads in place."""
    also_keep: Callable[[list[int]], Collection[int]] = lambda steps: ()


class Occasion(NamedTuple):
    """Why a save is made. By default, the script has called for it. `SaveDetails` explains the other fields."""

    is_scheduled: bool = False
    is_foreseen: bool = True
    """Otherwise the script may still save the same step by hand."""
    is_anew: bool = False
    """It replaces any earlier save of its step."""
    is_unasked: bool = False
    gives_way: bool = False
    is_last: bool = False
    mates: tuple[str, ...] = ()


class _Collected(Mapping[str, Any]):
    """Made when it is first looked at: inside the save, which times that, and tells all ranks if it fails."""

    def __init__(self, collect: Callable[[], Mapping[str, Any]]) -> None:
        self._items = cache(collect)

    def __getitem__(self, name: str) -> Any:
        return self._items()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


class Core:
    """Call its methods on every rank, unless they say otherwise."""

    def __init__(
        self,
        options: RunOptions,
        ranks: Ranks,
        state: MutableMapping[str, Any],
        *,
        observer: Observer,
        config: bytes | None,
        framework: Framework,
        prefix_strategy: Callable[[int], str] | None,
        overlap: WhatOverlaps,
        max_failed_saves: int | None,
        is_tier_asked_for: bool,
        allow_unsaved: Globs,
    ) -> None:
        assert options.schedule is not None
        self.ranks, self.state, self.schedule, self.config = ranks, state, options.schedule, config
        self._observer, self._collect = observer, framework.collect
        keep, guard = options.keep, observer.guard
        secrets.remember("", options.storage_options)
        self.writer = open_writer(
            options.location,
            options.local,
            storage_options=options.storage_options,
            keep=keep,
            has_default_schedule=self.schedule.is_default,
            is_guarded=guard is not None,
            also_keep=framework.also_keep,
            check_empty_run=lambda: self.journal_store.check_not_replaced(),
        )
        self.store, self.journal_store = self.writer.store, JournalStore(self.writer)
        self.events = EventStream(self.store.url, lambda: ranks.rank)
        self.tracker = Tracker(state, self.store.url, allow_unsaved)
        self.best = Best(self.store, keep, lambda: ranks.rank == 0) if keep and rankings(keep) else None
        self._staging, self._finiteness, self._began_finite = Staging(overlap=overlap), Finiteness(), False
        self._saver = Saver(
            ranks,
            self.events,
            PlanCache(),
            staging=self._staging,
            own=observer.own_state,
            tracker=self.tracker,
            on_divergence=observer.replicas_differ,
            marks_divergence=bool(guard and guard.replicas and guard.action != "warn"),
        )
        parts = Parts(
            ranks=ranks,
            events=self.events,
            location=RunLocation(self.writer, prefix_strategy),
            storage_options=options.storage_options,
            saver=self._saver,
            staging=self._staging,
            finiteness=self._finiteness,
            max_failed_saves=max_failed_saves,
            is_guarded=guard is not None,
            is_asked_for=is_tier_asked_for,
        )
        self.tier = open_tier(options.location, options.local, parts)
        self._is_restart = environment.is_supervised() and environment.restart_count() > 0
        self._unforeseen: int | None = None
        """The step that was last saved though the script could not know of it. A save by hand replaces that one."""
        self._saved_metrics: set[str] = set()

    @property
    def url(self) -> str:
        return self.store.url

    def listen(self, listener: Listener) -> None:
        self.events.listeners.append(listener)

    def emit(self, event: Event) -> None:
        self.events.emit(event)

    # Saving

    def warm(self, state: Mapping[str, Any] | None = None, *, has_trained: bool = False) -> None:
        """Get staging memory ready for the first save of `state`. Any rank may call this alone."""
        self.tier.warm(self.state if state is None else state, has_trained=has_trained)

    def rehearse(self, *, has_trained: bool) -> None:
        """Raise now what the first save would refuse."""
        if not (has_trained and self.tier.has_saved):
            self._saver.rehearse(self._items() if has_trained else self.state, has_trained=has_trained)

    def check_location(self) -> None:
        """Raise now if the first save could not write there. A restart need not ask again."""
        if not (self.tier.has_saved or environment.restart_count()):
            self.ranks.from_first("the check of the location", partial(refuse_unwritable, self.store))

    def look_at_the_first_weights(self) -> None:
        """At a fresh start. If they are finite, they are better to start from again than a checkpoint that is not."""
        with self.ranks.operation("resume()") as operation:
            self._began_finite = operation.agree(self.tracker.has_finite_parameters(), all, types=(bool, bool))
        self._finiteness.go_on_from(0 if self._began_finite else None)

    def is_time_to_save(self) -> bool:
        """Only the first rank's clock counts."""
        return self.ranks.rank == 0 and self.schedule.is_time(cost_s=self._saver.cost_s)

    def is_behind(self) -> bool:
        """Whether a save should make up for one that the location lacks. It waits for its turn rather than stall."""
        return self.ranks.rank == 0 and not self.tier.is_saving and self.tier.is_behind

    def save(self, step: int, metrics: Metrics, occasion: Occasion) -> PendingSave:
        """Start a save to the location, unless an earlier save of the same step stands."""
        same = self.holding(step, at_location=True)
        if same and (occasion.is_scheduled or not (occasion.is_anew or step == self._unforeseen)):
            self._warn_of_late_metrics(step, metrics)
            return same
        request = self._request(step, metrics, occasion, is_durable=True)
        self._unforeseen = None if occasion.is_foreseen else step
        self.schedule.saving()
        return self.tier.save(request)

    def save_locally(self, step: int, metrics: Metrics, mates: tuple[str, ...]) -> PendingSave | None:
        if same := self.holding(step, at_location=False):
            return same
        self._unforeseen = step
        occasion = Occasion(is_scheduled=True, is_unasked=True, gives_way=self.tier.is_on_a_budget, mates=mates)
        return self.tier.take(self._request(step, metrics, occasion, is_durable=False))

    def save_for_good(self, step: int, metrics: Metrics, occasion: Occasion) -> PendingSave:
        """Return once `step` is at the location. The state stands still, so a tier that loses it costs nothing."""
        self.emit(Waiting())
        while True:
            try:
                self.save(step, metrics, occasion)
            except CheckpointError as error:
                # An earlier save's failure must not keep the job from ending well, if this save commits.
                if not (occasion.is_last and self.holding(step, at_location=True)):
                    raise
                log.warning("%s", error)
            save = self.tier.last(at_location=True)
            assert save is not None
            try:
                save.wait()
            except StorageError:
                self.tier.settle(forgive=True)
                if self.tier.is_behind:
                    continue
                raise
            return save

    def _items(self) -> Mapping[str, Any]:
        return _Collected(self._collect) if self._collect else self.state

    def _request(self, step: int, metrics: Metrics, occasion: Occasion, *, is_durable: bool) -> SaveRequest:
        details = SaveDetails(
            healthy=self._observer.is_healthy(),
            config=self.config,
            trained_seconds=self.schedule.trained_s,
            restarts=self.schedule.restarts,
            is_durable=is_durable,
            is_scheduled=occasion.is_scheduled,
            is_unasked=occasion.is_unasked,
            gives_way=occasion.gives_way,
            must_be_finite=occasion.gives_way and self._began_finite and self._saver.last_good is None,
            is_last=occasion.is_last,
            mates=occasion.mates,
        )
        return SaveRequest(self._items(), step, partial(self._metrics_to_save, metrics), details)

    def _metrics_to_save(self, given: Metrics) -> dict[str, Any]:
        metrics = self._observer.metrics(given)
        self._saved_metrics = set(metrics)
        return metrics

    def _warn_of_late_metrics(self, step: int, given: Metrics) -> None:
        if self.best and (late := self.best.names.intersection(self._observer.metrics(given)) - self._saved_metrics):
            self.best.forget()
            log.warning(
                "Step %d was saved before %s was given, so Keep cannot rank it. Give metrics before the step's save.",
                *(step, " and ".join(sorted(late))),
            )

    # Where the saves stand. Any rank may ask alone.

    def last_save(self, *, at_location: bool) -> PendingSave | None:
        """The last save, or what stands for the checkpoint that was resumed; unless that save has failed."""
        last = self.tier.last(at_location=at_location)
        return None if last is None or pending.has_failed(last) else last

    def holding(self, step: int, *, at_location: bool) -> PendingSave | None:
        last = self.last_save(at_location=at_location)
        return last if last and last.step == step else None

    def last_saved_step(self) -> int | None:
        last = self.last_save(at_location=False)
        return last.step if last else self._saver.last_good

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not."""
        with self.events.stalling():
            self.emit(Waiting())
            if failure := self.tier.settle(forgive=False):
                raise failure

    # The run

    def checkpoint_folders(self, step: int | None = None) -> Iterator[Folder]:
        """Those on the line at the location, newest first; or the one of `step`. Any rank may ask alone."""
        run = Run(self.store)
        return (stored.place for stored in (run.line() if step is None else filter(None, [run.at(step)])))

    def refuse_to_start_over(self, remedy: str) -> None:
        """Raise now what the first save would raise hours from now, if the run has checkpoints."""
        self.ranks.from_first("train()", lambda: self.writer.refuse_to_start_over(remedy))

    def source(self, *, step: int | None = None, before: int | None = None) -> RunSource:
        """The run's checkpoints, once this process's own saves into it have ended."""
        await_writes(self.url)
        if self._is_restart:  # The first rank's node may be new to the job.
            with self.ranks.operation("resume()") as operation:
                kind: Any = Identity | None
                self.writer.identify(operation.agree(self.writer.identity, identities.newest, types=(kind, kind)))
            self._is_restart = False
        return self.tier.source(step=step, before=before)

    def load(self, source: RunSource, options: LoadOptions) -> LoadReport | None:
        return load_into(self.state, source, options, self.ranks, self.events)

    def adopt(self, source: RunSource) -> None:
        """The state is now what was loaded from `source`, so that counts as its last save."""
        stored, shared, self._unforeseen = source.stored, source.newest_at_location, None
        self.tier.adopt(source)
        self._began_finite = False
        self._finiteness.go_on_from(stored.record().nonfinite_parameters if stored else None)
        url, step, epoch = (stored.url, stored.place.step, stored.record().epoch) if stored else (None, None, None)
        created = stored.record().created if stored else None
        self.emit(CheckpointAdopted(url, step, epoch, shared.step if shared else None, created))

    def continue_from(self, source: RunSource) -> None:
        """`adopt`, and have the next save claim an attempt that continues from there."""
        self.adopt(source)
        self.writer.identify(source.offer.identity)
        self.writer.resumed(source.cut, source.offer.next_attempt, source.rollbacks)
        self.writer.passed_over(source.offer.newest if source.step is None else None)
        self.tier.resumed(source, self.schedule)

    def count_on_from(self, source: RunSource, *, is_restart: bool) -> None:
        """Set the schedule's clock by the checkpoint that was resumed. It counts from the location's last commit."""
        if source.stored:
            resumed, shared = source.stored.record(), source.newest_at_location
            ahead_s = (
                0.0 if source.is_at_location else resumed.trained_seconds - (shared.trained_seconds if shared else 0)
            )
            self.schedule.resumed(
                age_s=sealed.seconds_since(resumed.created) + ahead_s,
                trained_s=resumed.trained_seconds,
                restarts=resumed.restarts + is_restart,
                cost_s=resumed.stall_seconds,
            )

    # Ending

    def flush(self, *, state_is_at: int | None) -> None:
        """Return once the location has the newest step. If the tier has lost that step, the live state may serve."""
        try:
            self.tier.flush()
            self.wait()
        except StorageError:
            lost = self.tier.last(at_location=True)
            if not (self.tier.is_behind and lost and lost.step == state_is_at):
                raise
            self.save_for_good(lost.step, None, Occasion())
            self.wait()

    def give_up_unsaved(self) -> None:
        """Training has ended, and nobody wants the steps after the location's newest."""
        self.wait()
        self.tier.give_up_newest()

    def close(self, error: BaseException | None) -> None:
        """See `Tier.close`."""
        with self.events.stalling():
            self.emit(Waiting())
            self.tier.close(error)
