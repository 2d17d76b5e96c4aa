"""Acting between two steps. The ranks agree on the facts, `decide` names the action, and `Loop` carries it out."""

from __future__ import annotations

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NoReturn, TypeAlias

from waypost import events
from waypost.errors import CheckpointError, Preempted, SpikeError
from waypost.format.record import Summary
from waypost.loading.load import LoadOptions
from waypost.recovery.status import reached_before
from waypost.recovery.tier.admission import Circumstances
from waypost.recovery.tier.tier import Due
from waypost.saving.pending import PendingSave
from waypost.state.markers import EPOCHS, Trainable, trained_names
from waypost.state.survey import find
from waypost.training.core import Core, Occasion
from waypost.training.decision import Action, Facts, decide
from waypost.training.guard import Alarm
from waypost.training.meeting import Meetings, News
from waypost.training.observer import Metrics, Observer
from waypost.training.position import Position
from waypost.training.restoring import Restoring
from waypost.training.shared_loops import OpenCheckpointer
from waypost.training.signals import StopSignals

log = logging.getLogger("waypost")

Driver: TypeAlias = Literal["steps", "script", "framework"]
"""Who tells of the steps: `steps()`, the script through `maybe_save`, or a framework's adapter."""


class Loop:
    """Call its methods on every rank, unless they say otherwise. `Steps` and `Closing` build on it."""

    def __init__(
        self, core: Core, *, position: Position, observer: Observer, restoring: Restoring, signals: StopSignals
    ) -> None:
        self.core, self.position, self.signals = core, position, signals
        self.observer, self._restoring = observer, restoring
        self._meetings, self.among_others = Meetings(core, observer), OpenCheckpointer(core, self._is_due_locally)
        self._size = 0
        """The number of ranks that it has joined."""
        self.handled = sys.exception()
        """An exception that the script was handling while it trained, and so is not what ends training."""

    def stalling(self) -> AbstractContextManager[None]:
        return self.core.events.stalling(is_outermost=True)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For work inside a loop that may take longer than any step, and is no hang."""
        with self.stalling():
            self.core.emit(events.Waiting())
            yield
            self.core.emit(events.WaitDone())

    # Starting

    def join(self) -> None:
        """Meet the other ranks, as the process group stands now."""
        self._size = self.core.ranks.size
        self.signals.joined(self.core.ranks.job().channel)

    @property
    def is_joined(self) -> bool:
        """False once the process group has changed, as after `destroy_process_group()`."""
        return self._size == self.core.ranks.size

    def resume(self, step: int | None, *, before: int | None = None, total: int | None = None) -> int:
        core, position = self.core, self.position
        with self.stalling():
            failure, is_first = core.tier.settle(forgive=True), position.completed is None
            self.join()
            core.emit(events.RestoreBegan("resume", is_chosen=step is not None))
            if is_first and not (position.has_stepped or position.is_torn):
                core.tracker.start()
            core.tracker.begin_training()
            newer = self.among_others.newest_resumed_by_others() if is_first else ""
            if is_first and step is None and before is None:
                before = self.among_others.common_limit()
            source, report = self._restoring.resume(step, before=before, rngs_since=newer)
            core.count_on_from(source, is_restart=is_first)
            position.set_line_end(source.offer.newest.step if step is not None and source.offer.newest else 0)
            self.observer.begin_step()
            done = self._restored(source.stored.record() if source.stored else None)
            core.emit(events.Resumed(report.step, report, total) if report else events.Started(0))
            core.warm()
            if failure:
                raise failure
            if is_first:
                self.among_others.refuse_to_go_on_apart(is_chosen=step is not None)
            if source.stored is None:
                core.rehearse(has_trained=False)
                core.look_at_the_first_weights()
        return done

    def start_afresh(self, step: int = 0, *, load: Callable[[LoadOptions], object] | None = None) -> None:
        """For a framework that has nothing of this run to resume, is told not to, or is at `step` already.

        `load` brings in another run's checkpoint, with the options of a resume.
        """
        self.join()
        self.core.tracker.start()
        self.core.tracker.begin_training()
        self.core.emit(events.RestoreBegan("resume"))
        if load:
            load(replace(self._restoring.options, caller="framework"))
        self._restoring.loaded(0)
        self._restored(None)
        self.core.emit(events.Started(step))
        self.core.warm()

    def _restored(self, record: Summary | None) -> int:
        step = self.position.completed
        assert step is not None
        self._meetings.start_over()
        self.among_others.resumed(step, record)
        self.position.restored()
        self.core.tracker.look_again()
        self.core.emit(events.RestoreDone(step))
        return step

    def load_again(self) -> None:
        self._restoring.load_again()
        self.core.tracker.look_again()

    def will_train(self) -> None:
        """The script is about to train, or has just done so. Only a rescue's loop acts on that."""

    def observe(self, metrics: Metrics) -> None:
        """Any ranks may call this."""
        self.observer.observe(metrics or {})

    def stops_on(self, number: int) -> bool:
        return number in self.signals.signals

    # Between two steps

    def save_by_hand(self, step: int, metrics: Metrics, *, in_a_step: bool, anew: bool = False) -> PendingSave:
        """Outside a step, the save is a boundary too: a loop that never calls `maybe_save` has no other."""
        with self.stalling():
            self._reach(events.SaveRequested(step), metrics, is_whole=not in_a_step, in_steps=False)
            try:
                self.position.set_line_end(0)
                save = self.core.save(step, metrics, Occasion(is_anew=anew))
                received = self.signals.received or self.among_others.stop_signal
                if not in_a_step and self._meetings.must_stop_at_save(step, wanted=received is not None):
                    self.preempt(step, metrics, received or "another rank's signal")
                self.core.emit(events.StepSettled(step))
                return save
            finally:
                if not in_a_step:
                    self.observer.begin_step()

    def between_steps(
        self, step: int, metrics: Metrics, driver: Driver, *, is_last: bool = False, is_due: bool = False
    ) -> PendingSave | None:
        core, position = self.core, self.position
        with self.stalling():
            is_first = position.step_made(is_own_loop=driver == "script")
            metrics = self.observer.usable(step, metrics, is_first=is_first)
            self._reach(events.StepDone(step), metrics, is_whole=True, in_steps=driver == "steps")
            if driver != "framework":
                self._refuse_forgotten()
            if is_first:
                core.warm(has_trained=True)  # The optimizers have their state now.
            core.tier.catch_up()
            facts, news = self._agree(step, metrics, driver, is_last=is_last, is_due=is_due)
            try:
                action = decide(self._with_alarm(facts, news.alarm))
                if is_first and action in (Action.GO_ON, Action.SAVE_LOCALLY, Action.SAVE_UNASKED):
                    self._rehearse(will_save=(driver != "script" or core.schedule.is_set) and not facts.is_looking_back)
                save = self._act(action, step, metrics, news)
                # All ranks have just learned the same of their replicas, and no later step will act on that.
                if action is Action.FINISH and (alarm := self.observer.alarm(wait=True)) and alarm.is_of_replicas:
                    news.alarm = alarm
                    if (action := decide(self._with_alarm(facts, alarm))) is not Action.FINISH:
                        save = self._act(action, step, metrics, news)
            finally:
                self.observer.begin_step()
            core.emit(events.StepSettled(step if position.completed is None else position.completed))
        return save

    def _refuse_forgotten(self) -> None:
        """The search for schedulers goes through all objects of the process, so a restart is spared it."""
        is_first_start = self.core.tracker.forgotten.is_at_first_step and reached_before(self.core.url) < 2
        self.core.tracker.forgotten.refuse(is_epochs=EPOCHS in self.observer.own_state, with_schedulers=is_first_start)

    def label_again(self, step: int) -> None:
        """Metrics have come since the boundary after `step`, and the weights are as they were there."""
        with self.stalling():
            self.observer.end_step(step, None)
            self.report_metrics(wait=False)
            if self._meetings.has_new_best(step):
                self.position.set_line_end(0)
                self.core.save(step, None, Occasion(is_anew=True, is_foreseen=False))
            self.observer.begin_step()

    def _reach(
        self, event: events.StepDone | events.SaveRequested, metrics: Metrics, *, is_whole: bool, in_steps: bool
    ) -> None:
        self.will_train()
        if not self._size:
            self.join()
        if not self.is_joined:
            raise ValueError(
                f"This Checkpointer resumed or saved as one of {self._size} ranks, and the process group has changed "
                "since. Resume after init_process_group(), and save before destroy_process_group()."
            )
        self.core.emit(event)
        if is_step := isinstance(event, events.StepDone):
            self.position.refuse_going_back(event.step)
            self.handled = sys.exception()  # Not at a save by hand, which may be a handler's last act.
        self.position.reach(event.step, is_whole=is_whole)
        self.signals.set_idle(False)
        self.signals.take_up()
        self.core.tracker.at_boundary(is_between_steps=in_steps)
        self.among_others.at_boundary(event.step if is_step else None)
        self.observer.end_step(event.step, metrics)
        self.report_metrics(wait=False)
        for trainable in find(self.core.state, Trainable).values():
            trained_names(trainable)  # A parameter may train between two saves only.

    def _is_due_locally(self, step: int) -> Due:
        is_own_loop = self.position.is_own_loop and not self.among_others.is_in_steps
        circumstances = Circumstances(
            is_looking_back=self.position.is_looking_back(step),
            has_own_resume_points=is_own_loop and self.core.schedule.is_in_steps,
            is_out_of_step=self.among_others.is_out_of_step,
        )
        return self.core.tier.is_due(step, circumstances)

    def _agree(self, step: int, metrics: Metrics, driver: Driver, *, is_last: bool, is_due: bool) -> tuple[Facts, News]:
        is_due, (is_time, local) = is_due or self.core.schedule.is_due_at(step), self.among_others.wishes(step)
        is_looking_back, is_timer_asked_for = self.position.is_looking_back(step), not self.core.schedule.is_default
        own = News(signal=self.signals.received, stop=self.position.wants_stop, is_time=is_time)
        news = self._meetings.agree(step, metrics, own, is_due=is_due or is_last, local=local)
        news.signal = news.signal or self.among_others.stop_signal
        is_due_locally = local.by_step or news.save_locally
        self.among_others.decided(step, is_time=news.is_time, is_local=is_due_locally)
        if news.is_time and is_looking_back and not is_timer_asked_for:
            self.core.schedule.saving()
            self.warn(f"Step {step} is not saved, since the run has later steps. To go on from here, call save().")
        facts = Facts(
            may_roll_back=driver == "steps",
            is_last=is_last or news.stop,
            is_signalled=news.signal is not None,
            is_signal_asked_for=not self.signals.is_default,
            has_mistake=news.mistake is not None,
            is_due=is_due,
            is_wanted=news.save,
            is_time=news.is_time,
            is_timer_asked_for=is_timer_asked_for,
            is_due_locally=is_due_locally,
            is_looking_back=is_looking_back,
        )
        return facts, news

    def _rehearse(self, *, will_save: bool) -> None:
        """Raise now what the first save would raise, perhaps hours from now."""
        self.core.rehearse(has_trained=True)
        if will_save:
            self.core.check_location()
        self.core.warm(has_trained=True)  # The ranks may have turned out to hold different tensors.

    def _with_alarm(self, facts: Facts, alarm: Alarm | None) -> Facts:
        """Tell of an alarm that the ranks have agreed on, and add it to the facts."""
        if alarm is None or (guard := self.observer.guard) is None:
            return facts
        self.report_metrics(wait=True)
        self.core.emit(events.AlarmRaised(alarm.step, alarm.cause, guard.action, alarm.is_of_replicas))
        if guard.action == "warn":
            self.observer.set_alarm(None)
        return facts._replace(alarm=guard.action)

    def _act(self, action: Action, step: int, metrics: Metrics, news: News) -> PendingSave | None:
        mates = partial(self.among_others.saving_with_it, step, is_time=news.is_time)
        match action:
            case Action.SAVE_LOCALLY:
                return self.core.save_locally(step, metrics, self.among_others.mates_names())
            case Action.SAVE_UNASKED:
                occasion = Occasion(
                    is_scheduled=True, is_foreseen=False, is_unasked=True, gives_way=True, mates=mates()
                )
                return self.core.save(step, metrics, occasion)
            case Action.SAVE | Action.SAVE_UNFORESEEN:
                self.position.set_line_end(0)
                occasion = Occasion(is_scheduled=True, is_foreseen=action is Action.SAVE, mates=mates())
                return self.core.save(step, metrics, occasion)
            case Action.FINISH:
                self.position.set_stopped(True, late_signal=news.signal)
                return self.save_for_good(step, metrics)
            case Action.PREEMPT:
                return self.preempt(step, metrics, news.signal or "")
            case Action.EXIT:
                self._exit_unsaved(news.signal or "", "the run has later steps")
            case Action.SAVE_AND_RAISE:
                self.save_for_good(step, metrics)
                raise ValueError(f"{news.mistake} Step {step} is saved, and the job will go on from it.")
            case Action.ROLL_BACK:
                self._roll_back(news)
            case Action.RAISE_ALARM:
                self._raise_alarm(news)
        return None

    def _roll_back(self, news: News) -> None:
        assert news.alarm and self.observer.guard
        self._restoring.disown_suspects(news.alarm)
        self.core.emit(events.RestoreBegan("rollback"))
        self._restoring.roll_back(news.alarm, self.observer.guard.max_rollbacks)
        step = self._restored(None)
        self.position.set_stopped(False)  # What a stop was decided on has been undone.
        if news.signal:
            self.preempt(step, None, news.signal)

    def _raise_alarm(self, news: News) -> None:
        assert news.alarm and self.observer.guard
        self._restoring.disown_suspects(news.alarm)
        why = "A rollback needs the loop of steps(). Nothing was deleted."
        if self.observer.guard.action == "stop":
            why = (
                "The guard stopped training, and nothing was deleted. If it happens again right after a restart, go "
                "back further with resume(step=...)."
            )
        raise SpikeError(f"At step {news.alarm.step}, {news.alarm.cause}. {why}")

    def preempt(self, step: int, metrics: Metrics, signal_name: str) -> PendingSave:
        """Returns only if another Checkpointer has yet to save."""
        try:
            save = self.save_for_good(
                step,
                metrics,
                Occasion(
                    gives_way=self.signals.is_default,
                    is_last=True,
                    mates=self.among_others.mates_names(known_only=True),
                ),
            )
        except CheckpointError as error:
            if not error.gave_way:
                raise
            self._exit_unsaved(signal_name, "that would do harm")
        if not self.among_others.may_exit(step, signal_name):
            return save
        self.signals.all_dealt_with()
        self.core.emit(events.Stopping(step, signal_name, is_asked_for=not self.signals.is_default))
        raise Preempted(step)

    def _exit_unsaved(self, signal_name: str, why: str) -> NoReturn:
        """With the code that the signal would have given without Waypost."""
        self.signals.all_dealt_with()
        self.warn(f"Ending on {signal_name} with no last save, since {why}.")
        raise SystemExit(128 + signal.Signals.__members__.get(signal_name, signal.SIGTERM))

    def save_for_good(self, step: int, metrics: Metrics, occasion: Occasion | None = None) -> PendingSave:
        self.report_metrics(wait=True)
        self.position.set_line_end(0)
        save = self.core.save_for_good(step, metrics, occasion or Occasion())
        self.signals.no_rank_is_awaited()
        self.core.wait()
        return save

    def finish(self) -> None:
        """Training is done, perhaps already in a local checkpoint that this process only resumed from."""
        self.core.wait()
        if self.core.best and self.position.has_stepped and self.core.ranks.rank == 0:
            self.core.best.report_unseen()
        self.core.flush(state_is_at=self.position.whole_at)

    def report_metrics(self, *, wait: bool) -> None:
        for observed in self.observer.arrived(wait=wait):
            self.core.emit(observed)

    def warn(self, text: str) -> None:
        if self.core.ranks.rank == 0:
            log.warning("%s", text)
