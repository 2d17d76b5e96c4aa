import argparse
import dataclasses
import enum
import functools
import gc
import logging
import random
import threading
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from kit import assert_same, flip, mlp, scripted, train, whole
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def job(run, total, stop_at=None, **options):
    for seed in (random.seed, np.random.seed):
        seed(0)
    model = mlp(dropout=0.5)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {
        "sched": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "model": model,
        "optim": optimizer,
        "log": [],
    }
    with waypost.Checkpointer(run, state, **options) as checkpointer:
        for step in checkpointer.steps(total):
            train(model, optimizer)
            state["sched"].step()
            state["log"].append((step, random.random(), np.random.rand()))
            if step == stop_at:
                break
    return whole(model.state_dict()), state["log"]


def test_a_job_that_is_stopped_and_resumed_ends_as_one_that_never_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # Or each break would have a snapshot saved.
    unbroken = job(tmp_path / "unbroken", 10)
    run = tmp_path / "run"
    job(run, 10, stop_at=2, every=3)
    assert steps_of(run) == []
    job(run, 10, stop_at=6, every=3)
    assert steps_of(run) == [3]
    job(run, None, stop_at=8, every=3)
    assert_same(job(run, 10, every=3), unbroken)
    assert_same(job(run, 10, every=3), unbroken)
    assert steps_of(run) == [3, 6, 9, 10]


def test_an_exception_starts_no_save(run):
    with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, {}, every=1) as checkpointer:
        for step in checkpointer.steps(5):
            step / (3 - step)
    assert steps_of(run) == [1, 2]


@pytest.fixture
def held(run):
    """A location whose shards are not written until the event is set."""
    go = threading.Event()
    yield scripted(run, lambda operation, key: operation == "write" and go.wait(60)), go
    go.set()


def test_a_snapshot_has_the_values_at_the_call(run, held, caplog):
    caplog.set_level(logging.INFO, "waypost")
    location, go = held
    model = mlp()
    state = {"model": model, "optim": torch.optim.Adam(model.parameters()), "list": [1], "array": np.zeros(2)}
    train(model, state["optim"])
    weights, metrics = whole(model.state_dict()), {"loss": torch.tensor(1.0)}
    with waypost.Checkpointer(location, state) as checkpointer:
        pending = checkpointer.save(1, metrics=metrics)
        train(model, state["optim"])
        state["list"].append(2)
        state["array"] += 1
        metrics["loss"] += 1
        assert not pending.done() and pending.size_bytes is None and "Saved" not in caplog.text and steps_of(run) == []
        go.set()
        checkpoint = pending.wait()
    assert_same(dict(checkpoint.read("model")), weights)
    assert checkpoint.read("optim/state/model/0.weight/step") == 1
    assert (checkpoint.read("list"), checkpoint.read("array").tolist(), checkpoint.metrics) == (
        [1],
        [0, 0],
        {"loss": 1.0},
    )
    assert pending.size_bytes == sum(path.stat().st_size for path in run.rglob("*.safetensors"))
    assert pending.done() and pending.stall_seconds > 0 and pending.write_seconds > 0
    assert caplog.text.count("Saved step 1") == 1


def test_a_load_right_after_a_save_sees_it(held):
    location, go = held
    with waypost.Checkpointer(location, {"n": 7}) as checkpointer:
        checkpointer.save(1)
        threading.Timer(0.1, go.set).start()
        assert waypost.load(location, state := {"n": 0}).step == 1 and state == {"n": 7}


def test_saving_the_step_just_saved_or_resumed_does_nothing(run):
    with waypost.Checkpointer(run, state := {"n": 1}) as checkpointer:
        assert checkpointer.save(0) is checkpointer.save(0)
    with waypost.Checkpointer(run, state) as checkpointer:
        assert checkpointer.resume() == 0
        state["n"] = 2
        assert checkpointer.save(0).wait().read("n") == 1
    assert len(list(run.glob("*/*.json"))) == 3


def test_the_state_is_read_anew_and_may_change_its_structure(run):
    sizes = [1000, 30_000_000, 0, 7]
    with waypost.Checkpointer(run, state := {}) as checkpointer:
        for step, size in enumerate(sizes):
            state.clear()
            state[f"t{step % 2}"] = torch.full((size,), step, dtype=torch.uint8 if step % 2 else torch.int64)
            assert_same(checkpointer.save(step).wait().read(f"t{step % 2}"), state[f"t{step % 2}"])


def test_the_staging_buffer_is_ready_before_the_first_save_and_is_reused(run):
    model = torch.nn.Linear(1000, 1000)
    optimizer = torch.optim.AdamW(model.parameters())
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=2) as checkpointer:
        memory = checkpointer._core._staging.memory
        buffer, generation = memory.map, memory.generation
        for _ in checkpointer.steps(6):
            train(model, optimizer, inputs=1000)
        assert memory.map is buffer and memory.generation == generation and 12e6 < len(buffer) < 15e6
    assert memory.map is None


def test_handles_hold_no_tensors(run):
    state = {"x": torch.ones(5)}
    alive = weakref.ref(state["x"])
    checkpointer = waypost.Checkpointer(run, state)
    handles = [checkpointer.save(1), waypost.save(run.with_name("other"), state)]
    state.clear()
    gc.collect()
    assert alive() is None and handles[0].wait().step == 1


def failing(run, is_down):
    def script(operation, key):
        if operation == "write" and is_down(int(key[5:13])):
            raise waypost.StorageError("the store is down")

    return scripted(run, script)


def test_a_failed_save_is_raised_once_by_whatever_comes_next(run):
    checkpointer = waypost.Checkpointer(failing(run, lambda step: step in (1, 3, 4)), {})
    checkpointer.save(1)
    with pytest.raises(waypost.StorageError, match="Step 1 was not saved"):
        checkpointer.save(2)
    checkpointer.save(3)
    with pytest.raises(waypost.StorageError, match="Step 3 was not saved.*Step 2 is intact"):
        checkpointer.wait()
    with pytest.raises(waypost.StorageError, match="Step 4 was not saved"), checkpointer:
        checkpointer.save(4)
    checkpointer.close()
    with pytest.raises(ValueError, match="closed"):
        checkpointer.save(5)
    assert steps_of(run) == [2]


def test_a_passing_outage_costs_saves_and_a_lasting_one_raises(run, caplog):
    job(failing(run, lambda step: step in (2, 3, 5, 6)), 8, every=1)
    assert steps_of(run) == [1, 4, 7, 8] and caplog.text.count("the store is down") == 4
    assert len(list(run.glob("step_*"))) == 4
    with pytest.raises(waypost.StorageError, match="Step 10 was not saved.*2 scheduled saves in a row"):
        job(failing(run, lambda step: True), 100, every=1, max_failed_saves=2)
    with pytest.raises(waypost.StorageError, match="Step 9 was not saved"):
        job(failing(run, lambda step: True), 9, every=1)


def test_resume_wants_every_item_and_load_only_those_given(run):
    waypost.save(run, {"a": 1, "b": {"t": torch.ones(1)}})
    assert waypost.load(run, {"a": 0}).extra == ()
    with pytest.raises(waypost.MismatchError, match=r"(?s)c is wanted.*b/t was saved"):
        waypost.Checkpointer(run, {"a": 0, "c": 0}).resume()
    waypost.Checkpointer(run, state := {"a": 0, "c": 0}, allow_missing=["c"], allow_extra=["b"]).resume()
    assert state == {"a": 1, "c": 0}


def test_save_leaves_the_global_rngs_out_and_alone(run):
    before = torch.get_rng_state()
    waypost.save(run, {})
    assert torch.equal(torch.get_rng_state(), before)
    first = torch.rand(1)
    waypost.Checkpointer(run, {}).resume()
    assert torch.rand(1) != first


def test_metrics_and_the_epoch_belong_to_their_step(run):
    with waypost.Checkpointer(run, state := {"epoch": 0}, every=2) as checkpointer:
        for state["epoch"] in checkpointer.steps(4):
            checkpointer.observe(loss=torch.tensor(0.5 * state["epoch"]))
            if state["epoch"] in (1, 4):
                checkpointer.observe(val=np.float32("inf"), note="ok")
    first, second = waypost.checkpoints(run)
    assert (first.epoch, first.world_size, first.metrics) == (2, 1, {"loss": 1.0})
    assert second.metrics == {"loss": 2.0, "val": float("inf"), "note": "ok"}


def test_a_checkpoint_reads_any_key(run):
    checkpoint = waypost.save(run, {"a": {"b": [1, {"c": 2}], "t": torch.ones(1)}, "n": 3})
    assert checkpoint.keys() == ["a/t", "n"] and checkpoint.read("a/b/1/c") == 2
    for key in ("b", "a/x", "a/t/0", ""):
        with pytest.raises(waypost.NotFoundError, match="has no key"):
            checkpoint.read(key)


def test_init_from_gives_an_empty_run_its_models_only(tmp_path):
    weights, _ = job(tmp_path / "base", 3)
    events, model = [], mlp(5)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}

    def start():
        with waypost.Checkpointer(tmp_path / "run", state, init_from=tmp_path / "base", on_restore=events.append) as c:
            done = c.resume()
            found = whole(model.state_dict())
            train(*state.values())
            c.save(done + 1)
        return found

    assert_same(start(), weights)
    trained = whole(model.state_dict())
    assert_same(start(), trained)
    assert [(event.reason, event.to_step, event.report.step) for event in events] == [("init", 0, 3), ("resume", 1, 1)]


@pytest.mark.parametrize("takes_state", [False, True])
def test_init_from_may_be_a_function(run, takes_state):
    state = {"n": 0}
    function = (
        (lambda given: given.update(n=given["n"] + 1)) if takes_state else (lambda: state.update(n=state["n"] + 1))
    )
    for _ in range(2):
        with waypost.Checkpointer(run, state, init_from=function) as checkpointer:
            list(checkpointer.steps(1))
    assert state == {"n": 1}


def test_what_on_restore_draws_does_not_change_a_resumed_job(run):
    def draw(*_):
        return torch.rand(()).item(), random.random(), np.random.rand()

    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(1)
    expected, drawn = draw(), []
    with waypost.Checkpointer(run, {}, on_restore=lambda _: drawn.append(draw())) as checkpointer:
        checkpointer.resume()
    assert drawn == [expected] and draw() == expected


def test_on_restore_is_told_of_a_fallback(run):
    job(run, 4, every=2)
    flip(next(run.glob("step_*4-*/model*")))
    job(run, 4, on_restore=(events := []).append)
    ((event),) = events
    assert (event.reason, event.from_step, event.to_step, len(event.report.damaged)) == ("fallback", 4, 2, 1)


class Precision(enum.Enum):
    HALF = 1


@dataclasses.dataclass
class Config:
    lr: float = 1e-3
    more: object = None


def test_the_config_is_readable_and_a_resume_logs_what_changed(run, caplog):
    more = argparse.Namespace(
        precision=Precision.HALF,
        data=Path("/data/größe"),
        dtype=torch.bfloat16,
        make=functools.partial(torch.optim.SGD, lr=np.float64(0.5)),
        betas=(0.9, float("nan")),
        thing=object(),
        hf_token="hf_abc",
        eos_token="no",
    )
    job(run, 1, config=Config(more=more))
    (checkpoint,) = waypost.checkpoints(run)
    text = (Path(checkpoint.url) / "config.yaml").read_text()
    expected = {
        "precision": "Precision.HALF",
        "data": "/data/größe",
        "dtype": "torch.bfloat16",
        "make": {"partial": "torch.optim.sgd.SGD", "args": [], "keywords": {"lr": 0.5}},
        "betas": [0.9, float("nan")],
        "thing": "<object object>",
        "hf_token": "(hidden)",
        "eos_token": "no",
    }
    assert repr(checkpoint.config) == repr(yaml.safe_load(text)) == repr({"lr": 0.001, "more": expected})
    job(run, 1, config=Config(more=more))
    assert "changed" not in caplog.text
    more.seed = 3
    job(run, 1, config=Config(0.1, more))
    assert "lr: 0.001 -> 0.1; more.seed: (unset) -> 3" in caplog.text
    flip(Path(checkpoint.url) / "config.yaml", 0)
    with pytest.raises(waypost.CorruptError, match=r"config\.yaml is damaged"):
        checkpoint.verify()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_data_loader_is_an_item(run, workers):
    def loader():
        return StatefulDataLoader(
            range(20), 2, shuffle=True, num_workers=workers, generator=torch.Generator().manual_seed(1)
        )

    saved, live = loader(), loader()
    batches = iter(saved)
    next(batches), next(batches)
    waypost.save(run, {"data": saved})
    waypost.load(run, {"data": live})
    assert_same(list(live), list(batches))


BAD_ARGUMENTS = [
    ({"every": 0}, "every"),
    ({"every": 1.5}, "every"),
    ({"every": "10"}, "every='10' is not a duration"),
    ({"every": "-1m"}, "every"),
    ({"every": timedelta(0)}, "longer than zero"),
    ({"every": 5, "mtbf": "1h"}, "mtbf"),
    ({"timeout": 600}, "timeout"),
    ({"keep": 3}, "keep must be a waypost.Keep"),
    ({"guard": True}, "guard"),
    ({"config": "lr=1"}, "config"),
    ({"stop_on": ["SIGKILL"]}, "SIGKILL"),
    ({"stop_on": "please"}, "stop_on"),
    ({"max_failed_saves": 0}, "max_failed_saves"),
    ({"on_restore": 1}, "on_restore"),
    ({"init_from": "elsewhere"}, "it has none"),
    ({"allow_missing": [1]}, "allow_missing"),
    ({"group": "world"}, "group"),
    ({"prefix_strategy": "hex"}, "prefix_strategy"),
    ({"location": ""}, "not a location"),
    ({"state": mlp()}, "state must be a dict"),
    ({"state": {1: 2}}, "strings as names"),
    ({"state": {"data": DataLoader([1])}}, "data is a DataLoader.*Batches"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_ARGUMENTS, ids=[message for _, message in BAD_ARGUMENTS])
def test_a_bad_argument_is_refused_at_construction(run, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        waypost.Checkpointer(**{"location": run, "state": {}, **arguments})


@pytest.mark.parametrize("step", [-1, 1.0, "1", True, None])
def test_a_bad_step_is_refused(run, step):
    with pytest.raises((TypeError, ValueError), match="step"):
        waypost.save(run, {}, step=step)


def test_the_handle_of_a_failed_save_does_not_keep_the_staging_buffer(run):
    def refuse(operation, key):
        if operation == "write":
            raise waypost.StorageError("The disk has gone.")

    with waypost.Checkpointer(scripted(run, refuse), {"t": torch.ones(4)}) as checkpointer:
        pending, buffer = checkpointer.save(1), weakref.ref(checkpointer._core._staging.memory.map)
        with pytest.raises(waypost.StorageError, match="The disk has gone"):
            pending.wait()
    gc.collect()
    assert buffer() is None and pending.done()
