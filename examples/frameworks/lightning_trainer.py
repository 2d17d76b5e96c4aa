"""Lightning through Waypost. Stop it at any moment and start it again.

python examples/frameworks/lightning_trainer.py runs/lightning [--devices 2 [--shard]]
"""

import argparse

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader

import waypost
from waypost.interop.lightning import Trainer


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch)[:, 0], batch.sum(1).sin())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("location", help="a folder or a URL such as s3://bucket/run")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--shard", action="store_true", help="FSDP2 in place of DDP")
    args = parser.parse_args()

    pl.seed_everything(0)
    trainer = Trainer(
        location=args.location,
        keep=waypost.Keep(last=2),  # One to fall back to.
        callbacks=[ModelCheckpoint(every_n_train_steps=16)],
        strategy=ModelParallelStrategy(args.devices, 1) if args.shard else "auto",
        devices=args.devices,
        max_epochs=args.epochs,
        logger=False,
    )
    trainer.fit(Regression(), DataLoader(torch.randn(1024, 16), batch_size=32), ckpt_path="last")
