import pytest
from frameworks.jobs import assert_killed_saving, jobs_from, require
from kit import assert_same

from waypost import tools


@pytest.fixture(scope="module")
def job():
    require("deepspeed", "transformers")
    yield from jobs_from("frameworks.deepspeed_jobs")


@pytest.mark.parametrize(("stage", "precision", "size"), [(1, "bf16", 2), (2, "fp16", 3), (3, "fp16", 2), (3, None, 3)])
def test_zero_resumes_exactly_and_loads_into_any_layout(job, tmp_path, run, stage, precision, size):
    unbroken = job("train", tmp_path / "unbroken", stage, precision, 12, own_folder=tmp_path / "own", world_size=size)
    assert precision != "fp16" or unbroken["progress"][1] > 0  # The loss scaler has been at work.
    assert_killed_saving(job("train", run, stage, precision, 12, die=12, may_die=True, world_size=size), run, 12)
    assert_same(job("train", run, stage, precision, 12, world_size=size), unbroken)
    tools.import_checkpoint(tmp_path / "own", imported := tmp_path / "imported")
    for source, ranks in ((run, 5 - size), (imported, 2)):
        assert_same(job("train", source, stage % 3 + 1, precision, 12, world_size=ranks), unbroken)
    del unbroken["progress"]
    assert_same(job("load_without_deepspeed", run, size == 3, world_size=size - 1), unbroken)
    if precision is None:
        assert_same(job("through_fsdp1", run, tmp_path / "fsdp1", world_size=2), unbroken)


def test_a_save_in_the_middle_of_an_accumulation_is_refused(job, run):
    kind, text = job("save_in_an_accumulation", run, world_size=2)
    assert kind == "UnsavableError" and "accumulation" in text


@pytest.mark.parametrize(("stage", "lora"), [(2, True), (3, False)])
def test_the_transformers_trainer_resumes_exactly_under_zero(job, tmp_path, run, stage, lora):
    options = {"world_size": 2, "lora": lora}
    unbroken = job("under_the_trainer", tmp_path / "own", stage, ours=False, **options)
    assert_killed_saving(job("under_the_trainer", run, stage, die=8, may_die=True, **options), run, 8)
    resumed = job("under_the_trainer", run, stage, resume=True, **options)
    assert resumed["seen"][0] == 4
    assert_same([resumed[name] for name in ("losses", "weights")], [unbroken[name] for name in ("losses", "weights")])


@pytest.mark.parametrize(("precision", "fused"), [(None, False), ("bf16", False), ("fp16", False), ("fp16", True)])
def test_an_engine_without_zero_resumes_exactly_and_goes_on_under_zero(job, tmp_path, precision, fused):
    job("without_zero", tmp_path, precision, fused, world_size=2)


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (1, None), (2, "fp16"), (3, "bf16")])
def test_loaded_weights_outlast_the_next_step(job, tmp_path, stage, precision):
    job("loaded_weights_last", tmp_path, stage, precision, world_size=2)


def test_an_engine_that_was_saved_as_a_module_goes_on(job, run):
    job("saved_as_a_module", run, world_size=2)


def test_an_engine_whose_optimizer_would_be_lost_is_refused(job, run):
    kind, text = job("inside_a_dict", run, world_size=2)
    assert kind == "UnsavableError" and "models/actor is a DeepSpeed engine" in text


@pytest.mark.parametrize(("stage", "accumulation"), [(2, 4), (3, 1)])
def test_lightnings_strategy_resumes_exactly(job, tmp_path, run, stage, accumulation):
    """Six batches in an epoch, so four to an update leave DeepSpeed in the middle of one at the epoch's end."""
    require("lightning")
    options = {"world_size": 2, "accumulate_grad_batches": accumulation, "max_epochs": 9 if accumulation > 1 else 2}
    stock = job("under_lightning", tmp_path / "stock", None, stage, **options)
    killed = job("under_lightning", tmp_path, run, stage, die={"step": 8}, may_die=True, **options)
    assert_killed_saving(killed, run, 8)
    resumed = job("under_lightning", tmp_path, run, stage, ckpt_path="last", **options)
    assert 4 <= resumed["seen"][0] < 8
    assert_same([resumed["weights"], resumed["moments"]], [stock["weights"], stock["moments"]])
    imported = tools.import_checkpoint(tmp_path / "stock/names/last.ckpt", tmp_path / "imported")
    assert imported.format == "deepspeed" and imported.items == ["model", "optim"]


def test_the_error_for_a_folder_without_zero_names_a_file_that_loads(job, tmp_path):
    assert job("from_its_own_folder_without_zero", tmp_path, world_size=2).endswith(": mp_rank_00_model_states.pt.")
