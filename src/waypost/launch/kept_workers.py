"""Keeping a node's supervisors, with all that they have imported, from one round of the rendezvous to the next.

torchrun starts a process for each rank in each round. Here it gets a *turn* instead: the same supervisor is handed the
round's environment, and says when it is done with it.
"""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from waypost.launch.import_plan import changes_to
from waypost.launch.node import Node, Turn
from waypost.recovery.status import TrainerStatus


@dataclass
class _Kept:
    process: subprocess.Popen[bytes]
    command: Sequence[str]
    environment: dict[str, str]


class _TurnAsProcess:
    """All of a `Popen` that torchrun uses."""

    def __init__(self, process: subprocess.Popen[bytes], status: TrainerStatus, number: int) -> None:
        self.pid, self._process, self._status, self._number = process.pid, process, status, number

    def poll(self) -> int | None:
        return 1 if self._status.get("turn_ended", int) == self._number else self._process.poll()

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self._process.args, timeout)
            time.sleep(0.01)
        return code


class KeptWorkers:
    def __init__(self, node: Node) -> None:
        self._node, self._turns = node, 0
        self._kept: dict[int, _Kept] = {}
        start_process: Any = SubprocessHandler._popen

        def start_turn(handler: Any, command: Sequence[str], environment: dict[str, str]) -> _TurnAsProcess:
            rank, status = handler.local_rank_id, node.status(handler.local_rank_id)
            kept = self._reusable(rank, command, environment)
            self._turns += 1
            streams = [stream and stream.name for stream in (handler._stdout, handler._stderr)]
            status.put("turn", Turn(self._turns, changes_to(kept.environment, environment) if kept else {}, streams))
            process = kept.process if kept else start_process(handler, command, environment)
            self._kept[rank] = _Kept(process, command, environment)
            return _TurnAsProcess(process, status, self._turns)

        SubprocessHandler._popen = start_turn  # type: ignore[method-assign, assignment]

    def start_ahead(self, commands: Sequence[Sequence[str]]) -> None:
        """For a spare: a supervisor for each local rank, which imports while the node waits."""
        for rank, command in enumerate(commands):
            if rank not in self._kept:
                environment = os.environ | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(commands))}
                environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As torchrun will.
                process = subprocess.Popen(command, env=environment, start_new_session=True)
                self._kept[rank] = _Kept(process, command, environment)

    def _reusable(self, rank: int, command: Sequence[str], environment: dict[str, str]) -> _Kept | None:
        """Not if what --preload names has seen a variable that is now different, such as RANK."""
        kept, status = self._kept.get(rank), self._node.status(rank)
        if kept and kept.process.poll() is None:
            read = status.get("preload_read", list[str]) if self._node.settings().preload else []
            is_alike = read is not None and changes_to(kept.environment, environment).keys().isdisjoint(read)
            if is_alike and list(kept.command) == list(command):
                return kept
            with suppress(ProcessLookupError):
                os.killpg(kept.process.pid, signal.SIGKILL)
        status.delete("preload_read")
        return None
