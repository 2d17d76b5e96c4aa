"""A Checkpointer over torchtitan's state wrappers, in place of its CheckpointManager.

waypost run --nproc-per-node 2 examples/frameworks/torchtitan_loop.py runs/titan
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.components.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optimizer import OptimizersContainer

import waypost

parser = argparse.ArgumentParser()
parser.add_argument("location", help="a folder or a URL such as s3://bucket/run")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 16))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 1e-3})
schedulers = LRSchedulersContainer(optimizers, lambda step: 0.99**step)
batches = waypost.data.Batches(torch.randn(1024, 16), batch_size=32)

state = {"model": ModelWrapper(model), "optimizer": optimizers, "lr_scheduler": schedulers, "dataloader": batches}
with waypost.Checkpointer(args.location, state, every=10, keep=waypost.Keep(last=2)) as ckpt:
    for _ in ckpt.steps(args.steps):
        batch = next(batches)
        nn.functional.mse_loss(model(batch), batch.sin()).backward()
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()
