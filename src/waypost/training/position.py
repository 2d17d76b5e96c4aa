"""Where a job stands among its steps, and whether its state can be trusted to stand there."""

from __future__ import annotations

from typing import Any

from waypost.errors import AlreadyExistsError, CheckpointError, NotFoundError


class Position:
    def __init__(self) -> None:
        self.completed: int | None = None
        """The step that `steps()` goes on from; None until something is resumed."""
        self.unfinished: int | None = None
        """The step that `steps()` has handed out, until the loop comes back for the next."""
        self.is_torn = False
        """A load has begun to overwrite the state, and has not ended."""
        self.restores = 0
        self.has_stepped = False
        self.is_own_loop = True
        """Whether the steps come from the script's calls of `maybe_save`."""
        self._resumed = self._line_ends_at = 0
        """The step that was last loaded, and the last step that a save would cut off the run's line."""
        self.wants_stop = self.has_stopped = False
        """This rank's script has called `stop()`; and all ranks have saved the loop's last step."""
        self.late_signal: str | None = None
        """All ranks heard of it at that last step. The next loop must not begin."""
        self._reported: int | None = None
        self.stored_place: Any = None
        """What the last load had of the loop over epochs."""
        self.is_of_a_fork = self.must_load = False
        """That load was of another run; and the script has changed the state since its loop was stopped."""

    @property
    def whole_at(self) -> int | None:
        """The step at which the state stands, unless a step is under way."""
        return self.completed if self.unfinished is None else None

    def begin_step(self, step: int) -> None:
        self.unfinished = step

    def refuse_going_back(self, step: int) -> None:
        if step < self._resumed:
            raise AlreadyExistsError(
                f"The job has resumed step {self._resumed}, and now reports step {step}, so it would make some updates "
                "twice. Nothing was saved. Count on from the step that resume() returns."
            )

    def is_looking_back(self, step: int) -> bool:
        return step < self._line_ends_at

    def step_made(self, *, is_own_loop: bool) -> bool:
        """Returns whether it was this process's first."""
        self.is_own_loop = is_own_loop
        is_first, self.has_stepped = not self.has_stepped, True
        return is_first

    def ask_to_stop(self) -> None:
        self.wants_stop = True

    def set_stopped(self, has_stopped: bool, *, late_signal: str | None = None) -> None:
        self.wants_stop, self.has_stopped, self.late_signal = False, has_stopped, late_signal

    def set_line_end(self, step: int) -> None:
        """After a resume of a named step, the run's last. After a save that the script has asked for, 0."""
        self._line_ends_at = step

    def overwriting(self) -> None:
        self.is_torn = True

    def load_before_going_on(self) -> None:
        self.must_load = True

    def loaded(self, step: int, place: Any, *, is_of_a_fork: bool) -> None:
        self.completed = self._resumed = step
        self.stored_place, self.is_of_a_fork, self.must_load = place, is_of_a_fork, False
        self.restores += 1

    def restored(self) -> None:
        """All that follows a load is done too."""
        self.unfinished, self.is_torn, self._reported = None, False, None

    def reach(self, step: int, *, is_whole: bool) -> None:
        """`is_whole`: the caller says that the state stands between two steps."""
        if self.is_torn:
            raise CheckpointError(
                f"Step {step} was not saved, because a load failed or was interrupted, and has left the state partly "
                "overwritten. The run is unchanged. Call resume() or steps() again first."
            )
        if self.completed is not None:
            self.completed = step
        if is_whole:
            self.unfinished = None
        self._reported = step

    def nowhere_to_go_back(self) -> NotFoundError:
        assert self.unfinished is not None
        return NotFoundError(
            f"Step {self.unfinished} was cut short, and there is no checkpoint to go back to. Build the state and "
            f"the Checkpointer anew. Or, if the state is whole, call save({self.unfinished}) where that step's "
            f"update was made, or save({self.unfinished - 1}) where it was not. To leave a loop, use stop()."
        )

    def left(self, saved: int | None) -> str | None:
        """What to say of a loop that has been left, if `saved` is not its last step."""
        step, self._reported = self.unfinished or self._reported, None
        if step is None or (count := step - (saved or 0)) <= 0:
            return None
        last = "there is no checkpoint" if saved is None else f"the last checkpoint is of step {saved}"
        remedy = "stop() instead of break" if self.unfinished else "save() before close()"
        return (
            f"The loop was left at step {step}, with {count} step{'s' * (count > 1)} unsaved: {last}. "
            f"To end early with a save, call {remedy}."
        )
