"""Running the `waypost` command, and runs for it to look at."""

import json
import math
import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from kit import mlp, train
from torch.distributed.fsdp import fully_shard
from typer.testing import CliRunner

import waypost
from waypost.cli import app


class Said(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    def row(self, first):
        """The cells of the one line that starts with `first`."""
        (cells,) = [line.split() for line in self.out.splitlines() if line.split()[:1] == [str(first)]]
        return cells


def command(*args, code=0, options=None, flag="--option", answer=None):
    """Run it in this process. Any traceback fails the test."""
    flags = [f"{flag}={n}={json.dumps(v) if isinstance(v, dict) else v}" for n, v in (options or {}).items()]
    result = CliRunner().invoke(app, [*map(str, args), *flags], input=answer, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return Said(result.stdout, result.stderr)


def needs(package):
    if find_spec(package) is None:
        if os.environ.get("WAYPOST_REQUIRE_FRAMEWORKS"):
            pytest.fail(f"{package} is not installed")
        pytest.skip(f"needs {package}")


def fill(run, steps=(10, 20, 30), **options):
    """A run whose model is trained between saves. The loss is lowest at the second."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for number, step in enumerate(steps):
        train(model, optimizer, seed=step)
        metrics = {"loss": 1.5 + abs(number - 1)}
        waypost.save(run, {"model": model, "optim": optimizer}, step=step, metrics=metrics, **options)
    return model, optimizer


def steps_of(run, **options):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run, **options)]


def shard_of(run, step, part="model"):
    return sorted(run.glob(f"step_{step:08}-*/{part}.shard_*"))[0]


def sharded(model):
    fully_shard(model)
    return model


def eventful(run, config=None):
    """Saves at 10 to 60, a restart from 20, and a rollback from 45 to 40."""
    spikes = [45]
    for total in (20, 60):
        state = {"model": mlp(), "data": waypost.data.Batches(list(range(1000)), batch_size=2)}
        with waypost.Checkpointer(run, state, every=10, guard=waypost.Guard(), config=config) as checkpointer:
            for step in checkpointer.steps(total):
                next(state["data"])
                checkpointer.observe(loss=math.nan if step in spikes and spikes.pop() else 4 / step**0.3)
    assert not spikes
