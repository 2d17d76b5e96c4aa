"""Reading files from another rank's disk, over a connection of their own."""

from __future__ import annotations

import hmac
import ipaddress
import os
import secrets
import socket
import socketserver
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from waypost.errors import NotFoundError, StorageError
from waypost.format.record import stays_inside
from waypost.storage.base import ReadHints

HOST_VARIABLE = "WAYPOST_PEER_HOST"
_MAX_REQUEST_BYTES = 4096
_BACKLOG = 1024
_CONNECT_S, _SILENCE_S = 5.0, 30.0
_MISSING, _UNREADABLE = -1, -2


class Address(msgspec.Struct, frozen=True, array_like=True):
    host: str
    port: int
    secret: str
    """Known only to the job's ranks, through its store."""


class _Request(msgspec.Struct, array_like=True):
    secret: str
    key: str
    offset: int
    count: int


class OwnHost(NamedTuple):
    listening: str
    """Empty for every interface."""
    reached_at: str

    def listen(self, port: int = 0) -> socket.socket:
        if not self.listening and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
        family = socket.getaddrinfo(self.listening or "0.0.0.0", 0, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((self.listening, port), family=family, backlog=_BACKLOG)


def own_host(*, one_machine: bool, master: str | None = None) -> OwnHost:
    """Where the other ranks reach this one: at the address of its route to the job's master."""
    if host := os.environ.get(HOST_VARIABLE) or ("127.0.0.1" if one_machine else None):
        return OwnHost(host, host)
    name = master or os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # Sends nothing.
            host = str(probe.getsockname()[0])
        if not ipaddress.ip_address(host).is_loopback or name in ("localhost", address[0]):
            return OwnHost(host, host)
        # Debian gives a host's own name a loopback address. The others know a better one, having reached the master.
        return OwnHost("", name)
    return OwnHost(socket.gethostname(), socket.gethostname())


class FileServer:
    """Serves the files under `root`, read-only, to callers that know its secret."""

    def __init__(self, root: str, host: OwnHost, timeout_s: float) -> None:
        secret = secrets.token_hex(16)

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                self.request.settimeout(timeout_s)
                with suppress(OSError, msgspec.MsgspecError, ValueError), self.request.makefile("rb") as lines:
                    request = msgspec.json.decode(lines.readline(_MAX_REQUEST_BYTES), type=_Request)
                    if hmac.compare_digest(request.secret.encode(), secret.encode()) and stays_inside(request.key):
                        _send(self.request, os.path.join(root, request.key), request.offset, request.count)

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = True

        try:
            listener = host.listen()
        except OSError as error:
            raise StorageError(
                f"Could not listen on {host.reached_at} for the other nodes: {error}. "
                f"Set {HOST_VARIABLE} to this node's address."
            ) from error
        self._server = Server(("", 0), Handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket, self.address = listener, Address(host.reached_at, listener.getsockname()[1], secret)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="waypost-peers", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._closed:
            self._server.handle_request()

    def close(self) -> None:
        # Woken by a connection, since `shutdown()` would add half a second to every resume.
        self._closed = True
        with suppress(OSError):
            socket.create_connection((self.address.host, self.address.port), 1).close()
        self._thread.join(1)
        self._server.server_close()


def _send(connection: socket.socket, path: str, offset: int, count: int) -> None:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        answer = _MISSING if isinstance(error, FileNotFoundError) else _UNREADABLE
        connection.sendall(answer.to_bytes(8, signed=True))
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        connection.sendall(size.to_bytes(8, signed=True))
        if (count := min(count, size - offset)) > 0:
            connection.sendfile(file, offset, count)


class PeerStore:
    """The reading half of a `Store`, over another rank's `FileServer`."""

    hints = ReadHints(request_bytes=8 << 20, gap_bytes=256 << 10, parallel=4)

    def __init__(self, address: Address, rank: int, timeout_s: float) -> None:
        self._address, self._timeout_s = address, min(timeout_s, _SILENCE_S)
        self._unreachable: OSError | None = None
        self.url = f"rank {rank}'s local tier:"

    @contextmanager
    def asking(self, key: str, offset: int, count: int) -> Iterator[tuple[socket.socket, int]]:
        """A connection on which the bytes follow, and the size of the whole file."""
        host, port = self._address.host, self._address.port
        try:
            with self._connect() as connection:
                connection.settimeout(self._timeout_s)
                connection.sendall(msgspec.json.encode(_Request(self._address.secret, key, offset, count)) + b"\n")
                receive(connection, head := memoryview(bytearray(8)))
                if (size := int.from_bytes(head, signed=True)) == _MISSING:
                    raise NotFoundError(f"{self.url}/{key} does not exist.")
                if size == _UNREADABLE:
                    raise OSError("its own node cannot read it")
                yield connection, size
        except OSError as error:
            raise StorageError(
                f"Could not read {self.url}/{key} from {host} port {port}: {error}. Check that the nodes can "
                f"reach each other, or set {HOST_VARIABLE} on each to an address that they can."
            ) from error

    def _connect(self) -> socket.socket:
        """A peer that did not answer is not waited for again with each of its files."""
        if self._unreachable is None:
            try:
                return socket.create_connection((self._address.host, self._address.port), _CONNECT_S)
            except OSError as error:
                self._unreachable = error
        raise self._unreachable

    def read(self, key: str, max_bytes: int) -> bytes:
        with self.asking(key, 0, max_bytes) as (connection, size):
            receive(connection, memoryview(data := bytearray(min(size, max_bytes))))
        return bytes(data)

    def open(self, key: str) -> _PeerBlob:
        return _PeerBlob(self, key)


class _PeerBlob:
    def __init__(self, store: PeerStore, key: str) -> None:
        self._store, self._key = store, key

    @property
    def size(self) -> int:
        with self._store.asking(self._key, 0, 0) as (_, size):
            return size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        wanted = sum(map(len, buffers))
        with self._store.asking(self._key, offset, wanted) as (connection, size):
            left = total = max(0, min(wanted, size - offset))
            for buffer in buffers:
                receive(connection, buffer[:left])
                left -= min(left, len(buffer))
        return total

    def close(self) -> None:
        pass


def receive(connection: socket.socket, buffer: memoryview) -> None:
    """Fill all of `buffer`."""
    while len(buffer):
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the connection ended early")
        buffer = buffer[count:]
