"""A script that has Lightning as `pytorch_lightning`."""

import sys

import pytorch_lightning as pl
import torch

from waypost.interop.lightning import Trainer


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


pl.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2, shuffle=True)
Trainer(location=sys.argv[1], max_epochs=9, logger=False, enable_progress_bar=False).fit(Model(), loader)
