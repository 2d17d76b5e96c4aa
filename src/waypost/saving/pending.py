"""Saves that may still be running: the handle that users get, and the thread behind it."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from waypost.cluster.channel import Operation
from waypost.errors import AlreadyExistsError, CheckpointError, SupersededError
from waypost.event_stream import EventStream
from waypost.events import Event, SaveFailed
from waypost.loading.checkpoint import Checkpoint
from waypost.parallel import Latch, Task
from waypost.run.stored import Stored
from waypost.saving.overlap import settle_overlaps

T = TypeVar("T")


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
        self._waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    def done(self) -> bool:
        """Whether the save has ended, well or badly. Never blocks."""
        if self._task:
            self._task.start()
        return self._ended.is_set

    def wait(self) -> Checkpoint:
        """Return the checkpoint once it is durable, or raise why it is not. Any rank may call this alone."""
        await_end(self)
        if self._error is not None:
            self._raised = True
            raise self._error
        assert self._checkpoint is not None
        return self._checkpoint

    def __repr__(self) -> str:
        status = "running" if not self.done() else "failed" if self._error else "saved"
        return f"<PendingSave step={self.step} {status}>"


def await_end(pending: PendingSave) -> None:
    """Its error is left for whoever asks next."""
    with pending._waiting():
        settle_overlaps()
        if not pending.done():
            pending._ended.wait()


def end(pending: PendingSave, outcome: Checkpoint | BaseException) -> None:
    if isinstance(outcome, BaseException):
        cause: BaseException | None = outcome
        while cause is not None:  # The frames' variables would keep the payload alive.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        pending._error = outcome
    else:
        pending._checkpoint = outcome
    pending._ended.set()


def finished(checkpoint: Checkpoint) -> PendingSave:
    """What stands for the save of a checkpoint that exists already."""
    end(save := PendingSave(checkpoint.step), checkpoint)
    return save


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
        safe = "" if last_good is None or isinstance(error, SupersededError) else f" Step {last_good} is intact."
        error.args = (f"Step {step} {outcome} saved: {error}{safe}",)
        lacks_a_group = os.environ.get("WORLD_SIZE", "1") != "1" and not dist.is_initialized()
        if lacks_a_group and isinstance(error, SupersededError | AlreadyExistsError):
            error.args = (f"{error} Without a process group each rank is a job, so call init_process_group() first.",)


_writing: weakref.WeakKeyDictionary[Task, str] = weakref.WeakKeyDictionary()


class SaveOutcome(NamedTuple):
    """Of a save that has been committed."""

    stored: Stored
    event: Event | None
    tidy: Callable[[], None] = lambda: None
    """What is left to do once those who wait have been let go."""


def retrying(
    operation: Operation, work: Callable[[Operation], T], recover: Callable[[Operation, CheckpointError], bool]
) -> tuple[T, Operation]:
    """Repeat `work` for as long as `recover` says so of the error that all ranks agreed on.

    Each failure ends an operation, so this also returns the one that did not fail.
    """
    while True:
        try:
            return work(operation), operation
        except CheckpointError:
            failure, operation = operation.failure, operation.sequel()
            if not (failure and recover(operation, failure.error())):
                raise


class Background:
    """One save at a time, on a thread of its own."""

    def __init__(self, events: EventStream, *, is_blocking: bool = False) -> None:
        self._events, self._is_blocking = events, is_blocking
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
        if checkpoint:
            self.last_good = checkpoint.step
        self.last = finished(checkpoint) if checkpoint else None

    def _start(self, save: PendingSave, name: str, work: Callable[[], SaveOutcome | BaseException]) -> PendingSave:
        """`work` raises its own error, and returns one that has been reported already."""
        if self._is_blocking:
            self._run(save, work)
            return save
        save._waiting = self._events.stalling
        # Not a daemon: a script that ends right after save() still gets its checkpoint.
        task = save._task = Task(name, partial(self._run, save, work))
        # This one assignment hands over the payload. Before it the save never runs, and after it the save does.
        self.last = save
        _writing[task] = self._events.run
        task.start()
        return save

    def _run(self, save: PendingSave, work: Callable[[], SaveOutcome | BaseException]) -> None:
        try:
            outcome = work()
        except BaseException as error:
            explain(outcome := error, save.step, self.last_good)
            if not self._is_blocking:
                self._events.emit(SaveFailed(save.step, str(error)))
        if isinstance(outcome, BaseException):
            end(save, outcome)
            return
        self.last_good = save.step
        try:
            if outcome.event:
                self._events.emit(outcome.event)
        finally:
            end(save, Checkpoint(outcome.stored))
        outcome.tidy()


def await_writes(url: str) -> None:
    """Wait for this process's saves into the run at `url`, so that what follows sees them."""
    settle_overlaps()  # Those into other runs too: a load writes to tensors behind torch's back.
    for task, target in list(_writing.items()):
        if target == url:
            task.wait()
