"""The accelerator path, on a fake GPU and on a real one if there is one."""

import importlib
import math
import re
import threading
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_gpu import SOURCE, fake_gpu
from kit import assert_same, mlp
from ranks import run_ranks

import waypost
from waypost.doctor.checks import Problem
from waypost.doctor.node import check_accelerator
from waypost.format.shard_reader import ShardReader
from waypost.parallel import Task
from waypost.saving.overlap import Overlap
from waypost.storage.local import LocalStore


@pytest.fixture(autouse=True)
def small_scratch(monkeypatch):
    """So that a tensor of 80 MB takes several turns."""
    monkeypatch.setattr("waypost.loading.scratch._HALF_BYTES", 0)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    with fake_gpu() if request.param == "fake" else nullcontext():
        yield


def on_cpu(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def train(model, optimizer):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 5, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def a_snapshot_sees_queued_work_and_nothing_after_it(run):
    state = {
        "gpu": torch.zeros(1 << 22, device="cuda"),
        "strided": torch.rand(64, 32, device="cuda").t(),
        "flags": torch.ones(5, dtype=torch.bool, device="cuda"),
        "cpu": torch.ones(3),
    }
    with waypost.Checkpointer(run, state) as checkpointer:
        for _ in range(20):
            state["gpu"] += 1
        pending = checkpointer.save(1)
        with torch.cuda.stream(other := torch.cuda.Stream()):
            state["gpu"].fill_(-1)
        other.synchronize()
    saved = pending.wait()
    assert (saved.read("gpu") == 20).all() and saved.read("flags").all() and saved.read("cpu").sum() == 3
    assert_same(saved.read("strided"), state["strided"].cpu())


def a_blocking_save_sees_the_work_of_a_side_stream(run):
    write = LocalStore.write
    with pytest.MonkeyPatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        # As a bucket's client does, this takes the bytes on a thread of its own.
        patch.setattr(LocalStore, "write", lambda *arguments: Task("client", lambda: write(*arguments)).wait())
        saved = waypost.save(run, {"x": torch.zeros(1 << 20, device="cuda").add_(3)})
    assert (saved.read("x") == 3).all()


def a_load_is_in_place_and_new_tensors_return_to_the_gpu(run):
    saved = torch.rand(5000, 4000, device="cuda")
    waypost.save(run, {"live": saved, "new": saved[:5] * 2})
    state = {"live": torch.zeros_like(saved), "new": None}
    address = state["live"].data_ptr()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        waypost.load(run, state)
    assert state["live"].data_ptr() == address and torch.equal(state["live"], saved)
    assert state["new"].is_cuda and torch.equal(state["new"], saved[:5] * 2)


def an_overlapped_copy_sees_the_last_step_and_not_the_next(run):
    weight = torch.nn.Parameter(torch.zeros(1 << 22, device="cuda"))
    weight.grad = -torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1)
    with waypost.Checkpointer(run, {"weight": weight, "optim": optimizer}, overlap=True) as checkpointer:
        for _ in range(20):
            optimizer.step()
        pending = checkpointer.save(1)
        optimizer.step()
        torch.cuda.synchronize()
    assert (pending.wait().read("weight") == 20).all()


def a_nan_that_is_observed_rolls_training_back(run):
    model, restores, seen = mlp().cuda(), [], {}
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with waypost.Checkpointer(run, state, every=2, guard=waypost.Guard(), on_restore=restores.append) as checkpointer:
        for step in checkpointer.steps(6):
            before = seen.setdefault(step, on_cpu(model.state_dict()))
            assert_same(on_cpu(model.state_dict()), before)
            checkpointer.observe(loss=train(*state.values()) * (math.nan if step == 4 and not restores else 1))
    assert [(each.reason, each.from_step, each.to_step) for each in restores] == [("rollback", 4, 2)]


def the_doctor_gets_back_what_it_sent(_):
    assert "gives back every bit" in check_accelerator()


SCENARIOS = [
    the_doctor_gets_back_what_it_sent,
    a_snapshot_sees_queued_work_and_nothing_after_it,
    a_blocking_save_sees_the_work_of_a_side_stream,
    a_load_is_in_place_and_new_tensors_return_to_the_gpu,
    an_overlapped_copy_sees_the_last_step_and_not_the_next,
    a_nan_that_is_observed_rolls_training_back,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_that(scenario, gpu, run):
    scenario(run)


def test_a_scenario_fails_without_any_one_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # A snapshot's waits would stand in for others.
    users = {}
    for scenario in SCENARIOS:
        with fake_gpu() as gpu:
            scenario(tmp_path / scenario.__name__)
        for site in gpu.sites:
            users.setdefault(site, []).append(scenario)
    waits = {
        (path.name, number)
        for path in SOURCE.rglob("*.py")
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if re.search(r"\.(synchronize|wait_stream|order_copies|finish_copies)\(", line) and "# For timing" not in line
    }
    assert {place for site in users for place in site} == waits

    def fails(scenario, site):
        try:
            with fake_gpu(skipped=site):
                scenario(tmp_path / f"{site}{scenario.__name__}")
        except (AssertionError, waypost.CheckpointError, Problem):
            return True
        return False

    assert [site for site, scenarios in users.items() if not any(fails(each, site) for each in scenarios)] == []


@pytest.mark.parametrize("overlap", [False, True])
def test_training_with_dropout_resumes_exactly(gpu, tmp_path, overlap):
    def job(run, total):
        model = mlp(width=2000, dropout=0.5).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=2, overlap=overlap) as checkpointer:
            for _ in checkpointer.steps(total):
                train(model, optimizer)
        moments = optimizer.state[model[0].weight]
        assert moments["exp_avg"].is_cuda and moments["step"].is_cpu
        return on_cpu(model.state_dict())

    job(tmp_path / "broken", 3)
    assert_same(job(tmp_path / "broken", 6), job(tmp_path / "unbroken", 6))


def test_only_what_comes_from_the_gpu_is_pinned(gpu, run):
    state = {"gpu": torch.zeros(1 << 22, device="cuda"), "cpu": torch.ones(1 << 23)}
    with waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.save(1), checkpointer.save(2)
        layout = checkpointer._core.staging._layout
        pinned = {item.key: target.is_pinned() for item, target in zip(layout.plan.items, layout.targets, strict=True)}
    assert pinned == {"gpu": True, "cpu": False}


@pytest.mark.parametrize("overlap", [False, True])
def test_snapshots_go_straight_into_the_tier_which_is_pinned_in_place(gpu, run, ram, overlap):
    weight = torch.nn.Parameter(torch.zeros(1 << 20, device="cuda"))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=1)
    options = {"local": waypost.Local(ram, every=1), "overlap": overlap}
    with waypost.Checkpointer(run, {"w": weight, "optim": optimizer}, **options) as checkpointer:
        for step in range(1, 6):
            optimizer.step()
            assert (checkpointer.maybe_save(step).wait().read("w") == -step).all()
        checkpointer.wait()
        slots = checkpointer._core.snapshots._shelf._slots
        assert [max(slot._views[0], key=len).is_pinned() for slot in slots] == [True, True]
        assert checkpointer._core.staging.pinned.size == checkpointer._core.staging.memory.size == 0
    assert (waypost.checkpoints(run)[-1].read("w") == -5).all()


def test_a_replay_buffer_returns_to_the_gpu(gpu, run):
    rows = deque((torch.full((2,), float(number), device="cuda"), number) for number in range(2048))
    waypost.save(run, {"rows": rows})
    waypost.load(run, state := {"rows": deque()})
    assert state["rows"][7][0].is_cuda and [row[0].tolist() for row in state["rows"]] == [[n, n] for n in range(2048)]


def test_pinning_stays_off_the_training_thread_and_may_fail(run, caplog):
    with fake_gpu() as gpu:
        gpu.can_pin, state = False, {"x": torch.zeros(1 << 22, device="cuda")}
        with waypost.Checkpointer(run, state) as checkpointer:
            for step in (1, 2, 3):
                state["x"] += 1
                assert (checkpointer.save(step).wait().read("x") == step).all()
        assert caplog.text.count("could not be pinned") == 1
        waypost.load(run, state, step=1)
        assert (state["x"] + 1).sum().item() == 2 << 22
    assert gpu.pinners and threading.current_thread() not in gpu.pinners


def test_all_that_was_pinned_is_unpinned(run):
    with fake_gpu() as gpu:
        with waypost.Checkpointer(run, state := {}) as checkpointer:
            for step, size in enumerate([1 << 20, 1 << 20, 1 << 24, 1 << 24]):
                state["x"] = torch.zeros(size, device="cuda")
                checkpointer.save(step)
            assert list(gpu.pinned.values()) == [1 << 26]
        waypost.load(run, state)
    assert gpu.pinned == {}


def test_a_load_reads_on_while_the_gpu_has_yet_to_copy(run, monkeypatch):
    read, behind = ShardReader.read, []

    def noting(*arguments, **options):
        behind.append(len(gpu.default.work) - gpu.default.done)
        read(*arguments, **options)

    waypost.save(run, {"x": torch.rand(20_000_000)})
    with fake_gpu() as gpu:
        monkeypatch.setattr(ShardReader, "read", noting)
        waypost.load(run, {"x": torch.empty(20_000_000, device="cuda")})
    assert len(behind) > 4 and all(behind[1:])


def test_observing_does_not_wait_for_the_gpu(run, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # A snapshot does.
    with fake_gpu() as gpu, waypost.Checkpointer(run, {}, guard=waypost.Guard()) as checkpointer:
        for step in checkpointer.steps(20):
            if step == 3:
                done = gpu.default.done
            checkpointer.observe(loss=torch.ones((), device="cuda") * 2)
            assert step < 3 or gpu.default.done == done


def test_a_write_to_one_element_under_an_overlapped_copy_is_not_committed(run, monkeypatch):
    copy, written = Overlap.copy, threading.Event()
    monkeypatch.setattr(Overlap, "copy", lambda self: written.wait(60) and copy(self))
    with fake_gpu():
        weight = torch.nn.Parameter(torch.zeros(1 << 16, dtype=torch.bfloat16, device="cuda"))
        with waypost.Checkpointer(run, {"w": weight, "optim": torch.optim.SGD([weight])}, overlap=True) as checkpointer:
            pending = checkpointer.save(1)
            weight.data[12345].add_(1)
            torch.cuda.synchronize()
            written.set()
            with pytest.raises(waypost.CheckpointError, match="w changed"):
                pending.wait()


def test_replicas_on_gpus_are_staged_once_unless_two_elements_have_changed_places(run):
    def work(rank):
        torch.manual_seed(0)
        values = {name: torch.rand(6_000_000) for name in "abcd"}
        values["d"][[5, 9]] = values["d"][[9, 5] if rank else [5, 9]]
        with fake_gpu(), waypost.Checkpointer(run, {name: each.cuda() for name, each in values.items()}) as ckpt:
            saved = ckpt.save(1).wait()
            assert_same({name: saved.read(name, rank=rank) for name in values}, values)
            return ckpt._core.staging.pinned.size

    assert all(size < 24e6 * 2.7 for size in run_ranks(2, work))


def test_the_generator_of_another_kind_of_accelerator_resumes(run, monkeypatch):
    """As MPS, it has neither `is_initialized` nor `current_device`."""
    generator = torch.Generator()
    runtime = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )
    with fake_gpu():
        monkeypatch.setattr(torch, "get_device_module", {"mps": runtime}.__getitem__)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
            with waypost.Checkpointer(run, {}) as checkpointer:
                checkpointer.save(1)
            expected = torch.rand(3, generator=generator)
            with waypost.Checkpointer(run, {}) as checkpointer:
                checkpointer.resume()
    assert torch.equal(torch.rand(3, generator=generator), expected)


def test_the_check_for_a_real_gpu_runs(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    with fake_gpu():
        importlib.import_module("benchmarks.gpu").main(width=128, layers=2, turns=1)
    assert len(re.findall("met|missed", capsys.readouterr().out)) == 3
