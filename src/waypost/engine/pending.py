"""A save that may still be running."""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from collections.abc import Callable

from waypost.engine import overlap
from waypost.engine.checkpoint import Checkpoint


class PendingSave:
    """One save, as `Checkpointer.save` returns it. It holds no tensors.

    `stall_seconds` is how long the call held up training, and with `overlap` the optimizer's wait too. Once the
    save is done, `write_seconds` is how long it took from the call's return to the commit, and `size_bytes` what
    all ranks wrote; until then they are None.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.stall_seconds = 0.0
        self.write_seconds: float | None = None
        self.size_bytes: int | None = None
        self._ended = threading.Event()
        self._checkpoint: Checkpoint | None = None
        self._error: BaseException | None = None
        self._raised = False

    def done(self) -> bool:
        """Whether the save has ended, well or badly. Never blocks."""
        return self._ended.is_set()

    def wait(self) -> Checkpoint:
        """Return the checkpoint once it is durable, or raise why it is not. Any rank may call this alone."""
        overlap.settle()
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
    """Wait, and return the save's error unless it has been raised before."""
    pending._ended.wait()
    error, pending._raised = None if pending._raised else pending._error, True
    return error


_writing: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_writing.clear)


class Background:
    """One save at a time, on a thread of its own."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self.last_good: int | None = None
        """The newest step that is known to be whole in the run."""

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        """Wait until the last save has ended and tidied up."""
        overlap.settle()
        if self._thread is not None:
            self._thread.join()

    def _launch(self, name: str, url: str, work: Callable[..., None], *arguments: object) -> None:
        # Not a daemon: a script that ends right after save() still gets its checkpoint.
        self._thread = threading.Thread(target=work, args=arguments, name=name, daemon=False)
        _writing[self._thread] = url
        self._thread.start()


def await_writes(url: str) -> None:
    """Wait for this process's saves into the run at `url`, so that what follows sees them."""
    overlap.settle()  # Those into other runs too: a load writes to tensors behind torch's back.
    for thread, target in list(_writing.items()):
        if target == url and thread.is_alive():
            thread.join()
