"""The environment under which every Python process of a program has its trainers adopted."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from waypost.run.retention import Keep
from waypost.saving.schedule import Schedule
from waypost.storage.locations import open_store

LOCATION, EVERY, KEEP_LAST = "WAYPOST_LOCATION", "WAYPOST_EVERY", "WAYPOST_KEEP_LAST"
HELP = {
    LOCATION: "The run's folder or bucket. By default, where the trainer puts its own files.",
    EVERY: "How often to save besides the trainer's own saves: a number of steps, or a duration. By default, 10m.",
    KEEP_LAST: "How many of the newest checkpoints to keep. By default, 1.",
}
_SITE = str(Path(__file__).with_name("site"))


def settings() -> dict[str, Any]:
    """A trainer's arguments, as the environment gives them."""
    found: dict[str, Any] = {}
    if every := os.environ.get(EVERY):
        found["every"] = int(every) if every.isdecimal() else every
    if count := os.environ.get(KEEP_LAST):
        if not count.isdecimal():
            raise ValueError(f"--keep-last and {KEEP_LAST} take a number of checkpoints, not {count!r}.")
        found["keep"] = Keep(last=int(count))
    return found


def turn_on(*, location: str | None, every: str | None, keep_last: str | None) -> None:
    """For the processes that this one starts. A bad setting is refused now, before any model is loaded."""
    given = {LOCATION: location, EVERY: every, KEEP_LAST: keep_last}
    os.environ.update({name: value for name, value in given.items() if value is not None})
    Schedule(settings().get("every"))
    if location := os.environ.get(LOCATION):
        open_store(location, None)
        if "://" not in location:  # The program may change its working folder.
            os.environ[LOCATION] = os.path.abspath(os.path.expanduser(location))
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others])
