"""A state dict's `_metadata` comes back, and so do modules that keep only part of torch's interface."""

from collections import OrderedDict

import pytest
import torch
from kit import Box, assert_same
from torch import nn

import waypost
from waypost import tools


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain, self.shift = nn.Parameter(torch.tensor([0.0, 1.0])), nn.Parameter(torch.tensor([2.0, 3.0]))


class New(nn.Module):
    """Its second version has renamed one tensor, and counts the other in other units."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))

    def _load_from_state_dict(self, state, prefix, local_metadata, *args):
        if (local_metadata.get("version") or 1) < 2:
            state[f"{prefix}gain"] = state.pop(f"{prefix}log_gain").exp()
            state[f"{prefix}shift"] = state[f"{prefix}shift"] * 10
        super()._load_from_state_dict(state, prefix, local_metadata, *args)


def saved_as(how, model, run):
    if how in ("module", "state dict", "exported"):
        waypost.save(run, {"model": model.state_dict() if how == "state dict" else model})
        if how == "exported":
            tools.export(run, run := run.with_suffix(".pt"), only=["model"])
        return run
    torch.save(
        (nn.DataParallel(model) if how == "wrapped file" else model).state_dict(), file := run.with_suffix(".pt")
    )
    if how == "imported":
        tools.import_checkpoint(file, run)
    return run if how == "imported" else file


@pytest.mark.parametrize("kind", [Old, New])
@pytest.mark.parametrize("how", ["module", "state dict", "file", "wrapped file", "imported", "exported"])
def test_a_module_converts_an_older_version_and_only_that(run, how, kind):
    saved, expected, model = (nn.Sequential(each(), nn.BatchNorm1d(2)) for each in (kind, New, New))
    saved[0].shift.data += 5
    expected.load_state_dict(saved.state_dict())
    waypost.load(source := saved_as(how, saved, run), {"model": model})
    assert_same(model.state_dict(), expected.state_dict())
    if how == "exported":
        (model := nn.Sequential(New(), nn.BatchNorm1d(2))).load_state_dict(torch.load(source))
        assert_same(model.state_dict(), expected.state_dict())


def test_a_renamed_submodule_is_not_taken_for_an_older_version(run):
    waypost.save(run, {"model": nn.ModuleDict({"a": New()})})
    waypost.load(run, {"model": (model := nn.ModuleDict({"b": New()}))}, rename={"model/a.*": "model/b.*"})
    assert model.b.shift.tolist() == [1, 1]


@pytest.mark.parametrize("rows", [1, 2048])
def test_an_objects_state_dict_keeps_its_metadata(run, rows):
    state = OrderedDict(count=1)
    state._metadata = {"": {"batch_size": torch.Size([3]), "device": None, "kind": Box}}
    waypost.save(run, {"box": Box([state.copy() for _ in range(rows - 1)] + [state]), "plain": state})
    waypost.load(run, loaded := {"box": Box([]), "plain": OrderedDict()})
    for each in (loaded["box"].state[-1], loaded["plain"]):
        assert each._metadata == {"": {"batch_size": torch.Size([3]), "device": None}}


class FewerArguments(nn.Linear):
    def named_parameters(self, prefix="", recurse=True):
        return super().named_parameters(prefix, recurse)

    def named_modules(self, *args, **kwargs):
        return super().named_modules(*args, **kwargs)

    def state_dict(self):
        return dict(super().state_dict())

    def load_state_dict(self, state):
        super().load_state_dict(state)


class StateInAList(nn.Linear):
    def state_dict(self):
        return [self.weight.data, self.bias.data]

    def load_state_dict(self, state):
        self.weight.data.copy_(state[0]), self.bias.data.copy_(state[1])


class StateInGroups(nn.Linear):
    def state_dict(self):
        return {"layer": super().state_dict(), "version": 3}

    def load_state_dict(self, state):
        super().load_state_dict(state["layer"])


@pytest.mark.parametrize("item", [lambda model: model, waypost.Trainable])
@pytest.mark.parametrize("kind", [FewerArguments, StateInAList, StateInGroups])
def test_a_module_with_part_of_torchs_interface_resumes(tmp_path, kind, item):
    def train(run, total):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((model := kind(3, 2)).parameters())
        with waypost.Checkpointer(tmp_path / run, {"model": item(model), "optim": optimizer}) as checkpointer:
            for _ in checkpointer.steps(total):
                optimizer.zero_grad()
                model(torch.randn(3)).square().sum().backward()
                optimizer.step()
        return model.weight.data

    train("broken", 2)
    assert_same(train("broken", 4), train("unbroken", 4))
