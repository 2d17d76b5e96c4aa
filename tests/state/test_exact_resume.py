"""Scripts as people write them end, after a restart, bit for bit where they would have without one."""

import contextlib
import functools
import itertools

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
import torchmetrics
from kit import Box, assert_same, caught, mlp, whole
from omegaconf import OmegaConf
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|torch.ao.quantization|reduce_range)")


def life(run, build, total):
    """`build` gives a state, a function that does one step, and one that gives the result."""
    torch.manual_seed(0)
    state, step, result = build()
    torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    with waypost.Checkpointer(run, state) as checkpointer:
        for number in checkpointer.steps(total):
            step(number)
    return whole(result())


def check(folder, build, stops=(1, 6, 7), total=11):
    unbroken = life(folder / "unbroken", build, total)
    for stop in stops:
        life(folder / "broken", build, stop)
    assert_same(life(folder / "broken", build, total), unbroken)


def script(model, optimizer, *, accumulate=1, zero=None, no_sync=contextlib.nullcontext, inputs=5, **more):
    def step(number):
        with no_sync() if number % accumulate else contextlib.nullcontext():
            model(torch.randn(6, inputs)).square().mean().backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad(**zero or {})
            if "sched" in more:
                more["sched"].step()

    return {"model": model, "optim": optimizer, **more}, step, lambda: dict(model.state_dict())


def stored_keys(run):
    return list(waypost.checkpoints(run)[-1]._stored.record().entries)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, **options)


GALORE = {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
OPTIMIZERS = {
    "Lookahead": lambda model: pytorch_optimizer.Lookahead(adam(model), k=3),
    "a wrapper in a wrapper": lambda model: pytorch_optimizer.OrthoGrad(pytorch_optimizer.Lookahead(adam(model), k=3)),
    "TRAC": lambda model: pytorch_optimizer.TRAC(adam(model)),
    "GaLore": lambda model: pytorch_optimizer.GaLore([{"params": [model[0].weight], **GALORE}]),
    "Shampoo": lambda model: pytorch_optimizer.ScalableShampoo(model.parameters(), start_preconditioning_step=2),
    "OmegaConf": lambda model: torch.optim.RAdam(model.parameters(), betas=OmegaConf.create({"b": [0.9, 0.95]}).b),
    "a function among the options": lambda model: torch.optim.SGD([{"params": model.parameters(), "f": print}], 0.1),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_that_torch_save_resumes(tmp_path, make):
    check(tmp_path, lambda: script(model := mlp(), make(model)))


class Hiding(torch.optim.Optimizer):
    """Its `state_dict()` has nothing of the optimizer that does the work."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups, lr=0.01)

    def step(self):
        self.base.step()


def test_an_optimizer_that_its_wrapper_leaves_out(tmp_path):
    check(tmp_path, lambda: script(model := mlp(), Hiding(model.parameters())))


def test_a_wrapper_over_fsdp_moves_to_another_number_of_ranks(run):
    def work(rank, total):
        model = fully_shard(mlp())
        state, step, _ = script(model, pytorch_optimizer.ScheduleFreeWrapper(adam(model)))
        state["optim"].train()
        with waypost.Checkpointer(run, state) as checkpointer:
            for number in checkpointer.steps(total):
                step(number)
        optimizer = state["optim"]
        return whole([[optimizer.state[p], optimizer.optimizer.state[p]] for p in model.parameters()])

    assert_same(run_ranks(2, work, 4)[0], run_ranks(3, work, 4)[0])


def test_milestones_from_omegaconf(tmp_path):
    def build():
        optimizer, schedulers = adam(model := mlp()), torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.9)]
        return script(model, optimizer, sched=schedulers.SequentialLR(optimizer, parts, OmegaConf.create([4])))

    check(tmp_path, build)


class Plain:
    __slots__ = ("__dict__", "slot")


class Options(dict):
    pass


class Finalised:
    def __del__(self):
        pass


class Rebuilt:
    def __setstate__(self, state):
        raise AssertionError("a load ran a class's code")


def test_plain_objects_in_a_state_dict_come_back_with_their_class_and_their_sharing(run):
    plain = Plain()
    plain.slot, plain.values = 3, Options(a=torch.ones(2))
    waypost.save(run, {"o": Box({"one": plain, "two": plain})})
    waypost.load(run, {"o": (box := Box({}))})
    one, two = box.state.values()
    assert (type(one), type(one.values), one.slot) == (Plain, Options, 3) and one is two
    assert_same(one.values["a"], torch.ones(2))


@pytest.mark.parametrize("make", [Finalised, Rebuilt, object, functools.partial(open, __file__)])
def test_an_object_that_could_not_be_made_without_running_code_is_refused(run, make):
    with pytest.raises(waypost.CheckpointError, match="o/bad"):
        waypost.save(run, {"o": Box({"bad": make()})})


def test_lazy_modules_and_one_that_never_runs(tmp_path):
    def build():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        model[0].unused = nn.LazyLinear(3)
        state, step, _ = script(model, adam(model))
        return state, step, lambda: [model[0].weight, model[1].running_var]

    check(tmp_path, build)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)
        self.register_buffer("seen", torch.zeros(1))
        self.register_buffer("first", None)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[0, :1]])
        self.first = x[0].clone() if self.first is None else self.first
        return super().forward(x + self.seen.mean() + self.first)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen, self.first = (torch.empty_like(state[prefix + name]) for name in ("seen", "first"))
        super()._load_from_state_dict(state, prefix, *rest)


def quantized():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(5, 3))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    return torch.ao.quantization.prepare_qat(model)


@pytest.mark.parametrize("make", [Growing, lambda: nn.Sequential(Growing()), quantized])
def test_buffers_that_a_load_hook_resizes_or_makes(tmp_path, make):
    check(tmp_path, lambda: script(model := make(), adam(model)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_between_two_optimizer_steps(tmp_path, set_to_none):
    build = lambda: script(model := mlp(), adam(model), accumulate=4, zero={"set_to_none": set_to_none})  # noqa: E731
    check(tmp_path, build, stops=(1, 4, 6), total=12)
    assert not [key for key in stored_keys(tmp_path / "broken") if "/gradients/" in key]


def test_gradients_that_were_applied_are_not_stored(run):
    optimizer = adam(model := mlp())
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
        for _ in checkpointer.steps(2):
            optimizer.zero_grad()
            model(torch.ones(5)).backward()
            optimizer.step()
    assert model[0].weight.grad is not None and not [key for key in stored_keys(run) if "gradients" in key]


def test_going_back_drops_the_gradients_of_the_step_that_was_cut_short(tmp_path):
    expected = life(tmp_path / "unbroken", lambda: script(model := mlp(), adam(model)), 6)
    state, step, result = script(model := mlp(), adam(model))
    torch.manual_seed(1)
    with waypost.Checkpointer(tmp_path / "broken", state, every=2) as checkpointer:
        for number in checkpointer.steps(6):
            if number == 4:
                model(torch.ones(5)).backward()
                break
            step(number)
        for number in checkpointer.steps(6):
            step(number)
    assert_same(whole(result()), expected)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_master_weights_that_only_the_optimizer_holds(tmp_path, accumulate):
    def build():
        model = nn.Linear(5, 3, bias=False).bfloat16()
        master = model.weight.detach().float().requires_grad_()
        optimizer = torch.optim.AdamW([master], 0.001)

        def step(number):
            model(torch.randn(6, 5).bfloat16()).square().mean().backward()
            if number % accumulate == 0:
                master.grad, model.weight.grad = model.weight.grad.float(), None
                optimizer.step()
                model.weight.data.copy_(master)

        return {"model": model, "optim": optimizer}, step, lambda: master

    check(tmp_path, build)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, pytorch_optimizer.Lookahead])
def test_groups_and_tensor_options_that_the_script_holds(tmp_path, wrap):
    def build():
        model, rate = mlp(), torch.tensor(0.01)
        optimizer = wrap(torch.optim.AdamW([{"params": [p]} for p in model.parameters()], rate))
        groups, first = optimizer.param_groups, optimizer.param_groups[0]
        state, step, result = script(model, optimizer)

        def decaying(number):
            rate.mul_(0.9)
            first["weight_decay"], groups[1]["eps"] = 0.1 / number, 0.01 * number
            step(number)

        return state, decaying, result

    check(tmp_path, build)


def metrics():
    kinds = torchmetrics.classification
    group = torchmetrics.MetricCollection([kinds.BinaryAccuracy(), kinds.BinaryRecall(), kinds.BinaryAUROC()])
    return nn.ModuleDict({"group": group, "most": torchmetrics.MaxMetric(), "mean": torchmetrics.MeanMetric()})


def feed(each):
    scores = torch.randint(100, (8,)) / 128
    each.group.update(scores, torch.arange(8) % 2)
    each.most.update(scores)
    each.mean.update(scores)


def computed(each):
    return {name: each[name].compute() for name in each}


def test_running_metrics(tmp_path):
    def build():
        each = metrics()
        return {"metrics": each}, lambda _: feed(each), lambda: computed(each)

    check(tmp_path, build)


def test_metrics_that_wrap_others(tmp_path):
    def build():
        window, seen = torchmetrics.aggregation.RunningMean(window=4), []
        extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())
        rounds = torchmetrics.wrappers.MetricTracker(torchmetrics.MeanMetric(), maximize=True)

        def step(number):
            if number % 4 == 1:
                rounds.increment()
            for metric in (window, extremes, rounds):
                metric.update(torch.rand(3))
            seen.append([window.compute(), extremes.compute(), rounds.compute_all()])

        return {"window": window, "extremes": extremes, "rounds": rounds, "seen": seen}, step, lambda: seen

    check(tmp_path, build)


def test_running_metrics_add_up_to_the_same_on_another_number_of_ranks(run):
    def work(rank):
        torch.manual_seed(rank)
        with waypost.Checkpointer(run, {"metrics": (each := metrics())}) as checkpointer:
            for _ in checkpointer.steps(3):
                feed(each)
        return computed(each)

    assert_same(run_ranks(2, work)[0], run_ranks(3, work)[0])


def test_a_new_run_does_not_inherit_running_metrics(tmp_path):
    feed(each := metrics())
    waypost.save(tmp_path / "base", {"model": each})
    with waypost.Checkpointer(tmp_path / "new", {"model": (each := metrics())}, init_from=tmp_path / "base") as new:
        new.resume()
    assert each.mean.weight == 0


class Owning(torch.optim.Optimizer):
    """Each parameter's momentum is kept by one rank, as Muon's is."""

    def __init__(self, parameters, *, placeholders):
        super().__init__(parameters, {"placeholders": placeholders})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for number, parameter in enumerate(group["params"]):
            owner = number % dist.get_world_size()
            if group["placeholders"] or owner == dist.get_rank():
                self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            if owner == dist.get_rank():
                parameter -= 0.1 * self.state[parameter]["momentum"].lerp_(parameter.grad, 0.1)
            dist.broadcast(parameter, owner)


@pytest.mark.parametrize("placeholders", [False, True])
def test_state_that_one_rank_owns_follows_every_change_of_ranks(tmp_path, placeholders):
    def work(rank, name, total):
        optimizer = Owning((model := mlp()).parameters(), placeholders=placeholders)
        with waypost.Checkpointer(tmp_path / name, {"model": model, "optim": optimizer}) as checkpointer:
            for step in checkpointer.steps(total):
                optimizer.zero_grad()
                model(torch.full((5,), step / 10)).square().backward()
                optimizer.step()
        return whole(dict(model.state_dict()))

    for size, total in [(2, 2), (3, 4), (3, 5), (2, 7), (1, 8), (3, 9)]:
        run_ranks(size, work, "resized", total)
    assert_same(run_ranks(2, work, "resized", 11)[0], run_ranks(1, work, "unbroken", 11)[0])


def test_two_keys_that_share_a_live_container_or_tensor_get_their_own_values(run):
    saved = {name: {"loss": [loss], "w": torch.full((2,), loss)} for name, loss in [("best", 0.1), ("last", 0.9)]}
    waypost.save(run, saved)
    start = {"loss": [], "w": torch.zeros(2)}
    waypost.load(run, state := {"best": start, "last": start})
    assert_same(state, saved)


@pytest.mark.parametrize("was_shared", [True, False])
@pytest.mark.parametrize("is_shared", [True, False])
def test_containers_come_back_shared_exactly_if_they_were(run, was_shared, is_shared):
    def state(shared, first):
        return {"a": {"log": first}, "b": first if shared else list(first)}

    with waypost.Checkpointer(run, state(was_shared, [1])) as checkpointer:
        checkpointer.save(1)
    with waypost.Checkpointer(run, live := state(is_shared, [])) as checkpointer:
        checkpointer.resume()
    assert live == state(False, [1]) and (live["a"]["log"] is live["b"]) == was_shared


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_stateful_loader_whose_iterator_is_made_before_or_after_the_resume(tmp_path, workers, is_early):
    def build():
        loader, seen = StatefulDataLoader(range(5), shuffle=True, num_workers=workers), []
        later = itertools.chain.from_iterable(itertools.repeat(loader))
        batches = itertools.chain(iter(loader), later) if is_early else later
        return {"data": loader, "seen": seen}, lambda _: seen.extend([next(batches), torch.rand(1)]), lambda: seen

    check(tmp_path, build, stops=(2, 5, 7))


class Rotary(nn.Module):
    def __init__(self, base=10.0):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.register_buffer("angles", base ** -torch.arange(5.0), persistent=False)

    def forward(self, x):
        return self.second(self.first(x) * self.angles)


@pytest.mark.parametrize("how", ["meta", "to_empty", "sharded"])
def test_a_model_that_is_built_without_values(tmp_path, how):
    def work(rank):
        def build(device):
            with torch.device(device):
                model = Rotary()
            if how == "sharded":
                fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            if how == "to_empty" and device == "meta":
                model.to_empty(device="cpu")
                model.second.weight = model.first.weight
            return script(model, adam(model))

        unbroken = life(tmp_path / "unbroken", lambda: build("cpu"), 6)
        life(tmp_path / "broken", lambda: build("cpu"), 3)
        assert_same(life(tmp_path / "broken", lambda: build("meta"), 6), unbroken)

    run_ranks(2 if how == "sharded" else 1, work)


def test_a_buffer_that_the_script_now_computes_differently_stays(run):
    assert "angles" not in str(waypost.save(run, {"model": Rotary()}).keys())
    waypost.load(run, {"model": (model := Rotary(base=2.0))})
    assert_same(model.angles, Rotary(base=2.0).angles)


def test_a_buffer_on_the_meta_device_that_is_not_stored_is_refused_before_anything_changes(run):
    waypost.save(run, {"model": dict(Rotary().state_dict())})
    with pytest.raises(waypost.MismatchError, match="model/angles is a non-persistent buffer"):
        waypost.load(run, {"model": (model := Rotary().to("meta"))})
    assert model.first.weight.is_meta


def test_weights_that_are_partitioned_out_of_sight_are_refused(run):
    waypost.save(run, {"model": mlp()})
    model = nn.LayerNorm(4)
    model.weight.data, model.weight.ds_numel = torch.empty(0), 4  # As DeepSpeed leaves it.
    for kind, text in (
        caught(waypost.save, run, {"model": model}, step=1),
        caught(waypost.load, run, {"model": model}),
    ):
        assert kind == "UnsavableError" and "model/weight is empty" in text and "ZeRO stage 3" in text


def wide():
    return nn.Sequential(nn.Linear(5, 700), nn.BatchNorm1d(700), nn.Linear(700, 700), nn.GELU(), nn.Linear(700, 5))


class Trainer:
    def __init__(self, model, optimizer):
        self.parts = {"model": model, "optim": optimizer}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def app_state(model, optimizer):
    class AppState:
        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

        def load_state_dict(self, state):
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])

    return AppState()


def test_gradients_that_wait_behind_a_trainer(tmp_path):
    def build():
        optimizer = adam(model := mlp())
        return {"trainer": Trainer(model, optimizer)}, *script(model, optimizer, accumulate=3)[1:]

    check(tmp_path, build)


DDP_CASES = {
    "defaults": {},
    "small buckets": {"bucket_cap_mb": 0.01},
    "bucket views": {"gradient_as_bucket_view": True, "accumulate": 3},
    "bucket views that stay": {"gradient_as_bucket_view": True, "find_unused_parameters": True, "zero": True},
    "static graph": {"static_graph": True},
    "unused parameters": {"find_unused_parameters": True},
    "accumulation": {"accumulate": 3},
    "the module alone": {"inner": True},
    "hooks": {"hooks": True},
    "behind a trainer": {"accumulate": 3, "holder": Trainer},
    "behind DCP's helpers": {"holder": app_state},
}


@pytest.mark.parametrize("case", DDP_CASES)
def test_ddp_on_three_ranks(tmp_path, case):
    def build():
        options, calls = dict(DDP_CASES[case]), {"gradients": 0, "last buckets": 0}
        accumulate, inner, hooks, holder = (options.pop(name, 0) for name in ("accumulate", "inner", "hooks", "holder"))
        zero = {"set_to_none": not options.pop("zero", False)}
        model = DistributedDataParallel(wide(), **options)
        how = {"accumulate": accumulate or 1, "no_sync": model.no_sync, "zero": zero}
        state, step, _ = script(model, adam(model), calls=calls, **how)
        if holder:
            state = {"app": holder(model, state["optim"])}

        def counted(_, bucket):
            calls["last buckets"] += bucket.is_last()
            return allreduce_hook(None, bucket)

        if hooks:
            model.register_comm_hook(None, counted)
            model.module[0].weight.register_hook(lambda _: calls.update(gradients=calls["gradients"] + 1))
        return state | {"model": model.module} if inner else state, step, lambda: [dict(model.state_dict()), calls]

    run_ranks(3, lambda rank: check(tmp_path, build, stops=(1, 2, 3, 7)))


def test_ddp_that_wraps_the_model_only_after_the_resume(tmp_path):
    def job(run, total):
        torch.manual_seed(0)
        optimizer = adam(model := wide())
        torch.manual_seed(1 + dist.get_rank())
        with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
            checkpointer.resume()
            _, step, result = script(DistributedDataParallel(model), optimizer)
            for number in checkpointer.steps(total):
                step(number)
        return whole(result())

    def work(rank):
        job(tmp_path / "broken", 3)
        assert_same(job(tmp_path / "broken", 6), job(tmp_path / "unbroken", 6))

    run_ranks(3, work)


@pytest.mark.parametrize("off", [None, "set_requires_gradient_sync", "set_requires_all_reduce"])
def test_gradients_that_fsdp_accumulates(tmp_path, off):
    def build():
        shape = (2, 1) if off == "set_requires_all_reduce" else (2,)
        model = fully_shard(mlp(), mesh=init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)]))

        @contextlib.contextmanager
        def no_sync():
            getattr(model, off or "train")(not off)
            yield
            getattr(model, off or "train")(True)

        return script(model, adam(model), accumulate=4, no_sync=no_sync, zero={"set_to_none": False})

    run_ranks(2, lambda rank: check(tmp_path, build, stops=(2, 4, 7), total=12))
    assert not [key for key in stored_keys(tmp_path / "broken") if "/gradients/" in key]


def test_gradients_that_ddp_had_yet_to_average_keep_their_average_on_other_ranks(run):
    def work(rank, total):
        model = DistributedDataParallel(mlp())
        state, step, _ = script(model, adam(model), accumulate=4, no_sync=model.no_sync)
        torch.manual_seed(rank)
        with waypost.Checkpointer(run, state) as checkpointer:
            for number in checkpointer.steps(total):
                step(number)
        return model.module[0].weight.grad

    one, other = run_ranks(2, work, 2)
    assert_same(run_ranks(3, work, 2), [(one + other) / 2] * 3)


def test_a_compiled_optimizer_step(tmp_path):
    def build():
        optimizer = adam(model := mlp())
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return script(model, optimizer, accumulate=2)

    check(tmp_path, build, stops=(3,), total=6)
