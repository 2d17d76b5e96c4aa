"""`waypost status` on a run that has really been started 1,001 times, and has made a million steps."""

import contextlib
import json
import logging
import os

import waypost
from benchmarks.command import COMMAND, python, seconds
from benchmarks.harness import interleaved, scratch, show

RESTARTS, STEPS = 1000, 1_000_000


def main():
    logging.getLogger("waypost").setLevel(logging.ERROR)
    os.environ["WAYPOST_RECOVERY"] = "0"
    with scratch(in_memory=False) as run:
        for start in range(1, RESTARTS + 2):
            options = {"every": 500, "keep": waypost.Keep(last=2), "stop_on": ()}
            with contextlib.suppress(ArithmeticError), waypost.Checkpointer(run, {}, **options) as checkpointer:
                for step in checkpointer.steps(STEPS):
                    if start <= RESTARTS and step > start * (STEPS // (RESTARTS + 1)):
                        raise ArithmeticError("made to fail")
                    checkpointer.observe(loss=1 / step, grad_norm=step % 7)
        del os.environ["WAYPOST_RECOVERY"]
        status = json.loads(python(COMMAND, "status", run, "--json").stdout)
        assert (status["step"], status["restarts"], len(status["failures"])) == (STEPS, RESTARTS, RESTARTS)
        lines = {"status": ["status", run], "status --json": ["status", run, "--json"], "report": ["report", run, "-"]}
        times = interleaved({name: lambda line=line: seconds(python, COMMAND, *line) for name, line in lines.items()})
        size_kb = max(path.stat().st_size for path in run.glob("journal/*")) // 1000
        show(f"Seconds, with Python's start; the journal has {size_kb} kB", ["waypost", "seconds"], times.items())
