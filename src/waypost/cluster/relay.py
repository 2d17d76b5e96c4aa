"""Passing bytes down a tree of the ranks that all want them, so that only its root asks the storage.

It is a shortcut and never more. A rank checks what it receives as it would the storage's bytes, and after any
trouble it reads for itself.
"""

from __future__ import annotations

import hmac
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.peers import HOST_VARIABLE, OwnHost, own_host, receive

log = logging.getLogger("waypost")

SWITCH = "WAYPOST_RELAY"
_CONNECT_S = 5.0
_SILENCE_S = 60.0
_SECRET_BYTES = 16


class _Wants(msgspec.Struct, array_like=True):
    plans: dict[str, bytes]
    address: tuple[str, int] | None


class _Trees(msgspec.Struct, array_like=True):
    secret: bytes
    trees: list[tuple[str, list[int]]]
    """Each one's name and ranks. The rank at place n feeds those at 2n + 1 and 2n + 2."""
    addresses: dict[int, tuple[str, int]]


class _Turns:
    """Lets threads through in the order of their numbers, until it is lifted."""

    def __init__(self) -> None:
        self._next, self._is_lifted, self._changed = 0, False, threading.Condition()

    @contextmanager
    def take(self, number: int) -> Iterator[bool]:
        """False once it is lifted."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_lifted or self._next == number)
        yield not self._is_lifted
        with self._changed:
            self._next += 1
            self._changed.notify_all()

    def lift(self) -> None:
        with self._changed:
            self._is_lifted = True
            self._changed.notify_all()


class Relay:
    """One rank's place in one tree. All its ranks make the same reads, and each edge carries them end to end."""

    def __init__(self) -> None:
        self.parent: socket.socket | None = None
        self.children: list[socket.socket] = []
        self.numbers: Iterator[int] = itertools.count()
        self._receiving, self._sending = _Turns(), _Turns()
        self._parent_in_use = threading.Lock()

    def receive(self, number: int, buffers: Sequence[memoryview], is_right: Callable[[], bool]) -> bool:
        if self.parent is None:
            return False
        with suppress(OSError):
            with self._receiving.take(number) as is_open, self._parent_in_use:
                for buffer in buffers if is_open else ():
                    receive(self.parent, buffer)
            if is_open and is_right():
                return True
        self._leave_parent()
        return False

    def send(self, number: int, buffers: Sequence[memoryview]) -> None:
        if not self.children:
            return
        with self._sending.take(number) as is_open:
            for child in self.children if is_open else ():
                try:
                    for buffer in buffers:
                        child.sendall(buffer)
                except OSError:
                    _hang_up(child)

    def abandon(self) -> None:
        self._leave_parent()
        self._sending.lift()
        for child in self.children:
            _hang_up(child)

    def _leave_parent(self) -> None:
        self._receiving.lift()
        if self.parent:
            _hang_up(self.parent)
            with self._parent_in_use:
                self.parent.close()  # Only this frees a sender whose bytes fill the connection.


def _hang_up(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that is using it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _plant(by_rank: list[_Wants]) -> _Trees:
    alike: dict[tuple[str, bytes], list[int]] = {}
    for rank, wants in enumerate(by_rank):
        for plan in wants.plans.items() if wants.address else ():
            alike.setdefault(plan, []).append(rank)
    trees = [(name, ranks) for (name, _), ranks in alike.items() if len(ranks) > 1]
    addresses = {rank: address for _, ranks in trees for rank in ranks[1:] if (address := by_rank[rank].address)}
    return _Trees(secrets.token_bytes(_SECRET_BYTES), trees, addresses)


def _is_on() -> bool:
    if (value := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{SWITCH}={value!r} must be 0 or 1.")
    return value == "1"


def _listen(operation: Operation, host: OwnHost, stack: ExitStack) -> socket.socket | None:
    try:
        return stack.enter_context(host.listen())
    except OSError as error:
        _warn(operation, f"cannot listen on {host.reached_at} ({error})")
        return None


def _warn(operation: Operation, trouble: str) -> None:
    remedy = f"Set {HOST_VARIABLE} to an address at which the other nodes reach this one, or {SWITCH}=0."
    log.warning("Rank %d %s, so it fetches replicated tensors for itself. %s", operation.rank, trouble, remedy)


def _accept(listener: socket.socket, awaited: dict[bytes, Relay], stack: ExitStack) -> None:
    """Give each relay the caller that opens with its greeting, and take it out of `awaited`."""
    deadline = time.monotonic() + 3 * _CONNECT_S
    while awaited and (left := deadline - time.monotonic()) > 0:
        with suppress(OSError):
            listener.settimeout(left)
            caller = stack.enter_context(listener.accept()[0])
            caller.settimeout(1)
            receive(caller, memoryview(said := bytearray(_SECRET_BYTES + 4)))
            caller.settimeout(_SILENCE_S)
            for greeting in [each for each in awaited if hmac.compare_digest(each, said)]:
                awaited.pop(greeting).parent = caller


@contextmanager
def relays(operation: Operation, plans: Mapping[str, bytes]) -> Iterator[dict[str, Relay]]:
    """Call on every rank. Ranks with equal digests under a name in `plans` get a relay of that name."""
    with ExitStack() as stack:
        host = own_host(one_machine=operation.is_on_one_machine)
        listener = _listen(operation, host, stack) if _is_on() and plans else None
        wants = _Wants(dict(plans), (host.reached_at, listener.getsockname()[1]) if listener else None)
        secret, trees, addresses = msgspec.structs.astuple(operation.agree(wants, _plant, types=(_Wants, _Trees)))
        found, awaited = {}, {}
        for number, (name, ranks) in enumerate(trees):
            if operation.rank in ranks:
                place, greeting = ranks.index(operation.rank), secret + number.to_bytes(4)
                relay = found[name] = Relay()
                if place:
                    awaited[greeting] = relay
                for child in ranks[2 * place + 1 : 2 * place + 3]:
                    with suppress(OSError):  # The child says so.
                        connection = stack.enter_context(socket.create_connection(addresses[child], _CONNECT_S))
                        connection.sendall(greeting)
                        connection.settimeout(_SILENCE_S)
                        relay.children.append(connection)
        if listener:
            _accept(listener, awaited, stack)
            if awaited:
                _warn(operation, f"was not reached at {host.reached_at}")
            listener.close()
        yield found
