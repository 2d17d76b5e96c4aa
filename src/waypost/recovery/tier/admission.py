"""The rules for snapshots. Every mode of the tier asks here before it takes one."""

from __future__ import annotations

from typing import NamedTuple


class Circumstances(NamedTuple):
    """What the loop knows of a step. It is the same on all ranks."""

    shares_its_loop: bool = False
    """Another Checkpointer is told of the same steps."""
    is_looking_back: bool = False
    """The script has resumed an older step by name, and has not saved since."""


def admits(circumstances: Circumstances, *, is_on_a_budget: bool) -> bool:
    """Whether a clock may call for a snapshot of this step."""
    if circumstances.is_looking_back:  # The snapshot would cut the run's later checkpoints off its line.
        return False
    # Two Checkpointers would snapshot different steps, and then resume apart.
    return not (is_on_a_budget and circumstances.shares_its_loop)
