"""Acting between two steps. The ranks agree on the facts, `decide` names the action, and `Loop` carries it out."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from multiprocessing.util import Finalize

from waypost import events
from waypost.errors import Preempted, SpikeError
from waypost.recovery import identities
from waypost.recovery.tier.admission import Circumstances
from waypost.saving.pending import PendingSave
from waypost.state.markers import Trainable, trained_names
from waypost.state.small_values import plain_metrics
from waypost.state.survey import find
from waypost.training.core import Core
from waypost.training.decision import Action, Facts, decide
from waypost.training.guard import Alarm
from waypost.training.meeting import Meetings, News
from waypost.training.observer import Metrics, Observer
from waypost.training.position import Position
from waypost.training.restoring import Restoring
from waypost.training.shared_loops import OpenCheckpointer
from waypost.training.signals import StopSignals

log = logging.getLogger("waypost")


class Loop:
    """Call its methods on every rank, unless they say otherwise."""

    def __init__(
        self,
        core: Core,
        *,
        owner: object,
        position: Position,
        observer: Observer,
        restoring: Restoring,
        signals: StopSignals,
    ) -> None:
        """If `owner` is collected while the loop is open, or the process ends, the loop is abandoned."""
        self._core, self._position, self._observer = core, position, observer
        self._restoring, self._signals = restoring, signals
        self._meetings, self._among_others = Meetings(core, observer), OpenCheckpointer(core.ranks.group)
        self._size = 0
        """The number of ranks that it has joined."""
        self._generator: object = None
        """Stands for the call of `steps()` that is under way."""
        self._expects_close = self._owes_warning = self.is_closed = False
        # Unlike atexit, this runs before multiprocessing ends a loader's workers.
        self._finalizer = Finalize(owner, self._abandon, [getattr(sys, "last_value", None)], exitpriority=30)

    def _stalling(self) -> AbstractContextManager[None]:
        return self._core.events.stalling(is_outermost=True)

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError("This Checkpointer is closed. Make a new one.")

    # Starting

    def join(self) -> None:
        """Meet the other ranks, as the process group stands now."""
        self._size = self._core.ranks.size
        self._signals.joined(self._core.ranks.job().channel)

    def resume(self, step: int | None, *, before: int | None = None, total: int | None = None) -> int:
        core, position = self._core, self._position
        with self._stalling():
            failure, is_first = core.tier.settle(forgive=True), position.completed is None
            self.join()
            core.emit(events.RestoreBegan("resume", is_chosen=step is not None))
            if is_first and not (position.has_stepped or position.is_torn):
                core.tracker.start()
            core.tracker.begin_training()
            newer = self._among_others.newest_resumed_by_others() if is_first else ""
            source, report = self._restoring.resume(step, before=before, rngs_since=newer)
            core.count_on_from(source, is_restart=is_first)
            position.set_looking_back(step is not None)
            self._among_others.resumed(source.stored.record().created if source.stored else "")
            self._observer.begin_step()
            done = self._restored()
            core.emit(events.Resumed(report.step, report, total) if report else events.Started(0))
            core.warm()
            if failure:
                raise failure
            if source.stored is None:
                core.rehearse(has_trained=False)
        return done

    def start_afresh(self, step: int = 0) -> None:
        """For a framework that has nothing of this run to resume, is told not to, or is at `step` already."""
        self.join()
        self._core.tracker.start()
        self._core.tracker.begin_training()
        self._core.emit(events.RestoreBegan("resume"))
        self._restoring.loaded(0)
        self._among_others.resumed("")
        self._restored()
        self._core.emit(events.Started(step))
        self._core.warm()

    def _restored(self) -> int:
        assert self._position.completed is not None
        self._meetings.start_over()
        self._position.restored()
        self._core.tracker.look_again()
        self._core.emit(events.RestoreDone(self._position.completed))
        return self._position.completed

    # The loop of steps()

    @property
    def is_in_steps(self) -> bool:
        return self._among_others.is_in_steps

    def steps(self, total: int | None) -> Iterator[int]:
        position = self._position
        self.check_open()
        self._generator = this = object()
        try:
            done = self._begin_steps(total)
            while (total is None or done < total) and not position.has_stopped:
                self._among_others.set_in_steps(True)
                position.begin_step(done + 1)
                restores = position.restores
                yield done + 1
                self.check_open()
                if self._generator is not this:
                    raise ValueError("steps() has been called again since this loop began. Go on with the new one.")
                if position.restores == restores:  # Otherwise the body has gone back, with resume().
                    self.between_steps(done + 1, None, in_steps=True, is_last=done + 1 == total)
                assert position.completed is not None
                done = position.completed
            self._end_steps(done)
        except GeneratorExit:
            if self._generator is this:
                self._warn_of_unsaved_steps()
                self._signals.set_idle(True)
            raise
        finally:
            if self._generator is this:
                self._among_others.set_in_steps(False)
                self._core.emit(events.Waiting())
                if not self.is_closed:
                    self._core.tracker.pause()

    def _begin_steps(self, total: int | None) -> int:
        position = self._position
        self._core.tracker.begin_training()
        if (unfinished := position.unfinished) is not None:
            done = self.resume(None, before=unfinished + 1)
            self._warn(f"Step {unfinished} was cut short, so the state has gone back to the checkpoint of step {done}.")
        elif position.completed is None or position.is_torn:
            done = self.resume(None, total=total)
        else:
            done = position.completed
            if total is not None and total <= done and position.has_stepped:  # Otherwise the resume has said so.
                self._core.emit(events.NothingLeft(done, total))
        if total is None or done < total:
            self._will_train()
            self._core.emit(events.LoopBegan())
        self._signals.set_idle(False)
        position.set_stopped(False)
        return done

    def _end_steps(self, done: int) -> None:
        with self._stalling():
            if done and not self._core.holding(done, at_location=False):  # An earlier loop's last save broke off.
                self._save_for_good(done, None)
            self._finish()
        self._core.emit(events.LoopEnded())
        self._signals.set_idle(True)
        self._signals.dealt_with()

    def stop(self) -> None:
        """Any ranks may call this."""
        self._position.ask_to_stop()

    def observe(self, metrics: Metrics) -> None:
        """Any ranks may call this."""
        self._observer.observe(metrics or {})

    def stops_on(self, number: int) -> bool:
        return number in self._signals.signals

    # Between two steps

    def maybe_save(self, step: int, metrics: Metrics) -> PendingSave | None:
        if self.is_in_steps:  # The loop is about to do this itself, and may roll back, which this call could not.
            self.observe(plain_metrics(metrics))
            return None
        return self.between_steps(step, metrics, in_steps=False, is_last=False)

    def save_by_hand(self, step: int, metrics: Metrics, *, in_a_step: bool, anew: bool = False) -> PendingSave:
        """Outside a step, the save is a boundary too: a loop that never calls `maybe_save` has no other."""
        with self._stalling():
            self._reach(events.SaveRequested(step), metrics, is_whole=not in_a_step, in_steps=False)
            try:
                self._position.set_looking_back(False)
                save = self._core.save(step, metrics, anew=anew)
                received = self._signals.received or self._among_others.stop_signal
                if not in_a_step and self._meetings.must_stop_at_save(step, wanted=received is not None):
                    self._preempt(step, metrics, received or "another rank's signal")
                self._core.emit(events.StepSettled(step))
                return save
            finally:
                if not in_a_step:
                    self._observer.begin_step()

    def between_steps(self, step: int, metrics: Metrics, *, in_steps: bool, is_last: bool) -> PendingSave | None:
        core, position = self._core, self._position
        with self._stalling():
            self._reach(events.StepDone(step), metrics, is_whole=True, in_steps=in_steps)
            if is_first := position.step_made():
                core.warm()  # The optimizers have their state now.
            core.tier.catch_up()
            is_due = core.schedule.is_due_at(step)
            local = core.tier.is_due(step, Circumstances(self._among_others.shares_its_loop, position.is_looking_back))
            own = News(signal=self._signals.received, stop=position.wants_stop)
            news = self._meetings.agree(step, metrics, own, is_due=is_due or is_last, local=local)
            news.signal = news.signal or self._among_others.stop_signal
            facts = Facts(
                may_roll_back=in_steps,
                is_last=is_last or news.stop,
                is_signalled=news.signal is not None,
                has_mistake=news.mistake is not None,
                is_due=is_due,
                is_wanted=news.save,
                is_due_locally=local.by_step or news.save_locally,
            )
            try:
                action = decide(self._with_alarm(facts, news.alarm))
                if is_first and action in (Action.GO_ON, Action.SAVE_LOCALLY):
                    core.rehearse(has_trained=True)
                    core.warm()  # The ranks may have turned out to hold different tensors.
                save = self._act(action, step, metrics, news)
                # All ranks have just learned the same of their replicas, and no later step will act on that.
                if action is Action.FINISH and (alarm := self._observer.alarm(wait=True)) and alarm.is_of_replicas:
                    news.alarm = alarm
                    if (action := decide(self._with_alarm(facts, alarm))) is not Action.FINISH:
                        save = self._act(action, step, metrics, news)
            finally:
                self._observer.begin_step()
            core.emit(events.StepSettled(step if position.completed is None else position.completed))
        return save

    def _will_train(self) -> None:
        """The script is about to train, or has just done so."""

    def _reach(
        self, event: events.StepDone | events.SaveRequested, metrics: Metrics, *, is_whole: bool, in_steps: bool
    ) -> None:
        self._will_train()
        if not self._size:
            self.join()
        if self._core.ranks.size != self._size:
            raise ValueError(
                f"This Checkpointer resumed or saved as one of {self._size} ranks, and the process group has changed "
                "since. Resume after init_process_group(), and save before destroy_process_group()."
            )
        self._core.emit(event)
        self._position.reach(event.step, is_whole=is_whole)
        self._signals.set_idle(False)
        self._core.tracker.at_boundary(is_between_steps=in_steps)
        self._among_others.at_boundary()
        self._observer.end_step(event.step, metrics)
        self._report_metrics(wait=False)
        for trainable in find(self._core.state, Trainable).values():
            trained_names(trainable)  # A parameter may train between two saves only.

    def _with_alarm(self, facts: Facts, alarm: Alarm | None) -> Facts:
        """Tell of an alarm that the ranks have agreed on, and add it to the facts."""
        if alarm is None or (guard := self._observer.guard) is None:
            return facts
        self._report_metrics(wait=True)
        self._core.emit(events.AlarmRaised(alarm.step, alarm.cause, guard.action, alarm.is_of_replicas))
        if guard.action == "warn":
            self._observer.set_alarm(None)
        return facts._replace(alarm=guard.action)

    def _act(self, action: Action, step: int, metrics: Metrics, news: News) -> PendingSave | None:
        match action:
            case Action.SAVE_LOCALLY:
                return self._core.save_locally(step, metrics)
            case Action.SAVE | Action.SAVE_UNFORESEEN:
                self._position.set_looking_back(False)
                return self._core.save(step, metrics, scheduled=True, is_foreseen=action is Action.SAVE)
            case Action.FINISH:
                self._position.set_stopped(True)
                return self._save_for_good(step, metrics)
            case Action.PREEMPT:
                return self._preempt(step, metrics, news.signal or "")
            case Action.SAVE_AND_RAISE:
                self._save_for_good(step, metrics)
                raise ValueError(f"{news.mistake} Step {step} is saved, and the job will go on from it.")
            case Action.ROLL_BACK:
                self._roll_back(news)
            case Action.RAISE_ALARM:
                self._raise_alarm(news)
        return None

    def _roll_back(self, news: News) -> None:
        assert news.alarm and self._observer.guard
        self._restoring.disown_suspects(news.alarm)
        self._core.emit(events.RestoreBegan("rollback"))
        self._restoring.roll_back(news.alarm, self._observer.guard.max_rollbacks)
        step = self._restored()
        self._position.set_stopped(False)  # What a stop was decided on has been undone.
        if news.signal:
            self._preempt(step, None, news.signal)

    def _raise_alarm(self, news: News) -> None:
        assert news.alarm and self._observer.guard
        self._restoring.disown_suspects(news.alarm)
        why = "A rollback needs the loop of steps(). Nothing was deleted."
        if self._observer.guard.action == "stop":
            why = (
                "The guard stopped training, and nothing was deleted. If it happens again right after a restart, go "
                "back further with resume(step=...)."
            )
        raise SpikeError(f"At step {news.alarm.step}, {news.alarm.cause}. {why}")

    def _preempt(self, step: int, metrics: Metrics, signal_name: str) -> PendingSave:
        """Returns only if another Checkpointer has yet to save."""
        save = self._save_for_good(step, metrics, despite_earlier=True)
        if not self._among_others.may_exit(step, signal_name):
            return save
        self._signals.all_dealt_with()
        self._core.emit(events.Stopping(step, signal_name, is_asked_for=not self._signals.is_default))
        raise Preempted(step)

    def _save_for_good(self, step: int, metrics: Metrics, *, despite_earlier: bool = False) -> PendingSave:
        self._report_metrics(wait=True)
        self._position.set_looking_back(False)
        save = self._core.save_for_good(step, metrics, despite_earlier=despite_earlier)
        self._signals.dealt_with()  # From here on, a rank that exits is no sign of a crash.
        self._core.wait()
        return save

    def _report_metrics(self, *, wait: bool) -> None:
        for observed in self._observer.arrived(wait=wait):
            self._core.emit(observed)

    # Ending

    def _warn_of_unsaved_steps(self) -> None:
        """For a loop that has been left. Inside `with` that waits, since only its end tells a break from an error."""
        if self._expects_close:
            self._owes_warning = True
        elif text := self._position.left(self._core.last_saved_step()):
            self._warn(text)

    def _warn(self, text: str) -> None:
        if self._core.ranks.rank == 0:
            log.warning("%s", text)

    def _finish(self) -> None:
        """Training is done, perhaps already in a local checkpoint that this process only resumed from."""
        self._core.wait()
        if self._core.best and self._position.has_stepped and self._core.ranks.rank == 0:
            self._core.best.report_unseen()
        self._core.flush(state_is_at=self._position.whole_at)

    def expect_close(self) -> None:
        """`close` is now certain to be called, as inside `with`."""
        self._expects_close = True
        self._core.tier.expect_close()

    def end_training(self) -> None:
        """For a framework, which has saved all that it means to."""
        self._core.give_up_unsaved()
        self._signals.set_idle(True)

    def close_quietly(self) -> None:
        """For a framework: no word of unsaved steps, and a signal that came too late is the framework's affair."""
        self._position.left(None)
        self._signals.dealt_with()
        self.close()

    def close(self) -> None:
        """While an exception is on its way, the tier is kept for a restart."""
        error, was_open, self.is_closed = sys.exception(), not self.is_closed, True
        failure = None if isinstance(error, Preempted) else error
        try:
            try:
                if was_open and failure is None:
                    self._end_well()
                else:
                    self._report_metrics(wait=False)
            except BaseException as raised:
                failure = raised
                raise
            finally:
                self._core.close(failure)
        finally:
            self._let_go(sys.exception() if was_open else None)
            if was_open:
                self._core.tracker.pause()
        if was_open and error is None:
            identities.remember(self._core.url, None)
            self._signals.pass_on()

    def _end_well(self) -> None:
        self._core.wait()
        self._expects_close = False
        self._report_metrics(wait=True)
        if self._position.unfinished is None or self._owes_warning:
            self._warn_of_unsaved_steps()
        # Without its process group, as after destroy_process_group(), a rank must not upload alone.
        if self._core.tier.has_saved and self._size == self._core.ranks.size:
            self._finish()

    def _abandon(self, error_before: BaseException | None) -> None:
        """In place of a `close` that never came. What ended the script is then the error that Python last printed."""
        unhandled = getattr(sys, "last_value", None)
        self._let_go(None if unhandled is error_before else unhandled, is_abandoned=True)

    def _let_go(self, error: BaseException | None, *, is_abandoned: bool = False) -> None:
        try:
            # First, or a signal's echo would kill the journal's last write.
            self._core.emit(events.Closed(error, is_abandoned))
        finally:
            self._finalizer.cancel()
            self._signals.release()
            self._among_others.close()
            self._core.tracker.close()
