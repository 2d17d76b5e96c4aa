"""One node's part of the local tier."""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from waypost.catalog.attempts import Attempt, claimed_numbers, read_attempt
from waypost.catalog.names import Folder
from waypost.errors import StorageError
from waypost.recovery import hooks
from waypost.storage.local import LocalStore

_TOKEN = re.compile("[0-9a-f]{32}")
REMEDY = "Give Local (or WAYPOST_RECOVERY_PATH) a larger folder, or turn the tier off with WAYPOST_RECOVERY=0."


class Held(msgspec.Struct, array_like=True):
    """What a node has of one save."""

    token: str
    """Empty where the tier is the run itself."""
    folder: Folder
    names: list[str]


class Disk:
    """Beside a shared run, it is a cache: `<path>/<hash of the location>/<attempt's token>/step_...`.

    A run that was deleted, forked or moved then never meets another's copies. Without a location,
    `path` is this node's part of the run, and is laid out as any run is.
    """

    def __init__(self, path: str, location: str | None) -> None:
        self.path, self.is_cache = path, location is not None
        name = f"run-{xxhash.xxh3_128_hexdigest(os.fsencode(location))}" if location else ""
        self.store = LocalStore(os.path.join(path, name) if name else path)
        self._reserved: IO[bytes] | None = None

    @property
    def node(self) -> str:
        """Equal for ranks that have one folder between them."""
        return f"{hooks.node_name()}:{self.path}"

    def filed_under(self, token: str) -> str:
        return token if self.is_cache else ""

    def run_of(self, token: str) -> LocalStore:
        """Where the saves of the attempt with `token` lie."""
        return LocalStore(os.path.join(self.store.url, token)) if self.is_cache else self.store

    def _folders(self) -> Iterator[tuple[str, Folder]]:
        tokens = filter(_TOKEN.fullmatch, self.store.list("").folders) if self.is_cache else [""]
        for token in tokens:
            for folder in filter(None, map(Folder.parse, self.store.list(token).folders)):
                yield token, folder

    def holdings(self) -> list[Held]:
        return [
            Held(token, folder, list(self.store.list(key_of(token, folder)).files)) for token, folder in self._folders()
        ]

    def claims(self) -> list[Attempt]:
        """The attempts that this node knows of, where there is no location to ask."""
        numbers = [] if self.is_cache else claimed_numbers(self.store)
        return [attempt for number in numbers if (attempt := read_attempt(self.store, number))]

    def evict(self, stays: Callable[[Folder], bool], *, up_to_attempt: float) -> None:
        """Empty the cache of all but what `stays`. Later attempts are another job's to evict."""
        assert self.is_cache
        for token, folder in list(self._folders()):
            if not stays(folder) and folder.attempt <= up_to_attempt:
                run = self.run_of(token)
                run.delete(folder.record_key)
                shutil.rmtree(os.path.join(run.url, folder.name), ignore_errors=True)
                if folder.attempt < up_to_attempt:
                    self.store.remove_folder(token)

    def remove_if_empty(self) -> None:
        for token in self.store.list("").folders:
            self.store.remove_folder(token)
        self.store.remove_folder("")

    def is_in_memory(self) -> bool:
        with suppress(OSError, ValueError):
            real = Path(os.path.realpath(self.path))
            mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
            return (
                max((len(at), n, kind) for n, (at, kind) in enumerate(mounts) if real.is_relative_to(at))[2] == "tmpfs"
            )
        return False

    def check_room(self, size_bytes: int) -> None:
        """Raise unless two saves of `size_bytes` fit, since the old one goes only when the new one is whole."""
        try:
            os.makedirs(self.store.url, exist_ok=True)
            held = self._held_bytes()  # First, so that a file deleted in between is not missed by both counts.
            free = shutil.disk_usage(self.store.url).free
        except OSError as error:
            raise StorageError(f"The local tier at {self.path} cannot be used: {error}. {REMEDY}") from error
        if free < size_bytes or free + held < 2 * size_bytes:
            raise StorageError(
                f"The local tier at {self.path} is too small: this node needs {2 * size_bytes >> 20} MiB for two "
                f"checkpoints, and has {free + held >> 20} MiB. {REMEDY}"
            )

    def _held_bytes(self) -> int:
        """Another agent that shares the folder, or `waypost prune`, may be deleting from it."""
        total = 0
        for folder, _, names in os.walk(self.store.url):
            for name in fnmatch.filter(names, "*.safetensors"):
                with suppress(FileNotFoundError):
                    total += os.path.getsize(os.path.join(folder, name))
        return total

    def reserve(self, size_bytes: int) -> None:
        """Keep other programs from taking this much, in a file that has no name and so ends with the process."""
        self.release()
        try:
            self._reserved = tempfile.TemporaryFile(dir=self.store.url)  # noqa: SIM115
            os.posix_fallocate(self._reserved.fileno(), 0, size_bytes)
        except (OSError, AttributeError):  # The next save says so, if there is still no room then.
            self.release()

    def release(self) -> None:
        reserved, self._reserved = self._reserved, None
        if reserved:
            with suppress(OSError), reserved:
                reserved.truncate(0)  # Forks of this process have it open too.


def key_of(token: str, folder: Folder, name: str = "") -> str:
    """A file's key from the root of any node's `Disk.store`."""
    return "/".join(part for part in (token, folder.name, name) if part)
