"""The one way in which a checkpoint comes to exist: its intent first, then its shards, and its record last."""

from __future__ import annotations

import msgspec

from waypost.catalog.deletion import Intent
from waypost.catalog.names import Folder
from waypost.errors import StorageError, UnsavableError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, Record, parse_record
from waypost.storage.base import Store


class Announcement(msgspec.Struct, array_like=True):
    """What is written ahead of a checkpoint's shards."""

    folder: Folder
    token: str
    shard_keys: list[str]
    config: bytes | None


def announce(store: Store, announcement: Announcement) -> None:
    """Name the save's files, so that they can be swept if it never commits."""
    folder, token, keys, config = msgspec.structs.astuple(announcement)
    config_key = f"{folder.name}/{CONFIG_NAME}"
    intent = Intent(**sealed.current(), token=token, files=keys if config is None else [*keys, config_key])
    _create(store, folder.intent_key, sealed.seal(intent))
    if config is not None:
        _create(store, config_key, config)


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


def commit(store: Store, folder: Folder, sealed_record: bytes) -> None:
    """Write the record. Every shard must be durable by now."""
    try:
        _create(store, folder.record_key, sealed_record)
    except StorageError as error:
        error.may_have_committed = error.may_be_written
        raise


def _create(store: Store, key: str, data: bytes) -> None:
    if not store.create(key, data):
        raise StorageError(
            f"{store.url}/{key} exists, though only this attempt may write it. "
            "Check that no other program writes into the run.",
            is_outage=False,
        )
