"""What a launcher passes on to new nodes, so that they need not find it out again: imports, and compile caches.

A plan of imports goes through the rendezvous's store. Compile caches are large, and go from tier to tier.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from waypost.cluster.peers import Address, FileServer, PeerStore, own_host
from waypost.errors import CheckpointError
from waypost.launch.compile_caches import OWN, RECEIVED, has_room
from waypost.launch.import_plan import ImportPlan
from waypost.launch.node import Node
from waypost.parallel import Task, each
from waypost.recovery.status import replace_file

Store: TypeAlias = Any
"""One of torch's, whose annotations allow only text."""

_PREFIX = "compiled-"
_MOST_PEERS, _PATIENCE_S, _FETCH_EVERY_S = 8, 10.0, 2.0


class Courier:
    def __init__(self, node: Node, tier: str | None, rendezvous_host: str) -> None:
        """Without a `tier`, it carries no compile caches."""
        self._node, self._tier, self._rendezvous_host = node, tier, rendezvous_host
        self._ranks = range(0)
        self._folder: Path | None = None
        self._server: FileServer | None = None
        self._offered: dict[int, bytes] = {}
        self._fetched: dict[tuple[Address, int], int] = {}
        self._fetching: Task | None = None
        self._next_fetch = 0.0

    def open(self, ranks: int) -> None:
        """Before this node's supervisors start."""
        self._ranks = range(ranks)
        if self._tier and self._folder is None:
            with suppress(OSError, CheckpointError):
                folder = self._folder = _claim_folder(Path(self._tier))
                for rank in self._ranks:
                    (folder / str(rank)).mkdir()
                    self._node.status(rank).put("compile_caches", str(folder / str(rank)))
                host = own_host(one_machine=False, master=self._rendezvous_host)
                self._server = FileServer(str(folder), host, _PATIENCE_S)

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def announce(self, store: Store, seat: int) -> None:
        self._offered.clear()
        if self._server:
            store.set(f"peer/{seat}", msgspec.json.encode(self._server.address))

    def offer(self, store: Store) -> None:
        """For one node of the job, while it trains."""
        for rank in self._ranks:
            plan = self._node.status(rank).get("imports", ImportPlan)
            if plan and (data := msgspec.json.encode(plan)) != self._offered.get(rank):
                store.set(f"imports/{rank}", data)
                self._offered[rank] = data

    def collect(self, store: Store, seats: int, *, is_last: bool = False) -> None:
        """For a node that has not trained. Call it often. The caches arrive in the background."""
        if not is_last and time.monotonic() < self._next_fetch:
            return
        self._next_fetch = time.monotonic() + _FETCH_EVERY_S
        for rank in self._ranks:
            status = self._node.status(rank)
            if status.get("imports", ImportPlan) is None and store.check([key := f"imports/{rank}"]):
                with suppress(msgspec.MsgspecError):  # From another release.
                    status.put("imports", msgspec.json.decode(store.get(key), type=ImportPlan))
        if self._server and not (self._fetching and self._fetching.is_running):
            keys = {seat: f"peer/{seat}" for seat in range(0, seats, -(-seats // _MOST_PEERS))}
            found = {seat: store.get(key) for seat, key in keys.items() if store.check([key])}
            peers = [(seat, msgspec.json.decode(data, type=Address)) for seat, data in found.items()]
            self._fetching = Task("waypost-caches", partial(each, self._fetch, peers, threads=_MOST_PEERS), daemon=True)
            self._fetching.start()

    def _fetch(self, peer: tuple[int, Address]) -> None:
        assert self._folder is not None
        seat, address = peer
        source = PeerStore(address, seat, _PATIENCE_S)
        for rank in self._ranks:
            with suppress(CheckpointError, OSError):
                size = source.open(key := f"{rank}/{OWN}").size
                if size != self._fetched.get((address, rank)) and has_room(self._folder, size * _MOST_PEERS):
                    replace_file(self._folder / str(rank) / f"{RECEIVED}{seat}", source.read(key, size))
                    self._fetched[address, rank] = size


def _claim_folder(tier: Path) -> Path:
    """A new one that only this user can read. It is locked while this process lives, and those of the dead go."""
    tier.mkdir(0o700, parents=True, exist_ok=True)
    for other in tier.glob(f"{_PREFIX}*"):
        with suppress(OSError), open(other / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=tier))
    fcntl.flock(os.open(folder / "new-lock", os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
    (folder / "new-lock").rename(folder / "lock")
    return folder
