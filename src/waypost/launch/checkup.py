"""A node's check of itself, before it joins a job."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe
from typing import NamedTuple

from waypost.launch.node import say
from waypost.launch.processes import end_with_parent, kill_group, signal_name

_DOCTOR_S, _COMMAND_S = 120.0, 600.0


class Ailment(NamedTuple):
    text: str
    is_grave: bool
    """Whether the node must not train. Anything less only costs speed, or may not concern this job."""


Doctor = Callable[[int | None], list[Ailment]]
"""It is given the number of the node's ranks, or None for one on each accelerator."""


def command_of(text: str) -> list[str]:
    """The words of --node-check, which no shell sees."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"--node-check={text!r} cannot be split into words: {error}.") from None
    if not words or not shutil.which(words[0]):
        raise ValueError(
            f"--node-check={text!r} must begin with a program that may be executed. "
            "For a shell's line, write --node-check \"sh -c '...'\"."
        )
    return words


def why_unfit(doctor: Doctor | None, ranks: int | None, command: Sequence[str]) -> str | None:
    """Call it before this process has threads."""
    for ailment in _examined(doctor, ranks) if doctor else ():
        if ailment.is_grave:
            return ailment.text
        say(f"this node joins, but its check has found this: {ailment.text}")
    return _failure_of(command) if command else None


def _examined(doctor: Doctor, ranks: int | None) -> list[Ailment]:
    """In a fork, since the check starts the accelerators, and a driver may never answer."""
    ours, theirs = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            end_with_parent(signal.SIGKILL)
            theirs.send(doctor(ranks))
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        if not ours.poll(_DOCTOR_S):
            os.kill(pid, signal.SIGKILL)
            return [Ailment(f"Its accelerators or its tier gave no answer within {_DOCTOR_S:g} s.", is_grave=True)]
        try:
            return list(ours.recv())
        except EOFError:
            return [Ailment("The check itself has crashed. `waypost doctor` may tell why.", is_grave=False)]
        finally:
            os.waitpid(pid, 0)


def _failure_of(command: Sequence[str]) -> str | None:
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        return f"--node-check could not be started: {error.strerror}."
    try:
        code = process.wait(_COMMAND_S)
    except subprocess.TimeoutExpired:
        return f"--node-check did not end within {_COMMAND_S / 60:g} minutes."
    finally:
        if process.poll() is None:
            kill_group(process.pid)
    if code < 0:
        return f"--node-check was killed by {signal_name(-code)}."
    return f"--node-check exited with code {code}." if code else None
