"""The jobs that wrote the trainers' fixtures, each under its release, and that resume them under today's code.

A job saves at step 3, inside its first epoch. It returns the steps that it trained, and the live state before each.
A fixture has the `run` of a job that was stopped at step 4, and as `state.safetensors` that job's state at step 3.
"""

from contextlib import suppress

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from waypost.interop.lightning import Trainer as LightningTrainer
from waypost.interop.transformers import Trainer as TransformersTrainer

SAVE_EVERY, STEPS = 3, 9


class Stopped(Exception):
    pass


class Watch:
    def __init__(self, stop_at):
        self.states, self._stop_at = {}, stop_at

    def see(self, step, model, optimizer, scheduler):
        if step == self._stop_at:
            raise Stopped
        state = {f"model/{name}": value for name, value in model.state_dict().items()}
        for name, parameter in model.named_parameters():
            state |= {f"optim/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        state["lr"] = torch.tensor([group["lr"] for group in optimizer.param_groups], dtype=torch.float64)
        state["scheduler"] = torch.tensor(scheduler.last_epoch)
        self.states[step] = {key: state[key].clone() for key in sorted(state)}


def with_transformers(run, *, seed, resume=None, stop_at=None, counts=False):
    class Callback(transformers.TrainerCallback):
        count = 0

        def on_step_begin(self, args, state, control, *, model, optimizer, lr_scheduler, **_):
            watch.see(state.global_step, model, optimizer, lr_scheduler)
            if counts:
                watch.states[state.global_step]["zz_count"] = torch.tensor(self.count)
                self.count += 1

    watch, rows = Watch(stop_at), torch.arange(40).view(10, 4) % 7
    transformers.set_seed(seed)
    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    options = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    trainer = TransformersTrainer(
        model=transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)),
        args=transformers.TrainingArguments(str(run), **options, use_cpu=True, disable_tqdm=True, report_to=[]),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[Callback()],
    )
    with suppress(Stopped):
        trainer.train(resume_from_checkpoint=resume)
    return watch.states


def with_lightning(run, *, seed, resume=None, stop_at=None):
    class Model(pl.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))

        def training_step(self, batch, index):
            return (self.net(batch)[:, 0] - batch[:, 0]).square().mean()

        def on_train_batch_start(self, batch, index):
            watch.see(self.global_step, self, self.trainer.optimizers[0], self.lr_schedulers())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    watch, rows = Watch(stop_at), torch.arange(60.0).view(20, 3) % 7
    torch.manual_seed(seed)
    saver = ModelCheckpoint(run.parent / "names", every_n_train_steps=SAVE_EVERY, save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = LightningTrainer(location=run, callbacks=[saver], max_steps=STEPS, accelerator="cpu", **quiet)
    with suppress(Stopped):
        trainer.fit(Model(0.01), torch.utils.data.DataLoader(rows, batch_size=4), ckpt_path="last" if resume else None)
    return watch.states
