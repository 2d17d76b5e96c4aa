"""Where the local tier is, and how it is used."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta

from waypost.recovery import environment
from waypost.saving.schedule import LONGEST_SNAPSHOT_GAP_S, Budget, Schedule
from waypost.storage.local import LocalStore
from waypost.storage.locations import open_store, split_location
from waypost.units import to_seconds


@dataclass(frozen=True)
class Local:
    """Frequent checkpoints under `path`, a folder on each node's own RAM disk or NVMe.

    `every` is a duration, a number of steps, or "auto": as often as costs 2% of training, and at least every 30 s.
    The default is "auto" under `waypost run`, and otherwise 30 s. With `replicas`, so many other nodes keep a copy of
    each shard, so that the tier survives the loss of a node. By default one does, if all have room for that.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    every: int | str | timedelta = field(default_factory=lambda: "auto" if environment.is_supervised() else "30s")
    replicas: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(open_store(self.path), LocalStore):
            raise ValueError("Local's path must be a folder on this node, as in /dev/shm/waypost, not a URL.")
        if type(self.every) is not int:
            interval_of(self)
        elif self.every < 1:
            raise ValueError(f"Local's every must be at least 1, not {self.every}.")
        if self.replicas is not None and (type(self.replicas) is not int or self.replicas < 0):
            raise ValueError(f"Local's replicas must be an int, 0 or more, not {self.replicas!r}.")


def folder_of(local: Local) -> str:
    return os.path.join(*split_location(local.path))


def chosen(local: Local | None) -> Local | None:
    """The argument, or else what the environment asks for."""
    if local is None and (settings := environment.local_settings()):
        return Local(settings[0], every="auto" if settings[1] is None else timedelta(seconds=settings[1]))
    return local


def interval_of(local: Local) -> float | None:
    """In seconds, and for "auto" the longest."""
    if type(local.every) is int:
        return None
    return LONGEST_SNAPSHOT_GAP_S if local.every == "auto" else to_seconds(local.every, name="Local's every")  # type: ignore[arg-type]


def schedule_of(local: Local) -> Schedule:
    return Budget() if local.every == "auto" else Schedule(local.every)
