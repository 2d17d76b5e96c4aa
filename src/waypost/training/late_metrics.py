"""A metric that a loop of the script's own gives after `maybe_save` or `save`, and before it trains on.

The metric was measured on the weights of that step, so it must not label those of the next.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from waypost.cluster.channel import connected
from waypost.errors import CheckpointError
from waypost.state import torch_private
from waypost.training.loop import Loop

_WAIT_S = 10.0


class LateMetrics:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._core = loop, loop.core
        self._step: int | None = None
        self._marks = (0, 0, 0)
        self._calls, self._keys = 0, ""
        self.owes_a_save = False
        """The script has not said that its state is whole where it observes, so that save must not stay the newest."""

    def _marks_now(self) -> tuple[int, int, int]:
        return self._loop.position.restores, self._core.tracker.updates, torch_private.graph_nodes_made()

    @contextmanager
    def at_boundary(self, step: int) -> Iterator[None]:
        yield
        self._step, self._marks, self._calls, self.owes_a_save = step, self._marks_now(), 0, False
        self._keys = self._keys or self._core.ranks.job().channel.new_key()

    def _is_late(self) -> bool:
        """No update has been made, and no forward pass that one could come from."""
        *counts, nodes = self._marks_now()
        if self._step is None or counts != list(self._marks[:2]):
            return False
        models = [view.module for view in self._core.tracker.models.views()]
        is_evaluating = bool(models) and not any(each.training for each in models)
        return self._core.tracker.has_optimizers and (nodes == self._marks[2] or is_evaluating)

    def observed(self, metrics: Mapping[str, Any]) -> None:
        """Any ranks may call this."""
        assert self._core.best
        if not (names := sorted(self._core.best.names & metrics.keys())) or not self._is_late():
            return
        step, observer = self._step, self._loop.observer
        assert step is not None
        if saved := self._core.holding(step, at_location=True):
            values = observer.metrics(None)
            saved.wait().score(**{name: values[name] for name in names})
            observer.begin_step()
        elif self._all_have_come():
            self._loop.label_again(step)
            self.owes_a_save = self._core.holding(step, at_location=True) is not None
        else:
            observer.begin_step()
            observer.refuse_at_the_next_step(
                CheckpointError(
                    f"{' and '.join(names)} came after step {step} had been passed over, and not on all ranks, so its "
                    "weights could not be saved for Keep. Give it before maybe_save(), or on every rank."
                )
            )

    def _all_have_come(self) -> bool:
        """The answer is the same on all ranks that ask."""
        size, values = self._core.ranks.size, self._core.ranks.job().channel.values
        if values is None:
            return True
        self._calls += 1
        key, deadline = f"{self._keys}/{self._marks[0]}/{self._step}/{self._calls}", time.monotonic() + _WAIT_S
        with connected("observe()"):
            count = values.add(key, 1)
            while count < size and time.monotonic() < deadline:
                time.sleep(0.002)
                count = values.add(key, 0)
            return values.compare_set(f"{key}/all", b"", b"%d" % (count >= size)) == b"1"
