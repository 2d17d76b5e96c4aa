"""Empty, damaged and unreachable are three answers."""

import random
import shutil

import pytest
import torch
from kit import assert_same, caught, files_under, flip, mlp, scripted, train, whole
from ranks import run_ranks
from torch.distributed.fsdp import fully_shard

import waypost


def fresh():
    return {"x": torch.zeros(40_000), "n": 0, "long": ""}


def at(step):
    return {"x": torch.full((40_000,), float(step)), "n": step, "long": str(step) * 5000}


@pytest.fixture
def two(run):
    for step in (1, 2):
        waypost.save(run, at(step), step=step)
    return run


def shard(run, step):
    (path,) = run.glob(f"step_*{step}-*/*.safetensors")
    return path


def record(run, step):
    return shard(run, step).with_name("checkpoint.json")


DAMAGE = {
    "data": lambda run: flip(shard(run, 2)),
    "header": lambda run: flip(shard(run, 2), 20),
    "header length": lambda run: flip(shard(run, 2), 7),
    "hash table": lambda run: flip(shard(run, 2), -1),
    "truncated": lambda run: shard(run, 2).write_bytes(shard(run, 2).read_bytes()[:-9]),
    "extended": lambda run: shard(run, 2).write_bytes(shard(run, 2).read_bytes() + b"x"),
    "missing": lambda run: shard(run, 2).unlink(),
    "swapped": lambda run: shutil.copy(shard(run, 1), shard(run, 2)),
    "record": lambda run: flip(record(run, 2), 200),
    "record's version": lambda run: flip(record(run, 2), record(run, 2).read_bytes().index(b'"version":') + 10),
    "torn record": lambda run: record(run, 2).write_bytes(record(run, 2).read_bytes()[:100]),
    "empty record": lambda run: record(run, 2).write_bytes(b""),
    "swapped record": lambda run: shutil.copy(record(run, 1), record(run, 2)),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_and_passed_over_and_its_step_can_be_saved_again(two, name, caplog):
    bad = str(record(two, 2) if "record" in name else shard(two, 2))
    newest = waypost.checkpoints(two)[-1]
    DAMAGE[name](two)
    before = files_under(two)
    for refused in (newest.verify, lambda: waypost.load(two, fresh(), step=2), lambda: newest.read("x")):
        with pytest.raises(waypost.CorruptError, match=bad):
            refused()
    with waypost.Checkpointer(two, state := fresh()) as checkpointer:
        assert checkpointer.resume() == 1
        assert_same(state, at(1))
        assert bad in caplog.text and files_under(two) == before
        state.update(at(2))
        checkpointer.save(2)
    assert waypost.load(two, state := fresh()).damaged == ()
    assert_same(state, at(2))
    assert before.items() <= files_under(two).items()


def test_save_replaces_a_damaged_newest_step_but_never_a_whole_one(two):
    with pytest.raises(waypost.AlreadyExistsError, match="already at step 2"):
        waypost.save(two, at(2), step=2)
    flip(shard(two, 2))
    waypost.save(two, at(2), step=2).verify()


def test_no_flipped_bit_anywhere_gives_a_wrong_load(two):
    files, chance = [shard(two, 2), record(two, 2)], random.Random(0)
    for _ in range(200):
        path = chance.choice(files)
        size = path.stat().st_size
        position = chance.choice([chance.randrange(size), chance.randrange(300), size - 1 - chance.randrange(300)])
        flip(path, position)
        assert waypost.load(two, state := fresh()).step == 1, (path, position)
        assert_same(state, at(1))
        flip(path, position)


def test_a_run_with_only_damage_is_not_a_fresh_start(two):
    for step in (1, 2):
        flip(record(two, step), 100)
    before = files_under(two)
    with pytest.raises(waypost.CorruptError, match=r"(?s)step_00000002.*step_00000001.*Nothing was deleted"):
        waypost.Checkpointer(two, fresh()).resume()
    with pytest.raises(waypost.CorruptError):
        waypost.checkpoints(two)
    assert files_under(two) == before


def test_a_run_that_has_lost_its_checkpoints_is_not_a_fresh_start(two):
    for folder in two.glob("step_*"):
        shutil.rmtree(folder)
    with pytest.raises(waypost.CorruptError, match="had a checkpoint at step 1"):
        waypost.Checkpointer(two, fresh()).resume()


@pytest.mark.parametrize("failing", ["list", "read", "open"])
def test_an_outage_is_neither_a_fallback_nor_a_fresh_start(two, failing):
    def script(operation, key):
        if operation == failing and "step_00000001" not in key:
            raise waypost.StorageError("the store is down")

    with pytest.raises(waypost.StorageError, match="the store is down"):
        waypost.Checkpointer(scripted(two, script), fresh()).resume()


def test_an_empty_run_starts_afresh_and_resuming_writes_nothing(run):
    assert waypost.Checkpointer(run, fresh()).resume() == 0
    assert not run.exists() and waypost.checkpoints(run) == []
    with pytest.raises(waypost.NotFoundError, match="no checkpoint"):
        waypost.load(run, fresh())


def test_a_step_that_is_not_there_is_not_found(two):
    with pytest.raises(waypost.NotFoundError, match="no step 3. It has 1, 2"):
        waypost.Checkpointer(two, fresh()).resume(step=3)


def test_a_checkpoint_deleted_during_a_read_is_not_found_rather_than_damaged(two):
    def script(operation, key):
        if operation == "open":
            shutil.rmtree(two / "step_00000002-a0002", ignore_errors=True)

    with pytest.raises(waypost.NotFoundError, match="deleted while it was being read"):
        waypost.load(scripted(two, script), fresh(), step=2)


def test_a_key_overwritten_from_a_damaged_checkpoint_is_not_left_that_way(run):
    waypost.save(run, {"x": torch.ones(2)})
    waypost.save(run, {"x": torch.ones(2), "new": torch.ones(2)}, step=1)
    flip(shard(run, 1))
    with pytest.raises(waypost.MismatchError, match="new is not stored here, and was overwritten"):
        waypost.load(run, {"x": torch.ones(2), "new": torch.ones(2)}, allow_missing="new")


def test_damage_that_one_rank_finds_makes_all_fall_back(run):
    def work(rank):
        model = fully_shard(mlp())
        state = {"model": model, "optim": torch.optim.Adam(model.parameters())}
        waypost.save(run, state, step=1)
        first = whole(model.state_dict())
        train(*state.values())
        waypost.save(run, state, step=2)
        if rank == 0:
            flip(next(run.glob("step_*2-*/optim.shard_001_*")))
        explicit = caught(waypost.load, run, state, step=2)
        report = waypost.load(run, state)
        assert_same(whole(model.state_dict()), first)
        assert not state["optim"].state
        return explicit[0], report.step, "optim.shard_001_of_002" in report.damaged[0]

    assert run_ranks(2, work) == [("CorruptError", 1, True)] * 2
