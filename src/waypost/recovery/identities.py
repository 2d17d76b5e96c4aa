"""Which runs a job under `waypost run` has been using. Its ranks' mailboxes keep that for the next trainers."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from waypost.recovery import environment
from waypost.recovery.status import TrainerStatus, own_status
from waypost.run.identity import Identity
from waypost.storage.base import Store

_NAME = "identities"
_updating = threading.Lock()


class _Noted(msgspec.Struct, array_like=True):
    identity: Identity
    restart_count: int


def _read(status: TrainerStatus) -> dict[str, _Noted]:
    return status.get(_NAME, dict[str, _Noted]) or {}


def remember(run: str, identity: Identity | None) -> None:
    """With None, forget the run, which the script is then free to delete."""
    if status := own_status():
        with _updating, suppress(OSError):
            others = {url: noted for url, noted in _read(status).items() if url != run}
            status.put(_NAME, others | ({run: _Noted(identity, environment.restart_count())} if identity else {}))


def before_restart(run: str) -> Identity | None:
    """What an earlier trainer of this rank found at the location `run`."""
    noted = _read(status).get(run) if (status := own_status()) else None
    return noted.identity if noted and noted.restart_count != environment.restart_count() else None


def newest(identities: Iterable[Identity | None]) -> Identity | None:
    return max(filter(None, identities), key=lambda each: each.attempt, default=None)


def check_still_theirs(statuses: Iterable[TrainerStatus], store: Store) -> None:
    """For a launcher that is about to write: raise if its trainers' run is no longer at `store`."""
    if identity := newest(noted.identity for status in statuses if (noted := _read(status).get(store.url))):
        identity.check(store)
