"""A torch.distributed.checkpoint loop with Waypost's writer and reader.

torchrun --standalone --nproc-per-node 2 examples/frameworks/dcp_loop.py runs/dcp
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.interop.dcp import Reader, Writer

parser = argparse.ArgumentParser()
parser.add_argument("location", help="a folder or a URL such as s3://bucket/run")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = fully_shard(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def state_dict():
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


done = 0
if waypost.checkpoints(args.location):
    state, reader = state_dict(), Reader(args.location)
    dcp.load(state, storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    done = reader.step

# DCP's own messages travel in the background, so they need a group that training does not use.
group, saving = dist.new_group(backend="gloo"), None
for step in range(done + 1, args.steps + 1):
    batch = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * 1000 + dist.get_rank()))
    nn.functional.mse_loss(model(batch)[:, 0], batch.sum(1).sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        if saving:
            saving.result()
        writer = Writer(args.location, step=step, group=group)
        saving = dcp.async_save(state_dict(), storage_writer=writer, process_group=group)
if saving:
    saving.result()
if dist.get_rank() == 0:
    print(f"Trained from step {done} to step {args.steps}.")
dist.destroy_process_group(group)
