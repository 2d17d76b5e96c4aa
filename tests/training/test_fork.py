"""Going on from another run's step, and loading under other names and into larger tensors."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from command import sharded, steps_of
from kit import assert_same, files_under, mlp, train, whole
from ranks import run_ranks
from torch import nn

import waypost
from waypost import Fork


def job(seed=0):
    model = mlp(seed, dropout=0.3)
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.StepLR(optim, 3, 0.5)
    return {"model": model, "optim": optim, "sched": sched, "data": waypost.data.Batches(range(99), batch_size=2)}


def go(run, state, total, **options):
    steps = []
    with waypost.Checkpointer(run, state, every=5, **options) as checkpointer:
        for step in checkpointer.steps(total):
            next(state["data"])
            train(state["model"], state["optim"])
            state["sched"].step()
            steps.append(step)
    return steps


def test_a_fork_trains_as_the_run_did_and_then_no_longer_needs_it(tmp_path):
    go(base := tmp_path / "base", unbroken := job(), 12)
    before, events = files_under(base), []
    fork = Fork(f"{base}@5")
    assert go(tmp_path / "fork", job(1), 8, init_from=fork, on_restore=events.append) == [6, 7, 8]
    assert files_under(base) == before
    base.rename(tmp_path / "moved")
    assert go(tmp_path / "fork", forked := job(2), 12, init_from=fork, on_restore=events.append) == [9, 10, 11, 12]
    assert [(event.reason, event.to_step) for event in events] == [("fork", 5), ("resume", 8)]
    assert_same(*([each.state_dict() for each in state.values()] for state in (forked, unbroken)))


def test_what_a_fork_goes_without_keeps_its_live_value(tmp_path):
    go(tmp_path / "base", old := job(), 5)
    state = job(1)
    del state["sched"]
    fork = Fork(tmp_path / "base", without=["data", "sched", "model/3.*"])
    with waypost.Checkpointer(tmp_path / "fork", state, init_from=fork) as checkpointer:
        assert (checkpointer.resume(), state["data"].position) == (5, 0)
    assert_same(state["model"][0].state_dict(), old["model"][0].state_dict())
    assert_same(state["model"][3].state_dict(), mlp(1)[3].state_dict())
    assert set(state["optim"].state) == set(state["model"][0].parameters())


def test_a_fork_between_the_batches_of_an_accumulation_renames_and_grows_the_gradients(tmp_path):
    old = trained(language_model(7))
    with waypost.Checkpointer(tmp_path / "base", old) as checkpointer:
        old["model"](torch.arange(3)).sum().backward()
        checkpointer.save(1)
    model = language_model(9, "head", seed=1)
    state = {"net": model, "opt": torch.optim.AdamW(model.parameters(), lr=0.5)}
    rename = {"model/fc.*": "net/head.*", "model": "net", "optim": "opt"}
    fork = Fork(tmp_path / "base", rename=rename, grow="net/head.*")
    with waypost.Checkpointer(tmp_path / "fork", state, init_from=fork) as checkpointer:
        assert checkpointer.resume() == 1
    assert_same(model["head"].bias.grad, padded(old["model"]["fc"].bias.grad, [9]))
    assert state["opt"].param_groups[0]["lr"] == 0.5 and len(state["opt"].state) == 4


class LanguageModel(nn.Module):
    """Not a ModuleDict, which torch 2.9 refuses to shard."""

    def __init__(self, layers):
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)

    def __getitem__(self, name):
        return self.get_submodule(name)

    def forward(self, values):
        for layer in self.children():
            values = layer(values)
        return values


def language_model(words, head="fc", seed=0):
    torch.manual_seed(seed)
    model = LanguageModel({"embed": nn.Embedding(words, 4), "body": nn.Linear(4, 4), head: nn.Linear(4, words)})
    model[head].weight = model["embed"].weight
    return model


def trained(model, kind=torch.optim.AdamW):
    optim = kind(model.parameters())
    model(torch.arange(5)).square().sum().backward()
    optim.step()
    return {"model": model, "optim": optim}


def moments(state):
    return whole({name: state["optim"].state[each] for name, each in state["model"].named_parameters()})


def padded(stored, shape):
    """With zeros beyond the stored values."""
    result = torch.zeros(shape)
    result[tuple(map(slice, stored.shape))] = stored
    return result


def test_a_sharded_vocabulary_grows_and_a_head_is_renamed_on_other_ranks(tmp_path):
    def save(rank):
        waypost.save(tmp_path / "base", state := trained(sharded(language_model(7))), step=9)
        return whole(state["model"].state_dict()), moments(state)

    def fork(rank):
        model = sharded(language_model(13, "head", seed=1))
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        # The embedding is tied to the head, and is not named.
        start = Fork(tmp_path / "base", rename={"model/fc.*": "model/head.*"}, grow="model/head.*")
        with waypost.Checkpointer(tmp_path / "fork", state, init_from=start) as checkpointer:
            checkpointer.resume()
            loaded = whole(model.state_dict()), moments(state)
            for _ in checkpointer.steps(10):
                model(torch.arange(13)).sum().backward()
                state["optim"].step()
        return loaded

    weights, old = run_ranks(2, save)[0]
    own = language_model(13, "head", seed=1).state_dict()
    for got, new in run_ranks(3, fork):
        for name, tensor in got.items():
            stored = weights[name.replace("head", "fc")]
            assert_same([tensor[: len(stored)], tensor[len(stored) :]], [stored, own[name][len(stored) :]])
        for name, state in new.items():
            for kind, tensor in state.items():
                assert_same(tensor, padded(old[name.replace("head", "fc")][kind], tensor.shape))
        assert new["embed.weight"]["exp_avg"].shape == (13, 4) and new["head.bias"]["exp_avg_sq"].shape == (13,)
    assert steps_of(tmp_path / "fork") == [10]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_load_grows_every_dimension_and_clears_moments_that_were_live(run, kind):
    def build(width, seed):
        train(model := mlp(seed, width), optim := kind(model.parameters()))
        return {"model": model, "optim": optim}

    waypost.save(run, old := build(4, 0))
    expected = (new := build(6, 1))["model"][3].weight.detach().clone()
    expected[:, :4] = old["model"][3].weight.detach()
    waypost.load(run, new, grow="model")
    assert_same(new["model"][3].weight.detach(), expected)
    for name, state in moments(new).items():
        for key, tensor in state.items():
            assert_same(tensor, padded(moments(old)[name][key], tensor.shape))
    train(new["model"], new["optim"])


def test_pieces_grow_and_dicts_and_items_are_renamed(run):
    waypost.save(
        run, {"table": torch.arange(4.0), "counts": {"a": 1, "b": torch.ones(1)}, "model": mlp(), "ema": mlp(1)}
    )
    piece = waypost.Piece(torch.full((3,), -1.0), offset=[2], global_shape=[5])
    state = {"wide": piece, "counts": {}, "model": mlp(2)}
    rename = {"table": "wide", "counts/a": "counts/x", "counts/b": "counts/y", "ema": "model"}
    waypost.load(run, state, rename=rename, grow="wide")
    assert_same([piece.tensor.tolist(), state["counts"]], [[2.0, 3.0, -1.0], {"x": 1, "y": torch.ones(1)}])
    assert_same(state["model"].state_dict(), mlp(1).state_dict())


CHANGES = {
    "renamed": (lambda: language_model(7, "head", 1), 'rename={"model/fc.*": "model/head.*"}'),
    "grown": (lambda: language_model(9, seed=1), "grow="),
    "shrunk": (lambda: language_model(5, seed=1), ""),
    "nested": (lambda: nn.ModuleDict({"inner": language_model(7, seed=1)}), "rename="),
    "nested and renamed": (lambda: nn.ModuleDict({"inner": language_model(7, "head", 1)}), "rename="),
    "extended": (lambda: nn.ModuleDict(dict(language_model(7, seed=1).named_children()) | {"more": nn.LSTM(2, 3)}), ""),
}


def changed(change):
    model = CHANGES[change][0]()
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("caller", ["load", "init", "fork", "resume"])
def test_the_remedy_that_a_mismatch_names_works(run, tmp_path, change, caller):
    waypost.save(run, old := trained(language_model(7)), step=3)
    state, other = changed(change), tmp_path / "other"

    def start(location, **options):
        with waypost.Checkpointer(location, state, **options) as checkpointer:
            checkpointer.resume()

    attempt = {
        "load": lambda **given: waypost.load(run, state, **given),
        "init": lambda **given: start(other, **{"init_from": run, **given}),
        "fork": lambda **given: start(other, init_from=Fork(run, **given)),
        "resume": lambda **given: start(other if "init_from" in given else run, **given),
    }[caller]
    with pytest.raises(waypost.MismatchError, match="Nothing was overwritten") as error:
        attempt()
    assert_same(state["model"].state_dict(), changed(change)["model"].state_dict())
    remedy = re.search(r"(?:or give (?:the Fork )?|new run with )(.*)\.$", str(error.value))[1]
    assert CHANGES[change][1] in remedy and ("allow_" not in remedy or not CHANGES[change][1])
    remedy = remedy.replace("{...the models...}", "models")
    eval(f"attempt({remedy})", {"attempt": attempt, "waypost": waypost, "models": {"model": state["model"]}})
    body = next(module for name, module in state["model"].named_modules() if name.endswith("body"))
    assert_same(body.state_dict(), old["model"]["body"].state_dict())


def test_a_remedy_may_take_several_arguments(run):
    waypost.save(run, {"model": nn.ModuleDict({"a": nn.Linear(2, 3), "b": nn.Linear(3, 4), "old": nn.Linear(9, 9)})})
    state = {"net": nn.ModuleDict({"a": nn.Linear(2, 3), "c": nn.Linear(3, 4)}).double()}
    given = {}
    for expected in (["allow_extra", "rename"], ["cast"]):
        with pytest.raises(waypost.MismatchError) as error:
            waypost.load(run, state, **given)
        more = eval(f"dict({str(error.value).rpartition('or give ')[2][:-1]})")
        assert sorted(more) == expected
        given |= more
    assert waypost.load(run, state, **given).extra == ("net/old.weight", "net/old.bias")


def test_changes_that_cannot_be_meant_are_refused(run, tmp_path):
    waypost.save(run, {"model": mlp()})
    for options, said in [
        ({"rename": {"model/fc.*": "model/3.*"}}, "no key that rename's 'model/fc"),
        ({"rename": {"model/0.*": "model/x.*", "model/3.*": "model/x.*"}}, "the one key model/x.weight"),
        ({"grow": "modle"}, "grow has 'modle', which matches no key"),
        ({"without": "optimiser"}, "without has 'optimiser', which matches no key"),
    ]:
        state, fork = {"model": mlp(1)}, Fork(run, **options)
        with (
            pytest.raises(waypost.MismatchError, match=said),
            waypost.Checkpointer(tmp_path / "new", state, init_from=fork) as checkpointer,
        ):
            checkpointer.resume()
        assert_same(state["model"].state_dict(), mlp(1).state_dict())
    with pytest.raises(ValueError, match="same number"):
        Fork(run, rename={"model/fc.*": "model/head"})
    with pytest.raises(TypeError, match="rename maps"):
        Fork(run, rename=["model"])
    with torch.device("meta"):
        empty = mlp(width=9)
    with pytest.raises(waypost.MismatchError, match="no values to grow by"):
        waypost.load(run, {"model": empty}, grow="model")


def test_a_step_is_named_after_the_run_and_a_save_takes_a_config(run, tmp_path):
    for step in (1, 2):
        waypost.save(run, {"model": mlp(step)}, step=step, config={"lr": step, "password": "hunter2"})
    assert waypost.checkpoints(run)[0].config == {"lr": 1, "password": "(hidden)"}
    assert waypost.load(f"{run}@1", {"model": (model := mlp())}).step == 1
    with waypost.Checkpointer(tmp_path / "new", {"model": (started := mlp())}, init_from=f"{run}@1") as checkpointer:
        assert checkpointer.resume() == 0
    assert_same([model.state_dict(), started.state_dict()], [mlp(1).state_dict()] * 2)
    with pytest.raises(waypost.NotFoundError, match="no step 3. It has 1, 2"):
        waypost.load(f"{run}@3", {"model": model})
    with pytest.raises(ValueError, match="different steps"):
        waypost.load(f"{run}@1", {"model": model}, step=2)
    waypost.save(tmp_path / "other", {"model": mlp(7)}, step=7)
    (tmp_path / "other").rename(f"{run}@2")
    assert waypost.load(f"{run}@2", {"model": model}).step == 7


def samples_used(run, **options):
    """The guard finds a NaN in the sample 24."""
    name = options.pop("name", "data")
    batches, used = waypost.data.Batches(range(1000), batch_size=1, shuffle=False), {}
    with waypost.Checkpointer(run, {name: batches}, every=10, **options) as checkpointer:
        for step in checkpointer.steps(30):
            used[step] = next(batches).item()
            checkpointer.observe(loss=float("nan") if used[step] == 24 else 1.0)
    return [used[step] for step in range(21, 31)]


def test_a_fork_leaves_out_the_batches_that_its_parent_skipped(tmp_path):
    parent = samples_used(base := tmp_path / "base", guard=waypost.Guard())
    assert 24 not in parent and parent[-1] == 30
    forks = {
        "guarded": {"init_from": Fork(f"{base}@20"), "guard": waypost.Guard(max_rollbacks=0)},
        "of a handle": {"init_from": Fork(waypost.checkpoints(base)[1])},
        "of a folder": {"init_from": Fork(waypost.checkpoints(base)[1].url)},
        "renamed": {"init_from": Fork(f"{base}@20", rename={"data": "stream"}), "name": "stream"},
    }
    for name, options in forks.items():
        assert samples_used(tmp_path / name, **options) == parent, name
    state = {"data": waypost.data.Batches(range(1000), batch_size=30, shuffle=False)}
    with waypost.Checkpointer(tmp_path / "new data", state, init_from=Fork(f"{base}@20", without="data")) as fork:
        fork.resume()
    assert 24 in next(state["data"])


def begins_at(run, fork):
    with waypost.Checkpointer(run, job(1), init_from=fork) as checkpointer:
        return checkpointer.resume()


def test_a_fork_keeps_its_starting_point_while_its_parent_trains_on_and_prunes(tmp_path):
    base, run, keep = tmp_path / "base", tmp_path / "fork", waypost.Keep(last=1)
    go(base, job(), 5, keep=keep)
    assert begins_at(run, Fork(base)) == 5
    go(base, job(), 20, keep=keep)
    assert steps_of(base) == [5, 20]
    assert go(run, forked := job(2), 12, init_from=Fork(base)) == list(range(6, 13))
    go(tmp_path / "unbroken", unbroken := job(), 12)
    assert_same(*([each.state_dict() for each in state.values()] for state in (forked, unbroken)))
    go(base, job(), 25, keep=keep)
    assert steps_of(base) == [25] and not (run / "marks/fork.json").exists()


def test_a_fork_whose_starting_point_has_gone_is_refused_and_may_name_another(tmp_path):
    base, run = tmp_path / "base", tmp_path / "fork"
    go(base, job(), 10)
    assert begins_at(run, Fork(base)) == 10
    shutil.rmtree(base)
    go(base, job(3), 10)
    with pytest.raises(waypost.NotFoundError, match="This fork began at .*step_00000010.*name another step"):
        begins_at(run, Fork(base))
    assert begins_at(run, Fork(f"{base}@5")) == 5


def test_the_stored_origin_of_a_fork_opens(tmp_path, monkeypatch):
    fixture = Path(__file__).parents[1] / "fixtures" / "fork-1"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "runs"))
    state = {"data": waypost.data.Batches(range(1000), batch_size=1, shuffle=False)}
    with waypost.Checkpointer("fork", state, init_from=Fork("base")) as checkpointer:
        assert checkpointer.resume() == 20
    assert [next(state["data"]).item() for _ in range(5)] == [20, 21, 22, 23, 25]


def test_a_restart_may_spell_the_parent_otherwise_or_look_up_its_newest_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    go("base", job(), 5)
    assert begins_at("a", Fork("base")) == begins_at("b", Fork(waypost.checkpoints("base")[-1])) == 5
    go("base", job(), 10)
    assert begins_at("a", Fork(tmp_path / "base")) == begins_at("b", Fork(waypost.checkpoints("base")[-1])) == 5
    shutil.rmtree("a"), shutil.rmtree("b")
    assert begins_at("a", Fork("base")) == begins_at("b", Fork("base")) == 10
    go("base", job(), 15, keep=waypost.Keep(last=1))
    assert steps_of("base") == [10, 15]
