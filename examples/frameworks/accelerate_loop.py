"""An Accelerate loop with a Checkpointer in place of save_state and load_state.

accelerate launch examples/frameworks/accelerate_loop.py runs/accelerate
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

import waypost


def build():
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    # Batches shares the data among the ranks and knows its position, so it is not prepared.
    batches = waypost.data.Batches(torch.randn(1024, 16), batch_size=32)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler), batches


def train_step(accelerator, model, optimizer, scheduler, batch):
    batch = batch.to(accelerator.device)
    accelerator.backward(nn.functional.mse_loss(model(batch)[:, 0], batch.sum(1).sin()))
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("location", help="a folder or a URL such as s3://bucket/run")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    accelerator, model, optimizer, scheduler, batches = build()
    state = {"accelerator": accelerator, "data": batches}  # The accelerator stands for all that it has prepared.
    with waypost.Checkpointer(args.location, state, every=10, keep=waypost.Keep(last=2)) as ckpt:
        for _ in ckpt.steps(args.steps):
            train_step(accelerator, model, optimizer, scheduler, next(batches))
    accelerator.print(f"Trained to step {args.steps}.")
