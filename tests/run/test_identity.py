"""A job, a follower and a tier each notice that their run was deleted, or that another has taken its place."""

import contextlib
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from jobs import Command, needs_proc, until
from kit import files_under, scripted
from ranks import run_alone, run_ranks

import waypost
from waypost import Keep, Local, tools
from waypost.journal import keeper
from waypost.storage.locations import open_store

OLD, NEW = 1, 2
FIXTURES = Path(__file__).parent.parent / "fixtures"


class Job:
    """Its weights are its name."""

    def __init__(self, location, name, **options):
        self.state = {"w": torch.full((4,), float(name))}
        self.checkpointer = waypost.Checkpointer(location, self.state, **{"keep": Keep(last=2), **options})
        self.resumed = self.checkpointer.resume()

    def save(self, *steps):
        for step in steps:
            self.checkpointer.save(step)
            self.checkpointer.wait()
        return self

    def close(self):
        self.checkpointer.close()


@pytest.fixture
def start():
    jobs = []
    yield lambda *arguments, **options: jobs.append(Job(*arguments, **options)) or jobs[-1]
    for job in jobs:
        with contextlib.suppress(waypost.CheckpointError):
            job.close()


def line(location, **options):
    return [(each.step, int(each.read("w")[0])) for each in waypost.checkpoints(location, **options)]


def in_attempt(attempt, start, run, name):
    """A job that has saved the steps up to `attempt`, one in each."""
    for step in range(1, attempt):
        start(run, name).save(step).close()
    return start(run, name).save(attempt)


@pytest.mark.parametrize("has_claimed", [True, False], ids=["saved", "only resumed"])
@pytest.mark.parametrize(("old_attempt", "new_attempt"), [(1, 2), (1, 1), (2, 2), (3, 1)])
def test_an_old_job_leaves_the_new_run_as_it_is(run, start, old_attempt, new_attempt, has_claimed):
    old = in_attempt(old_attempt, start, run, OLD)
    if not has_claimed:
        old.close()
        old = start(run, OLD)
    shutil.rmtree(run)
    new = in_attempt(new_attempt, start, run, NEW)
    before = files_under(run)
    for act in (lambda: old.save(100), lambda: old.save(101), old.checkpointer.resume):
        with pytest.raises(waypost.SupersededError, match="is now another run"):
            act()
    assert files_under(run) == before and old.state["w"][0] == OLD
    new.save(10)
    assert line(run) == [(new_attempt, NEW), (10, NEW)]


def test_so_it_does_in_a_bucket(moto, no_cloud, start):
    url, options = moto.new_url(), {"storage_options": moto.options()}
    start(url, OLD, **options).save(1).close()
    old, store = start(url, OLD, **options).save(2), open_store(url, moto.options())
    for folder in store.list("").folders:
        for name in store.list(folder).files:
            store.delete(f"{folder}/{name}")
    with pytest.raises(waypost.SupersededError, match="deleted or moved"):
        old.save(3)
    new = start(url, NEW, **options).save(1)
    with pytest.raises(waypost.SupersededError, match="another run"):
        old.save(4)
    new.save(2)
    assert line(url, **options) == [(1, NEW), (2, NEW)]


def test_a_deleted_run_stays_deleted_and_both_remedies_keep_the_work(run, tmp_path, start):
    old = start(run, OLD).save(1)
    run.rename(tmp_path / "moved")
    with pytest.raises(waypost.SupersededError, match=r"deleted or moved.*move it back.*waypost\.save") as raised:
        old.save(2)
    assert not run.exists() and "intact" not in str(raised.value)
    waypost.save(tmp_path / "elsewhere", old.state, step=2)
    again = start(tmp_path / "elsewhere", NEW)
    assert (again.resumed, again.state["w"][0]) == (2, OLD)
    (tmp_path / "moved").rename(run)
    old.save(3)
    assert line(run) == [(1, OLD), (3, OLD)]


def test_a_volume_that_has_gone_is_an_outage(run, ram, start):
    run.symlink_to(ram)
    job = start(run, OLD).save(1)
    run.unlink()
    with pytest.raises(waypost.StorageError, match="no longer mounted") as raised:
        job.save(2)
    assert raised.value.is_outage and not run.exists()
    run.symlink_to(ram)
    job.save(3)
    assert line(run) == [(1, OLD), (3, OLD)]


def test_a_job_outlives_a_claim_that_has_expired(run, start):
    job = start(run, OLD).save(1)
    shutil.rmtree(run / "attempts")
    job.save(2, 3)
    assert line(run) == [(2, OLD), (3, OLD)]


@pytest.mark.parametrize("local", [None, "snapshots", "checkpoints"])
def test_a_run_that_is_replaced_at_any_request_of_a_save_stays_the_new_jobs(tmp_path, ram, start, local):
    """The save claims an attempt, writes or uploads, commits, sweeps and prunes."""
    earlier, later = tmp_path / "earlier", tmp_path / "later"
    start(earlier, OLD).save(11, 12).close()
    start(later, NEW).save(1, 2).close()
    options = {"snapshots": Local(ram, every=1), "checkpoints": Local(tmp_path / "tier", every=1)}.get(local)
    refusals = 0
    for at in range(1000):
        run, requests, is_armed = shutil.copytree(earlier, tmp_path / f"run{at}"), [], False

        def script(operation, key):
            if is_armed and requests.append(key) is None and len(requests) == at + 1:  # noqa: B023
                shutil.rmtree(run)  # noqa: B023
                shutil.copytree(later, run)  # noqa: B023

        old, is_armed = Job(scripted(run, script), OLD, local=options), True
        try:
            old.save(13)
        except waypost.CheckpointError:
            refusals += 1
        with contextlib.suppress(waypost.CheckpointError):
            old.close()
        if len(requests) <= at:
            break
        assert files_under(run) == files_under(later), requests[: at + 1]
    assert 10 < refusals < at and line(run) == [(12, OLD), (13, OLD)]


def test_all_ranks_learn_of_it(run, tmp_path, start):
    start(tmp_path / "later", NEW).save(1).close()

    def work(rank):
        job = Job(run, OLD).save(5)
        torch.distributed.barrier()
        if rank == 0:
            run.rename(tmp_path / "gone")
            (tmp_path / "later").rename(run)
        with pytest.raises(waypost.SupersededError, match="another run"):
            job.save(6)

    run_ranks(2, work)
    assert line(run) == [(1, NEW)]


@pytest.mark.parametrize("kind", ["snapshots", "checkpoints", "the run itself"])
def test_two_jobs_on_one_node_keep_apart_in_its_tier(run, tmp_path, ram, start, kind):
    local = Local(ram if kind == "snapshots" else tmp_path / "tier", every=1)
    location, folder = (None, tmp_path / "tier") if kind == "the run itself" else (run, run)
    start(location, OLD, local=local).save(10).close()
    old = start(location, OLD, local=local)
    if kind != "snapshots":  # A job's first snapshot clears what it found in the tier.
        old.checkpointer.maybe_save(11)
        old.checkpointer.wait()
    shutil.rmtree(folder)

    def new_job(rank):
        job = Job(location, NEW, local=local)
        job.checkpointer.maybe_save(job.resumed + 1)
        job.checkpointer.wait()
        return job.resumed, job.state["w"][0].item()

    assert run_alone(new_job) == (0, NEW)
    with pytest.raises(waypost.SupersededError, match="another run"):
        old.checkpointer.maybe_save(12).wait()
        old.save(13)
    assert run_alone(new_job) == (1, NEW)


def test_a_run_of_an_earlier_release_is_protected_as_it_is(run, start):
    shutil.copytree(FIXTURES / "reach-1", run)
    with waypost.Checkpointer(run, {"n": 0}) as old:
        assert old.resume() == 111
        shutil.rmtree(run)
        start(run, NEW).save(1)
        with pytest.raises(waypost.SupersededError, match="another run"):
            old.save(112).wait()
    assert line(run) == [(1, NEW)]


def test_so_is_one_that_was_put_together_from_checkpoint_folders(run, start):
    start(run, OLD).save(5).close()
    shutil.rmtree(run / "attempts")
    old = start(run, OLD)
    shutil.rmtree(run)
    start(run, NEW).save(5)
    with pytest.raises(waypost.SupersededError, match="another run"):
        old.save(6)


def test_a_copy_is_the_same_run_as_far_as_it_was_copied(run, tmp_path, start):
    first = start(run, OLD).save(1)
    tools.copy(run, tmp_path / "backup")
    shutil.rmtree(run)
    tools.copy(tmp_path / "backup", run)
    first.save(2).close()
    second = start(run, OLD).save(3)
    shutil.rmtree(run)
    tools.copy(tmp_path / "backup", run)
    with pytest.raises(waypost.SupersededError):
        second.save(4)
    start(run, NEW).save(5)
    assert [step for step, _ in line(run)] == [1, 5]


def test_of_two_jobs_that_start_an_empty_run_the_first_to_save_has_it(run, start):
    one, other = start(run, OLD), start(run, NEW)
    other.save(1)
    with pytest.raises((waypost.SupersededError, waypost.AlreadyExistsError)):
        one.save(2)
    other.save(3)
    assert line(run) == [(1, NEW), (3, NEW)]


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_job_that_has_saved_nothing_knows_its_run_by_its_journal(run, start, monkeypatch, is_replaced):
    def begin(name):
        job = start(run, name)
        job.checkpointer.maybe_save(1)
        until(lambda: list(run.glob("journal/*.json")), "the journal")
        return job

    monkeypatch.setattr(keeper, "FIRST_WRITE_S", 0.01)
    old = begin(OLD)
    until(lambda: tools.status(run).step == 1, "the step")
    shutil.rmtree(run)
    if is_replaced:
        new = begin(NEW)
        with pytest.raises(waypost.SupersededError, match="another run"):
            old.save(2)
        new.save(2)
    else:
        old.save(2)
    assert line(run) == [(2, NEW if is_replaced else OLD)]


def test_an_old_job_adds_nothing_to_the_new_runs_journal(run, start, monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_WRITE_S", 600)
    old = start(run, OLD).save(50)
    shutil.rmtree(run)
    waypost.save(run, {"w": torch.zeros(4)}, step=1)
    old.close()
    assert not (run / "journal").exists()


def test_a_loop_of_lone_saves_adds_nothing_to_a_run_that_another_process_has_started(run):
    state = {"w": torch.full((4,), float(OLD))}
    waypost.save(run, state, step=100)
    shutil.rmtree(run)
    waypost.save(run, state, step=101)
    shutil.rmtree(run)
    run_alone(lambda rank: Job(run, NEW).save(1).close())
    with pytest.raises(waypost.SupersededError, match=r"another run.*waypost\.load"):
        waypost.save(run, state, step=102)
    waypost.load(run, state)
    waypost.save(run, state, step=2)
    assert line(run) == [(1, NEW), (2, NEW)]


@pytest.mark.parametrize("new_steps", [(), (1,), (1, 2, 3)])
def test_a_follower_says_that_its_run_is_gone(run, start, new_steps):
    start(run, OLD).save(1).close()
    following = waypost.follow(run, timeout=0)
    held = next(following)
    shutil.rmtree(run)
    start(run, NEW).save(*new_steps)
    for act in (lambda: held.read("w"), lambda: held.score(loss=1), held.pin, lambda: next(following)):
        with pytest.raises(waypost.NotFoundError, match="deleted"):
            act()
    assert not [path for path in run.glob("marks/*") if path.name.startswith(("lease", "step"))]


def test_a_follower_that_has_had_nothing_yet_follows_the_new_run(run, start):
    start(run, OLD).save(7).close()
    following = waypost.follow(run, timeout=0)
    shutil.rmtree(run)
    start(run, NEW).save(1)
    assert [(each.step, each.read("w")[0]) for each in following] == [(1, NEW)]


SCRIPT = """
    import os, shutil, sys, torch, waypost
    state = {"w": torch.ones(4)}
    with waypost.Checkpointer("run", state, every=2, local=waypost.Local("tier", every=1)) as checkpointer:
        for step in checkpointer.steps(10):
            if step == 4 and os.path.exists("later"):
                checkpointer.wait()
                os.rename("run", "gone")
                os.rename("later", "run")
                os.kill(os.getpid(), 9)
"""


@needs_proc
def test_waypost_run_neither_restarts_into_the_new_run_nor_writes_to_it(run, tmp_path, start):
    start(tmp_path / "later", NEW).save(1).close()
    before = files_under(tmp_path / "later", with_journal=True)
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    with Command(tmp_path, "run", "--standalone", "--local-addr=127.0.0.1", "train.py") as job:
        assert job.wait() == 1 and "is now another run" in job.output and "Restart 2" not in job.output, job.output
    assert files_under(run, with_journal=True) == before


def test_a_run_whose_only_record_was_removed_is_not_new(run, start):
    start(run, OLD).save(5).close()
    record = next(run.glob("step_*/checkpoint.json"))
    data = record.read_bytes()
    record.unlink()
    with pytest.raises(waypost.CorruptError, match="checkpoint.json is missing.*Restore that file"):
        start(run, NEW)
    record.write_bytes(data)
    assert start(run, NEW).resumed == 5


def test_a_process_may_put_a_run_of_its_own_in_the_place_of_another(run, tmp_path):
    waypost.save(run, {"x": 1}, step=1), waypost.save(tmp_path / "next", {"x": 2}, step=2)
    shutil.rmtree(run), (tmp_path / "next").rename(run)
    waypost.save(run, {"x": 3}, step=3)
    assert [each.step for each in waypost.checkpoints(run)] == [2, 3]
