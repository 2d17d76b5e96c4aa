"""Keeps a forked process away from a network runtime whose threads stayed in its parent.

A request would wait for those threads forever, and through the sockets they share could hang the parent too.
"""

from __future__ import annotations

import os
import sys

from waypost.parallel import thread_files

_started = False
_inherited = False


def may_start_runtime() -> bool:
    """Whether this process can make requests. If so, processes that it forks from now on cannot."""
    global _started
    _started = True
    return not _inherited


def _before_fork() -> None:
    # The program may have used obstore on its own. On Linux, the names of its threads show that.
    global _started
    if not _started and "obstore" in sys.modules:
        _started |= any(name.startswith(b"tokio-") for name in thread_files("comm").values())


def _in_child() -> None:
    global _inherited
    _inherited = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
