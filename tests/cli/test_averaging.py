"""`waypost average`."""

from collections import OrderedDict

import pytest
import torch
from command import command, fill, shard_of, sharded, steps_of
from kit import assert_same, flip, mlp
from ranks import run_ranks
from torch import nn

import waypost
from waypost import tools
from waypost.loading import slabs


def model_of(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(9, 4), head=nn.Linear(4, 9), norm=nn.BatchNorm1d(3)))
    model.head.weight = model.embed.weight
    model.norm.num_batches_tracked.fill_(seed)
    model.norm.running_mean.normal_()
    return model.to(dtype)


def mean_of(seeds, shares, dtype=torch.float32):
    states = [model_of(seed, dtype).state_dict() for seed in seeds]
    return {
        name: (sum(share * state[name].float() for state, share in zip(states, shares, strict=True)) / sum(shares)).to(
            dtype
        )
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }


def loaded(run, dtype=torch.float32, **options):
    waypost.load(run, {"model": (model := model_of(0, dtype))}, **options)
    return dict(model.state_dict())


def test_the_mean_is_summed_in_float32_with_the_last_ones_integers(run, tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 16)
    for seed in range(1, 8):
        waypost.save(
            run, {"model": model_of(seed, torch.bfloat16), "other": torch.ones(2)}, step=seed, config={"n": seed}
        )
    said = command("average", f"{run}@6", tmp_path / "mean", "--last", 5, "--json").json
    assert (said["step"], said["items"], said["weights"]) == (6, ["model"], [0.2] * 5)
    assert_same(loaded(tmp_path / "mean", torch.bfloat16), mean_of(range(2, 7), [1] * 5, torch.bfloat16))
    assert tools.show(tmp_path / "mean", keys="model/head.weight").tensors[0].tied_to == "model/embed.weight"
    assert waypost.checkpoints(tmp_path / "mean")[0].config == {"n": 6}


def test_sources_of_any_layout_are_weighted(run, tmp_path):
    run_ranks(2, lambda rank: waypost.save(run, {"model": sharded(model_of(1))}).step)
    waypost.save(tmp_path / "plain", {"model": model_of(2).state_dict()})
    command("average", run, tmp_path / "plain", tmp_path / "mean", "--weight", 1, "--weight", 4, "--step", 9)
    assert_same(loaded(f"{tmp_path}/mean@9"), mean_of([1, 2], [1, 4]))


def test_a_run_in_a_bucket_is_averaged_and_forked(moto, no_cloud):
    url, mean, fork, options = *(moto.new_url() for _ in range(3)), {"storage_options": moto.options()}
    for seed in (1, 2):
        waypost.save(url, {"model": model_of(seed)}, step=seed, **options)
    tools.average(url, mean, last=2, **options)
    state = {"model": model_of(0)}
    with waypost.Checkpointer(fork, state, init_from=waypost.Fork(f"{mean}@2"), **options) as checkpointer:
        assert checkpointer.resume() == 2
    assert_same(dict(state["model"].state_dict()), mean_of([1, 2], [1, 1]))


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("run out", 2, "--last N"),
        ("run out --last 4", 3, "Its steps are: 10, 20, 30"),
        ("run run --last 2", 2, "Average into a new run"),
        ("run@10 run@20 out --weight 1", 2, "2 checkpoints and 1 weights"),
        ("run@10 run@20 out --weight -1 --weight 1", 2, "not negative"),
        ("run@10 wide out", 2, "model/0.bias is (7,) and (8,)"),
        ("run@10 bare out", 2, "holds no model"),
        ("run@10 run@30 out", 1, "model.shard_000"),
    ],
)
def test_what_has_no_mean_is_named_and_leaves_no_checkpoint(tmp_path, monkeypatch, words, code, said):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "run")
    flip(shard_of(tmp_path / "run", 30))
    waypost.save("wide", {"model": mlp(width=8)})
    waypost.save("bare", {"count": 1})
    assert said in command("average", *words.split(), code=code).err
    assert steps_of("run") == [10, 20, 30] and not list(tmp_path.glob("out/step*"))
