"""Meeting the other ranks for the first time, and noticing when one on this host has gone."""

from __future__ import annotations

import os
import secrets

import msgspec
import xxhash

from waypost.cluster.board import Board, polling
from waypost.host import note_ranks_on_node, process_space


class _Hello(msgspec.Struct, array_like=True):
    nonce: str
    host: str | None
    pid: int


class Welcome(msgspec.Struct, array_like=True):
    nonce: str
    session: str
    """The prefix of this job's keys."""
    neighbours: dict[int, int]
    """The process id of each rank on the same host."""


class Handshake:
    """Gives the ranks a prefix for their keys that no earlier job on the same store has used.

    A launcher may keep its store across restarts. The prefix is a hash of a fresh nonce from every
    rank, and counts only once every rank has found its own nonce in it, so stale keys cannot match.
    """

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self._board, self._rank, self._size = board, rank, size
        self._hello = _Hello(secrets.token_hex(8), process_space(), os.getpid())
        self._offered: str | None = None
        self._accepted: Welcome | None = None

    def meet(self, timeout_s: float) -> Welcome | list[int]:
        """This rank's welcome or, after the timeout, the ranks that are absent. It may be tried again."""
        self._board.values.set(f"hello/{self._rank}", msgspec.msgpack.encode(self._hello))
        for waited in polling(self._size):
            if self._rank == 0:
                self._offer()
            self._accept()
            if self._accepted and self._board.has(f"{self._accepted.session}/ready"):
                note_ranks_on_node(len(set(self._accepted.neighbours.values())))
                return self._accepted
            if waited > timeout_s:
                break
        missing = [rank for rank in range(self._size) if not self._board.has(f"hello/{rank}")]
        if missing or self._accepted is None:
            return missing or [0]
        session = self._accepted.session
        return [rank for rank in range(self._size) if not self._board.has(f"{session}/here/{rank}")]

    def _offer(self) -> None:
        keys = [f"hello/{rank}" for rank in range(self._size)]
        if not self._board.values.check(keys):
            return
        raw = list(self._board.get_all(keys))
        session = xxhash.xxh3_64_hexdigest(b"".join(raw))
        if session == self._offered:
            return
        hellos = [msgspec.msgpack.decode(data, type=_Hello) for data in raw]
        hosts: dict[str | None, dict[int, int]] = {}
        for rank, hello in enumerate(hellos):
            if hello.host is not None:
                hosts.setdefault(hello.host, {})[rank] = hello.pid
        for rank, hello in enumerate(hellos):
            welcome = Welcome(hello.nonce, session, hosts.get(hello.host, {}))
            self._board.values.set(f"welcome/{rank}", msgspec.msgpack.encode(welcome))
        self._offered = session

    def _accept(self) -> None:
        key, values = f"welcome/{self._rank}", self._board.values
        if not self._board.has(key):
            return
        welcome = msgspec.msgpack.decode(values.get(key), type=Welcome)
        if welcome.nonce == self._hello.nonce and welcome != self._accepted:
            self._accepted = welcome
            values.set(f"{welcome.session}/here/{self._rank}", b"1")
            if values.add(f"{welcome.session}/here", 1) == self._size:
                values.set(f"{welcome.session}/ready", b"1")
