"""CUDA graphs: nothing of Waypost's spoils a capture, and a graph goes on from what was loaded."""

import gc
import threading

import pytest
import torch
from jobs import until
from kit import assert_same, mlp
from ranks import run_alone
from torch import nn

import waypost
from waypost.device import Device, aside
from waypost.host_memory import HostMemory
from waypost.saving.late_parcels import LateParcels

pytestmark = pytest.mark.cuda


def large_state():
    weights = nn.ParameterList(torch.rand(rows, 1024, device="cuda") for rows in (2048, 2048, 3, 5))
    return {"model": weights, "optim": torch.optim.SGD(weights.parameters())}


def captured_around(work, stream=None):
    """Runs `work` in the middle of a capture, and checks that the graph does what was captured, and no more."""
    count = torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        count += 1
        work()
        count += 1
    graph.replay()
    assert count.tolist() == [2] * 4


def held_back(owner, name):
    """Returns what lets the method go on, and waits until it has returned."""
    method, may_go, is_done = getattr(owner, name), threading.Event(), threading.Event()

    def late(*arguments):
        assert may_go.wait(60)
        try:
            return method(*arguments)
        finally:
            is_done.set()

    def let_go():
        may_go.set()
        assert is_done.wait(60)

    setattr(owner, name, late)
    return let_go


def pinning_after_the_resume(run, _):
    pin = held_back(HostMemory, "pin")
    with waypost.Checkpointer(run, large_state()) as checkpointer:
        checkpointer.resume()
        captured_around(pin)
        assert checkpointer.save(1).wait() and checkpointer._core._staging.pinned.is_pinned


def an_overlapped_snapshot(run, ram):
    # torch hands out its 32 streams of each priority in turn, so a capture may get any of them.
    state, streams = large_state(), [torch.cuda.Stream(priority=each) for each in (0, -1) for _ in range(32)]
    with waypost.Checkpointer(run, state, local=waypost.Local(ram, every=1), overlap=True) as checkpointer:
        copy, pending = held_back(LateParcels, "copy"), checkpointer.maybe_save(1)
        captured_around(lambda: (copy(), until(pending.done, "the snapshot")))
        assert_same(pending.wait().read("model/1").data, state["model"][1].detach().cpu())
    with aside(Device.holding(state["model"])):
        assert torch.cuda.current_stream().cuda_stream not in {each.cuda_stream for each in streams}


def unpinning_by_the_collector(run, _):
    checkpointers = [waypost.Checkpointer(run, large_state())]
    checkpointers[0].save(1).wait()
    unpin = checkpointers[0]._core._staging.pinned._pin.release
    assert unpin.alive
    captured_around(lambda: (unpin(), checkpointers.clear(), gc.collect()))


def observing(run, _):
    loss = torch.ones((), device="cuda")
    with waypost.Checkpointer(run, {}, guard=waypost.Guard()) as checkpointer:
        for _ in checkpointer.steps(2):
            checkpointer.observe(loss=loss)
            captured_around(lambda: checkpointer.observe(grad_norm=loss))


@pytest.mark.parametrize(
    "scenario", [pinning_after_the_resume, an_overlapped_snapshot, unpinning_by_the_collector, observing]
)
def test_a_capture_outlives(scenario, run, ram):
    run_alone(lambda _: scenario(run, ram))  # A capture that fails leaves its process unfit for other tests.


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_graph_goes_on_from_what_was_loaded(run, ram, has_tier):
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
    state, local = {"model": model, "optim": optimizer}, waypost.Local(ram, every=1) if has_tier else None
    with waypost.Checkpointer(run, state, local=local) as checkpointer:
        (checkpointer.maybe_save if has_tier else checkpointer.save)(1)
        expected = two_steps()
        optimizer.param_groups[0]["lr"].fill_(5)
        assert checkpointer.resume() == 1
        assert_same(two_steps(), expected)
