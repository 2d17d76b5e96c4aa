"""A number over a run's steps, in a bounded size however many steps there are."""

from __future__ import annotations

import statistics

import msgspec

MOST_POINTS = 1000
_RECENT_POINTS = 20


class Point(msgspec.Struct, array_like=True, gc=False):
    """The values from step `first` to step `last`."""

    first: int
    last: int
    count: float
    """How many were finite. If none was, the next three mean nothing."""
    mean: float
    low: float
    high: float
    nonfinite: int = 0

    def absorb(self, later: Point) -> None:
        if later.count and self.count:
            self.mean += (later.mean - self.mean) * (later.count / (self.count + later.count))
            self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        elif later.count:
            self.mean, self.low, self.high = later.mean, later.low, later.high
        self.last, self.count = max(self.last, later.last), self.count + later.count
        self.nonfinite += later.nonfinite

    def share_after(self, step: int) -> float:
        return min(1.0, max(0, self.last - step) / max(1, self.last - self.first + 1))


class Curve(msgspec.Struct):
    """Whenever it has too many points, each comes to stand for twice as many steps. Spikes live on in `high`."""

    width: int = 1
    points: list[Point] = []

    def add(self, step: int, value: float | None, *, steps: int = 1) -> None:
        """`value` is that of each of the last `steps`; None if it was not finite. One out of turn is dropped."""
        if value is None:
            point = Point(step, step, 0, 0.0, 0.0, 0.0, 1)
        else:
            point = Point(step - steps + 1, step, steps, value, value, value)
        if not self.points or step >= self.points[-1].first:
            self._append(point)
        while len(self.points) > MOST_POINTS:
            finer, self.points, self.width = self.points, [], 2 * max(1, self.width)
            for point in finer:
                self._append(point)

    def _append(self, point: Point) -> None:
        width = max(1, self.width)
        if self.points and (point.last - 1) // width <= (self.points[-1].last - 1) // width:
            self.points[-1].absorb(point)
        else:
            self.points.append(point)

    def usual(self) -> float | None:
        """The median of its last values."""
        return statistics.median_low(point.mean for point in self.points[-_RECENT_POINTS:]) if self.points else None

    def sum_after(self, step: int) -> float:
        total = 0.0
        for point in reversed(self.points):
            if point.last <= step:
                break
            total += point.mean * point.count * point.share_after(step)
        return total

    def rewind(self, step: int) -> None:
        """Forget what came after `step`. A point that reaches past it keeps its mean and its extremes."""
        while self.points and self.points[-1].first > step:
            self.points.pop()
        if self.points and (point := self.points[-1]).last > step:
            point.count, point.last = point.count * (1 - point.share_after(step)), step
