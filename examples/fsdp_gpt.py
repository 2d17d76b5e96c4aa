"""A GPT under FSDP2 on token files, which can be killed, spiked and resized.

    torchrun --nproc-per-node 2 examples/fsdp_gpt.py RUN --kill-at 25
    torchrun --nproc-per-node 2 examples/fsdp_gpt.py RUN --steps 60 --poison 360
    torchrun --nproc-per-node 3 examples/fsdp_gpt.py RUN --steps 80

The tokens are the bytes of some of Python's own source, written to --tokens at the first start.
"""

import argparse
import logging
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost

LENGTH, WIDTH = 32, 64


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        settings = {"dropout": 0.1, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **settings) for _ in range(2))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens, targets):
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", help="a folder or URL for the checkpoints")
parser.add_argument("--tokens", type=Path, default=Path("tokens"))
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--kill-at", type=int, help="the step in which the last rank is killed")
parser.add_argument("--poison", type=int, help="the position in the data of a batch whose loss explodes")
args = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(message)s")
dist.init_process_group("gloo")

if dist.get_rank() == 0 and not args.tokens.exists():
    args.tokens.mkdir(parents=True)
    for module in (argparse, logging, os):
        text = np.frombuffer(Path(module.__file__).read_bytes(), np.uint8)
        np.save(args.tokens / f"{module.__name__}.npy", text.astype(np.uint16))
dist.barrier()
batches = waypost.data.Batches(waypost.data.TokenFiles(args.tokens / "*.npy", seq_len=LENGTH), batch_size=4)

torch.manual_seed(0)
model, mesh = GPT(), init_device_mesh("cpu", (dist.get_world_size(),))
for part in (*model.blocks, model):
    fully_shard(part, mesh=mesh)
torch.manual_seed(1 + dist.get_rank())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)

state = {"model": model, "optim": optimizer, "sched": scheduler, "data": batches}
guard = waypost.Guard(metrics=["loss"], window=20)
with waypost.Checkpointer(args.run, state, every=10, keep=waypost.Keep(last=2), guard=guard) as ckpt:
    for step in ckpt.steps(args.steps):
        if step == args.kill_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        poisoned = batches.position == args.poison
        loss = model(*next(batches)) * (1000 if poisoned else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        ckpt.observe(loss=loss)

if dist.get_rank() == 0:
    last = waypost.checkpoints(args.run)[-1]
    print(f"step {last.step} on {last.world_size} ranks: loss {last.metrics['loss']:.3f}, {batches.position} samples")
dist.destroy_process_group()
