"""How a job's hold on its run ends: by `close()`, after an error, or with no word at all."""

from __future__ import annotations

import sys
from multiprocessing.util import Finalize

from waypost import events
from waypost.errors import Preempted
from waypost.recovery import identities
from waypost.training.loop import Loop


class Closing:
    def __init__(self, loop: Loop, owner: object) -> None:
        """If `owner` is collected while the loop is open, or the process ends, the loop is abandoned."""
        self._loop, self._core = loop, loop.core
        self.is_closed = self._is_expected = self._owes_warning = False
        # Unlike atexit, this runs before multiprocessing ends a loader's workers.
        self._finalizer = Finalize(owner, self._abandon, [getattr(sys, "last_value", None)], exitpriority=30)

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError("This Checkpointer is closed. Make a new one.")

    def expect(self) -> None:
        """`close` is now certain to be called, as inside `with`."""
        self._is_expected = True
        if self._core.tier.expect_close():
            self._loop.signals.secure_with(self._secure)

    def _secure(self, why: str) -> None:
        self._loop.among_others.level_snapshots()
        self._core.tier.secure(why)

    def loop_was_left(self) -> None:
        """Inside `with` the warning waits, since only the block's end tells a break from an error."""
        if self._is_expected:
            self._owes_warning = True
        elif text := self._loop.position.left(self._core.last_saved_step()):
            self._loop.warn(text)

    def end_training(self) -> None:
        """For a framework, which has saved all that it means to."""
        self._core.give_up_unsaved()
        self._core.emit(events.LoopLeft())
        self._loop.signals.set_idle(True)

    def error_on_its_way(self) -> BaseException | None:
        """For a `close()` that is not told. Training may have gone on inside a handler."""
        return None if (error := sys.exception()) is self._loop.handled else error

    def close_quietly(self, error: BaseException | None) -> None:
        """For a framework: no word of unsaved steps, and a signal that came too late is the framework's affair."""
        self._loop.position.left(None)
        self._loop.signals.dealt_with()
        self.close(error or self.error_on_its_way())

    def close(self, error: BaseException | None) -> None:
        """After an `error`, the tier is kept for a restart."""
        was_open, self.is_closed, ending = not self.is_closed, True, error
        try:
            try:
                self._loop.among_others.level_snapshots()
                if was_open and isinstance(error, Preempted | None):
                    self._end_well()
                else:
                    self._loop.report_metrics(wait=False)
            except BaseException as raised:
                ending = raised
                raise
            finally:
                self._core.close(None if isinstance(ending, Preempted) else ending)
        except BaseException as raised:
            ending = raised
            raise
        finally:
            self._let_go(ending if was_open else None)
            if was_open:
                self._core.tracker.pause()
        if was_open and error is None:
            identities.remember(self._core.url, None)
            self._loop.signals.pass_on()

    def _end_well(self) -> None:
        loop, self._is_expected = self._loop, False
        self._core.wait()
        loop.report_metrics(wait=True)
        self._core.tier.secure("the loop has been left")
        if loop.position.unfinished is None or self._owes_warning:
            self.loop_was_left()
        if self._core.tier.has_saved and loop.is_joined:  # Without its process group, a rank must not upload alone.
            loop.finish()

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
            self._loop.signals.release()
            self._loop.among_others.close()
            self._core.tracker.close()
