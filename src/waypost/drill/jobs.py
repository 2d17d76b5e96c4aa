"""Running a job once under torchrun, on this machine alone, and hearing what it tells."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

from waypost.drill.leftovers import STOP_SIGNALS, end_all, end_with_parent, uninterrupted
from waypost.drill.messages import Message
from waypost.launch.processes import Reaper

E = TypeVar("E", bound=Message)

# Settings for the user's own jobs, which would change what the demo proves.
_NOT_INHERITED = ("PET_", "WAYPOST_RECOVERY", "MS_ENABLE_RECOVERY")
_LAST_LINES = 40
BAD_OPTIONS = 2
"""A job's exit code if torchrun did not start it. Whatever a rank's code is, the job's is 1."""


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


def loopback() -> dict[str, str]:
    """The variables that keep a job's ranks off the network."""
    return {"GLOO_SOCKET_IFNAME": next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")}


def loopback_environment(scratch: Path) -> dict[str, str]:
    """For a job that talks on loopback only, and keeps its temporary files in `scratch`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return environment | loopback() | {"OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}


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
            sys.stdout.flush()
            with uninterrupted():
                if (pid := os.fork()) == 0:
                    _be_torchrun(job, output)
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
            end_all(orphans)
    return Outcome(code, events, output.read_text(errors="replace"))


def _be_torchrun(job: Launch, output: Path) -> NoReturn:
    """In a fork, which spares each launch one import of torch. The ranks start afresh, as torchrun's do."""
    code = 1
    try:
        os.setsid()  # Ctrl-C then reaches the job only through `end_all`.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        end_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(1, 2)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        os.environ.clear()
        os.environ.update(job.environment)
        tempfile.tempdir = None
        os.chdir(job.folder or ".")
        code = _torchrun(job)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _torchrun(job: Launch) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = torchrun.get_args_parser().parse_args(job.line)
    # With the real job's rendezvous or log folder, this one would join it or write among its files.
    vars(options).update(standalone=True, nnodes="1", node_rank=0, rdzv_conf="", local_addr="127.0.0.1", max_restarts=0)
    vars(options).update(log_dir=str(job.events.with_name("torchrun")), logs_specs=None, redirects="0", tee="0")
    options.local_ranks_filter = ""
    # Their reports of a failure would push the script's own out of the last lines.
    for name in ("run", "elastic.multiprocessing.api", "elastic.agent.server.api"):
        logging.getLogger(f"torch.distributed.{name}").setLevel(logging.CRITICAL)
    try:
        torchrun.run(options)
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        if options.run_path and isinstance(failure.message, dict):  # Then the rank has not printed it.
            print(failure.message["extraInfo"]["py_callstack"].rstrip())
        how = failure.signal_name() if failure.exitcode < 0 else f"code {failure.exitcode}"
        print(f"Rank {rank} ended with {how}.")
        return 1
    except ValueError as error:
        print(f"torchrun refused its options: {error}")
        return BAD_OPTIONS
    return 0
