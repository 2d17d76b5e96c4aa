"""Deleting saves, by the intent that each one wrote before anything else."""

from __future__ import annotations

import logging

from waypost.catalog import marks
from waypost.catalog.line import Run
from waypost.catalog.names import Folder
from waypost.catalog.stored import Stored
from waypost.errors import CheckpointError, CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, Cut, stays_inside
from waypost.parallel import each
from waypost.storage.base import Store

log = logging.getLogger("waypost")


class Intent(sealed.Sealed, kw_only=True):
    token: str
    files: list[str]
    """Every file that the save may write besides its record, relative to the run."""


def delete_remains(store: Store, folder: Folder) -> None:
    """Delete the files that the folder's intent names. The folder must have no record."""
    try:
        intent = sealed.read(store, folder.intent_key, Intent)
    except NotFoundError:
        pass
    else:
        _delete_own(store, folder, intent.files)
        # Intent last: dying halfway then leaves remains that the next sweep can still name.
        store.delete(folder.intent_key)
    store.remove_folder(folder.name)


def delete_checkpoint(store: Store, folder: Folder) -> None:
    stored = Stored(store, folder)
    try:
        sealed.read(store, folder.intent_key, Intent)
        keys = []
    except (NotFoundError, CorruptError):
        # Without its intent, as in a folder that was copied in part, the record is the proof.
        record = stored.record()
        keys = [file.path if file.spread else f"{folder.name}/{file.path}" for file in record.files]
        keys += [f"{folder.name}/{CONFIG_NAME}"] if record.config else []
        keys.append(folder.intent_key)
    # Record first: dying halfway then leaves stray shards, not a checkpoint with holes.
    store.delete(folder.record_key)
    _delete_own(store, folder, keys)
    delete_remains(store, folder)
    store.delete(folder.mark_key(marks.DAMAGED))


def _delete_own(store: Store, folder: Folder, keys: list[str]) -> None:
    each(store.delete, [key for key in keys if stays_inside(key) and folder.owns(key)], threads=store.hints.parallel)


def sweep(store: Store, *, up_to: Cut) -> list[Folder]:
    """Delete what unfinished saves and deletions left before the commit `up_to`. Later ones may be running."""
    folders = [f for f in Run(store).folders if (f.attempt, f.step) < (up_to.attempt, up_to.step)]
    committed = each(lambda folder: Stored(store, folder).exists(), folders, threads=store.hints.parallel)
    swept = []
    for folder, has_record in zip(folders, committed, strict=True):
        if not has_record:
            try:
                delete_remains(store, folder)
                swept.append(folder)
                log.info("Swept the remains of %s/%s", store.url, folder.name)
            except CheckpointError as error:
                log.warning("The remains of %s/%s were left in place: %s", store.url, folder.name, error)
    return swept
