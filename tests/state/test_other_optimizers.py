"""Optimizers that are old, joined, renamed, or given as their `state_dict()`."""

import ast
import copy
import re

import pytest
import torch
from kit import assert_same, mlp, train
from torch import nn
from torch.optim.lr_scheduler import SequentialLR, StepLR

import waypost


def job(kind=torch.optim.Adam, **options):
    return {"model": (model := mlp()), "optim": kind(model.parameters(), 0.01, **options)}


def weights_after(state):
    train(state["model"], state["optim"], 2, seed=5)
    return dict(state["model"].state_dict())


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad", "ASGD", "SGD"])
@pytest.mark.parametrize("as_file", [True, False])
def test_state_from_an_old_torch_goes_on_as_it_does_after_torch_load(tmp_path, kind, as_file):
    first, theirs, ours = (job(getattr(torch.optim, kind)) for _ in range(3))
    train(first["model"], first["optim"], 2, seed=1)
    saved = copy.deepcopy({name: each.state_dict() for name, each in first.items()})
    for fields in saved["optim"]["state"].values():
        fields |= {name: each.item() for name, each in fields.items() if not each.dim()}
    for group in saved["optim"]["param_groups"]:
        for name in ("maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"):
            group.pop(name, None)
        group["name"] = "all"
    torch.save(saved, tmp_path / "old.pt") if as_file else waypost.save(tmp_path / "old", saved)
    waypost.load(tmp_path / ("old.pt" if as_file else "old"), ours)
    for name, each in theirs.items():
        each.load_state_dict(saved[name])
    assert_same(weights_after(ours), weights_after(theirs))


def test_moments_follow_their_weights_into_another_dtype_as_with_torch_load(tmp_path):
    first, ours, theirs = job(), job(), job()
    train(first["model"], first["optim"], 2)
    torch.save({name: each.state_dict() for name, each in first.items()}, tmp_path / "old.pt")
    for state in (ours, theirs):
        state["model"].bfloat16()
    waypost.load(tmp_path / "old.pt", ours, cast=True)
    theirs["optim"].load_state_dict(first["optim"].state_dict())
    assert_same(ours["optim"].state_dict()["state"], theirs["optim"].state_dict()["state"])


class Joined(torch.optim.Optimizer):
    def __init__(self, *parts):
        self.parts = parts

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, saved):
        for part, each in zip(self.parts, saved, strict=True):
            part.load_state_dict(each)


class WithGroups(Joined):
    param_groups = property(lambda self: [group for part in self.parts for group in part.param_groups])


class Initialised(Joined):
    def __init__(self, *parts):
        torch.optim.Optimizer.__init__(self, [p for part in parts for p in part.param_groups[0]["params"]], {})
        self.parts = parts


class WithoutGroupsInItsState(WithGroups):
    def state_dict(self):
        return {"state": super().state_dict(), "param_groups": None}

    def load_state_dict(self, saved):
        super().load_state_dict(saved["state"])


def joined_life(run, total, kind, lr=0.01):
    model = mlp()
    matrices, rest = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    optimizer = kind(torch.optim.SGD(matrices, 0.1, momentum=0.9), torch.optim.AdamW(rest, lr))
    scheduler = StepLR(optimizer.parts[0], 1, 0.9)
    torch.manual_seed(1)
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer, "sched": scheduler}) as checkpointer:
        for step in checkpointer.steps(total):
            model(torch.randn(4, 5)).square().mean().backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return dict(model.state_dict()), optimizer.parts[1].param_groups[0]["lr"]


@pytest.mark.parametrize("kind", [Joined, WithGroups, Initialised, WithoutGroupsInItsState])
def test_a_joined_optimizer_resumes_exactly_and_takes_a_new_rate(run, tmp_path, kind):
    joined_life(run, 3, kind)
    assert_same(joined_life(run, 8, kind), joined_life(tmp_path / "whole", 8, kind))
    assert joined_life(run, 8, kind, lr=0.5)[1] == 0.5


def parts():
    state = job()
    steps = [StepLR(state["optim"], 1, 0.5) for _ in range(2)]
    return state | {"sched": SequentialLR(state["optim"], steps, [3]), "scaler": torch.amp.GradScaler("cpu")}


@pytest.mark.parametrize("name", ["optim", "sched", "scaler", "model"])
@pytest.mark.parametrize("is_deep", [False, True])
def test_a_state_dict_in_place_of_its_object_is_refused(run, name, is_deep):
    live = parts()
    state = live | {name: copy.deepcopy(live[name].state_dict())}
    if is_deep:
        state["a"] = {"b": [{"c": ({"d": {name: state.pop(name)}},)}]}
    with pytest.raises(waypost.CheckpointError, match=rf"{'a/b/0/c/0/d/' * is_deep}{name} is the state_dict\(\) of"):
        waypost.Checkpointer(run, state)


def test_a_state_dict_is_refused_beside_another_optimizer_of_the_same_shape(run):
    one, other = job(), job()
    with pytest.raises(waypost.CheckpointError, match="d_optim is the state_dict"):
        waypost.Checkpointer(run, one | {"d": other["model"], "d_optim": other["optim"].state_dict()})


def test_copies_beside_their_objects_are_data(run):
    for total in (2, 4):
        state = parts()
        state["best"] = {name: copy.deepcopy(each.state_dict()) for name, each in state.items()}
        with waypost.Checkpointer(run, state) as checkpointer:
            for step in checkpointer.steps(total):
                train(state["model"], state["optim"])
                if step == 2:
                    state["best"]["optim"] = copy.deepcopy(state["optim"].state_dict())
    assert state["best"]["optim"]["state"][0]["step"] == 2


def test_the_objects_take_over_what_was_stored_as_their_state_dicts(run):
    old, new = parts(), parts()
    for _ in range(4):
        train(old["model"], old["optim"])
        old["sched"].step()
    old["scaler"] = torch.amp.GradScaler("cpu", init_scale=8.0)
    waypost.save(run, {name: each.state_dict() for name, each in old.items()}, step=4)
    with waypost.Checkpointer(run, new) as checkpointer:
        assert checkpointer.resume() == 4
    assert new["scaler"].get_scale() == 8 and new["sched"].last_epoch == 4
    assert_same(weights_after(new), weights_after(old))


@pytest.mark.parametrize(
    ("stored", "why"),
    [
        (lambda: job(torch.optim.SGD)["optim"].state_dict(), "another kind of optimizer"),
        (lambda: torch.optim.Adam(nn.Linear(1, 1).parameters()).state_dict(), r"groups of \[2\]"),
        (lambda: {"lr": 0.1}, "plain data"),
    ],
)
def test_plain_data_that_is_not_this_optimizers_is_refused_before_anything_changes(run, stored, why):
    waypost.save(run, {"model": mlp(seed=3), "optim": stored()})
    with pytest.raises(waypost.MismatchError, match=why):
        waypost.load(run, state := job())
    assert_same(dict(state["model"].state_dict()), dict(mlp().state_dict()))


@pytest.mark.parametrize("resumes", [False, True])
def test_the_remedy_for_renamed_items_drops_nothing(run, tmp_path, resumes):
    def build(names, tokens):
        one, other = parts(), job()
        return dict(zip(names, [*one.values(), *other.values(), tokens], strict=True))

    old = build(["model", "a", "sched", "scaler", "critic", "b", "tokens"], 7)
    new = build(["net", "b2", "schedule", "amp", "critic", "a2", "seen"], 0)
    train(old["model"], old["a"], 2)
    train(old["critic"], old["b"], 3)
    old["sched"].step()
    with waypost.Checkpointer(run, old) as checkpointer:
        checkpointer.save(2)
    with pytest.raises(waypost.MismatchError) as refused:
        if resumes:
            with waypost.Checkpointer(run, new) as checkpointer:
                checkpointer.resume()
        waypost.load(run, new)
    remedy = str(refused.value).splitlines()[-1]
    assert "without" not in remedy and "allow_" not in remedy
    rename = ast.literal_eval(re.search(r"rename=({.*})", remedy)[1])
    with waypost.Checkpointer(tmp_path / "fork", new, init_from=waypost.Fork(run, rename=rename)) as checkpointer:
        assert checkpointer.resume() == 2
    for before, after in zip(list(old.values())[:-1], new.values(), strict=False):
        assert_same(after.state_dict(), before.state_dict())
    assert new["seen"] == 7


class Odd(torch.optim.SGD):
    def state_dict(self):
        return {"state": {}, "param_groups": [{"params": 3}]}


class Faulty:
    def state_dict(self):
        return self.forgotten

    def load_state_dict(self, state):
        len(3)


def test_an_object_that_trips_waypost_is_named(run):
    waypost.save(run, job(torch.optim.SGD), step=0)
    with pytest.raises(waypost.CheckpointError, match=r"optim, a \S*Odd, could not be saved"):
        waypost.save(run, job(Odd), step=1)
    with pytest.raises(waypost.MismatchError, match=r"optim, a \S*Odd, could not be loaded"):
        waypost.load(run, job(Odd))


def test_an_error_in_the_objects_own_code_stays_its_own(run):
    with pytest.raises(AttributeError, match="forgotten"):
        waypost.save(run, {"thing": Faulty()})
    (thing := Faulty()).forgotten = {}
    waypost.save(run, {"thing": thing})
    with pytest.raises(TypeError, match="has no len") as raised:
        waypost.load(run, {"thing": thing})
    assert type(raised.value) is TypeError
