"""Keeping Python's garbage collector out of the time for which training stands still."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def without_collector(work: Callable[[], T]) -> T:
    """The short-lived objects of thousands of tensors would set off a pass over all of torch's own.

    The collector is the whole process's, so work on another thread, beside which training goes on, leaves it on.
    """
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        return work()
    try:
        gc.disable()
        result = work()
        gc.enable()  # Here too, since an interrupt can strike inside the `finally`.
        return result
    finally:
        gc.enable()
