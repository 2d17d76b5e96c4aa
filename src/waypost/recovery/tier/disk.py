"""One node's part of the local tier."""

from __future__ import annotations

import errno
import fcntl
import fnmatch
import glob
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from waypost.cluster.channel import Operation
from waypost.cluster.peers import FileServer, own_host
from waypost.errors import CorruptError, StorageError
from waypost.host import available_bytes, filesystem_of
from waypost.recovery.environment import node_name
from waypost.recovery.status import read_json, replace_json
from waypost.run.identity import device_of
from waypost.run.line import Attempt, claimed_numbers, read_attempt
from waypost.run.names import Folder
from waypost.storage.base import Blob, CachedBlob, Readable, ReadHints
from waypost.storage.local import LocalStore
from waypost.storage.locations import StorageOptions
from waypost.storage.room import reserve_blocks

log = logging.getLogger("waypost")


_TOKEN = re.compile("[0-9a-f]{32}")
ORIGIN_NAME = "origin.json"
REMEDY = "Give Local (or WAYPOST_RECOVERY_PATH) a writable folder with room, or set WAYPOST_RECOVERY=0 for no tier."


class LocalCopy(msgspec.Struct, array_like=True):
    """What a node has of one save."""

    token: str
    """Empty where the tier is the run itself."""
    folder: Folder
    names: list[str]


class CacheOwner(msgspec.Struct):
    """Whose cache a folder is, for the job that finds it after its own has died."""

    location: str
    device: int | None
    """For a location that is a folder, its filesystem, which tells a deleted run from one that is not mounted."""
    has_options: bool
    """Whether it took `storage_options` to reach the location."""


class Disk:
    """Beside a shared run, it is a cache: `<path>/<hash of the location>/<attempt's token>/step_...`.

    A run that was deleted, forked or moved then never meets another's copies. Without a location,
    `path` is this node's part of the run, and is laid out as any run is.
    """

    def __init__(self, path: str, location: str | None, options: StorageOptions | None = None) -> None:
        """`options` are those with which the location is reached."""
        self.path, self.location, self.options, self.is_cache = path, location, options, location is not None
        name = f"run-{xxhash.xxh3_128_hexdigest(os.fsencode(location))}" if location else ""
        self.store = LocalStore(os.path.join(path, name) if name else path, private=True)
        self._reserved: IO[bytes] | None = None
        self._lock: int | None = None
        self._inherited: set[str] = set()

    @property
    def node(self) -> str:
        """Equal for ranks that have one folder between them."""
        return f"{node_name()}:{self.path}"

    def filed_under(self, token: str) -> str:
        return token if self.is_cache else ""

    def run_of(self, token: str) -> LocalStore:
        """Where the saves of the attempt with `token` lie."""
        return LocalStore(os.path.join(self.store.url, token), private=True) if self.is_cache else self.store

    def folders(self) -> Iterator[tuple[str, Folder]]:
        tokens = filter(_TOKEN.fullmatch, self.store.list("").folders) if self.is_cache else [""]
        for token in tokens:
            for folder in filter(None, map(Folder.parse, self.store.list(token).folders)):
                yield token, folder

    def inherit(self, tokens: Iterable[str]) -> None:
        """Let this job evict the copies under `tokens`, which the cache held while the run was known to be the job's.

        What comes later under other tokens is a successor's, or belongs to a run that has taken this one's place.
        """
        self._inherited.update(tokens)

    def inherit_all(self, attempt: Attempt) -> None:
        """Once the job has won `attempt`."""
        self.inherit([attempt.token])
        with suppress(StorageError):
            self.inherit(self.store.list("").folders)

    def own_folders(self) -> list[tuple[str, Folder]]:
        return [(token, folder) for token, folder in self.folders() if token in self._inherited]

    def holdings(self) -> list[LocalCopy]:
        try:
            return [LocalCopy(token, folder, list(self.names(token, folder))) for token, folder in self.folders()]
        except StorageError as error:
            if not self.is_cache:
                raise
            log.warning("The local tier is passed over: %s", error)
            return []

    def names(self, token: str, folder: Folder) -> tuple[str, ...]:
        """The files that this node has of one save. A cache that cannot be listed has none."""
        try:
            return self.store.list(key_of(token, folder)).files
        except StorageError:
            if self.is_cache:
                return ()
            raise

    def claims(self) -> list[Attempt]:
        """The attempts that this node knows of, where there is no location to ask."""
        numbers = [] if self.is_cache else claimed_numbers(self.store)
        return [attempt for number in numbers if (attempt := read_attempt(self.store, number))]

    def serve(self, operation: Operation, timeout_s: float) -> FileServer | None:
        """Let the other ranks read this node's files. None if there are none, or if a cache cannot."""
        try:
            if operation.size > 1:
                return FileServer(self.store.url, own_host(one_machine=operation.is_on_one_machine), timeout_s)
        except StorageError as error:
            if not self.is_cache:
                raise
            log.warning("%s", error)
        return None

    def evict(self, stays: Callable[[Folder], bool], *, up_to_attempt: float) -> None:
        """Empty the cache of all but what `stays`. Later attempts are another job's to evict."""
        assert self.is_cache
        for token, folder in self.own_folders():
            if not stays(folder) and folder.attempt <= up_to_attempt:
                self.remove(token, folder)
                if folder.attempt < up_to_attempt:
                    self.store.remove_folder(token)

    def remove(self, token: str, folder: Folder) -> None:
        run = self.run_of(token)
        run.delete(folder.record_key)
        shutil.rmtree(os.path.join(run.url, folder.name), ignore_errors=True)

    @property
    def slots_path(self) -> str:
        return os.path.join(self.store.url, "slots")

    def remove_dead_slots(self) -> None:
        """Those that no process has locked. What a snapshot's folder links to lives on there."""
        for path in glob.glob(os.path.join(glob.escape(self.slots_path), "*")):
            with suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)

    def remove_if_empty(self) -> None:
        self.remove_dead_slots()
        for token in self.store.list("").folders:
            self.store.remove_folder(token)
        if not self.store.list("").folders:
            self.store.delete(ORIGIN_NAME)
            self.store.remove_folder("")

    def occupy(self) -> None:
        """Make the cache's folder, and keep other jobs from reclaiming it until `vacate`."""
        assert self.location is not None
        origin = CacheOwner(self.location, device_of(self.location), bool(self.options))
        self.vacate()
        with self._reporting():
            os.makedirs(self.path, 0o700, exist_ok=True)
            os.makedirs(self.store.url, 0o700, exist_ok=True)
            os.chmod(self.store.url, 0o700)  # Fails for a folder that another user has put there.
            self._lock = os.open(self.store.url, os.O_RDONLY)
            with suppress(OSError):  # A filesystem without locks lets nobody reclaim either.
                fcntl.flock(self._lock, fcntl.LOCK_SH)
            if read_json(path := Path(self.store.url, ORIGIN_NAME), CacheOwner) != origin:
                replace_json(path, origin)

    def seize(self) -> bool:
        """Whether no living job uses the cache. If so, none can begin to until `vacate`."""
        try:
            self._lock = os.open(self.store.url, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.vacate()
        return self._lock is not None

    def vacate(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # Forks of this process have it open too.
            os.close(lock)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"The local tier at {self.path} cannot be used: {error}. {REMEDY}"
            raise StorageError(text, is_outage=False, is_full=error.errno == errno.ENOSPC) from error

    def is_in_memory(self) -> bool:
        return filesystem_of(self.path) == "tmpfs"

    def check_room(self, size_bytes: int) -> None:
        """Raise unless two saves of `size_bytes` fit, since the old one goes only when the new one is whole."""
        with self._reporting():
            os.makedirs(self.store.url, 0o700, exist_ok=True)
            held = self.held_bytes()  # First, so that a file deleted in between is not missed by both counts.
            free = shutil.disk_usage(self.store.url).free
        if free < size_bytes or free + held < 2 * size_bytes:
            raise StorageError(
                f"The local tier at {self.path} is too small: this node needs {2 * size_bytes >> 20} MiB for two "
                f"checkpoints, and has {free + held >> 20} MiB. {REMEDY}",
                is_full=True,
            )

    def room_bytes(self) -> int:
        """What this run's checkpoints could take in all. In RAM, half of what is left stays for the job."""
        with suppress(OSError):
            held = self.held_bytes() + (os.fstat(self._reserved.fileno()).st_size if self._reserved else 0)
            free = self.free_bytes()
            return held + int(min(free, available_bytes() / 2) if self.is_in_memory() else free)
        return 0

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(filter(Path.exists, [Path(self.path), *Path(self.path).parents]))).free

    def held_bytes(self) -> int:
        """Another agent that shares the folder, or `waypost prune`, may be deleting from it."""
        sizes = {}
        for folder, _, names in os.walk(self.store.url):
            for name in names if folder == self.slots_path else fnmatch.filter(names, "*.safetensors"):
                with suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    sizes[status.st_ino] = status.st_size
        return sum(sizes.values())

    def reserve(self, size_bytes: int) -> None:
        """Keep other programs from taking this much, in a file that has no name and so ends with the process."""
        self.release()
        try:
            if size_bytes > self.free_bytes():
                return
            self._reserved = tempfile.TemporaryFile(dir=self.store.url)  # noqa: SIM115
            reserve_blocks(self._reserved.fileno(), 0, size_bytes)
        except OSError:  # The next save says so, if there is still no room then.
            self.release()

    def release(self) -> None:
        reserved, self._reserved = self._reserved, None
        if reserved:
            with suppress(OSError), reserved:
                reserved.truncate(0)  # Forks of this process have it open too.


def key_of(token: str, folder: Folder, name: str = "") -> str:
    """A file's key from the root of any node's `Disk.store`."""
    return "/".join(part for part in (token, folder.name, name) if part)


class Dispensable:
    """A cache, read as a store. What cannot be reached there is as good as lost, and gives way to another copy."""

    def __init__(self, store: Readable) -> None:
        self._store, self.url, self.hints = store, store.url, store.hints

    def read(self, key: str, max_bytes: int) -> bytes:
        with _as_damage():
            return self._store.read(key, max_bytes)

    def open(self, key: str) -> Blob:
        with _as_damage():
            return _DispensableBlob(self._store.open(key))


class _DispensableBlob:
    def __init__(self, blob: Blob) -> None:
        self._blob, self.close = blob, blob.close

    @property
    def size(self) -> int:
        with _as_damage():
            return self._blob.size

    def bypass_cache(self, start: int, stop: int) -> ReadHints | None:
        return self._blob.bypass_cache(start, stop) if isinstance(self._blob, CachedBlob) else None

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        with _as_damage():
            return self._blob.read_into(offset, buffers)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise CorruptError(str(error)) from None
