"""What a step costs on which nothing is due, with a timed schedule, a guard, `stop_on`, `on_event` and the journal."""

import signal

import torch

import waypost
from benchmarks.harness import interleaved, on_ranks, scratch, show, timed

STEPS = 20_000
"""Enough for the turns to include the journal's writes."""


def measure(folder):
    loss = torch.tensor(2.0)
    batches = waypost.data.Batches(range(1000), batch_size=1)
    state = {"model": torch.nn.Linear(8, 8), "data": batches}
    options = {"every": "1h", "guard": waypost.Guard(), "on_event": lambda event: None}

    def per_step(name, **more):
        checkpointer = waypost.Checkpointer(folder / name, state, **options, **more)
        steps = checkpointer.steps(None)

        def loop():
            for _ in range(STEPS):
                next(steps)
                checkpointer.observe(loss=loss, grad_norm=loss)

        return lambda: timed(loop)[0] / STEPS * 1000

    return interleaved(
        {
            "timed schedule, guard, stop_on and on_event": per_step("a", stop_on=signal.SIGUSR1),
            "the same, and Keep(lowest=...)": per_step(
                "b", stop_on=signal.SIGUSR2, keep=waypost.Keep(lowest="val_loss")
            ),
        }
    )


def main():
    with scratch() as folder:
        show("Milliseconds a step, on 2 ranks", ["", "added"], on_ranks(2, measure, folder).items())
