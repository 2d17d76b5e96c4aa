"""Choosing a job's mode of local saving. Only the mode that is chosen gets imported."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from waypost.recovery import environment, identities
from waypost.recovery.tier.settings import Local, folder_of
from waypost.recovery.tier.tier import Parts, Tier
from waypost.run.pruning import Pruner
from waypost.run.retention import Keep
from waypost.run.writer import RunWriter
from waypost.storage.local import LocalStore
from waypost.storage.locations import Location, StorageOptions, open_store


def open_writer(
    location: Location | None,
    local: Local | None,
    *,
    storage_options: StorageOptions | None,
    keep: Keep | None,
    has_default_schedule: bool,
    is_guarded: bool,
    also_keep: Callable[[list[int]], Collection[int]],
    check_empty_run: Callable[[], None],
) -> RunWriter:
    """The writer of the run, which lies at `location`, or else in the nodes' own folders."""
    pruner = partial(Pruner, spare=is_guarded, also_keep=also_keep)
    writer = partial(RunWriter, check_empty_run=check_empty_run)
    if location is None:
        assert local is not None
        # No identity is noted, since a node may come back empty from a restart. And a node has room for few steps.
        own = LocalStore(folder_of(local), private=True)
        return writer(own, pruner=pruner(own, keep or Keep(last=1), is_partial=True))
    store = open_store(location, storage_options)
    known, remember = identities.before_restart(store.url), partial(identities.remember, store.url)
    return writer(
        store,
        pruner=pruner(store, keep) if keep or has_default_schedule else None,
        identity=known,
        on_identity=remember,
    )


def open_tier(location: Location | None, local: Local | None, parts: Parts) -> Tier:
    if local is None:
        if environment.is_switched_off():
            return Tier(parts)
        from waypost.recovery.tier.in_memory import MemoryTier

        return MemoryTier(parts)

    from waypost.recovery.tier.disk import Disk

    disk = Disk(folder_of(local), None if location is None else parts.location.store.url, parts.storage_options)
    if location is None:
        from waypost.recovery.tier.on_disk import RunTier

        return RunTier(parts, local, disk)
    if local.every == "auto" or disk.is_in_memory():
        from waypost.recovery.tier.in_slots import SlotTier

        return SlotTier(parts, local, disk)

    from waypost.recovery.tier.in_cache import CacheTier

    return CacheTier(parts, local, disk)
