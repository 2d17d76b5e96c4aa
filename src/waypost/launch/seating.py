"""Who sits where in torchrun's rendezvous. This is the one file that knows its private parts.

torchrun keeps the nodes beyond --nnodes waiting, but at each round it gives the seats to the first comers, and ranks by
their names. Here a node keeps its seat and its rank until it leaves or is lost, and a spare takes only a free seat.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as torchs
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, _Action

_SMALL_JOB_NODES, _QUICK_POLL_S = 64, 0.05
_TAKING = (_Action.ADD_TO_PARTICIPANTS, _Action.ADD_TO_WAIT_LIST, _Action.REMOVE_FROM_REDUNDANCY_LIST)


class _Seats(msgspec.Struct):
    round: int
    holders: list[str]


def keep_ranks(before: Sequence[int | None]) -> list[int]:
    """Each node's rank, given the one that it had. As many as can keep theirs, and the others fill the gaps."""
    kept = {rank: node for node, rank in enumerate(before) if rank is not None and rank < len(before)}
    ranks, free = {node: rank for rank, node in kept.items()}, (n for n in range(len(before)) if n not in kept)
    return [ranks[node] if node in ranks else next(free) for node in range(len(before))]


class Seating:
    def __init__(self, handler: Any, rank: int | None, while_waiting: Callable[[], None]) -> None:
        """`rank` is the one that this node has had. `while_waiting` is called while it has no seat, and may raise."""
        self._handler = handler
        self.store: Any = PrefixStore(f"waypost.{handler.get_run_id()}", self._handler._store)
        self.rank, self._round, self._while_waiting = rank, -1, while_waiting
        self._name, self.most = str(handler._this_node), int(handler.settings.max_nodes)
        self._missed: dict[str, float] = {}
        self._grace_s = 2 * handler.settings.keep_alive_interval.total_seconds()
        self._run, self._world = self._handler._op_executor.run, self._handler._get_world
        self._handler._op_executor.run, self._handler._get_world = self._run_in_turn, self._take_rank
        self._handler.num_nodes_waiting = self._joiners
        self.legacy: bytes | None = None
        """What a node that gave up its seat has left for the one that takes it."""
        self._is_quick = self.most <= _SMALL_JOB_NODES
        if self._is_quick:  # torch looks once a second, at a state that may be a second old.
            vars(torchs)["_delay"] = lambda seconds: time.sleep(_QUICK_POLL_S)
            self._grace_s /= 2

    @property
    def _state(self) -> Any:
        return self._handler._state_holder.state

    @property
    def spares(self) -> int:
        return len(self._state.redundancy_list)

    @property
    def is_spare(self) -> bool:
        return self._handler._this_node in self._state.redundancy_list

    def is_over(self) -> bool:
        return bool(self._state.closed)

    def look(self) -> int:
        """For a node that has left: how many others show signs of life."""
        self._handler._state_holder.sync()
        return len(self._state.last_heartbeats)

    def leave(self, legacy: bytes) -> None:
        """Free this node's seat at once, which torch would only do once the node had fallen silent."""
        self._handler._stop_heartbeats()
        with suppress(RuntimeError, RendezvousError):
            self.store.set(f"left/{self._round}/{self._name}", legacy)
            self._run(torchs._RendezvousExitOp(), time.monotonic() + 10)

    def _joiners(self) -> int:
        """A job that is full is not started anew for a spare that has lost the race for a seat."""
        waiting = DynamicRendezvousHandler.num_nodes_waiting(self._handler)
        return waiting if len(self._state.participants) < self.most else 0

    def _run_in_turn(self, operation: Callable[[Any, float], _Action], *arguments: Any, **options: Any) -> None:
        def decide(context: Any, deadline: float) -> _Action:
            state, node = context.state, context.node
            if node in state.participants:
                return operation(context, deadline)
            self._while_waiting()
            if state.complete and len(state.participants) >= self.most and node in state.wait_list:
                return _Action.REMOVE_FROM_WAIT_LIST
            if (action := operation(context, deadline)) in _TAKING and not self._has_a_seat_for_me(state):
                return _Action.KEEP_ALIVE if torchs._should_keep_alive(context) else _Action.SYNC
            return action

        if not isinstance(operation, torchs._RendezvousJoinOp):
            self._run(operation, *arguments, **options)
            return
        holder = self._handler._state_holder
        usual_s, holder._cache_duration = holder._cache_duration, 0 if self._is_quick else holder._cache_duration
        try:
            self._run(decide, *arguments, **options)
        finally:
            holder._cache_duration = usual_s

    def _has_a_seat_for_me(self, state: Any) -> bool:
        if not self.store.check(["seats"]):
            return True
        seats = msgspec.json.decode(self.store.get("seats"), type=_Seats)
        if seats.round == self._round:
            return True
        # Between two rounds, a node is for a moment in none of torch's lists.
        alive, now = set(map(str, state.last_heartbeats)), time.monotonic()
        self._missed = {name: self._missed.get(name, now) for name in seats.holders if name not in alive}
        gone = {name for name, since in self._missed.items() if now - since > self._grace_s}
        for name in self._missed:
            if self.store.check([key := f"left/{seats.round}/{name}"]):
                gone.add(name)
                self.legacy = self.store.get(key)
        taken = {*seats.holders, *map(str, state.participants)} - gone - {self._name}
        return len(taken) < self.most

    def _take_rank(self) -> tuple[int, int]:
        (place, size), store = self._world(), self._handler._get_store()
        self._round, self._missed = self._state.round, {}
        store.set(f"waypost/had/{place}", msgspec.json.encode((self._name, self.rank)))
        if place == 0:
            posts = store.multi_get([f"waypost/had/{each}" for each in range(size)])
            had = [msgspec.json.decode(post, type=tuple[str, int | None]) for post in posts]
            self.store.set("seats", msgspec.json.encode(_Seats(self._round, [name for name, _ in had])))
            store.set("waypost/ranks", msgspec.json.encode(keep_ranks([rank for _, rank in had])))
        self.rank = rank = msgspec.json.decode(store.get("waypost/ranks"), type=list[int])[place]
        return rank, size
