"""A save remembers the structure, and must still notice whatever has changed since the last."""

import pytest
import torch
from kit import assert_same, train, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import waypost
from waypost.state import describing, torch_private


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return {"count": 3}


def built():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    return {"model": model, "optim": optimizer, "flat": {f"t{n}": torch.rand(4, 4) for n in range(20)}}


def doubling(_, state, prefix, *__):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


def first_state(optimizer):
    return next(iter(optimizer.state.values()))


CHANGES = {
    "data": lambda m, o, f: setattr(m[0].weight, "data", torch.ones(6, 5)),
    "shape": lambda m, o, f: setattr(m[0].weight, "data", m[0].weight.data.view(5, 6)),
    "strides": lambda m, o, f: setattr(m[2].weight, "data", m[2].weight.data.t()),
    "dtype": lambda m, o, f: f.update(t3=f["t3"].view(torch.int32)),
    "negation": lambda m, o, f: f.update(t3=torch._neg_view(f["t3"])),
    "sparse": lambda m, o, f: f.update(t3=f["t3"].to_sparse()),
    "trains": lambda m, o, f: f["t3"].requires_grad_(),
    "tie": lambda m, o, f: f.update(t3=f["t4"]),
    "key": lambda m, o, f: f.update(other=f.pop("t19")),
    "parameter": lambda m, o, f: setattr(m[2], "bias", nn.Parameter(torch.ones(6))),
    "no parameter": lambda m, o, f: setattr(m[2], "bias", None),
    "buffer": lambda m, o, f: m[4].register_buffer("count", torch.ones(2)),
    "unsaved buffer": lambda m, o, f: m[1].register_buffer("running_var", m[1].running_var, persistent=False),
    "module": lambda m, o, f: m.__setitem__(3, nn.Linear(6, 6)),
    "shared module": lambda m, o, f: m.__setitem__(3, m[2]),
    "fewer modules": lambda m, o, f: m.__delitem__(2),
    "class": lambda m, o, f: setattr(m[2], "__class__", WithExtra),
    "hook": lambda m, o, f: m[2].register_state_dict_post_hook(doubling),
    "pre-hook": lambda m, o, f: m[2].register_state_dict_pre_hook(lambda own, *_: own.bias.data.fill_(7)),
    "method": lambda m, o, f: setattr(m[2], "_save_to_state_dict", lambda *_: None),
    "parametrization": lambda m, o, f: nn.utils.parametrizations.weight_norm(m[2]),
    "moment": lambda m, o, f: first_state(o).update(exp_avg=torch.ones(6, 5)),
    "more state": lambda m, o, f: first_state(o).update(note="x"),
    "optimizer hook": lambda m, o, f: o.register_state_dict_pre_hook(lambda own: first_state(own)["exp_avg"].fill_(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_saves_is_in_the_second(run, change):
    state = built()
    with waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.save(1)
        CHANGES[change](*state.values())
        saved = checkpointer.save(2).wait()
    assert_same(*(sorted(each.items()) for each in (saved.read("model"), state["model"].state_dict())))
    assert_same(flat := saved.read("flat"), state["flat"])
    assert flat["t3"].requires_grad == (change == "trains")
    assert change != "tie" or flat["t3"].data_ptr() == flat["t4"].data_ptr()
    assert_same(saved.read("optim/state/model/0.weight"), state["optim"].state_dict()["state"][0])


def test_tensors_that_are_no_longer_tied_are_both_saved(run):
    state = built()
    state["flat"]["t3"] = state["flat"]["t4"]
    with waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.save(1)
        state["flat"]["t4"] = torch.zeros(4, 4)
        assert_same(checkpointer.save(2).wait().read("flat"), state["flat"])


@pytest.mark.parametrize("size", [0, 8])
def test_a_storage_that_has_shrunk_is_refused(run, size):
    with waypost.Checkpointer(run, state := built()) as checkpointer:
        checkpointer.save(1)
        state["model"][2].weight.untyped_storage().resize_(size)
        with pytest.raises(waypost.CheckpointError, match="model/2.weight has had its storage freed"):
            checkpointer.save(2)


def test_what_has_not_changed_is_not_worked_out_again(run, monkeypatch):
    with waypost.Checkpointer(run, state := built()) as checkpointer:
        checkpointer.save(1).wait()
        train(state["model"], state["optim"])
        state["flat"]["t0"] = torch.ones(4, 4)
        monkeypatch.delattr(describing, "_Description")
        monkeypatch.setattr(nn.Module, "state_dict", None.__eq__)
        saved = checkpointer.save(2).wait()
    assert_same([saved.read("model/0.weight"), saved.read("flat")], [state["model"][0].weight.data, state["flat"]])


def test_torchs_check_of_layouts_is_there():
    tensors = [torch.ones(2, 3), nn.Parameter(torch.ones(4))]
    check = torch_private.layout_check(tensors)
    assert check(torch.zeros(2, 3), tensors[1]) and not check(tensors[0].to("meta"), tensors[1])


def test_sharded_tensors_that_lie_otherwise_and_unsharded_modules_are_noticed(run):
    def work(_):
        model, values = fully_shard(built()["model"]), torch.arange(16.0).view(4, 4)
        mesh = model[0].weight.device_mesh
        flat = {f"t{n}": distribute_tensor(values, mesh, [Shard(0)]) for n in range(20)}
        with waypost.Checkpointer(run, {"model": model, "flat": flat}) as checkpointer:
            expected = whole(dict(model.state_dict()))
            checkpointer.save(1)
            flat["t3"] = distribute_tensor(values[:2], mesh, [Replicate()])  # With the same local shape.
            model.unshard()
            saved = checkpointer.save(2).wait()
        assert_same([saved.read("flat/t3"), dict(saved.read("model"))], [values[:2], expected])

    run_ranks(2, work)


@pytest.mark.parametrize("part", [False, True])
@pytest.mark.parametrize("way", ["script", "trace"])
def test_a_module_of_torchscript_is_asked_for_its_state(run, way, part):
    if not hasattr(torch.jit, way):
        pytest.skip(f"This torch has no torch.jit.{way}.")

    def script(module):
        return torch.jit.script(module) if way == "script" else torch.jit.trace(module, torch.ones(3))

    def scripted():
        return nn.Sequential(script(nn.Linear(3, 3))) if part else script(nn.Sequential(nn.Linear(3, 3)))

    waypost.save(run, {"model": (saved := scripted())})
    waypost.load(run, {"model": (loaded := scripted())})
    assert_same(loaded.state_dict(), saved.state_dict())
