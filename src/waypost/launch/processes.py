"""Leaving no process behind, not even one that has left its process group. That part needs Linux."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from waypost.parallel import thread_files

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> set[int]:
    return {int(pid) for children in thread_files("children").values() for pid in children.split()}


class Reaper:
    """From now on, descendants whose parent dies become this process's children. Those it has now are spared."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._spared = _children()

    def clear(self, *, but: Callable[[int], bool] = lambda pid: False) -> bool:
        """Kill the other children, and say whether none is left. Their own children come next, so repeat it."""
        children = _children() - self._spared
        for pid in [pid for pid in children if not but(pid)]:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        return not children


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
