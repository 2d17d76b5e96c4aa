"""Launching the `waypost` command, and finding every process that descends from it."""

import glob
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from waypost.drill.jobs import loopback_environment

needs_proc = pytest.mark.skipif(not Path("/proc/self/environ").exists(), reason="finds processes through /proc")


def until(condition, what, timeout_s=120):
    """What `condition` returns, once that is true. `what` may be a function that describes the wait."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


class Command:
    """`waypost ARGUMENTS`, with a temporary folder of its own. Leaving `with` kills what is left of it."""

    def __init__(self, folder, *arguments, inside=(), **environment):
        token = secrets.token_hex(8)
        # Not under `folder`: loader workers make a socket there, whose path must be short.
        self.temporary, self._output = Path(tempfile.mkdtemp()), folder / f"output-{token}.txt"
        self._mark = f"TEST_COMMAND={token}".encode()
        environment = {name: str(value) for name, value in environment.items()}
        program = [Path(sys.executable).with_name("waypost")]
        if not program[0].exists():  # The project is only on the path, which may be relative to another folder.
            program, path = [sys.executable, "-m", "waypost"], os.environ.get("PYTHONPATH", "").split(os.pathsep)
            environment.setdefault("PYTHONPATH", os.pathsep.join(map(os.path.abspath, path)))
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*inside, *program, *map(str, arguments)],
                cwd=folder,
                env=loopback_environment(self.temporary) | {"TEST_COMMAND": token, "COLUMNS": "200"} | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's `&` ignores it.
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait(self, timeout_s=200):
        until(lambda: self.process.poll() is not None, lambda: f"the end of:\n{self.output}", timeout_s)
        return self.process.returncode

    def reach(self, condition):
        """Wait for `condition`, which must come true while the command runs."""
        until(lambda: condition() or self.process.poll() is not None, lambda: f"more than:\n{self.output}", 200)
        assert condition(), self.output

    def pids(self):
        """The live processes that inherited this command's environment, whatever their parent is now."""
        found = []
        for path in map(Path, glob.glob("/proc/[0-9]*/environ")):  # Path.glob raises if one ends meanwhile.
            with suppress(OSError):
                if self._mark in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def kill(self):
        """As a power cut would: all stop first, so that none can react to another's death."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        until(lambda: self.kill() or not self.pids(), "the command's processes to die")
        self.process.wait()
        shutil.rmtree(self.temporary)
