"""The rules for snapshots. Every mode of the tier asks here, and none of this does any I/O.

A snapshot that nobody has asked for gives way: a job that would finish without it must finish with it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

_AMPLE_BYTES = 1 << 30


class Circumstances(NamedTuple):
    """What the loop knows of a step. It is the same on all ranks."""

    is_looking_back: bool = False
    """The script has resumed an older step by name, and the run still has later steps on its line."""
    has_own_resume_points: bool = False
    """The script calls `maybe_save` in a loop of its own, with `every` in steps."""
    is_out_of_step: bool = False
    """The same loop drives another Checkpointer, which counts other steps, or was made after a resume."""


def admits(circumstances: Circumstances, *, is_on_a_budget: bool, is_asked_for: bool) -> bool:
    """Whether a clock may call for a snapshot of this step. `is_asked_for`: the user has set up the tier."""
    objections = (
        # The snapshot would cut the run's later checkpoints off its line.
        circumstances.is_looking_back,
        # The script may be unable to go on from any other step, as in the middle of an epoch.
        circumstances.has_own_resume_points and not is_asked_for,
        # The two Checkpointers would snapshot different moments, and then resume apart.
        circumstances.is_out_of_step and is_on_a_budget,
    )
    return not any(objections)


def share_of(room_bytes: float) -> float:
    """How much of the room that the job leaves on a node its snapshots may take, for all the node's ranks.

    The job's needs may yet grow, as in an evaluation. It keeps half, or three quarters where there is little.
    """
    return max(0.0, min(room_bytes / 2, max(room_bytes / 4, room_bytes - _AMPLE_BYTES)))


def slack_bytes(held_bytes: float, free_bytes: float) -> float:
    """How much more the job can take before snapshots must be given back. Below zero, that is now."""
    return 1.5 * share_of(held_bytes + free_bytes) - held_bytes


class Finiteness:
    """A snapshot with a NaN in its parameters must not take the place of one without."""

    def __init__(self) -> None:
        self._excused: set[str] | None = None

    def go_on_from(self, nonfinite_parameters: int | None) -> None:
        """After a resume or a fresh start, with the state's count if that is known."""
        self._excused = set() if nonfinite_parameters == 0 else None

    @property
    def needs_a_first_look(self) -> bool:
        return self._excused is None

    def spoilt(self, nonfinite: Collection[str]) -> list[str]:
        """Those keys that count. A sound model may have a constant infinity, so those of the first look do not."""
        if self._excused is None:
            self._excused = set(nonfinite)
        return sorted(set(nonfinite) - self._excused)
