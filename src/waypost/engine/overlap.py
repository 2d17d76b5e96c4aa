"""The part of a snapshot that is copied while forward and backward run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from waypost.errors import CheckpointError

# torch counts an in-place change only when it is complete. So the counts are read on the training thread, where none
# is under way, or, if that thread does not come by, this long after the copy.
_GRACE_S = 1.0

_unsettled: list[Overlap] = []
os.register_at_fork(after_in_child=_unsettled.clear)


class Overlap:
    """Made on the training thread. The save's thread calls `copy` first of all, and `confirm` before the commit."""

    def __init__(self, copy: Callable[[], None], changed: Callable[[], list[str]]) -> None:
        """`changed` gives the keys of the tensors that are not what they were when the save began."""
        self._copy: Callable[[], None] | None = copy
        self._find_changed: Callable[[], list[str]] | None = changed
        self._changed: list[str] = []
        self._trainer = threading.current_thread()
        self._copied, self._judged, self._judging = threading.Event(), threading.Event(), threading.Lock()
        self._copied_at = 0.0
        self._held_up_at: float | None = None

    def hold_steps(self) -> None:
        """Call once the save's thread runs: from here on, an optimizer's step waits for it."""
        _unsettled.append(self)

    def copy(self) -> float:
        """Returns for how long an optimizer's step was kept waiting."""
        assert self._copy is not None
        try:
            self._copy()
        finally:
            self._copy, self._copied_at, held_up_at = None, time.monotonic(), self._held_up_at
            self._copied.set()
        return 0.0 if held_up_at is None else max(0.0, self._copied_at - held_up_at)

    def confirm(self) -> None:
        self._judged.wait(self._copied_at + _GRACE_S - time.monotonic())
        self._judge()
        if self._changed:
            more = f" and {len(self._changed) - 1} more" if len(self._changed) > 1 else ""
            raise CheckpointError(
                f"{self._changed[0]}{more} changed before the next optimizer step, which overlap=True does not "
                "allow. Call wait() before you change parameters or optimizer state yourself, or turn overlap off."
            )

    def _judge(self) -> None:
        with self._judging:
            if self._find_changed is not None:
                self._changed, self._find_changed = self._find_changed(), None
                self._judged.set()

    def _settle(self) -> None:
        self._copied.wait()
        self._judge()
        _unsettled[:] = [other for other in _unsettled if other is not self]


def before_step(*_: object) -> None:
    """The hook of every optimizer in the process, on whichever thread it steps."""
    for overlap in _unsettled.copy():
        overlap._held_up_at = overlap._held_up_at or time.monotonic()
        overlap._settle()


def settle() -> None:
    """Finish the copies of the saves that this thread began, so that it may change the state, or wait for them."""
    for overlap in _unsettled.copy():
        if overlap._trainer is threading.current_thread():
            overlap._settle()
