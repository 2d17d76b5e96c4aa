"""Keeping gloo from aborting a rank that has finished.

A gloo worker lets go of a collective's tensors after it has woken the caller, and needs the GIL for that. Python ends
a thread that asks for the GIL during finalization, which C++ answers with SIGABRT. `destroy_process_group()` does not
prevent it: a device mesh keeps the group, and so its workers, alive.
"""

from __future__ import annotations

import atexit
import re
import time
from functools import cache

from waypost.parallel import thread_files

_WORKER = b"Name:\tpt_gloo_runloop\n"
_ACTIVITY = re.compile(rb"^(?:State|\w+_ctxt_switches):\s*(\w+)", re.MULTILINE)
# A thread that waits for the GIL sleeps too, but wakes every 5 ms.
_QUIET_S = 0.01
_LIMIT_S = 10.0


@cache
def await_gloo_at_exit() -> None:
    atexit.register(_await_rest)


def _await_rest() -> None:
    """A worker that waits for another rank is at rest too, so a broken job ends without delay."""
    deadline, before = time.monotonic() + _LIMIT_S, None
    while (now := _workers()) and time.monotonic() < deadline:
        if now == before and all(activity[:1] == [b"S"] for activity in now.values()):
            return
        before = now
        time.sleep(_QUIET_S)


def _workers() -> dict[str, list[bytes]]:
    """Each worker's state and its counts of context switches."""
    statuses = thread_files("status")
    return {thread: _ACTIVITY.findall(status) for thread, status in statuses.items() if status.startswith(_WORKER)}
