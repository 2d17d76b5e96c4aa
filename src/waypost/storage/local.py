"""A store on a local or shared filesystem."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TypeVar

from waypost.errors import NotFoundError, StorageError
from waypost.host import cores, filesystem_of, ranks_on_node
from waypost.storage import direct
from waypost.storage.base import Listing, ReadHints

T = TypeVar("T")
_OnWritten = Callable[[Sequence[memoryview]], None]
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_CALL_BYTES = 1 << 30  # macOS refuses a call for 2 GiB or more, where Linux only cuts it short.
_WRITE_BYTES = 8 << 20
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.waypost-tmp")
# What bucket mounts and other partial filesystems answer to fsync or link.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NOT_OURS = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBADF}
_MAX_REMEMBERED = 1024
_REMEDIES = {
    errno.ENOSPC: "Free some space, or use another location.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on file sizes, or use another location.",
    errno.EACCES: "Check the permissions of the folder and its parents.",
    errno.EROFS: "Use a location that can be written.",
    errno.ENOTDIR: "A location must be a folder, not a file.",
    errno.EEXIST: "A location must be a folder, not a file.",
}


def _was_deleted_elsewhere(error: OSError, path: str) -> bool:
    """NFS calls a file stale that another node has deleted, but also all of an export that has gone."""
    if error.errno == errno.ESTALE:
        _look_anew(path)
        with suppress(OSError):
            try:
                os.stat(path)
            except FileNotFoundError:
                return True
    return False


def _look_anew(path: str) -> None:
    """NFS remembers for up to a minute that a name is absent, unless its folder is opened and found changed."""
    for folder in reversed(Path(path).parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


@contextmanager
def _reporting(action: str, path: str, *, may_be_missing: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if may_be_missing and (error.errno in (errno.ENOENT, errno.EISDIR) or _was_deleted_elsewhere(error, path)):
            refuse_broken_link(os.path.dirname(path))
            raise NotFoundError(f"{path} does not exist.") from None
        remedy = _REMEDIES.get(error.errno or 0, "Check that the filesystem is mounted and healthy.")
        raise StorageError(
            f"Could not {action} {path}: {error.strerror or error}. {remedy}",
            is_outage=error.errno not in _REMEDIES,
            is_full=error.errno in (errno.ENOSPC, errno.EDQUOT),
        ) from error


def _sync(fd: int) -> None:
    # macOS's fsync leaves the bytes in the drive's cache, from where a record could be written before its shards.
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in {*_UNSUPPORTED, errno.ENOTTY}:  # As from a network share.
                raise
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _sync_path(path: str, *, if_possible: bool = False) -> None:
    """`if_possible` is for what others made, which may have gone, or be closed to us."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            _sync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if not (if_possible and error.errno in _NOT_OURS):
            raise


def _advance(buffers: list[memoryview], count: int) -> list[memoryview]:
    """What remains of `buffers` after their first `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def _for_one_call(buffers: list[memoryview]) -> list[memoryview]:
    buffers = buffers[:_MAX_BUFFERS]
    return buffers if sum(map(len, buffers)) <= _MAX_CALL_BYTES else [next(filter(None, buffers))[:_MAX_CALL_BYTES]]


def _write_all(fd: int, chunks: Iterable[memoryview], on_written: _OnWritten | None) -> None:
    # Few, large calls: after each one a background thread has to win the GIL back.
    def flush(batch: list[memoryview]) -> None:
        rest = batch
        while rest:
            rest = _advance(rest, os.writev(fd, _for_one_call(rest)))
        if on_written:
            on_written(batch)

    batch: list[memoryview] = []
    size = 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk)
        if size >= _WRITE_BYTES or len(batch) == _MAX_BUFFERS:
            flush(batch)
            batch, size = [], 0
    flush(batch)


def _write_whole(data: bytes, fd: int) -> None:
    _write_all(fd, [memoryview(data)], None)


def _write_file(path: str, flags: int, mode: int, fill: Callable[[int], None]) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode & 0o666)
    try:
        try:
            fill(fd)
            _sync(fd)
        finally:
            os.close(fd)  # NFS and bucket mounts report failed writes here.
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


def _create_file(path: str, data: bytes, mode: int) -> None:
    """Make `path` appear whole, or raise `FileExistsError`."""
    temporary = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}.waypost-tmp")
    fill = partial(_write_whole, data)
    _write_file(temporary, os.O_EXCL, mode, fill)
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK}:
            raise
        # No hard links here. A kill can now tear the file, which its checksum shows.
        _write_file(path, os.O_EXCL, mode, fill)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _open_to_read(path: str) -> IO[bytes]:
    return open(path, "rb")


def _readers() -> int:
    """One for each of this rank's cores, up to 8."""
    return max(1, min(8, cores() // ranks_on_node()))


class _LocalBlob:
    def __init__(self, path: str) -> None:
        self._path = path
        self._bounces: list[memoryview] | None = None
        with _reporting("read", path, may_be_missing=True):
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
            self.size = os.fstat(self._file.fileno()).st_size

    def bypass_cache(self, start: int, stop: int) -> ReadHints | None:
        if stop - start < direct.SMALLEST_BYTES or not direct.prepare_to_read(self._file.fileno(), start, stop):
            return None
        self._bounces = []
        return ReadHints(request_bytes=direct.READ_BYTES, gap_bytes=0, parallel=max(direct.IN_FLIGHT, _readers()))

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if self._bounces is not None:
            with _reporting("read", self._path, may_be_missing=True):
                return direct.read_into(self._file.fileno(), offset, buffers, self._bounces)
        total = 0
        rest = _advance(list(buffers), 0)
        with _reporting("read", self._path, may_be_missing=True):
            while rest and (count := os.preadv(self._file.fileno(), _for_one_call(rest), offset + total)):
                total += count
                rest = _advance(rest, count)
        return total

    def close(self) -> None:
        self._file.close()


class LocalStore:
    """Files under a folder. It needs neither rename, locks, hard links nor fsync, and uses the last two.

    A job that was killed leaves files and folders that can be read, but that a power cut would still take
    away. So nothing is committed or deleted until what this store has read, or writes into, is synced.
    """

    def __init__(
        self, root: str, *, url: str | None = None, private: bool = False, on_written: _OnWritten | None = None
    ) -> None:
        """`private` shuts other users out of all that it makes.

        `on_written` is given the chunks that `write` has put into a file since the last call.
        """
        self._root, self._on_written, self._mode = root, on_written, 0o700 if private else 0o777
        self.url = url or root
        # Small enough to be hashed while it is still in the processor's cache.
        self.hints = ReadHints(request_bytes=1 << 20, gap_bytes=0, parallel=_readers())
        self._seen: dict[str, object] = {}
        self._durable_folders: set[str] = set()

    def _path(self, key: str) -> str:
        return os.path.join(self._root, key) if key else self._root

    @cached_property
    def is_on_nfs(self) -> bool:
        return filesystem_of(self._root).startswith("nfs")

    def _found(self, use: Callable[[str], T], path: str) -> T:
        """What another node has just made counts as missing only after a second look."""
        try:
            return use(path)
        except (FileNotFoundError, NotFoundError):
            if not self.is_on_nfs:
                raise
        _look_anew(path)
        return use(path)

    def _make_folder(self, path: str) -> None:
        """See to it that `path` and its parents exist, and survive a power cut."""
        parent, existed = os.path.dirname(path), os.path.isdir(path)
        if existed and (path in self._durable_folders or os.path.ismount(path)):
            return
        self._make_folder(parent)
        if not existed:
            try:
                os.mkdir(path, self._mode)
            except FileExistsError:
                if not os.path.isdir(path):
                    refuse_broken_link(path)
                    raise
        _sync_path(parent, if_possible=existed)
        if len(self._durable_folders) >= _MAX_REMEMBERED:
            self._durable_folders.clear()
        self._durable_folders.add(path)

    def _see(self, path: str) -> None:
        """Note the file, and its folder, which also says if there is no such file."""
        if len(self._seen) >= _MAX_REMEMBERED:
            with suppress(OSError):
                self._sync_seen()
        self._seen[path] = self._seen[os.path.dirname(path)] = object()

    def _sync_seen(self) -> None:
        for path, sighting in self._seen.copy().items():
            _sync_path(path, if_possible=True)
            if self._seen.get(path) is sighting:  # Unless another thread has read it again meanwhile.
                self._seen.pop(path, None)

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        path = self._path(key)

        def fill(fd: int) -> None:
            if size >= direct.SMALLEST_BYTES and not self._on_written and direct.prepare_to_write(fd, size):
                direct.write(fd, chunks)
            else:
                _write_all(fd, chunks, self._on_written)

        with _reporting("write", path):
            self._make_folder(os.path.dirname(path))
            _write_file(path, os.O_TRUNC, self._mode, fill)
            _sync_path(os.path.dirname(path))

    def create(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with _reporting("write", path):
            self._sync_seen()
            self._make_folder(os.path.dirname(path))
            try:
                _create_file(path, data, self._mode)
            except FileExistsError:
                # NFS can repeat a link whose reply was lost, and then report our own file.
                if not os.path.isfile(path) or self.read(key, len(data) + 1) != data:
                    return False
                self._sync_seen()
            else:
                try:
                    _sync_path(os.path.dirname(path))
                except OSError:
                    # The caller is told that this failed, so it must not stay visible.
                    with suppress(OSError):
                        os.unlink(path)
                    raise
        return True

    def read(self, key: str, max_bytes: int) -> bytes:
        path = self._path(key)
        self._see(path)
        with _reporting("read", path, may_be_missing=True), self._found(_open_to_read, path) as file:
            return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))

    def open(self, key: str) -> _LocalBlob:
        self._see(self._path(key))
        return self._found(_LocalBlob, self._path(key))

    def list(self, folder: str) -> Listing:
        path = self._path(folder)
        files, folders = [], []
        with _reporting("list", path):
            try:
                with self._found(os.scandir, path) as entries:
                    for entry in entries:
                        if entry.is_dir():
                            folders.append(entry.name)
                        elif not _TEMPORARY.fullmatch(entry.name):
                            files.append(entry.name)
            except OSError as error:
                if error.errno != errno.ENOENT and not _was_deleted_elsewhere(error, path):
                    raise
                refuse_broken_link(path)
                return Listing()
        return Listing(tuple(sorted(files)), tuple(sorted(folders)))

    def delete(self, key: str) -> None:
        path = self._path(key)
        with _reporting("delete", path):
            self._sync_seen()
            # The folder is synced also if the file had gone: whoever removed it may have been killed.
            for act, target in ((os.unlink, path), (_sync_path, os.path.dirname(path))):
                try:
                    act(target)
                except OSError as error:
                    if error.errno != errno.ENOENT and not _was_deleted_elsewhere(error, target):
                        raise

    def rename(self, key: str, to: str) -> None:
        """For files that replace others. A save never does."""
        path = self._path(to)
        with _reporting("write", path):
            os.replace(self._path(key), path)
            _sync_path(os.path.dirname(path))

    def replace(self, key: str, data: bytes) -> None:
        temporary = os.path.join(os.path.dirname(key), f".{secrets.token_hex(8)}.waypost-tmp")
        with _reporting("write", self._path(key)):
            _write_file(self._path(temporary), os.O_EXCL, self._mode, partial(_write_whole, data))
        try:
            self.rename(temporary, key)
        finally:
            with suppress(OSError):
                os.unlink(self._path(temporary))

    def remove_folder(self, folder: str) -> None:
        path = self._path(folder)
        with suppress(OSError):
            names = os.listdir(path)
            if all(_TEMPORARY.fullmatch(name) for name in names):
                for name in names:
                    os.unlink(os.path.join(path, name))
                os.rmdir(path)


def refuse_broken_link(path: str) -> None:
    """A link to a volume that is not mounted is unreachable, which must not pass for empty."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.exists(path):
        raise StorageError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mount or create its target."
        )
