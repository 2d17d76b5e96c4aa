"""The Checkpointer: a run that looks after itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from multiprocessing.util import Finalize
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from waypost.cluster.groups import Ranks
from waypost.errors import noted_on
from waypost.events import Event, WaitDone, Waiting
from waypost.format.config import to_yaml
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.load import LoadOptions
from waypost.options import RunOptions, settled
from waypost.recovery import environment, identities
from waypost.recovery.context import ContextListener
from waypost.recovery.status import StatusListener, own_status
from waypost.recovery.tier.settings import Local, chosen
from waypost.run.names import check_step
from waypost.run.retention import Keep, rankings
from waypost.saving.overlap import WhatOverlaps
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Schedule
from waypost.state.findings import Globs
from waypost.state.markers import check_state
from waypost.state.small_values import plain_metrics
from waypost.state.tracker import Tracker
from waypost.storage.locations import Location, StorageOptions
from waypost.training.callback import Callback, check_callback
from waypost.training.core import Core
from waypost.training.exchange import Exchange
from waypost.training.fork import Fork
from waypost.training.guard import Alarm, Guard
from waypost.training.journal_store import JournalStore
from waypost.training.loop import Loop
from waypost.training.observer import Best, Observer
from waypost.training.recorder import Recorder
from waypost.training.restoring import RestoreEvent, Restoring
from waypost.training.signals import DEFAULT, StopSignals
from waypost.training.step_saver import StepSaver

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Checkpointer:
    """Keeps `state` in the run at `location`. Make one on every rank, with the same arguments.

    `state` is held by reference, read anew at each save, and restored in place. `every` is a number of
    steps, a duration, None for saves by hand only, or "auto", which works from the cost of a save and from `mtbf`, the
    mean time between failures, given or observed. SIGTERM saves the next step and exits with 75, unless the script
    handles it or `stop_on` names other signals. With `overlap`, the optimizers' parameters and state are copied during
    the next forward and backward. `docs/guide.md` describes that, and the other arguments.
    """

    def __init__(
        self,
        location: Location | None,
        state: MutableMapping[str, Any],
        *,
        every: int | str | timedelta | None = "10m",
        mtbf: str | timedelta | None = None,
        max_failed_saves: int = 3,
        keep: Keep | None = None,
        local: Local | None = None,
        guard: Guard | None = None,
        config: Any = None,
        init_from: Location | Checkpoint | Fork | Callable[..., object] | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_extra: str | Iterable[str] = (),
        on_restore: Callable[[RestoreEvent], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        stop_on: Iterable[int | str] | int | str = DEFAULT,
        prefix_strategy: Callable[[int], str] | None = None,
        overlap: WhatOverlaps = False,
        storage_options: StorageOptions | None = None,
        group: ProcessGroup | None = None,
        timeout: str | timedelta = "10m",
    ) -> None:
        ranks = Ranks(group, timeout)
        check_state(state, to_load=True)
        if not isinstance(guard, Guard | None):
            raise TypeError(f"guard must be a waypost.Guard(...) or None, not {guard!r}.")
        if check_step(max_failed_saves, name="max_failed_saves") < 1:
            raise ValueError("max_failed_saves must be at least 1, which raises the first failure.")
        check_callback(on_event)
        if not (isinstance(overlap, bool) or overlap == "snapshots"):
            raise TypeError(f'overlap must be True or False, or "snapshots" for those of a GPU only; not {overlap!r}.')
        if location is None and local is None:  # The environment's folder is every job's.
            raise ValueError("location=None leaves nowhere to save. Give a location, or local=waypost.Local(path).")
        signals, observer, tracker = StopSignals(stop_on), Observer(state, guard), Tracker(state)
        config = None if config is None else to_yaml(config)
        to_resume = LoadOptions(
            allow_missing=Globs(allow_missing, name="allow_missing"),
            allow_extra=Globs(allow_extra, name="allow_extra"),
            to_resume=True,
            caller="resume",
            own=observer.own_state,
            tracker=tracker,
        )
        run = settled(
            RunOptions(
                client="checkpointer",
                location=location,
                storage_options=storage_options,
                keep=keep,
                local=chosen(local),
                schedule=Schedule(every, mtbf),
                stops_on_signals=bool(signals.signals),
            )
        )
        core = self._core = Core(
            run,
            ranks,
            prefix_strategy=prefix_strategy,
            overlap=overlap,
            spare=guard is not None,
            max_failed=max_failed_saves,
        )
        core.saver.own, core.saver.tracker = observer.own_state, tracker
        core.saver.marks_divergence = bool(guard and guard.replicas and guard.action != "warn")
        if guard and guard.replicas:
            core.saver.on_divergence = lambda found: observer.raise_alarm(
                Alarm(found.step, found.description, {}, True)
            )
        _add_listeners(core, on_event)
        assert run.schedule is not None
        if run.keep:
            run.schedule.insist_on(run.keep.every, run.keep.weights_every)
        saver = StepSaver(
            state=state,
            core=core,
            config=config,
            schedule=run.schedule,
            local_schedule=core.tier.schedule if core.tier else Schedule(None),
            observer=observer,
            best=Best(core.store, run.keep, lambda: ranks.rank == 0) if run.keep and rankings(run.keep) else None,
        )
        self._loop = Loop(
            saver=saver,
            restoring=Restoring(
                state=state, core=core, options=to_resume, init_from=init_from, on_restore=on_restore, config=config
            ),
            guard=guard,
            signals=signals,
            tracker=tracker,
        )
        self._generator: object = None
        """Stands for the call of `steps()` that is under way."""
        self._closed = False
        # Also for one that is never closed. Unlike atexit, this runs before multiprocessing ends a loader's workers.
        self._abandon = Finalize(self, self._loop.abandon, exitpriority=30)
        tracker.belongs_to(core.store.url)
        tracker.start()
        signals.listen()

    @property
    def _in_steps(self) -> bool:
        return self._loop.sibling.is_in_steps

    def resume(self, *, step: int | None = None) -> int:
        """Load the newest checkpoint that is whole and healthy, or the one of `step`, and return its step.

        Call on every rank. Returns 0 if the run has never committed a checkpoint. Writes nothing.
        """
        self._check_open()
        return self._loop.resume(None if step is None else check_step(step))

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start saving the state as it stands after `step` updates.

        Call on every rank. Training may go on once this returns; the checkpoint survives a crash once
        `wait()` has returned. Saving the step just saved or resumed does nothing. If the save before
        failed and that has not been raised yet, it is raised here, after this one has started.
        """
        self._check_open()
        return self._loop.save_by_hand(check_step(step), metrics, in_steps=self._in_steps)

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave | None:
        """Save if that is due after `step` updates, and act on the guard and on signals.

        Call on every rank, after every step. `steps` does so itself.
        """
        self._check_open()
        if self._in_steps:  # The loop is about to do this itself, and may roll back, which this call could not.
            self._loop.observer.observe(plain_metrics(metrics))
            return None
        return self._loop.between_steps(check_step(step), metrics, in_steps=False, is_last=False)

    def steps(self, total: int | None) -> Iterator[int]:
        """Resume, then yield each step up to `total` (None: without end), saving when due and at the end.

        A step counts as done when the loop asks for the next, so `break` and exceptions start no save, and
        calling this again after one goes back to a checkpoint. After a rollback, the steps go on from the
        checkpoint's.
        """
        self._check_open()
        return self._steps(None if total is None else check_step(total, name="total"))

    def stop(self) -> None:
        """End the loop of `steps()` early: all ranks finish the step, save it, and leave the loop.

        Any ranks may call this. If another has begun the next step by then, that step is the last.
        """
        self._check_open()
        if not self._in_steps:
            raise ValueError("stop() ends the loop of steps(). To end a loop of your own, call save() and break.")
        self._loop.wants_stop = True

    def observe(self, **metrics: Any) -> None:
        """Give this step's metrics to the guard, to `Keep`, and to the checkpoint if one is saved.

        Any ranks may call this, with numbers or one-element tensors. It never waits for a device.
        """
        self._check_open()
        self._loop.observer.observe(metrics)

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not. Any rank may call this alone."""
        self._core.wait()
        if self._in_steps:
            self._core.events.emit(WaitDone())

    def close(self) -> None:
        """`wait`, and give back the staging memory, the signals and the local tier. Leaving `with` does so too.

        Call on every rank. The local tier is kept while an error is on its way, since a restart needs it. A lone
        process without one then saves its last snapshot.
        """
        error, was_open, self._closed = sys.exception(), not self._closed, True
        self._loop.close(error, was_open=was_open)
        self._abandon.cancel()
        if was_open and error is None:
            identities.remember(self._core.store.url, None)
            self._loop.signals.pass_on()

    def __enter__(self) -> Self:
        self._check_open()
        self._loop.is_in_with = True
        self._core.held.is_on = self._core.tier is None and not environment.is_switched_off()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with noted_on(error):
            self.close()

    def _steps(self, total: int | None) -> Iterator[int]:
        loop = self._loop
        self._check_open()
        self._generator = this = object()
        try:
            done = loop.begin_loop(total)
            while (total is None or done < total) and not loop.has_stopped:
                loop.sibling.is_in_steps, loop.position.unfinished, restores = True, done + 1, loop.position.restores
                yield done + 1
                self._check_open()
                if self._generator is not this:
                    raise ValueError("steps() has been called again since this loop began. Go on with the new one.")
                if loop.position.restores == restores:  # Otherwise the body has gone back, with resume().
                    loop.between_steps(done + 1, None, in_steps=True, is_last=done + 1 == total)
                assert loop.position.completed is not None
                done = loop.position.completed
            loop.end_loop()
        except GeneratorExit:
            if self._generator is this:
                loop.warn_of_unsaved_steps()
                loop.signals.is_idle = True
            raise
        finally:
            if self._generator is this:
                loop.sibling.is_in_steps = False
                self._core.events.emit(Waiting())
                if not self._closed:
                    loop.tracker.models.pause()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Checkpointer is closed. Make a new one.")


def _add_listeners(core: Core, on_event: Callable[[Event], object] | None) -> None:
    store = JournalStore(core.writer)
    core.writer.check_empty_run = store.check_not_replaced
    listeners, recorder = core.events.listeners, Recorder(store, core.ranks, core.events)
    listeners.append(ContextListener(core.tier.described if core.tier else None))
    if status := own_status():
        cache = core.tier.disk if core.tier and core.tier.uploader else None
        listeners.append(StatusListener(status, cache.path if cache else None, core.needs_script))
    # In this order, so that each has heard the last from the one before when it is told of the close.
    listeners += [Exchange(core.ranks, core.events, recorder), recorder]
    if on_event:
        listeners.append(Callback(on_event, core.events))
