"""`overlap=True`: the copy runs beside forward and backward, and never yields a mixed state."""

import threading
from contextlib import contextmanager

import pytest
import torch
from jobs import until
from kit import assert_same, caught, mlp, train, whole
from ranks import run_alone, run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import waypost
from waypost.saving import overlap, staging
from waypost.state import torch_private
from waypost.state.memory import DTYPES


@contextmanager
def late_copy():
    """Holds the background copy back until somebody waits for it, and yields the list of those that did."""
    copy_all, settle = torch_private.copy_all, overlap.Overlap._settle
    wanted, waiters = threading.Event(), []

    def held_back(targets, sources):
        assert threading.current_thread().name != "waypost-save" or wanted.wait(60), "nobody waited for the copy"
        copy_all(targets, sources)

    def waiting(self):
        waiters.append("step" if self._held_up_at else "call")
        wanted.set()
        settle(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "_WORTH_WAITING_BYTES", 0)  # So that small models do for large ones.
        patch.setattr(torch_private, "copy_all", held_back)
        patch.setattr(overlap.Overlap, "_settle", waiting)
        yield waiters


def trained(model=None, kind=torch.optim.AdamW, **options):
    model = model or mlp()
    optimizer = kind(model.parameters(), lr=0.1, **options)
    train(model, optimizer)
    return {"model": model, "optim": optimizer}


def contents(state):
    holder = getattr(state["optim"], "optim", state["optim"])
    return whole([dict(state["model"].state_dict()), holder.state_dict()["state"]])


def check_a_step_beside_the_copy(run, state, step=None):
    before = contents(state)
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        with late_copy() as waiters:
            pending = checkpointer.save(1)
            call_s = pending.stall_seconds
            state["model"](torch.randn(4, 5)).sum().backward()
            assert not pending.done()
            (step or state["optim"].step)()
        assert waiters == ["step"]
        pending.wait()
        assert pending.stall_seconds > call_s
        assert not torch.equal(next(iter(contents(state)[0].values())), next(iter(before[0].values())))
    waypost.load(run, state)
    assert_same(contents(state), before)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_the_step_waits_and_buffers_are_copied_at_once(run, options):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 1))
    check_a_step_beside_the_copy(run, trained(model, **options))


def test_an_optimizer_outside_the_state_waits_too(run):
    state = trained()
    check_a_step_beside_the_copy(run, state, torch.optim.SGD(state["model"].parameters(), lr=1, fused=True).step)


def test_a_compiled_step_waits(run):
    def work(_):
        state = trained()
        step = torch.compile(lambda: state["optim"].step(), backend="eager")
        step()
        check_a_step_beside_the_copy(run, state, step)

    run_alone(work)


def test_sharded_and_replicated_states(tmp_path):
    def work(rank):
        check_a_step_beside_the_copy(tmp_path / "fsdp", trained(fully_shard(mlp())))
        check_a_step_beside_the_copy(tmp_path / "ddp", trained(nn.parallel.DistributedDataParallel(mlp())))
        zero = trained(
            nn.parallel.DistributedDataParallel(mlp()), ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam
        )
        check_a_step_beside_the_copy(tmp_path / "zero", zero)

    run_ranks(2, work)


CHANGES = {
    "model/0.weight": lambda state: state["model"][0].weight.clamp_(-0.1, 0.1),
    "model/0.bias": lambda state: state["model"][0].bias[:1].zero_(),
    "model/0.weight and 3 more": lambda state: state["model"].load_state_dict(mlp(1).state_dict()),
    "optim/state/model/0.bias/exp_avg": lambda state: state["optim"].state[state["model"][0].bias]["exp_avg"].zero_(),
}


@pytest.mark.parametrize("key", CHANGES)
def test_a_change_before_the_step_fails_that_save_alone(run, key):
    state = trained()
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        checkpointer.save(1).wait()
        with late_copy(), torch.no_grad():
            pending = checkpointer.save(2)
            CHANGES[key](state)
            state["optim"].step()
        with pytest.raises(waypost.CheckpointError, match=f"Step 2 was not saved: {key} changed.*Step 1 is intact"):
            pending.wait()
        checkpointer.save(3)
    assert [checkpoint.step for checkpoint in waypost.checkpoints(run)] == [1, 3]


@pytest.mark.parametrize("through_local", [False, True])
def test_a_change_to_one_ranks_shard_fails_the_save_on_all(run, through_local):
    def work(rank):
        state = trained(fully_shard(mlp()))
        weight = state["model"][0].weight
        with waypost.Checkpointer(run, state, overlap=True) as checkpointer, late_copy(), torch.no_grad():
            pending = checkpointer.save(1)
            if rank == 1:
                (weight.to_local() if through_local else weight).mul_(2)
            return caught(pending.wait)

    for name, text in run_ranks(2, work):
        assert name == "CheckpointError" and "model/0.weight changed" in text
    assert waypost.checkpoints(run) == []


def wide():
    return trained(nn.Sequential(nn.Linear(5, 1000), nn.Linear(1000, 1)))


@pytest.mark.parametrize(
    ("earlier_saves", "write"), [(0, lambda data: data[7, 3].add_(1)), (0, torch.Tensor.neg_), (2, torch.Tensor.neg_)]
)
def test_a_write_that_torch_does_not_count_is_not_committed(run, earlier_saves, write):
    state = wide()
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        for step in range(earlier_saves):
            checkpointer.save(step)
            train(state["model"], state["optim"])
        checkpointer.wait()
        with late_copy() as waiters:
            pending = checkpointer.save(5)
            write(state["model"][0].weight.data)
            state["optim"].step()
        assert waiters[-1] == "step"
        with pytest.raises(waypost.CheckpointError, match="Step 5 was not saved: model/0.weight changed"):
            pending.wait()
    assert [each.step for each in waypost.checkpoints(run)] == list(range(earlier_saves))


def test_a_write_that_the_first_copy_escaped_by_luck_turns_overlap_off(run, caplog):
    state = wide()
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        pending = checkpointer.save(1)
        until(pending.done, "the save")
        state["model"][0].weight.data[7, 3] += 1
        state["optim"].step()
        assert "model/0.weight was written between a save and the next optimizer step" in caplog.text
        with late_copy() as waiters:
            checkpointer.save(2).wait()
        assert waiters == []


@pytest.mark.parametrize("tier", [False, True])
def test_a_loop_whose_save_is_mixed_on_one_rank_saves_again_and_goes_on(tmp_path, tier):
    def work(rank):
        state, held = wide(), {}
        options = {"local": waypost.Local(tmp_path / "tier", every=100)} if tier else {}
        with (
            waypost.Checkpointer(tmp_path / "run", state, every=10, overlap=True, **options) as checkpointer,
            late_copy(),
        ):
            for step in checkpointer.steps(19):
                if rank == 1:
                    state["model"][0].weight.data.neg_()
                train(state["model"], state["optim"])
                until(lambda: not checkpointer._core.tier.is_busy, "the save")
                torch.distributed.barrier()  # As training's collectives would, or a rank could run steps ahead.
                held[step] = whole(state["model"][0].weight)
        saved = {each.step: each.read("model/0.weight", rank=rank) for each in waypost.checkpoints(tmp_path / "run")}
        assert_same({step: weight.data for step, weight in saved.items()}, {step: held[step].data for step in saved})
        return list(saved)

    assert run_ranks(2, work)[0] in ([11, 19], [12, 19])


def test_what_no_optimizer_holds_may_change_at_once(run):
    state = trained() | {"average": mlp(1), "tokens": torch.zeros(3)}
    before = whole(state["average"][0].weight)
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer, late_copy():
        pending = checkpointer.save(1)
        state["average"][0].weight.data.mul_(0.5)
        state["tokens"] += 1
        assert_same(pending.wait().read("average/0.weight").data, before)
        assert pending.wait().read("tokens").sum() == 0


def test_a_parameter_that_is_given_other_memory_is_saved_as_it_was(run):
    weight = nn.Parameter(torch.ones(3))
    state = {"weight": weight, "optim": torch.optim.SGD([weight])}
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer, late_copy():
        pending = checkpointer.save(1)
        weight.data = torch.zeros(3)
        assert pending.wait().read("weight").tolist() == [1, 1, 1]


@pytest.mark.parametrize("source", ["run", "file"])
def test_a_load_into_the_state_waits_for_the_copy(tmp_path, source):
    other = tmp_path / "other"
    waypost.save(other, {"model": mlp(1)})
    if source == "file":
        other = tmp_path / "model.safetensors"
        pytest.importorskip("safetensors.torch").save_file(mlp(1).state_dict(), other)
    state = trained()
    before = contents(state)
    with waypost.Checkpointer(tmp_path / "run", state, overlap=True) as checkpointer, late_copy():
        checkpointer.save(1)
        waypost.load(other, {"model": state["model"]})
        assert_same(state["model"].state_dict(), mlp(1).state_dict())
    waypost.load(tmp_path / "run", state)
    assert_same(contents(state), before)


def test_a_save_commits_though_training_never_comes_by(run):
    with waypost.Checkpointer(run, trained(), overlap=True) as checkpointer:
        waiter = threading.Thread(target=checkpointer.save(1).wait)
        waiter.start()
        waiter.join()
        assert [checkpoint.step for checkpoint in waypost.checkpoints(run)] == [1]


def test_a_copy_that_fails_lets_the_step_go_on(run, monkeypatch):
    def failing(targets, sources):
        if threading.current_thread().name == "waypost-save":
            raise RuntimeError("the device is lost")

    state = trained()
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        monkeypatch.setattr(torch_private, "copy_all", failing)
        pending = checkpointer.save(1)
        state["optim"].step()
        with pytest.raises(RuntimeError, match="the device is lost"):
            pending.wait()
    assert waypost.checkpoints(run) == []


@pytest.mark.parametrize("tier", [False, True])
def test_a_loop_resumes_exactly(tmp_path, tier):
    def job(name, total, **options):
        model = mlp(dropout=0.5)
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        with waypost.Checkpointer(tmp_path / name, state, every=2, **options) as checkpointer:
            for step in checkpointer.steps(8):
                train(model, state["optim"])
                if step == total:
                    break
        return contents(state)

    local = waypost.Local(tmp_path / "local", every=1) if tier else None
    job("broken", 6, overlap=True, local=local)
    assert_same(job("broken", None, overlap=True, local=local), job("unbroken", None))


@pytest.mark.parametrize("tier", [False, True])
def test_nothing_in_a_loop_waits_for_the_copy_before_the_step_does(tmp_path, tier):
    state, local = trained(), waypost.Local(tmp_path / "local", every=1) if tier else None
    with waypost.Checkpointer(tmp_path / "run", state, every=1, overlap=True, local=local) as checkpointer:
        steps = checkpointer.steps(5)
        next(steps)
        with late_copy() as waiters:
            next(steps)
            checkpointer.observe(loss=1.0)
            train(state["model"], state["optim"])
        assert waiters == ["step"]


def test_closing_takes_the_hook_away_and_a_bad_value_is_refused(run):
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

    before = len(hooks)
    with waypost.Checkpointer(run, {}, overlap=True):
        assert len(hooks) == before + 1
    assert len(hooks) == before
    with pytest.raises(TypeError, match="overlap must be True or False"):
        waypost.Checkpointer(run, {}, overlap="false")


def test_optimizer_state_of_any_dtype_and_size_is_watched(run):
    state = trained()
    kinds = {name: dtype for name, dtype in DTYPES.items() if "bit" not in name}
    odd = {name: torch.zeros(1600, dtype=torch.uint8).view(dtype) for name, dtype in kinds.items()}
    state["optim"].state[state["model"][0].weight] |= odd | {"empty": torch.zeros(0), "turned": torch.rand(20, 30).t()}
    with waypost.Checkpointer(run, state, overlap=True) as checkpointer:
        for step in range(3):
            checkpointer.save(step)
            torch.optim.SGD(state["model"].parameters()).step()
    assert len(waypost.checkpoints(run)) == 3
