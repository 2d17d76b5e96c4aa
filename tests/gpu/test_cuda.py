"""What only a real GPU can show. The jobs also run without one, so that they cannot rot."""

import json
from pathlib import Path

import pytest
import torch
from jobs import Command
from kit import assert_same, mlp

import waypost

JOB = """
import contextlib, json, os, signal, sys
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import waypost

tests, kind, run, kill_at = sys.argv[1:]
sys.path.insert(0, tests)
from kit import mlp, whole

device, context = "cpu" if kind == "cpu" else "cuda", contextlib.nullcontext()
if kind == "fake":
    from fake_gpu import fake_gpu
    context = fake_gpu()
else:
    dist.init_process_group("nccl" if kind == "real" else "gloo")
with context:
    model = mlp(width=2000, dropout=0.5).to(device)
    model = model if kind == "fake" else fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=2) as checkpointer:
        for step in checkpointer.steps(8):
            optimizer.zero_grad()
            model(torch.randn(4, 5, device=device)).square().mean().backward()
            optimizer.step()
            if step == int(kill_at) and not os.path.exists(run + ".killed"):
                checkpointer.wait()
                open(run + ".killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
    with open(run + ".json", "w") as file:
        json.dump([each.tolist() for each in whole(list(model.parameters()))], file)
if dist.is_initialized():
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["cpu", "fake", pytest.param("real", marks=pytest.mark.cuda)])
def test_a_job_that_is_killed_under_waypost_run_ends_as_an_unbroken_one(tmp_path, kind):
    """With FSDP2, over NCCL on a GPU."""
    (tmp_path / "job.py").write_text(JOB)
    for run, kill_at in (("unbroken", 0), ("broken", 5)):
        with Command(
            tmp_path, "run", "--nproc-per-node", 1, "job.py", Path(__file__).parents[1], kind, run, kill_at
        ) as job:
            assert job.wait() == 0, job.output
    assert (tmp_path / "broken.killed").exists() and waypost.checkpoints(tmp_path / "broken")[-1].attempt == 2
    assert json.loads((tmp_path / "broken.json").read_text()) == json.loads((tmp_path / "unbroken.json").read_text())


@pytest.mark.cuda
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_an_optimizer_that_counts_on_the_gpu_resumes_exactly(tmp_path, option, overlap):
    def job(run, total):
        model = mlp(width=2000, dropout=0.5).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), **{option: True})
        with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=2, overlap=overlap) as checkpointer:
            for _ in checkpointer.steps(total):
                optimizer.zero_grad()
                model(torch.randn(4, 5, device="cuda")).square().mean().backward()
                optimizer.step()
        assert optimizer.state[model[0].weight]["step"].is_cuda
        return [parameter.detach().cpu() for parameter in model.parameters()]

    job(tmp_path / "broken", 3)
    assert_same(job(tmp_path / "broken", 6), job(tmp_path / "unbroken", 6))


@pytest.mark.cuda
def test_a_cuda_graph_goes_on_from_what_was_loaded(run):
    model, batch = mlp().cuda(), torch.randn(4, 5, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1, device="cuda"), capturable=True)

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(batch).square().mean().backward()
        optimizer.step()

    def two_steps():
        graph.replay(), graph.replay()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(), step(), step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
        checkpointer.save(1)
        expected = two_steps()
        optimizer.param_groups[0]["lr"].fill_(5)
        checkpointer.resume()
        assert_same(two_steps(), expected)


@pytest.mark.cuda
def test_observing_does_not_wait_for_the_device_and_still_sees_a_nan(run):
    loss = torch.tensor(torch.nan, device="cuda")
    with waypost.Checkpointer(run, {}, guard=waypost.Guard(action="stop")) as checkpointer:
        torch.cuda.set_sync_debug_mode("error")
        try:
            checkpointer.observe(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with pytest.raises(waypost.SpikeError):
            checkpointer.maybe_save(1)
