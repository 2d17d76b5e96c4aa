"""What a check finds, and how the ranks pool that."""

from __future__ import annotations

import socket
from collections.abc import Callable
from types import GenericAlias
from typing import Any, TypeVar

import msgspec

from waypost.cluster.board import name_ranks
from waypost.cluster.channel import Channel
from waypost.errors import CheckpointError
from waypost.parallel import Task

T = TypeVar("T")

_MEETING_S, _ROUND_S = 45.0, 20.0
_MOST_HOSTS, _MOST_PROBLEMS = 4, 4


class Check(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    ok: bool
    detail: str
    remedy: str = ""
    ranks: list[int] = []
    hosts: list[str] = []
    """Where it failed."""


class Problem(Exception):
    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.detail, self.remedy = detail, remedy


class HardwareProblem(Problem):
    """No setting mends it."""


class _Said(msgspec.Struct, array_like=True):
    host: str
    detail: str
    remedy: str | None = None
    """None if all was well."""


class Clinic:
    """All ranks make the same calls."""

    def __init__(self, channel: Channel, on_check: Callable[[Check], None]) -> None:
        self.rank, self.size, self._channel, self._on_check = channel.rank, channel.size, channel, on_check
        self.is_well = True
        channel.operation("waypost doctor", _MEETING_S)

    @property
    def is_on_one_machine(self) -> bool:
        return self._channel.is_on_one_machine

    def gather(self, own: T, kind: Any) -> list[T]:
        """What each rank gives."""
        with self._channel.operation("waypost doctor", _ROUND_S) as operation:
            return operation.agree(own, lambda each: each, types=(kind, GenericAlias(list, kind)))

    def check(self, name: str, work: Callable[[], str], *, limit_s: float, remedy: str) -> bool:
        """Whether `work` went well on all ranks. It raises a `Problem`, or returns what it found, if anything.

        `remedy` is for work that hangs, or meets an error of the system.
        """
        found: list[tuple[str, str | None]] = [(f"There was no answer within {limit_s:g} s.", remedy)]

        def run() -> None:
            try:
                found.append((work(), None))
            except Problem as problem:
                found.append((problem.detail, problem.remedy))
            except CheckpointError as error:  # Its first sentence is the cause, and the rest the remedy.
                cause, _, rest = str(error).partition(". ")
                found.append((f"{cause.rstrip('.')}.", rest or remedy))
            except Exception as error:
                found.append((f"{type(error).__name__}: {error}", remedy))

        Task("waypost-doctor", run, daemon=True).wait(limit_s)
        with self._channel.operation("waypost doctor", _ROUND_S) as operation:
            own = _Said(socket.gethostname(), *found[-1])
            checks = operation.agree(own, lambda each: _pool(name, each), types=(_Said, list[Check]))
        for check in checks:
            self.tell(check)
        return all(check.ok for check in checks)

    def tell(self, check: Check) -> None:
        self.is_well &= check.ok
        if self.rank == 0 and check.detail:
            self._on_check(check)


def _pool(name: str, said: list[_Said]) -> list[Check]:
    problems: dict[tuple[str, str], list[int]] = {}
    for rank, each in enumerate(said):
        if each.remedy is not None:
            problems.setdefault((each.detail, each.remedy), []).append(rank)
    checks = []
    for (detail, remedy), ranks in list(problems.items())[:_MOST_PROBLEMS]:
        hosts = list(dict.fromkeys(said[rank].host for rank in ranks))
        named = ", ".join(hosts[:_MOST_HOSTS]) + ", ..." * (len(hosts) > _MOST_HOSTS)
        where = f"On {name_ranks(ranks)} ({named}): " if len(said) > 1 else ""
        checks.append(Check(name=name, ok=False, detail=where + detail, remedy=remedy, ranks=ranks, hosts=hosts))
    return checks or [Check(name=name, ok=True, detail=said[0].detail)]
