"""The guard: watching metrics for NaN and spikes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch

from waypost.device import Arrival, Device
from waypost.state import torch_private
from waypost.state.small_values import metric_value

Skips = dict[str, tuple[int, int]]


class Reading:
    """The value that a metric had when it was observed, which may still be on its way from a GPU."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self._value: Any
        self._arrival: Arrival | None = None
        if torch_private.is_dtensor(value):
            value = torch_private.local_tensor(value)  # Gathering it would need the ranks that do not observe.
        if isinstance(value, torch.Tensor) and (device := Device.of(value)) and value.numel() == 1:
            # A graph that is being captured computes nothing, and its replays do not come by here.
            self._value, self._arrival = (None, None) if device.is_capturing else device.fetch(value)
        else:
            self._value = metric_value(name, value)

    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.has_come()

    def value(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
            self._value, self._arrival = metric_value(self.name, self._value), None
        return self._value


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


@dataclass(frozen=True, kw_only=True)
class Guard:
    """What to do when one of `metrics` is not finite, or lies `threshold` deviations above its last `window`.

    "warn" logs it, "stop" raises `SpikeError`, and "rollback" returns, inside `Checkpointer.steps`, to the
    last healthy checkpoint and skips the batches at fault, at most `max_rollbacks` times in the run's life.
    With `replicas`, so is a save at which the copies of a parameter under DDP or HSDP differ.
    """

    metrics: Sequence[str] = ("loss", "grad_norm")
    window: int = 100
    threshold: float = 10.0
    action: Literal["warn", "stop", "rollback"] = "rollback"
    max_rollbacks: int = 3
    replicas: bool = True

    def __post_init__(self) -> None:
        names = (self.metrics,) if isinstance(self.metrics, str) else self.metrics
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(n, str) for n in names):
            raise TypeError(f'Guard\'s metrics are names such as ("loss",), not {self.metrics!r}.')
        if not names:
            raise ValueError("Guard's metrics are empty, so it would watch nothing.")
        object.__setattr__(self, "metrics", tuple(sorted(names) if isinstance(names, set | frozenset) else names))
        OutlierDetector(self.window)
        if isinstance(self.threshold, bool) or not isinstance(self.threshold, int | float):
            raise TypeError(f"Guard's threshold is a number of deviations, not {self.threshold!r}.")
        if not self.threshold > 0:
            raise ValueError(f"Guard's threshold must be above 0, not {self.threshold}.")
        if self.action not in ("warn", "stop", "rollback"):
            raise ValueError(f'Guard\'s action must be "warn", "stop" or "rollback", not {self.action!r}.')
        if type(self.max_rollbacks) is not int or self.max_rollbacks < 0:
            raise ValueError(f"Guard's max_rollbacks must be an int, 0 or more, not {self.max_rollbacks!r}.")
        if not isinstance(self.replicas, bool):
            raise TypeError(f"Guard's replicas must be True or False, not {self.replicas!r}.")


class Alarm(msgspec.Struct, array_like=True):
    step: int
    cause: str
    skips: Skips
    """The positions that each stream of batches went through in that step."""
    is_of_replicas: bool = False
    """Then all ranks raise it, and its cause may lie at any step since they were last compared."""


class Watch:
    """One rank's detectors, and the first alarm that the ranks have not yet dealt with."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.has_readings = False
        self._loaded: Mapping[str, Any] = {}
        self.restored()

    def restored(self) -> None:
        """Go on from the windows that were just loaded, or from empty ones if the checkpoint had none."""
        self.alarm: Alarm | None = None
        self._detectors = {name: OutlierDetector(self._guard.window) for name in self._guard.metrics}
        for name in self._detectors.keys() & self._loaded.keys():
            self._detectors[name].load_state_dict(self._loaded[name])
        self._loaded = {}
        self._waiting: deque[tuple[int, Reading, Skips, bool]] = deque()
        self._alarming: set[str] = set()

    @property
    def healthy(self) -> bool:
        """Whether the state may be resumed from. After a mere warning it may, once the metric is back."""
        return not self._alarming and (self.alarm is None or self._guard.action == "warn")

    def add(self, step: int, readings: Sequence[Reading], skips: Skips, *, scaled: bool) -> None:
        """`scaled`: a `GradScaler` is at work, and skips the steps whose gradients overflow."""
        self._waiting += [(step, each, skips, scaled) for each in readings if each.name in self._detectors]
        self.has_readings |= bool(self._waiting)

    def catch_up(self, *, wait: bool) -> None:
        """Score the readings that have arrived; with `wait`, all of them."""
        while self._waiting and (wait or self._waiting[0][1].is_ready()):
            step, reading, skips, scaled = self._waiting.popleft()
            name, value = reading.name, reading.value()
            if not isinstance(value, int | float) or (scaled and "norm" in name and not math.isfinite(value)):
                continue
            score = self._detectors[name].update(value)
            if math.isfinite(value) and score <= self._guard.threshold:
                self._alarming.discard(name)
                continue
            self._alarming.add(name)
            how_far = f", {score:.3g} deviations above its recent mean" if math.isfinite(value) else ""
            if self.alarm is None:
                self.alarm = Alarm(step, f"{name} was {value:.6g}{how_far}", skips)

    def state_dict(self) -> dict[str, Any]:
        return {name: detector.state_dict() for name, detector in self._detectors.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state


def fullest(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a new world size: of each metric's windows, the first of those with the most values."""
    names = {name for state in states for name in state}
    return {
        name: max((state[name] for state in states if name in state), key=lambda each: len(each["values"]))
        for name in names
    }
