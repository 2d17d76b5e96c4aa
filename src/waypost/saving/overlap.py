"""With `overlap`: a copy that runs beside training, and for which an optimizer's step waits."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from waypost.errors import CheckpointError
from waypost.parallel import Latch, Task

WhatOverlaps: TypeAlias = bool | Literal["snapshots"]
"""With "snapshots", only a GPU's tensors are copied beside training, and only for a dispensable snapshot."""

# torch counts an in-place change only when it is complete. So the counts are read on the training thread, where none
# is under way, or, if that thread does not come by, this long after the copy.
_GRACE_S = 1.0

_unsettled: list[Overlap] = []
os.register_at_fork(after_in_child=_unsettled.clear)


class OverlapChecks(NamedTuple):
    """Over the tensors whose copy waits."""

    changed: Callable[[], list[str]] | None
    """The keys of those on the CPU that torch has counted a change to. A GPU's digests need no such help."""
    miscopied: Callable[[], list[str]]
    """Once the copy is made, the keys of those that it does not hold as they were."""
    at_step: Callable[[], None]


class Overlap:
    """Made on the training thread. Whoever stores the payload calls `copy` first, and `confirm` before the commit.

    From the moment that it is made, an optimizer's step waits for the copy.
    """

    def __init__(self, copy: Callable[[], None], watch: OverlapChecks) -> None:
        self._copying = Task("waypost-copy", lambda: self._timed(copy))
        self._error: BaseException | None = None
        self._find_changed: Callable[[], list[str]] | None = watch.changed
        self._find_miscopied, self._at_step = [watch.miscopied], [watch.at_step]
        """Each is called once, and then lets go of its tensors."""
        self._miscopied: list[str] = []
        self._verdicts: list[list[str]] = [] if watch.changed else [[]]
        """Both threads may look for changes. The first to finish counts."""
        self._trainer = threading.current_thread()
        self._judged, self._turn = Latch(), threading.Lock()
        self._copied_at = 0.0
        self._held_up_at: float | None = None
        _unsettled.append(self)

    def _timed(self, copy: Callable[[], None]) -> None:
        try:
            copy()
        except BaseException as error:
            self._error = error
        self._copied_at = time.monotonic()

    def copy(self) -> float:
        """Returns for how long an optimizer's step was kept waiting."""
        with self._turn:
            self._copying.run()
            self._copying.wait()
            if self._error:
                raise self._error
            if self._find_miscopied:
                self._miscopied = self._find_miscopied[0]()
                self._find_miscopied.clear()
        return 0.0 if self._held_up_at is None else max(0.0, self._copied_at - self._held_up_at)

    def confirm(self) -> None:
        if not self._verdicts:
            self._judged.wait(self._copied_at + _GRACE_S - time.monotonic())
        self._judge()
        if changed := self._verdicts[0] or self._miscopied:
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            error = CheckpointError(
                f"{changed[0]}{more} changed before the next optimizer step, while it was still being copied. "
                "Overlap is now off, so the next save is safe."
            )
            error.is_mixed = True
            raise error

    def _judge(self) -> None:
        if find_changed := self._find_changed:
            self._verdicts.append(find_changed())
            self._find_changed = None
        self._judged.set()

    def _settle(self) -> None:
        self._copying.wait()
        self._judge()
        with suppress(IndexError):
            at_step = self._at_step.pop()
            if self._held_up_at is not None:
                at_step()
        _unsettled[:] = [other for other in _unsettled if other is not self]


def before_step(*_: object) -> None:
    """The hook of every optimizer in the process, on whichever thread it steps."""
    for overlap in _unsettled.copy():
        overlap._held_up_at = overlap._held_up_at or time.monotonic()
        overlap._settle()


def settle_overlaps() -> None:
    """Finish the copies of the saves that this thread began, so that it may change the state, or wait for them."""
    for overlap in _unsettled.copy():
        if overlap._trainer is threading.current_thread():
            overlap._settle()
