"""Where a job stands among its steps, and whether its state can be trusted to stand there."""

from __future__ import annotations

from waypost.errors import CheckpointError, NotFoundError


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
        self.is_looking_back = False
        """The script has resumed a step by name, and has not saved since."""
        self.wants_stop = self.has_stopped = False
        """This rank's script has called `stop()`; and all ranks have saved the loop's last step."""
        self._reported: int | None = None

    @property
    def whole_at(self) -> int | None:
        """The step at which the state stands, unless a step is under way."""
        return self.completed if self.unfinished is None else None

    def begin_step(self, step: int) -> None:
        self.unfinished = step

    def step_made(self) -> bool:
        """Returns whether it was this process's first."""
        is_first, self.has_stepped = not self.has_stepped, True
        return is_first

    def ask_to_stop(self) -> None:
        self.wants_stop = True

    def set_stopped(self, has_stopped: bool) -> None:
        self.wants_stop, self.has_stopped = False, has_stopped

    def set_looking_back(self, is_looking_back: bool) -> None:
        self.is_looking_back = is_looking_back

    def overwriting(self) -> None:
        self.is_torn = True

    def loaded(self, step: int) -> None:
        self.completed = step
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
