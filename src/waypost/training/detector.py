"""Scoring a value against those that came before it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any


class OutlierDetector:
    """The z-score of each value against the `window` finite values before it.

    A value is scored before it enters the window: from inside, no score could pass the root of its size.
    """

    def __init__(self, window: int = 100) -> None:
        if isinstance(window, bool) or not isinstance(window, int):
            raise TypeError(f"window is a number of values, not {window!r}.")
        if window < 2:
            raise ValueError(f"window must be at least 2, not {window}.")
        self.window = window
        self._values: deque[float] = deque(maxlen=window)

    def score(self, value: float) -> float:
        """How many deviations `value` lies above the mean: 0 until the window is full, inf if not finite."""
        value = float(value)
        if not math.isfinite(value):
            return math.inf
        if len(self._values) < self.window:
            return 0.0
        mean = math.fsum(each / self.window for each in self._values)
        # Not below the rounding of a float32, or a constant metric would make its last digit a spike.
        deviation = max(math.hypot(*(each - mean for each in self._values)) / math.sqrt(self.window), abs(mean) * 1e-7)
        if deviation == 0:
            return math.copysign(math.inf, value) if value else 0.0
        return (value - mean) / deviation

    def update(self, value: float) -> float:
        """Score `value`, and then add it to the window if it is finite."""
        score = self.score(value)
        if math.isfinite(value := float(value)):
            self._values.append(value)
        return score

    def state_dict(self) -> dict[str, Any]:
        return {"values": list(self._values)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._values = deque(map(float, state["values"]), maxlen=self.window)
