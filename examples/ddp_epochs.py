"""Epochs under DDP, keeping the best by validation loss: `torchrun --nproc-per-node 2 examples/ddp_epochs.py RUN`."""

import argparse
import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import waypost

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a folder or URL for the checkpoints")
parser.add_argument("--epochs", type=int, default=12)
args = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(message)s")
dist.init_process_group("gloo")

# So few and such noisy samples that the model overfits, and its best epoch is not its last.
torch.manual_seed(0)
inputs = torch.randn(1280, 16)
labels = (inputs[:, 0] + torch.randn(1280) > 0).long()
samples = TensorDataset(inputs[:256], labels[:256])
sampler = DistributedSampler(samples)
loader = DataLoader(samples, batch_size=16, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 2))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


@torch.no_grad()
def validate():
    net.eval()
    loss = nn.functional.cross_entropy(net(inputs[256:]), labels[256:])
    net.train()
    return loss


state = {"model": model, "optim": optimizer, "sched": scheduler}
keep = waypost.Keep(last=1, lowest=("val_loss", 2))
with waypost.Checkpointer(args.run, state, keep=keep, config=args) as ckpt:
    for epoch in ckpt.epochs(args.epochs):  # In place of range().
        sampler.set_epoch(epoch)
        for _, (x, y) in ckpt.batches(loader):  # In place of enumerate().
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0:
            ckpt.observe(val_loss=validate())  # A new best is saved at the epoch's end.

if dist.get_rank() == 0:
    for checkpoint in waypost.checkpoints(args.run):
        print(f"kept epoch {checkpoint.epoch}: {checkpoint.metrics}")
dist.destroy_process_group()
