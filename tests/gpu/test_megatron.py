"""Megatron-Core's chunks, optimizers and scheduler go into the state as they are."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from frameworks.jobs import APART, assert_killed_saving, jobs_from, require
from kit import assert_same

import waypost
from waypost.format import sealed

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def job():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    require(APART / "megatron")
    for run in jobs_from("gpu.megatron_jobs", str(APART)):
        yield lambda *args, run=run, **options: run(*args, world_size=2, **options)


def test_a_job_that_is_killed_during_a_save_ends_as_the_unbroken_one(job, run):
    layout = "bf16 overlap dropout frozen"
    assert_killed_saving(job("killed_saving", run, layout, may_die=True), run, 4)
    job("resumes_to_the_bit", run, layout, is_begun=True)


@pytest.mark.parametrize("layout", ["tp2 fp16 whole dropout", "pp2 vp2 deep bf16 dropout", "ep2 moe dropout"])
def test_it_resumes_to_the_bit(job, run, layout):
    scale = job("resumes_to_the_bit", run, layout)
    assert (scale > 2**10) == ("fp16" in layout), "the loss scale has grown"


def stored(run):
    checkpoint = waypost.checkpoints(run)[-1]
    states = checkpoint.read("optim")["state"]
    return dict(sorted(checkpoint.read("model").items())), {n: dict(sorted(states[n].items())) for n in sorted(states)}


@pytest.mark.parametrize(
    "layouts",
    [
        ("tp2", "", "pp2", "whole"),
        ("ep2 moe", "moe"),
        ("bf16 deep overlap", "bf16 deep pp2 vp2", "bf16 deep tp2 whole"),
    ],
    ids=["tensor", "expert", "masters"],
)
def test_it_goes_on_under_another_parallelism(job, tmp_path, layouts):
    expected, *others = job("goes_on_in", tmp_path, *layouts)
    for layout, losses in zip(layouts[1:], others, strict=True):
        assert losses == pytest.approx(expected, rel=5e-3 if "bf16" in layout else 1e-4), layout
        assert_same(stored(tmp_path / layout), stored(tmp_path / "first"), layout)


def test_a_vocabulary_may_be_padded_otherwise(job, tmp_path):
    job("goes_on_in", tmp_path, "", "tp2 padded")
    name = "embedding.word_embeddings.weight"
    (weights, states), (padded, padded_states) = stored(tmp_path / "first"), stored(tmp_path / "tp2 padded")
    for before, after in (
        (weights[name], padded[name]),
        *((each[f"model/{name}"]["exp_avg"] for each in (states, padded_states)),),
    ):
        assert_same(after, torch.cat([before, torch.zeros(16, 16)]))


def test_streams_that_the_script_seeds_alike_stay_alike_in_another_layout(job, run):
    (seeded, resumed), (other_seeded, other_resumed) = job("streams_in_another_layout", run)
    alike = {name for name in seeded if seeded[name] == other_seeded[name]}
    assert "" in alike and "model-parallel-rng" not in alike
    assert {name for name in seeded if resumed[name] == other_resumed[name]} == alike
    assert all(resumed[name] != seeded[name] for name in seeded), "a stream repeats the start of training"


def test_a_load_takes_a_running_job_back_and_loaded_weights_outlast_the_next_step(job, run):
    expected, from_weights = job("goes_back_and_takes_weights", run)
    assert from_weights[0] == expected[0] and from_weights[1] == pytest.approx(expected[1], rel=0.02)


@pytest.mark.parametrize(
    ("first", "other", "metadata"),
    [
        ("tp2 bf16 whole", "tp2 bf16", {}),
        ("pp2 fp16 whole", "pp2 fp16 whole", {"singleton_local_shards": True}),
        ("", "tp2", {"distrib_optim_sharding_type": "fully_reshardable"}),
        ("bf16", "bf16", {"distrib_optim_sharding_type": "dp_reshardable"}),
    ],
    ids=["masters", "singletons", "distributed", "buckets"],
)
def test_a_torch_dist_folder_loads_into_a_live_job(job, tmp_path, first, other, metadata):
    step, expected, losses = job("loads_torch_dist", tmp_path, first, other, metadata)
    assert step == 2 and losses == (expected if "16" in first else pytest.approx(expected, rel=1e-4))


def test_a_rollback_ends_as_the_unbroken_job(job, run, ram):
    assert job("rolls_back", run, ram).count(3) == 2


def test_extra_states_go_with_their_layers(job, run):
    assert job("extra_states", run) == {1: [1], 2: [2, 2]}


def test_step_counts_pass_between_torchs_optimizer_and_a_fused_one(job, tmp_path):
    assert job("counts_in_groups", tmp_path) == ({1}, {"exp_avg", "exp_avg_sq"}, {1})


def test_only_what_trains_is_saved_and_another_base_is_refused(job, run):
    assert "another frozen base" in job("saves_what_trains", run)
    names = waypost.checkpoints(run)[0].read("model")
    assert [name.split(".")[2] for name in names if name.endswith("linear_fc2.weight")] == ["1"]


def test_a_model_that_was_saved_under_its_own_names_still_loads(job, run):
    job("loads_a_plain_state_dict", run)


def test_what_cannot_be_saved_is_refused_by_name(job, run):
    alone, precise, sharded = job("refusals", run)
    assert alone[0] == precise[0] == sharded[0] == "UnsavableError" and "DTensor weights" in sharded[1]
    assert "Put all the model chunks" in alone[1] and "use_precision_aware_optimizer" in precise[1]


def test_the_example_goes_on_under_another_parallelism(job, run):
    assert job("example", run, "--steps=2", "--tensor-parallel=2") == 2
    assert job("example", run, "--steps=3", "--pipeline-parallel=2") == 3
    assert waypost.checkpoints(run)[-1].read("optim/state/model/output_layer.weight/step") == 3


def test_a_stored_run_resumes_and_an_earlier_release_refuses_it(job, tmp_path, monkeypatch):
    """Two tensor-parallel ranks made two updates, with master weights and dropout."""
    fixture = Path(__file__).parents[1] / "fixtures/megatron-1"
    losses = job("job", shutil.copytree(fixture, tmp_path / "run"), "tp2 bf16 dropout", 3, seed=2)[0]
    if "EMU_HOME" in os.environ:  # A real GPU draws other numbers than the stand-in, which made the fixture.
        assert losses == pytest.approx(job("unbroken", "tp2 bf16 dropout", 3)[0][2:], rel=1e-3)
    assert waypost.checkpoints(tmp_path / "run")[-1].read("sched/num_steps") == 4
    monkeypatch.setattr(sealed, "FEATURES", sealed.FEATURES - {"megatron"})
    with pytest.raises(waypost.CheckpointError, match="newer Waypost"):
        waypost.checkpoints(fixture)
