"""Keeping a loader's worker from reporting the death of the process that it serves."""

from __future__ import annotations

import sys
from types import TracebackType


def hush_broken_handovers() -> None:
    """A worker hands over each batch through a socket, and prints a traceback if the taker is killed meanwhile.

    That would stand in the log beside the real cause, and look like it. Forks of this process inherit the silence.
    """
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        is_handover = frames and frames.tb_frame.f_globals.get("__name__") == "multiprocessing.resource_sharer"
        if not (is_handover and isinstance(error, EOFError | ConnectionError)):
            report(kind, error, frames)

    sys.excepthook = hook
