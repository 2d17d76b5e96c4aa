"""Where and when a job saves, as its script has asked; and how a plugin can change that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from waypost.recovery.status import note_use
from waypost.recovery.tier.settings import Local
from waypost.run.retention import Keep
from waypost.run.steps import refuse_a_step_as_run
from waypost.saving.schedule import Schedule
from waypost.storage.locations import Location, StorageOptions


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    client: Literal["checkpointer", "function"]
    """Who is about to write: a `Checkpointer`, or `waypost.save`."""
    location: Location | None
    storage_options: StorageOptions | None = None
    keep: Keep | None = None
    local: Local | None = None
    schedule: Schedule | None = None
    stops_on_signals: bool = False


_overrides: list[Callable[[RunOptions], RunOptions]] = []


def override(change: Callable[[RunOptions], RunOptions]) -> None:
    """From now on, have `change` decide the options of every run that this process writes to."""
    _overrides.append(change)


def settled(options: RunOptions) -> RunOptions:
    """Call before anything is done with `options`."""
    note_use()
    for name, kind in (("keep", Keep), ("local", Local)):
        if not isinstance(value := getattr(options, name), kind | None):
            raise TypeError(f"{name} must be a waypost.{kind.__name__}(...) or None, not {value!r}.")
    if (run := options.local.path if options.location is None and options.local else options.location) is not None:
        refuse_a_step_as_run(run, options.storage_options)
    for change in _overrides:
        options = change(options)
    return options
