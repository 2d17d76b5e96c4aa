"""Transformers and Accelerate jobs, with Waypost or with their own files."""

import json
import os
import random
import runpy
import signal
import threading
import time
from pathlib import Path

import accelerate
import numpy as np
import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from frameworks.jobs import EXAMPLES, dying, reads_of_a_restart, run_example, with_power_sgd
from kit import caught, mlp, whole
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import waypost
from waypost import tools
from waypost.interop.transformers import Trainer, WaypostMixin

if accelerate.utils.is_deepspeed_available():
    import deepspeed  # noqa: F401  Once, before the forks. Accelerate would import it in each, which takes seconds.

transformers.logging.set_verbosity_error()
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
SCORES = {2: 5.0, 4: 1.0, 6: 4.0, 8: 3.0, 10: 6.0, 12: 7.0}


class Watch(TrainerCallback):
    def __init__(self, stop_at, signal_at):
        self.stop_at, self.signal_at, self.seen, self.draws = stop_at, signal_at, [], []

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(state.global_step)
        self.draws.append((random.random(), np.random.rand()))
        if state.global_step == self.stop_at:
            raise RuntimeError("stopped")
        if self.signal_at == (state.global_step, "kill"):
            time.sleep(0.5)  # For the last snapshot's thread.
            os.kill(os.getpid(), signal.SIGKILL)
        if state.global_step == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
            for timer in [each for each in threading.enumerate() if isinstance(each, threading.Timer)]:
                timer.cancel()  # The Trainer's own handler waits three seconds.
                timer.function()


def _model(lora=False, dropout=0.1):
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    sizes |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    return model


def _trainer(folder, ours, *, lora=False, dropout=0.1, waypost=None, callbacks=(), **arguments):
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    arguments = {"max_steps": 12, "save_steps": 4, "logging_steps": 2, "learning_rate": 0.01, **arguments}
    arguments = {"per_device_train_batch_size": 2, **QUIET, **arguments}
    # Eight batches for each rank, so that step 4 is inside an epoch and step 8 at its end.
    tokens = torch.randint(32, (16 * world_size, 8), generator=torch.Generator().manual_seed(1))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = (Trainer if ours else transformers.Trainer)(
        model=_model(lora, dropout),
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
    if stop_at is not None:  # Or the exception would save whichever step a clock had chosen.
        os.environ["WAYPOST_RECOVERY"] = "0"
    watch = Watch(stop_at, signal_at)
    stopping = [EarlyStoppingCallback(patience)] if patience else []
    try:
        trainer = _trainer(folder, ours, callbacks=[watch, *stopping], **options)
        trainer.train(resume_from_checkpoint=resume)
    except (Exception, waypost.Preempted) as error:
        return type(error).__name__, str(error)
    weights = trainer.accelerator.get_state_dict(trainer.deepspeed) if trainer.deepspeed else trainer.model.state_dict()
    return {
        "weights": whole(dict(weights or {})),
        "seen": watch.seen,
        "draws": watch.draws,
        "losses": [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        "best": trainer.state.best_model_checkpoint,
    }


def samples_seen(folder, *, stream, stop_at=None, batch_size=2):
    """Over two epochs of 48, on all ranks, up to the last save."""

    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    class Counting(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.flatten().int().tolist())
            return {"loss": super().forward(x).sum()}

    os.environ["WAYPOST_RECOVERY"] = "0"
    rows, seen = [{"x": torch.tensor([float(number)])} for number in range(48)], []
    length = {"max_steps": 9} if stream else {"num_train_epochs": 2}
    args = TrainingArguments(str(folder), per_device_train_batch_size=batch_size, save_steps=5, **length, **QUIET)
    data = Numbers() if stream else rows
    trainer = Trainer(Counting(1, 1), args, train_dataset=data, callbacks=[Watch(stop_at, None)])
    caught(trainer.train, True) if stop_at else trainer.train(True)
    return sorted(accelerate.utils.gather_object([number for batch in seen for number in batch]))


def release():
    return transformers.__version__


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")


def _pretrained(kind, folder):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if not (folder / "base").exists():
        experts = transformers.MixtralConfig(**sizes, num_local_experts=3)
        base = transformers.MixtralForCausalLM(experts) if kind == "experts" else _model()
        base.save_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if kind == "resized":
        torch.seed()  # As in a new process.
        model.resize_token_embeddings(36, mean_resizing=False)
    if kind in ("lora", "resized"):
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model


def _contents(folder):
    readers = {
        ".json": lambda path: json.loads(path.read_text()),
        ".safetensors": lambda path: dict(sorted(safetensors.torch.load_file(path).items())),
    }
    return {path.name: readers[path.suffix](path) for path in sorted(folder.iterdir()) if path.suffix in readers}


def export_and_save_model(folder, kind, steps=2):
    """The files of both, and for an adapter the weights of its merged export and of PEFT's own merge."""
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    args = TrainingArguments(str(folder / "run"), max_steps=steps, learning_rate=0.1, **QUIET)
    trainer = Trainer(_pretrained(kind, folder), args, train_dataset=rows, processing_class=tokenizer())
    trainer.train(True)
    trainer.save_model(folder / "saved")
    tools.export(folder / "run", folder / f"exported{steps}")
    found = [_contents(folder / name) for name in (f"exported{steps}", "saved")]
    if kind in ("lora", "resized"):
        tools.export(folder / "run", folder / f"merged{steps}", merge=True)
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder / f"merged{steps}")
        found += [dict(each.state_dict()) for each in (merged, trainer.model.merge_and_unload())]
    return found


def export_from_a_checkpointer(folder):
    model = _model()
    with waypost.Checkpointer(folder / "run", {"net": model, "optim": torch.optim.SGD(model.parameters())}) as ckpt:
        ckpt.save(1)
    tools.export(folder / "run", folder / "exported")
    model.save_pretrained(folder / "saved")
    return _contents(folder / "exported"), _contents(folder / "saved")


def folders_in_on_save(folder):
    class Look(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            stored = GPT2LMHeadModel.from_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}")
            fits.append(all(map(torch.equal, stored.parameters(), model.parameters())))

    fits = []
    _trainer(folder, True, callbacks=[Look()], waypost={"folders": True}, save_total_limit=2).train()
    return fits


def with_own_files(folder, mixin_first, steps):
    """A subclass that keeps a file in the checkpoint's folder, and what it finds there when it resumes."""

    class Noting(transformers.Trainer if mixin_first else Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            step = self.state.global_step
            Path(self.args.output_dir, f"checkpoint-{step}", "note").write_text(f"at {step}")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            found.extend([Path(checkpoint, "note").read_text()] if checkpoint else [])

    found, kind = [], type("Mixed", (WaypostMixin, Noting), {}) if mixin_first else Noting
    args = TrainingArguments(str(folder), max_steps=steps, **QUIET)
    kind(_model(), args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train(True)
    return found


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


def events_heard(folder, **options):
    heard = []
    train(folder, waypost={"on_event": heard.append}, **options)
    return [(type(each).__name__, each.step) for each in heard]


def train_with_a_hook(*args, **options):
    return with_power_sgd(train, *args, **options)


def train_on_workers_that_draw(folder, *, ours=True, signal_at=None):
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return {"x": torch.rand(1) + index}

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    torch.multiprocessing.set_start_method("fork", force=True)
    torch.manual_seed(0)
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    args = TrainingArguments(str(folder), per_device_train_batch_size=3, num_train_epochs=3, **workers, **QUIET)
    kind = Trainer if ours else transformers.Trainer
    trainer = kind(Model(1, 1), args, train_dataset=Augmented(), callbacks=[Watch(None, signal_at)])
    try:
        trainer.train(resume_from_checkpoint=ours or None)
    except waypost.Preempted:
        return None
    return trainer.model.weight.item()


def restart_a_long_run(folder):
    """The best checkpoint is the first that was evaluated."""
    options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 12, "metric_for_best_model": "score"}

    def train_to(step, location):
        trainer = _trainer(folder, True, max_steps=step, waypost={"location": location}, **options)
        trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
        trainer.train(resume_from_checkpoint=step > 30)
        assert "step_00000012" in trainer.state.best_model_checkpoint

    train_to(30, folder)
    return reads_of_a_restart(folder, lambda location: train_to(31, location))
