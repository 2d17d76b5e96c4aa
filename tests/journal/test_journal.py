"""What the journal keeps, what it costs a job, and what it withstands."""

import contextlib
import math
import os
import shutil
import signal
import socket
import threading
import time
from functools import partial

import kit
import pytest
from command import command
from hypothesis import given
from hypothesis import strategies as st
from jobs import until
from kit import flip, reseal
from ranks import run_alone, run_ranks

import waypost
from waypost import tools
from waypost.journal import curves, files, keeper, spool
from waypost.journal.accounts import account
from waypost.journal.entries import SUPERVISED, Began, Blame, Measured, Noted, Process, Span, Stepped
from waypost.journal.journal import MOST_METRICS, MOST_SPANS, Journal
from waypost.storage.locations import open_store

files_under, scripted = (partial(each, with_journal=True) for each in (kit.files_under, kit.scripted))


def journal_of(run):
    return files.read(open_store(run)).journal


def points(run, name="loss"):
    return {point.last: point.mean for point in journal_of(run).metrics[name].points}


def train(run, total, *, at=None, do=None, shift=0, **options):
    with waypost.Checkpointer(run, {}, **{"every": 5, **options}) as checkpointer:
        for step in checkpointer.steps(total):
            if step == at:
                checkpointer.wait()
                do()
            checkpointer.observe(loss=step + shift)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(run, total, at, do=kill, **options):
    died = run_alone(lambda _: train(run, total, at=at, do=do, **options), may_die=True)
    assert died.code == -signal.SIGKILL


def test_the_metrics_of_every_step_outlast_retention_and_follow_the_line(run):
    killed(run, 30, 14, keep=waypost.Keep(last=1))
    assert points(run) == {step: step for step in range(1, 14)}
    train(run, 30, shift=100, keep=waypost.Keep(last=1))
    assert points(run) == {step: step + 100 * (step > 10) for step in range(1, 31)}
    assert [point.last for point in journal_of(run).saves["size_bytes"].points] == [5, 10, 15, 20, 25, 30]
    assert len(waypost.checkpoints(run)) == 1 and len(os.listdir(run / "journal")) <= 2
    assert spool.spooled(str(run)) == []


def test_a_kill_that_takes_the_node_along_leaves_what_was_written(run):
    def die_once_written():
        until(lambda: list(run.glob("journal/*")) and len(files._read_files(open_store(run))[1]) == 1, "a write")
        kill()

    killed(run, 30, 14, die_once_written)
    spool.remove(spool.spooled(str(run))[0].paths)
    known = max(points(run))
    train(run, 30)
    (failure,) = tools.status(run).failures
    assert (failure.step, failure.steps_redone) == (max(known, 10), max(known, 10) - 10)


def test_a_resume_writes_nothing_and_neither_does_a_look_at_an_old_step(run):
    killed(run, 30, 14)
    before, curve = files_under(run), points(run)
    with waypost.Checkpointer(run, {}) as checkpointer:
        assert checkpointer.resume() == 10
    train(run, 10)
    with waypost.Checkpointer(run, {}, every=None) as checkpointer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointer._core.tier, "_expects_close", False)
        checkpointer.maybe_save(checkpointer.resume(step=5) + 1, metrics={"loss": -1})
    with pytest.raises(waypost.AlreadyExistsError), waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(1, metrics={"loss": -1})
    assert files_under(run) == before and points(run) == curve


def test_starting_a_finished_job_again_writes_nothing(run):
    train(run, 10)
    before = files_under(run)
    train(run, 10)
    assert files_under(run) == before and spool.spooled(str(run)) == []


def test_it_does_not_bring_back_a_run_that_was_deleted_before_its_checkpointer_was_closed(run, monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_WRITE_S", 600)
    with waypost.Checkpointer(run, {}) as checkpointer:
        list(checkpointer.steps(2))
        shutil.rmtree(run)
    assert not run.exists() and spool.spooled(str(run)) == []


def test_a_new_run_in_the_place_of_a_deleted_one_has_none_of_its_history(run):
    killed(run, 30, 14)
    shutil.rmtree(run)
    time.sleep(0.05)
    train(run, 3)
    assert tools.status(run).failures == [] and list(points(run)) == [1, 2, 3] and spool.spooled(str(run)) == []


def test_it_takes_a_few_requests_however_many_steps_there_are_and_none_on_the_training_thread(run):
    requests = []
    url = scripted(
        run, lambda action, key: "journal" in key and "probe" not in key and requests.append(threading.current_thread())
    )
    began = time.monotonic()
    train(url, 5000, every=None)
    assert 2 <= len(requests) <= 4 + (time.monotonic() - began) // keeper.WRITE_EVERY_S
    assert threading.current_thread() not in requests and max(points(run)) == 5000


@pytest.mark.parametrize("fault", ["write", "list", "hang"])
def test_a_journal_that_cannot_be_written_fails_no_save_and_is_made_up_for(run, fault, monkeypatch):
    monkeypatch.setattr(keeper, "PATIENCE_S", 0.3)
    fired, is_over = [], threading.Event()

    def script(action, key):
        if "journal" in key and "probe" not in key and fault in (action, "hang") and not is_over.is_set():
            fired.append(key)
            if fault == "hang":
                is_over.wait()
            raise waypost.StorageError("The journal's disk is gone.")

    url = scripted(run, script)
    train(url, 10)
    assert fired and [each.step for each in waypost.checkpoints(run)] == [5, 10] and not list(run.glob("journal/*"))
    is_over.set()
    monkeypatch.undo()
    train(url, 12)
    assert list(points(run)) == list(range(1, 13)) and tools.status(run).failures == []


def test_a_torn_file_gives_way_to_the_one_before_and_a_newer_format_is_left_alone(run, monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_WRITE_S", 0)
    train(run, 10, at=8, do=lambda: until(lambda: list(run.glob("journal/*")), "a write"))
    older, newer = sorted(run.glob("journal/*"))
    flip(newer, at=100)
    assert 0 <= journal_of(run).spans[0].step < 10
    flip(older, at=100)
    assert tools.status(run).state == "unknown"
    train(run, 15)
    assert tools.status(run).state == "finished" and not older.exists()
    for path in run.glob("journal/*"):
        reseal(path, lambda document: document.update(requires=["holograms"]))
    before = files_under(run / "journal")
    train(run, 20)
    assert files_under(run / "journal") == before and "newer Waypost" in command("status", run, code=2).err


def test_it_holds_no_secret(run, monkeypatch):
    secrets = ["from-the-environment", "from-the-config", "from-the-options", "from-the-line", "in-a-url", "a1" * 12]
    secrets += ["of-a-database", "wJa/rXUtnFEMIK7MDENGbPx/fiCYDUMMYKEY+abc"]
    monkeypatch.setenv("HF_TOKEN", secrets[0])
    monkeypatch.setattr("sys.argv", ["train.py", "--api-key", secrets[3]])
    options = {
        "config": {"password": secrets[1], "db": f"pg://me:{secrets[6]}@host"},
        "storage_options": {"secret_access_key": secrets[2]},
    }
    with pytest.raises(ValueError), waypost.Checkpointer(run, {}, **options) as checkpointer:
        for step in checkpointer.steps(9):
            checkpointer.observe(loss=1, note=f"text {secrets[0]}")
            if step == 3:
                (spooled,) = spool.spooled(str(run))
                assert spooled.paths[0].stat().st_mode & 0o077 == 0
                raise ValueError(f"no login: https://me:{secrets[4]}@host {' '.join(secrets[:4] + secrets[5:])}")
    text = b"".join(files_under(run / "journal").values()).decode()
    assert "raised ValueError: no login: ... (at " in text and [each for each in secrets if each in text] == []


def test_metrics_that_only_another_rank_observes_are_kept_and_its_failure_is_named(run):
    def work(rank):
        with contextlib.suppress(OSError), waypost.Checkpointer(run, {}, every=None) as checkpointer:
            for step in checkpointer.steps(12):
                checkpointer.observe(both=rank, **{"loss": step} if rank else {})
            if rank == 2:
                raise OSError("the scratch disk is gone")

    run_ranks(3, work)
    assert points(run) == {step: step for step in range(1, 13)} and set(points(run, "both").values()) == {0}
    (failure,) = tools.status(run).failures
    assert (failure.rank, failure.host) == (2, socket.gethostname()) and "scratch disk" in failure.cause


def test_odd_metrics_leave_it_readable_and_bounded(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        for step in checkpointer.steps(3000):
            checkpointer.observe(huge=(-1) ** step * 1.7e308, vast=10**400, nan=math.nan, flag=True, **{f"m{step}": 1})
    journal = journal_of(run)
    assert (
        len(journal.metrics) == MOST_METRICS and sum(each.nonfinite for each in journal.metrics["nan"].points) == 3000
    )
    assert "huge" in tools.report(run)


def test_a_copy_of_a_run_has_its_journal(run, tmp_path):
    for total in (10, 20):
        train(run, total)
        tools.copy(run, tmp_path / "copy")
    assert points(tmp_path / "copy") == points(run) and len(os.listdir(tmp_path / "copy/journal")) == 1


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(-100, 100)), min_size=1, max_size=200), st.integers(0, 600))
def test_a_thinned_curve_keeps_its_sum_and_its_extremes(values, cut):
    curve, step = curves.Curve(), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curves, "MOST_POINTS", 8)
        for steps, value in values:
            curve.add(step := step + steps, value, steps=steps)
    total = sum(steps * value for steps, value in values)
    assert len(curve.points) <= 8 and curve.sum_after(0) == pytest.approx(total, abs=1e-6)
    assert max(point.high for point in curve.points) == max(value for _, value in values)
    lost = curve.sum_after(cut)
    curve.rewind(cut)
    assert curve.sum_after(0) + lost == pytest.approx(total, abs=1e-6) and all(p.last <= cut for p in curve.points)


def test_the_accounts_stay_whole_when_old_starts_make_room():
    """Each start makes 12 steps of a second, loses two of them, and is followed by 8 s of nothing."""
    journal, starts = Journal.empty(), MOST_SPANS + 500
    for n in range(starts):
        at, step, process = 1000.0 + 20 * n, 10 * n, Process("a", None, 1)
        times = {"began": at, "until": at, "seen": at, "first_step": step, "step": step}
        span = Span(writer=str(n), launch=str(n), process=process, ranks=2, **times)
        blame = Blame(launch=str(n), time=at + 13, certainty=SUPERVISED, cause="died", rank=1, host="b")
        entries = [Began(span, None), Stepped(at + 12, step + 12, 0.0, None), Measured(step + 12, {"x": 1})]
        journal.take_in(str(n), enumerate([*entries, Noted(blame)], 1))
    totals = account(journal.spans, journal.blames, journal.earlier).totals
    assert len(journal.spans) <= MOST_SPANS and len(journal.blames) <= MOST_SPANS
    assert (totals.failures, totals.restarts, totals.steps_redone) == (starts, starts - 1, 2 * (starts - 1))
    assert (totals.training_seconds, totals.redone_seconds, totals.restart_seconds) == pytest.approx(
        (10 * starts + 2, 2 * (starts - 1), 8 * (starts - 1))
    )
