"""A folder in which a trainer leaves word for its supervisor, and which outlives both."""

from __future__ import annotations

import enum
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

_LAYOUT = struct.Struct("qqq")


class Phase(enum.IntEnum):
    UNTIMED = 0
    """Starting up, resuming, waiting for a save, or past the last step."""
    FIRST_STEP = 1
    STEPPING = 2


class Heartbeat(NamedTuple):
    beats: int
    phase: int
    step: int | None
    """The last one that this trainer completed or resumed."""


class Raised(msgspec.Struct):
    """The exception that ended a trainer."""

    kind: str
    text: str
    traceback: str
    is_echo: bool
    """Whether it only says that another rank has gone."""
    is_outage: bool = False
    is_superseded: bool = False


class Progress(msgspec.Struct, frozen=True):
    """The newest steps of a run that has a local tier beside its location."""

    local: int | None = None
    stored: int | None = None
    is_rescued: bool = False

    @property
    def is_ahead(self) -> bool:
        return self.local is not None and (self.stored is None or self.local > self.stored)


class TrainerStatus:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / "heartbeat", "a+b", buffering=0) as file:
            # Written, not truncated: a hole in a file on a full disk would be SIGBUS at the first beat.
            file.write(_LAYOUT.pack(0, Phase.UNTIMED, -1)[file.tell() :])
            self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)

    def beat(self, phase: Phase, step: int | None = None) -> None:
        """Only a write to memory."""
        beats, _, last = _LAYOUT.unpack(self._memory)
        # Not pack_into, which zeroes the fields first, in sight of the supervisor.
        self._memory[:] = _LAYOUT.pack(beats + 1, phase, last if step is None else step)

    def heartbeat(self) -> Heartbeat:
        beats, phase, step = _LAYOUT.unpack(self._memory)
        return Heartbeat(beats, phase, None if step < 0 else step)

    def wipe(self) -> None:
        """Forget what the last trainer did. What is known about the job stays."""
        self.beat(Phase.UNTIMED, -1)
        for name in ("raised", "stacks", "stops_by_default"):
            (self.folder / name).unlink(missing_ok=True)

    def put(self, name: str, value: object) -> None:
        replace_json(self.folder / name, value)

    def get(self, name: str, kind: type[T]) -> T | None:
        return read_json(self.folder / name, kind)


def replace_json(path: Path, value: object) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.touch(0o600)
    temporary.write_bytes(msgspec.json.encode(value))
    temporary.replace(path)


def read_json(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None
