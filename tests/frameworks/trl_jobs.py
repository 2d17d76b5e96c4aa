"""TRL's trainers, and torchtitan's wrappers. Both import `datasets`, which takes long."""

import importlib.util
import os
import sys

import datasets
import peft
import torch
import transformers
import trl
from frameworks.jobs import dying, run_example
from frameworks.transformers_jobs import QUIET, tokenizer
from kit import caught, whole

from waypost.interop.transformers import WaypostMixin

datasets.disable_progress_bars()
KINDS = {name: (getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")) for name in ("SFT", "DPO", "GRPO")}


def _rows(kind):
    texts = [" ".join(f"w{n}" for n in row.tolist()) + " " for row in torch.randint(2, 32, (24, 4))]
    if kind == "DPO":
        return [{"prompt": text, "chosen": texts[0], "rejected": texts[1]} for text in texts]
    return [{"text" if kind == "SFT" else "prompt": text} for text in texts]


def _reward(completions, **_):
    return [float(len(each)) for each in completions]


def make_base(folder):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.1, eos_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def train(folder, base, kind, *, ours=True, lora=False, stream=False, die=None, **settings):
    transformers.set_seed(0)
    own, config = KINDS[kind]
    data, more = datasets.Dataset.from_list(_rows(kind)), {}
    arguments = {"max_steps": 9, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    arguments |= {"gradient_accumulation_steps": 2, "logging_steps": 3, "bf16": False, **QUIET}
    if kind == "GRPO":
        more, arguments = {"reward_funcs": _reward}, arguments | {"num_generations": 2, "max_completion_length": 4}
    arguments |= settings
    if lora:
        more["peft_config"] = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    if die:
        more["location"] = dying(folder, die)
    trainer = (type("Mixed", (WaypostMixin, own), {}) if ours else own)(
        str(base),
        args=config(os.fspath(folder), **arguments),
        train_dataset=data.to_iterable_dataset(2).shuffle(seed=1, buffer_size=5) if stream else data,
        **more,
    )
    if die:
        return caught(trainer.train, True)
    trainer.train(resume_from_checkpoint=ours)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"weights": whole(dict(trainer.model.state_dict())), "losses": losses}


def torchtitan_example(run, steps, *, die=None):
    # Without the package's __init__, which imports GPU kernels.
    sys.modules["torchtitan"] = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
    arguments = "torchtitan_loop.py", run, "--steps", steps
    if die:
        return caught(run_example, arguments[0], dying(run, die), *arguments[2:])
    return whole(dict(run_example(*arguments)["model"].state_dict()))
