"""Metrics as they are observed, taken without waiting for a device."""

from __future__ import annotations

from typing import Any

import torch

from waypost.engine.arguments import metric_value
from waypost.state import torch_private


class Reading:
    """The value that a metric had when it was observed, which may still be on its way from a GPU."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self._arrival: torch.cuda.Event | None = None
        if torch_private.is_dtensor(value):
            value = torch_private.local_tensor(value)  # Gathering it would need the ranks that do not observe.
        if isinstance(value, torch.Tensor) and value.is_cuda and value.numel() == 1:
            self._value = value.detach().to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(value.device).record_event()
        else:
            self._value = metric_value(name, value)

    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def value(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
            self._value, self._arrival = metric_value(self.name, self._value), None
        return self._value
