"""`{"accelerator": accelerator}`, and its prepared loaders under `batches()`."""

import os
import signal

import pytest
import torch
from kit import Box, mlp
from ranks import run_ranks
from torch.utils.data import DataLoader

import waypost

pytest.importorskip("accelerate")


def prepared(*, batch_size=4, workers=0, **loading):
    from accelerate import Accelerator, DataLoaderConfiguration

    rank, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    configuration = DataLoaderConfiguration(**loading)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
    model = mlp(dropout=0.2)
    optim = torch.optim.AdamW(model.parameters(), 1.0)
    total = 20 * accelerator.num_processes
    sched = torch.optim.lr_scheduler.LambdaLR(optim, lambda step: 1 - step / total)
    samples = torch.arange(40.0)[:, None].expand(-1, 5)
    loader = DataLoader(
        samples,
        batch_size,
        shuffle=True,
        num_workers=workers,
        collate_fn=noisy,
        multiprocessing_context="fork" if workers else None,
    )
    accelerator.register_for_checkpointing(box := Box({"seen": 0}))
    return accelerator, box, *accelerator.prepare(model, optim, sched, loader)


def noisy(samples):
    return torch.stack(samples) + torch.rand(5) / 10


def job(run, stop_at=None, epochs=2, **options):
    """Without a `run`, it is the script without Waypost."""
    accelerator, box, model, optim, sched, loader = prepared(**options)
    seen = []

    def loop(each_epoch, batches):
        for epoch in each_epoch:
            for index, batch in batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch / 40).square().mean())
                    optim.step(), sched.step(), optim.zero_grad()
                box.state["seen"] += 1
                seen.extend(batch[:, 0].int().tolist())
                if (epoch, index) == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

    try:
        if run is None:
            loop(range(epochs), enumerate)
        else:
            with waypost.Checkpointer(run, {"accelerator": accelerator}, every=1) as ckpt:
                loop(ckpt.epochs(epochs), ckpt.batches)
    except waypost.Preempted:
        pass
    return seen, [each.tolist() for each in model.parameters()], box.state["seen"], optim.param_groups[0]["lr"]


@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 1, "use_seedable_sampler": True}, {"dispatch_batches": True}, {"use_stateful_dataloader": True}],
    ids=["default", "workers", "dispatched", "stateful"],
)
def test_a_stopped_job_ends_as_without_waypost(ram, options):
    def jobs(rank):
        expected = job(None, **options)
        parts = [job(ram, stop_at, **options) for stop_at in [(0, 0), (0, 3), (0, 4), (1, 2), None]]
        assert len(parts[0][0]) < len(expected[0])
        assert ([sample for each in parts for sample in each[0]], *parts[-1][1:]) == expected

    run_ranks(2, jobs)
    keys = waypost.checkpoints(ram)[-1].keys()
    assert {key.partition("/")[0] for key in keys} >= {"model", "optim", "sched", "custom"}


def test_a_resize_loses_no_sample_and_keeps_the_rate(ram):
    first = run_ranks(2, lambda rank: job(ram, (0, 1), epochs=1, batch_size=2))
    (rest,) = run_ranks(1, lambda rank: job(ram, epochs=1, batch_size=4))
    assert sorted(first[0][0] + first[1][0] + rest[0]) == list(range(40))
    assert rest[-1] == pytest.approx(1 - 5 / 20)


@pytest.mark.parametrize(
    ("loading", "is_item", "why"),
    [
        ({}, True, "does not know"),
        ({}, False, "trains on a DataLoader"),
        ({"use_stateful_dataloader": True}, False, "shuffled"),
    ],
)
def test_a_loader_that_cannot_come_back_is_refused(ram, loading, is_item, why):
    def refused(rank):
        accelerator, *_, loader = prepared(**loading)
        state = {"accelerator": accelerator} | ({"data": loader} if is_item else {})
        refusal = pytest.raises(waypost.CheckpointError, match=rf"{why}.*ckpt.batches\(loader\)")
        with refusal, waypost.Checkpointer(ram, state) as ckpt:
            list(zip(ckpt.steps(5), loader, strict=False))

    run_ranks(1, refused)
