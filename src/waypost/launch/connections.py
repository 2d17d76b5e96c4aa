"""The job's stores: listening for thousands of ranks, and noticing soon when the host of one has vanished."""

from __future__ import annotations

import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

_SILENCE_S, _LISTENER_S = 6, 30.0


def allow_all_descriptors() -> None:
    """Each rank holds three connections to a store, which passes the usual soft limit at about 300 ranks."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def expect_answers(port: int) -> None:
    """Have this process's connections to `port` fail when the other host's kernel stays silent for a few seconds.

    A host that has lost power closes nothing, and torch's store offers no way to set this. A stopped process is no
    loss, since its kernel still answers.
    """
    for connection in _own_sockets():
        with suppress(OSError):
            if connection.getpeername()[1:2] == (port,):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)


def is_listening_on(port: int) -> bool:
    """Whether this process is."""
    for each in _own_sockets():
        with suppress(OSError):
            if each.getsockname()[1:2] == (port,) and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                return True
    return False


def await_listener(host: str, port: int, *, every_s: float) -> None:
    """For a while. torch's client, if it comes a moment before its store, waits a second or more to try again."""
    deadline = time.monotonic() + _LISTENER_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), timeout=2):
            return
        time.sleep(every_s)


def _own_sockets() -> Iterator[socket.socket]:
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as copy:
                    yield copy
