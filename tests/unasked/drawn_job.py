"""A training job whose loop, schedule, limit and fault are drawn from a seed. `differential.py` runs it."""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import nn

import waypost
from waypost import events
from waypost.saving.schedule import Budget, Schedule
from waypost.training import assembly

TOTAL, EPOCH, WIDTH = 20, 5, 256
STATE_BYTES = 4 * 4 * WIDTH * (WIDTH + 1)
"""Two layers, and their momentum."""
STEP_S = 180
"""On the schedules' clock. The default timer then fires every four steps, and a snapshot is due at every step."""
DURATION, DURATION_STEPS = "8m", 3
SHM_SHARE = 0.7
"""Of a small /dev/shm, what the job's evaluation takes at once, as a loader would."""

FORMS = ("steps", "several steps", "flat", "epochs", "save only", "two flat", "two in steps")
SCHEDULES = ("default", "steps", "duration", "none")
LIMITS = ("none", "disk", "shm")
FAULTS = ("none", "exception", "SIGKILL", "SIGTERM", "Ctrl-C", "NaN", "break")


class Draw(NamedTuple):
    seed: int
    form: str
    ranks: int
    is_launched: bool
    """By `waypost run`."""
    schedule: str
    limit: str
    shm_states: int
    """How many copies of the state a small /dev/shm has room for."""
    fault: str
    fault_step: int
    moment: str
    """Before the step's updates, halfway through them, after them, or between two Checkpointers' calls."""
    victim: int
    nan_steps: int
    """How long the script takes to notice a NaN."""

    @property
    def runs(self):
        return ("first", "second") if self.form.startswith("two") else ("first",)

    @property
    def asked_steps(self):
        """Those that the script names."""
        named = range(EPOCH, TOTAL, EPOCH) if self.schedule == "steps" or self.form == "save only" else ()
        return {*named, *((7, 13) if self.form == "several steps" else ()), TOTAL}


def draw(seed):
    rng = random.Random(seed)
    form, ranks, is_launched = rng.choice(FORMS), rng.choice([1, 1, 2]), rng.random() < 0.3
    schedule = "steps" if form == "epochs" else rng.choice(["default", *SCHEDULES])
    limit = rng.choice(LIMITS if is_launched else LIMITS[:2])  # Only the launcher puts snapshots in /dev/shm.
    fault, fault_step = rng.choices(FAULTS, [1, 3, 3, 3, 3, 3, 3])[0], rng.randint(1, TOTAL - 4)
    if (schedule, fault) == ("duration", "NaN"):
        ranks = 1  # Two ranks agree on a timed save sooner or later, so luck would decide which job saves the NaN.
    moments = ["before", "halfway", "after"]
    # A fault between two saves that the script has asked for parts the runs with or without the defaults.
    if form.startswith("two") and schedule != "duration" and fault_step % EPOCH:
        moments.append("between")
    moment, victim, shm_states = rng.choice(moments), rng.randrange(ranks), rng.choice([2, 3, 6, 10, 24])
    nan_steps = rng.randint(1, 3)
    return Draw(
        seed, form, ranks, is_launched, schedule, limit, shm_states, fault, fault_step, moment, victim, nan_steps
    )


def heard(folder, word):
    """The rest of each line that the job has begun with `word`, over all its starts."""
    lines = [line.split() for line in (folder / "said").read_text().splitlines()]
    return [rest for first, *rest in lines if first == word]


class Job:
    def __init__(self, drawn, folder, *, has_defaults):
        self.drawn, self.folder, self.has_defaults = drawn, folder, has_defaults
        self.rank = dist.get_rank() if drawn.ranks > 1 else 0
        self.is_armed, self.now_s, self.checkpointers = not heard(folder, "fault"), 0.0, []
        self.steps_with_nan = 0
        torch.manual_seed(0)
        self.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=0.01, momentum=0.9) for each in self.layers]
        torch.manual_seed(1 + self.rank)

    def say(self, *words):
        with open(self.folder / "said", "ab", buffering=0) as file:
            file.write(" ".join(map(str, words)).encode() + b"\n")

    def barrier(self):
        if self.drawn.ranks > 1:
            dist.barrier()

    def run(self):
        drawn = self.drawn
        assembly.Schedule = partial(Schedule, clock=lambda: self.now_s)
        Budget.__init__.__defaults__ = (lambda: self.now_s,)
        options = {"every": {"steps": EPOCH, "duration": DURATION}.get(drawn.schedule)}
        if drawn.schedule == "default" and self.has_defaults:
            del options["every"]
        if drawn.form == "epochs":
            options["stop_on"] = ()  # It could not go on from a save in the middle of an epoch.
        states = [{f"layer{n}": self.layers[n], f"optim{n}": self.optimizers[n]} for n in range(2)]
        if len(drawn.runs) == 1:
            states = [states[0] | states[1]]
        with ExitStack() as stack:
            for name, state in zip(drawn.runs, states, strict=True):
                location, on_event = self.folder / "disk" / name, partial(self.note, name)
                made = waypost.Checkpointer(location, state, on_event=on_event, **options)
                self.checkpointers.append(stack.enter_context(made))
            resumed = [each.resume() for each in self.checkpointers]
            self.say("resumed", self.rank, *resumed)
            is_done = getattr(self, drawn.form.replace(" ", "_"))(resumed[0], *self.checkpointers)
        if is_done:
            self.say("digest", self.rank, self.digest())
        self.barrier()

    def note(self, run, event):
        if isinstance(event, events.SaveDone) and event.is_at_location:
            self.say("saved", run, event.step)

    def digest(self):
        parameters = [(each, optim) for optim in self.optimizers for each in optim.param_groups[0]["params"]]
        tensors = [t for each, optim in parameters for t in (each.detach(), optim.state[each]["momentum_buffer"])]
        return xxhash.xxh3_128_hexdigest(b"".join(t.numpy().tobytes() for t in [*tensors, torch.get_rng_state()]))

    # The forms of loop. Each returns whether it has come to its end.

    def steps(self, _, checkpointer, total=TOTAL):
        for step in checkpointer.steps(total):
            if not self.train(step):
                break
        else:
            return True
        return False

    def several_steps(self, done, checkpointer):
        return all(self.steps(done, checkpointer, total) for total in sorted({7, 13, TOTAL}))

    def flat(self, done, checkpointer):
        for step in range(done + 1, TOTAL + 1):
            if not self.train(step):
                return False
            checkpointer.maybe_save(step)
        checkpointer.save(TOTAL)
        return True

    def epochs(self, step, checkpointer):
        for _ in range(step // EPOCH, TOTAL // EPOCH):
            for _ in range(EPOCH):
                if not self.train(step := step + 1):
                    return False
                checkpointer.maybe_save(step)
        return True

    def save_only(self, done, checkpointer):
        for step in range(done + 1, TOTAL + 1):
            if not self.train(step):
                return False
            if step % EPOCH == 0:
                checkpointer.save(step)
        return True

    def two_flat(self, done, first, second):
        for step in range(done + 1, TOTAL + 1):
            if not self.train(step):
                return False
            first.maybe_save(step)
            if not self.passes(step, "between"):
                return False
            second.maybe_save(step)
        first.save(TOTAL)
        second.save(TOTAL)
        return True

    def two_in_steps(self, _, first, second):
        for step in first.steps(TOTAL):
            if not self.train(step):
                return False
            second.maybe_save(step)
            if not self.passes(step, "between"):
                return False
        second.save(TOTAL)
        return True

    # One step

    def train(self, step):
        """False if the loop is to be left."""
        self.say("began", self.rank, step)
        self.now_s += STEP_S
        # Timers and snapshots wait for the save before, which a step of minutes would outlast.
        if {"duration": True, "default": step % 4 == 3, "steps": step % EPOCH == 1}.get(self.drawn.schedule):
            self.wait()
        if not self.passes(step, "before"):
            return False
        batch = torch.randn(4, WIDTH)
        loss = (self.layers[1](self.layers[0](batch).tanh()) - batch).square().mean()
        loss.backward()
        if self.drawn.ranks > 1:
            for layer in self.layers:
                for each in layer.parameters():
                    dist.all_reduce(each.grad)
        self.steps_with_nan += bool(loss.isnan())
        if loss.isnan() and (self.steps_with_nan == self.drawn.nan_steps or step == TOTAL):
            self.settle()
            raise FloatingPointError("The loss is NaN.")
        for optimizer, moment in zip(self.optimizers, ("halfway", "after"), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            if not self.passes(step, moment):
                return False
        if self.drawn.limit == "shm" and step % 6 == 0:
            self.evaluate()
        return True

    def evaluate(self):
        if self.rank == 0:
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                os.posix_fallocate(file.fileno(), 0, int(SHM_SHARE * self.drawn.shm_states * STATE_BYTES))

    def settle(self):
        """Let a save that was asked for end, or the machine's speed would decide which of two jobs loses it."""
        if self.drawn.schedule in ("steps", "duration") or self.drawn.form == "save only":
            self.wait()
        self.barrier()

    def wait(self):
        for each in self.checkpointers:
            each.wait()

    def passes(self, step, moment):
        """Let the fault strike if this is its moment. False if the loop is to be left."""
        drawn = self.drawn
        if not self.is_armed or drawn.fault == "none" or (step, moment) != (drawn.fault_step, drawn.moment):
            return True
        self.is_armed, is_victim = False, self.rank == drawn.victim
        if is_victim:
            self.say("fault", drawn.fault)
        self.settle()
        match drawn.fault:
            case "exception" if is_victim:
                raise OSError("A flaky read, as planned.")
            case "SIGKILL" if is_victim:
                signal.raise_signal(signal.SIGKILL)
            case "SIGTERM":
                signal.raise_signal(signal.SIGTERM)
            case "Ctrl-C" if drawn.is_launched:
                if is_victim:
                    os.kill(int((self.folder / "launcher").read_text()), signal.SIGINT)
                time.sleep(600)
            case "Ctrl-C":
                signal.raise_signal(signal.SIGINT)
            case "NaN":
                self.layers[0].weight.data[0, 0] = torch.nan
        return drawn.fault != "break"


if __name__ == "__main__":
    if (ours := draw(int(sys.argv[1]))).ranks > 1:
        dist.init_process_group("gloo")
    Job(ours, Path(sys.argv[2]), has_defaults=sys.argv[3] == "True").run()
