"""The sharded folders of other programs are imported and loaded, with their steps and plain values."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from frameworks.jobs import jobs_from, require
from kit import assert_same, mlp

import waypost
from waypost import tools


@pytest.fixture(scope="module")
def job():
    require("accelerate", "lightning", "torchtitan")
    yield from jobs_from("frameworks.folder_jobs")


@pytest.mark.parametrize(
    ("writer", "optimizer", "key", "value"),
    [
        (("accelerate", 1), "optim", "custom_checkpoint_0/tokens", 7),
        (("accelerate", 2), "optim", "sched/last_epoch", 1),
        (("fabric",), "optim", "tokens", 7),
        (("lightning",), "optimizer_0", "sched/last_epoch", 1),
        (("torchtitan",), "optim", "train_state/ntokens_seen", 7),
    ],
    ids=["accelerate-fsdp1", "accelerate-fsdp2", "fabric", "lightning", "torchtitan"],
)
def test_a_folder_of_two_ranks_goes_into_one_process(job, tmp_path, run, writer, optimizer, key, value):
    folder = tmp_path / ("checkpoint-3" if writer[0] == "accelerate" else "saved")
    weights, moments = job(writer[0], folder, *writer[1:], world_size=2)
    assert tools.import_checkpoint(folder, run, rename={"state_dict": "model"} if "_" in optimizer else None).step == 3
    assert waypost.checkpoints(run)[0].read(key) == value
    for source in (folder, run):
        state = {"model": (model := mlp(1)), optimizer: torch.optim.AdamW(model.parameters(), lr=9.0)}
        assert waypost.load(source, state).step == 3
        assert_same(dict(model.state_dict()), weights)
        for name, parameter in model.named_parameters():
            assert_same(dict(sorted(state[optimizer].state[parameter].items())), dict(sorted(moments[name].items())))
        assert state[optimizer].param_groups[0]["lr"] <= 0.01


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_values_that_need_the_scripts_classes_are_named_as_left_out(tmp_path, run):
    dcp.save({"model": mlp().state_dict()}, checkpoint_id=(folder := tmp_path / "saved"))
    torch.save({"step": 7, "kind": pytest.approx(1)}, folder / "meta.pt")
    imported = tools.import_checkpoint(folder, run)
    assert imported.items == ["model"] and "Not imported: meta.pt" in imported.notes[0]
