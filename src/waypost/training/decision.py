"""The one decision between two steps. It does no I/O, and all ranks give it the same facts."""

from __future__ import annotations

import enum
from typing import Literal, NamedTuple


class Facts(NamedTuple):
    alarm: Literal["warn", "stop", "rollback"] | None = None
    """What the guard does about an alarm that some rank has raised."""
    may_roll_back: bool = False
    """Only `steps()` can take the script back to an earlier step."""
    is_last: bool = False
    """The loop has reached its total, or the script has called `stop()`."""
    is_signalled: bool = False
    is_signal_asked_for: bool = False
    """The script has named the signal in `stop_on`."""
    has_mistake: bool = False
    """The script has a mistake that must end the job, though its state is sound."""
    is_due: bool = False
    """The script's schedule names this step."""
    is_wanted: bool = False
    """A metric has a new best, or the location is behind."""
    is_time: bool = False
    is_timer_asked_for: bool = False
    """The script has given `every`."""
    is_due_locally: bool = False
    is_looking_back: bool = False
    """The script has resumed an older step by name, and a save would cut later steps off the run's line."""


class Action(enum.Enum):
    RAISE_ALARM = enum.auto()
    ROLL_BACK = enum.auto()
    FINISH = enum.auto()
    """Save, wait for the save, and leave the loop."""
    PREEMPT = enum.auto()
    """Save, wait for the save, and exit."""
    EXIT = enum.auto()
    SAVE_AND_RAISE = enum.auto()
    SAVE = enum.auto()
    SAVE_UNFORESEEN = enum.auto()
    """The script could not know of this save, so it may still save the same step by hand."""
    SAVE_UNASKED = enum.auto()
    """Unforeseen too. The save gives way to another job, and its failure ends nothing."""
    SAVE_LOCALLY = enum.auto()
    GO_ON = enum.auto()


def decide(facts: Facts) -> Action:
    """The first rule that applies wins."""
    rules = (
        (facts.alarm == "rollback" and facts.may_roll_back, Action.ROLL_BACK),
        (facts.alarm in ("stop", "rollback"), Action.RAISE_ALARM),
        (facts.is_last, Action.FINISH),
        (
            facts.is_signalled and (facts.is_signal_asked_for or facts.is_due or not facts.is_looking_back),
            Action.PREEMPT,
        ),
        (facts.is_signalled, Action.EXIT),
        (facts.has_mistake, Action.SAVE_AND_RAISE),
        (facts.is_due, Action.SAVE),
        (facts.is_wanted or (facts.is_time and facts.is_timer_asked_for), Action.SAVE_UNFORESEEN),
        (facts.is_time and not facts.is_looking_back, Action.SAVE_UNASKED),
        (facts.is_due_locally, Action.SAVE_LOCALLY),
    )
    return next((action for applies, action in rules if applies), Action.GO_ON)
