"""Each of Waypost's waits for a GPU is needed, and their number does not grow with the number of tensors."""

import math
import re
import sys
import traceback
from collections import deque
from pathlib import Path

import pytest
import torch
from gpu.nccl_ranks import run_over_nccl
from gpu.probes import ask, counts, needs_the_stand_in, total
from kit import assert_same, mlp
from ranks import Died, run_alone
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.device import Arrival
from waypost.doctor.node import check_accelerator
from waypost.format.shard_reader import ShardReader
from waypost.parallel import Task
from waypost.storage.local import LocalStore

pytestmark = pytest.mark.cuda
SOURCE = Path(waypost.__file__).parent


def on_cpu(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def a_snapshot_sees_queued_work_and_nothing_after_it(run):
    state = {"gpu": torch.zeros(1 << 22, device="cuda"), "cpu": torch.ones(3)}
    with waypost.Checkpointer(run, state) as checkpointer:
        for _ in range(20):
            state["gpu"] += 1
        pending = checkpointer.save(1)
        with torch.cuda.stream(other := torch.cuda.Stream()):
            state["gpu"].fill_(-1)
        other.synchronize()
    assert (pending.wait().read("gpu") == 20).all() and pending.wait().read("cpu").sum() == 3


def a_blocking_save_sees_the_work_of_a_side_stream(run):
    write = LocalStore.write
    with pytest.MonkeyPatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        # As a bucket's client does, this takes the bytes on a thread of its own.
        patch.setattr(LocalStore, "write", lambda *arguments: Task("client", lambda: write(*arguments)).wait())
        saved = waypost.save(run, {"x": torch.zeros(1 << 20, device="cuda").add_(3)})
    assert (saved.read("x") == 3).all()


def a_load_is_in_place_and_new_tensors_return_to_the_gpu(run):
    saved = torch.rand(4000, 4000, device="cuda")
    waypost.save(run, {"live": saved, "new": saved[:5] * 2})
    state = {"live": torch.zeros_like(saved), "new": None}
    address = state["live"].data_ptr()
    torch.cuda.synchronize()
    with pytest.MonkeyPatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        patch.setattr("waypost.loading.scratch._HALF_BYTES", 0)  # So that the tensor takes several turns.
        waypost.load(run, state)
    assert state["live"].data_ptr() == address and torch.equal(state["live"], saved)
    assert state["new"].is_cuda and torch.equal(state["new"], saved[:5] * 2)


def an_overlapped_copy_sees_the_last_step_and_not_the_next(run):
    weights = [nn.Parameter(torch.zeros(1 << 21, device="cuda")) for _ in range(3)]
    for weight in weights:
        weight.grad = -torch.ones_like(weight)
    optimizer = torch.optim.SGD(weights, lr=1)
    with waypost.Checkpointer(run, {"weights": weights, "optim": optimizer}, overlap=True) as checkpointer:
        for _ in range(20):
            optimizer.step()
        pending = checkpointer.save(1)
        optimizer.step()
        torch.cuda.synchronize()
    assert all((pending.wait().read(f"weights/{number}") == 20).all() for number in range(3))


def a_nan_that_is_observed_rolls_training_back(run):
    model, restores, seen = mlp().cuda(), [], {}
    state = {"model": model, "optim": (optimizer := torch.optim.AdamW(model.parameters()))}
    with waypost.Checkpointer(run, state, every=2, guard=waypost.Guard(), on_restore=restores.append) as checkpointer:
        for step in checkpointer.steps(6):
            before = seen.setdefault(step, on_cpu(model.state_dict()))
            assert_same(on_cpu(model.state_dict()), before)
            optimizer.zero_grad()
            (loss := model(torch.randn(4, 5, device="cuda")).square().mean()).backward()
            optimizer.step()
            checkpointer.observe(loss=loss * (math.nan if step == 4 and not restores else 1))
    assert [(each.reason, each.from_step, each.to_step) for each in restores] == [("rollback", 4, 2)]


def the_doctor_gets_back_what_it_sent(_):
    assert "gives back every bit, into pinned memory" in check_accelerator()


SCENARIOS = [
    the_doctor_gets_back_what_it_sent,
    a_snapshot_sees_queued_work_and_nothing_after_it,
    a_blocking_save_sees_the_work_of_a_side_stream,
    a_load_is_in_place_and_new_tensors_return_to_the_gpu,
    an_overlapped_copy_sees_the_last_step_and_not_the_next,
    a_nan_that_is_observed_rolls_training_back,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_that(scenario, run):
    scenario(run)


def waits_in_the_source():
    return {
        (str(path), number)
        for path in SOURCE.rglob("*.py")
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if re.search(r"(?<!_event)\.synchronize\(|\.wait_(stream|event)\(|with awaited\(", line)
        and "# For timing" not in line
    }


def without_the_wait(_, scenario, run, left_out):
    """Whether the scenario passes, and the waits that it came by. Run it in a process that may crash."""
    synchronize, waits, met = Arrival.synchronize, waits_in_the_source(), set()

    def unless_left_out(arrival):
        callers = {(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1))}
        met.update(callers & waits)
        if left_out not in callers:
            synchronize(arrival)

    Arrival.synchronize = unless_left_out
    try:
        scenario(run)
    except Exception:
        return False, met
    return True, met


@needs_the_stand_in
def test_a_scenario_fails_without_any_one_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # A snapshot's waits would stand in for others.
    users = {}
    for scenario in SCENARIOS:
        passes, met = run_alone(without_the_wait, scenario, tmp_path / scenario.__name__, None)
        assert passes
        for wait in met:
            users.setdefault(wait, []).append(scenario)
    assert users.keys() == waits_in_the_source()

    def fails(scenario, wait):
        run = tmp_path / f"{Path(wait[0]).stem}-{wait[1]}-{scenario.__name__}"
        outcome = run_alone(without_the_wait, scenario, run, wait, may_die=True)
        return isinstance(outcome, Died) or not outcome[0]

    assert [wait for wait, scenarios in users.items() if not any(fails(each, wait) for each in scenarios)] == []


@needs_the_stand_in
def test_a_load_reads_on_while_the_gpu_has_yet_to_copy(run, monkeypatch):
    read, behind = ShardReader.read, []

    def noting(*arguments, **options):
        behind.append(ask("emu_backlog"))
        read(*arguments, **options)

    waypost.save(run, {"x": torch.rand(20_000_000)})
    monkeypatch.setattr("waypost.loading.scratch._HALF_BYTES", 0)
    monkeypatch.setattr(ShardReader, "read", noting)
    waypost.load(run, {"x": torch.empty(20_000_000, device="cuda")})
    assert len(behind) > 4 and all(behind[1:])


@needs_the_stand_in
def test_observing_does_not_wait_for_the_gpu_and_still_sees_a_nan(run, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # A snapshot does.
    with waypost.Checkpointer(run, {}, guard=waypost.Guard(action="stop")) as checkpointer:
        for step in range(1, 21):
            checkpointer.observe(loss=torch.ones((), device="cuda") * 2)
            checkpointer.maybe_save(step)
            assert total(counts(), "pageable", "stream sync", "device sync") == 0 or step == 1
        assert ask("emu_backlog") > 0
        checkpointer.observe(loss=torch.full((), torch.nan, device="cuda"))
        torch.cuda.synchronize()
        with pytest.raises(waypost.SpikeError):
            checkpointer.maybe_save(21)


def uneven_layers(count):
    """No two have one size, and each has buffers, of which one is a count."""
    sizes = range(150, 150 + count)
    return nn.Sequential(*(nn.Sequential(nn.Linear(size, size + 1), nn.BatchNorm1d(size + 1)) for size in sizes))


JOBS = {
    "plain": lambda model: (model, {}),
    "fused": lambda model: (model, {"fused": True}),
    "ddp": lambda model: (nn.parallel.DistributedDataParallel(model), {}),
    "fsdp": lambda model: (fully_shard(model), {"lr": torch.tensor(0.001, device="cuda"), "capturable": True}),
}


def costs_of_each_operation(_, kind, folder, ram):
    torch.manual_seed(0)
    model, options = JOBS[kind](uneven_layers(130).cuda())
    state, costs = {"model": model, "optim": (optimizer := torch.optim.AdamW(model.parameters(), **options))}, {}

    def measure(name, work, *, steps=True):
        optimizer.zero_grad()
        model(torch.randn(2, 150, device="cuda")).square().sum().backward()
        if steps:
            optimizer.step()
        torch.cuda.synchronize()
        counts()
        work()
        costs[name] = counts()

    with waypost.Checkpointer(folder / "a", state, every=None, local=waypost.Local(ram, every=1)) as checkpointer:
        checkpointer.resume()
        for step in (1, 2, 3):
            measure(f"snapshot {step}", lambda step=step: (checkpointer.maybe_save(step), checkpointer.wait()))
        measure("resume", checkpointer.resume)
    with waypost.Checkpointer(folder / "b", state, every=None) as checkpointer:
        measure("save in an accumulation", lambda: checkpointer.save(1).wait(), steps=False)
        measure("resume in an accumulation", checkpointer.resume)
    with waypost.Checkpointer(folder / "c", state, every=None, overlap=True) as checkpointer:
        measure("overlapped save", lambda: checkpointer.save(1).wait())
    measure("blocking save", lambda: waypost.save(folder / "d", state))
    measure("load into new objects", lambda: waypost.load(folder / "d", {"model": {}, "optim": {}}))
    if kind in ("plain", "fused"):
        torch.save({name: each.state_dict() for name, each in state.items()}, folder / "e.pt")
        measure("load of a .pt file", lambda: waypost.load(folder / "e.pt", state))
    return costs


@needs_the_stand_in
@pytest.mark.parametrize("kind", JOBS)
def test_two_thousand_tensors_cost_few_waits_and_few_copies(tmp_path, ram, kind):
    for costs in run_over_nccl(2 if kind in ("ddp", "fsdp") else 1, costs_of_each_operation, kind, tmp_path, ram):
        waits = {name: total(seen, "sync", "pageable") for name, seen in costs.items()}
        copies = {name: total(seen, "D2H", "H2D") for name, seen in costs.items()}
        assert min(copies.values()) > 0 and max(waits.values()) <= 30 and max(copies.values()) <= 30, (waits, copies)
        assert total(costs["snapshot 2"], "H2D") == total(costs["snapshot 3"], "H2D", "pins") == 0


@needs_the_stand_in
def test_a_replay_buffer_returns_to_the_gpu_in_few_copies(run):
    def rows(scale):
        return deque((torch.full((2,), float(number * scale), device="cuda"), number) for number in range(2048))

    saved, states = {"rows": rows(1)}, [{"rows": deque()}, {"rows": rows(2)}]
    counts()
    waypost.save(run, saved)
    for state in states:
        waypost.load(run, state)
    assert total(counts(), "sync", "pageable") <= 30
    for state in states:
        assert torch.stack([row[0] for row in state["rows"]]).tolist() == [[n, n] for n in range(2048)]
        assert state["rows"][7][0].is_cuda
