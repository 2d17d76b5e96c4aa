"""An HTTP proxy on loopback that stands in front of a store and injects faults.

A fault is a function of the request and of `forward`, which passes a request on. It returns the reply
to send, or None to hang up. `Proxy.inject` says which requests meet it, and counts how many did.
"""

from __future__ import annotations

import http.client
import re
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "expect"}


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: dict[str, str]
    """Names are in lower case."""
    body: bytes = field(repr=False)

    @property
    def line(self) -> str:
        """What rules match, as in `PUT /bucket/key?partNumber=2`."""
        return f"{self.method} {unquote(self.target)}"


@dataclass(frozen=True)
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    stop_after: int | None = None
    """Hang up after this many bytes of the body; before the status line if negative."""
    stall: bool = False
    """Before hanging up, stay silent until the client gives up."""


Forward = Callable[[Request], Reply | None]
Fault = Callable[[Request, Forward], Reply | None]


def refuse(status: int, code: str, message: str = "Injected by the proxy.", **details: str) -> Fault:
    """Answer with an error, as S3 words it. The server never sees the request."""
    fields = "".join(f"<{k}>{v}</{k}>" for k, v in {"Code": code, "Message": message, **details}.items())
    return answer(Reply(status, {"content-type": "application/xml"}, f"<Error>{fields}</Error>".encode()))


def answer(reply: Reply) -> Fault:
    return lambda request, forward: reply


slow_down = refuse(503, "SlowDown", "Please reduce your request rate.")
internal_error = refuse(500, "InternalError")
stall = answer(Reply(stop_after=-1, stall=True))


def cut(request: Request, forward: Forward) -> None:
    """Hang up. The server never sees the request."""


def lose_reply(request: Request, forward: Forward) -> None:
    """Let the server act, then hang up."""
    forward(request)


def cut_body(request: Request, forward: Forward) -> Reply:
    reply = forward(request)
    return replace(reply, stop_after=len(reply.body) // 2)


def stall_body(request: Request, forward: Forward) -> Reply:
    return replace(cut_body(request, forward), stall=True)


def short_body(request: Request, forward: Forward) -> Reply:
    """Send half of the body as if it were all of it."""
    reply = forward(request)
    return replace(reply, body=reply.body[: len(reply.body) // 2])


def ignore_create_only(request: Request, forward: Forward) -> Reply:
    """Overwrite silently. This breaks the signature, so it suits a server that checks none."""
    headers = {k: v for k, v in request.headers.items() if k != "if-none-match"}
    return forward(replace(request, headers=headers))


def reject_create_only(request: Request, forward: Forward) -> Reply:
    if "if-none-match" in request.headers:
        return refuse(501, "NotImplemented")(request, forward)
    return forward(request)


@dataclass
class Rule:
    fault: Fault
    pattern: str
    times: int | None
    skip: int
    fired: int = 0


class Proxy:
    """Forwards to `upstream` until closed. The Host header passes unchanged, so signatures hold."""

    def __init__(self, upstream: str, *, tls: ssl.SSLContext | None = None) -> None:
        address = urlsplit(upstream)
        assert address.hostname == "127.0.0.1", "the proxy stays on loopback"
        self._port = address.port
        self._rules: list[Rule] = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self._server.connections = set()
        self.seen: list[Request] = []
        """Every request so far, without its body."""
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def inject(self, fault: Fault, pattern: str = "", *, times: int | None = 1, skip: int = 0) -> Rule:
        """Apply `fault` to `times` requests (None: all) whose line matches `pattern`, after `skip` such.

        Where several rules match, the earlier one's `forward` leads to the later one.
        """
        rule = Rule(fault, pattern, times, skip)
        with self._lock:
            self._rules.append(rule)
        return rule

    def heal(self) -> None:
        with self._lock:
            self._rules.clear()

    def lines(self, pattern: str = "") -> list[str]:
        return [request.line for request in self.seen if re.search(pattern, request.line)]

    def shard_bytes(self) -> tuple[int, int]:
        """How many bytes of shards have been sent, and how many asked for."""
        shards = [request for request in self.seen if ".safetensors" in request.line]
        sent = sum(int(each.headers.get("content-length", 0)) for each in shards if each.method == "PUT")
        ranges = [re.findall(r"\d+", each.headers["range"]) for each in shards if each.method == "GET"]
        return sent, sum(int(last) - int(first) + 1 for first, last in ranges)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Proxy:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def handle(self, request: Request) -> Reply | None:
        faults = []
        with self._lock:
            self.seen.append(replace(request, body=b""))
            for rule in self._rules:
                if rule.fired == rule.times or not re.search(rule.pattern, request.line):
                    continue
                if rule.skip:
                    rule.skip -= 1
                else:
                    rule.fired += 1
                    faults.append(rule.fault)
        forward = self._forward
        for fault in reversed(faults):
            forward = partial(fault, forward=forward)
        return forward(request)

    def _forward(self, request: Request) -> Reply:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.putrequest(request.method, request.target, skip_host=True, skip_accept_encoding=True)
            for name, value in request.headers.items():
                if name not in _HOP_BY_HOP:
                    connection.putheader(name, value)
            connection.endheaders(request.body)
            response = connection.getresponse()
            headers = {k.lower(): v for k, v in response.getheaders() if k.lower() not in _HOP_BY_HOP}
            return Reply(response.status, headers, response.read())
        finally:
            connection.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    proxy: Proxy
    connections: set[socket.socket]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError, ssl.SSLError):  # Clients that give up are the point.
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def _serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        request = Request(self.command, self.path, headers, body)
        reply = self.server.proxy.handle(request) if len(body) == length else None
        if reply is None:
            reply = Reply(stop_after=-1)
        if reply.stop_after != -1:
            self.send_response_only(reply.status)
            sizes = {"content-length": str(len(reply.body))}
            for name, value in (sizes | reply.headers if self.command == "HEAD" else reply.headers | sizes).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(memoryview(reply.body)[: reply.stop_after])
        if reply.stall:
            self.connection.recv(1)
        if reply.stop_after is not None:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_: object) -> None:
        pass
