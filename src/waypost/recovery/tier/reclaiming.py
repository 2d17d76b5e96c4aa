"""Taking back the room that dead jobs hold in a node's tier, where nothing is lost by that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from waypost.errors import CheckpointError
from waypost.recovery.status import read_json
from waypost.recovery.tier.disk import ORIGIN_NAME, CacheOwner, Disk
from waypost.run.identity import device_of
from waypost.run.line import Run, read_attempt
from waypost.run.names import Folder
from waypost.storage.base import Store
from waypost.storage.locations import open_store

log = logging.getLogger("waypost")


def reclaim(own: Disk, *, in_need: bool) -> None:
    """Other buckets than this job's may take long to answer, so they are asked only `in_need`."""
    assert own.location is not None
    for path in Path(own.path).glob(f"run-*/{ORIGIN_NAME}"):
        origin = read_json(path, CacheOwner)
        if origin is None or origin.location == own.location:
            continue
        disk, is_folder = Disk(own.path, origin.location), origin.device is not None
        is_near = not is_folder and origin.location.split("/")[:3] == own.location.split("/")[:3]
        if not (is_folder or is_near or (in_need and not origin.has_options)) or not disk.seize():
            continue
        try:
            # Under one name, two endpoints are two buckets, and two mounts two folders.
            is_same_place = device_of(origin.location) == origin.device if is_folder else is_near
            with suppress(CheckpointError, ValueError):
                thin(disk, open_store(origin.location, own.options if is_near else None), is_same_place)
        finally:
            disk.vacate()


def thin(disk: Disk, location: Store, is_same_place: bool) -> None:
    """Remove all that no resume could want. The caller has seized `disk`."""
    held = list(disk.folders())
    is_needed = judge_need(location, [folder for _, folder in held])
    for token, folder in held:
        claim = read_attempt(location, folder.attempt)
        if is_same_place if claim is None or claim.token != token else not is_needed(folder):
            disk.remove(token, folder)
            log.info("Reclaimed step %d of %s from the local tier.", folder.step, location.url)
    disk.remove_if_empty()


def judge_need(location: Store, held: list[Folder]) -> Callable[[Folder], bool]:
    """Whether a resume might want a folder: it is on the line, and ahead of the location's newest good checkpoint."""
    run = Run(location)
    on_line = set(run.line_folders(held))
    safe = next((stored.folder for stored in run.line() if stored.summary().healthy), None)
    return lambda folder: folder in on_line and (safe is None or folder > safe)
