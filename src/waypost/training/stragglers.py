"""Finding the rank that the others keep waiting for. Whole steps cannot show it, since collectives even them out."""

from __future__ import annotations

import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from waypost.cluster.waits import DeviceWork, HostWork, uses_nccl
from waypost.events import StragglerFound
from waypost.parallel import Latch, Task

BLOCK_STEPS = 5
_BLOCKS_IN_A_ROW, _MOST_OPEN, _MOST_NAMED = 5, 32, 8
_MEASURE_EVERY_S = 30.0
_LEAST_SHARE, _LEAST_S = 0.15, 0.003


class Work(msgspec.Struct, array_like=True):
    """One rank's block of steps. The seconds are those of one step."""

    block: int
    step: int
    own_s: float
    whole_s: float


class Timer:
    """Measures this rank's own work in some blocks of steps: at first in all, later in about two a minute.

    The gaps are powers of two, so ranks that choose different ones still have blocks in common.
    """

    def __init__(self, report: Callable[[Work], None], is_stalling: Callable[[], bool]) -> None:
        self._report, self._is_stalling = report, is_stalling
        self._calls, self._step, self._block_began, self._block_s = -1, 0, 0.0, 0.0
        self._end: Latch | None = None
        self._wholes: list[float] = []
        """How long the block took, once it has been completed."""
        self._meter: HostWork | DeviceWork | None = None

    def stepped(self, step: int) -> None:
        """The first step is not measured, since it may compile."""
        self._calls, self._step = self._calls + 1, step
        block, within = divmod(self._calls, BLOCK_STEPS)
        if within:
            if self._meter:
                self._meter.between_steps()
            return
        now = time.monotonic()
        self._block_s, self._block_began = now - self._block_began, now
        if self._end:
            self._wholes.append(self._block_s)
        self.stop()
        gap = max(1, int(min(block / 4, _MEASURE_EVERY_S / max(self._block_s, 1e-6))))
        if block % (1 << gap.bit_length() - 1) == 0:
            self._start(block)

    def stop(self) -> None:
        if self._end:
            self._end.set()
        self._end = self._meter = None

    def _start(self, block: int) -> None:
        meter: HostWork | DeviceWork | None
        if uses_nccl():
            meter = DeviceWork() if os.environ.get("TORCH_NCCL_ENABLE_TIMING", "0") != "0" else None
        else:
            meter = HostWork(threading.get_ident(), threading.get_native_id()) if os.path.isdir("/proc/self") else None
        if meter is None:
            return
        end, wholes = Latch(), list[float]()

        def measure() -> None:
            with suppress(OSError):  # The thread that trained has ended.
                own_s = meter.measure(end, self._is_stalling)
                if own_s is not None and wholes:
                    self._report(Work(block, self._step, own_s / BLOCK_STEPS, wholes[0] / BLOCK_STEPS))

        self._meter, self._end, self._wholes = meter, end, wholes
        Task("waypost-timer", measure, daemon=True).start()


class _Excess(NamedTuple):
    own_s: float
    others_s: float


class Judge:
    """On the first rank. A rank is named once, when it has been slow in each of the last five blocks."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = members
        self._open: dict[int, dict[int, tuple[str, Work]]] = {}
        self._slow: deque[dict[int, _Excess]] = deque(maxlen=_BLOCKS_IN_A_ROW)
        self._named: set[int] = set()

    def hear(self, rank: int, host: str, work: Work) -> Iterator[StragglerFound]:
        block = self._open.setdefault(work.block, {})
        block[rank] = host, work
        if len(self._open) > _MOST_OPEN:
            del self._open[min(self._open)]
        if len(block) < len(self._members):
            return
        self._open.pop(work.block, None)
        self._slow.append(_slow_ranks([block[each][1] for each in range(len(block))]))
        always = set(self._slow[0]).intersection(*self._slow) if len(self._slow) == _BLOCKS_IN_A_ROW else set()
        self._named &= set().union(*self._slow)  # One that has recovered can be named again.
        for slow in sorted(always - self._named)[:_MOST_NAMED]:
            own_s, others_s = map(statistics.median, zip(*(each[slow] for each in self._slow), strict=True))
            named, host = self._members[slow], block[slow][0]
            text = (
                f"rank {named} on {host} is a straggler: its own work takes {own_s * 1000:,.0f} ms a step, "
                f"and the other ranks' {max(0, others_s) * 1000:,.0f} ms"
            )
            yield StragglerFound(work.step, named, host, own_s, others_s, text)
        self._named |= always


def _slow_ranks(works: list[Work]) -> dict[int, _Excess]:
    """Those that take longer than most others, by a good part of a step."""
    ordered = sorted(work.own_s for work in works)
    others_s = ordered[(len(ordered) - 1) // 2]
    margin_s = max(_LEAST_S, _LEAST_SHARE * statistics.median(work.whole_s for work in works))
    return {rank: _Excess(work.own_s, others_s) for rank, work in enumerate(works) if work.own_s > others_s + margin_s}
