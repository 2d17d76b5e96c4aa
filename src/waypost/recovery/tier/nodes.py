"""What the ranks do for their nodes, and for each other's: who tidies a node, and who keeps whose replica."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any, TypeVar

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.peers import Address, FileServer
from waypost.recovery.status import own_status
from waypost.recovery.tier.disk import Disk

log = logging.getLogger("waypost")


T = TypeVar("T")
_ROUNDING_BYTES = 4096


class _Node(msgspec.Struct, array_like=True):
    name: str
    size_bytes: int
    address: Address | None
    room_bytes: int


def place_replicas(nodes: Sequence[str], replicas: int) -> dict[int, list[int]]:
    """For each rank, the ranks whose shards it copies: those in its position on the nodes before its own."""
    ranks: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks.setdefault(node, []).append(rank)
    ring = list(ranks.values())
    copies: dict[int, list[int]] = {}
    for index, owners in enumerate(ring):
        for distance in range(1, min(replicas, len(ring) - 1) + 1):
            keepers = ring[(index + distance) % len(ring)]
            for position, owner in enumerate(owners):
                copies.setdefault(keepers[position % len(keepers)], []).append(owner)
    return copies


class Duties(msgspec.Struct, array_like=True):
    leaders: dict[int, int] = {}
    """The first rank of each node, which writes its small files, and the bytes that the node must hold."""
    replicas: dict[int, list[tuple[int, Address]]] = {}
    """For a rank, the ranks whose shards it copies."""


class Nodes:
    def __init__(self, disk: Disk, replicas: int | None, timeout_s: float) -> None:
        self._disk, self._replicas, self.timeout_s = disk, replicas, timeout_s
        self._server: FileServer | None = None
        self._has_warned = False
        self.duties = Duties()

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def share_out(self, operation: Operation, size_bytes: int, also: Callable[[], T], kind: Any) -> T:
        """Bring `duties` up to date, in a round that also tells all ranks what `also` returns on the first."""
        # Not where the tier is the whole run, since there a peer that cannot be reached would fail the save.
        may_replicate = self._replicas is None and self._disk.is_cache and not operation.is_on_one_machine
        if (self._replicas or may_replicate) and self._server is None:
            self._server = self._disk.serve(operation, self.timeout_s)
        address = self._server.address if self._server else None
        node = _Node(self._disk.node, size_bytes, address, self._disk.room_bytes() if may_replicate else 0)

        def decide(nodes: list[_Node]) -> tuple[Duties | None, T]:
            duties = self._decide(nodes)
            return None if duties == self.duties else duties, also()

        duties, answer = operation.agree(node, decide, types=(_Node, GenericAlias(tuple, (Duties | None, kind))))
        self.duties = duties or self.duties
        if duties and (status := own_status()):
            status.put("has_replicas", bool(duties.replicas))
        return answer

    def _decide(self, nodes: list[_Node]) -> Duties:
        if self._replicas is None:
            duties = _duties_for(nodes, 1)
            # Two checkpoints, and a third while one is uploaded.
            fits = all(3 * size < nodes[leader].room_bytes for leader, size in duties.leaders.items())
            return duties if fits else _duties_for(nodes, 0)
        count = len({node.name for node in nodes})
        if self._replicas >= count and not self._has_warned:
            self._has_warned = True
            log.warning("Local(replicas=%d) needs more nodes than the %d of this job.", self._replicas, count)
        return _duties_for(nodes, self._replicas)


def _duties_for(nodes: list[_Node], count: int) -> Duties:
    copies = place_replicas([node.name for node in nodes], count)
    first: dict[str, int] = {}
    leaders: dict[int, int] = {}
    for rank, node in enumerate(nodes):
        leader = first.setdefault(node.name, rank)
        leaders[leader] = leaders.get(leader, 0) + sum(nodes[r].size_bytes for r in [rank, *copies.get(rank, ())])
    replicas = {
        rank: [(owner, address) for owner in owners if (address := nodes[owner].address)]
        for rank, owners in copies.items()
    }
    # Rounded up, so that a value which grows by a few bytes does not have the duties sent again.
    return Duties({leader: size + -size % _ROUNDING_BYTES for leader, size in leaders.items()}, replicas)
