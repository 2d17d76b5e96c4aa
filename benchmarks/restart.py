"""What a SIGKILL costs a Transformers job: `waypost run` beside torchrun that is launched again at once, with DCP.

Both train on 2 ranks, save to tmpfs, and find Inductor's cache warm. BENCH_RESTART=eager or compiled runs only that.
"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import REPEATS, scratch, show
from waypost.drill.jobs import loopback_environment

LAUNCHERS = {"waypost": ["waypost", "run", "--max-restarts=100"], "dcp": ["torch.distributed.run"]}
MODES = os.environ.get("BENCH_RESTART", "eager,compiled").split(",")
PHASES = ["until the script begins", "imports", "set-up", "load", "first step"]
FIRST_KILL_STEP, STEPS_APART = 45, 5


class Mark(NamedTuple):
    time: float
    pid: int
    what: str


def marks_in(folder):
    lines = (folder / "marks").read_text().split("\n")[:-1]
    return [Mark(float(at), int(pid), what) for at, pid, what in map(str.split, lines)]


class Job:
    def __init__(self, saver, mode, folder, cache):
        self._saver, self._folder = saver, folder
        options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        script = [Path(__file__).with_name("restart_job.py"), saver, mode, folder]
        self._command = [sys.executable, "-m", *LAUNCHERS[saver], *options, *script]
        places = {"WAYPOST_RECOVERY_PATH": str(folder / "tier"), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        self._environment = loopback_environment(folder) | places
        (folder / "marks").touch()
        self._launch()

    def _launch(self):
        with open(self._folder / "output", "ab") as output:
            self._process = subprocess.Popen(self._command, env=self._environment, stdout=output, stderr=output)

    def marks(self):
        return marks_in(self._folder)

    def reach(self, wanted):
        deadline = time.monotonic() + 900
        while not (mark := next(filter(wanted, self.marks()), None)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The job has stopped:\n{(self._folder / 'output').read_text()[-4000:]}")
            time.sleep(0.1)
        return mark

    def restart(self):
        """SIGKILL rank 1. Returns the seconds of each phase until its successor has finished a step."""
        victim, killed_at = self.marks()[-1].pid, time.time()
        if self._saver == "waypost":
            os.kill(victim, signal.SIGKILL)
        else:  # No time goes on noticing the failure, or on ending the other rank.
            self.end()
            self._launch()
        step = self.reach(lambda mark: mark.time > killed_at and mark.pid != victim and mark.what.isdigit())
        if step.what == "1":
            raise RuntimeError("The job started afresh instead of resuming.")
        times = [killed_at, *(mark.time for mark in self.marks() if mark.pid == step.pid)][: len(PHASES) + 1]
        return [after - before for before, after in itertools.pairwise(times)]

    def end(self):
        if self._process.poll() is not None:
            return
        for process in [launcher := psutil.Process(self._process.pid), *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()


def measure(saver, mode, cache):
    """The phases of the median restart, and the weights after the last step."""
    with scratch() as folder:
        job, restarts = Job(saver, mode, folder, cache), []
        try:
            for turn in range(REPEATS + 1):
                last = f"weights:{FIRST_KILL_STEP + STEPS_APART * turn}:"
                weights = job.reach(lambda mark, last=last: mark.what.startswith(last)).what
                if turn < REPEATS:
                    restarts.append(job.restart())
        finally:
            job.end()
    median = statistics.median_low(map(sum, restarts))
    return next(phases for phases in restarts if sum(phases) == median), weights


def main():
    for mode in MODES:
        with scratch(in_memory=False) as cache:
            (ours, our_weights), (theirs, their_weights) = (measure(saver, mode, cache) for saver in LAUNCHERS)
        if our_weights != their_weights:
            raise RuntimeError(f"The two jobs ended differently: {our_weights} and {their_weights}.")
        rows = [(name, own, other, "") for name, own, other in zip(PHASES, ours, theirs, strict=True)]
        rows.append(
            ("from SIGKILL to the next finished step", sum(ours), sum(theirs), f"{sum(theirs) / sum(ours):.1f}x")
        )
        show(f"A Llama, {mode}, which ends bit-equal", ["seconds", "waypost run", "torchrun + DCP", "gain"], rows)
