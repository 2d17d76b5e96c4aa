"""The Transformers Trainer through Waypost. Stop it at any moment and start it again.

python examples/frameworks/transformers_trainer.py runs/transformers [--lora]

--lora needs peft.
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

from waypost.interop.transformers import Trainer

parser = argparse.ArgumentParser()
parser.add_argument("output_dir")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lora", action="store_true", help="train adapters with PEFT")
args = parser.parse_args()

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
counting = [torch.arange(start, start + 16) % 64 for start in range(256)]

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        args.output_dir, max_steps=args.steps, learning_rate=3e-3, logging_steps=10, save_steps=10, save_total_limit=2
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
)
trainer.train(resume_from_checkpoint=True)  # An empty run starts from the beginning.
