"""The Checkpointer: a run that looks after itself."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from waypost.catalog.pruning import Pruner
from waypost.catalog.retention import Keep, rankings
from waypost.catalog.writer import Writer
from waypost.cluster.groups import check_group
from waypost.durations import to_seconds
from waypost.engine import arguments
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.estimate import staging_needs
from waypost.engine.load import Loaded, LoadOptions
from waypost.engine.pending import PendingSave
from waypost.engine.save import Remarks, Saver
from waypost.engine.stage import Staging
from waypost.errors import Preempted, SpikeError
from waypost.format import sealed
from waypost.format.config import to_yaml
from waypost.state.findings import Globs
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.training.best import Best
from waypost.training.guard import Alarm, Guard
from waypost.training.meeting import Meetings, News
from waypost.training.observer import Observer
from waypost.training.restoring import Hooks, RestoreEvent, Restoring
from waypost.training.saves import Saves
from waypost.training.schedule import Schedule
from waypost.training.signals import StopSignals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("waypost")


class Checkpointer:
    """Keeps `state` in the run at `location`. Make one on every rank, with the same arguments.

    `state` is held by reference, read anew at each save, and restored in place. `every` is a number of
    steps, a duration such as "10m", or "auto", which works from the cost of a save and from `mtbf`, the mean
    time between failures, given or observed. `docs/guide.md` describes the other arguments.
    """

    def __init__(
        self,
        location: Location,
        state: MutableMapping[str, Any],
        *,
        every: int | str | timedelta | None = None,
        mtbf: str | timedelta | None = None,
        max_failed_saves: int = 3,
        keep: Keep | None = None,
        guard: Guard | None = None,
        config: Any = None,
        init_from: Location | Checkpoint | Callable[..., object] | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_extra: str | Iterable[str] = (),
        on_restore: Callable[[RestoreEvent], object] | None = None,
        stop_on: Iterable[int | str] | int | str = (),
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: StorageOptions | None = None,
        group: ProcessGroup | None = None,
        timeout: str | timedelta = "10m",
    ) -> None:
        check_group(group)
        arguments.check_state(state, to_load=True)
        arguments.check_prefix_strategy(prefix_strategy)
        arguments.check_optional(keep, Keep, name="keep")
        arguments.check_optional(guard, Guard, name="guard")
        if arguments.check_step(max_failed_saves, name="max_failed_saves") < 1:
            raise ValueError("max_failed_saves must be at least 1, which raises the first failure.")
        self._state, self._guard = state, guard
        self._schedule = Schedule(every, mtbf)
        self._signals = StopSignals(stop_on)
        self._config = None if config is None else to_yaml(config)
        self._observer = Observer(state, guard)
        options = LoadOptions(
            allow_missing=Globs(allow_missing, name="allow_missing"),
            allow_extra=Globs(allow_extra, name="allow_extra"),
            group=group,
            timeout_s=to_seconds(timeout, name="timeout"),
            storage_options=storage_options,
            to_resume=True,
            own=self._observer.own_state,
        )
        store = open_store(location, storage_options)
        self._writer = Writer(store, pruner=Pruner(store, keep, spare=guard is not None) if keep else None)
        self._best = Best(store, keep) if keep and rankings(keep) else None
        self._meetings = Meetings(group, options.timeout_s)
        hooks = Hooks(init_from, on_restore, self._config)
        self._restoring = Restoring(state, self._writer, options, self._meetings, hooks)
        self._staging = Staging()
        saver = Saver(
            self._writer,
            staging=self._staging,
            group=group,
            timeout_s=options.timeout_s,
            prefix_strategy=prefix_strategy,
        )
        self._saves = Saves(saver, max_failed_saves)
        self._needs_meetings = bool(self._schedule.is_timed or guard or self._best or self._signals.signals)
        self._completed: int | None = None
        self._restores = 0
        self._has_staged = self._has_stepped = self._in_steps = self._closed = False
        self._warm()
        self._signals.listen()

    def resume(self, *, step: int | None = None) -> int:
        """Load the newest checkpoint that is whole and healthy, or the one of `step`, and return its step.

        Call on every rank. Returns 0 if the run has never committed a checkpoint. Writes nothing.
        """
        self._check_open()
        step = None if step is None else arguments.check_step(step)
        failure = self._saves.settle(forgive=True)
        loaded = self._restoring.resume(step, at=self._completed)
        if summary := loaded.summary:
            self._schedule.resumed(
                age_s=sealed.seconds_since(summary.created),
                trained_s=summary.trained_seconds,
                restarts=summary.restarts + (self._completed is None),
            )
            self._schedule.cost_s = self._schedule.cost_s or summary.stall_seconds or None
        done = self._restored(loaded)
        self._warm()
        if failure:
            raise failure
        return done

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start saving the state as it stands after `step` updates.

        Call on every rank. Training may go on once this returns; the checkpoint survives a crash once
        `wait()` has returned. Saving the step just saved or resumed does nothing. If the save before
        failed and that has not been raised yet, it is raised here, after this one has started.
        """
        self._check_open()
        step = arguments.check_step(step)
        self._observer.end_step(step)
        try:
            if self._signals.signals and not self._in_steps and (agreed := self._meet(step, metrics)).signal:
                self._stop(step, metrics, agreed.signal)
            return self._save(step, metrics, scheduled=False)
        finally:
            if not self._in_steps:
                self._observer.begin_step()

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave | None:
        """Save if that is due after `step` updates, and act on the guard and on signals.

        Call on every rank, after every step. `steps` does so itself.
        """
        self._check_open()
        return self._between_steps(arguments.check_step(step), metrics, may_roll_back=False, is_last=False)

    def steps(self, total: int | None) -> Iterator[int]:
        """Resume, then yield each step up to `total` (None: without end), saving when due and at the end.

        A step counts as done when the loop asks for the next, so `break` and exceptions start no save.
        After a rollback, the steps go on from the checkpoint's.
        """
        self._check_open()
        return self._steps(None if total is None else arguments.check_step(total, name="total"))

    def observe(self, **metrics: Any) -> None:
        """Give this step's metrics to the guard, to `Keep`, and to the checkpoint if one is saved.

        Any ranks may call this, with numbers or one-element tensors. It never waits for a device.
        """
        self._check_open()
        self._observer.observe(metrics)

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not. Any rank may call this alone."""
        if failure := self._saves.settle(forgive=False):
            raise failure

    def close(self) -> None:
        """`wait`, and give back the staging memory and the signals. Leaving a `with` block does the same."""
        try:
            self.wait()
        finally:
            self._closed = True
            self._signals.release()
            if not self._saves.saver.busy:
                self._staging.release()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"Also: {failure}")

    def _steps(self, total: int | None) -> Iterator[int]:
        done = self.resume() if self._completed is None else self._completed
        while total is None or done < total:
            self._in_steps, restores = True, self._restores
            try:
                yield done + 1
            finally:
                self._in_steps = False
            self._check_open()
            if self._restores == restores:  # Otherwise the body has gone back, with resume().
                self._between_steps(done + 1, None, may_roll_back=True, is_last=done + 1 == total)
            assert self._completed is not None
            done = self._completed
        self.wait()

    def _between_steps(
        self, step: int, metrics: Mapping[str, Any] | None, *, may_roll_back: bool, is_last: bool
    ) -> PendingSave | None:
        if not self._has_stepped:
            self._has_stepped = True
            self._warm()  # The optimizers have their state now.
        if may_roll_back:
            self._completed = step
        self._observer.end_step(step)
        due = is_last or self._schedule.is_due_at(step)
        agreed = News()
        # No state from after a spike is saved, and no best metric is noticed a step late, unless all meet.
        if self._needs_meetings and (
            self._best or (due and self._guard) or self._meetings.is_called(wish=self._has_news())
        ):
            agreed = self._meet(step, metrics)
        try:
            if agreed.alarm and self._handle(agreed.alarm, may_roll_back=may_roll_back):
                assert self._completed is not None
                step, metrics, due, agreed.save = self._completed, None, False, False
            if agreed.signal and not (is_last and due):
                self._stop(step, metrics, agreed.signal)
            return self._save(step, metrics, scheduled=not is_last) if due or agreed.save else None
        finally:
            self._observer.begin_step()

    def _is_time(self) -> bool:
        """A timed save waits for its turn, so as not to stall behind the last."""
        saver = self._saves.saver
        if not self._schedule.is_timed or saver.busy or self._meetings.rank != 0:
            return False
        self._schedule.cost_s = saver.cost_s or self._schedule.cost_s
        return self._schedule.is_time()

    def _has_news(self) -> bool:
        return bool(self._signals.received or self._observer.alarm(wait=False) or self._is_time())

    def _meet(self, step: int, metrics: Mapping[str, Any] | None) -> News:
        def news() -> News:
            given = self._observer.metrics(metrics) if self._best else {}
            return News(self._observer.alarm(wait=True), self._signals.received, self._is_time(), metrics=given)

        def decide(agreed: News) -> None:
            if self._best and not agreed.alarm:
                if self._saves.has_failed:
                    self._best.forget()
                agreed.save |= self._best.is_new(agreed.metrics)

        return self._meetings.meet(step, news, decide)

    def _handle(self, alarm: Alarm, *, may_roll_back: bool) -> bool:
        """Returns whether the state was rolled back."""
        assert self._guard is not None
        what = f"At step {alarm.step}, {alarm.cause}."
        if self._guard.action == "warn":
            self._observer.set_alarm(None)
            log.warning("%s", what)
            return False
        self._observer.set_alarm(alarm)  # So that a save after the error is caught is marked on every rank.
        if self._guard.action == "stop":
            raise SpikeError(f"{what} The guard stopped training; the healthy checkpoints are intact.")
        if not may_roll_back:
            raise SpikeError(f"{what} A rollback needs the loop of steps(); the healthy checkpoints are intact.")
        if failure := self._saves.settle(forgive=True):
            raise failure
        self._restored(self._restoring.roll_back(alarm, self._guard.max_rollbacks))
        return True

    def _stop(self, step: int, metrics: Mapping[str, Any] | None, signal_name: str) -> None:
        try:
            self._save(step, metrics, scheduled=False)
        except Exception as error:
            # An earlier save's failure must not keep the job from ending well, if this one commits.
            if not self._saves.holding(step):
                raise
            log.warning("%s", error)
        self.wait()
        self._signals.received = None
        if self._meetings.rank == 0:
            log.warning("Stopping on %s; step %d is saved.", signal_name, step)
        raise Preempted(step)

    def _save(self, step: int, metrics: Mapping[str, Any] | None, *, scheduled: bool) -> PendingSave:
        if same := self._saves.holding(step):
            return same
        self._has_staged = True
        self._schedule.saving()
        remarks = Remarks(
            metrics=lambda: self._observer.metrics(metrics),
            healthy=self._observer.is_healthy(),
            own=self._observer.own_state,
            config=self._config,
            trained_seconds=self._schedule.trained_s,
            restarts=self._schedule.restarts,
        )
        return self._saves.start(self._state, step, remarks, scheduled=scheduled)

    def _restored(self, loaded: Loaded) -> int:
        self._saves.resumed(Checkpoint(loaded.stored) if loaded.stored else None)
        self._observer.restored()
        self._restores += 1
        if self._best:
            self._best.forget()
        self._completed = loaded.summary.step if loaded.summary else 0
        return self._completed

    def _warm(self) -> None:
        if not self._has_staged:
            size, on_gpu = staging_needs(self._state)
            self._staging.memory.warm(size, pin=on_gpu)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Checkpointer is closed. Make a new one.")
