"""Whole jobs on GPUs, over NCCL. Each is compared with the same training without Waypost."""

import json
import math
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpu import killed_job
from gpu.killed_job import build, events, fingerprint, tensors_of, train_step, without_waypost
from gpu.nccl_ranks import most_ranks, run_over_nccl
from jobs import Command, needs_proc
from kit import bits, mlp, whole
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost.cluster.waits import DeviceWork
from waypost.events import ReplicasDiffer, RolledBack
from waypost.parallel import Latch

pytestmark = [pytest.mark.cuda, needs_proc]
STEPS, EVERY = 60, 10
WITH_A_TIER = [
    {"overlap": False, "kill": "step", "step": 7},
    {"overlap": False, "kill": "save", "step": 10},
    {"overlap": True, "kill": "snapshot", "step": 26},
    {"overlap": True, "kill": "save", "step": 40},
    {"overlap": True},
]
WITHOUT_A_TIER = [
    {"overlap": False, "kill": "save", "step": 20},
    {"overlap": True, "kill": "save", "step": 40},
    {"overlap": True},
]


@pytest.fixture(scope="module")
def expected():
    """By kind of job, then rank, then step."""
    found = run_over_nccl(most_ranks(), lambda rank: [without_waypost(rank, kind, STEPS) for kind in ("ddp", "fsdp")])
    return dict(zip(("ddp", "fsdp"), zip(*found, strict=True), strict=True))


@pytest.fixture
def two_gpus():
    if most_ranks() < 2:
        pytest.skip("needs two GPUs")


def waypost_run(folder, *arguments, **environment):
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={most_ranks()}"
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join(map(os.path.abspath, [Path(__file__).parents[1], *inherited]))
    return Command(folder, "run", *options, *arguments, PYTHONPATH=path, **environment)


def has_started_cuda(pid):
    """NVIDIA's driver then maps its device for unified memory, and the stand-in loads its kernels."""
    return re.search(rb"/dev/nvidia-uvm|/kernels\.so", Path(f"/proc/{pid}/maps").read_bytes()) is not None


def processes_of(job):
    """The command line of each process, and whether it has started CUDA."""
    found = {}
    for pid in job.pids():
        with suppress(OSError):
            found[pid] = Path(f"/proc/{pid}/cmdline").read_text(errors="replace"), has_started_cuda(pid)
    return found


@pytest.mark.parametrize("has_tier", [True, False], ids=["snapshots", "no tier"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_job_that_is_killed_under_waypost_run_ends_as_one_without_waypost(tmp_path, ram, expected, kind, has_tier):
    """And only its trainers use CUDA, each on its own GPU."""
    ranks, generations = range(most_ranks()), WITH_A_TIER if has_tier else WITHOUT_A_TIER
    plan = {"kind": kind, "steps": STEPS, "every": EVERY, "has_tier": has_tier, "generations": generations}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    tier = {"WAYPOST_RECOVERY_PATH": ram} if has_tier else {"WAYPOST_RECOVERY": 0}
    with waypost_run(tmp_path, killed_job.__file__, tmp_path, **tier) as job:
        job.reach(lambda: len(events(tmp_path, "idle")) == len(ranks))
        processes = processes_of(job)
        del processes[job.process.pid]  # torchrun's agent counts the GPUs itself, which makes no context.
        (tmp_path / "inspected").touch()
        assert job.wait() == 0, job.output

    kills = events(tmp_path, "killed")
    assert [each["moment"] for each in kills] == [each["kill"] for each in generations[:-1]]
    assert job.output.count("was killed by SIGKILL") == len(kills), job.output
    assert not re.search("Traceback|emu: |has no snapshot|overlap|already used CUDA", job.output), job.output

    resumes = [each for each in events(tmp_path, "resumed") if each["generation"]]
    assert len(resumes) == len(kills) * len(ranks)
    for each in resumes:
        assert each["state"] == expected[kind][each["rank"]][each["step"]], each
    steps = [each["step"] for each in resumes if each["rank"] == 0]
    if has_tier:
        assert 0 < steps[0] < EVERY, "only a snapshot has a step before the first save"
    else:
        assert steps == [10, 30], "a save that was cut short is no checkpoint"
    ends = sorted(events(tmp_path, "end"), key=lambda each: each["rank"])
    assert [each["state"] for each in ends] == [expected[kind][rank][STEPS] for rank in ranks]

    assert all(each["contexts"] == [each["rank"]] for each in kills + ends), kills + ends
    trainers = {each["pid"] for each in events(tmp_path, "idle")}
    assert {pid for pid, (_, uses_cuda) in processes.items() if uses_cuda} == trainers, processes
    assert sum("hashing" in line for line, _ in processes.values()) >= len(ranks), processes


@pytest.mark.parametrize("has_tier", [True, False], ids=["snapshots", "no tier"])
def test_a_nan_on_one_rank_rolls_all_back_and_leaves_no_trace(tmp_path, ram, expected, has_tier):
    def work(rank, kind, overlap):
        state, heard, poisoned = build(kind), [], [8]
        options = {"every": 5, "guard": waypost.Guard(), "overlap": overlap, "on_event": heard.append}
        local = waypost.Local(ram, every=1) if has_tier else None
        with waypost.Checkpointer(tmp_path / f"{kind}-{overlap}", state, local=local, **options) as checkpointer:
            for step in checkpointer.steps(12):
                if step in poisoned and poisoned.pop() and rank == dist.get_world_size() - 1:
                    with torch.no_grad():
                        next(state["model"].parameters()).mul_(math.nan)
                checkpointer.observe(loss=train_step(state))
        return [(each.cause, each.to_step) for each in heard if isinstance(each, RolledBack)], fingerprint(state)

    cases = [(kind, overlap) for kind in ("ddp", "fsdp") for overlap in (False, True)]
    for rank, results in enumerate(run_over_nccl(most_ranks(), lambda rank: [work(rank, *each) for each in cases])):
        for (kind, overlap), (rollbacks, end) in zip(cases, results, strict=True):
            ((cause, to_step),) = rollbacks
            assert "loss was nan" in cause and 5 <= to_step < 8, (kind, overlap, rollbacks)
            assert end == expected[kind][rank][12], (kind, overlap)


def test_a_job_goes_on_with_fewer_gpus_then_with_more_and_under_another_wrapper(run, two_gpus):
    def work(rank, kind, total):
        state = build(kind)
        with waypost.Checkpointer(run, state, every=None) as checkpointer:
            start = checkpointer.resume()
            loaded = [bits(each.cpu()) for each in whole(tensors_of(state))]
            draw = torch.rand(1, device="cuda").item()
            for _ in checkpointer.steps(total):
                train_step(state)
        return start, loaded, draw, [bits(each.cpu()) for each in whole(tensors_of(state))]

    saved, before = None, 0
    for size, kind, total in ((2, "fsdp", 3), (1, "fsdp", 6), (2, "ddp", 9)):
        starts, loaded, draws, ends = zip(*run_over_nccl(size, work, kind, total), strict=True)
        assert starts == (before,) * size and len(set(draws)) == size, "each rank has a stream of its own"
        assert saved is None or loaded == (saved,) * size
        assert ends[0] != saved and waypost.checkpoints(run)[-1].world_size == size
        saved, before = ends[0], total


def test_replicas_that_have_come_apart_are_named(tmp_path, two_gpus):
    """A halving changes every word of a tensor alike, which a plain sum of the words can miss."""

    def work(rank, name):
        torch.manual_seed(0)
        model, heard = torch.nn.Linear(4096 if name == "large" else 8, 4096 + 256).cuda(), []
        if name == "hsdp":
            fully_shard(model, mesh=init_device_mesh("cuda", (2, 1), mesh_dim_names=("replicate", "shard")))
        state = {"model": model if name == "hsdp" else DistributedDataParallel(model, device_ids=[rank])}
        with waypost.Checkpointer(tmp_path / name, state, every=1, on_event=heard.append) as checkpointer:
            for step in checkpointer.steps(2):
                if step == 2 and rank == 1:
                    model.weight.detach().mul_(0.5)
        return [(each.step, each.keys, each.ranks, each.hosts) for each in heard if isinstance(each, ReplicasDiffer)]

    named = [(2, ["model/weight"], [0, 1], [socket.gethostname()] * 2)]
    assert run_over_nccl(2, lambda rank: [work(rank, name) for name in ("small", "large", "hsdp")]) == [[named] * 3] * 2
    for name in ("small", "large"):
        first, second = (waypost.checkpoints(tmp_path / name)[-1].read("model/weight", rank=rank) for rank in (0, 1))
        assert torch.equal(first * 0.5, second)


def test_a_ranks_own_work_is_read_from_nccls_flight_recorder(monkeypatch):
    """Stragglers are judged by that. The recorder is private to torch, and has moved between releases."""

    def work(rank):
        end = Latch()
        with ThreadPoolExecutor(1) as pool:
            measured = pool.submit(DeviceWork().measure, end, lambda: False)
            for _ in range(200):
                dist.all_reduce(total := torch.ones(1, device="cuda"))
                assert total.item() == dist.get_world_size()
            end.set()
            return measured.result()

    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", "1")
    assert None not in run_over_nccl(most_ranks(), work)


def test_the_stage_that_a_pipeline_waits_for_has_the_most_work_of_its_own(monkeypatch, two_gpus):
    def work(rank):
        def exchange():
            batch = [dist.P2POp(op, torch.ones(1, device="cuda"), 1 - rank) for op in (dist.isend, dist.irecv)]
            for each in dist.batch_isend_irecv(batch):
                each.wait()
            torch.cuda.synchronize()

        end = Latch()
        exchange()
        with ThreadPoolExecutor(1) as pool:
            measured = pool.submit(DeviceWork().measure, end, lambda: False)
            for _ in range(10):
                time.sleep(0.1 * rank)
                exchange()
            end.set()
            return measured.result()

    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", "1")
    waiting, slow = run_over_nccl(2, work)
    assert 0 <= waiting < slow


def test_a_job_on_the_cpu_does_not_start_cuda(run):
    def work(rank):
        for total in (2, 4):
            with waypost.Checkpointer(run, {"model": mlp()}, every=1) as checkpointer:
                steps = list(checkpointer.steps(total))
        return steps, has_started_cuda(os.getpid())

    assert run_ranks(2, work) == [([3, 4], False)] * 2


def test_the_doctor_tries_the_gpus_of_a_job(tmp_path, ram):
    with waypost_run(tmp_path, "-m", "waypost", "doctor", tmp_path / "run", WAYPOST_RECOVERY_PATH=ram) as job:
        assert job.wait() == 0, job.output
    assert re.search(r"ok +accelerator .*cuda:0 gives back every bit, into pinned memory", job.output), job.output
    assert "All is well." in job.output and "emu: " not in job.output, job.output
    assert most_ranks() == 1 or re.search("ok +peers", job.output), job.output
