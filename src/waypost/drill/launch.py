"""Running the trainer under torchrun, on this machine alone."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from waypost.drill.events import Event, Plan

E = TypeVar("E", bound=Event)

_SILENCE_S = 300
# Settings for the user's own jobs, which would change what this one proves.
_NOT_INHERITED = ("PET_", "WAYPOST_RECOVERY", "MS_ENABLE_RECOVERY")


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    events: list[Event]
    output: str

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]


def loopback_environment(scratch: Path) -> dict[str, str]:
    """For a job that talks on loopback only, and keeps its temporary files in `scratch`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return environment | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}


def run_job(plan: Plan, *, ranks: int, scratch: Path, on_event: Callable[[Event], None]) -> Outcome:
    """Carry out `plan` once, with no restart. However this returns, the job's processes are gone."""
    folder = Path(tempfile.mkdtemp(prefix="job-", dir=scratch))
    events_path, output_path = folder / "events.jsonl", folder / "output.txt"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", "waypost.drill.trainer"]
    command += [msgspec.json.encode(plan).decode(), str(events_path)]
    events: list[Event] = []
    decoder, unfinished = msgspec.json.Decoder(Event), b""
    with events_path.open("x+b") as stream, output_path.open("wb") as output:
        # A session of its own, so that Ctrl-C reaches it once, through `_end`, and never halfway through that.
        job = subprocess.Popen(
            command,
            cwd=folder,
            env=loopback_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            heard = time.monotonic()
            while time.monotonic() - heard < _SILENCE_S:
                ended = job.poll() is not None
                *lines, unfinished = (unfinished + stream.read()).split(b"\n")
                for line in lines:
                    heard = time.monotonic()
                    events.append(decoder.decode(line))
                    on_event(events[-1])
                if ended:
                    break
                time.sleep(0.05)
        finally:
            _end(job)
    return Outcome(job.returncode, events, output_path.read_text(errors="replace"))


def _end(job: subprocess.Popen[bytes]) -> None:
    """SIGTERM, not SIGKILL: only torchrun knows its workers, and it kills those that stay."""
    held = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        job.terminate()
        job.wait()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
