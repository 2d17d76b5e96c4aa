"""One writer, one line."""

import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
from kit import files_under, flip, scripted

import waypost


def history(run):
    return [(checkpoint.step, checkpoint.attempt) for checkpoint in waypost.checkpoints(run)]


def job(run, steps, resume_at=None, **options):
    with waypost.Checkpointer(run, state := {"n": 0}, **options) as checkpointer:
        checkpointer.resume(step=resume_at)
        for state["n"] in steps:
            checkpointer.save(state["n"])


def test_going_back_forks_the_line_and_deletes_nothing(run):
    job(run, [0, 10, 20, 30])
    job(run, [15, 20], resume_at=10)
    job(run, [12], resume_at=10, keep=waypost.Keep(last=3))
    assert history(run) == [(0, 1), (10, 1), (12, 3)]
    assert waypost.load(run, {"n": 0}).step == 12 and len(list(run.glob("step_*"))) == 7
    with pytest.raises(waypost.NotFoundError):
        waypost.load(run, {"n": 0}, step=30)


def test_a_forgotten_resume_buries_nothing(run):
    job(run, [5])
    before = files_under(run)
    with pytest.raises(waypost.AlreadyExistsError, match=r"did not resume.*Call resume\(\)"):
        waypost.Checkpointer(run, {"n": 0}).save(10).wait()
    assert files_under(run) == before


def test_a_job_that_found_the_run_empty_buries_nothing_that_came_since(run):
    late = waypost.Checkpointer(run, {"n": 0})
    assert late.resume() == 0
    job(run, [5])
    with pytest.raises((waypost.AlreadyExistsError, waypost.SupersededError)):
        late.save(1).wait()
    assert history(run) == [(5, 1)]


def test_a_lower_step_is_refused(run):
    with waypost.Checkpointer(run, {"n": 0}) as checkpointer:
        checkpointer.save(5)
        with pytest.raises(waypost.AlreadyExistsError, match="already at step 5"):
            checkpointer.save(4).wait()
        checkpointer.save(6)
    assert history(run) == [(5, 1), (6, 1)]


def test_an_evaluation_does_not_disturb_a_live_job(run):
    with waypost.Checkpointer(run, {"n": 0}) as live:
        live.save(1).wait()
        before = files_under(run)
        job(run, [])
        assert files_under(run) == before
        live.save(2)
    assert history(run) == [(1, 1), (2, 1)]


def test_of_two_jobs_that_resumed_together_one_is_superseded(run):
    job(run, [1])
    one, other = (waypost.Checkpointer(run, {"n": 0}) for _ in range(2))
    assert one.resume() == other.resume() == 1
    one.save(2).wait()
    for step in (2, 3):
        with pytest.raises(waypost.SupersededError):
            other.save(step).wait()
    assert history(run) == [(1, 1), (2, 2)]


def test_a_stale_writer_neither_commits_on_the_line_nor_deletes(run):
    def successor_starts(operation, key):
        if operation == "create" and key == "step_00000002-a0001/checkpoint.json":
            job(run, [3])

    stale = waypost.Checkpointer(scripted(run, successor_starts), {"n": 0}, keep=waypost.Keep(last=1))
    stale.save(1).wait()
    for step in (2, 4):
        with pytest.raises(waypost.SupersededError):
            stale.save(step).wait()
    assert history(run) == [(1, 1), (3, 2)]


def test_a_run_opens_moved_copied_or_put_together(run, tmp_path):
    job(run, [1, 2, 3])
    job(run, [4], resume_at=2)
    moved = run.rename(tmp_path / "moved")
    assert history(moved) == [(1, 1), (2, 1), (4, 2)]
    flip(moved / "attempts" / "0002.json", 60)
    assert history(moved) == [(1, 1), (2, 1), (4, 2)]
    shutil.rmtree(moved / "attempts")
    assert history(moved) == [(1, 1), (2, 1), (4, 2)]
    job(moved, [5])
    assert history(moved)[-1] == (5, 3)
    lone = shutil.copytree(moved / "step_00000004-a0002", tmp_path / "best")
    assert history(lone) == [(4, 2)]
    assert waypost.load(lone, state := {"n": 0}).step == state["n"] == 4
    with pytest.raises(waypost.CheckpointError, match="is one checkpoint"):
        job(lone, [])
    with pytest.raises(waypost.AlreadyExistsError, match="is one checkpoint"):
        waypost.save(lone, {"n": 0}, step=9)


def test_foreign_names_in_a_run_are_passed_over_and_left(run):
    foreign = ["step_foo/a", "step_1-a1/checkpoint.json", "attempts/notes", "step_00000000-a0000/mine", "marks/x"]
    for name in foreign:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
    job(run, [1])
    (run / "step_00000001-a0001" / "eval.txt").write_text("mine")
    job(run, [2], keep=waypost.Keep(last=1))
    assert history(run) == [(2, 2)]
    assert {name for name, data in files_under(run).items() if data == b"mine"} == {
        *foreign,
        "step_00000001-a0001/eval.txt",
    }


@pytest.mark.parametrize("spelling", ["run", "./run/", "~/run", Path("~/run"), "a b/größe 名", "sub/../run"])
def test_a_location_may_be_spelled_in_any_way(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with waypost.Checkpointer(spelling, {"n": 1}) as checkpointer:
        os.chdir("/")
        checkpointer.save(1)
    os.chdir(tmp_path)
    assert waypost.checkpoints(spelling)[0].read("n") == 1
    assert len(list(tmp_path.rglob("checkpoint.json"))) == 1 and not (tmp_path / "~").exists()


def test_a_location_that_is_a_file_is_no_empty_run(run):
    run.write_text("a file")
    with pytest.raises(waypost.StorageError, match="must be a folder"):
        job(run, [])


@pytest.mark.parametrize("reader", ["checkpoints", "resume with a local tier"])
def test_a_reader_whose_listing_is_overtaken_by_pruning_looks_again(run, reader):
    live = waypost.Checkpointer(run, {"n": 0}, keep=waypost.Keep(last=1))
    live.save(1).wait()

    def overtake(operation, key):
        if operation == "read" and key == "step_00000001-a0001/checkpoint.json":
            live.save(2)
            live.wait()

    location = scripted(run, overtake)
    if reader == "checkpoints":
        assert history(location) == [(2, 1)]
    else:
        assert waypost.Checkpointer(location, {"n": 0}, local=waypost.Local(run.with_name("local"))).resume() == 2


def test_a_resume_with_a_local_tier_that_is_overtaken_at_any_moment_never_starts_afresh(tmp_path):
    def resume(run, moment):
        live, operations = waypost.Checkpointer(run, {"n": 0}, keep=waypost.Keep(last=1)), itertools.count()
        live.save(1).wait()

        def overtake(operation, key):
            if next(operations) == moment:
                live.save(2)
                live.wait()

        reader = waypost.Checkpointer(scripted(run, overtake), {"n": 0}, local=waypost.Local(tmp_path / "local"))
        try:
            return reader.resume()
        except waypost.NotFoundError:
            return "deleted"

    assert {resume(tmp_path / str(moment), moment) for moment in range(20)} == {1, 2, "deleted"}


@pytest.mark.parametrize("seed", range(5))
def test_a_long_history_has_the_line_that_its_claims_spell_out(run, seed):
    chance, line, keep = random.Random(seed), [], waypost.Keep(last=2, every=10)
    for attempt in range(1, 60):
        at = chance.choice(line)[0] if line and chance.random() < 0.1 else line[-1][0] if line else 0
        steps = list(range(at + 1, at + chance.randint(2, 5)))
        job(run, steps, resume_at=at or None, keep=keep)
        line = [each for each in line if each[0] <= at] + [(step, attempt) for step in steps]
        line = [each for each in line if each[0] % 10 == 0 or each in [e for e in line if e[0] % 10][-2:]]
        assert history(run) == line
    assert any(b'"reach"' in path.read_bytes() for path in (run / "attempts").iterdir())


def test_an_old_checkpoint_that_is_put_back_is_on_the_line_again(run, tmp_path):
    job(run, [100])
    job(run, [101])
    shutil.move(run / "step_00000101-a0002", tmp_path / "aside")
    job(run, [101])
    shutil.copytree(run / "step_00000101-a0003", tmp_path / "backup")
    for step in range(102, 125):
        job(run, [step], keep=waypost.Keep(last=1, every=100))
    shutil.copytree(tmp_path / "backup", run / "step_00000101-a0003")
    shutil.move(tmp_path / "aside", run / "step_00000101-a0002")
    assert history(run) == [(100, 1), (101, 3), (124, 26)]


def test_ranks_without_a_process_group_are_told_why_they_are_rivals(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with waypost.Checkpointer(run, {}) as first, waypost.Checkpointer(run, {}) as second:
        first.resume(), second.resume()
        first.save(1).wait()
        with pytest.raises(waypost.AlreadyExistsError, match="init_process_group"):
            second.save(1).wait()
