"""How a checkpoint comes to exist, and ceases to.

A save writes its intent, then its shards, and its record last. A deletion takes the record first, and the intent last.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError, UnsavableError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, HASH, Attachment, Cut, File, Record, parse_record, stays_inside
from waypost.format.shard_writer import BLOCK_BYTES
from waypost.parallel import each
from waypost.run import marks
from waypost.run.line import Attempt, Run
from waypost.run.names import SEAL_NAME, Folder
from waypost.run.stored import Stored
from waypost.storage.base import Replacing, Store

log = logging.getLogger("waypost")

# Whoever gives a checkpoint's folder to `from_pretrained` is told the model type that this file names.
_HINT_NAME = "config.json"
_HINT = b'{"model_type": "a Waypost checkpoint. Run \'waypost export THIS_FOLDER NEW_FOLDER\', and load NEW_FOLDER"}\n'


class Intent(sealed.Sealed, kw_only=True):
    token: str
    files: list[str]
    """Every file that the save may write besides its record, relative to the run."""


class Announcement(msgspec.Struct, array_like=True):
    """What is written ahead of a checkpoint's shards."""

    folder: Folder
    token: str
    shard_keys: list[str]
    config: bytes | None
    features: list[str] = []


def announce(store: Store, announcement: Announcement, *, is_copy: bool = False) -> None:
    """Name the save's files, so that they can be swept if it never commits. For `is_copy`, see `create`."""
    folder, token, keys, config, features = msgspec.structs.astuple(announcement)
    small = {CONFIG_NAME: config, _HINT_NAME: _HINT if "pretrained" in features else None}
    files = {f"{folder.name}/{name}": data for name, data in small.items() if data is not None}
    intent = Intent(**sealed.current(), token=token, files=[*keys, *files])
    create(store, folder.intent_key, sealed.seal(intent), is_copy=is_copy)
    for key, data in files.items():
        create(store, key, data, is_copy=is_copy)


def announce_jointly(store: Store, folder: Folder, token: str, keys: Iterable[str]) -> None:
    """Add `keys` to the folder's intent, where several nodes each write a part with no word between them."""
    known: list[str] = []
    with suppress(NotFoundError, CorruptError):
        known = sealed.read(store, folder.intent_key, Intent).files
    if new := set(keys) - set(known):
        data = sealed.seal(Intent(**sealed.current(), token=token, files=sorted({*known, *new})))
        if not store.create(folder.intent_key, data):
            store.write(folder.intent_key, [memoryview(data)], len(data))


def new_record(
    attempt: Attempt, step: int, files: list[File], config: bytes | None, features: Iterable[str] = (), **fields: Any
) -> Record:
    """`fields` are those that depend on the state."""
    return Record(
        **sealed.current({*features, *(["unasked"] if fields.get("unasked") or fields.get("mates") else [])}),
        step=step,
        attempt=attempt.attempt,
        token=attempt.token,
        parent=attempt.parent,
        rollbacks=attempt.rollbacks,
        created=sealed.timestamp(),
        config=None if config is None else Attachment.of(config),
        hash=HASH,
        block_bytes=BLOCK_BYTES,
        files=files,
        size_bytes=sum(file.size for file in files),
        **fields,
    )


def seal_record(record: Record) -> bytes:
    data = sealed.seal(record)
    if len(data) > sealed.MAX_BYTES:
        raise UnsavableError(
            f"The record would take {len(data)} bytes, past its limit of {sealed.MAX_BYTES}. "
            "Save the state as fewer, larger tensors."
        )
    # A record that a load would refuse must not become the newest.
    parse_record(data, Folder(record.step, record.attempt).record_key)
    return data


def commit(store: Store, folder: Folder, sealed_record: bytes, *, is_copy: bool = False) -> None:
    """Write the record. Every shard must be durable by now."""
    try:
        create(store, folder.record_key, sealed_record, is_copy=is_copy)
    except StorageError as error:
        error.may_have_committed = error.may_be_written
        raise


def commit_jointly(
    store: Store,
    folder: Folder,
    sealed_record: bytes,
    config: bytes | None,
    is_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Write the config and the record, which other processes may be writing too. `is_wanted` is asked last of all."""
    if config is not None:
        store.create(f"{folder.name}/{CONFIG_NAME}", config)
    if is_wanted():
        store.create(folder.record_key, sealed_record)


def replace_record(store: Replacing, folder: Folder, record: Record) -> None:
    """For thinning, the one change that a checkpoint can undergo."""
    store.replace(folder.record_key, seal_record(record))


def create(store: Store, key: str, data: bytes, *, is_copy: bool) -> None:
    """A small file. A copy may be repeated, so it replaces what an earlier one left, and reads the result back."""
    if not store.create(key, data):
        if not is_copy:
            raise StorageError(
                f"{store.url}/{key} exists, though only this attempt may write it. "
                "Check that no other program writes into the run.",
                is_outage=False,
            )
        store.write(key, [memoryview(data)], len(data))
    if is_copy and store.read(key, len(data) + 1) != data:
        raise StorageError(
            f"{store.url}/{key} does not read back as it was written. Check the destination.", is_outage=False
        )


def withdraw(store: Store, folder: Folder, record: Record) -> None:
    """Take back a save whose run was deleted under it. Another run's folder of that name stays as it is."""
    with suppress(NotFoundError):
        if Stored(store, folder).summary().token != record.token:
            return
        store.delete(folder.record_key)
    with suppress(NotFoundError):
        if sealed.read(store, folder.intent_key, Intent).token != record.token:
            return
    delete_own(store, folder, _keys_of(folder, record))
    delete_remains(store, folder)


def _keys_of(folder: Folder, record: Record) -> list[str]:
    keys = [file.path if file.spread else f"{folder.name}/{file.path}" for file in record.files]
    return keys + ([f"{folder.name}/{CONFIG_NAME}"] if record.config else [])


def delete_remains(store: Store, folder: Folder, *, token: str | None = None) -> None:
    """Delete the files that the folder's intent names, if that has `token`. The folder must have no record."""
    try:
        intent = sealed.read(store, folder.intent_key, Intent)
    except NotFoundError:
        pass
    else:
        if token not in (None, intent.token):
            return
        delete_own(store, folder, [*intent.files, folder.going_key])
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
        keys = [*_keys_of(folder, stored.record()), folder.going_key, folder.intent_key]
    # Record first: dying halfway then leaves stray shards, not a checkpoint with holes.
    store.delete(folder.record_key)
    delete_own(store, folder, [*keys, f"{folder.name}/{SEAL_NAME}"])
    delete_remains(store, folder)
    store.delete(folder.mark_key(marks.DAMAGED))


def delete_own(store: Store, folder: Folder, keys: list[str]) -> None:
    each(store.delete, [key for key in keys if stays_inside(key) and folder.owns(key)], threads=store.hints.parallel)


def sweep(
    store: Store, *, up_to: Cut, check: Callable[[], None] = lambda: None, among: Iterable[Folder] | None = None
) -> list[Folder]:
    """Delete what unfinished saves and deletions left before the commit `up_to`. Later ones may be running.

    `check` raises if the run is no longer the caller's. By default, all of the run's folders are looked at.
    """
    among = Run(store).folders if among is None else among
    folders = [f for f in among if (f.attempt, f.step) < (up_to.attempt, up_to.step)]
    committed = each(lambda folder: Stored(store, folder).exists(), folders, threads=store.hints.parallel)
    swept = []
    for folder, has_record in zip(folders, committed, strict=True):
        if not has_record:
            check()
            try:
                delete_remains(store, folder)
                swept.append(folder)
                log.info("Swept the remains of %s/%s", store.url, folder.name)
            except CheckpointError as error:
                log.warning("The remains of %s/%s were left in place: %s", store.url, folder.name, error)
    return swept
