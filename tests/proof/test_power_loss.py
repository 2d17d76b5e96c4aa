"""The power is cut after every operation on the disk, and what may be left is resumed from."""

import os
import random
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path

import pytest
import torch
from proof.disk import Disk, write_image

import waypost
from waypost import Keep, tools
from waypost.storage import HexPrefixStrategy, local

RUN = "jobs/run"
FRESH, REFUSED = "fresh", "refused"


def state_of(value):
    return {"x": torch.full((3,), float(value))}


class Bench:
    """A job on a simulated disk. Each checkpoint holds a value of its own, which by default is its step."""

    def __init__(self, scratch, monkeypatch, draws, **options):
        self._scratch, self._monkeypatch, self._draws = scratch, monkeypatch, draws
        self.root = Path(tempfile.mkdtemp(dir=scratch))
        self.run, self.disk = self.root / RUN, Disk(self.root, **options)
        self.may_resume = {FRESH}
        self.must_keep = set()
        self._rng, self._outcomes = random.Random(0), {}
        self.disk.on_change = self._cut

    @contextmanager
    def powered(self):
        """Nothing is checked until the job has ended, since the checks use the real `os`."""
        try:
            with self._monkeypatch.context() as patch:
                patch.setattr(local, "os", self.disk)
                yield self
        finally:
            self.disk.close_all()

    def _cut(self):
        promise = frozenset(self.may_resume), frozenset(self.must_keep)
        for choose in [itemgetter(0), *[itemgetter(-1)] * bool(self._draws), *[self._rng.choice] * self._draws]:
            self._outcomes.setdefault(tuple(self.disk.after_cut(choose).items()), set()).add(promise)

    def promise(self, may_resume=None, keep=()):
        if not self.disk.is_killed:
            self.may_resume = set(may_resume or self.may_resume)
            self.must_keep |= set(keep)
            self._cut()

    def forget_cuts(self):
        self._outcomes.clear()

    @contextmanager
    def committing(self, value):
        self.may_resume.add(value)
        yield
        self.promise({value})

    def train(self, steps, *, shared=True, **options):
        state = state_of(0)
        with waypost.Checkpointer(self.run if shared else None, state, **options) as checkpointer:
            resumed = checkpointer.resume()
            for step in range(resumed + 1, resumed + 1 + steps):
                state["x"].fill_(step)
                with self.committing(step):
                    checkpointer.save(step)
                    checkpointer.wait()

    def save(self, step):
        with self.committing(step):
            return waypost.save(self.run, state_of(step), step=step)

    def check(self, *, go_on=True):
        """Returns how many different disks it looked at."""
        folder = self._scratch / "after"
        for image, promises in self._outcomes.items():
            shutil.rmtree(folder, ignore_errors=True)
            write_image(dict(image), folder)
            resumed, kept = restart(folder / RUN, go_on)
            for may_resume, must_keep in promises:
                assert resumed in may_resume and must_keep <= kept, (resumed, kept, may_resume, sorted(dict(image)))
        return len(self._outcomes)


def restart(run, go_on):
    """The value that a new job resumes from, and the steps that the run has."""
    state = state_of(-1)
    for shard in run.rglob("*.safetensors"):
        intent = run / re.search(r"step_\d+-a\d+", str(shard))[0] / "intent.json"
        assert intent.exists(), "A power cut has left a shard that no sweep would find."
    try:
        listed = waypost.checkpoints(run)
        for checkpoint in listed:
            checkpoint.verify()
    except waypost.CorruptError as error:
        raise AssertionError("A power cut has left a record without its whole checkpoint.") from error
    with waypost.Checkpointer(run, state, keep=Keep(last=1)) as checkpointer:
        try:
            step = checkpointer.resume()
        except waypost.CorruptError:
            return REFUSED, set()
        if go_on:
            checkpointer.save(step + 1)
    (value,) = set(state["x"].tolist())
    return FRESH if value == -1 else value, {checkpoint.step for checkpoint in listed}


def saves(bench):
    bench.save(1)
    bench.train(1, config={"lr": 1})
    bench.promise(keep=[1, 2])


def retention(bench):
    bench.save(1).pin()
    bench.promise(keep=[1])
    bench.train(2, keep=Keep(last=1))


def spread_retention(bench):
    bench.train(2, keep=Keep(last=1), prefix_strategy=HexPrefixStrategy())


def uploads(bench):
    """The local tier is not on this disk, so the cut takes it along, as it would a RAM disk."""
    bench.train(2, keep=Keep(last=1), local=waypost.Local(tempfile.mkdtemp(dir=bench.root.parent)))


def a_tier_alone(bench):
    bench.train(2, shared=False, local=waypost.Local(bench.run))


def without_hard_links(bench):
    """A record can now be torn, and is then read from its draft."""
    bench.disk.has_links = False
    bench.save(1)
    bench.train(1, keep=Keep(last=1))
    assert "link" not in bench.disk.log


def pruning_from_outside(bench):
    bench.save(1)
    bench.save(2)
    tools.prune(bench.run, Keep(last=1))


def rollback(bench):
    """The loss is NaN after step 2 is saved, twice, and the second time that checkpoint is given up."""
    state, told, spikes = state_of(0), [], [3, 3]

    def on_restore(event):
        told.append(event.to_step)
        bench.promise({event.to_step})

    with waypost.Checkpointer(bench.run, state, guard=waypost.Guard(), every=1, on_restore=on_restore) as checkpointer:
        for step in checkpointer.steps(3):
            checkpointer.wait()
            if step in spikes:
                bench.may_resume.add(spikes.pop() - 2 + len(spikes))
                checkpointer.observe(loss=float("nan"))
                continue
            value = step + 10 * len(told)
            state["x"].fill_(value)
            with bench.committing(value):
                checkpointer.save(step)
                checkpointer.wait()
    assert told == [2, 1]


def copying(bench):
    source = bench.root.with_name("source")
    if not source.exists():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(local, "os", os)
            waypost.save(source, state_of(1), step=1).pin()
            waypost.save(source, state_of(2), step=2, prefix_strategy=HexPrefixStrategy())
    bench.may_resume |= {REFUSED, 1, 2}
    tools.copy(source, bench.run)
    bench.promise({2}, keep=[1, 2])


@pytest.fixture
def bench(scratch, monkeypatch, one_thread):
    return lambda draws, **options: Bench(scratch, monkeypatch, draws, **options).powered()


JOBS = [saves, retention, spread_retention, pruning_from_outside, rollback, copying]
JOBS += [uploads, a_tier_alone, without_hard_links]


@pytest.mark.parametrize("job", JOBS)
def test_a_power_cut_at_any_operation_leaves_what_was_promised(bench, job, effort, record_property):
    with bench(8 * effort) as powered:
        job(powered)
    disks = powered.check()
    record_property("cuts", powered.disk.operations)
    record_property("disks", disks)
    assert min(disks, powered.disk.operations) > 30


def keeping_one(bench):
    bench.train(1, keep=Keep(last=1), prefix_strategy=HexPrefixStrategy())


def pruning(bench):
    tools.prune(bench.run, Keep(last=1))


AFTER_A_KILL = {
    "first save": (lambda _: None, keeping_one, keeping_one),
    "retention": (keeping_one, keeping_one, keeping_one),
    "prune": (keeping_one, lambda bench: bench.save(2), pruning),
    "copy": (lambda _: None, copying, copying),
}


def kill_and_restart(bench, story, draws, **options):
    """Kill the job, restart it on the same page cache, and cut the power at each operation of that.

    Without `draws`, the kills come only where most is unsynced, which is just before a sync.
    """
    before, killed, restarted = story
    with bench(0) as powered:
        before(powered)
        first, log = powered.disk.operations, powered.disk.log
        killed(powered)
    kills = [at for at in range(first, len(log)) if draws or log[at] == "fsync" != log[at - 1]]
    cuts = disks = 0
    for at in kills:
        with bench(draws, **options) as powered:
            disk, cut = powered.disk, powered.disk.on_change
            disk.on_change, disk.kill_at = lambda: None, at
            before(powered)
            with suppress(waypost.StorageError):
                killed(powered)
            assert disk.is_killed
            powered.forget_cuts()
            disk.on_change, disk.kill_at, cuts = cut, None, cuts - disk.operations
            restarted(powered)
        cuts, disks = cuts + disk.operations, disks + powered.check(go_on=False)
    return len(kills), cuts, disks


@pytest.mark.parametrize("story", AFTER_A_KILL.values(), ids=AFTER_A_KILL)
def test_what_a_killed_job_left_unsynced_is_not_built_upon(bench, story, effort, record_property):
    kills, cuts, disks = kill_and_restart(bench, story, effort // 10)
    record_property("kills", kills)
    record_property("cuts", cuts)
    record_property("disks", disks)
    assert kills > 4 and disks > 1


def test_each_fsync_is_missed_when_it_is_taken_out(bench):
    """This shows that the simulation can fail, and that the store makes no sync in vain."""
    needed = {
        ("_write_file", "write"): saves,
        ("_write_file", "_create_by_link"): saves,
        ("_write_file", "_create_by_draft"): without_hard_links,
        ("_sync_path", "_create_by_draft"): without_hard_links,
        ("_sync_path", "_make_folder"): saves,
        ("_sync_path", "create"): saves,
        ("_sync_path", "write"): spread_retention,
        ("_sync_path", "delete"): spread_retention,
        ("_sync_path", "_sync_seen"): AFTER_A_KILL["copy"],
    }
    sites = set()
    for site, job in needed.items():
        options = {"skip_sync": lambda callers, site=site: tuple(callers[1:3]) == site}
        print("Without", site)
        with pytest.raises(AssertionError, match=r"A power cut has left|frozenset"):
            if isinstance(job, tuple):
                kill_and_restart(bench, job, 0, **options)
            else:
                with bench(3, **options) as powered:
                    job(powered)
                sites |= {callers[1:3] for callers in powered.disk.sync_sites}
                powered.check(go_on=False)
    assert sites == needed.keys()
