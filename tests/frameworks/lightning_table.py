"""A row for each of the `Trainer`'s arguments and each built-in callback, and the job that trains a row.

A row changes the job below. An epoch has five batches, and there are four epochs.
"""

import json
import logging
import os
import signal
from datetime import timedelta
from inspect import signature
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks as built_in
from lightning.pytorch import plugins
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader, rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from waypost.interop.lightning import Trainer, read

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def rows_of(count=20, seed=0):
    return torch.randn(count * (dist.get_world_size() if dist.is_initialized() else 1), 4, generator=_seeded(seed))


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size, self.noise = 0.05, 4, 0.0
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head, self.error = nn.Linear(8, 4), torchmetrics.MeanAbsoluteError()

    def forward(self, batch):
        return self.head(self.backbone(batch + self.noise))

    def training_step(self, batch, index):
        loss = ((output := self(batch)) - batch).square().mean()
        self.error(output.detach().float(), batch.float())
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", (self(batch) - batch).square().mean(), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", (self(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    def train_dataloader(self):
        return DataLoader(rows_of(), batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows_of(8, seed=1), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), self.lr) for each in (self.backbone, self.head)]


class Fetching(Model):
    def training_step(self, dataloader_iter):
        batch = next(dataloader_iter)[0]
        self.log("loss", loss := (self(batch) - batch).square().mean(), on_epoch=True, batch_size=4)
        return loss


class Plateau(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss_epoch"}}


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Hooked(Model):
    """The top of an epoch draws, sets what no checkpoint has, and changes what every checkpoint has."""

    def on_train_start(self):
        torch.rand(1)

    def on_train_end(self):
        self.noise = 0.0

    def on_train_epoch_start(self):
        self.noise = torch.rand(()).item() + self.global_step / 100
        self.head.bias.data.mul_(0.5)
        self.optimizers().param_groups[0]["lr"] *= 0.9
        self.error.reset()
        self.log("noise", self.noise)
        if self.current_epoch == 1:
            self.backbone[0].requires_grad_(False)
            self.backbone[1].eval()


class Staged(Model):
    def train_dataloader(self):
        rows = rows_of(30, seed=self.current_epoch + self.global_step)
        return DataLoader(Subset(rows, torch.randperm(30)[:20].tolist()), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows_of(8, seed=self.current_epoch), batch_size=4)


class Shards(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.left = [5, 6, 7, 8]

    def train_dataloader(self):
        return DataLoader(rows_of(seed=self.left.pop()), batch_size=4)

    val_dataloader = test_dataloader = predict_dataloader = Model.val_dataloader

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Counting(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from rows_of(seed=self.passes)


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return rows_of()[index] + torch.randn(4)


def loading(make):
    class Loading(Model):
        def train_dataloader(self):
            return make()

        def training_step(self, batch, index):
            return super().training_step(torch.cat(batch) if isinstance(batch, list) else batch, index)

    return Loading


class Thaw(built_in.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class FindAgain(built_in.LearningRateFinder):
    """As Lightning's guide has it for fine-tuning."""

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


class Writer(built_in.BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


class Diary(pl.loggers.Logger):
    name, version = "diary", 0

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self):
        return str(self._folder)

    def log_hyperparams(self, *_):
        pass

    @rank_zero_only
    def log_metrics(self, metrics, step):
        with (self._folder / "logged").open("a") as file:
            print(json.dumps([step, metrics], sort_keys=True), file=file)


class Preempt(pl.Callback):
    def __init__(self, batch):
        self._batch = batch

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.epoch_loop.batch_progress.total.ready == self._batch:
            os.kill(os.getpid(), signal.SIGTERM)


def callback(kind, *args, **options):
    return {"callbacks": lambda: [kind(*args, **options)]}


def saver(**options):
    return {"saver": options}


def _halve_the_rate(trainer, _):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


def _tune(trainer, module):
    Tuner(trainer).scale_batch_size(module, max_trials=2)
    Tuner(trainer).lr_find(module, num_training=15, early_stop_threshold=None)


FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}
NEVER_BETTER = {"monitor": "val_loss", "min_delta": 9.0}

# A row's name begins with the argument or the callback that it judges. Its keys are the Trainer's arguments, or:
# model, data (a data module), saver (the ModelCheckpoint's arguments), ranks, before (what the script does first),
# and unsteady (the prefixes of logged names that depend on the machine).
ROWS = {
    "defaults": {},
    "accelerator, devices, strategy, num_nodes": {"ranks": 2, "num_nodes": 1},
    "use_distributed_sampler": {"ranks": 2, "use_distributed_sampler": False, "limit_train_batches": 5},
    "precision: bf16-mixed": {"precision": "bf16-mixed"},
    "precision: 64-true": {"precision": "64-true"},
    "logger": {"logger": False},
    "log_every_n_steps": {"log_every_n_steps": 3},
    "max_epochs": {"max_epochs": 2},
    "max_steps: in an epoch": {"max_steps": 13, **saver()},
    "max_steps: at an epoch's end": {"max_steps": 15, "max_epochs": -1},
    "min_epochs": {"min_epochs": 3, **callback(built_in.EarlyStopping, "val_loss", stopping_threshold=9.0)},
    "min_steps": {"min_steps": 13, **callback(built_in.EarlyStopping, **NEVER_BETTER, patience=1)},
    "max_time": {"max_time": timedelta(hours=1)},
    "limit_train_batches": {"limit_train_batches": 3},
    "limit_val_batches, limit_test_batches, limit_predict_batches": {
        f"limit_{each}_batches": 1 for each in ("val", "test", "predict")
    },
    "overfit_batches": {"overfit_batches": 3},
    "val_check_interval: batches": {"val_check_interval": 2},
    "val_check_interval: a share": {"val_check_interval": 0.5, "accumulate_grad_batches": 3},
    "val_check_interval: across epochs": {"val_check_interval": 7, "check_val_every_n_epoch": None},
    "check_val_every_n_epoch": {"check_val_every_n_epoch": 2},
    "num_sanity_val_steps": {"num_sanity_val_steps": 0},
    "enable_progress_bar, RichProgressBar, ProgressBar": {"enable_progress_bar": True},
    "enable_model_summary, RichModelSummary": {"enable_model_summary": True},
    "enable_autolog_hparams": {"enable_autolog_hparams": False},
    "accumulate_grad_batches": {"accumulate_grad_batches": 2},
    "gradient_clip_val, gradient_clip_algorithm": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "deterministic, benchmark": {"deterministic": True, "benchmark": False},
    "inference_mode": {"inference_mode": False},
    "profiler": {"profiler": "simple"},
    "detect_anomaly": {"detect_anomaly": True},
    "plugins: AsyncCheckpointIO": {"plugins": lambda: [plugins.AsyncCheckpointIO()]},
    "reload_dataloaders_every_n_epochs: 1": {"reload_dataloaders_every_n_epochs": 1, "model": Staged},
    "reload_dataloaders_every_n_epochs: 2": {"reload_dataloaders_every_n_epochs": 2, "model": Staged},
    "reload_dataloaders_every_n_epochs: 0": {"model": Staged},
    "reload_dataloaders_every_n_epochs: shards": {"reload_dataloaders_every_n_epochs": 1, "data": Shards},
    "callbacks: hooks at an epoch's top": {"model": Hooked},
    "callbacks: hooks on two ranks": {"model": Hooked, "ranks": 2, "strategy": "ddp_find_unused_parameters_true"},
    "LambdaCallback, Callback": callback(built_in.LambdaCallback, on_train_epoch_start=_halve_the_rate),
    "BackboneFinetuning": callback(built_in.BackboneFinetuning, 1, lambda _: 1.5),
    "BaseFinetuning": callback(Thaw),
    "BasePredictionWriter": callback(Writer),
    "BatchSizeFinder": {**callback(built_in.BatchSizeFinder, init_val=5, max_trials=1), "max_epochs": 5},
    "DeviceStatsMonitor": {**callback(built_in.DeviceStatsMonitor), "unsteady": ("DeviceStatsMonitor",)},
    "EarlyStopping": {**callback(built_in.EarlyStopping, **NEVER_BETTER, patience=1), "max_epochs": 9},
    "EarlyStopping: in an epoch": {
        **callback(built_in.EarlyStopping, **NEVER_BETTER, patience=4),
        "val_check_interval": 2,
    },
    "EMAWeightAveraging": callback(built_in.EMAWeightAveraging, decay=0.5),
    "WeightAveraging": callback(built_in.WeightAveraging),
    "GradientAccumulationScheduler": callback(built_in.GradientAccumulationScheduler, {0: 2, 2: 3}),
    "LearningRateFinder": callback(built_in.LearningRateFinder, num_training_steps=15, early_stop_threshold=None),
    "LearningRateFinder: in a later epoch": callback(FindAgain, num_training_steps=15, early_stop_threshold=None),
    "LearningRateMonitor": callback(built_in.LearningRateMonitor, log_momentum=True),
    "ModelCheckpoint, Checkpoint: defaults": saver(),
    "ModelCheckpoint: steps": saver(every_n_train_steps=3, monitor="loss", save_top_k=2),
    "ModelCheckpoint: steps and a later metric": saver(every_n_train_steps=4, monitor="val_loss"),
    "ModelCheckpoint: epochs": saver(every_n_epochs=2, save_last="link", monitor="loss_epoch", mode="max"),
    "ModelCheckpoint: weights": saver(monitor="val_loss", save_weights_only=True),
    "ModelCheckpoint: on an exception": saver(monitor="val_loss", save_on_exception=True),
    "ModelCheckpoint: files": {"files": True, **saver(monitor="val_loss", save_last="link", save_top_k=2)},
    "ModelPruning": callback(built_in.ModelPruning, "l1_unstructured", amount=0.1),
    "ModelPruning: with masks in the file": callback(
        built_in.ModelPruning,
        "random_unstructured",
        amount=0.2,
        make_pruning_permanent=False,
        use_lottery_ticket_hypothesis=False,
        use_global_unstructured=False,
    ),
    "ModelSummary": callback(built_in.ModelSummary),
    "OnExceptionCheckpoint": callback(built_in.OnExceptionCheckpoint, "."),
    "SpikeDetection": callback(built_in.SpikeDetection, rtol=99.0),
    "StochasticWeightAveraging": callback(built_in.StochasticWeightAveraging, 0.01, 2, 2),
    "ThroughputMonitor": {
        **callback(built_in.ThroughputMonitor, len),
        "unsteady": ("train/", "validate/", "test/", "predict/"),
    },
    "Timer": callback(built_in.Timer),
    "TQDMProgressBar": {**callback(built_in.TQDMProgressBar), "enable_progress_bar": True},
    "Tuner": {"before": _tune},
    "module: manual optimization": {"model": Manual},
    "module: dataloader_iter": {"model": Fetching},
    "module: a scheduler that watches a mean": {"model": Plateau},
    "module: estimated_stepping_batches": {"model": OneCycle},
    "loader: a stream that counts its passes": {"model": loading(lambda: DataLoader(Counting(), batch_size=4))},
    "loader: a stream with a limit": {
        "model": loading(lambda: DataLoader(Counting(), batch_size=3)),
        "limit_train_batches": 5,
    },
    "loader: Batches with a limit": {
        "model": loading(lambda: waypost.data.Batches(rows_of(), batch_size=3)),
        "limit_train_batches": 5,
    },
    "loader: workers": {"model": loading(lambda: DataLoader(Noisy(), batch_size=4, shuffle=True, **FORKED))},
    "loader: persistent workers": {
        "model": loading(lambda: DataLoader(Noisy(), batch_size=4, persistent_workers=True, **FORKED))
    },
    "loader: torchdata": {"model": loading(lambda: StatefulDataLoader(rows_of(), batch_size=4, shuffle=True))},
    "loader: two that cycle": {
        "model": loading(lambda: [DataLoader(rows_of(n), batch_size=4, shuffle=True) for n in (20, 8)])
    },
    "loader: one of two with a state": {
        "model": loading(
            lambda: CombinedLoader(
                [waypost.data.Batches(rows_of(), batch_size=4), DataLoader(rows_of(), batch_size=4, shuffle=True)],
                "min_size",
            )
        )
    },
}

NOT_TRAINED = {
    "default_root_dir": "Every row sets it.",
    "enable_checkpointing": "Without a ModelCheckpoint nothing is saved.",
    "barebones": "It turns enable_checkpointing off.",
    "fast_dev_run": "Lightning saves nothing, and neither does Waypost.",
    "sync_batchnorm": "It needs GPUs, and adds no state.",
    "model_registry": "It needs litmodels and an account. Its ModelCheckpoint is a subclass that gets real files.",
}


def names():
    return {name: row.get("ranks", 1) for name, row in ROWS.items()}


def unjudged():
    judged = {each for name in ROWS for each in name.partition(":")[0].split(", ")} | NOT_TRAINED.keys()
    return sorted({*signature(pl.Trainer).parameters, *built_in.__all__} - judged)


def train(name, folder, *, is_stock=False, stop_at=None, seed=0):
    """What the script sees at its end; or, if SIGTERM has stopped it in the batch `stop_at`, the step that it saved."""
    os.environ["WAYPOST_RECOVERY"] = "0"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    row = {"model": Model, "data": lambda: None, "callbacks": list, "plugins": list, "ranks": 1} | ROWS[name]
    pl.seed_everything(0)
    torch.manual_seed(0 if "before" in row else seed)
    module, data, before, unsteady = (
        row.pop("model")(),
        row.pop("data")(),
        row.pop("before", None),
        row.pop("unsteady", ()),
    )
    best = built_in.ModelCheckpoint(**row.pop("saver", {"monitor": "val_loss", "save_top_k": 2, "save_last": True}))
    ranks, files, more = row.pop("ranks"), row.pop("files", False), row.pop("callbacks")()
    options = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "max_epochs": 4}
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    options |= {"logger": Diary(folder), "default_root_dir": folder, "callbacks": [best, *more, Preempt(stop_at)]}
    options |= row | {"plugins": row["plugins"]()}
    trainer = pl.Trainer(**options) if is_stock else Trainer(location="run", files=files, **options)
    if before:
        before(trainer, module)
    try:
        trainer.fit(module, datamodule=data, ckpt_path=None if is_stock else "last")
    except waypost.Preempted as stopped:
        return stopped.step
    if ranks > 1:
        dist.barrier()
    saved = torch.load(best.best_model_path, weights_only=False) if is_stock or files else read("run", "best")
    # Lightning itself cannot load these rows' checkpoints.
    tested = None if name in ("ModelPruning: with masks in the file", "SpikeDetection") else "best"
    seen = {
        "weights": {key: each.clone() for key, each in module.state_dict().items()},
        "counts": (trainer.global_step, trainer.current_epoch, trainer.should_stop, module.lr, module.batch_size),
        "metrics": [dict(sorted(each.items())) for each in (trainer.callback_metrics, trainer.progress_bar_metrics)],
        "best": (Path(best.best_model_path).name, best.best_model_score, Path(best.last_model_path).name),
        "top": {Path(path).name: score for path, score in sorted(best.best_k_models.items())},
        "saved": (saved["epoch"], saved["global_step"], dict(sorted(saved["state_dict"].items()))),
        "files": sorted(path.name for path in folder.rglob("*.ckpt")) if "files" in ROWS[name] else None,
        "spikes": [each.running_mean.compute() for each in more if isinstance(each, built_in.SpikeDetection)],
        "validate": trainer.validate(module, datamodule=data, verbose=False),
        "test": trainer.test(module, datamodule=data, ckpt_path=tested, verbose=False),
        "predict": trainer.predict(module, datamodule=data),
    }
    lines = map(json.loads, (folder / "logged").read_text().splitlines()) if trainer.logger else ()
    return seen | {"logged": [each for each in lines if not any(key.startswith(unsteady) for key in each[1])]}
