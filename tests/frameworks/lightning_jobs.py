"""Lightning jobs, with Waypost or with Lightning's own files."""

import argparse
import logging
import os
import pickle
import runpy
import signal
import sys
import time
import warnings
from functools import partial
from inspect import signature
from logging.handlers import BufferingHandler
from pathlib import Path

import lightning
import lightning.pytorch as pl
import torch
import torch.distributed as dist
from frameworks.jobs import dying, reads_of_a_restart, run_example, with_power_sgd
from kit import caught, mlp, whole
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from waypost import tools
from waypost.interop import lightning_adoption
from waypost.interop.lightning import Trainer, as_file, read
from waypost.saving import save

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
EVERY_4 = {"every_n_train_steps": 4, "save_top_k": -1, "save_last": True}
VALIDATION_LOSSES = [5.0, 2.0, 4.0, 3.0, 6.0, 7.0]


class Model(pl.LightningModule):
    def __init__(self, width=7, lr=0.01, extra=None, fail_at=None, activation=None, options=None, normalise=True):
        super().__init__()
        self.save_hyperparameters(ignore=["extra", "fail_at"])
        self.net = nn.Sequential(mlp(width=width, dropout=0.2), nn.BatchNorm1d(1, track_running_stats=bool(normalise)))
        self.extra, self.fail_at, self.seen, self.loaded = extra, fail_at, [], None

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        if self.fail_at == (self.global_step, "requeue"):
            os.kill(os.getpid(), signal.SIGUSR1)
        if self.global_step == self.fail_at:
            raise RuntimeError("the loss is on fire")
        self.seen.append(self.global_step)
        return (self.net(batch)[:, 0] - batch[:, 0]).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", VALIDATION_LOSSES[self.current_epoch])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["extra"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (row + torch.randn(5) for row in self.rows)


class Augmented:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(5)


PERSISTENT = {"shuffle": True, "num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
LOADERS = {
    "workers": lambda rows, **options: DataLoader(Augmented(rows), **PERSISTENT, **options),
    "plain": DataLoader,
    "shuffled": partial(DataLoader, shuffle=True),
    "stream": lambda rows, **options: DataLoader(Stream(rows), **options),
    "stateful": partial(StatefulDataLoader, shuffle=True),
    "batches": waypost.data.Batches,
}


def _data(loader="plain"):
    """Six batches for each rank."""
    rows = 24 * (dist.get_world_size() if dist.is_initialized() else 1)
    return LOADERS[loader](torch.randn(rows, 5, generator=torch.Generator().manual_seed(1)), batch_size=4)


def _trainer(folder, location, savers=(EVERY_4,), sharded=False, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    options = {
        "strategy": ModelParallelStrategy(size, 1) if sharded else "ddp" if size > 1 else "auto",
        "callbacks": [ModelCheckpoint(Path(folder) / "names", **saver) for saver in savers],
        "devices": size,
        "max_epochs": 3,
        **options,
    }
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options |= {"accelerator": "cpu", "logger": False, "default_root_dir": folder}
    return pl.Trainer(**options) if location is None else Trainer(location=location, **options)


def fit(folder, location, *, ckpt_path=None, model=None, validate=False, then_validate=None, die=None, **options):
    """Without `location`, the same job on Lightning's own `Trainer`."""
    os.environ["WAYPOST_RECOVERY"] = "0"  # Or an exception would save whichever step a clock had chosen.
    loader = options.pop("loader", "plain")
    trainer = _trainer(folder, location if die is None else dying(location, **die), **options)
    module = Model(**model or {})
    try:
        trainer.fit(module, _data(loader), _data() if validate else None, ckpt_path=ckpt_path)
        resumed_from = trainer.ckpt_path
        moments = whole([state["exp_avg"] for state in trainer.optimizers[0].state.values()])
        if then_validate:
            trainer.validate(module, _data(), ckpt_path=then_validate, verbose=False)
    except (Exception, waypost.Preempted) as error:
        return type(error).__name__, str(error)
    return {
        "weights": whole(dict(module.state_dict())),
        "moments": moments,
        "seen": module.seen,
        "loaded": module.loaded,
        "resumed_from": resumed_from,
        "best": [Path(each.best_model_path).name for each in trainer.checkpoint_callbacks],
        "top": [sorted(Path(name).name for name in each.best_k_models) for each in trainer.checkpoint_callbacks],
    }


def fit_with_defaults(folder, location, fail_at=None):
    """Its logger and its callback choose their own folders, and the last validation is within an accumulation."""

    class Watchful(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    os.environ["WAYPOST_RECOVERY"] = "0"
    options = {"max_epochs": 4, "val_check_interval": 4, "accumulate_grad_batches": 3, "default_root_dir": folder}
    options |= {"callbacks": [ModelCheckpoint(monitor="val_loss"), ModelCheckpoint()], "accelerator": "cpu"}
    options |= {"logger": pl.loggers.CSVLogger(folder), "enable_progress_bar": False}
    trainer, module = Trainer(location=location, **options) if location else pl.Trainer(**options), Watchful()
    module.fail_at = fail_at
    failure = caught(trainer.fit, module, _data(), _data(), ckpt_path="last" if location else None)
    return failure, Path(trainer.checkpoint_callback.best_model_path).name, dict(module.state_dict())


def fit_twice(folder, location):
    trainer, module = _trainer(folder, location, max_epochs=1), Model()
    trainer.fit(module, _data())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, _data())
    return module.seen


def read_both(location, name, file):
    return read(location, name), torch.load(file, weights_only=False)


def reload_with_odd_hyperparameters(folder, location, how):
    options = OmegaConf.create({"depth": [1, 2]}) if how == "best" else argparse.Namespace(depth=[1, 2])
    module = Model(width=9, activation=nn.ReLU, options=options, normalise=(True, nn.Tanh()))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        (trainer := _trainer(folder, location, max_steps=4)).fit(module, _data())
    if how == "export":
        tools.export(location, file := folder / "model.ckpt")
    else:
        file = as_file(location, trainer.checkpoint_callback.best_model_path if how == "path" else how)
    again = Model.load_from_checkpoint(file, weights_only=False, normalise=True)
    hyperparameters = again.hparams.activation is nn.ReLU, again.hparams.options.depth, type(again.hparams.options)
    weights = again.state_dict(), module.state_dict()
    return [str(each.message) for each in warned], hyperparameters == (True, [1, 2], type(options)), *weights


def tune_then_fit(folder, location):
    trainer, module = _trainer(folder, location), Model()
    Tuner(trainer).lr_find(module, _data(), num_training=15)
    trainer.fit(module, _data())
    trainer.save_checkpoint(folder / "by_hand.ckpt")
    return whole(dict(module.state_dict())), torch.load(folder / "by_hand.ckpt", weights_only=False)["state_dict"]


def construct(folder, location, **options):
    return caught(_trainer, folder, location, **options)


def construct_with_moved_seam(folder):
    _CheckpointConnector.resume_start = lambda self, source: None
    return construct(folder, folder)


def example(*args):
    return run_example("lightning_trainer.py", *args)["trainer"].ckpt_path


def run_script(*line):
    sys.argv = list(map(str, line))
    runpy.run_path(sys.argv[0], run_name="__main__")


def events_heard(folder, location, **options):
    heard = []
    fit(folder, location, on_event=heard.append, **options)
    return [(type(each).__name__, each.step) for each in heard]


def fit_with_a_hook(*args, **options):
    return with_power_sgd(fit, *args, **options)


def warnings_logged(folder, location, **options):
    logging.getLogger("waypost").addHandler(handler := BufferingHandler(99))
    fit(folder, location, **options)
    return [each.getMessage() for each in handler.buffer if each.levelno >= logging.WARNING]


class Marking(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint | {"is_marked": True}, path)


class Saving(SingleDeviceStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        super().save_checkpoint(checkpoint | {"is_marked": True}, filepath)


class Homemade(Strategy):
    root_device, is_global_zero, global_rank, local_rank, world_size = torch.device("cpu"), True, 0, 0, 1

    def reduce(self, value, *_, **__):
        return value

    model_to_device = barrier = lambda *_: None
    all_gather = broadcast = reduce


def fit_left_to_lightning(folder, location, setup):
    options = {"plugins": [Marking()]} if setup == "plugin" else {}
    options |= {"strategy": {"strategy": Homemade, "saving strategy": Saving}[setup]()} if "strategy" in setup else {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer = _trainer(folder, location, [{"every_n_train_steps": 1, "save_top_k": -1}], max_steps=3, **options)
        trainer.fit(Model(extra={"hook": len} if setup == "pickle" else None), _data())
    files = [torch.load(path, weights_only=False) for path in folder.glob("names/*")]
    texts = [str(each.message) for each in warned if "Waypost" in str(each.message)]
    return texts, {each["global_step"]: sorted(each) for each in files}


def fit_with_a_reader(folder, location, who):
    read_steps = []

    class Uploading(pl.loggers.CSVLogger):
        _log_model = who == "logger"

        def after_save_checkpoint(self, saver):
            if self._log_model:
                read_steps.append(torch.load(saver.best_model_path)["global_step"])

    class Copying(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            read_steps.append(torch.load(filepath)["global_step"])

    saver = (Copying if who == "subclass" else ModelCheckpoint)(every_n_train_steps=4)
    trainer = _trainer(folder, location, callbacks=[saver], max_steps=8)
    trainer.loggers = [Uploading(folder)]
    trainer.fit(Model(), _data())
    return read_steps


def fit_in_stages(folder, location, script, *, kill=False):
    """Each stage is an epoch, after which the average replaces the weights. The kill is two steps before the end."""

    def kill_in_time(trainer, *_):
        if kill and len(module.seen) == 6 * count - 2:
            trainer._waypost.run.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ["WAYPOST_RECOVERY"] = "0"
    module, trainer, stages, count = Model(), None, [], 5 if script == "a loop of fits" else 2
    for stage in range(count):
        if trainer is None or script == "two trainers":
            killer, saver = pl.callbacks.LambdaCallback(on_train_batch_start=kill_in_time), {"every_n_train_steps": 2}
            callbacks = [killer, pl.callbacks.EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder / "names", **saver)]
            trainer = _trainer(folder, location, callbacks=callbacks, max_epochs=1)
        else:
            trainer.fit_loop.max_epochs = stage + 1
        trainer.fit(module, _data("shuffled"))
        stages.append({name: each.clone() for name, each in module.state_dict().items()})
    return {"stages": stages, "seen": module.seen}


def fit_a_slice(folder, location):
    def stop_in_time(trainer, module, *_):
        trainer.should_stop = len(module.seen) == 4

    callbacks = [pl.callbacks.LambdaCallback(on_train_batch_end=stop_in_time), ModelCheckpoint(folder)]
    _trainer(folder, location, callbacks=callbacks).fit(module := Model(), _data(), ckpt_path="last")
    return module.seen


class Boring(Model):
    def __init__(self, lr: float = 0.01):
        super().__init__(lr=lr)

    def train_dataloader(self):
        return _data()


def _command_line(folder, flags, **options):
    from lightning.pytorch.cli import LightningCLI

    del sys.argv[1:]
    quiet = [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    return LightningCLI(Boring, args=["fit", *quiet, *flags], **options)


def fit_from_the_command_line(folder, flags):
    """Returns the arguments that the command line lacks."""
    taken = _command_line(folder, flags, trainer_class=Trainer).config.fit.trainer
    wanted = {*signature(Trainer).parameters, *signature(pl.Trainer).parameters} - {"kwargs"}
    return sorted(name for name in wanted if name not in taken)


def _adopt():
    lightning_adoption.adopt(sys.modules[pl.Trainer.__module__])


def adopted_from_the_command_line(folder):
    _adopt()
    os.environ["PL_TRAINER_LIMIT_TRAIN_BATCHES"] = "1"
    again = pickle.loads(pickle.dumps(pl.Trainer(default_root_dir=folder)))
    assert again.limit_train_batches == 1
    trainer = _command_line(folder, ["--trainer.max_steps=2"]).trainer
    fit(folder, folder / "named", max_steps=4, limit_train_batches=6)
    return trainer.global_step, type(again.callbacks[-1]).__name__, type(again._checkpoint_connector).__name__


def stock_script(folder, how, *, epochs=3, stop_at=None, kill_after=None):
    """It has its own logic for resuming, and exports its best checkpoint."""

    class Faults(pl.callbacks.Checkpoint):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            if kill_after and trainer.global_step == 0:  # A slow disk: the first save would end after the next file.
                write = save.write_shard
                save.write_shard = lambda *args: time.sleep(1) or write(*args)

        def on_train_epoch_end(self, trainer, *_):
            if trainer.global_step == kill_after:
                trainer._waypost.run.wait()
                os.kill(os.getpid(), signal.SIGKILL)

    class Own(pl.Trainer):
        def __init__(self, epochs, **options):
            super().__init__(max_epochs=epochs, **options)

    os.environ["WAYPOST_RECOVERY"] = "0"
    if how == "assigned":
        pl.Trainer = Trainer
    elif how:
        _adopt()
    saver, last = ModelCheckpoint(folder / "files", monitor="val_loss", save_last=True), folder / "files/last.ckpt"
    options = {"callbacks": [saver, Faults()], "default_root_dir": folder, "accelerator": "cpu", "logger": False}
    options["callbacks"].append(ModelCheckpoint(folder / "files", "each"))
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = Own(epochs, **options) if how == "subclass" else pl.Trainer(max_epochs=epochs, **options), Model()
    try:
        trainer.fit(module, _data("shuffled"), _data(), ckpt_path=folder / "files/each.ckpt" if last.exists() else None)
    except waypost.Preempted as stopped:
        return stopped.step
    return {
        "seen": module.seen,
        "weights": dict(module.state_dict()),
        "best": dict(Model.load_from_checkpoint(saver.best_model_path).state_dict()),
        "files": sorted(path.name for path in (folder / "files").iterdir()),
    }


def _plain_model():
    model = mlp(dropout=0.2)
    model[0].requires_grad_(False)
    return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])


def fabric_loop(location, stop_at=None):
    size = dist.get_world_size() if dist.is_initialized() else 1
    fabric = lightning.Fabric(accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto")
    fabric.launch()
    torch.manual_seed(0)
    model, optim = fabric.setup(*_plain_model())
    loader = fabric.setup_dataloaders(_data("shuffled"))

    def loop(epochs, batches):
        for epoch in epochs:
            for index, batch in batches(loader):
                fabric.backward(model(batch).square().mean())
                optim.step(), optim.zero_grad()
                if (epoch, index) == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

    try:
        if location is None:
            loop(range(3), enumerate)
        else:
            with waypost.Checkpointer(location, {"model": waypost.Trainable(model), "optim": optim}) as ckpt:
                loop(ckpt.epochs(3), ckpt.batches)
    except waypost.Preempted as stopped:
        return stopped.step
    return dict(model.state_dict()), optim.state_dict()["state"]


def load_without_fabric(location):
    torch.manual_seed(0)
    model, optim = _plain_model()
    waypost.load(location, {"model": waypost.Trainable(model), "optim": optim})
    assert "model/0.weight" not in set(waypost.checkpoints(location)[-1].keys())
    return dict(model.state_dict()), optim.state_dict()["state"]


def default_locations(folder, commands):
    found = []
    for command in commands:
        sys.argv = ["train.py", *command.split()]
        found.append(Trainer(default_root_dir=folder, logger=pl.loggers.CSVLogger(folder)))
    found += [Trainer(default_root_dir=folder, callbacks=[ModelCheckpoint(folder / each / "files")]) for each in "ab"]
    return [each._waypost.location for each in found]


def restart_a_long_run(folder, location):
    def fit_to(step, location, ckpt_path=None):
        savers = [{"every_n_train_steps": 1, "save_top_k": -1, "filename": "{step}"}]
        _trainer(folder, location, savers, max_steps=step, max_epochs=-1).fit(Model(), _data(), ckpt_path=ckpt_path)

    fit_to(30, location)
    return reads_of_a_restart(location, lambda counted: fit_to(31, counted, "step=30.ckpt"))
