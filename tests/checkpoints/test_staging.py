"""The staging memory, the process that hashes it, and what each rank stages of replicated tensors."""

import os
import resource
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import until
from kit import assert_same, caught, train
from ranks import run_alone, run_ranks
from torch import nn

import waypost
from waypost import host, host_memory
from waypost.format import hashing
from waypost.saving import hash_helper, replicas

linux_only = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs os.memfd_create")


def large():
    return {"x": torch.rand(10_000_001), "y": torch.rand(77).double(), "notes": ["n" * 100_000]}


def check(checkpoint, state):
    checkpoint.verify()
    assert_same({key: checkpoint.read(key) for key in state}, state)


@linux_only
def test_another_process_hashes_what_is_staged(run, monkeypatch):
    update, hashed, state = hashing.BlockHasher.update, [], large()
    with waypost.Checkpointer(run, state) as checkpointer, monkeypatch.context() as patch:
        patch.setattr(hashing.BlockHasher, "update", lambda self, data: (hashed.append(len(data)), update(self, data)))
        checkpointer.save(1).wait()
        state["more"] = torch.rand(20_000_000)
        saved, helper = checkpointer.save(2).wait(), checkpointer._core._staging.helper.process
        assert "torch" not in "".join(each.path for each in psutil.Process(helper.pid).memory_maps())
    assert 0 < sum(hashed) < 1 << 20 and helper.poll() is not None
    check(saved, state)


@linux_only
def test_a_helper_that_dies_in_the_middle_costs_no_save(run):
    with waypost.Checkpointer(run, state := large()) as checkpointer:
        checkpointer.save(1).wait()
        helper = checkpointer._core._staging.helper
        (first := helper.process).send_signal(signal.SIGSTOP)
        state["x"] += 1
        pending = checkpointer.save(2)
        until(helper._turn.locked, "the request")
        first.kill()
        check(pending.wait(), state)
        check(checkpointer.save(3).wait(), state)
        assert helper.process.pid != first.pid


@linux_only
def test_the_helper_ends_with_a_job_that_is_killed_though_its_forks_live_on(run):
    def job(_):
        checkpointer = waypost.Checkpointer(run, large())
        checkpointer.save(1).wait()
        if (worker := os.fork()) == 0:
            os.closerange(3, checkpointer._core._staging.helper.process.stdin.fileno())  # The test's own pipe.
            time.sleep(60)
            os._exit(0)
        (run / "pids").write_text(f"{checkpointer._core._staging.helper.process.pid} {worker}")
        os.kill(os.getpid(), signal.SIGKILL)

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    run_alone(job, may_die=True)
    helper, worker = map(int, (run / "pids").read_text().split())
    try:
        until(lambda: is_gone(helper), "the helper's end", 20)
        assert not is_gone(worker)
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.parametrize("is_in_ram", [False, True])
def test_a_nan_is_found_in_a_large_state_though_its_write_runs_meanwhile_or_takes_the_memory(run, ram, is_in_ram):
    state = large() | {"z": torch.rand(2_000_000)}
    state["x"][5_000_000], state["z"][-1] = torch.nan, torch.inf
    options = {"local": waypost.Local(ram, every=1)} if is_in_ram else {}
    with waypost.Checkpointer(None if is_in_ram else run, state, **options) as checkpointer:
        saved = checkpointer.save(1).wait()
        saved.verify()
        assert saved._stored.record().nonfinite == 2


@linux_only
def test_asking_for_huge_pages_touches_nothing_outside_its_stretch_and_leaves_no_mapping():
    with open(os.memfd_create("asked"), "w+b", buffering=0) as file:
        file.write(b"x" * (8 << 20))
        host_memory._ask_for_huge_pages(file.fileno(), 5, (4 << 20) + 5)
        held = os.pread(file.fileno(), 9 << 20, 0)
        assert len(held) == 8 << 20 and held[:5] + held[(4 << 20) + 5 :] == b"x" * (4 << 20)
        assert not any("memfd:asked" in each.path for each in psutil.Process().memory_maps())


@linux_only
def test_a_fork_neither_writes_into_its_parents_memory_nor_frees_it():
    def work(_):
        memory = host_memory.HostMemory()
        memory.reserve(100)[:6] = b"parent"
        if (child := os.fork()) == 0:
            memory.reserve(100)[:6] = b"child!"
            memory.release()
            os._exit(0)
        return os.waitpid(child, 0)[1], memory.map[:6]

    assert run_alone(work) == (0, b"parent")


def test_memory_that_cannot_be_shared_stages_too(run, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with waypost.Checkpointer(run, state := large()) as checkpointer:
        check(checkpointer.save(1).wait(), state)
        assert checkpointer._core._staging.helper.process is None


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_enclosing_cgroup_bounds_the_memory(tmp_path, version):
    limit, used, prefix = [
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ("memory.max", "memory.current", ""),
    ][version - 1]
    kind = ["cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"][version - 1]
    files = {
        "meminfo": "MemTotal: 99999 kB\nMemAvailable:   50000 kB\n",
        "self/cgroup": ["4:memory:/pod/job/step\n0::/\n", "0::/pod/job/step\n"][version - 1],
        "self/mountinfo": f"40 36 0:36 /pod {tmp_path}/fs rw,relatime shared:9 - {kind}\n",
        f"fs/job/step/{limit}": ["9223372036854771712", "max"][version - 1],
        f"fs/job/step/{used}": "100",
        f"fs/job/{limit}": "9000",
        f"fs/job/{used}": "8000",
        "fs/job/memory.stat": f"{prefix}shmem 3000\n{prefix}inactive_file 500\n{prefix}active_file 20\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.available_bytes(tmp_path) == 1520
    (tmp_path / "fs/job" / limit).write_text(str(1 << 40))
    assert host.available_bytes(tmp_path) == 50000 << 10


@linux_only
def test_ranks_that_fit_one_by_one_but_not_together_are_refused(run):
    def work(rank):
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())

        def left_of_300_mib():
            taken = 0
            for pid in pids:
                maps = psutil.Process(pid).memory_maps()
                taken += sum(each.rss for each in maps if "waypost-staging" in each.path)
            return (300 << 20) - taken

        host_memory.available_bytes = left_of_300_mib
        piece = waypost.Piece(torch.ones(50 << 20), offset=[rank * (50 << 20)], global_shape=[100 << 20])
        with waypost.Checkpointer(run, state := {"x": piece}) as checkpointer:
            refusal = caught(lambda: checkpointer.save(1).wait())
            state["x"] = torch.ones(5)
            checkpointer.save(2)
        return refusal

    for name, text in run_ranks(2, work):
        assert name == "CheckpointError" and "not enough host memory to stage 200 MiB" in text
    assert [each.step for each in waypost.checkpoints(run)] == [2]


def test_a_million_tensors_are_refused_before_any_is_looked_at(run, monkeypatch):
    monkeypatch.delattr("waypost.state.describing._Description")
    with pytest.raises(waypost.CheckpointError, match="1,000,000 tensors, as in many.*fewer, larger"):
        waypost.save(run, {"many": [torch.ones(1)] * 1_000_000})
    assert not run.exists()


@linux_only
def test_values_that_memory_cannot_encode_are_refused_but_bytes_need_none(run):
    def work(_):
        data, text = bytes(600 << 20), "x" * (50 << 20)
        waypost.save(run, {"warm": torch.ones(1)})
        room = psutil.Process().memory_info().vms + (
            700 << 20
        )  # Threads take address space, but base64 would need more.
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        waypost.save(run, {"data": data}, step=1)
        return caught(waypost.save, run, {"data": [text] * 20}, step=2)

    name, text = run_alone(work)
    assert name == "CheckpointError" and "not enough host memory" in text and "Step 2 was not saved" in text
    assert [each.step for each in waypost.checkpoints(run)] == [0, 1]


def replicated():
    """96 MB with its moments. Two layers share a weight that is large enough to be divided."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 2001), *(nn.Linear(2001, 2001) for _ in range(3)), nn.Linear(2001, 9))
    model[2].weight = model[1].weight
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def contents(state):
    return [dict(state["model"].state_dict()), state["optim"].state_dict()["state"]]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp_stages_one_copy_between_its_ranks(run, ranks):
    def work(_):
        state = replicated()
        wrapped = nn.parallel.DistributedDataParallel(state["model"])
        with waypost.Checkpointer(run, state, every=1) as checkpointer:
            for step in checkpointer.steps(2):
                train(wrapped, state["optim"], seed=step)
            staged = checkpointer._core._staging.memory.size
        waypost.load(run, loaded := replicated())
        assert_same(contents(loaded), contents(state))
        return staged

    staged = run_ranks(ranks, work)
    assert sum(staged) < 96.5e6 + ranks * (3 << 20) and max(staged) < 1.2 * min(staged)
    waypost.load(run, alone := replicated())
    assert alone["model"][2].weight is alone["model"][1].weight and len(alone["optim"].state) == 9


def test_a_replica_that_comes_to_differ_in_one_bit_is_saved_as_it_is(run):
    def work(rank):
        torch.manual_seed(0)
        with waypost.Checkpointer(run, state := {name: torch.rand(6_000_000) for name in "abcde"}) as checkpointer:
            for step in (1, 2, 3):
                state["c"].view(torch.int32)[-1] ^= rank * (step > 1)
                saved = checkpointer.save(step).wait()
                assert_same({name: saved.read(name, rank=rank) for name in state}, state)
            return checkpointer._core._staging.memory.size

    assert max(run_ranks(2, work)) < 24e6 * 3.2


@pytest.mark.parametrize("other", ["small", "different", "late", "failing"])
def test_ranks_that_cannot_share_each_stage_their_own(run, other):
    def work(rank):
        replicas._PATIENCE_S = 1 if other == "late" else 1000
        torch.manual_seed(rank if other == "different" else 0)
        state = {"x": torch.rand(5 if rank and other == "small" else 20_000_000)}
        with waypost.Checkpointer(run, state) as checkpointer:
            checkpointer.resume()
            if other == "failing":
                assert "metric" in caught(lambda: checkpointer.save(1, metrics={"m": [rank] if rank else 0}).wait())[1]
            for step in (1, 2):
                if other == "late" and rank:
                    dist.barrier()
                pending = checkpointer.save(step)
                if other == "late" and not rank:
                    dist.barrier()
                assert_same(pending.wait().read("x", rank=rank), state["x"])

    run_ranks(2, work)


@pytest.mark.parametrize("has_tier", [pytest.param(False, marks=linux_only), True])
def test_spare_cores_share_the_hashing(run, ram, monkeypatch, has_tier):
    monkeypatch.setattr(hash_helper, "cores", lambda: 9)
    monkeypatch.setattr(hash_helper, "_WORTH_BYTES", 1)
    monkeypatch.setattr(hash_helper, "_WORTH_ANOTHER_BYTES", 1 << 20)
    state = {"x": [torch.rand(size) for size in (700_001, 5, 1_300_003, 900_000)], "y": torch.rand(3000).half()}
    children = set(psutil.Process().children())
    with waypost.Checkpointer(run, state, local=waypost.Local(ram, every=1) if has_tier else None) as checkpointer:
        saved = (checkpointer.maybe_save if has_tier else checkpointer.save)(1).wait()
        assert len(set(psutil.Process().children()) - children) == 3
        assert_same(saved.read("x"), state["x"])
    assert set(psutil.Process().children()) <= children
