"""A script that never names Waypost: PACKAGE FOLDER STRATEGY [the step at which it is killed, once]."""

import importlib
import os
import signal
import sys
from pathlib import Path

import torch

pl, folder, strategy = importlib.import_module(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch, index):
        if sys.argv[4:] == [str(self.global_step)] and self.global_rank == 0 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.global_rank == 0:
            with (folder / "steps").open("a") as file:
                print(self.global_step, file=file)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    folder.mkdir(exist_ok=True)
    ranks = 1 if strategy == "auto" else 2
    loader = torch.utils.data.DataLoader(torch.randn(10 * ranks, 4), batch_size=2, shuffle=True)
    options = {"accelerator": "cpu", "devices": ranks, "strategy": strategy, "enable_progress_bar": False}
    trainer = pl.Trainer(default_root_dir=folder, max_epochs=3, **options)
    trainer.fit(Model(), loader)
    if trainer.is_global_zero:
        best = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        torch.save(dict(best.state_dict()), folder / "export.pt")
