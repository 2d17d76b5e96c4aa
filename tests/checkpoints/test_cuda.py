import math

import pytest
import torch
from kit import assert_same, mlp, whole

import waypost

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_cpu(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def test_a_snapshot_sees_queued_work_and_nothing_after_it(run):
    state = {
        "gpu": torch.zeros(1 << 24, device="cuda"),
        "strided": torch.rand(64, 32, device="cuda").t(),
        "cpu": torch.ones(3),
    }
    with waypost.Checkpointer(run, state) as checkpointer:
        for _ in range(100):
            state["gpu"] += 1
        pending = checkpointer.save(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            state["gpu"].fill_(-1)
        assert all(target.is_pinned() for target in checkpointer._core.staging._layout.targets)
    assert (pending.wait().read("gpu") == 100).all()
    assert_same(pending.wait().read("strided"), state["strided"].cpu())


def test_a_load_is_in_place_and_new_tensors_return_to_the_gpu(run):
    saved = torch.rand(5000, 4000, device="cuda")
    waypost.save(run, {"live": saved, "new": saved[:5] * 2})
    state = {"live": torch.zeros_like(saved), "new": None}
    address = state["live"].data_ptr()
    waypost.load(run, state)
    assert state["live"].data_ptr() == address and torch.equal(state["live"], saved)
    assert torch.equal(state["new"], saved[:5] * 2)


@pytest.mark.parametrize("fused", [False, True])
def test_training_with_dropout_resumes_exactly(tmp_path, fused):
    def job(run, total):
        model = mlp(dropout=0.5).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
            for _ in checkpointer.steps(total):
                optimizer.zero_grad()
                model(torch.randn(4, 5, device="cuda")).square().mean().backward()
                optimizer.step()
        assert optimizer.state[model[0].weight]["step"].is_cuda == fused
        return on_cpu(whole(model.state_dict()))

    job(tmp_path / "broken", 3)
    assert_same(job(tmp_path / "broken", 6), job(tmp_path / "unbroken", 6))


def test_observing_does_not_wait_for_the_device_and_still_sees_a_nan(run):
    loss = torch.tensor(math.nan, device="cuda")
    with waypost.Checkpointer(run, {}, guard=waypost.Guard(action="stop")) as checkpointer:
        torch.cuda.set_sync_debug_mode("error")
        try:
            checkpointer.observe(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with pytest.raises(waypost.SpikeError):
            checkpointer.maybe_save(1)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overlapped_copy_sees_the_last_step_and_not_the_next(run, fused):
    weight = torch.nn.Parameter(torch.zeros(1 << 26, device="cuda"))
    weight.grad = -torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1, fused=fused)
    with waypost.Checkpointer(run, {"weight": weight, "optim": optimizer}, overlap=True) as checkpointer:
        for _ in range(20):
            optimizer.step()
        pending = checkpointer.save(1)
        optimizer.step()
    assert (pending.wait().read("weight") == 20).all()
