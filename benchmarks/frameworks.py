"""How long a save holds up Lightning's and Transformers' trainers, beside their own saving.

GPT-2 small with AdamW (1.49 GB) trains on one process. A stall is the time from the end of a step that
saves to the start of the next. Between saves the job idles, untimed, until the write is done, as a real
one trains for minutes; the time to the commit is shown too.
"""

import logging
import os
import statistics
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch

import waypost
from benchmarks.harness import REPEATS, scratch, show, warm_pages

SIZE_BYTES = 1_500_000_000


class Clock:
    def __init__(self, run):
        self.run, self.stalls, self.commits, self._ended = run, [], [], None

    def step_ended(self):
        warm_pages(2 * SIZE_BYTES)
        self._ended = time.perf_counter()

    def step_began(self, done):
        if self._ended is None:
            return
        self.stalls.append(time.perf_counter() - self._ended)
        while self.run and [each.step for each in waypost.checkpoints(self.run)][-1:] != [done]:
            time.sleep(0.02)
        self.commits.append(time.perf_counter() - self._ended)
        self._ended = None

    def medians(self):
        """The first save does not count."""
        return statistics.median(self.stalls[1:]), statistics.median(self.commits[1:])


def _gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().uniform_(-0.02, 0.02)
    return model


def _rows():
    return [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * (REPEATS + 2)


def _lightning(folder, ours):
    import lightning.pytorch as pl

    from waypost.interop.lightning import Trainer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    clock = Clock(folder if ours else None)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _gpt2()

        def training_step(self, batch, index):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Timing(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            clock.step_began(trainer.global_step)

        def on_train_batch_end(self, *_):
            clock.step_ended()

    options = {
        "callbacks": [Timing(), pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1)],
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(location=folder, **options) if ours else pl.Trainer(**options)
    trainer.fit(Model(), torch.utils.data.DataLoader(_rows()))
    return clock.medians()


def _transformers(folder, ours):
    import transformers

    from waypost.interop.transformers import Trainer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    clock = Clock(folder if ours else None)

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            clock.step_began(state.global_step)

        def on_step_end(self, *_, **__):
            clock.step_ended()

    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_steps=1,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    kind = Trainer if ours else transformers.Trainer
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        kind(model=_gpt2(), args=arguments, train_dataset=_rows(), callbacks=[Timing()]).train()
    return clock.medians()


FRAMEWORKS = {"Lightning": _lightning, "Transformers": _transformers}


def main(names=tuple(FRAMEWORKS)):
    warnings.simplefilter("ignore")
    rows = []
    for name in names:
        results = []
        for ours in (False, True):
            with scratch() as folder:
                results.append(FRAMEWORKS[name](Path(folder), ours))
        (own, _), (stall, commit) = results
        rows.append([name, own, stall, f"{own / stall:.1f}x", commit])
    columns = ["seconds", "own stall", "Waypost's stall", "shorter by", "Waypost to commit"]
    show("Saving GPT-2 small with AdamW from a framework's trainer, to tmpfs", columns, rows)
