"""The checks, in their order, on one process or on all ranks of a job."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from waypost.cluster.channel import Channel, connected
from waypost.doctor import node
from waypost.doctor.checks import Check, Clinic
from waypost.doctor.location import TIDY_S, Probe
from waypost.host import ranks_on_node
from waypost.launch.processes import exit_on_signals, uninterrupted
from waypost.parallel import Task
from waypost.recovery import environment
from waypost.recovery.status import own_status
from waypost.storage.locations import Location, StorageOptions, open_store

_RETRY_FOR = "4s"
_STORE = timedelta(seconds=30)
_RETRYING = ("s3://", "gs://", "az://", "msc://")


def examine(
    location: Location,
    storage_options: StorageOptions | None,
    state_bytes: int | None,
    *,
    on_check: Callable[[Check], None],
    on_end: Callable[[bool], None],
) -> bool:
    """Whether all is well, which all ranks learn. The functions are called on the first. Nothing is left behind."""
    if status := own_status():
        status.put("is_final", True)  # A restart would only find the same.
    options = dict(storage_options or {})
    if str(location).startswith(_RETRYING):
        options.setdefault("retry_for", _RETRY_FOR)
    store, tier = open_store(location, options), node.tier_path()
    with exit_on_signals():
        clinic = Clinic(_channel(), on_check)
        _examine_location(clinic, Probe(clinic, store), state_bytes)
        share_bytes = state_bytes and state_bytes * min(1, ranks_on_node() / clinic.size)
        check = partial(clinic.check, limit_s=5, remedy="Check that the folder's filesystem is mounted and healthy.")
        check("tier", lambda: node.check_tier(tier, share_bytes))
        check("memory", lambda: node.check_memory(tier, share_bytes))
        if clinic.size > 1:
            node.check_peers(clinic)
        check("accelerator", node.check_accelerator, limit_s=15, remedy="Check the driver, or drain this node.")
        if clinic.rank == 0:
            on_end(clinic.is_well)
        clinic.gather(None, None)  # A rank that exits with an error has the others killed, perhaps before they speak.
    return clinic.is_well


def _examine_location(clinic: Clinic, probe: Probe, state_bytes: int | None) -> None:
    try:
        probe.examine(state_bytes)
    finally:
        with uninterrupted():
            Task("waypost-doctor", probe.tidy, daemon=True).wait(TIDY_S)


def _channel() -> Channel:
    rank, size = environment.place()
    if size == 1:
        return Channel()
    with connected("waypost doctor"):
        store, _, _ = next(dist.rendezvous("env://", timeout=_STORE))  # type: ignore[attr-defined]
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    values = dist.PrefixStore("waypost-doctor", store)  # type: ignore[attr-defined]
    return Channel(values, rank, size, hosts_store=hosts)
