"""What the ranks settle between two steps: whether to save, stop or roll back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from waypost.cluster.channel import Channel, Operation, connected
from waypost.cluster.gate import Gate, StopGate
from waypost.cluster.groups import job_of
from waypost.training.guard import Alarm

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class News(msgspec.Struct, array_like=True):
    """What one rank brings to a meeting, and what all take from it."""

    alarm: Alarm | None = None
    signal: str | None = None
    save: bool = False
    save_locally: bool = False
    metrics: dict[str, Any] = {}
    has_watched: bool = False
    """Whether the guard has been given any of its metrics."""
    stop: bool = False


def pool(each: list[News]) -> News:
    """The earliest alarm, any signal, any wish to save, and the lowest rank's word on each metric."""
    alarms = [(news.alarm.step, rank, news.alarm) for rank, news in enumerate(each) if news.alarm]
    alarm = None
    if alarms:
        step, rank, first = min(alarms, key=lambda found: found[:2])
        alarm = Alarm(step, f"{first.cause} on rank {rank}" if len(each) > 1 else first.cause, first.skips)
    return News(
        alarm,
        next((news.signal for news in each if news.signal), None),
        any(news.save for news in each),
        any(news.save_locally for news in each),
        {name: value for news in reversed(each) for name, value in news.metrics.items()},
        any(news.has_watched for news in each),
        any(news.stop for news in each),
    )


class Meetings:
    def __init__(self, group: ProcessGroup | None, timeout_s: float) -> None:
        self.group, self._timeout_s = group, timeout_s
        self._gate: Gate | None = None
        self._stop_gate: StopGate | None = None

    @property
    def channel(self) -> Channel:
        return job_of(self.group).channel

    @property
    def rank(self) -> int:
        return job_of(self.group).channel.rank

    @property
    def size(self) -> int:
        try:
            return job_of(self.group).channel.size
        except ValueError:  # The group has been destroyed.
            return 0

    def operation(self, label: str) -> Operation:
        return job_of(self.group).channel.operation(label, self._timeout_s)

    def is_called(self, *, wish: bool) -> bool:
        """Call on every rank after every step. It is True after the same step on all, and never waits."""
        if self._gate is None:
            return True
        with connected("maybe_save()"):
            return self._gate.must_meet(wish=wish)

    def must_stop_at_save(self, step: int, *, wish: bool) -> bool:
        """Call on every rank after starting a save. It is True for the same step on all, and never waits."""
        self._stop_gate = self._stop_gate or self.channel.stop_gate()
        with connected("save()"):
            return self._stop_gate.must_stop(step, wish=wish)

    def start_over(self) -> None:
        """The steps may go back, and the ranks may have been interrupted at different ones."""
        self._gate = self._stop_gate = None

    def meet(self, step: int, news: Callable[[], News], decide: Callable[[News], None]) -> News:
        """Pool all ranks' news; the first rank may `decide` to change the result."""
        gate, self._gate = self._gate, None

        def settle(each: list[News]) -> News:
            if gate:
                gate.remove()
            decide(pooled := pool(each))
            return pooled

        with self.operation(f"maybe_save(step={step})") as operation:
            agreed = operation.agree(news(), settle, types=(News, News))
        self._gate = operation.gate()
        return agreed

    def on_first(self, label: str, work: Callable[[], None]) -> None:
        """Do `work` on the first rank once all are here, and raise on all if it raises."""
        with self.operation(label) as operation:
            operation.from_first(work, None)

    def together(self, label: str, work: Callable[[], object]) -> None:
        """Do `work` on every rank, and raise on all if it raises on any."""
        with self.operation(label) as operation:
            work()
            operation.from_first(lambda: None, None)
