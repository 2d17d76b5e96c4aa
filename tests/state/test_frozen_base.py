"""An adapter is refused on another base or with another scaling, and taken on its own base in any form."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from kit import assert_same, caught
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost import tools


class Adapted(nn.Module):
    def __init__(self, seed=0, scaling=2.0, rows=9):
        super().__init__()
        torch.manual_seed(seed)
        self.base, self.up, self.scaling = nn.Linear(64, rows).requires_grad_(False), nn.Linear(64, 3), scaling


def resume(run, model, total=2, update=lambda: None, **options):
    with waypost.Checkpointer(run, {"model": waypost.Trainable(model)}, **options) as checkpointer:
        return [update() or step for step in checkpointer.steps(total)]


def with_one_element_changed():
    model = Adapted()
    model.base.weight[4, 7] += 0.001
    return model


def with_a_layer_more():
    model = Adapted()
    model.more = nn.Linear(2, 2).requires_grad_(False)
    return model


def with_a_bias_less():
    model = Adapted()
    model.base.bias = None
    return model


OTHERS = [
    lambda: Adapted(seed=1),
    lambda: Adapted(rows=8),
    with_one_element_changed,
    with_a_layer_more,
    with_a_bias_less,
]


@pytest.mark.parametrize("other", OTHERS)
def test_another_base_is_refused_unless_it_is_meant(run, other):
    resume(run, Adapted())
    before = (model := other()).up.weight.data.fill_(1).clone()
    with pytest.raises(waypost.MismatchError, match=r'another frozen base.*allow_missing="model/\(base\)"'):
        resume(run, model, 3)
    assert_same(model.up.weight.data, before)
    assert resume(run, other(), 3, allow_missing="model/(base)") == [3]
    assert resume(run, other(), 4) == [4]


def test_a_changed_row_of_a_large_table_is_noticed(run):
    resume(run, model := Adapted(rows=20_000))
    model.base.weight[12_345] = 0
    with pytest.raises(waypost.MismatchError, match=r"model/base\.weight differs"):
        waypost.load(run, {"model": waypost.Trainable(model)})


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_a_base_is_recognised_in_another_dtype(run, dtypes):
    def build(dtype, seed=0):
        model = Adapted(seed)
        model.base.to(dtype)
        return model

    resume(run, build(dtypes[0]))
    assert caught(resume, run, build(dtypes[1], seed=1), 3)[0] == "MismatchError"
    assert resume(run, build(dtypes[1]), 3) == [3]


def test_a_base_is_recognised_in_another_layout_and_one_ranks_shard_refuses_for_all(run):
    def sharded(rank, total):
        mesh = init_device_mesh("cpu", (2,))
        kind, _ = (
            caught(resume, run, fully_shard(with_one_element_changed(), mesh=mesh), total) if total > 3 else (0, 0)
        )
        assert total <= 3 or kind == "MismatchError"
        assert caught(resume, run, fully_shard(Adapted(seed=1), mesh=mesh), total)[0] == "MismatchError"
        return resume(run, fully_shard(Adapted(), mesh=mesh), total)

    resume(run, Adapted())
    assert run_ranks(2, lambda rank: sharded(rank, 3) + sharded(rank, 4)) == [[3, 4]] * 2
    assert caught(resume, run, with_one_element_changed(), 5)[0] == "MismatchError"
    assert resume(run, Adapted(), 5) == [5]


def test_a_base_that_training_merged_into_is_another(run):
    model = Adapted()
    resume(run, model, 2, lambda: model.base.weight.data.add_(0.5) is None, every=1)
    assert caught(resume, run, Adapted(), 3)[0] == "MismatchError"
    assert resume(run, model, 3) == [3]


def test_another_scaling_is_refused_and_one_that_training_changed_comes_back(run):
    model = Adapted()
    resume(run, model, 2, lambda: setattr(model, "scaling", model.scaling + 1))
    with pytest.raises(waypost.MismatchError, match=r"model/scaling is 8\.0, but was 2\.0"):
        resume(run, Adapted(scaling=8.0))
    resume(run, model := Adapted())
    assert model.scaling == 4.0


def test_an_average_keeps_its_base(run):
    resume(run, Adapted(), every=1)
    tools.average(run, run.with_name("mean"), last=2)
    waypost.load(run.with_name("mean"), {"model": waypost.Trainable(Adapted())})
    assert caught(waypost.load, run.with_name("mean"), {"model": waypost.Trainable(Adapted(1))})[0] == "MismatchError"


def featured(base=1.0):
    """As the script that wrote the fixture constructed it."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].requires_grad_(False).weight.fill_(base)
    model[0].bias.zero_()
    model.register_buffer("counts", torch.zeros(2), persistent=False)
    return model


def test_a_stored_base_and_structure_open_and_go_on(tmp_path):
    """Training froze the second layer, gave the third its weight's memory, and counted to 3."""
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "structure-1", tmp_path / "run")
    (stored,) = waypost.checkpoints(run)
    assert {"base", "metadata", "structure"} <= set(
        json.loads(Path(stored.url, "checkpoint.json").read_text())["requires"]
    )
    assert stored.read("model")._metadata["3"] == {"version": 2}
    assert caught(resume, run, featured(base=2.0))[0] == "MismatchError"
    assert resume(run, model := featured()) == [2]
    assert model.counts.tolist() == [3, 3] and not model[1].bias.requires_grad
    assert model[2].weight.data_ptr() == model[1].weight.data_ptr()
