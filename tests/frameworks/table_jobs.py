"""The jobs of `transformers_table`, and other scripts that the stock Trainer can run."""

import copy
import dataclasses
import inspect
import logging
import os
import re
import runpy
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import peft
import torch
import transformers
from frameworks.transformers_jobs import QUIET, _model, tokenizer  # noqa: F401  A row names the tokenizer.
from kit import whole
from transformers import TrainerCallback, TrainingArguments, trainer_callback

import waypost
from waypost.interop import transformers_adoption
from waypost.interop.transformers import Trainer, WaypostMixin

OF_THE_TRAINER = set(inspect.signature(transformers.Trainer.__init__).parameters) - {"self"}
ROWS = [{"input_ids": row, "labels": row} for row in torch.randint(32, (20, 8), generator=torch.manual_seed(1))]
TIMED = re.compile(r"runtime|per_second|preparation_time")


def upstream_names():
    kinds = [each for each in vars(trainer_callback).values() if isinstance(each, type)]
    callbacks = {each.__name__ for each in kinds if issubclass(each, TrainerCallback)}
    arguments = {each.name for each in dataclasses.fields(TrainingArguments) if each.init} | OF_THE_TRAINER
    return arguments, callbacks - {"TrainerCallback", "CallbackHandler"}


class Log(list):
    """Waypost would bring a plain list back at a resume."""


class Preempting(TrainerCallback):
    def __init__(self, step):
        self.step, self.began = step, Log()

    def on_step_begin(self, args, state, control, **_):
        self.began.append(state.global_step + 1)
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)
            for timer in [each for each in threading.enumerate() if isinstance(each, threading.Timer)]:
                timer.cancel()  # The Trainer's own handler waits three seconds.
                timer.function()


class Counting(transformers.Trainer):
    """Its loss depends on a count, on a running mean, and on a slow copy of the model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.recent, self.teacher = 0, {"losses": []}, copy.deepcopy(self.model).eval()

    def compute_loss(self, model, inputs, **_):
        self.calls += 1
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.5)
            taught = self.teacher(**inputs).logits
        output = model(**inputs)
        self.recent["losses"] = [*self.recent["losses"][-2:], output.loss.detach()]
        return output.loss * sum(self.recent["losses"]) / self.calls + (output.logits - taught).square().mean()


class Tight(transformers.Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        if len(inputs["input_ids"]) > 4:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *args, **kwargs)


def counting():
    class Shrinking(TrainerCallback):
        epochs = steps = 0

        def on_epoch_begin(self, *_, **__):
            self.epochs += 1

        def on_step_end(self, *_, model, **__):
            self.steps += 1
            next(model.parameters()).data.mul_(1 - 0.001 * (self.steps + self.epochs))

    return [Shrinking()]


def averaging():
    class Averaging(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.means = [each.detach().clone() for each in model.parameters()]

        def on_step_end(self, *_, model, **__):
            torch._foreach_lerp_(self.means, [each.detach() for each in model.parameters()], 0.1)

        def on_train_end(self, *_, model, **__):
            torch._foreach_copy_([each.data for each in model.parameters()], self.means)

    return [Averaging()]


def stopping_epochs():
    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step in (3, 8)

    return [Stopping()]


def allocating():
    class Allocating(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    return [Allocating()]


def early_stopping():
    return [transformers.EarlyStoppingCallback(4)]


def impatient():
    return [transformers.EarlyStoppingCallback(2)]


def adalora():
    sizes = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 7, "total_step": 15}
    return peft.get_peft_model(_model(), peft.AdaLoraConfig(**sizes, target_modules=["c_attn"], task_type="CAUSAL_LM"))


def lora():
    return _model(lora=True)


def new_model():
    return lambda: _model()


def rmsprop():
    return torch.optim.RMSprop, {"lr": 0.001, "momentum": 0.5}


def own_loss():
    return lambda outputs, labels, **_: outputs.logits.square().mean()


def masking():
    def collate(rows):
        ids = torch.stack([row["input_ids"] for row in rows])
        return {"input_ids": ids * (torch.rand(ids.shape) > 0.2), "labels": ids}

    return collate


def stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    return Stream()


def build(folder, ours, *, kind=None, folders=False, waypost=None, **row):
    torch.multiprocessing.set_start_method("fork", force=True)
    named = {name: row.pop(name) for name in OF_THE_TRAINER & row.keys()}
    given = {"train_dataset": ROWS, "eval_dataset": ROWS[:4], "model": None if "model_init" in named else _model()}
    for name, function in named.items():
        if function == "score":  # It is best at step 4, or at the first epoch's end.
            given[name] = lambda _: {"score": abs(trainer.state.global_step - 4.4)}
        elif function == "given_optimizers":
            optimizer = torch.optim.Adam(given["model"].parameters())
            given[name] = optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=16)
        else:
            given[name] = globals()[function]()
    row = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 2, **QUIET, **row}
    stock = globals()[kind] if kind else transformers.Trainer
    if ours:
        stock, given = type("Mixed", (WaypostMixin, stock), {}), given | {"folders": folders, **(waypost or {})}
    return (trainer := stock(args=TrainingArguments(str(folder), **row), **given))


def outcome(trainer, output):
    def untimed(entry):
        return {name: value for name, value in sorted(entry.items()) if not TIMED.search(name)}

    state, best = trainer.state, trainer.state.best_model_checkpoint
    return {
        "weights": whole(dict(trainer.model.state_dict())),
        "steps": (state.global_step, state.epoch, state.num_input_tokens_seen, state.total_flos),
        "logs": list(map(untimed, state.log_history)),
        "returned": (output.global_step, output.training_loss, untimed(output.metrics)),
        "best": (
            state.best_metric,
            state.best_global_step,
            best and int(re.findall(r"(?:checkpoint-|step_)(\d+)", best)[-1]),
        ),
    }


def train(folder, *, ours=True, stop=None, resume=None, **row):
    """The steps that it began, and what it ended with unless it was stopped."""
    trainer = build(folder, ours, **row)
    trainer.add_callback(watch := Preempting(stop))
    try:
        output = trainer.train(resume_from_checkpoint=resume)
    except waypost.Preempted:
        return list(watch.began), None
    return list(watch.began), outcome(trainer, output)


def twice(folder, *, ours=True, stop=None):
    trainer = build(folder, ours, max_steps=4, save_steps=2)
    trainer.train()
    trainer.add_callback(watch := Preempting(stop))
    try:
        output = trainer.train()
    except waypost.Preempted:
        return list(watch.began), None
    return list(watch.began), outcome(trainer, output)


def out_of_memory_late(folder, *, ours):
    class Late(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3 and state.train_batch_size == 5:
                raise RuntimeError("CUDA out of memory.")

    trainer = build(folder, ours, auto_find_batch_size=True, per_device_train_batch_size=5, save_steps=2)
    trainer.add_callback(Late())
    return outcome(trainer, trainer.train())


def search(folder, *, ours, rates):
    """A search's backend calls `train` as this does."""
    trainer, found = build(folder, ours, model_init="new_model", max_steps=3), []
    trainer.hp_search_backend, trainer.hp_name = transformers.trainer_utils.HPSearchBackend.WANDB, None
    trainer._get_output_dir = lambda trial: os.path.join(trainer.args.output_dir, f"run-{len(found)}")
    for rate in rates:
        found.append(outcome(trainer, trainer.train(trial={"learning_rate": rate}))["weights"])
    return found


def with_what_waypost_cannot_save(folder, how, *, ours=True, resume=None, max_steps=4):
    class Opaque(torch.optim.SGD):
        def step(self, *_):
            super().step()
            next(iter(self.state.values()))["projector"] = re.compile("opaque")

    class OwnLoop(transformers.Trainer):
        def _run_epoch(self, **_):
            raise AssertionError("Its loop has no epochs.")

        def _inner_training_loop(self, batch_size=None, args=None, resume_from_checkpoint=None, **_):
            self.create_optimizer_and_scheduler(max_steps)
            self.state.global_step, self.state.stateful_callbacks = max_steps, {"TrainerControl": {}}
            self._save_checkpoint(self.model, None)
            return transformers.trainer_utils.TrainOutput(max_steps, 0.0, {})

    globals()["OwnLoop"], globals()["opaque"] = OwnLoop, lambda: (Opaque, {"lr": 0.1, "momentum": 0.5})
    row = {"optimizer": {"optimizer_cls_and_kwargs": "opaque"}, "loop": {"kind": "OwnLoop"}, "sagemaker": {}}[how]
    trainer = build(folder, ours, max_steps=max_steps, save_steps=2, **row)
    if how == "sagemaker":
        from waypost.interop import transformers_training

        transformers_training.is_sagemaker_mp_enabled = lambda: True
    return outcome(trainer, trainer.train(resume))["weights"]


def with_the_class_assigned(folder):
    transformers.Trainer = Trainer
    subclass = type("Library", (transformers.Trainer,), {})
    subclass(_model(), TrainingArguments(str(folder), max_steps=2, **QUIET), train_dataset=ROWS).train()
    return list(inspect.signature(transformers.Trainer).parameters)


def said(name, *args, **options):
    """What the job `name` returns, and what Waypost has logged meanwhile."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("waypost").addHandler(handler)
    return globals()[name](*args, **options), lines


def stock_script(*line, adopted=False):
    """Whether it ran to its end."""
    if adopted:
        transformers_adoption.adopt(transformers.trainer)
    sys.argv = list(map(str, [Path(__file__).with_name("stock_transformers.py"), *line]))
    with suppress(waypost.Preempted):
        return bool(runpy.run_path(sys.argv[0], run_name="__main__"))
    return False
