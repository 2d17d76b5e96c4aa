"""Jobs with peft's adapters, on plain bases and on those of bitsandbytes."""

import bitsandbytes  # noqa: F401  (Once, before the forks.)
import peft
import torch
import transformers
from kit import caught

import waypost
from waypost.interop.transformers import Trainer

ROWS = [{"input_ids": (ids := torch.arange(8) * number % 64), "labels": ids} for number in range(32)]


def write_base(folder, seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(folder)


def build(base, bits=None, **lora):
    torch.manual_seed(0)
    settings = {4: {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 8: {"load_in_8bit": True}}.get(bits)
    quantized = (
        {"quantization_config": transformers.BitsAndBytesConfig(**settings), "device_map": {"": "cpu"}} if bits else {}
    )
    model = transformers.LlamaForCausalLM.from_pretrained(str(base), use_kernels=False, **quantized)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **lora)
    return peft.get_peft_model(model, config)


def trained(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def with_trainer(run, total, base, bits=None, allow_missing=(), **lora):
    model = build(base, bits, **lora)
    options = {"use_cpu": True, "report_to": [], "lr_scheduler_type": "constant", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(run), max_steps=total, save_steps=2, **options)
    Trainer(model=model, args=args, train_dataset=ROWS, allow_missing=allow_missing).train(resume_from_checkpoint=True)
    return trained(model)


def with_whole_model(run, total, base, bits=None, allow_missing=(), **lora):
    model = build(base, bits, **lora).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, allow_missing=allow_missing) as checkpointer:
        for step in checkpointer.steps(total):
            optimizer.zero_grad()
            model(**{name: each[None] for name, each in ROWS[step].items()}).loss.backward()
            optimizer.step()
    return trained(model)


def write_adapter(folder, base, **lora):
    (model := build(base, **lora)).save_pretrained(folder)
    return trained(model)


def load_adapter(source, base, allow_missing=(), **lora):
    model = build(base, **lora)
    for each in model.parameters():
        each.data *= not each.requires_grad
    waypost.load(source, {"model": model}, allow_missing=allow_missing)
    return trained(model)


def refusal(name, *args, **options):
    kind, text = caught(globals()[name], *args, **options)
    assert kind == "MismatchError", text
    return text
