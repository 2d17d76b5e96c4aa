"""When a save is due."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from waypost.units import to_seconds

# What a run is taken to have survived before it has a history, which also damps its first failures.
_PRIOR_SECONDS = 4 * 3600.0
_SHARE = 0.02
LONGEST_SNAPSHOT_GAP_S = 30.0


class _NotGiven(str):
    """Equal to its text, and yet told from the same text in a script."""


DEFAULT_EVERY: str = _NotGiven("10m")


def best_interval(cost_s: float, mtbf_s: float) -> float:
    """The seconds between saves that lose the least time to saving and to failures together.

    Young's sqrt(2 * cost * MTBF), with Daly's terms for a cost that is not small beside the MTBF.
    """
    if cost_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = cost_s / (2 * mtbf_s)
    return math.sqrt(2 * cost_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s


class Schedule:
    """`every` as a number of steps, a duration, "auto" or None. Only the first rank's clock counts."""

    def __init__(
        self,
        every: int | str | timedelta | None,
        mtbf: str | timedelta | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._steps = self._seconds = None
        self._auto = isinstance(every, str) and every == "auto"
        if isinstance(every, int) and not isinstance(every, bool):
            if every < 1:
                raise ValueError(f"every must be at least 1, not {every}. Give every=None to save only on request.")
            self._steps = every
        elif isinstance(every, str | timedelta):
            self._seconds = None if self._auto else to_seconds(every, name="every")
        elif every is not None:
            raise TypeError(f'every is an int of steps, a duration such as "10m", or "auto"; not {every!r}.')
        if mtbf is not None and not self._auto:
            raise ValueError('mtbf is used only by every="auto".')
        self._mtbf_s = None if mtbf is None else to_seconds(mtbf, name="mtbf")
        self._milestones: list[int] = []
        self.is_set, self.is_default = every is not None, isinstance(every, _NotGiven)
        self.is_in_steps = self._steps is not None
        self.is_timed = self.is_set and not self.is_in_steps
        self._clock = clock
        self.cost_s: float | None = None
        """What the last save took from training."""
        self.resumed(age_s=0.0, trained_s=0.0, restarts=0)
        self._stepped_at, self._step_s = clock(), 0.0

    def resumed(self, *, age_s: float, trained_s: float, restarts: int, cost_s: float = 0.0) -> None:
        """Count from the commit that was resumed, or a job that fails often would never come to save."""
        now, self.cost_s = self._clock(), self.cost_s or cost_s or None
        self._saved_at, self._born_at, self.restarts = now - max(age_s, 0.0), now - trained_s, restarts

    def stepped(self) -> None:
        now = self._clock()
        self._stepped_at, self._step_s = now, now - self._stepped_at

    def saving(self) -> None:
        self._saved_at = self._clock()

    @property
    def trained_s(self) -> float:
        return self._clock() - self._born_at

    @property
    def interval_s(self) -> float | None:
        if not self._auto:
            return self._seconds
        if self.cost_s is None:
            return 0.0  # Save now, to learn the cost.
        return best_interval(self.cost_s, self._mtbf_s or (self.trained_s + _PRIOR_SECONDS) / (self.restarts + 1))

    def insist_on(self, *intervals: int | None) -> None:
        """A clock would hardly ever come upon the steps that these divide, so a timed schedule saves at them too."""
        if self._auto or self._seconds is not None:
            self._milestones = list(filter(None, intervals))

    def is_due_at(self, step: int) -> bool:
        return step > 0 and self.was_due_between(step - 1, step)

    def was_due_between(self, first: int, last: int) -> bool:
        """Whether a save was due after step `first`, up to `last`."""
        return any(first // each < last // each for each in ([self._steps] if self._steps else self._milestones))

    def is_time(self, *, cost_s: float | None = None) -> bool:
        """`cost_s` is what the last save took from training, if that is known."""
        self.cost_s = cost_s or self.cost_s
        interval = self.interval_s
        return interval is not None and self._clock() - self._saved_at >= interval

    def is_time_next(self) -> bool:
        """Whether it will be when the step that is under way ends, if that takes as long as the last."""
        interval = self.interval_s
        return interval is not None and self._stepped_at + self._step_s - self._saved_at >= interval

    def charge(self, cost_s: float) -> None:
        """What a snapshot has taken from training."""


class Budget(Schedule):
    """Snapshots as often as costs a fixed share of the time. The first ones come at once, since they cost more."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__("auto", clock=clock)
        self._costs = deque([0.0, 0.0], maxlen=5)

    def charge(self, cost_s: float) -> None:
        self._costs.append(cost_s)

    @property
    def interval_s(self) -> float:
        # A median, so that one slow moment of the machine does not put many steps at risk.
        return min(statistics.median_low(self._costs) / _SHARE, LONGEST_SNAPSHOT_GAP_S - self._step_s)
