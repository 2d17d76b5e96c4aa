"""The loop over epochs on a GPU, with pinned batches from workers, and dropout on the device."""

import pytest
import torch
from data.epoch_jobs import PERSISTENT, build, loader, stopped_after_each_batch

pytestmark = pytest.mark.cuda


@pytest.mark.filterwarnings("ignore:.*(lr_scheduler|worker|fork)")
def test_a_job_that_is_stopped_after_every_batch_ends_as_without_waypost(ram):
    def script(run):
        model = build()["model"].cuda()
        optim, made = torch.optim.AdamW(model.parameters()), loader(shuffle=True, pin_memory=True, **PERSISTENT)

        def loop(epochs, batches, stop):
            for _ in epochs:
                model[0].bias.data.add_(torch.rand(8, device="cuda"))
                for _, batch in batches(made):
                    assert batch.is_pinned()
                    optim.zero_grad(), model(batch.cuda()).square().mean().backward(), optim.step(), stop()

        run({"model": model, "optim": optim}, loop)
        return [each.tolist() for each in model.parameters()]

    def job(checkpointer, stop):
        def run(state, loop):
            with checkpointer(state) as ckpt:
                loop(ckpt.epochs(2), ckpt.batches, stop)

        return script(run)

    assert stopped_after_each_batch(ram, job) == (script(lambda _, loop: loop(range(2), enumerate, int)), 8)
