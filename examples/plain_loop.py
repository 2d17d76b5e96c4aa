"""The smallest use: `python examples/plain_loop.py RUN`. Kill it whenever you like, and start it again."""

import argparse
import logging

import torch
from torch import nn

import waypost

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a folder or URL for the checkpoints")
parser.add_argument("--steps", type=int, default=3000)
args = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(message)s")

torch.manual_seed(0)
inputs = torch.randn(4096, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
batches = waypost.data.Batches(dataset, batch_size=32)
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters())

state = {"model": model, "optim": optimizer, "data": batches}
with waypost.Checkpointer(args.run, state, every="1s", keep=waypost.Keep(last=3), config=args) as ckpt:
    for _ in ckpt.steps(args.steps):
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ckpt.observe(loss=loss)

last = waypost.checkpoints(args.run)[-1]
print(f"step {last.step}, epoch {last.epoch}, loss {last.metrics['loss']!r}")
