"""What the Checkpointers of one process must settle among themselves."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

_open: list[Sibling] = []
_clock = itertools.count(1)
os.register_at_fork(after_in_child=_open.clear)


class Sibling:
    """One open Checkpointer, as the others see it. All ranks make the same calls, and so come to the same answers."""

    def __init__(self, group: object, rescue: Callable[[], None]) -> None:
        self._group, self.rescue = group, rescue
        self.is_in_steps = False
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
