"""DDP's communication hooks keep state of their own, by bucket."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import (
    PowerSGDState,
    batched_powerSGD_hook,
    powerSGD_hook,
)
from torch.nn.parallel import DistributedDataParallel

import waypost

FIXTURE = Path(__file__).parents[1] / "fixtures" / "hooks-1"


class Signs:
    """Sends signs, and keeps what that leaves out for the next step."""

    def __init__(self, scale=1.0):
        self.group, self.scale, self.calls = dist.group.WORLD, scale, 0
        self.residuals, self.generator = {}, torch.Generator().manual_seed(dist.get_rank())

    def hook(self, _, bucket):
        self.calls += 1
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            total = gradient + self.residuals.get(parameter, 0)
            size = self.scale * torch.rand((), generator=self.generator) / self.calls
            gradient.copy_(total.sign() * size * bucket.buffer().abs().mean())
            self.residuals[parameter] = total - gradient
        return allreduce_hook(self.group, bucket)


def signs_hook(state, bucket):
    return state.hook(None, bucket)


def dict_hook(state, bucket):
    state["step"] += 1
    bucket.buffer().mul_(1 + 1 / state["step"])
    return powerSGD_hook(state["inner"], bucket)


def closed_over():
    before = {}

    def hook(_, bucket):
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            before[id(parameter)] = gradient.add_(before.get(id(parameter), 0), alpha=0.5).clone()
        return allreduce_hook(None, bucket)

    return hook


def by_bucket(_, bucket):
    bucket.buffer().div_(bucket.buffer().norm()).mul_(torch.linspace(1, 2, len(bucket.buffer())))
    return allreduce_hook(None, bucket)


def power(**options):
    return PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5, **options)


def batched():
    """torch's batched hook gives a single matrix to a function that asserts on anything but a batch."""
    module = sys.modules[PowerSGDState.__module__]
    plain = getattr(module._orthogonalize, "plain", module._orthogonalize)
    module._orthogonalize = lambda matrix: plain(matrix[None])
    module._orthogonalize.plain = plain
    return power(), batched_powerSGD_hook


HOOKS = {
    "PowerSGD": lambda: (power(), powerSGD_hook),
    "PowerSGD without a warm start": lambda: (power(warm_start=False), powerSGD_hook),
    "batched PowerSGD": batched,
    "behind a wrapper": lambda: (Signs(), fp16_compress_wrapper(signs_hook)),
    "post-local SGD": lambda: (PostLocalSGDState(None, None, 4, False), post_localSGD_hook),
    "a method": lambda: (None, Signs().hook),
    "a dict": lambda: ({"step": 0, "inner": power(), "group": dist.group.WORLD}, dict_hook),
    "a closure": lambda: (None, closed_over()),
    "no state": lambda: (None, by_bucket),
}


def life(run, total, make=HOOKS["PowerSGD"], *, form="wrapper", ddp=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, 2))
    optimizer, (state, hook) = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), make()

    def wrap():
        wrapper = DistributedDataParallel(model, **ddp or {})
        wrapper.register_comm_hook(state, hook)
        return wrapper

    wrapper = None if form == "wrapped later" else wrap()
    items = dict(model.named_children()) if form == "parts" else {"model": wrapper if form == "wrapper" else model}
    torch.manual_seed(1 + dist.get_rank())
    with waypost.Checkpointer(run, items | {"optim": optimizer}, **options) as checkpointer:
        checkpointer.resume()
        wrapper = wrapper or wrap()
        for _ in checkpointer.steps(total):
            optimizer.zero_grad()
            wrapper(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
    return whole(dict(model.state_dict())), state


def check(folder, make, stops=(1, 5), **options):
    for stop in stops:
        life(folder / "broken", stop, make, **options)
    assert_same(life(folder / "broken", 8, make, **options)[0], life(folder / "whole", 8, make, **options)[0])


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_resumes_exactly(tmp_path, name):
    run_ranks(2, lambda rank: check(tmp_path, HOOKS[name], stops=(1, 5) if name == "PowerSGD" else (5,)))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"form": "module"}),
        (1, {"make": HOOKS["no state"], "ddp": {"bucket_cap_mb": 1e-4}}),
        (2, {"form": "wrapped later"}),
        (2, {"ddp": {"static_graph": True}, "stops": (1, 2, 5)}),
        (2, {"make": HOOKS["a method"], "ddp": {"find_unused_parameters": True, "gradient_as_bucket_view": True}}),
        (3, {"form": "parts"}),
    ],
)
def test_however_ddp_is_set_up(tmp_path, size, options):
    run_ranks(size, lambda rank: check(tmp_path, **{"make": HOOKS["PowerSGD"], **options}))


def test_on_other_ranks_the_errors_keep_their_mean_and_the_next_resume_is_exact(tmp_path):
    def errors(rank, total):
        state = life(tmp_path / "broken", total)[1]
        return state.iter, state.error_dict[0]

    before, after = run_ranks(2, errors, 4), run_ranks(3, errors, 4)
    assert not torch.equal(before[0][1], before[1][1])
    for steps, error in after:
        assert steps == 4
        torch.testing.assert_close(error, (before[0][1] + before[1][1]) / 2)
    shutil.copytree(tmp_path / "broken", tmp_path / "whole")
    run_ranks(3, lambda rank: check(tmp_path, HOOKS["PowerSGD"], stops=(5,)))


def test_a_setting_that_the_script_changed_takes_effect(run, tmp_path):
    def work(rank):
        life(run, 4)
        state = life(run, 6, lambda: (power(matrix_approximation_rank=2), powerSGD_hook))[1]
        assert (state.iter, state.matrix_approximation_rank) == (6, 2)
        calls = life(tmp_path / "own", 4, lambda: (Signs(), signs_hook))[1].calls
        state = life(tmp_path / "own", 4, lambda: (Signs(0.5), signs_hook))[1]
        assert (state.calls, state.scale) == (calls, 0.5)

    run_ranks(2, work)


def test_other_buckets_are_refused_with_a_remedy_that_works(run):
    def work(rank):
        life(run, 4)
        kind, text = caught(life, run, 6, ddp={"bucket_cap_mb": 1})
        assert kind == "MismatchError" and "allow_extra=['model/comm_hook']" in text
        assert life(run, 6, ddp={"bucket_cap_mb": 1}, allow_extra=["model/comm_hook"])[1].iter == 2

    run_ranks(2, work)


def test_going_back_in_one_process_takes_the_hooks_state_along(run):
    def work(rank):
        model = DistributedDataParallel(nn.Linear(6, 12))
        model.register_comm_hook(power(), powerSGD_hook)
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(rank)
        with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=4) as checkpointer:
            for _ in range(2):
                for step in checkpointer.steps(8):
                    optimizer.zero_grad()
                    model(torch.randn(4, 6)).square().mean().backward()
                    optimizer.step()
                    if step == 7:
                        seen.append(model.module.weight.detach().clone())
                        break
        assert_same(*seen)

    run_ranks(2, work)


def test_the_stored_fixture_goes_on(run):
    shutil.copytree(FIXTURE, run)

    def work(rank):
        state = life(run, 4)[1]
        assert state.iter == 4 and state.error_dict[0].any()
        assert life(run, 5)[1].iter == 5

    run_ranks(2, work)
