"""torchrun's worker: the process of one rank's supervisor, which stays for one turn after another."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence

from waypost.launch import script
from waypost.launch.import_plan import change_environment, variables_read
from waypost.launch.node import Node, Turn, say
from waypost.launch.preload import preload
from waypost.launch.reports import TrainerFailure
from waypost.launch.supervisor import Supervisor
from waypost.launch.trainer import Starter

_POLL_S = 0.02


def main(node: Node, local_rank: int, command: Sequence[str]) -> int:
    """The code to exit with. In a trainer, this ends in `SystemExit`, which nothing here may act on."""
    launcher, status, settings = os.getppid(), node.status(local_rank), node.settings()
    failure, is_cold = _preload(node, local_rank, command)
    starter = Starter(settings, command, status, cold=is_cold)
    while True:
        starter.catch_signals(lambda *_: None)
        while (turn := status.get("turn", Turn)) is None or turn.number == status.get("turn_ended", int):
            if os.getppid() != launcher:
                return 1
            starter.tend()
            time.sleep(_POLL_S)
        starter.release_signals()
        _take(turn)
        if (code := Supervisor(node, local_rank, starter, failure).run()) is not None or is_cold:
            return 1 if code is None else code
        signal.alarm(0)
        status.put("turn_ended", turn.number)


def _take(turn: Turn) -> None:
    change_environment(turn.changes)
    for target, path in enumerate(turn.streams, 1):
        if path:
            os.dup2(stream := os.open(path, os.O_WRONLY | os.O_APPEND), target)
            os.close(stream)


def _preload(node: Node, local_rank: int, command: Sequence[str]) -> tuple[TrainerFailure | None, bool]:
    """Why no trainer can start, if none can, and whether they must start as new interpreters."""
    settings = node.settings()
    if settings.kind == "program":
        return None, True
    script.set_search_path(settings.kind, command[0])
    try:
        with variables_read() as read:
            unsafe = preload(settings.preload)
    except Exception as error:
        raised = script.describe(error)
        cause = f"could not import what --preload names: {raised.kind}"
        return TrainerFailure(
            kind="failed", cause=cause, exit_code=1, text=raised.text, traceback=raised.traceback
        ), True
    node.status(local_rank).put("preload_read", read)
    if unsafe and local_rank == 0:
        say(f"a preloaded module {unsafe}, so forking is unsafe: trainers start cold, which takes longer.")
    return None, unsafe is not None


if __name__ == "__main__":
    # Nothing is left to flush, and taking torch apart would delay the end of the job by a second.
    os._exit(main(Node(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
