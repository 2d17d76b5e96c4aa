"""The ranks of a `torch.distributed` process group, and their channel."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from waypost.cluster.channel import Channel, Operation
from waypost.cluster.gloo_exit import await_gloo_at_exit
from waypost.units import to_seconds

T = TypeVar("T")


class Job(NamedTuple):
    channel: Channel
    members: tuple[int, ...]
    """The global rank of each of the channel's ranks."""


ALONE: Any = object()
"""In place of a group: this process by itself, though it is one rank of a job."""

_jobs: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Job, object]] = weakref.WeakKeyDictionary()


class Ranks:
    """The ranks that save and load together: those of `group` or the default group, or this process alone.

    The group is looked up at each use, since a script may make it after its Checkpointer. Call the methods on every
    rank, in one order.
    """

    def __init__(self, group: dist.ProcessGroup | None, timeout: str | timedelta) -> None:
        if (
            group is not None
            and group is not ALONE
            and not (dist.is_available() and isinstance(group, dist.ProcessGroup))
        ):
            raise TypeError(f"group={group!r} is not a process group that this rank belongs to.")
        self.group, self.timeout_s = group, to_seconds(timeout, name="timeout")
        self.rank = 0
        """As of the last use, so that it outlasts the group."""

    def job(self) -> Job:
        job = _job_of(self.group)
        self.rank = job.channel.rank
        return job

    @property
    def size(self) -> int:
        """0 once the group has been destroyed."""
        try:
            return _job_of(self.group).channel.size
        except ValueError:
            return 0

    def operation(self, label: str) -> Operation:
        return self.job().channel.operation(label, self.timeout_s)

    def from_first(self, label: str, work: Callable[[], T], kind: Any = None) -> T:
        """What `work` returns on the first rank once all are here. If it raises, all do."""
        with self.operation(label) as operation:
            return operation.from_first(work, kind)

    def together(self, label: str, work: Callable[[], object]) -> None:
        """Do `work` on every rank, and raise on all if it raises on any."""
        with self.operation(label) as operation:
            work()
            operation.barrier()


def _job_of(group: dist.ProcessGroup | None) -> Job:
    if not (dist.is_available() and dist.is_initialized()):
        if group is not None and group is not ALONE:
            raise ValueError("group= has been destroyed. Close the Checkpointer before the process group.")
        return Job(Channel(), (0,))
    await_gloo_at_exit()
    if group is ALONE:
        return Job(Channel(), (dist.get_rank(),))
    group = group or dist.group.WORLD
    assert group is not None
    if group not in _jobs:
        # The group's store, never its collectives: a save in the background would interleave with the
        # training's. A connection of its own, because a client that waits for a key blocks its other users.
        store: Any = group.get_group_store()
        values = dist.PrefixStore("waypost", store.clone())  # type: ignore[attr-defined]
        hosts = dist.get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        channel = Channel(values, group.rank(), group.size(), hosts_store=hosts)
        _jobs[group] = Job(channel, tuple(dist.get_process_group_ranks(group))), store
    return _jobs[group][0]


def collectives_entered() -> dict[str, int]:
    """By the name of each of this rank's process groups. It is empty where torch's private way to ask has moved."""
    counts: dict[str, int] = {}
    with suppress(AttributeError):  # Only the choice of whom to blame for a hang depends on it.
        for group in list(dist.distributed_c10d._world.pg_map):
            with suppress(RuntimeError):  # A backend that does not count.
                counts[group.group_name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
