"""What is settled between two steps, among the ranks and among the Checkpointers of one process."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Any

import msgspec

from waypost.cluster.board import KeyValues
from waypost.cluster.channel import connected
from waypost.cluster.groups import Ranks
from waypost.training.guard import Alarm

_open: list[Sibling] = []
_clock = itertools.count(1)
os.register_at_fork(after_in_child=_open.clear)


class Gate:
    """Lets any rank call all of them to a meeting between two steps, at one request a step and no waiting.

    One key holds the furthest boundary that any rank has reached, the last at which a snapshot is due, and "!" if all
    must meet at the furthest.

    The first rank to reach a boundary decides it, in one compare-and-set. A rank that comes later
    and wants a meeting books the next boundary that nobody has passed. A gate serves until its meeting.
    """

    def __init__(self, values: KeyValues | None, key: str) -> None:
        self._values, self._key = values, key
        self._reached = self._snapshot = 0
        self._meeting: int | None = None

    @property
    def is_at_snapshot(self) -> bool:
        return self._snapshot == self._reached

    def must_meet(self, *, wanted: bool, snapshot: bool = False) -> bool:
        """Call on every rank at every boundary. It is True at the same one on all, and so is `is_at_snapshot`.

        A rank may ask for a `snapshot` only once all have taken the last, so that none can miss one.
        """
        self._reached += 1
        if self._values is None:
            self._snapshot = self._reached * snapshot
            return wanted
        if self._meeting is None:
            before = b"%d %d" % (self._reached - 1, self._snapshot) if self._reached > 1 else b""
            after = b"%d %d%s" % (self._reached, self._reached if snapshot else self._snapshot, b"!" * wanted)
            now = self._values.compare_set(self._key, before, after)
            while True:
                furthest, self._snapshot = map(int, now.rstrip(b"!").split())
                if now.endswith(b"!"):
                    self._meeting = furthest
                if self._meeting or not wanted:
                    break
                now = self._values.compare_set(self._key, now, b"%d %d!" % (furthest + 1, self._snapshot))
        return self._meeting == self._reached

    def remove(self) -> None:
        """For one rank, once all have left the gate behind."""
        if self._values is not None:
            self._values.delete_key(self._key)


class StopGate:
    """Letting any rank stop all of them at a save, where saves are the only boundaries, and again with no waiting.

    One key holds the furthest step that any rank has passed, and "!" if all must stop at the next. It goes by steps,
    so a rank that skips a save stays in agreement.
    """

    def __init__(self, values: KeyValues | None, key: str) -> None:
        self._values, self._key = values, key

    def must_stop(self, step: int, *, wanted: bool) -> bool:
        if self._values is None:
            return wanted
        now = b""
        while not now.endswith(b"!"):
            passed = int(now or -1)
            if passed >= step and not wanted:
                return False
            now = self._values.compare_set(self._key, now, b"%d!" % passed if wanted else b"%d" % step)
        return step > int(now[:-1])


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
    mistake: str | None = None
    """Why the job must end, once it has saved this step."""


def pool(each: list[News]) -> News:
    """The earliest alarm, any signal, any request to save, and the lowest rank's word on each metric."""
    alarms = [(news.alarm.step, rank, news.alarm) for rank, news in enumerate(each) if news.alarm]
    alarm = None
    if alarms:
        step, rank, alarm = min(alarms, key=lambda found: found[:2])
        if len(each) > 1 and not alarm.is_of_replicas:
            alarm = Alarm(step, f"{alarm.cause} on rank {rank}", alarm.skips)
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
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._gate: Gate | None = None
        self._stop_gate: StopGate | None = None

    def pass_by(self, *, has_news: bool, snapshot: bool) -> News | None:
        """Call on every rank after every step. It gives all the same, and never waits. None calls for a meeting."""
        if self._gate is None:
            return None
        with connected("maybe_save()"):
            if self._gate.must_meet(wanted=has_news, snapshot=snapshot):
                return None
        return News(save_locally=self._gate.is_at_snapshot)

    def must_stop_at_save(self, step: int, *, wanted: bool) -> bool:
        """Call on every rank after starting a save. It is True for the same step on all, and never waits."""
        if self._stop_gate is None:
            channel = self._ranks.job().channel
            self._stop_gate = StopGate(channel.values, channel.new_key())
        with connected("save()"):
            return self._stop_gate.must_stop(step, wanted=wanted)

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

        with self._ranks.operation(f"maybe_save(step={step})") as operation:
            agreed = operation.agree(news(), settle, types=(News, News))
        self._gate = Gate(self._ranks.job().channel.values, operation.own_key("gate"))
        return agreed


class Sibling:
    """One open Checkpointer, as the others see it. All ranks make the same calls, and so come to the same answers."""

    def __init__(self, group: object, rescue: Callable[[], None]) -> None:
        self._group, self.rescue = group, rescue
        self.is_in_steps = self.has_resumed = False
        self.resumed_from = ""
        """When the checkpoint was made that it has resumed and not yet trained on from."""
        self.stop_signal: str | None = None
        """Set while a stop that one of them has agreed on is under way."""
        self._saved_for_stop: list[int] = []
        self._boundaries = 0, 0
        """On the clock that they share: the last two times that it was told of a step."""
        _open.append(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)

    def others(self) -> list[Sibling]:
        return [each for each in _open if each is not self and each._group is self._group]

    def at_boundary(self) -> None:
        self._boundaries, self.resumed_from = (self._boundaries[1], next(_clock)), ""

    @property
    def shares_its_loop(self) -> bool:
        """Whether another has resumed, and has been told of the last step too, or of none yet."""
        return any(each.has_resumed and not 0 < each._boundaries[1] < self._boundaries[0] for each in self.others())

    def may_exit(self, step: int, signal_name: str) -> bool:
        """This one has saved `step` for a stop. Have those that the same loop drives? If not, they are about to."""
        self._saved_for_stop.append(step)
        driven = [each for each in self.others() if each.is_in_steps or each._boundaries[1] > self._boundaries[0]]
        saved = [each._saved_for_stop for each in driven]
        # They stop at one step, unless a second round shows that they count their steps differently.
        is_time = all(steps[-1:] == [step] for steps in saved) or (all(saved) and len(self._saved_for_stop) > 1)
        for each in [self, *(self.others() if is_time else driven)]:
            each.stop_signal = None if is_time else signal_name
            if is_time:
                each._saved_for_stop = []
        return is_time
