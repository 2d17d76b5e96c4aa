"""A job resumes from finite weights whenever it has some."""

import math

import pytest
import torch
from command import command, steps_of
from hurry import die, settle, snapshot_every_step, snapshots_in, ten_minutes_pass
from kit import mlp
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost


def model_with(mask=None, dtype=torch.float32):
    model, constant = mlp().to(dtype), torch.full((3, 3), -math.inf).triu(1)
    if mask == "buffer":
        model.register_buffer("mask", constant)
    elif mask:
        model.mask = nn.Parameter(constant, requires_grad=mask == "trained")
    return model


def fail_after(run, last, model, *, spoilt_at=None, value=math.nan, is_timed=False, **options):
    """Train up to step `last` and raise. Returns the step that was resumed."""
    with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, {"model": model}, **options) as checkpointer:
        resumed = checkpointer.resume()
        for step in checkpointer.steps(99):
            (ten_minutes_pass if is_timed else settle)(checkpointer)
            1 / (last + 1 - step)
            if step == spoilt_at:
                model[3].weight.data[0, -1] = value
    return resumed


def resumed(run, model, **options):
    with waypost.Checkpointer(run, {"model": model}, **options) as checkpointer:
        step = checkpointer.resume()
    assert model[3].weight.isfinite().all()
    return step


@pytest.mark.parametrize(
    ("mask", "dtype", "value"),
    [(None, torch.bfloat16, math.nan), (None, torch.float16, math.inf), ("frozen", torch.float64, -math.inf)],
)
def test_the_last_finite_snapshot_stays(run, ram, monkeypatch, mask, dtype, value):
    snapshot_every_step(ram, monkeypatch)
    fail_after(run, 8, model_with(mask, dtype), spoilt_at=4, value=value)
    assert snapshots_in(ram)[-1] == 3 == resumed(run, model_with(mask, dtype))


@pytest.mark.parametrize("has_a_tier", [False, True])
def test_a_nan_in_the_first_step_is_not_resumed(run, ram, monkeypatch, has_a_tier):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    fail_after(run, 3, model_with(), spoilt_at=1)
    assert resumed(run, model_with()) == 0


def test_a_lone_process_does_not_save_a_nan_as_it_fails(run, monkeypatch, caplog):
    snapshot_every_step(patch=monkeypatch)
    fail_after(run, 7, model_with(), spoilt_at=6, every=5)
    assert steps_of(run) == [5] and "Step 7 was not saved, since model/3.weight holds NaN" in caplog.text


def test_a_nan_in_the_shard_of_one_rank_keeps_the_last_finite_snapshot_on_all(run, ram):
    def work(rank):
        snapshot_every_step(ram)
        model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
        with waypost.Checkpointer(run, {"model": model}) as checkpointer:
            if step := checkpointer.resume():
                return step, bool(model[0].weight.full_tensor().isfinite().all())
            for step in checkpointer.steps(9):
                settle(checkpointer)
                if (step, rank) == (4, 1):
                    model[0].weight.data.to_local()[0, 0] = math.nan
                if step == 8:
                    die()
        return None

    assert [each.code for each in run_ranks(2, work, may_die=True)] == [-9, -9]
    assert run_ranks(2, work) == [(3, True)] * 2


@pytest.mark.parametrize("mask", [None, "buffer", "frozen"])
@pytest.mark.parametrize("options", [{"every": 1}, {"every": 1, "keep": waypost.Keep(last=1)}, {"is_timed": True}])
def test_checkpoints_with_a_nan_are_passed_over_and_displace_no_finite_one(run, caplog, mask, options):
    fail_after(run, 7, model_with(mask), spoilt_at=3, **options)
    assert steps_of(run)[-1] == 7 and resumed(run, model_with(mask)) == 2
    assert "step 7 hold NaN or infinity, so the job goes back to step 2" in caplog.text


def test_a_step_with_a_nan_can_still_be_resumed_by_name(run):
    fail_after(run, 3, model_with(), spoilt_at=3, every=1)
    with waypost.Checkpointer(run, {"model": (model := model_with())}) as checkpointer:
        assert checkpointer.resume(step=3) == 3 and model[3].weight.isnan().any()


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize("mask", ["buffer", "frozen", "trained"])
def test_a_constant_infinity_costs_a_sound_model_no_step(run, ram, monkeypatch, mask, has_a_tier):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    assert [fail_after(run, last, model_with(mask), every=4) for last in (3, 6, 7, 9)] == [0, 3, 6, 7]


def test_list_and_status_show_weights_that_are_not_finite(run):
    fail_after(run, 1, model_with("buffer"), every=1)
    assert "finite" not in command("status", run).out
    fail_after(run, 2, model_with("buffer"), spoilt_at=2, every=1)
    listed = command("list", run)
    assert listed.row(1)[-1] == "ok" and listed.row(2)[-2:] == ["not", "finite"]
    assert "step 2 are not finite" in command("status", run).out
    assert command("status", run, "--json").json["is_finite"] is False


@pytest.mark.parametrize("has_a_tier", [False, True])
def test_weights_that_are_in_no_module_count_too(run, ram, monkeypatch, has_a_tier):
    def start():
        weights = nn.Parameter(torch.ones(4, 4))
        return weights, waypost.Checkpointer(run, {"w": weights, "optim": torch.optim.SGD([weights], 0.1)}, every=2)

    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    weights, checkpointer = start()
    with pytest.raises(ZeroDivisionError), checkpointer:
        for step in checkpointer.steps(9):
            settle(checkpointer)
            1 / (4 - step)
            weights.data *= math.nan if step == 3 else 1
    with start()[1] as checkpointer:
        assert checkpointer.resume() == 2
