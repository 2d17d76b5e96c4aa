"""A writer's newest entries, in files of its node's memory, where they outlive a kill until the run has them."""

from __future__ import annotations

import glob
import io
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import xxhash

from waypost.host import memory_folder, process_space
from waypost.journal.accounts import is_gone
from waypost.journal.entries import Entry, Process

_MOST_BYTES = 32 << 20
_KEPT_S, _KEPT_WITHOUT_A_RUN_S = 30 * 86400, 600
_LINE = msgspec.json.Decoder(tuple[int, Entry])
_open: set[str] = set()
"""This process's writers that may yet add entries."""


class _Heading(msgspec.Struct):
    run: str
    writer: str
    process: Process


class Spooled(NamedTuple):
    writer: str
    has_ended: bool
    entries: list[tuple[int, Entry]]
    paths: list[Path]
    modified: float


def _stem(run: str | None) -> str:
    name = "" if run is None else xxhash.xxh3_64_hexdigest(os.fsencode(run))
    return str(memory_folder() / f".waypost-journal-{os.getuid()}-{name}")


def this_process() -> Process:
    return Process(socket.gethostname(), process_space(), os.getpid())


class Spool:
    """Nothing here raises or waits. Without room, a kill merely costs the entries since the journal's last write."""

    def __init__(self, run: str, writer: str) -> None:
        self._stem, self._writer, process = f"{_stem(run)}-{writer}", writer, this_process()
        _open.add(writer)
        self._heading = msgspec.json.encode(_Heading(run.encode(errors="replace").decode(), writer, process)) + b"\n"
        self._file: IO[bytes] | None = None
        self._paths: list[Path] = []
        self._turns = self._size_bytes = 0
        self.turn()

    def add(self, number: int, entry: Entry) -> None:
        if (file := self._file) and self._size_bytes < _MOST_BYTES:
            with suppress(OSError):
                self._size_bytes += file.write(msgspec.json.encode((number, entry)) + b"\n")

    def turn(self) -> None:
        """Go on in a new file. The last one closes once no thread is writing to it."""
        self._turns += 1
        with suppress(OSError):
            path = Path(f"{self._stem}-{self._turns:08}")
            file = _File(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600), "wb")
            self._paths.append(path)
            file.write(self._heading)
            self._file = file

    def drop_earlier(self) -> None:
        """The run has all that was added before the last `turn`."""
        remove(self._paths[:-1])
        self._paths, self._size_bytes = self._paths[-1:], 0

    def close(self) -> None:
        """What it has is left to the next writer."""
        self._file = None
        _open.discard(self._writer)

    def drop_all(self) -> None:
        remove(self._paths)


class _File(io.FileIO):
    def __del__(self) -> None:
        self.close()


def remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _files(stem: str) -> Iterator[tuple[Path, _Heading, IO[bytes], float]]:
    """Anyone can write to the folder, so only this user's own files count."""
    for path in map(Path, sorted(glob.glob(f"{glob.escape(stem)}*"))):
        with suppress(OSError, ValueError):
            if (status := path.lstat()).st_uid == os.getuid():
                with path.open("rb") as file:
                    yield path, msgspec.json.decode(file.readline(), type=_Heading), file, status.st_mtime


def spooled(run: str) -> list[Spooled]:
    """What this node has for `run`, oldest writer first."""
    found: dict[str, Spooled] = {}
    for path, heading, file, modified in _files(_stem(run)):
        is_ours = heading.process == this_process()
        has_ended = heading.writer not in _open if is_ours else is_gone(heading.process)
        each = found.get(heading.writer) or Spooled(heading.writer, has_ended, [], [], modified)
        each.paths.append(path)
        found[heading.writer] = each._replace(modified=modified)
        with suppress(OSError, ValueError):  # A full folder cuts a line short.
            each.entries.extend(map(_LINE.decode, file))
    return sorted(found.values(), key=lambda each: each.modified)


def forget_runs_in(folder: Path) -> None:
    remove([path for path, heading, _, _ in _files(_stem(None)) if Path(heading.run).is_relative_to(folder)])


def sweep() -> None:
    """Remove what dead jobs have left for runs that are deleted, or long forgotten."""
    for path, heading, _, modified in _files(_stem(None)):
        age_s, is_deleted = time.time() - modified, os.path.isabs(heading.run) and not os.path.exists(heading.run)
        if age_s > _KEPT_S or (is_deleted and age_s > _KEPT_WITHOUT_A_RUN_S and is_gone(heading.process)):
            remove([path])
