"""The open Checkpointers of one process. Those that one loop drives have to stop, and to resume, together."""

from __future__ import annotations

import itertools
import os

_open: list[OpenCheckpointer] = []
_clock = itertools.count(1)
os.register_at_fork(after_in_child=_open.clear)


class OpenCheckpointer:
    """One Checkpointer, as the others see it. All ranks make the same calls, and so come to the same answers."""

    def __init__(self, group: object) -> None:
        self._group = group
        self.is_in_steps = self._has_resumed = False
        self._resumed_from = ""
        """When the checkpoint was made that it has resumed, until it trains on."""
        self.stop_signal: str | None = None
        """Set while a stop that one of them has agreed on is under way."""
        self._saved_for_stop: list[int] = []
        self._boundaries = 0, 0
        """On the clock that they share: the last two times that it was told of a step."""
        _open.append(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)

    def _others(self) -> list[OpenCheckpointer]:
        return [each for each in _open if each is not self and each._group is self._group]

    def set_in_steps(self, is_in_steps: bool) -> None:
        self.is_in_steps = is_in_steps

    def resumed(self, created: str) -> None:
        """`created` is when the checkpoint was made, or empty for a fresh start."""
        self._has_resumed, self._resumed_from = True, created

    def newest_resumed_by_others(self) -> str:
        return max((each._resumed_from for each in self._others()), default="")

    def at_boundary(self) -> None:
        self._boundaries, self._resumed_from = (self._boundaries[1], next(_clock)), ""

    @property
    def shares_its_loop(self) -> bool:
        """Whether another has resumed, and has been told of the last step too, or of none yet."""
        return any(each._has_resumed and not 0 < each._boundaries[1] < self._boundaries[0] for each in self._others())

    def may_exit(self, step: int, signal_name: str) -> bool:
        """This one has saved `step` for a stop. Have those that the same loop drives? If not, they are about to."""
        self._saved_for_stop.append(step)
        driven = [each for each in self._others() if each.is_in_steps or each._boundaries[1] > self._boundaries[0]]
        saved = [each._saved_for_stop for each in driven]
        # They stop at one step, unless a second round shows that they count their steps differently.
        is_time = all(steps[-1:] == [step] for steps in saved) or (all(saved) and len(self._saved_for_stop) > 1)
        for each in [self, *(self._others() if is_time else driven)]:
            each.stop_signal = None if is_time else signal_name
            if is_time:
                each._saved_for_stop = []
        return is_time
