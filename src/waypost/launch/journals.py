"""What a launcher writes into the journals of its job's runs, while no trainer is there to do it."""

from __future__ import annotations

import time
from contextlib import suppress

from waypost.errors import CheckpointError
from waypost.host import has_exited
from waypost.journal import files
from waypost.journal.keeper import PATIENCE_S, WRITE_EVERY_S
from waypost.launch.node import Node
from waypost.parallel import Latch, Task
from waypost.recovery.identities import check_still_theirs
from waypost.recovery.status import TrainerStatus
from waypost.storage.locations import open_store

_LOOK_EVERY_S = 1.0
_QUICK_RESTART_S = 2.0


def mark_restarts(node: Node, end: Latch) -> None:
    """Until `end`. A job that takes minutes to start again would otherwise look as if it had failed for good."""
    due: dict[int, float] = {}
    while not end.is_set:
        with suppress(OSError):
            for status in node.statuses():
                pid, now = status.get("trainer", int), time.monotonic()
                if pid and has_exited(pid) and due.setdefault(pid, now + _QUICK_RESTART_S) <= now and not end.is_set:
                    due[pid] = now + WRITE_EVERY_S
                    _complete(status, is_restarting=True)
        end.wait(_LOOK_EVERY_S)


def complete(node: Node, marking: Task) -> None:
    """No trainer follows the last one, to tell of its end. What cannot be written waits here for the next launch."""

    def work() -> None:
        marking.wait(PATIENCE_S / 2)
        for status in node.statuses():
            _complete(status, is_restarting=False)

    Task("waypost-journal", work, daemon=True).wait(PATIENCE_S)


def _complete(status: TrainerStatus, *, is_restarting: bool) -> None:
    for run, needs_script in status.opened().items():
        with suppress(CheckpointError, ValueError):
            store = None if needs_script else open_store(run)
            if store:
                check_still_theirs([status], store)
            files.complete(run, store, status.blames(run), is_restarting=is_restarting)
