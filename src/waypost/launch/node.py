"""The folder through which a node's launcher and its supervisors talk."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from waypost.escapes import printable_lines
from waypost.recovery.status import Progress, TrainerStatus, read_json, replace_json

Kind = Literal["script", "module", "program"]


class LaunchSettings(msgspec.Struct, kw_only=True):
    kind: Kind = "script"
    preload: list[str] = []
    hang_timeout_s: float | None = None
    max_restarts: int
    min_nodes: int = 1
    stop_signals: list[int] = []
    shutdown_timeout_s: float = 30.0
    wait_scale: float = 1.0
    """Only tests change it. It multiplies the delay before a restart, the least time before a stall is reported, and
    torchrun's wait for a supervisor that it replaces.

    The waits that declare a supervisor or a node lost stay as they are: shorter ones would misfire on a busy machine.
    """


class Node:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def set_up(self, settings: LaunchSettings) -> int:
        """Returns the descriptor to which the launcher appends each signal that it gets, as a byte."""
        replace_json(self.folder / "settings", settings)
        return os.open(self.folder / "signals", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)

    def settings(self) -> LaunchSettings:
        return msgspec.json.decode((self.folder / "settings").read_bytes(), type=LaunchSettings)

    def signals(self) -> bytes:
        return (self.folder / "signals").read_bytes()

    def status(self, local_rank: int) -> TrainerStatus:
        return TrainerStatus(self.folder / f"rank-{local_rank}")

    def statuses(self) -> list[TrainerStatus]:
        return list(map(TrainerStatus, self.folder.glob("rank-*")))

    def runs(self) -> dict[str, Progress]:
        """Those that its trainers have had in a local tier."""
        return {run: each for status in self.statuses() for run, each in status.runs().items()}

    def end_with(self, exit_code: int, why: str = "") -> None:
        replace_json(self.folder / "ending", (exit_code, why))

    def ending(self) -> tuple[int, str] | None:
        """The exit code on which the supervisors have agreed, and why."""
        return read_json(self.folder / "ending", tuple[int, str])


def say(text: str) -> None:
    """In one write, so that the ranks' lines do not mix. A closed terminal must not end the job."""
    with suppress(OSError):
        sys.stderr.write(f"waypost run: {printable_lines(text)}\n")
        sys.stderr.flush()
