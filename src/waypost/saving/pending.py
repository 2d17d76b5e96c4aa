"""A save that may still be running."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable

from waypost.errors import CheckpointError
from waypost.loading.checkpoint import Checkpoint
from waypost.parallel import Latch, Task
from waypost.saving.snapshot import settle_overlaps


class PendingSave:
    """One save, as `Checkpointer.save` returns it. It holds no tensors.

    `stall_seconds` is how long the call held up training, its wait for the save before included, and with `overlap`
    the optimizer's wait too. Once the save is done, `write_seconds` is how long it took from the call's return to the
    commit, and `size_bytes` what all ranks wrote; until then they are None.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.stall_seconds = 0.0
        self.write_seconds: float | None = None
        self.size_bytes: int | None = None
        self._task: Task | None = None
        self._ended = Latch()
        self._checkpoint: Checkpoint | None = None
        self._error: BaseException | None = None
        self._raised = False

    def done(self) -> bool:
        """Whether the save has ended, well or badly. Never blocks."""
        if self._task:
            self._task.start()
        return self._ended.is_set

    def wait(self) -> Checkpoint:
        """Return the checkpoint once it is durable, or raise why it is not. Any rank may call this alone."""
        settle_overlaps()
        if not self.done():
            self._ended.wait()
        if self._error is not None:
            self._raised = True
            raise self._error
        assert self._checkpoint is not None
        return self._checkpoint

    def __repr__(self) -> str:
        status = "running" if not self.done() else "failed" if self._error else "saved"
        return f"<PendingSave step={self.step} {status}>"


def end(pending: PendingSave, outcome: Checkpoint | BaseException) -> None:
    if isinstance(outcome, BaseException):
        cause: BaseException | None = outcome
        while cause is not None:  # The frames' variables would keep the snapshot alive.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        pending._error = outcome
    else:
        pending._checkpoint = outcome
    pending._ended.set()


def has_failed(pending: PendingSave) -> bool:
    return pending.done() and pending._error is not None


def hand_over(pending: PendingSave) -> None:
    """Another save will raise this one's error as its own."""
    pending._raised = True


def take_error(pending: PendingSave) -> BaseException | None:
    """The error of a save that has ended, unless it has been raised before."""
    error, pending._raised = None if pending._raised else pending._error, True
    return error


def explain(error: BaseException, step: int, last_good: int | None) -> None:
    """Have a save's error say what became of the step, and what is still safe."""
    if isinstance(error, CheckpointError):
        outcome = "may not have been" if error.may_have_committed else "was not"
        safe = "" if last_good is None else f" Step {last_good} is intact."
        error.args = (f"Step {step} {outcome} saved: {error}{safe}",)


_writing: weakref.WeakKeyDictionary[Task, str] = weakref.WeakKeyDictionary()


class Background:
    """One save at a time, on a thread of its own."""

    def __init__(self) -> None:
        self.last: PendingSave | None = None
        """The last save, or what stands for the checkpoint that was resumed."""
        self.last_good: int | None = None
        """The newest step that is known to be whole in the run."""

    @property
    def busy(self) -> bool:
        return self.last is not None and self.last._task is not None and self.last._task.is_running

    def join(self) -> None:
        """Wait until the last save has ended and tidied up."""
        settle_overlaps()
        if self.last and self.last._task:
            self.last._task.wait()

    def resumed(self, checkpoint: Checkpoint | None) -> None:
        save = None
        if checkpoint:
            end(save := PendingSave(checkpoint.step), checkpoint)
            self.last_good = checkpoint.step
        self.last = save

    def _launch(self, save: PendingSave, name: str, url: str, work: Callable[[], None]) -> None:
        # Not a daemon: a script that ends right after save() still gets its checkpoint.
        task = save._task = Task(name, work)
        # This one assignment hands over the snapshot. Before it the save never runs, and after it the save does.
        self.last = save
        _writing[task] = url
        task.start()


def await_writes(url: str) -> None:
    """Wait for this process's saves into the run at `url`, so that what follows sees them."""
    settle_overlaps()  # Those into other runs too: a load writes to tensors behind torch's back.
    for task, target in list(_writing.items()):
        if target == url:
            task.wait()
