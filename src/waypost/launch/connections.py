"""The job's stores: listening for thousands of ranks, and noticing soon when the host of one has vanished."""

from __future__ import annotations

import os
import resource
import socket
from contextlib import suppress

_SILENCE_S = 6


def allow_all_descriptors() -> None:
    """Each rank holds three connections to a store, which passes the usual soft limit at about 300 ranks."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def expect_answers(port: int) -> None:
    """Have this process's connections to `port` fail when the other host's kernel stays silent for a few seconds.

    A host that has lost power closes nothing, and torch's store offers no way to set this. A stopped process is no
    loss, since its kernel still answers.
    """
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as connection:
                    if connection.getpeername()[1:2] == (port,):
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)
