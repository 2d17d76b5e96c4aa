"""Transformers and Accelerate jobs, with Waypost or with their own files."""

import os
import random
import runpy
import signal

import accelerate
import numpy as np
import peft
import torch
import transformers
from frameworks.jobs import EXAMPLES, dying, run_example
from kit import caught, mlp, whole
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import waypost
from waypost.interop.transformers import Trainer, WaypostMixin

transformers.logging.set_verbosity_error()
SCORES = {2: 5.0, 4: 1.0, 6: 4.0, 8: 3.0, 10: 6.0, 12: 7.0}


class Watch(TrainerCallback):
    def __init__(self, stop_at, signal_at):
        self.stop_at, self.signal_at, self.seen, self.draws = stop_at, signal_at, [], []

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(state.global_step)
        self.draws.append((random.random(), np.random.rand()))
        if state.global_step == self.stop_at:
            raise RuntimeError("stopped")
        if state.global_step == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)


def _model(lora=False):
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    return model


def _trainer(folder, ours, *, lora=False, waypost=None, callbacks=(), **arguments):
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    arguments = {"max_steps": 12, "save_steps": 4, "logging_steps": 2, "learning_rate": 0.01, **arguments}
    arguments |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    # Eight batches for each rank, so that step 4 is inside an epoch and step 8 at its end.
    tokens = torch.randint(32, (16 * world_size, 8), generator=torch.Generator().manual_seed(1))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = (Trainer if ours else transformers.Trainer)(
        model=_model(lora),
        args=TrainingArguments(str(folder), warmup_steps=2, **arguments),
        train_dataset=rows,
        eval_dataset=rows[:4],
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=list(callbacks),
        **waypost or {},
    )
    return trainer


def train(folder, *, ours=True, resume=None, die=None, stop_at=None, signal_at=None, patience=None, **options):
    if die is not None:
        options["waypost"] = {"location": dying(folder, die)}
    watch = Watch(stop_at, signal_at)
    stopping = [EarlyStoppingCallback(patience)] if patience else []
    try:
        trainer = _trainer(folder, ours, callbacks=[watch, *stopping], **options)
        trainer.train(resume_from_checkpoint=resume)
    except Exception as error:
        return type(error).__name__, str(error)
    return {
        "weights": whole(dict(trainer.model.state_dict())),
        "seen": watch.seen,
        "draws": watch.draws,
        "losses": [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        "best": trainer.state.best_model_checkpoint,
    }


def mix_into_a_subclass(folder):
    class Tuned(transformers.Trainer):
        def __init__(self, model, *, args, flavour):
            super().__init__(model, args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])
            self.flavour = flavour

    class Mixed(WaypostMixin, Tuned):
        pass

    args = TrainingArguments(str(folder), max_steps=1, use_cpu=True, disable_tqdm=True, report_to=[])
    trainer = Mixed(_model(), args=args, flavour="plain", location=folder / "run")
    trainer.train()
    trainer.save_model()
    reloaded = GPT2LMHeadModel.from_pretrained(folder)
    wrong_order = caught(type, "Wrong", (Tuned, WaypostMixin), {})
    return dict(reloaded.state_dict()), dict(trainer.model.state_dict()), wrong_order


def construct_with_moved_seam(folder):
    del transformers.Trainer._load_rng_state
    return caught(_trainer, folder, True)


def example(*args):
    return run_example("transformers_trainer.py", *args)["trainer"].state.log_history


def accelerate_example(run, steps, *, die=None):
    location = run if die is None else dying(run, die)
    try:
        variables = run_example("accelerate_loop.py", location, "--steps", steps)
    except Exception as error:
        return type(error).__name__, str(error)
    return whole(variables["accelerator"].unwrap_model(variables["model"]).state_dict())


def accelerate_own(folder, first, last):
    """The example's job from step `first` to `last`, with Accelerate's own checkpoints."""
    example = runpy.run_path(str(EXAMPLES / "accelerate_loop.py"))
    accelerator, model, optimizer, scheduler, batches = example["build"]()
    accelerator.register_for_checkpointing(batches)
    if first:
        accelerator.load_state(folder / str(first))
    for _ in range(first, last):
        example["train_step"](accelerator, model, optimizer, scheduler, next(batches))
    accelerator.save_state(folder / str(last))
    accelerator.wait_for_everyone()
    return whole(accelerator.unwrap_model(model).state_dict())


def accumulating(run, total, *, peeks=False):
    torch.manual_seed(0)
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=config)
    model, loader = mlp(), torch.utils.data.DataLoader(torch.randn(40, 5), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    batches = iter(loader)
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer, "data": loader}) as checkpointer:
        if peeks:
            next(batches)
            return caught(checkpointer.resume)
        for _ in checkpointer.steps(total):
            with accelerator.accumulate(model):
                accelerator.backward(model(next(batches) + torch.randn(5)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    return whole(accelerator.unwrap_model(model).state_dict())
