"""What a SIGKILL costs: `waypost run` beside `torchrun --max-restarts` with torch.distributed.checkpoint.

Both train the demo's model on 2 ranks, and save to tmpfs in the background every 50 steps.
"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import REPEATS, scratch, show
from benchmarks.restart_job import EVERY
from waypost.drill.jobs import loopback_environment

LAUNCHERS = {
    "waypost": [Path(sys.executable).with_name("waypost"), "run"],
    "dcp": [sys.executable, "-m", "torch.distributed.run"],
}
KILL_EVERY_S, PERIODS = 30, 2


class Step(NamedTuple):
    time: float
    pid: int
    number: int


class Job:
    def __init__(self, folder, process):
        self._folder, self._process = folder, process

    def steps(self):
        lines = (self._folder / "steps").read_text().split("\n")[:-1]
        return [Step(float(at), int(pid), int(number)) for at, pid, number in map(str.split, lines)]

    def first_step(self, wanted):
        deadline = time.monotonic() + 120
        while not (step := next(filter(wanted, self.steps()), None)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The job has stopped:\n{(self._folder / 'output').read_text()[-4000:]}")
            time.sleep(0.25)
        return step

    def kill(self):
        """SIGKILL rank 1, and return the seconds until its successor has finished a step."""
        victim, killed_at = self.steps()[-1], time.time()
        os.kill(victim.pid, signal.SIGKILL)
        step = self.first_step(lambda step: step.time > killed_at and step.pid != victim.pid)
        if step.number == 1:
            raise RuntimeError("The job started afresh instead of resuming.")
        return step.time - killed_at


@contextmanager
def running(name):
    """A job that has a checkpoint."""
    with scratch() as folder, open(folder / "output", "wb") as output:
        (folder / "steps").touch()
        command = [*LAUNCHERS[name], "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command += ["--max-restarts=100", Path(__file__).with_name("restart_job.py"), name, folder]
        environment = loopback_environment(folder) | {"WAYPOST_RECOVERY_PATH": str(folder / "tier")}
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            job = Job(folder, process)
            job.first_step(lambda step: step.number > 1.5 * EVERY)
            yield job
        finally:
            process.terminate()
            process.wait()


def restart_seconds(name):
    with running(name) as job:
        seconds = []
        for _ in range(REPEATS):
            furthest = max(step.number for step in job.steps())
            seconds.append(job.kill())
            job.first_step(lambda step, furthest=furthest: step.number > furthest)
        return seconds


def goodput(name):
    """The steps gained, at the median time of a step, as a share of the wall time."""
    with running(name) as job:
        first = job.steps()[-1]
        for period in range(PERIODS):
            time.sleep(max(0, first.time + (period + 0.5) * KILL_EVERY_S - time.time()))
            job.kill()
        time.sleep(max(0, first.time + PERIODS * KILL_EVERY_S - time.time()))
        steps = job.steps()
    step_s = statistics.median(after.time - before.time for before, after in itertools.pairwise(steps))
    return (steps[-1].number - first.number) * step_s / (steps[-1].time - first.time), step_s


def main():
    ours, theirs = (statistics.median(restart_seconds(name)) for name in LAUNCHERS)
    rows = [("seconds from SIGKILL to the next finished step", ours, theirs, f"{theirs / ours:.1f}x")]
    (ours, our_step_s), (theirs, their_step_s) = map(goodput, LAUNCHERS)
    rows.append(
        (f"goodput, with a kill every {KILL_EVERY_S} s", f"{ours:.1%}", f"{theirs:.1%}", f"{ours / theirs:.2f}x")
    )
    rows.append(("seconds for a step", our_step_s, their_step_s, ""))
    show("The demo's model on 2 ranks", ["", "waypost run", "torchrun + DCP", "gain"], rows)
