"""How the supervisors of a job keep in touch. Nothing here waits, except for the first meeting."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import msgspec
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from waypost.cluster.board import Board, name_ranks
from waypost.cluster.presence import Handshake
from waypost.launch.connections import await_listener, expect_answers
from waypost.launch.reports import Directive, Loss, Report

BEAT_S = 0.25
_SILENT_BEATS = 20
_MEETING = timedelta(minutes=10)


class Regroup(Exception):
    """These supervisors cannot go on together, so torchrun must start new ones. The text, if any, says why."""

    def __init__(self, text: str = "", loss: Loss | None = None) -> None:
        super().__init__(text)
        self.loss = loss


class Membership:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._round = self._stalls = 0
        self.is_stalled = False
        """Some supervisor has reported a stall, and this one has yet to describe its trainer."""
        self._next_beat, self._heard, self._silent = 0.0, 0, 0
        self._hosts: dict[int, str] = {}
        """Of the first rank and of the next, to be named if they go missing."""
        with self._connected():
            await_listener(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), every_s=0.02 + size * 1e-3)
            client = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_MEETING)
            expect_answers(int(os.environ["MASTER_PORT"]))
            # With a static rendezvous the store outlives the supervisors, and holds their predecessors' keys.
            store = PrefixStore("waypost-run", client)
            store.set(f"host/{rank}", socket.gethostname())
            met = Handshake(Board(store), rank, size).meet(_MEETING.total_seconds())
        if isinstance(met, list):
            raise Regroup(f"the supervisors of {name_ranks(met)} did not start.")
        self._board = Board(PrefixStore(met.session, store))
        self._values = self._board.values
        with self._connected():
            self._hosts = {other: store.get(f"host/{other}").decode() for other in (0, (rank + 1) % size)}

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # torch's store raises subclasses of this.
            text = "rank 0's supervisor or node is gone." if os.environ.get("LOCAL_RANK") == "0" else ""
            raise Regroup(text, self._loss_of(0, doubt=2)) from error

    def _loss_of(self, rank: int, *, doubt: int) -> Loss | None:
        cause = "fell silent, as when its node is lost"
        return Loss(rank, self._hosts[rank], cause, doubt, time.time()) if self._hosts else None

    def beat(self) -> None:
        """Show that this supervisor lives, and see that the next one does. Call it often."""
        if time.monotonic() < self._next_beat:
            return
        self._next_beat = time.monotonic() + BEAT_S
        neighbour = (self._rank + 1) % self._size
        with self._connected():
            self._values.add(f"beat/{self._rank}", 1)
            heard = self._values.add(f"beat/{neighbour}", 0)
            if self._board.has("disbanded"):
                raise Regroup
            self.is_stalled = self._board.has(self._key(f"stall/{self._stalls}"))
        # Counted in beats, not seconds, so that a stall of this process or of the store accuses nobody.
        self._heard, self._silent = heard, self._silent + 1 if heard == self._heard else 0
        if self._silent > _SILENT_BEATS:
            text = f"the supervisor of rank {neighbour} has been silent for {_SILENT_BEATS * BEAT_S:g} s."
            raise Regroup(text, self._loss_of(neighbour, doubt=1))

    def disband(self) -> None:
        with suppress(RuntimeError):
            self._values.set("disbanded", b"1")

    def call_off(self, *, hang: str | None = None) -> int:
        """Have all trainers of this generation killed. Returns 1 to the first caller, 2 to the next, and so on.

        With `hang`, the others take their trainers for hung too, and give that as the cause.
        """
        with self._connected():
            if hang:
                self._values.set(self._key("hung"), hang)
            return self._values.add(self._key("off"), 1)

    def is_called_off(self) -> bool:
        with self._connected():
            return self._board.has(self._key("off"))

    def hang(self) -> str | None:
        with self._connected():
            return self._values.get(key).decode() if self._board.has(key := self._key("hung")) else None

    def report_stall(self) -> None:
        with self._connected():
            self._values.set(self._key(f"stall/{self._stalls}"), b"1")
        self.is_stalled = True

    def describe_stall(self, report: Report) -> list[Report] | None:
        """The last supervisor to do so gets what all have said."""
        key, self._stalls, self.is_stalled = self._key(f"stall/{self._stalls}"), self._stalls + 1, False
        with self._connected():
            self._values.set(f"{key}/{self._rank}", msgspec.msgpack.encode(report))
            if self._values.add(f"{key}/count", 1) < self._size:
                return None
            posts = self._board.get_all([f"{key}/{rank}" for rank in range(self._size)])
            return [msgspec.msgpack.decode(post, type=Report) for post in posts]

    def post(self, report: Report) -> None:
        with self._connected():
            self._values.set(self._key(self._rank), msgspec.msgpack.encode(report))
            self._values.add(self._key("posted"), 1)

    def reports(self) -> list[Report] | None:
        with self._connected():
            if self._values.add(self._key("posted"), 0) < self._size:
                return None
            posts = self._board.get_all([self._key(rank) for rank in range(self._size)])
            return [msgspec.msgpack.decode(post, type=Report) for post in posts]

    def publish(self, order: Directive) -> None:
        with self._connected():
            self._values.set(self._key("order"), msgspec.msgpack.encode(order))

    def take_order(self) -> Directive | None:
        """The answer to the reports, which starts the next round."""
        with self._connected():
            if not self._board.has(self._key("order")):
                return None
            order = msgspec.msgpack.decode(self._values.get(self._key("order")), type=Directive)
        self._round, self._stalls, self.is_stalled = self._round + 1, 0, False
        return order

    def part(self, timeout_s: float) -> None:
        """Wait for all to have the last order, since the first node to leave may take the store along."""
        deadline = time.monotonic() + timeout_s
        with suppress(RuntimeError):
            self._values.add("parting", 1)
            while self._values.add("parting", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.01)
            self._values.add("parted", 1)
            while self._rank == 0 and self._values.add("parted", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.01)

    def _key(self, name: object) -> str:
        return f"{self._round}/{name}"
