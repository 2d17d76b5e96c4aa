"""A store on a local or shared filesystem."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import IO, TypeVar

from waypost.errors import NotFoundError, StorageError
from waypost.host import cores, filesystem_of, ranks_on_node
from waypost.storage import direct
from waypost.storage.base import Listing, ReadHints
from waypost.storage.drafts import draft_of, read_whole
from waypost.storage.os_faults import look_anew, refuse_broken_link, reporting, was_deleted_elsewhere

T = TypeVar("T")
_OnWritten = Callable[[Sequence[memoryview]], None]
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_CALL_BYTES = 1 << 30  # macOS refuses a call for 2 GiB or more, where Linux only cuts it short.
_WRITE_BYTES = 8 << 20
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.waypost-tmp")
# What bucket mounts and other partial filesystems answer to fsync or link.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# What Mountpoint for S3 answers to a reader while a file is being written.
_BUSY, _BUSY_FOR_S = {errno.EPERM, errno.EBUSY}, 10.0
_NOT_OURS = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.EACCES, errno.EROFS, errno.EBADF, *_BUSY}
_MAX_REMEMBERED = 1024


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
    open_file = partial(os.open, path, os.O_WRONLY | os.O_CREAT | flags, mode & 0o666)
    try:
        fd = open_file()
    except PermissionError:
        if flags & os.O_EXCL or not os.access(path, os.W_OK):
            raise
        os.unlink(path)  # A mounted bucket overwrites nothing, whatever the file's permissions say.
        fd = open_file()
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


def _create_by_link(path: str, data: bytes, mode: int) -> bool:
    """Make `path` appear whole, or raise `FileExistsError`. False if there are no hard links here."""
    temporary = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}.waypost-tmp")
    _write_file(temporary, os.O_EXCL, mode, partial(_write_whole, data))
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK}:
            raise
        return False
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    return True


def _create_by_draft(path: str, data: bytes, mode: int) -> None:
    """Make `path` read as whole from the moment that it exists, or raise `FileExistsError`."""
    if os.path.lexists(path):  # Its draft, if it has one, must stay.
        raise FileExistsError(errno.EEXIST, "File exists")
    draft, fill = draft_of(path), partial(_write_whole, data)
    with suppress(OSError):
        os.unlink(draft)  # A killed writer's.
    with suppress(FileExistsError):  # A rival's, and only one of us will get the file.
        _write_file(draft, os.O_EXCL, mode, fill)
        _sync_path(os.path.dirname(path))
    try:
        _write_file(path, os.O_EXCL, mode, fill)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _open_to_read(path: str) -> IO[bytes]:
    """Waits for a file that a mounted bucket is still uploading."""
    deadline = time.monotonic() + _BUSY_FOR_S
    while True:
        try:
            return open(path, "rb")
        except OSError as error:
            if error.errno not in _BUSY or time.monotonic() > deadline or not filesystem_of(path).startswith("fuse"):
                raise
        time.sleep(0.05)


def _readers() -> int:
    """One for each of this rank's cores, up to 8."""
    return max(1, min(8, cores() // ranks_on_node()))


class _LocalBlob:
    def __init__(self, path: str) -> None:
        self._path = path
        self._bounces: list[memoryview] | None = None
        with reporting("read", path, may_be_missing=True):
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
            self.size = os.fstat(self._file.fileno()).st_size

    def bypass_cache(self, start: int, stop: int) -> ReadHints | None:
        if stop - start < direct.SMALLEST_BYTES or not direct.prepare_to_read(self._file.fileno(), start, stop):
            return None
        self._bounces = []
        parallel = max(direct.IN_FLIGHT, _readers())
        return ReadHints(request_bytes=direct.request_bytes(stop - start), gap_bytes=0, parallel=parallel)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if self._bounces is not None:
            with reporting("read", self._path, may_be_missing=True):
                return direct.read_into(self._file.fileno(), offset, buffers, self._bounces)
        total = 0
        rest = _advance(list(buffers), 0)
        with reporting("read", self._path, may_be_missing=True):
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
        self._has_links = True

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
        look_anew(path)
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
        """Note the file, and its folder, which also says if there is no such file. Only a later change syncs them."""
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

        with reporting("write", path):
            self._make_folder(os.path.dirname(path))
            _write_file(path, os.O_TRUNC, self._mode, fill)
            _sync_path(os.path.dirname(path))

    def create(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with reporting("write", path):
            self._sync_seen()
            self._make_folder(os.path.dirname(path))
            try:
                if not (self._has_links and _create_by_link(path, data, self._mode)):
                    self._has_links = False
                    _create_by_draft(path, data, self._mode)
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
        with reporting("read", path, may_be_missing=True), self._found(_open_to_read, path) as file:
            return read_whole(file, path, max_bytes)

    def open(self, key: str) -> _LocalBlob:
        self._see(self._path(key))
        return self._found(_LocalBlob, self._path(key))

    def list(self, folder: str) -> Listing:
        path = self._path(folder)
        files, folders = [], []
        with reporting("list", path):
            try:
                with self._found(os.scandir, path) as entries:
                    for entry in entries:
                        if entry.is_dir():
                            folders.append(entry.name)
                        elif not _TEMPORARY.fullmatch(entry.name):
                            files.append(entry.name)
            except OSError as error:
                if error.errno != errno.ENOENT and not was_deleted_elsewhere(error, path):
                    raise
                refuse_broken_link(path)
                return Listing()
        return Listing(tuple(sorted(files)), tuple(sorted(folders)))

    def delete(self, key: str) -> None:
        path = self._path(key)
        with reporting("delete", path):
            self._sync_seen()
            # The folder is synced also if the file had gone: whoever removed it may have been killed.
            for act, target in ((os.unlink, path), (_sync_path, os.path.dirname(path))):
                try:
                    act(target)
                except OSError as error:
                    if error.errno != errno.ENOENT and not was_deleted_elsewhere(error, target):
                        raise

    def rename(self, key: str, to: str) -> bool:
        """For files that replace others. A save never does. False if the filesystem has no such thing."""
        path = self._path(to)
        with reporting("write", path):
            try:
                os.replace(self._path(key), path)
            except OSError as error:
                if error.errno not in {*_UNSUPPORTED, errno.EPERM, errno.EEXIST, errno.EXDEV}:
                    raise
                return False
            _sync_path(os.path.dirname(path))
        return True

    def replace(self, key: str, data: bytes) -> None:
        temporary = os.path.join(os.path.dirname(key), f".{secrets.token_hex(8)}.waypost-tmp")
        with reporting("write", self._path(key)):
            _write_file(self._path(temporary), os.O_EXCL, self._mode, partial(_write_whole, data))
        try:
            if not self.rename(temporary, key):
                raise StorageError(
                    f"Could not replace {self._path(key)}: its filesystem does not rename files. "
                    "If that is a mounted bucket, give the bucket's own URL as the location.",
                    is_outage=False,
                )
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
