"""torchrun's agent as `waypost run` has it: it waits as a spare, gives up its seat, and briefs new nodes."""

from __future__ import annotations

import secrets
import signal
import time
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.utils.api import macros
from torch.distributed.launcher import api as launching

from waypost.launch.connections import is_listening_on
from waypost.launch.courier import Courier
from waypost.launch.kept_workers import KeptWorkers
from waypost.launch.node import Node, say
from waypost.launch.reports import DRAINED, History
from waypost.launch.seating import Seating

_LINGER_S, _DESERTED_S, _OFFER_EVERY_S = 1.5, 900.0, 0.5


class NodeAgent:
    """It outlasts torchrun's own agent, which ends whenever the rendezvous is lost."""

    def __init__(self, node: Node, courier: Courier | None, port: int) -> None:
        """A job that no other node can join has no `courier`. `port` is that of the rendezvous."""
        self._node, self._courier, self._port, self._workers = node, courier, port, KeptWorkers(node)
        self._spec: WorkerSpec | None = None
        self._seating: Seating | None = None
        self._store: Any = None
        self._last_end, self._next_offer = b"", 0.0
        self.is_spare = False
        vars(launching)["LocalElasticAgent"] = self._torchruns_agent()

    def _torchruns_agent(self) -> type[LocalElasticAgent]:
        ours = self

        class Agent(LocalElasticAgent):
            def run(self, *arguments: Any, **options: Any) -> RunResult:
                ours._begin(self._worker_group.spec)
                try:
                    result: RunResult = super().run(*arguments, **options)
                    return result
                finally:
                    with suppress(RuntimeError, RendezvousError):
                        ours._end()

            def _rendezvous(self, worker_group: WorkerGroup) -> None:
                ours._before_round()
                super()._rendezvous(worker_group)
                ours._after_round(worker_group)

            def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
                result: RunResult = super()._monitor_workers(worker_group)
                ours._while_training(worker_group)
                if result.is_failed() and ours._node.get("regroups_by_plan", bool):
                    self._remaining_restarts += 1
                return result

        return Agent

    def _begin(self, spec: WorkerSpec) -> None:
        self._spec, rank = spec, self._seating.rank if self._seating else None
        if self._courier:
            self._courier.open(spec.local_world_size)
            if isinstance(spec.rdzv_handler, DynamicRendezvousHandler):
                self._seating = Seating(spec.rdzv_handler, rank, self._while_waiting)
                self._store = self._seating.store
                self._last_end = self._told_end()  # A store that outlives its jobs has an earlier one's.

    def _before_round(self) -> None:
        self._node.delete("regroups_by_plan")
        if (ending := self._node.ending()) and ending[0] == DRAINED and self._node.is_leaving():
            if self._seating:
                self._leave(self._seating)
                if is_listening_on(self._port):
                    self._host_until_the_end(self._seating, ending[1])
            _stop()

    def _after_round(self, group: WorkerGroup) -> None:
        if self.is_spare:
            say("this spare has taken a seat.")
        self.is_spare = False
        if self._courier and group.group_rank is not None and group.group_world_size:
            if self._seating is None:
                self._store = PrefixStore("waypost", group.store)
            if self._history() is None:
                self._courier.collect(self._store, group.group_world_size, is_last=True)
                if self._seating and self._seating.legacy:  # It may have been the only node that knew.
                    self._node.status(0).put("history", msgspec.json.decode(self._seating.legacy, type=History | None))
            self._courier.announce(self._store, group.group_rank)
        if self._seating:
            self._node.put("spares", self._seating.spares)

    def _while_training(self, group: WorkerGroup) -> None:
        if self._seating:
            self._node.put("spares", self._seating.spares)
        if self._courier and group.group_rank == 0 and time.monotonic() > self._next_offer:
            self._next_offer = time.monotonic() + _OFFER_EVERY_S
            with suppress(RuntimeError):
                self._courier.offer(self._store)

    def _while_waiting(self) -> None:
        assert self._seating and self._courier and self._spec
        if self._seating.is_spare and not self.is_spare:
            self.is_spare = True
            say(f"all {self._seating.most} seats are taken, so this node waits as a spare.")
            if not getattr(self._spec, "numa_options", None):  # torchrun binds a process as it starts it.
                arguments = [
                    macros.substitute(list(self._spec.args), str(n)) for n in range(self._spec.local_world_size)
                ]
                self._workers.start_ahead([[str(self._spec.entrypoint), *each] for each in arguments])
        if self.is_spare:
            if (code := self._jobs_exit_code(self._seating)) is not None:
                self._node.end_with(code, f"the job has ended with code {code}, and has not needed this spare.")
                _stop()
            if self._history() is None:
                self._courier.collect(self._store, self._seating.most)

    def _end(self) -> None:
        if not (self._seating and (ending := self._node.ending())):
            return
        if self._node.is_leaving():
            self._leave(self._seating)
        elif not self.is_spare:
            self._store.set("ended", msgspec.json.encode((secrets.token_hex(8), ending[0])))
        if is_listening_on(self._port) and (self._seating.spares or self._node.is_leaving()):
            time.sleep(_LINGER_S)  # For the others to read the end while the store stands.

    def _leave(self, seating: Seating) -> None:
        seating.leave(msgspec.json.encode(self._history()))

    def _host_until_the_end(self, seating: Seating, why: str) -> None:
        say(f"{why} This node hosts the rendezvous, so it stays until the job ends, without training.")
        last_seen = time.monotonic()
        while self._jobs_exit_code(seating) is None and time.monotonic() - last_seen < _DESERTED_S:
            time.sleep(0.2)
            last_seen = time.monotonic() if seating.look() else last_seen

    def _jobs_exit_code(self, seating: Seating) -> int | None:
        if (told := self._told_end()) != self._last_end:
            return msgspec.json.decode(told, type=tuple[str, int])[1]
        return 1 if seating.is_over() else None

    def _told_end(self) -> bytes:
        return bytes(self._store.get("ended")) if self._store.check(["ended"]) else b""

    def _history(self) -> History | None:
        return self._node.status(0).get("history", History)


def _stop() -> NoReturn:
    """After any other exception, torchrun would close the rendezvous for all nodes."""
    raise SignalException("This node is done.", signal.SIGTERM)
