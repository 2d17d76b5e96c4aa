"""Whole runs, through the public functions, on every backend."""

import logging

import pytest
import torch
from command import command
from kit import assert_same, mlp, train
from ranks import Died, run_alone
from storage.faulty import MIB, damage, keys_under, state_at

import waypost
from waypost.storage import HexPrefixStrategy, Listing
from waypost.storage.locations import open_store
from waypost.storage.remote.store import RemoteStore

pytestmark = pytest.mark.usefixtures("no_rival")


def save(place, step, strategy=None):
    return waypost.save(place.url, state_at(step), step=step, prefix_strategy=strategy, storage_options=place.options)


def steps_of(place):
    return [checkpoint.step for checkpoint in waypost.checkpoints(place.url, storage_options=place.options)]


def test_a_state_larger_than_a_part_comes_back_and_can_be_inspected(place):
    state = {"weights": torch.rand(9 * MIB // 4), "bias": torch.rand(3).bfloat16(), "note": "é"}
    assert steps_of(place) == []
    saved = waypost.save(place.url, state, step=7, metrics={"loss": 0.5}, storage_options=place.options)

    [listed] = waypost.checkpoints(place.url, storage_options=place.options)
    assert (listed, listed.step, listed.metrics) == (saved, 7, {"loss": 0.5})
    assert listed.url == f"{open_store(place.url, place.options).url}/step_00000007-a0001"
    assert_same(listed.read("bias"), state["bias"])
    listed.verify()
    for source in (place.url, listed.url):
        loaded = {"weights": torch.zeros(9 * MIB // 4), "bias": torch.zeros(3).bfloat16(), "note": ""}
        waypost.load(source, loaded, storage_options=place.options)
        assert_same(loaded, state)
    with pytest.raises(waypost.AlreadyExistsError):
        save(place, 7)


def test_training_resumes_to_the_bit_and_keeps_what_the_policy_and_pins_say(place, store, tmp_path):
    def job(url, options, total, seed=0):
        model = mlp(seed, dropout=0.5)
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        with waypost.Checkpointer(url, state, every=1, keep=waypost.Keep(last=1), storage_options=options) as ckpt:
            for _ in ckpt.steps(total):
                train(model, state["optim"])
        return model.state_dict()

    job(place.url, place.options, 1)
    waypost.checkpoints(place.url, storage_options=place.options)[0].pin()
    store.create("notes.txt", b"mine")

    assert_same(job(place.url, place.options, 3, seed=1), job(tmp_path / "unbroken", None, 3))
    assert steps_of(place) == [1, 3]
    assert store.list("").folders == ("attempts", "journal", "marks", "step_00000001-a0001", "step_00000003-a0002")
    assert store.read("notes.txt", 10) == b"mine"


def test_a_load_falls_back_past_each_kind_of_damage_and_deletes_nothing(place, store, caplog):
    for step in (1, 2, 3, 4):
        save(place, step)
    flipped, missing, torn = (
        next(key for key in keys_under(store) if key.startswith(f"step_{step:08}") and key.endswith(ending))
        for step, ending in ((4, ".safetensors"), (3, ".safetensors"), (2, "checkpoint.json"))
    )
    damage(store, flipped)
    store.delete(missing)
    store.write(torn, [memoryview(store.read(torn, 100))], 100)
    before, state = keys_under(store), state_at(0)

    report = waypost.load(place.url, state, storage_options=place.options)

    assert_same(state, state_at(1))
    for key, said in zip((flipped, missing, torn), report.damaged, strict=True):
        assert f"{store.url}/{key}" in said
    assert sum(record.levelno == logging.WARNING and "Fell back" in record.message for record in caplog.records) == 3
    with pytest.raises(waypost.CorruptError, match="do not match their checksum"):
        waypost.checkpoints(place.url, storage_options=place.options)[-1].verify()
    assert keys_under(store) == before


def die_before_the_commit(rank, url, options):
    import os
    import signal

    from waypost.run.writer import RunWriter

    RunWriter.commit = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    waypost.save(url, state_at(2), step=2, prefix_strategy=HexPrefixStrategy(), storage_options=options)


def test_the_remains_of_a_killed_save_are_passed_over_and_then_swept(place, store):
    save(place, 1)
    assert isinstance(run_alone(die_before_the_commit, place.url, place.options, may_die=True), Died)
    remains = {key for key in keys_under(store) if "step_00000002-a0002" in key}
    assert {key.rpartition(".")[2] for key in remains} == {"json", "safetensors"}

    state = state_at(0)
    with waypost.Checkpointer(place.url, state, storage_options=place.options) as checkpointer:
        assert checkpointer.resume() == 1
        assert_same(state, state_at(1))
        checkpointer.save(2)

    assert remains.isdisjoint(keys_under(store))
    assert steps_of(place) == [1, 2]


def test_a_job_keeps_its_journal_there_and_the_doctor_leaves_nothing(place):
    overwrites = place.url.startswith("msc:") and isinstance(open_store(place.url, place.options), RemoteStore)
    said = command("doctor", place.url, "--json", options=place.options, code=int(overwrites))
    assert [each["name"] for each in said.json["checks"] if not each["ok"]] == ["create-only"] * overwrites
    assert open_store(place.url, place.options).list("") == Listing()
    for total in (2, 4):
        with waypost.Checkpointer(place.url, {}, storage_options=place.options) as checkpointer:
            list(checkpointer.steps(total))
    status = command("status", place.url, "--json", options=place.options).json
    assert (status["state"], status["step"]) == ("finished", 4)
