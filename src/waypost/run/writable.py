"""Whether a run's location can be written, found out without leaving anything there."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from waypost.errors import StorageError
from waypost.parallel import Task
from waypost.run.names import JOURNAL
from waypost.storage.base import Store
from waypost.storage.local import LocalStore
from waypost.storage.os_faults import reporting

_PATIENCE_S = 3.0


def refuse_unwritable(store: Store) -> None:
    """Raise only where waiting would not help. An outage, a full disk or a slow answer is left to the first save."""
    refusals: list[StorageError] = []

    def probe() -> None:
        try:
            _write_and_delete(store)
        except StorageError as error:
            refusals.extend([] if error.is_outage or error.is_full else [error])

    Task("waypost-probe", probe, daemon=True).wait(_PATIENCE_S)
    for refusal in refusals:
        raise StorageError(f"No step could ever be saved: {refusal}", is_outage=False) from refusal


def _write_and_delete(store: Store) -> None:
    if type(store) is LocalStore:  # An empty folder needs no sync, and can go even where a file cannot.
        with reporting("write", store.url):
            nearest = next(filter(os.path.exists, [Path(store.url), *Path(store.url).parents]))
            made = tempfile.mkdtemp(prefix=".waypost-probe-", dir=nearest)
        with suppress(OSError):
            os.rmdir(made)
    else:
        store.create(key := f"{JOURNAL}/probe.{secrets.token_hex(4)}", b"")
        with suppress(StorageError):
            store.delete(key)
