"""What a node's launcher and its supervisors tell each other."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Literal

import msgspec

from waypost.escapes import printable_lines
from waypost.recovery.mailbox import Mailbox
from waypost.recovery.status import Progress, TrainerStatus

Kind = Literal["script", "module", "program"]


class LaunchSettings(msgspec.Struct, kw_only=True):
    kind: Kind = "script"
    preload: list[str] = []
    hang_timeout_s: float | None = None
    max_restarts: int
    restarts_any_script: bool = True
    """Otherwise only one that uses Waypost, since any other would train again from its start."""
    oom_kills: int = 0
    """The node's count at the launch."""
    scratch: str = ""
    """The launcher's temporary folder."""
    min_nodes: int = 1
    stop_signals: list[int] = []
    shutdown_timeout_s: float = 30.0
    wait_scale: float = 1.0
    """Only tests change it. It multiplies the delay before a restart, the least time before a stall is reported, and
    torchrun's wait for a supervisor that it replaces.

    The waits that declare a supervisor or a node lost stay as they are: shorter ones would misfire on a busy machine.
    """


class Turn(msgspec.Struct):
    """A supervisor's part in one round of the rendezvous."""

    number: int
    changes: dict[str, str | None]
    """To its environment."""
    streams: list[str | None]
    """The files for its output and its errors, if torchrun redirects them."""


class Node(Mailbox):
    def set_up(self, settings: LaunchSettings) -> int:
        """Returns the descriptor to which the launcher appends each signal that it gets, as a byte."""
        self.put("settings", settings)
        os.set_blocking(fd := self.open_stream(), False)
        return fd

    def settings(self) -> LaunchSettings:
        settings = self.get("settings", LaunchSettings)
        assert settings is not None
        return settings

    def signals(self) -> bytes:
        return self.stream()

    def status(self, local_rank: int) -> TrainerStatus:
        return TrainerStatus(self.address_of(local_rank + 1))

    def statuses(self) -> list[TrainerStatus]:
        return list(map(self.status, range(self.count() - 1)))

    def runs(self) -> dict[str, Progress]:
        """Those that its trainers have had in a local tier."""
        return {run: each for status in self.statuses() for run, each in status.runs().items()}

    def end_with(self, exit_code: int, why: str = "") -> None:
        self.put("ending", (exit_code, why))

    def leave_with(self, exit_code: int, why: str = "") -> None:
        """The job goes on without this node."""
        self.put("is_leaving", True)
        self.end_with(exit_code, why)

    def is_leaving(self) -> bool:
        return bool(self.get("is_leaving", bool))

    def ending(self) -> tuple[int, str] | None:
        """The exit code on which the supervisors have agreed, and why."""
        return self.get("ending", tuple[int, str])


def say(text: str) -> None:
    """In one write, so that the ranks' lines do not mix. A closed terminal must not end the job."""
    with suppress(OSError):
        sys.stderr.write(f"waypost run: {printable_lines(text)}\n")
        sys.stderr.flush()
