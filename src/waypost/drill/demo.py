"""The demo's five jobs, and what each must prove."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from waypost.drill.demo_ranks import DemoRanks
from waypost.drill.jobs import Launch, Outcome, loopback_environment, run_job
from waypost.drill.messages import (
    DemoPlan,
    Fingerprint,
    Finished,
    Kill,
    Killed,
    Message,
    RankResumed,
    RankStepped,
    Warned,
)
from waypost.loading.checkpoint import checkpoints
from waypost.run.names import Folder

_STEPS, _EVERY, _FATAL_STEP, _STEPS_RESIZED = 60, 10, 30, 80

Watcher = Callable[[str, int], Callable[[Message], None]]
"""Is given a job's title and last step, and returns what to call with each of its events."""


class Finding(NamedTuple):
    job: str
    seen: str


class DemoFailed(Exception):
    """Something that the demo is there to show was not so."""


class Demo:
    def __init__(self, scratch: Path, watch: Watcher, *, ranks: DemoRanks, resized: DemoRanks) -> None:
        self._scratch, self._watch = scratch, watch
        self._ranks, self._resized_ranks = ranks, resized
        self._run = scratch / "run"
        self._title, self._outcome = "", Outcome(0, [], "")

    def play(self) -> Iterator[Finding]:
        """Run the jobs in turn, and yield what each has shown, or raise `DemoFailed`."""
        expected, losses, seen = self._unbroken()
        yield Finding(self._title, seen)
        for act in (self._killed, lambda: self._resumed(expected, losses), lambda: self._damaged(expected, losses)):
            seen = act()
            yield Finding(self._title, seen)
        seen = self._resized(expected, losses)
        yield Finding(self._title, seen)

    def _unbroken(self) -> tuple[Fingerprint, list[RankStepped], str]:
        end = self._finish(f"Unbroken, on {self._ranks}", self._scratch / "unbroken", start=0)
        losses = self._outcome.all(RankStepped)
        first, last = self._loss(losses[0]), self._loss(losses[-1])
        self._require(last < first, f"the loss went from {first:.2f} to {last:.2f}")
        return end, losses, f"{_STEPS} steps, loss {first:.2f} to {last:.2f}; weights {end.weights}"

    def _killed(self) -> str:
        kill = Kill(_FATAL_STEP, rank=self._ranks.size - 1, in_save=True)
        outcome = self._launch("SIGKILL during a save", self._run, steps=_STEPS, ranks=self._ranks, kill=kill)
        killed = outcome.all(Killed)
        self._require(bool(killed) and outcome.exit_code != 0 and "SIGKILL" in outcome.output, "no rank was killed")
        shard = self._run / (killed[0].key or "")
        folder = Folder.parse(shard.parent.name)
        self._require(folder is not None and shard.exists(), f"the save left no remains in {shard.parent.name}")
        assert folder is not None
        self._require(not (self._run / folder.record_key).exists(), "the unfinished save has a record")
        newest = checkpoints(self._run)[-1].step
        self._require(newest == _FATAL_STEP - _EVERY, f"the newest checkpoint is step {newest}")
        return f"rank {killed[0].rank} died saving step {_FATAL_STEP}, which has shards but no record"

    def _resumed(self, expected: Fingerprint, losses: list[RankStepped]) -> str:
        start = _FATAL_STEP - _EVERY
        end = self._finish("Resumed", self._run, start=start)
        self._require_same(end, expected, losses[start:])
        return f"from step {start}; weights {end.weights}, equal to the bit"

    def _damaged(self, expected: Fingerprint, losses: list[RankStepped]) -> str:
        shard = min(Path(checkpoints(self._run)[-1].url).glob("model.*.safetensors"))
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 0xFF
        shard.write_bytes(data)
        start = _STEPS - _EVERY
        end = self._finish("One byte flipped", self._run, start=start)
        warnings = self._outcome.all(Warned)
        self._require(any(str(shard) in each.text for each in warnings), f"no warning named {shard}")
        self._require_same(end, expected, losses[start:])
        return f"named {shard.name} of step {_STEPS}; fell back to step {start}; weights equal again"

    def _resized(self, saved: Fingerprint, losses: list[RankStepped]) -> str:
        ranks = self._resized_ranks
        end = self._finish(f"Resumed on {ranks}", self._run, start=_STEPS, steps=_STEPS_RESIZED, ranks=ranks)
        loaded = self._outcome.all(RankResumed)[0].state
        self._require(loaded == saved, f"it loaded {loaded}, but {saved} was saved")
        loss, newest = self._loss(self._outcome.all(RankStepped)[-1]), checkpoints(self._run)[-1]
        moved = end.weights != saved.weights and end.position > saved.position
        self._require(moved and loss < self._loss(losses[0]), f"training did not go on: the loss is {loss:.2f}")
        self._require((newest.step, newest.world_size) == (_STEPS_RESIZED, ranks.size), f"{newest.url} is the newest")
        return f"weights, moments and data position as saved; on to step {newest.step}, loss {loss:.2f}"

    def _launch(self, title: str, run: Path, *, steps: int, ranks: DemoRanks, kill: Kill | None = None) -> Outcome:
        self._title = title
        plan = DemoPlan(location=str(run), steps=steps, every=_EVERY, on_gpus=ranks.on_gpus, kill=kill)
        events = self._scratch / "events.jsonl"
        line = [
            f"--nproc-per-node={ranks.size}",
            "-m",
            "waypost.drill.demo_job",
            msgspec.json.encode(plan).decode(),
            str(events),
        ]
        environment = loopback_environment(self._scratch) | ({} if ranks.on_gpus else {"CUDA_VISIBLE_DEVICES": ""})
        job = Launch(line, environment, events, folder=self._scratch)
        self._outcome = run_job(job, on_event=self._watch(title, plan.steps))
        return self._outcome

    def _finish(
        self, title: str, run: Path, *, start: int, steps: int = _STEPS, ranks: DemoRanks | None = None
    ) -> Fingerprint:
        """The final state of a job that must resume from `start` and end well."""
        outcome = self._launch(title, run, steps=steps, ranks=ranks or self._ranks)
        finished = outcome.all(Finished)
        self._require(outcome.exit_code == 0 and bool(finished), f"torchrun ended with code {outcome.exit_code}")
        resumed = outcome.all(RankResumed)[0].step
        self._require(resumed == start, f"it resumed from step {resumed}, not {start}")
        return finished[0].state

    def _require_same(self, end: Fingerprint, expected: Fingerprint, losses: list[RankStepped]) -> None:
        self._require(end == expected, f"it ended with {end}, but the unbroken job with {expected}")
        self._require(self._outcome.all(RankStepped) == losses, "its losses differ from the unbroken job's")

    def _loss(self, step: RankStepped) -> float:
        self._require(step.loss is not None, f"the loss of step {step.step} is not finite")
        return step.loss or 0.0

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise DemoFailed(f'"{self._title}" failed: {otherwise}.{self._outcome.last_words()}')
