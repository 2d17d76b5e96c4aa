"""A supervisor's second process, for what it cannot do itself.

It hosts the job's stores, whose threads would make the supervisor unsafe to fork, and it kills the trainer
and its loader workers if the supervisor dies.
"""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from waypost.cluster.peers import OwnHost
from waypost.launch.connections import allow_all_descriptors
from waypost.launch.node import say
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS, kill_group

_LOOPBACK = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", "::1": "::1"}


class Sidecar:
    def __init__(self, on_orphaned: Callable[[], None]) -> None:
        """The sidecar calls `on_orphaned` if the supervisor dies while it has a trainer."""
        self._on_orphaned = on_orphaned
        self._start()

    def revive(self) -> None:
        """Start another if it has died. Whoever used its stores has failed, and gets new ones anyway."""
        if self._line.poll():  # It speaks only when it is asked, so this is the end of the line.
            self.dismiss()
            self._start()

    def _start(self) -> None:
        self._line, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._line.close()
                _serve(theirs, self._on_orphaned)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()

    def serve(self, name: str, port: int = 0) -> int:
        """Start an empty store in place of the last one called `name`, and return its port."""
        self.revive()
        self._line.send((name, port))
        return int(self._line.recv())

    def guard(self, trainer: int) -> None:
        with suppress(OSError):
            self._line.send(trainer)

    def let_go(self) -> None:
        """Call in a fork, which must not keep the line open, or the supervisor's death would not show."""
        self._line.close()

    def stand_down(self) -> None:
        """The trainer is gone, and its process id may be given to a stranger."""
        with suppress(OSError):
            self._line.send(None)

    def dismiss(self) -> None:
        self._line.close()
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _serve(line: Connection, on_orphaned: Callable[[], None]) -> None:
    os.setpgid(0, 0)  # torchrun kills the supervisor's whole group.
    for number in (*STOP_SIGNALS, *USER_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    allow_all_descriptors()
    stores: dict[str, TCPStore] = {}
    trainer: int | None = None
    with suppress(EOFError, ConnectionError):
        while True:
            request = line.recv()
            if isinstance(request, tuple):
                name, port = request
                stores[name] = _host(os.environ["MASTER_ADDR"], port)
                line.send(stores[name].port)
            else:
                trainer = request
    if trainer:
        on_orphaned()
        kill_group(trainer)
        say(f"the supervisor of rank {os.environ['RANK']} died. torchrun starts all ranks anew.")


def _host(address: str, port: int) -> TCPStore:
    listener = OwnHost(_LOOPBACK.get(address, ""), address).listen(port)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
