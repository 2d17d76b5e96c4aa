"""Where the local tier is, and how it is used."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

from waypost.recovery import environment
from waypost.storage.local import LocalStore
from waypost.storage.locations import open_store, split_location
from waypost.units import to_seconds


@dataclass(frozen=True)
class Local:
    """Frequent checkpoints under `path`, a folder on each node's own RAM disk or NVMe.

    `every` is a duration or a number of steps. With `replicas`, so many other nodes keep a copy of each
    shard, so that the tier survives the loss of a node. By default one does, if all have room for that.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    every: int | str | timedelta = "30s"
    replicas: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(open_store(self.path), LocalStore):
            raise ValueError("Local's path must be a folder on this node, as in /dev/shm/waypost, not a URL.")
        if type(self.every) is not int:
            to_seconds(self.every, name="Local's every")  # type: ignore[arg-type]
        elif self.every < 1:
            raise ValueError(f"Local's every must be at least 1, not {self.every}.")
        if self.replicas is not None and (type(self.replicas) is not int or self.replicas < 0):
            raise ValueError(f"Local's replicas must be an int, 0 or more, not {self.replicas!r}.")


def folder_of(local: Local) -> str:
    return os.path.join(*split_location(local.path))


def chosen(local: Local | None) -> Local | None:
    """The argument, or else what the environment asks for."""
    if local is None and (settings := environment.local_settings()):
        return Local(settings[0], every=timedelta(seconds=settings[1]))
    return local


def interval_of(local: Local) -> float | None:
    return None if isinstance(local.every, int) else to_seconds(local.every, name="Local's every")
