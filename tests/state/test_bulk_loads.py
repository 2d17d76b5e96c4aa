"""The short ways of a load end where the long ones do."""

from collections import OrderedDict

import pytest
import torch
from kit import assert_same, caught, mlp, train
from torch import nn

import waypost
from waypost.state.module_view import ModuleView
from waypost.state.restore_tensors import TensorRestorer


def tensors(seed):
    torch.manual_seed(seed)
    return {f"t{number}": torch.rand(4, 4) for number in range(10)} | {
        f"u{number}": torch.rand(3) for number in range(3)
    }


def freed():
    tensor = torch.rand(4, 4)
    tensor.untyped_storage().resize_(8)
    return tensor


ODD = {
    "nothing": lambda live: live["t5"],
    "transposed": lambda live: live["t5"].T,
    "negated lazily": lambda live: torch.rand(4, 4, dtype=torch.cfloat).conj().imag,
    "expanded": lambda live: torch.rand(4).expand(4, 4),
    "tied to an earlier one": lambda live: live["t1"],
    "tied to a later one": lambda live: live["t8"],
    "inside another": lambda live: live["t1"].T,
    "a parameter": lambda live: nn.Parameter(live["t5"]),
    "another shape": lambda live: torch.rand(2, 8),
    "another dtype": lambda live: live["t5"].double(),
    "on the meta device": lambda live: live["t5"].to("meta"),
    "freed": lambda live: freed(),
    "sparse": lambda live: live["t5"].to_sparse(),
}


@pytest.mark.parametrize("odd", ODD)
def test_an_odd_tensor_among_like_ones_fares_as_it_does_alone(run, odd, monkeypatch):
    def load(restore_all):
        monkeypatch.setattr(TensorRestorer, "restore_all", restore_all)
        live = tensors(1)
        live["t5"] = ODD[odd](live)
        before = dict(live)
        if error := caught(waypost.load, run, {"model": live}):
            return error
        return {name: (each.detach().resolve_neg(), each is before[name]) for name, each in live.items()}

    def in_bulk(*arguments):
        counts.append(len(done := restore_all(*arguments)))
        return done

    restore_all, counts = TensorRestorer.restore_all, []
    waypost.save(run, {"model": tensors(0)})
    assert_same(load(in_bulk), load(lambda *_: []))
    assert counts == [13 if odd == "nothing" else 3]


@pytest.mark.parametrize("change", [None, "another shape", "another field", "no state"])
def test_an_optimizers_state_comes_back_whatever_one_parameter_has_now(run, change):
    saved, live = ({"model": (model := mlp(seed)), "optim": torch.optim.Adam(model.parameters())} for seed in (0, 1))
    train(*saved.values()), train(*live.values(), steps=2)
    state, (first, *_, last) = live["optim"].state, live["model"].parameters()
    moment = state[first]["exp_avg"]
    state[last] |= {"exp_avg": torch.zeros(9)} if change == "another shape" else {}
    state[last] |= {"more": torch.zeros(1)} if change == "another field" else {}
    if change == "no state":
        del state[last]
    waypost.save(run, saved)
    waypost.load(run, live)
    assert_same(live["optim"].state_dict(), saved["optim"].state_dict())
    assert state[first]["exp_avg"] is moment


class Overriding(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.calls += 1
        super()._load_from_state_dict(*arguments)


def count(module, *_):
    module.calls += 1


def patch_torch(layer, monkeypatch):
    load = nn.Module.load_state_dict
    monkeypatch.setattr(nn.Module, "load_state_dict", lambda *arguments: count(layer) or load(*arguments))


OWN_CODE = {
    "none": lambda *_: None,
    "a hook before": lambda layer, _: layer.register_load_state_dict_pre_hook(count),
    "a hook after": lambda layer, _: layer.register_load_state_dict_post_hook(count),
    "a subclass": lambda layer, _: setattr(layer, "__class__", Overriding),
    "a patched instance": lambda layer, _: setattr(layer, "_load_from_state_dict", lambda *_: count(layer)),
    "a patched torch": patch_torch,
}


@pytest.mark.parametrize("code", OWN_CODE)
def test_load_state_dict_is_left_out_only_where_it_would_run_none_of_the_users_code(run, code, monkeypatch):
    saved, live = (nn.Sequential(OrderedDict(layer=nn.Linear(2, 2), norm=nn.BatchNorm1d(2))) for _ in range(2))
    saved(torch.rand(4, 2))
    waypost.save(run, {"model": saved})
    live.layer.calls, version, loads, load = 0, live.norm.weight._version, [], ModuleView.load
    OWN_CODE[code](live.layer, monkeypatch)
    monkeypatch.setattr(ModuleView, "load", lambda view: loads.append(load(view)))
    waypost.load(run, {"model": live})
    assert_same(live.state_dict(), saved.state_dict())
    assert len(loads) == live.layer.calls == (code != "none")
    assert live.norm.weight._version > version
