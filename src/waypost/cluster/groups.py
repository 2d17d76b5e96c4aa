"""The channel of a `torch.distributed` process group."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from waypost.cluster.channel import Channel
from waypost.cluster.gloo_exit import await_gloo_at_exit


class Job(NamedTuple):
    channel: Channel
    members: tuple[int, ...]
    """The global rank of each of the channel's ranks."""


ALONE: Any = object()
"""In place of a group: this process by itself, though it is one rank of a job."""

_jobs: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Job, object]] = weakref.WeakKeyDictionary()


def check_group(group: object) -> None:
    if group is not None and group is not ALONE and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group={group!r} is not a process group that this rank belongs to.")


def job_of(group: dist.ProcessGroup | None) -> Job:
    """The ranks of `group`, or of the default group, or this process alone if there is none."""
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
