"""The reads of a save, a resume, a load and a pin do not grow with the run's history."""

import os
import shutil

import pytest
import torch
from kit import MOST_READS, counting_reads, flip, reseal, scripted
from torch import nn

import waypost
from waypost import Keep, tools
from waypost.run import holding

LENGTH = 70


def state_of(step=0):
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(step)
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=1.0), "n": step}


def steps(run):
    return [each.step for each in waypost.checkpoints(run)]


def job(location, count=1, **options):
    with waypost.Checkpointer(location, state := state_of(), **options) as checkpointer:
        first = checkpointer.resume() + 1
        for state["n"] in range(first, first + count):
            checkpointer.save(state["n"], metrics={"loss": 500.0}).wait()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Each checkpoint has a claim and a score of its own. Step 3 is the best, and step 4 the next."""
    run = tmp_path_factory.mktemp("history") / "run"
    for step in range(1, LENGTH + 1):
        waypost.save(run, state_of(step), step=step, metrics={"loss": abs(step - 3.1)}).score(late=step)
    return run


@pytest.fixture
def run(history, tmp_path):
    return shutil.copytree(history, tmp_path / "run")


@pytest.fixture
def bounded(run):
    """Calls a function of the run's location, and fails if that reads too much."""

    def call(function):
        location, reads = counting_reads(run)
        result = function(location)
        assert 0 < len(reads) <= MOST_READS, reads
        return result

    return call


def test_no_save_of_a_loop_reads_the_history(run, bounded):
    for step in range(LENGTH + 1, LENGTH + 14):
        bounded(lambda location, step=step: waypost.save(location, state_of(step), step=step))
    assert len(list(run.glob("marks/index.*"))) == 1


KEEPS = {
    "the default": {},
    "no retention": {"every": 1},
    "milestones": {"keep": Keep(last=2, every=1)},
    "the best by a score": {"keep": Keep(every=1, highest="late")},
    "weights": {"keep": Keep(last=1, weights_every=1)},
}


@pytest.mark.parametrize("options", KEEPS.values(), ids=KEEPS)
def test_a_restart_and_its_first_save_do_not_read_the_history(run, bounded, options):
    job(run, **options)  # It applies its rules to the checkpoints that are there.
    for length in (0, 9):
        job(run, length, **options)
        location, reads = counting_reads(run)
        with waypost.Checkpointer(location, state_of(), **options) as ckpt:
            step = ckpt.resume()
            assert len(reads) <= MOST_READS, reads
            reads.clear()
            ckpt.save(step + 1).wait()
        assert len(reads) <= MOST_READS, reads
    assert steps(run) == list(range(1, step + 2))


def test_a_job_without_retention_keeps_the_index_up_to_date(run, bounded):
    job(run, 55, every=1)
    bounded(lambda location: waypost.save(location, state_of(), step=1000))


@pytest.mark.parametrize("name", ["2", "best"])
def test_a_load_and_a_pin_of_an_old_step_do_not_walk_the_run(run, bounded, name):
    job(run, keep=Keep(every=1, lowest="loss"))
    state, step = state_of(), 3 if name == "best" else 2
    assert bounded(lambda location: waypost.load(f"{location}@{name}", state)).step == state["n"] == step
    assert bounded(lambda location: tools.pin(f"{location}@{name}")).step == step


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_resume_from_an_old_step_does_not_walk_the_run(bounded, tmp_path, has_tier):
    local = waypost.Local(tmp_path / "local") if has_tier else None

    def resume(location):
        with waypost.Checkpointer(location, state_of(), local=local) as checkpointer:
            return checkpointer.resume(step=2)

    assert bounded(resume) == 2


@pytest.mark.parametrize("use", [tools.pin, lambda where: waypost.load(where, state_of())], ids=["pin", "load"])
def test_a_missing_step_is_refused_without_walking_the_run(bounded, use):
    def refuse(location):
        with pytest.raises(waypost.NotFoundError, match=r"no step 0\. It has \.\.\., 61, 62, .*, 70\.$"):
            use(f"{location}@0")

    bounded(refuse)


def test_a_model_that_always_holds_an_infinity_resumes_without_walking_the_run(tmp_path):
    with waypost.Checkpointer(run := tmp_path / "masked", state_of(float("inf"))) as checkpointer:
        for step in range(1, 41):
            checkpointer.save(step)
    location, reads = counting_reads(run)
    assert waypost.Checkpointer(location, state_of()).resume() == 40
    assert len(reads) <= MOST_READS


def test_the_last_finite_parameters_are_found_however_far_back(run):
    with waypost.Checkpointer(run, state := state_of()) as checkpointer:
        checkpointer.resume()
        state["model"].weight.data.fill_(float("nan"))
        for step in range(LENGTH + 1, LENGTH + 31):
            checkpointer.save(step)
    assert waypost.Checkpointer(run, state_of()).resume() == LENGTH


def synced_in(run, inodes):
    """Threads that earlier tests have left may sync files elsewhere."""
    return [path for path in (run, *run.rglob("*")) if path.stat().st_ino in inodes]


def test_readers_sync_nothing(run, monkeypatch):
    for step in range(1000, 1600):  # Remains, whose records a listing looks for.
        (run / f"step_{step:08}-a0001").mkdir()
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    monkeypatch.setattr(holding, "LONG_READ_SECONDS", 600)  # A slow load would write a lease.
    assert len(tools.list_checkpoints(run, all=True)) == LENGTH + 600
    assert len(waypost.checkpoints(run)) == LENGTH
    waypost.load(f"{run}@2", state_of())
    assert not synced_in(run, synced)
    waypost.save(run, state_of(), step=2000)
    assert synced_in(run, synced)


def folder_of(run, step):
    (folder,) = run.glob(f"step_{step:08}-*")
    return folder


def test_a_killed_save_is_swept_whatever_the_index_has(run):
    def dying(operation, key):
        if operation == "create" and key.endswith("checkpoint.json"):
            raise waypost.StorageError("killed", is_outage=False)

    for _ in range(14):
        with pytest.raises(waypost.StorageError):
            waypost.save(scripted(run, dying), state_of(), step=99)
    assert len(list(run.glob("step_00000099-*/*.safetensors"))) >= 14
    waypost.save(run, state_of(), step=LENGTH + 1)
    assert not list(run.glob("step_00000099-*"))


def test_a_killed_deletion_is_finished_by_the_next_job(run):
    (folder_of(run, 1) / "checkpoint.json").unlink()
    job(run, keep=Keep(last=LENGTH))
    assert len(list(run.glob("step_*"))) == LENGTH and steps(run)[0] == 2


def test_a_killed_prune_is_swept_by_a_job_that_deletes_nothing_itself(run):
    def dying(operation, key):
        if operation == "delete" and key.endswith(".safetensors"):
            raise waypost.StorageError("killed", is_outage=False)

    with pytest.raises(waypost.StorageError):
        tools.prune(scripted(run, dying), Keep(last=LENGTH - 1))
    assert list(folder_of(run, 1).glob("*.safetensors"))
    waypost.save(run, state_of(), step=LENGTH + 1)
    assert not list(run.glob("step_00000001-*"))


def test_a_prune_leaves_an_index_that_knows_what_it_did(run, bounded):
    tools.prune(run, keep := Keep(last=1, weights_every=1))
    bounded(lambda location: job(location, keep=keep))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, 60)], ids=["deleted", "damaged"])
def test_a_best_that_only_the_index_still_has_displaces_no_other(run, harm):
    job(run, keep=Keep(every=1, lowest="loss"))
    harm(folder_of(run, 3) / "checkpoint.json")
    assert waypost.load(f"{run}@best", state_of()).step == 4
    job(run, keep=Keep(last=1, lowest="loss"))
    assert steps(run) == [4, LENGTH + 2]


def test_a_recent_checkpoint_that_only_the_index_still_has_displaces_no_other(run):
    (folder_of(run, LENGTH - 6) / "checkpoint.json").unlink()
    job(run, keep=Keep(last=8))
    assert steps(run) == [LENGTH - 7, *range(LENGTH - 5, LENGTH + 2)]


def test_a_damaged_record_is_not_deleted_on_the_word_of_the_index(run):
    flip(folder_of(run, 5) / "checkpoint.json", 60)
    job(run, keep=Keep(last=1))
    assert sorted(path.name[:13] for path in run.glob("step_*")) == ["step_00000005", f"step_{LENGTH + 1:08}"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, 60)], ids=["deleted", "damaged"])
def test_a_lost_index_is_written_anew(run, bounded, harm):
    harm(*run.glob("marks/index.*"))
    assert waypost.load(f"{run}@2", state_of()).step == 2
    waypost.save(run, state_of(), step=LENGTH + 1)
    bounded(lambda location: waypost.save(location, state_of(), step=LENGTH + 2))


def test_the_index_of_another_run_is_passed_over(run):
    def of_another_run(index):
        index["token"], index["checkpoints"][2][3] = "0" * 32, {"loss": 99.0}

    job(run, keep=Keep(every=1, lowest="loss"))
    reseal(*run.glob("marks/index.*"), of_another_run)
    assert waypost.load(f"{run}@best", state_of()).step == 3
