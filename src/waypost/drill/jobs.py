"""Running a job once under torchrun, on this machine alone, and hearing what it tells."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from waypost.drill.messages import Message
from waypost.launch.agent import loopback, start_alone
from waypost.launch.processes import Reaper

E = TypeVar("E", bound=Message)

# Settings for the user's own jobs, which would change what the demo proves.
_NOT_INHERITED = ("PET_", "WAYPOST_RECOVERY", "MS_ENABLE_RECOVERY")
_LAST_LINES = 40


@dataclass(frozen=True)
class Launch:
    line: Sequence[str]
    """torchrun's arguments. Those for the rendezvous, restarts and logs are overruled."""
    environment: Mapping[str, str]
    events: Path
    """The file that the job appends to. Its output and torchrun's files go beside it."""
    folder: Path | None = None
    silence_s: float = 300


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None
    """None if the job did not end by itself."""
    events: list[Message]
    output: str

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def last_words(self) -> str:
        """To put after a sentence."""
        lines = self.output.splitlines()[-_LAST_LINES:]
        return " The job printed:" + "".join(f"\n  {line.expandtabs()}" for line in lines) if lines else ""


def off_the_network() -> dict[str, str]:
    """The variables that keep both gloo and NCCL on loopback. NCCL runs only on Linux, where that is `lo`."""
    return loopback() | {"NCCL_SOCKET_IFNAME": "lo"}


def loopback_environment(scratch: Path) -> dict[str, str]:
    """For a job that talks on loopback only, and keeps its temporary files in `scratch`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return environment | off_the_network() | {"OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}


def run_job(
    job: Launch,
    *,
    on_event: Callable[[Message], None] = lambda event: None,
    until: Callable[[Sequence[Message]], bool] = lambda events: False,
) -> Outcome:
    """Run it with no restart, until it ends, falls silent, or its events satisfy `until`.

    However this returns, the job's processes are gone.
    """

    output = job.events.with_name("output.txt")
    output.write_bytes(b"")
    events: list[Message] = []
    decoder, unfinished, code, orphans = msgspec.json.Decoder(Message), b"", None, Reaper()
    with job.events.open("w+b") as stream:
        try:
            pid = start_alone(job.line, job.environment, job.folder, output)
            heard = time.monotonic()
            while code is None and not until(events) and time.monotonic() - heard < job.silence_s:
                time.sleep(0.02)
                ended, status = os.waitpid(pid, os.WNOHANG)
                code = os.waitstatus_to_exitcode(status) if ended else None
                *lines, unfinished = (unfinished + stream.read()).split(b"\n")
                for line in lines:
                    heard = time.monotonic()
                    events.append(decoder.decode(line))
                    on_event(events[-1])
        finally:
            orphans.end_all()
    return Outcome(code, events, output.read_text(errors="replace"))
