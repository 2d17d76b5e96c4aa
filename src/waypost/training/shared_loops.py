"""The open Checkpointers of one process. Those that one loop drives save, stop and resume together.

Two that are told of the same steps are *mates*. The first to be told of a step decides for both what a clock calls for.
"""

from __future__ import annotations

import itertools
import logging
import os
import posixpath
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError
from waypost.format.record import Summary
from waypost.loading.load import read_first_whole
from waypost.recovery.tier.tier import Due
from waypost.training.core import Core

log = logging.getLogger("waypost")

_open: list[OpenCheckpointer] = []
_clock = itertools.count(1)
os.register_at_fork(after_in_child=_open.clear)


class Wishes(NamedTuple):
    """What one rank would do at a step, before the ranks have agreed."""

    is_time: bool
    local: Due


class _Decided(NamedTuple):
    step: int
    is_time: bool
    is_local: bool


class OpenCheckpointer:
    """One Checkpointer, as the others see it. All ranks make the same calls, and so come to the same answers."""

    def __init__(self, core: Core, is_due_locally: Callable[[int], Due]) -> None:
        self._core, self._is_due_locally = core, is_due_locally
        self.is_in_steps = False
        self._resumed: Summary | None = None
        """The checkpoint that it has resumed, until it trains on."""
        self._step: int | None = None
        """The last that it has resumed, or was told of."""
        self._due: tuple[int, Due] | None = None
        self._decided: _Decided | None = None
        self.stop_signal: str | None = None
        """Set while a stop that one of them has agreed on is under way."""
        self._saved_for_stop: list[int] = []
        self._boundaries = self._steps_told = 0, 0
        """On the clock that they share: its last two boundaries, and its last two that were no saves by hand."""
        self._step_before: int | None = None
        self._resumed_at = next(_clock)
        self._is_chosen = False
        self._came_after = weakref.WeakSet(each for each in self._others() if each._step is not None)
        """Those that had resumed before it was made, and so could not choose a step together with it."""
        _open.append(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)

    def _others(self) -> list[OpenCheckpointer]:
        return [each for each in _open if each is not self and each._core.ranks.group is self._core.ranks.group]

    def _name_for(self, other: OpenCheckpointer) -> str:
        """The way from its run to the other's, which stays the same when both are moved."""
        return posixpath.relpath(f"/{other._core.url}", f"/{self._core.url}")

    def _names(self, record: Summary | None, other: OpenCheckpointer) -> bool:
        return record is not None and self._name_for(other) in record.mates

    def set_in_steps(self, is_in_steps: bool) -> None:
        self.is_in_steps = is_in_steps

    # Resuming

    def resumed(self, step: int, record: Summary | None) -> None:
        self._step, self._resumed, self._due, self._decided = step, record, None, None
        self._steps_told, self._resumed_at = (0, 0), next(_clock)

    def refuse_to_go_on_apart(self, *, is_chosen: bool) -> None:
        """After its first resume. `is_chosen`: the script has named the step, and so knows what it is doing."""
        self._is_chosen, own = is_chosen, self._resumed
        for mate in [] if is_chosen else self._others():
            is_named = self._names(own, mate) or mate._names(mate._resumed, self)
            if is_named and mate._step not in (None, self._step) and not (mate._is_chosen or any(mate._steps_told)):
                raise MismatchError(
                    f"{mate._core.url} has resumed step {mate._step}, and {self._core.url} step {self._step}, though "
                    "one loop saved both. Nothing was deleted. Make both Checkpointers before you resume either, so "
                    "that they can choose a step that both have. If they have none, or you mean them to differ, name "
                    "the later step with resume(step=...)."
                )

    def newest_resumed_by_others(self) -> str:
        """When that checkpoint was made."""
        return max((each._resumed.created for each in self._others() if each._resumed), default="")

    def common_limit(self) -> int | None:
        """The step to resume before, if a failure has left this run with a step that its mates were yet to get."""
        limit = None
        while (others := self._others()) and (own := self._newest(limit)):
            steps = [mate._reaches(own.step) for mate in others if self._names(own, mate)]
            if not all(steps):
                self._core.tier.give_up_first_save()
                break
            if (lowest := min(filter(None, steps), default=own.step)) >= own.step:
                return limit
            limit = lowest + 1
        return None

    def _newest(self, before: int | None) -> Summary | None:
        with suppress(CorruptError, NotFoundError):
            read_first_whole(source := self._core.source(before=before), lambda _: True, self._core.ranks)
            return source.stored.record() if source.stored else None
        return None

    def _reaches(self, step: int) -> int | None:
        """The newest step up to `step` that it can go on from."""
        if self._step is not None:
            return self._step
        return newest.step if (newest := self._newest(step + 1)) else None

    # Between two steps

    def at_boundary(self, step: int | None) -> None:
        """`step` is None for a save by hand."""
        self._boundaries, self._resumed = (self._boundaries[1], now := next(_clock)), None
        if step is not None:
            self._steps_told, self._step_before, self._step = (self._steps_told[1], now), self._step, step

    def _driven_with_it(self) -> list[OpenCheckpointer]:
        """Those that were told of a step since its last but one. At its first step, also those told of none."""
        since, is_first = self._steps_told[0] or self._resumed_at, not self._steps_told[0]
        others = [each for each in self._others() if each._step is not None and each._core.url != self._core.url]
        return [each for each in others if each._steps_told[1] > since or (is_first and not each._steps_told[1])]

    def _is_mate(self, other: OpenCheckpointer) -> bool:
        """It is at the same step, or one of the two has been told of the next already."""
        return other._step in (self._step, self._step_before) or other._step_before == self._step

    @property
    def is_out_of_step(self) -> bool:
        return any(
            not self._is_mate(each) or each in self._came_after or self in each._came_after
            for each in self._driven_with_it()
        )

    def _due_at(self, step: int) -> Due:
        if self._due is None or self._due[0] != step:
            self._due = step, self._is_due_locally(step)
        return self._due[1]

    def wishes(self, step: int) -> Wishes:
        core, mates = self._core, self._mates()
        earlier = {mate: mate._decided for mate in mates if mate._decided and mate._decided.step == step}
        local, self._due = self._due_at(step), None
        if earlier and local.is_shared:
            local = local._replace(by_step=any(each.is_local for each in earlier.values()), by_clock=False)
        elif mates and local.is_shared:
            theirs = [mate._due_at(step) for mate in mates]
            local = local._replace(by_clock=local.by_clock and all(each.by_clock and each.is_shared for each in theirs))
        timed = [each for each in (self, *mates) if each._core.schedule.is_timed and core.schedule.is_timed]
        if leaders := [earlier[each] for each in timed if each in earlier]:
            is_time = any(each.is_time for each in leaders)
        else:
            is_free = not any(each._core.tier.is_saving for each in timed)
            is_time = is_free and any(each._core.is_time_to_save() for each in timed)
        named = [mate._core.schedule for mate in mates if mate._core.schedule.is_in_steps]
        if named and core.schedule.is_default:  # Both must resume at the steps that the script has named.
            is_time = any(schedule.is_due_at(step) for schedule in named)
        return Wishes(is_time, local)

    def _mates(self) -> list[OpenCheckpointer]:
        return list(filter(self._is_mate, self._driven_with_it()))

    def _mates_to_name(self) -> list[OpenCheckpointer]:
        """One that had resumed before this one was made, and was told of no step, may be left from an earlier job."""
        return [mate for mate in self._mates() if mate._steps_told[1] or mate not in self._came_after]

    def mates_names(self, *, known_only: bool = False) -> tuple[str, ...]:
        """`known_only` leaves out those that have only resumed, and may never be told of a step."""
        return tuple(self._name_for(mate) for mate in self._mates_to_name() if mate._steps_told[1] or not known_only)

    def saving_with_it(self, step: int, *, is_time: bool) -> tuple[str, ...]:
        """The names of the mates whose schedules save `step` too."""
        is_due, is_timed = self._core.schedule.is_due_at(step), is_time and self._core.schedule.is_timed

        def saves(mate: OpenCheckpointer) -> bool:
            schedule = mate._core.schedule
            follows = is_due and schedule.is_default and mate._steps_told[1] > 0
            return schedule.is_due_at(step) or follows or (is_timed and schedule.is_timed)

        return tuple(map(self._name_for, filter(saves, self._mates_to_name())))

    def decided(self, step: int, *, is_time: bool, is_local: bool) -> None:
        self._decided = _Decided(step, is_time, is_local)

    def level_snapshots(self) -> None:
        """Before a snapshot is saved. If a mate has not got the same step, none of theirs could be resumed."""
        cores = [each._core for each in (self, *self._mates())]
        if len({core.tier.step_to_secure() or core.last_saved_step() for core in cores}) > 1:
            for core in cores:
                core.tier.distrust(since=0)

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
