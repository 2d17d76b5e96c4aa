"""What training changes in a model outside its state dict comes back, and what the script changes takes effect."""

import copy

import pytest
import torch
from kit import Box, assert_same, caught, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def live(run, build, total, *, spike=None, **options):
    """Train to step `total`, and return the model's tensors. The loss is NaN once, at step `spike`."""
    state, model, update = build()
    guard, spikes = waypost.Guard() if spike else None, [spike]
    with waypost.Checkpointer(run, state, every=2, guard=guard, **options) as checkpointer:
        for step in checkpointer.steps(total):
            update(step)
            checkpointer.observe(loss=float("nan") if step in spikes and spikes.pop() else 1.0)
    assert spike is None or not spikes
    return whole({**model.state_dict(), **dict(model.named_buffers())})


def freeze(model, optimizer):
    model[0].requires_grad_(False)


def unfreeze(model, optimizer):
    model[0].requires_grad_(True)


def unfreeze_and_add(model, optimizer):
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})


def tie(model, optimizer):
    model[1].weight = model[0].weight


def tie_the_first_to_the_second(model, optimizer):
    model[0].weight = model[1].weight


def share_memory(model, optimizer):
    model[1].weight.data = model[0].weight.data


def untie(model, optimizer):
    model[1].weight = nn.Parameter(model[1].weight.detach().clone())
    optimizer.add_param_group({"params": [model[1].weight]})


def untie_the_first(model, optimizer):
    model[0].weight = nn.Parameter(model[0].weight.detach().clone())
    optimizer.add_param_group({"params": [model[0].weight]})


def own_memory(model, optimizer):
    model[1].weight.data = model[1].weight.data.clone()


BEFORE = {unfreeze: freeze, unfreeze_and_add: freeze, untie: tie, untie_the_first: tie, own_memory: share_memory}


def changing(change, *, before=None, wrap=lambda model: model, item=lambda model: model, rank=0):
    def build():
        model = layers()
        if first := before or BEFORE.get(change):
            first(model, None)
        wrapped = wrap(model)
        chosen = [each for each in model.parameters() if each.requires_grad or change is not unfreeze_and_add]
        optimizer = torch.optim.SGD(chosen, 0.1, momentum=0.9)

        def update(step):
            if step == 3:
                change(model, optimizer)
            model.zero_grad()
            optimizer.zero_grad()
            batch = torch.randn(2, 4, generator=torch.Generator().manual_seed(step + 100 * rank))
            wrapped(batch).square().mean().backward()
            optimizer.step()

        return {"model": item(wrapped), "optim": optimizer}, model, update

    return build


def check(folder, build):
    unbroken = live(folder / "unbroken", build, 8)
    for total in (4, 6):  # What has come back is stored again.
        live(folder / "broken", build, total)
    assert_same(live(folder / "broken", build, 8), unbroken)
    for spike in (4, 6):  # Back to before the change, and to after it.
        assert_same(live(folder / f"spike at {spike}", build, 8, spike=spike), unbroken)


@pytest.mark.parametrize("change", [freeze, tie, tie_the_first_to_the_second, share_memory, *BEFORE])
def test_what_training_froze_or_tied_comes_back_at_a_resume_and_goes_back_in_a_rollback(tmp_path, change):
    check(tmp_path, changing(change))


@pytest.mark.parametrize("item", [Holder, waypost.Trainable, lambda model: {"inner": [model]}])
def test_it_does_so_wherever_the_model_is_in_the_state(tmp_path, item):
    check(tmp_path, changing(freeze, item=item))


def test_it_does_so_under_ddp_and_fsdp2(tmp_path):
    def sharded(model):
        mesh = init_device_mesh("cpu", (2,))
        return [fully_shard(each, mesh=mesh) for each in (*model, model)][-1]

    def replicated(model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    def work(rank):
        check(tmp_path / "ddp", changing(freeze, wrap=replicated, rank=rank))
        check(tmp_path / "frozen", changing(freeze, wrap=sharded, rank=rank))
        check(tmp_path / "unfrozen", changing(unfreeze, wrap=sharded, rank=rank))

    run_ranks(2, work)


def test_a_model_that_training_unfroze_and_wrapped_anew_is_refused_until_it_is_built_so(run):
    def work(rank):
        def start(total, *, is_frozen):
            model = layers()
            model[0].requires_grad_(not is_frozen)
            state = {"model": DistributedDataParallel(model)}
            with waypost.Checkpointer(run, state) as checkpointer:
                for step in checkpointer.steps(total):
                    if step == 2:
                        state["model"] = DistributedDataParallel(model.requires_grad_(True))

        start(3, is_frozen=True)
        kind, text = caught(start, 4, is_frozen=True)
        assert kind == "MismatchError" and "model/0.weight" in text and "DDP anew" in text
        start(4, is_frozen=False)

    run_ranks(2, work)


def test_a_tie_that_cannot_come_back_is_refused_until_the_script_makes_it(run):
    def transpose(model, optimizer):
        model[1].weight.data = model[0].weight.data.t()

    live(run, changing(transpose), 4)
    with pytest.raises(waypost.MismatchError, match=r"model/1\.weight was tied or untied by training"):
        live(run, changing(transpose), 6)
    resumed = live(run, changing(transpose, before=transpose), 6)
    assert_same(resumed, live(run.with_name("unbroken"), changing(transpose), 6))


def test_what_the_script_now_freezes_stays_frozen_beside_what_training_froze(run):
    saved = live(run, changing(freeze), 4)
    later = live(run, changing(freeze, before=lambda model, _: model[2].requires_grad_(False)), 6)
    assert [name for name in saved if not torch.equal(saved[name], later[name])] == ["1.weight", "1.bias"]


def test_a_fork_takes_what_was_frozen_under_its_new_name(run):
    live(run, changing(freeze), 4)
    fork = waypost.Fork(run, rename={"model": "net"}, without="optim")
    with waypost.Checkpointer(run.with_name("fork"), {"net": (model := layers())}, init_from=fork) as checkpointer:
        assert checkpointer.resume() == 4
    assert [each.weight.requires_grad for each in model] == [False, True, True]


def test_a_submodule_that_training_put_into_eval_mode_is_so_again(tmp_path):
    def add_norm(model, optimizer):
        model.append(nn.BatchNorm1d(4))

    check(tmp_path, changing(lambda model, _: model[3].eval(), before=add_norm))


def test_a_save_during_an_evaluation_does_not_resume_into_eval_mode(run):
    with waypost.Checkpointer(run, {"model": (model := layers())}) as checkpointer:
        checkpointer.resume()
        model.eval()
        checkpointer.save(1)
    with waypost.Checkpointer(run, {"model": (model := layers())}) as checkpointer:
        assert checkpointer.resume() == 1
    assert all(each.training for each in model.modules())


def test_a_parameter_outside_any_module_is_frozen_again(tmp_path):
    def build():
        model = nn.ParameterList([torch.ones(2)])

        def update(step):
            model[0].requires_grad &= step != 3
            model[0].data += model[0].requires_grad

        return {"gain": model[0]}, model, update

    check(tmp_path, build)


def test_a_tie_that_training_made_between_two_items_is_refused_until_the_script_makes_it(run):
    def build(*, is_tied=False):
        model = layers()
        if is_tied:
            tie(model, None)
        return {"a": model[0], "b": model[1]}, model, lambda step: step == 3 and tie(model, None)

    live(run, build, 4)
    with pytest.raises(waypost.MismatchError, match="b/weight was tied to a/weight by training"):
        live(run, build, 6)
    resumed = live(run, lambda: build(is_tied=True), 6)
    assert_same(resumed["1.weight"], layers()[0].weight.data)


class Router(nn.Module):
    def __init__(self, how="in place", seed=0):
        super().__init__()
        self.scale, self.seen = nn.Parameter(torch.ones(4)), 0
        start = None if how == "from None" else torch.rand(4, generator=torch.Generator().manual_seed(seed))
        if how != "registered late":
            self.register_buffer("counts", start, persistent=False)
        self.register_buffer("total", torch.zeros(()))
        self._forward = {"in place": self._add, "through data": self._add_data}.get(how, self._append)

    def forward(self, x):
        self._forward(x)
        self.total += self.counts.sum()

    def _add(self, x):
        self.seen += 1
        self.counts += x * self.seen

    def _add_data(self, x):
        self.counts.data.add_(x)

    def _append(self, x):
        before = [] if getattr(self, "counts", None) is None else [self.counts]
        self.register_buffer("counts", torch.cat([*before, x]), persistent=False)


def routing(*args, rank=0, item=lambda model: model):
    def build():
        model = Router(*args)
        return {"model": item(model)}, model, lambda step: model(torch.arange(4.0) * step + rank)

    return build


@pytest.mark.parametrize("how", ["in place", "through data", "growing", "from None", "registered late"])
def test_a_non_persistent_buffer_that_training_changed_comes_back(tmp_path, how):
    check(tmp_path, routing(how))


def test_it_comes_back_behind_another_object_and_after_another_random_start(tmp_path):
    check(tmp_path, routing(item=Holder))
    live(tmp_path / "run", routing(), 4)
    assert_same(live(tmp_path / "run", routing("in place", 1), 8), live(tmp_path / "whole", routing(), 8))


def test_each_rank_gets_its_own_counts_and_another_number_of_ranks_the_firsts(tmp_path):
    def work(rank):
        check(tmp_path, routing(rank=rank))
        return live(tmp_path / "broken", routing(rank=rank), 8)

    first, second = run_ranks(2, work)
    assert not torch.equal(first["counts"], second["counts"])
    assert_same(live(tmp_path / "broken", routing(), 8), first)


class Angles(nn.Module):
    """With a cache that grows, and keeps its length in an attribute."""

    def __init__(self, base, length):
        super().__init__()
        self.base, self.length = base, 0
        self.layer = nn.Linear(1, 1)
        self.register_buffer("rates", base ** -torch.arange(3.0), persistent=False)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("cache", None, persistent=False)
        self.grow(length)

    def grow(self, length):
        if length > self.length:
            self.length, self.cache = length, torch.outer(torch.arange(float(length)), self.rates).cos()

    def forward(self, position):
        self.grow(position + 1)
        self.total += self.cache[position]


def caching(base, length):
    def build():
        torch.manual_seed(0)
        model = Angles(base, length)
        return {"model": model}, model, model

    return build


@pytest.mark.parametrize("length", [0, 2])
def test_a_cache_that_grows_does_no_harm_and_follows_a_changed_setting(tmp_path, length):
    check(tmp_path, caching(10.0, length))
    changed, fresh = live(tmp_path / "broken", caching(2.0, length), 9), Angles(2.0, 10)
    assert_same([changed["rates"], changed["cache"]], [fresh.rates, fresh.cache])


def test_a_model_whose_weights_were_assigned_keeps_the_buffer_that_the_script_computes(run):
    def build(base):
        model = Angles(base, 2)
        model.layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)}, assign=True)
        return {"model": model}, model, lambda step: None

    live(run, lambda: build(10.0), 2)
    assert_same(live(run, lambda: build(2.0), 4)["rates"], Angles(2.0, 2).rates)


def averaging(*, is_built=False, nested=False):
    def build():
        model = layers()
        holder = {"ema": copy.deepcopy(model) if is_built else None}

        def update(step):
            if step == 3 and (holder["ema"] is None or is_built):
                holder["ema"] = copy.deepcopy(model)
            with torch.no_grad():
                model[0].weight += step if holder["ema"] is None or step < 3 else holder["ema"][0].weight.mul_(0.5)

        if not nested:
            holder["model"] = model
        return {"model": model, "more": holder} if nested else holder, model, update

    return build


@pytest.mark.parametrize("key", ["ema", "more/ema"])
def test_an_item_that_training_made_a_module_is_refused_by_name_with_a_remedy_that_works(tmp_path, key):
    late, built = averaging(nested="/" in key), averaging(nested="/" in key, is_built=True)
    unbroken = live(tmp_path / "unbroken", late, 8)
    assert_same(live(tmp_path / "spike", late, 8, spike=4), unbroken)
    for total in (2, 4):
        live(run := tmp_path / str(total), late, total)
        if total > 2:
            with pytest.raises(waypost.MismatchError, match=f'{key} was an object.*allow_missing="{key}"'):
                live(run, late, 8)
        assert_same(live(run, built, 8, allow_missing=key), unbroken)


def test_an_object_whose_state_is_no_dict_is_not_taken_for_a_missing_one(run):
    for total in (1, 2):
        with waypost.Checkpointer(run, {"box": (box := Box([]))}) as checkpointer:
            for step in checkpointer.steps(total):
                box.state.append(step)
    assert box.state == [1, 2]


def with_norms():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)))


def train_once(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()


def training(model):
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def flags(model):
    return [each.requires_grad for each in model.parameters()], [each.training for each in model.modules()]


def freeze_the_first(model):
    model[0].requires_grad_(False).eval()


@pytest.mark.parametrize("trained", [lambda model: None, freeze_the_first])
@pytest.mark.parametrize("call", ["save", "maybe_save"])
@pytest.mark.parametrize(
    "evaluate",
    [
        lambda model: model[1].eval(),
        lambda model: model.requires_grad_(False),
        lambda model: model.eval().requires_grad_(False),
    ],
)
def test_an_evaluation_around_a_save_by_hand_is_not_stored_and_what_training_froze_is(run, evaluate, call, trained):
    state = training(model := with_norms())
    with waypost.Checkpointer(run, state, every=1) as checkpointer:
        checkpointer.resume()
        trained(model)
        train_once(*state.values())
        wanted = flags(model)
        evaluate(model)
        getattr(checkpointer, call)(1)
    for step in (1, 2):  # What has come back is stored again, also without a step.
        with waypost.Checkpointer(run, training(model := with_norms())) as checkpointer:
            assert (checkpointer.resume(), flags(model)) == (step, wanted)
            evaluate(model)
            checkpointer.save(step + 1)


def test_a_part_that_is_frozen_just_before_a_save_by_hand_is_frozen_again(run):
    with waypost.Checkpointer(run, state := training(model := layers())) as checkpointer:
        train_once(*state.values())
        model[0].requires_grad_(False)
        checkpointer.save(1)
    assert stage(run, training(layers()), 2) == flags(model)


def stage(run, state, total, *, freeze_at=None):
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in checkpointer.steps(total):
            if step == freeze_at:
                freeze_the_first(state["model"])
            train_once(*state.values())
    return flags(state["model"])


def test_another_run_takes_a_model_as_it_finds_it(tmp_path):
    def script(edit, total):
        stage(tmp_path / "first", training(model := with_norms()), 2)
        edit(model)
        return stage(tmp_path / "second", training(model), total)

    assert script(freeze_the_first, 2) != flags(with_norms())
    assert script(lambda model: None, 4) == flags(with_norms())


def test_what_training_froze_is_stored_by_a_second_checkpointer_and_beside_another_runs(run):
    stage(run, state := training(model := with_norms()), 2, freeze_at=2)
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in checkpointer.steps(4):
            with waypost.Checkpointer(run.with_name("other"), {"model": model}) as other:
                other.resume()
                other.save(step)
    assert stage(run, training(with_norms()), 5) == flags(model) != flags(with_norms())


def test_what_the_script_unfreezes_between_two_checkpointers_trains_until_training_freezes_it_again(run):
    def script(total):
        stage(run, state := training(model := with_norms()), 2, freeze_at=2)
        model.requires_grad_(True).train()
        return stage(run, state, total, freeze_at=5)

    assert script(2) == script(4) == flags(with_norms())
    assert script(6) == script(8) != flags(with_norms())


def test_what_the_script_freezes_after_a_break_stays_frozen_as_the_state_goes_back(run):
    with waypost.Checkpointer(run, state := training(model := with_norms()), every=2) as checkpointer:
        for step in checkpointer.steps(9):
            if step == 3:
                model[1].requires_grad_(False)
                break
        model[0].requires_grad_(False).eval()
        assert list(checkpointer.steps(4)) == [3, 4]
    freeze_the_first(wanted := with_norms())
    assert flags(state["model"]) == flags(wanted)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_sparse_buffer_comes_back_if_training_changed_it(run, layout, in_place):
    def go(total, start):
        model = nn.Module()
        for name in ("changed", "computed"):
            model.register_buffer(name, (torch.eye(3) * start).to_sparse(layout=layout), persistent=False)
        with waypost.Checkpointer(run, {"model": model}) as checkpointer:
            for _ in checkpointer.steps(total):
                if in_place:
                    model.changed.values().data.mul_(2)
                else:
                    model.changed = model.changed * 2
        return [each.to_dense()[0, 0].item() for each in model.buffers()]

    assert [go(2, 1), go(4, 1)] == [[4, 1], [16, 1]]
    assert go(4, 3)[1] == 3
