"""Keeping a checkpoint from retention for as long as it is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from waypost.errors import StorageError
from waypost.run.leases import Lease
from waypost.run.names import MARKS, Folder
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.storage.local import LocalStore

LONG_READ_BYTES = 16 << 20
LONG_READ_SECONDS = 1.0


@contextmanager
def holding(
    stored: Stored, *, at_once: bool = False, size_bytes: int | None = None, has_fallback: bool = False
) -> Iterator[None]:
    """Hold a lease on `stored` while `size_bytes` of it are read; by default, all of it.

    Where a lease would cost a short read as much as the read itself, it is taken only once the read has turned out to
    be slow. A read that retention overtakes before that, or in a run that cannot be written, raises `NotFoundError`.
    A short read takes no lease at all if it `has_fallback`: it would turn to a newer checkpoint of the run.
    """
    folder = stored.folder or Folder.parse(stored.url.rpartition("/")[2])
    is_long = at_once or (stored.record().size_bytes if size_bytes is None else size_bytes) >= LONG_READ_BYTES
    if folder is None or (has_fallback and stored.folder and not is_long):
        yield
        return
    after_s = 0.0 if is_long or _is_cheap(stored.run) else LONG_READ_SECONDS
    with closing(Lease(stored.run, None, held=folder, after_s=after_s)):
        yield


def _is_cheap(run: Store) -> bool:
    """So it is in a folder that has marks already, as every run has that a job prunes."""
    with suppress(StorageError):
        return isinstance(run, LocalStore) and bool(run.list(MARKS).files)
    return False
