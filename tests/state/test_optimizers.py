import inspect

import pytest
import torch
from kit import assert_same, mlp, train, whole
from torch import nn
from torch.optim import lr_scheduler as schedulers

import waypost

OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
]
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}, "Adam": {"amsgrad": True}}


def resumes_exactly(run, make, advance):
    saved, live = make(0), make(1)
    advance(saved, 0)
    waypost.save(run, saved)
    waypost.load(run, live)
    for state in (saved, live):
        advance(state, 10)
    for name in saved:
        assert_same(live[name].state_dict(), saved[name].state_dict(), name)
    return live


def three_steps(state, seed):
    train(state["model"], state["optim"], steps=3, seed=seed)


class Lookup(nn.Embedding):
    def forward(self, x):
        return super().forward((x.abs() * 3).long())


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_resumes_exactly(run, kind):
    def make(seed):
        torch.manual_seed(seed)
        model = Lookup(20, 3, sparse=True) if kind is torch.optim.SparseAdam else mlp(seed)
        parameters = [p for p in model.parameters() if p.dim() == 2 or kind.__name__ != "Muon"]
        return {"model": model, "optim": kind(parameters, lr=0.01, **OPTIONS.get(kind.__name__, {}))}

    assert resumes_exactly(run, make, three_steps)["optim"].state


@pytest.mark.parametrize("options", [{"fused": True}, {"lr": torch.tensor(0.01)}], ids=["fused", "tensor lr"])
def test_adam_variants_resume_exactly(run, options):
    def make(seed):
        model = mlp(seed)
        return {"optim": torch.optim.AdamW(model.parameters(), **whole(options)), "model": model}

    resumes_exactly(run, make, three_steps)


def test_sparse_momentum_resumes_exactly(run):
    def make(seed):
        torch.manual_seed(seed)
        model = Lookup(20, 3, sparse=True)
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    live = resumes_exactly(run, make, three_steps)
    assert live["optim"].state[live["model"].weight]["momentum_buffer"].is_sparse


SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "multi step": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [4]),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_resume_exactly_in_any_order(run, name, scheduler_first):
    if name == "swa" and torch.__version__ < "2.10":
        pytest.skip("its state holds a function there, which a save refuses")

    def make(seed):
        model = mlp(seed)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        items = [("model", model), ("optim", optimizer), ("sched", SCHEDULERS[name](optimizer))]
        return dict(reversed(items) if scheduler_first else items)

    def advance(state, seed):
        for step in range(3):
            train(state["model"], state["optim"], seed=seed + step)
            state["sched"].step(*[1.0] * (name == "plateau"))

    resumes_exactly(run, make, advance)


def test_a_grad_scaler_resumes_exactly(run):
    def make(seed):
        model = mlp(seed)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return {"model": model, "optim": torch.optim.Adam(model.parameters()), "scaler": scaler}

    def advance(state, seed):
        model, optimizer, scaler = state.values()
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.full((2, 5), seed + 1.0)).mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    assert resumes_exactly(run, make, advance)["scaler"].get_scale() == 2.0**19


def test_state_keeps_its_dtypes_and_absent_stays_absent(run):
    def make():
        model = mlp().bfloat16()
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    saved, live = make(), make()
    state = {"step": torch.tensor(3.0), "exp_avg": torch.randn(7, 5), "count": torch.tensor([2**40 + 1]), "by": "me"}
    saved["optim"].state[saved["model"][0].weight] = state
    waypost.save(run, saved)
    train(*live.values())
    waypost.load(run, live)
    assert [id(parameter) for parameter in live["optim"].state] == [id(live["model"][0].weight)]
    assert_same(live["optim"].state[live["model"][0].weight], state)


def test_state_follows_names_not_positions(run):
    model, live = mlp(0), mlp(1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    waypost.save(run, {"model": model, "optim": optimizer})
    backwards = torch.optim.Adam(reversed(list(live.parameters())))
    waypost.load(run, {"model": live, "optim": backwards})
    for one, other in zip(live.parameters(), model.parameters(), strict=True):
        assert_same(backwards.state[one], optimizer.state[other])


def test_groups_that_training_added_are_added_again(run):
    def make(seed):
        model = mlp(seed)
        return {"model": model, "optim": torch.optim.Adam(model[3].parameters())}

    def advance(state, seed):
        if seed == 0:
            state["optim"].add_param_group({"params": state["model"][0].parameters(), "lr": 0.5})
        three_steps(state, seed)

    assert [group["lr"] for group in resumes_exactly(run, make, advance)["optim"].param_groups] == [0.001, 0.5]


def test_parameters_outside_any_module_resume(run):
    def make(value):
        named, unnamed = nn.Parameter(torch.full((2,), value)), nn.Parameter(torch.ones(3))
        return {"named": named, "optim": torch.optim.Adam([named, unnamed])}

    saved, live = make(1.0), make(2.0)
    sum(p.sum() for p in saved["optim"].param_groups[0]["params"]).backward()
    saved["optim"].step()
    assert "optim/state/named/exp_avg" in waypost.save(run, saved).keys()  # noqa: SIM118
    waypost.load(run, live)
    assert_same(live["optim"].state_dict(), saved["optim"].state_dict())


def test_another_optimizer_other_groups_or_no_model_are_refused(run):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters()}]
    waypost.save(run, {"model": model, "optim": torch.optim.Adam(groups)})
    with pytest.raises(waypost.MismatchError, match="optim is a SGD, but was saved by a Adam"):
        waypost.load(run, {"model": model, "optim": torch.optim.SGD(model[0].parameters())})
    with pytest.raises(waypost.MismatchError, match="saved with different options"):
        waypost.load(run, {"model": model, "optim": torch.optim.Adam(model.parameters())})
    with pytest.raises(waypost.MismatchError, match="the model must be in the state"):
        waypost.load(run, {"optim": torch.optim.Adam(model.parameters())})


def test_an_optimizers_own_hooks_see_its_state(run):
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    optimizer.register_state_dict_post_hook(lambda _, state: {**state, "note": [1, 2]})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append((state["note"], len(state["state"]))))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    waypost.save(run, {"model": model, "optim": optimizer})
    waypost.load(run, {"model": model, "optim": optimizer})
    assert seen == [([1, 2], 4), 4]


@pytest.mark.parametrize("source", ["run", "file"])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(("was_last", "is_last"), [(True, True), (True, False), (False, True)])
def test_moments_come_back_in_the_layout_of_their_parameter(tmp_path, was_last, is_last, kernel, options, source):
    def job(channels_last):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 8, kernel).to(
            memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.1, **options)}

    def step(state, seed):
        weight = state["model"].weight
        weight.grad = torch.empty_like(weight).copy_(torch.rand(weight.shape, generator=torch.manual_seed(seed)))
        state["optim"].step()
        return weight

    old, new, path = job(was_last), job(is_last), tmp_path / ("run" if source == "run" else "old.pt")
    step(old, 1)
    if source == "run":
        waypost.save(path, old)
    else:
        torch.save({name: each.state_dict() for name, each in old.items()}, path)
    waypost.load(path, new)
    weight = new["model"].weight
    if options or source == "run":  # Otherwise the layout stays, as after torch.load.
        assert new["optim"].state[weight]["exp_avg"].stride() == weight.stride()
    assert torch.equal(step(new, 2), step(old, 2))


@pytest.mark.parametrize("source", ["run", "old.pt"])
def test_state_that_had_a_layout_of_its_own_keeps_it(tmp_path, source):
    def job():
        model = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optim": torch.optim.SGD(model.parameters())}

    old, new = job(), job()
    old["optim"].state[old["model"].weight]["flat"] = torch.rand(8, 4, 3, 3)
    waypost.save(tmp_path / "run", old)
    torch.save({name: each.state_dict() for name, each in old.items()}, tmp_path / "old.pt")
    waypost.load(tmp_path / source, new)
    assert new["optim"].state[new["model"].weight]["flat"].is_contiguous()
