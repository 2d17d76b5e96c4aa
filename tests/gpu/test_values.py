"""What is stored of a GPU's tensor is its value, and what comes back suits the kernels that use it."""

import importlib
import re
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from gpu.probes import ask, counts, needs_the_stand_in, total
from jobs import until
from kit import assert_same, mlp
from ranks import run_ranks
from torch import nn

import waypost
from waypost.device import Arrival
from waypost.doctor.checks import Problem
from waypost.doctor.node import check_accelerator
from waypost.saving.device_digests import device_digests
from waypost.state.memory import DTYPES

pytestmark = pytest.mark.cuda


@contextmanager
def as_optimizer_state(tensors):
    """Overlap copies only what an optimizer holds."""
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.zeros(1, device="cuda"))])
    optimizer.state[weight] = tensors
    yield {"x": tensors, "weight": weight, "optim": optimizer}


def save_by(way, run, ram, tensors):
    with as_optimizer_state(tensors) as state:
        if way == "blocking":
            waypost.save(run, state)
            return
        local = waypost.Local(ram, every=1) if way == "snapshot" else None
        with waypost.Checkpointer(run, state, every=None, local=local, overlap=way != "staged") as checkpointer:
            (checkpointer.maybe_save if local else checkpointer.save)(1).wait()


def views(rows):
    """Small ones are gathered with others, large ones travel alone, and the largest are cut up."""

    def new(*shape, dtype=torch.float32):
        return torch.randn(*shape, dtype=dtype, device="cuda")

    return {
        "transposed": new(rows, 7).t(),
        "sliced": new(2 * rows, 9)[1::2, 2:7:2],
        "every other": new(2 * rows)[::2],
        "expanded": new(rows, 1).expand(rows, 4),
        "misaligned": new(3 * rows + 1, dtype=torch.bfloat16)[1:],
        "channels last": new(rows, 3, 2, 2).to(memory_format=torch.channels_last),
        "conjugated": new(rows, dtype=torch.complex64).conj(),
        "conjugated and transposed": new(rows, 2, dtype=torch.complex64).mH,
        "negated": new(rows, dtype=torch.complex64).conj().imag,
        "negated and dense": torch._neg_view(new(3 * rows, dtype=torch.float64)),
        "one of many": new(5)[::5],
        "scalar": new(()),
        "empty": new(0, 3),
        "flags": new(rows) > 0,
    }


def on_cpu(tensors):
    return {name: tensor.detach().resolve_conj().resolve_neg().cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("rows", [3, 700_001])
@pytest.mark.parametrize("way", ["blocking", "staged", "overlapped", "snapshot"])
def test_any_strides_and_lazy_flags_come_back(run, ram, way, rows):
    saved = views(rows)
    save_by(way, run, ram, saved)
    live = views(rows)
    addresses = {name: tensor.data_ptr() for name, tensor in live.items() if name != "expanded"}
    for state in ({"x": live}, {"x": {}}):
        waypost.load(run, state)
        assert all(tensor.is_cuda for tensor in state["x"].values())
        assert_same(on_cpu(state["x"]), on_cpu(saved))
    assert {name: live[name].data_ptr() for name in addresses} == addresses


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("way", ["blocking", "staged", "overlapped", "snapshot"])
def test_every_dtype_keeps_its_bits(run, ram, way):
    def random_bytes():
        return {
            f"{name} {number}": torch.randint(2 if name == "bool" else 256, (33 * dtype.itemsize,), dtype=torch.uint8)
            for name, dtype in DTYPES.items()
            for number in range(2)
        }

    def on_gpu(tensors):
        return {key: each.cuda().view(DTYPES[key.split()[0]]) for key, each in tensors.items()}

    save_by(way, run, ram, on_gpu(saved := random_bytes()))
    waypost.load(run, state := {"x": on_gpu(random_bytes())})
    assert_same({key: each.view(torch.uint8).cpu() for key, each in state["x"].items()}, saved)


def test_a_file_of_torch_save_loads_into_any_strides_and_dtypes(tmp_path):
    saved = {name: each.clone() for name, each in on_cpu(views(700_001)).items() if name != "expanded"}
    torch.save({"x": saved | {"cast": torch.rand(9_000_000)}}, tmp_path / "old.pt")
    live = {name: each for name, each in views(700_001).items() if name in saved}
    waypost.load(tmp_path / "old.pt", {"x": live | {"cast": (cast := torch.empty(9_000_000).half().cuda())}}, cast=True)
    assert_same(on_cpu(live), saved)
    assert_same(cast.cpu(), torch.load(tmp_path / "old.pt")["x"]["cast"].half())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_training_with_dropout_resumes_exactly(tmp_path, ram, options, overlap):
    def job(steps):
        model = mlp(width=2000, dropout=0.5).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in steps({"model": model, "optim": optimizer}):
            optimizer.zero_grad()
            model(torch.randn(4, 5, device="cuda")).square().mean().backward()
            optimizer.step()
        assert optimizer.state[model[0].weight]["step"].is_cuda == bool(options)
        return on_cpu(model.state_dict())

    def until(total):
        def steps(state):
            arguments = {"every": 4, "local": waypost.Local(ram, every=1), "overlap": overlap}
            with waypost.Checkpointer(tmp_path / "run", state, **arguments) as checkpointer:
                for step in checkpointer.steps(7):
                    if step > total:
                        break
                    yield step

        return steps

    job(until(3))
    assert waypost.checkpoints(tmp_path / "run")[-1].step == 3
    assert_same(job(until(7)), job(lambda _: range(7)))


def test_a_gpu_without_a_byte_to_spare_still_saves(tmp_path):
    def work(rank):
        tensors = {f"{size}": torch.rand(size, device="cuda") for size in [*range(900_000, 900_008), 8_000_000]}
        digests = device_digests(list(tensors.values()))
        with as_optimizer_state(tensors) as state:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
            assert device_digests(list(tensors.values())) == digests
            with waypost.Checkpointer(tmp_path / "staged", state, overlap=True) as checkpointer:
                staged = checkpointer.save(1).wait()
            for saved in (staged, waypost.save(tmp_path / "blocking", state)):
                assert_same(saved.read("x"), on_cpu(tensors))
        assert torch.cuda.memory_stats()["num_ooms"] >= 3

    run_ranks(1, work, group=False)


@needs_the_stand_in
@pytest.mark.parametrize("has_tier", [False, True])
def test_ctrl_c_while_memory_is_being_pinned_leaves_none_pinned(run, ram, has_tier):
    def work(_):
        state, local = {"x": torch.ones(1 << 18, device="cuda")}, waypost.Local(ram, every=1) if has_tier else None
        register, main = torch.cuda.cudart().cudaHostRegister, threading.get_ident()

        def interrupting(*arguments):
            torch.cuda.cudart().cudaHostRegister = register
            signal.pthread_kill(main, signal.SIGINT)
            until(lambda: interrupts, "the interrupt")
            return register(*arguments)

        interrupts, torch.cuda.cudart().cudaHostRegister = [], interrupting
        signal.signal(signal.SIGINT, lambda *_: (interrupts.append(1), signal.default_int_handler(0, None)))
        with waypost.Checkpointer(run, state, local=local) as checkpointer:
            with pytest.raises(KeyboardInterrupt):
                checkpointer.save(1)
            assert checkpointer.save(2).wait().read("x").all()
        assert ask("emu_pinned_bytes") == 0 and total(counts(), "STALE PIN", "D2H pageable") == 0

    run_ranks(1, work, group=False)


def test_a_model_on_two_gpus_and_the_cpu_comes_back_to_each(tmp_path, ram):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def spread():
        return {f"{at}": torch.rand(500, device=["cuda:0", "cuda:1", "cpu"][at % 3]) for at in range(12)}

    for way in ("blocking", "staged", "overlapped", "snapshot"):
        save_by(way, tmp_path / way, ram, saved := spread())
        waypost.load(tmp_path / way, state := {"x": spread()})
        assert [each.device for each in state["x"].values()] == [each.device for each in saved.values()]
        assert_same(on_cpu(state["x"]), on_cpu(saved))


def test_replicas_are_stored_once_unless_two_elements_have_changed_places(tmp_path):
    def work(rank):
        torch.manual_seed(0)
        values = {name: torch.rand(6_000_000) for name in "abcd"}
        values["d"][[5, 9]] = values["d"][[9, 5] if rank else [5, 9]]
        state = {name: each.cuda() for name, each in values.items()}
        with waypost.Checkpointer(tmp_path / "staged", state) as checkpointer:
            staged, pinned_bytes = checkpointer.save(1).wait(), checkpointer._core._staging.pinned.size
        for saved in (staged, waypost.save(tmp_path / "blocking", state)):
            assert_same({name: saved.read(name, rank=rank) for name in values}, values)
        return pinned_bytes

    assert all(size < 24e6 * 2.7 for size in run_ranks(2, work))
    for run in tmp_path.iterdir():
        assert 24e6 * 5 < sum(each.stat().st_size for each in run.rglob("*.safetensors")) < 24e6 * 5.1


@needs_the_stand_in
def test_only_what_comes_from_the_gpu_is_pinned_and_all_is_unpinned(tmp_path, ram):
    before = ask("emu_pinned_bytes")
    counts()
    with waypost.Checkpointer(tmp_path / "a", state := {"cpu": torch.ones(1 << 23)}) as checkpointer:
        for step, size in enumerate([1 << 20, 1 << 20, 1 << 24, 1 << 24]):
            state["x"] = torch.zeros(size, device="cuda")
            checkpointer.save(step)
        assert 1 << 26 <= ask("emu_pinned_bytes") - before <= (1 << 26) + (2 << 20)
    waypost.load(tmp_path / "a", state)
    with waypost.Checkpointer(tmp_path / "b", state, local=waypost.Local(ram, every=1)) as checkpointer:
        for step in range(1, 5):
            state["x"] += 1
            assert (checkpointer.maybe_save(step).wait().read("x") == step).all()
        assert checkpointer._core._staging.pinned.size == checkpointer._core._staging.memory.size == 0
    assert ask("emu_pinned_bytes") == before and total(counts(), "STALE PIN", "D2H pageable") == 0


@needs_the_stand_in
def test_memory_that_cannot_be_pinned_only_makes_copies_slower(run, caplog, monkeypatch):
    monkeypatch.setenv("EMU_CANNOT_PIN", "1")
    state = {"x": torch.zeros(1 << 22, device="cuda")}
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in (1, 2, 3):
            state["x"] += 1
            assert (checkpointer.save(step).wait().read("x") == step).all()
    assert caplog.text.count("could not be pinned") == 1
    waypost.load(run, state, step=1)
    assert (state["x"] + 1).sum().item() == 2 << 22
    with pytest.raises(Problem, match="cannot be pinned"):
        check_accelerator()


@needs_the_stand_in
def test_the_doctor_notices_bytes_that_come_back_changed(monkeypatch):
    def early(_):
        Arrival.synchronize = lambda self: None
        with pytest.raises(Problem, match="came back changed"):
            check_accelerator()

    run_ranks(1, early, group=False)


def test_the_benchmark_runs(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    importlib.import_module("benchmarks.gpu").main(width=128, layers=2, tokens=4, turns=1, pause_s=0)
    assert len(re.findall("met|missed", capsys.readouterr().out)) == 4
