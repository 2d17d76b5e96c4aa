import pytest
import torch
from kit import Box, assert_same, mlp, train, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import waypost


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.module = mlp(seed)  # A child that only has a wrapper's name.
        self.norm = nn.BatchNorm1d(1)

    def forward(self, x):
        return self.norm(self.module(x))


def wrapped(model):
    model.module[0] = torch.compile(checkpoint_wrapper(model.module[0]), backend="eager")
    model.module = checkpoint_wrapper(torch.compile(model.module, backend="eager"))
    return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")


def test_keys_are_the_same_wrapped_or_not(tmp_path):
    def work(rank):
        plain = Net(0)
        optimizer = torch.optim.Adam(plain.parameters())
        train(plain, optimizer)
        first = waypost.save(tmp_path / "plain", {"model": plain, "optim": optimizer})
        model = wrapped(Net(1))
        state = {"model": model, "optim": torch.optim.Adam(model.parameters())}
        waypost.load(first, state)
        second = waypost.save(tmp_path / "wrapped", state)
        assert second.keys() == first.keys() and "model/module.0.weight" in first.keys()  # noqa: SIM118
        assert_same(second.read("model"), plain.state_dict())
        assert_same(second.read("optim"), first.read("optim"))

    run_ranks(1, work)


def tied(seed, tie=True):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(500, 64), "head": nn.Linear(64, 500, bias=False)})
    if tie:
        model.head.weight = model.embed.weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(run):
    saved, live, untied = tied(0), tied(1), tied(2, tie=False)
    checkpoint = waypost.save(run, {"model": saved})
    (shard,) = run.rglob("*.safetensors")
    assert shard.stat().st_size < 1.1 * saved.embed.weight.nbytes
    waypost.load(run, {"model": live})
    waypost.load(run, {"model": untied})
    assert live.head.weight is live.embed.weight
    for model in (live, untied):
        assert_same(model.state_dict(), saved.state_dict())
    read = checkpoint.read("model")
    assert read["head.weight"].data_ptr() == read["embed.weight"].data_ptr()


def test_weights_saved_apart_load_into_a_tie_only_if_equal(run):
    saved = tied(0, tie=False)
    waypost.save(run, {"model": saved})
    with pytest.raises(waypost.MismatchError, match=r"head\.weight is tied to model/embed\.weight"):
        waypost.load(run, {"model": tied(1)})
    saved.head.weight.data.copy_(saved.embed.weight)
    waypost.save(run, {"model": saved}, step=1)
    waypost.load(run, {"model": (live := tied(1))})
    assert_same(live.state_dict(), saved.state_dict())


class Remembering(nn.Linear):
    memory = None

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


@pytest.mark.parametrize("memory", [{"seen": [torch.ones(3), 2]}, torch.arange(5), "text"])
@pytest.mark.parametrize("at_first", [None, torch.zeros(1), {"seen": []}])
def test_extra_state_comes_back_as_saved(run, memory, at_first):
    saved, live = Remembering(2, 2), Remembering(2, 2)
    saved.memory, live.memory = memory, at_first
    waypost.save(run, {"model": saved})
    waypost.load(run, {"model": live})
    assert_same(live.memory, memory)


def test_a_hook_that_hands_out_copies_still_loads(run):
    def copies(module, state, prefix, _):
        state.update({name: tensor.clone() for name, tensor in state.items()})

    live = mlp(1)
    live.register_state_dict_post_hook(copies)
    waypost.save(run, {"model": mlp(0)})
    waypost.load(run, {"model": live})
    assert_same(live.state_dict(), mlp(0).state_dict())


def test_a_module_its_state_dict_and_a_wrapper_stand_in_for_each_other(tmp_path):
    forms = [lambda m: m, lambda m: m.state_dict(), lambda m: Box(m.state_dict())]
    for number, saved_as in enumerate(forms):
        waypost.save(tmp_path / str(number), {"model": saved_as(mlp(0))})
        for loaded_as in forms:
            waypost.load(tmp_path / str(number), {"model": loaded_as(live := mlp(1))})
            assert_same(live.state_dict(), mlp(0).state_dict())


def test_every_mismatch_is_listed_before_anything_is_overwritten(run):
    waypost.save(run, {"model": nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abcd"}), "n": 1})
    live = nn.ModuleDict({name: nn.Linear(2, 3 if name == "b" else 2, bias=False) for name in "abce"})
    live.c.half()
    state, before = {"model": live, "n": 0, "new": 0}, whole(live.state_dict())
    with pytest.raises(waypost.MismatchError) as refusal:
        waypost.load(run, state)
    for part in ("model/b.weight has shape (3, 2)", "model/c.weight is float16", "model/d.weight was saved, but"):
        assert part in str(refusal.value)
    assert "model/e.weight is wanted" in str(refusal.value) and "new is wanted" in str(refusal.value)
    assert_same(whole(live.state_dict()), before)
    assert state["n"] == 0


def test_allowed_keys_are_left_and_reported(run):
    def make(head):
        model = nn.Sequential(mlp())
        model.add_module(head, nn.Linear(1, 1))
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    saved, live = make("old"), make("new")
    train(*saved.values())
    waypost.save(run, saved)
    before = whole(live["model"].new.state_dict())
    report = waypost.load(run, live, allow_missing="model/new.*", allow_extra=["model/old.*"])
    assert "model/new.weight" in report.missing and "model/old.bias" in report.extra
    assert_same(whole(live["model"].new.state_dict()), before)
    assert_same(live["model"][0].state_dict(), saved["model"][0].state_dict())
    assert len(live["optim"].state) == 4


def test_a_tensor_or_object_in_a_container_does_not_vanish_or_appear_silently(run):
    waypost.save(run, {"x": {"a": torch.ones(1), "objects": [Box(1), Box(2)]}})
    with pytest.raises(waypost.MismatchError, match=r"(?s)x/b is wanted.*x/objects/1 was saved"):
        waypost.load(run, {"x": {"a": torch.ones(1), "b": torch.ones(1), "objects": [Box()]}})


def test_a_model_on_the_meta_device_gets_its_values(run):
    waypost.save(run, {"model": mlp()})
    waypost.load(run, {"model": (model := mlp().to("meta"))})
    assert_same(model.state_dict(), mlp().state_dict())


def test_unrelated_modules_in_a_list_are_refused(run):
    with pytest.raises(waypost.CheckpointError, match=r"two different values called 0\.weight"):
        waypost.save(run, {"models": [mlp(0), mlp(1)]})


def test_trainable_saves_what_trains_or_ever_did(run):
    def make(seed):
        model = Net(seed)
        model.module[0].requires_grad_(False)
        return model

    saved = make(0)
    trainable = waypost.Trainable(saved)
    saved.module[3].requires_grad_(False)
    keys = waypost.save(run, {"model": trainable}).keys()
    assert {"model/module.3.weight", "model/norm.running_mean"} <= set(keys) and "model/module.0.weight" not in keys
    live = make(1)
    live.module[3].requires_grad_(False)
    state = {"model": waypost.Trainable(live)}
    waypost.load(run, state, allow_missing="model/(base)")
    assert torch.equal(live.module[3].weight, saved.module[3].weight)
    assert torch.equal(live.module[0].weight, make(1).module[0].weight)
    assert waypost.save(run, state, step=1).keys() == keys
