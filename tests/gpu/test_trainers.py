"""The Transformers and Lightning trainers on GPUs, with fused AdamW and mixed precision."""

import pytest
import safetensors.torch
import torch
from frameworks.jobs import assert_killed_saving, jobs_from, require
from kit import bits

import waypost
from waypost import tools

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "lightning")
    yield from jobs_from("gpu.trainer_jobs")


def assert_ends_alike(resumed, stock, precision, *, starts=(4,)):
    for rank, (ours, theirs) in enumerate(zip(resumed, stock, strict=True)):
        assert theirs["end"]["is_fused"] and bool(theirs["end"]["scaler"]) == (precision == "fp16")
        assert theirs["end"]["updates"] > 8, "the scaler has skipped all steps before the save"
        assert theirs["steps"] == list(range(12)) and ours["steps"] in [list(range(start, 12)) for start in starts]
        assert ours["end"] == theirs["end"]
        assert rank in ours["contexts"] and ours["contexts"] == theirs["contexts"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_trainer_on_one_gpu_that_is_killed_during_a_save_ends_as_the_stock_one(job, tmp_path, framework, precision):
    stock, run = job("run", framework, tmp_path / "stock", precision, ours=False), tmp_path / "run"
    assert_killed_saving(job("run", framework, run, precision, die_saving=8, may_die=True), run, 8)
    assert_ends_alike(job("run", framework, run, precision), stock, precision)


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_trainer_goes_on_from_a_snapshot_of_its_gpu(job, tmp_path, ram, framework):
    stock, run = job("run", framework, tmp_path / "stock", "fp16", ours=False), tmp_path / "run"
    assert job("run", framework, run, "fp16", tier=ram, stop_at=7)[0]["end"] is None
    assert_ends_alike(job("run", framework, run, "fp16", tier=ram), stock, "fp16", starts=(5, 6, 7))


@pytest.mark.parametrize(
    ("framework", "precision", "layout"),
    [
        ("transformers", "fp16", {"world_size": 2}),
        ("transformers", "bf16", {"world_size": 2, "sharded": True}),
        ("lightning", "fp16", {"world_size": 2}),
        ("lightning", "bf16", {"world_size": 2, "sharded": True}),
    ],
    ids=["transformers-ddp", "transformers-fsdp2", "lightning-ddp", "lightning-fsdp2"],
)
def test_a_trainer_on_two_gpus_that_is_stopped_ends_as_the_stock_one(job, tmp_path, framework, precision, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    stock, run = job("run", framework, tmp_path / "stock", precision, ours=False, **layout), tmp_path / "run"
    assert stock[0]["end"]["is_sharded"] == ("sharded" in layout)
    for rank, stopped in enumerate(job("run", framework, run, precision, stop_at=7, **layout)):
        assert (stopped["steps"], stopped["end"]) == (list(range(7)), None)
        assert stopped["contexts"] == stock[rank]["contexts"]
    assert_ends_alike(job("run", framework, run, precision, **layout), stock, precision)


@pytest.mark.parametrize(
    ("framework", "precision", "sharded"),
    [
        ("transformers", "bf16", "flat"),
        ("lightning", "bf16", "orig"),
        ("accelerate", "fp16", "flat"),
        ("accelerate", "bf16", "orig"),
    ],
)
def test_fsdp1_goes_on_from_a_snapshot_and_from_a_killed_save(job, tmp_path, ram, framework, precision, sharded):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layout, run = {"world_size": 2, "sharded": sharded}, tmp_path / "run"
    layout |= {"accumulation": 2} if framework == "lightning" else {}
    stock = job("run", framework, tmp_path / "stock", precision, ours=False, **layout)
    assert stock[0]["end"]["is_sharded"]
    assert_killed_saving(job("run", framework, run, precision, die_saving=8, may_die=True, **layout), run, 8)
    stopped = job("run", framework, run, precision, tier=ram, stop_at=7, **layout)
    assert [(each["steps"][0], each["end"]) for each in stopped] == [(4, None)] * 2
    for ours, theirs in zip(job("run", framework, run, precision, tier=ram, **layout), stock, strict=True):
        assert ours["steps"][0] in (5, 6, 7) and ours["end"] == theirs["end"]


def test_lightning_goes_from_ddp_through_fsdp1_and_back(job, tmp_path, run):
    """Step 4 is saved under DDP, step 8 with the original parameters, and step 12 with flat ones."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job("run", "lightning", tmp_path / "ddp", "bf16", world_size=2)
    for sharded, stop_at, start in ((False, 5, 0), ("orig", 9, 4), ("flat", None, 8), (False, None, None)):
        result = job("run", "lightning", run, "bf16", world_size=2, sharded=sharded, stop_at=stop_at)[0]
        assert result["steps"][:1] == [start] * (start is not None)
    (saved, unbroken) = (waypost.checkpoints(each)[-1] for each in (run, tmp_path / "ddp"))
    torch.testing.assert_close(dict(saved.read("model")), dict(unbroken.read("model")), rtol=0, atol=0.02)
    moments = [bits(each["exp_avg"]) for each in saved.read("optim/0")["state"].values()]
    assert [each["exp_avg"] for each in result["end"]["moments"]] == moments


def test_the_transformers_trainer_exports_what_fsdp1_trained(job, tmp_path, run):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job("run", "transformers", run, "bf16", world_size=2, sharded="orig")
    tools.export(run, tmp_path / "out", only="model")
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert weights["transformer.wte.weight"].shape == (32, 16) and "lm_head.weight" not in weights
    assert "GPT2LMHeadModel" in (tmp_path / "out/config.json").read_text()
