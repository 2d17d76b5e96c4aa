"""What an error from a filesystem means: a missing file, an outage, or a refusal with a remedy."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from waypost.errors import NotFoundError, StorageError

_REMEDIES = {
    errno.ENOSPC: "Free some space, or use another location.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on file sizes, or use another location.",
    errno.EACCES: "Check the permissions of the folder and its parents.",
    errno.EPERM: "Check the permissions. A mounted bucket must allow deletions, as `mount-s3 --allow-delete` does.",
    errno.EROFS: "Use a location that can be written.",
    errno.ENOTDIR: "A location must be a folder, not a file.",
    errno.EEXIST: "A location must be a folder, not a file.",
}


def was_deleted_elsewhere(error: OSError, path: str) -> bool:
    """NFS calls a file stale that another node has deleted, but also all of an export that has gone."""
    if error.errno == errno.ESTALE:
        look_anew(path)
        with suppress(OSError):
            try:
                os.stat(path)
            except FileNotFoundError:
                return True
    return False


def look_anew(path: str) -> None:
    """NFS remembers for up to a minute that a name is absent, unless its folder is opened and found changed."""
    for folder in reversed(Path(path).parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


@contextmanager
def reporting(action: str, path: str, *, may_be_missing: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if may_be_missing and (error.errno in (errno.ENOENT, errno.EISDIR) or was_deleted_elsewhere(error, path)):
            refuse_broken_link(os.path.dirname(path))
            raise NotFoundError(f"{path} does not exist.") from None
        remedy = _REMEDIES.get(error.errno or 0, "Check that the filesystem is mounted and healthy.")
        raise StorageError(
            f"Could not {action} {path}: {error.strerror or error}. {remedy}",
            is_outage=error.errno not in _REMEDIES,
            is_full=error.errno in (errno.ENOSPC, errno.EDQUOT),
        ) from error


def refuse_broken_link(path: str) -> None:
    """A link to a volume that is not mounted is unreachable, which must not pass for empty."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.exists(path):
        raise StorageError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mount or create its target."
        )
