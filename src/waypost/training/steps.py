"""The loop of `Checkpointer.steps()`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from waypost import events
from waypost.training.closing import Closing
from waypost.training.loop import Loop


class Steps:
    def __init__(self, loop: Loop, closing: Closing) -> None:
        self._loop, self._closing = loop, closing
        self._generator: object = None
        """Stands for the call that is under way."""

    @property
    def is_under_way(self) -> bool:
        return self._loop.among_others.is_in_steps

    def stop(self) -> None:
        self._loop.position.ask_to_stop()

    def up_to(self, total: int | None) -> Iterator[int]:
        loop, position = self._loop, self._loop.position
        with self.looping(total, lambda done: total is None or done < total) as check:
            while (done := position.completed or 0) < (
                math.inf if total is None else total
            ) and not position.has_stopped:
                position.begin_step(done + 1)
                restores = position.restores
                yield done + 1
                check()
                if position.restores == restores:  # Otherwise the body has gone back, with resume().
                    loop.between_steps(done + 1, None, "steps", is_last=done + 1 == total)

    @contextmanager
    def looping(self, total: int | None, has_work: Callable[[int], bool]) -> Iterator[Callable[[], None]]:
        """Around a loop: resume before it, and finish after it. The loop calls the result whenever it is back."""
        loop = self._loop
        self._closing.check_open()
        self._generator = this = object()

        def check() -> None:
            self._closing.check_open()
            if self._generator is not this:
                raise ValueError("steps() has been called again since this loop began. Go on with the new one.")

        try:
            self._begin(total, has_work)
            yield check
            self._end(loop.position.completed or 0)
        except GeneratorExit:
            if self._generator is this:
                self._closing.loop_was_left()
                loop.signals.set_idle(True)
            raise
        finally:
            if self._generator is this:
                loop.among_others.set_in_steps(False)
                loop.core.emit(events.Waiting())
                loop.core.emit(events.LoopLeft())
                if not self._closing.is_closed:
                    loop.core.tracker.pause()

    def _begin(self, total: int | None, is_work_left: Callable[[int], bool]) -> None:
        loop, position = self._loop, self._loop.position
        loop.core.tracker.begin_training()
        if (unfinished := position.unfinished) is not None:
            done = loop.resume(None, before=unfinished + 1)
            loop.warn(f"Step {unfinished} was cut short, so the state has gone back to the checkpoint of step {done}.")
        elif position.completed is None or position.is_torn or position.must_load:
            done = loop.resume(None, total=total)
        else:
            done = position.completed
            if total is not None and total <= done and position.has_stepped:  # Otherwise the resume has said so.
                loop.core.emit(events.NothingLeft(done, total))
        loop.signals.set_idle(False)
        late_signal, has_work = position.late_signal, is_work_left(done)
        position.set_stopped(False, late_signal=None if has_work else late_signal)
        if has_work:
            loop.will_train()
            if late_signal:
                with loop.stalling():
                    loop.preempt(done, None, late_signal)
            loop.core.emit(events.LoopBegan())
            loop.among_others.set_in_steps(True)

    def _end(self, done: int) -> None:
        loop = self._loop
        with loop.stalling():
            if done and not loop.core.holding(done, at_location=False):  # An earlier loop's last save broke off.
                loop.save_for_good(done, None)
            loop.finish()
        loop.core.emit(events.LoopEnded())
        loop.signals.set_idle(True)
        loop.signals.put_off()
