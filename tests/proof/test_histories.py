"""Random histories of several jobs on one run, checked against a model of the line.

The model learns what happened from the names on the disk, and uses none of Waypost's code to judge it.
"""

import itertools
import shutil
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from kit import ScriptedStore, files_under, flip

import waypost
from waypost import Keep, tools
from waypost.storage import register_store

INDEX = st.integers(0, 30)
FOREIGN = {"notes.txt": b"mine", "step_old/weights.safetensors": b"mine too"}


@dataclass(eq=False)
class Commit:
    name: str
    step: int
    value: int
    damaged: bool = False
    pinned: bool = False


def records_in(folder):
    """A snapshot has a note in place of one."""
    return [*folder.rglob("checkpoint.json"), *folder.rglob("snapshot_*.json")]


class Job:
    """A Checkpointer whose storage can fail from a chosen operation on, or stand still there."""

    def __init__(self, scheme, run, keep, local):
        self.x, self.keep = torch.full((3,), -1), keep
        self.trouble, self.countdown = None, 0
        self.standing, self.go_on = threading.Event(), threading.Event()
        self.saving = self.waiter = self.error = None
        self.head, self.expects, self.decided = None, 0, set()
        register_store(scheme, lambda url: ScriptedStore(url, self._script))
        self.checkpointer = waypost.Checkpointer(
            f"{scheme}://{run}",
            {"x": self.x},
            keep=keep and Keep(last=keep),
            local=local and waypost.Local(local, every=1),
            guard=waypost.Guard(max_rollbacks=1000),
            max_failed_saves=1,
        )

    @property
    def step(self):
        return self.head.step if self.head else 0

    def _script(self, operation, key):
        self.countdown -= 1
        if self.trouble == "stall" and self.countdown == -1:
            self.standing.set()
            assert self.go_on.wait(120)
        elif self.trouble in ("kill", "outage") and self.countdown < 0:
            raise waypost.StorageError("The storage is out of reach.")

    def save(self, step, value, locally):
        """Returns when the save has ended, or stands still."""

        def save():
            try:
                (self.checkpointer.maybe_save if locally else self.checkpointer.save)(step)
                self.checkpointer.wait()
            except Exception as error:
                self.error = error
            self.saving = None
            self.standing.set()

        self.x.fill_(value)
        self.saving, self.error, self.pending = step, None, (step, value)
        self.standing.clear()
        self.go_on.clear()
        self.waiter = threading.Thread(target=save)
        self.waiter.start()
        assert self.standing.wait(120)

    def wake(self):
        self.go_on.set()
        if self.waiter:
            self.waiter.join()


class History(RuleBasedStateMachine):
    def __init__(self, scratch, has_tier, seen):
        super().__init__()
        self.root, self.seen = Path(tempfile.mkdtemp(dir=scratch)), seen
        self.run, self.node = self.root / "run", self.root / "node" if has_tier else None
        for name, data in FOREIGN.items():
            (self.run / name).parent.mkdir(parents=True, exist_ok=True)
            (self.run / name).write_bytes(data)
        self.jobs, self.line, self.owner, self.claims = [], [], None, 0
        self.shared, self.has_shared, self.values = set(), False, itertools.count(1)

    def teardown(self):
        for job in self.jobs:
            job.wake()
        assert FOREIGN.items() <= files_under(self.run).items()
        shutil.rmtree(self.root)

    def names(self, folder):
        return {path.parent.name for path in records_in(folder)} if folder else set()

    def whole(self):
        held = self.shared | self.names(self.node)
        return [commit for commit in self.line if commit.name in held and not commit.damaged]

    def stored(self):
        return [commit for commit in self.line if commit.name in self.shared]

    def deletable(self, keep):
        return {commit.name for commit in self.stored()[:-keep] if not commit.pinned} if keep else set()

    def idle(self):
        return [job for job in self.jobs if job.saving is None]

    def note_claims(self, job, head):
        claims = len(list(self.run.glob("attempts/*.json")))
        if claims > self.claims:
            assert claims == self.claims + 1 == job.expects, "A job that was superseded took the run back."
            self.claims, self.owner, job.expects = claims, job, claims + 1
            self.line = [commit for commit in self.line if head and commit.step <= head.step]

    def judge_save(self, job, *, woke=False, locally=False):
        """Bring the model up to date with what the job's save did, and check that it was allowed to."""
        (step, value), claims, shared = job.pending, self.claims, self.names(self.run)
        buries = job.head and job.head.name not in self.shared and self.owner is not job
        buries = buries and self.stored() and self.stored()[-1].step > job.step and not self.stored()[-1].damaged
        self.note_claims(job, job.head)
        assert woke or self.claims == claims or not buries, "The line was cut at a checkpoint that is gone."
        commit = Commit(f"step_{step:08}-a{job.expects - 1:04}", step, value)
        is_new = commit.name in shared | self.names(self.node) and all(c.name != commit.name for c in self.line)
        if self.owner is job and is_new:
            self.line.append(commit)
        gone, self.shared = self.shared - shared, self.shared | shared
        self.has_shared = bool(self.has_shared or self.stored())
        allowed = self.deletable(job.keep) if self.owner is job else set()
        # Without locks, one deletion that was under way when the job stood still cannot be called back.
        assert gone <= allowed or (woke and gone - allowed <= job.decided and len(gone - allowed) == 1), gone
        self.seen["deletion"] += len(gone)
        self.shared, job.decided = shared, allowed
        if job.saving is not None:
            self.seen["stall"] += 1
            return
        fired = job.trouble in ("kill", "outage") and job.countdown < 0
        self.seen[job.trouble] += fired
        if job.error is None:
            if self.owner is job:
                job.head = self.line[-1]
                assert job.head.value == value and job.head.name in (self.names(self.node) if locally else shared)
            else:
                assert woke or locally, "A job that was superseded was told that it had saved."
                self.jobs.remove(job)
        elif isinstance(job.error, waypost.SupersededError | waypost.AlreadyExistsError):
            assert self.owner is not job and (job.expects <= self.claims or buries or woke), job.error
            self.seen["superseded"] += 1
            self.jobs.remove(job)
        else:
            assert fired and isinstance(job.error, waypost.StorageError), job.error
            # With a tier, the local save has succeeded though its upload has not.
            if self.node and self.owner is job and self.line and self.line[-1].value == value:
                job.head = self.line[-1]
        if fired and job.trouble == "kill" and job in self.jobs:
            self.jobs.remove(job)
        job.trouble = None

    @initialize(keep=st.sampled_from([None, 1, 2]), count=st.integers(0, 3))
    def first_job(self, keep, count):
        self.start(keep, None)
        self.train(0, count, False)

    @rule(keep=st.sampled_from([None, 1, 2]), back=st.none() | INDEX)
    def start(self, keep, back):
        """A new job resumes, while the others go on. `back` chooses an earlier step."""
        # A load waits for this process's own writes to its location, so jobs that may stall get other names.
        job = Job("tiered" if self.node else f"job{next(self.values)}", self.run, keep, self.node)
        whole, before = self.whole(), files_under(self.run)
        chosen = whole[back % len(whole)] if whole and back is not None else None
        try:
            step = job.checkpointer.resume(step=chosen and chosen.step)
        except waypost.CorruptError:
            assert not whole and (self.line or self.shared or self.has_shared)
            assert files_under(self.run) == before
            self.seen["refusal"] += 1
            return
        job.checkpointer.wait()
        if owed := self.names(self.run) - self.shared:  # An upload that a kill had cut short.
            assert self.node and owed <= {commit.name for commit in whole}
            assert self.shared - self.names(self.run) <= {commit.name for commit in self.line if not commit.pinned}
            self.shared, self.has_shared = self.names(self.run), True
        elif not self.node:
            assert files_under(self.run) == before
        job.head, job.expects = chosen or (whole[-1] if whole else None), self.claims + 1
        assert (step, job.x.tolist()) == (job.step, [job.head.value if job.head else -1] * 3)
        assert job.head or not self.stored(), "A run with checkpoints was started afresh."
        self.seen["fallback"] += bool(job.head and not chosen and job.head is not self.line[-1])
        self.jobs.append(job)

    @precondition(idle)
    @rule(index=INDEX, count=st.integers(1, 3), locally=st.booleans())
    def train(self, index, count, locally):
        job = self.idle()[-1 - index % len(self.idle())]
        for _ in range(count):
            if job in self.jobs:
                job.save(job.step + 1, next(self.values), locally and self.node)
                self.judge_save(job, locally=locally and bool(self.node))

    @precondition(idle)
    @rule(index=INDEX, trouble=st.sampled_from(["kill", "outage", "stall"]), at=st.sampled_from(range(32)))
    def save_in_trouble(self, index, trouble, at):
        job = self.idle()[-1 - index % len(self.idle())]
        job.trouble, job.countdown = "kill" if self.node else trouble, at
        job.save(job.step + 1, next(self.values), False)
        self.judge_save(job)

    @precondition(lambda self: len(self.idle()) < len(self.jobs))
    @rule()
    def wake(self):
        job = next(job for job in self.jobs if job.saving is not None)
        job.wake()
        self.judge_save(job, woke=True)

    @precondition(whole)
    @rule(spikes=st.integers(1, 2))
    def roll_back(self, spikes):
        self.start(1, None)
        job = self.jobs[-1]
        loop = job.checkpointer.steps(None)
        next(loop)
        for _ in range(spikes):
            job.checkpointer.observe(loss=float("nan"))
            try:
                step = next(loop) - 1
            except waypost.CorruptError:
                assert any(commit.damaged and commit.step < job.step for commit in self.line)
                self.jobs.remove(job)
                return
            assert step <= job.step
            (job.head,) = [commit for commit in self.whole() if commit.step == step]
            self.note_claims(job, job.head)
            assert self.owner is job and job.x.tolist() == [job.head.value] * 3
            self.seen["rollback"] += 1
        loop.close()

    @precondition(whole)
    @rule(index=INDEX, how=st.sampled_from(["data", "header", "record", "cut", "lost"]))
    def damage(self, index, how):
        commit = self.whole()[-1 - index % len(self.whole())]
        commit.damaged = True
        for folder in {record.parent for record in records_in(self.root) if record.parent.name == commit.name}:
            shard = next(folder.glob("*.safetensors"))
            if how == "lost":
                shard.unlink()
            elif how == "cut":
                shard.write_bytes(shard.read_bytes()[:-1])
            else:
                for path in records_in(folder) if how == "record" else [shard]:
                    flip(path, None if how == "data" else 20)

    @precondition(stored)
    @rule(index=INDEX)
    def pin(self, index):
        commit = self.stored()[index % len(self.stored())]
        if not commit.damaged:
            next(each for each in waypost.checkpoints(self.run) if each.step == commit.step).pin()
            commit.pinned = True

    @precondition(stored)
    @rule(keep=st.integers(1, 2))
    def prune(self, keep):
        whole = [commit for commit in self.stored() if not commit.damaged]
        with suppress(waypost.CorruptError):
            tools.prune(self.run, Keep(last=keep))
        shared = self.names(self.run)
        assert self.shared - shared <= self.deletable(keep)
        assert not whole or whole[-1].name in shared, "The newest whole checkpoint was pruned."
        self.shared = shared

    @precondition(lambda self: self.node and self.node.exists())
    @rule()
    def lose_the_node(self):
        self.seen["lost node"] += bool(self.names(self.node) - self.shared)
        self.jobs.clear()
        shutil.rmtree(self.node)


TIERS = pytest.mark.parametrize("has_tier", [False, True], ids=["shared", "with a local tier"])


@TIERS
def test_each_event_of_a_history_takes_effect(scratch, one_thread, has_tier):
    history = History(scratch, has_tier, seen := Counter())
    history.first_job(keep=2, count=3)
    history.save_in_trouble(0, "kill", 3)
    history.damage(0, "data")
    history.start(None, None)
    history.roll_back(1)
    history.train(1, 1, False)
    history.train(0, 2, True)
    if has_tier:
        history.lose_the_node()
    else:
        history.save_in_trouble(0, "outage", 3)
        history.save_in_trouble(0, "stall", 3)
        history.wake()
    while history.whole():
        history.damage(0, "record")
    history.start(None, None)
    history.teardown()
    own = {"lost node"} if has_tier else {"outage", "stall"}
    assert (+seen).keys() == {"kill", "deletion", "superseded", "fallback", "refusal", "rollback", *own}


def test_pruning_spares_the_last_whole_checkpoint_when_the_newest_has_a_flipped_bit(scratch, one_thread):
    history = History(scratch, False, Counter())
    history.first_job(keep=None, count=2)
    history.damage(0, "data")
    history.prune(1)
    assert [commit.step for commit in history.whole()] == [1]


@TIERS
def test_any_history_resumes_from_the_newest_whole_commit_on_its_line(
    scratch, one_thread, examples, record_property, has_tier
):
    seen = Counter()

    def history():
        seen["history"] += 1
        return History(scratch, has_tier, seen)

    run_state_machine_as_test(history, settings=examples(40, stateful_step_count=25))
    for event, count in (+seen).items():
        record_property(event, count)
    assert len(+seen) > 3
