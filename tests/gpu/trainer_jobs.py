"""The Transformers and Lightning trainers on GPUs, stock and with Waypost."""

import logging
import os
import sys

import torch
import torch.distributed as dist
from frameworks.jobs import dying
from gpu.nccl_ranks import gpus_with_a_context, other_ranks, swap_gloo_for_nccl
from kit import bits, mlp, whole
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.device import drivers_left_alone
from waypost.drill.demo_job import use_deterministic_kernels

# Each job is a fork of the process that imports this. Transformers imports torchao if it can, and that starts CUDA.
sys.modules["torchao"] = None
with drivers_left_alone():
    import accelerate
    import lightning.pytorch as pl
    import transformers
    from transformers import GPT2Config, GPT2LMHeadModel

    from waypost.interop.lightning import Trainer as LightningTrainer
    from waypost.interop.transformers import Trainer as TransformersTrainer

transformers.logging.set_verbosity_error()
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
STEPS, EVERY = 12, 4


class Stopped(Exception):
    pass


def run(framework, folder, precision, *, ours=True, stop_at=None, die_saving=None, **variant):
    """For each rank: the steps that it began, its contexts, and the state it ended with, or None if it was stopped."""
    os.environ["WAYPOST_RECOVERY"] = "0"  # Or an exception would save whichever step a clock had chosen.
    swap_gloo_for_nccl() if dist.is_initialized() else use_deterministic_kernels()
    location = None if not ours else folder if die_saving is None else dying(folder, die_saving, others=other_ranks())
    steps = []

    def begin_step(step):
        if step == stop_at:
            raise Stopped
        steps.append(step)

    try:
        end = _state(*FRAMEWORKS[framework](folder, location, precision, begin_step, **variant))
    except Stopped:
        end = None
    results = [{"steps": steps, "end": end, "contexts": gpus_with_a_context()}] * _world_size()
    if dist.is_initialized():
        dist.all_gather_object(results, results[0])
    return results


def _seed_each_gpu_apart():
    """The frameworks give all ranks one seed, which would hide a rank that resumes with another's generator."""
    torch.cuda.manual_seed_all(1 + int(os.environ.get("RANK", 0)))


def _world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def _ours(location, tier):
    local = tier and waypost.Local(tier, every=1)
    return {"location": location, "local": local, "guard": waypost.Guard(action="stop")}


def _state(model, optimizer, scaler):
    parameters = list(model.parameters())
    return {
        "weights": [bits(whole(each.data).cpu()) for each in parameters],
        "moments": [
            {name: bits(whole(each).cpu()) for name, each in optimizer.state[key].items()} for key in parameters
        ],
        "updates": max(int(each["step"]) for each in optimizer.state.values() if each),
        "is_sharded": hasattr(parameters[0], "to_local") or hasattr(parameters[0], "_fsdp_flattened"),
        "is_fused": optimizer.param_groups[0]["fused"],
        "scaler": scaler and scaler.state_dict(),
        "generator": bits(torch.cuda.get_rng_state()),
    }


def _transformers(folder, location, precision, begin_step, *, sharded=False, tier=None):
    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert model.device.type == "cuda"
            begin_step(state.global_step)

    arguments = {"max_steps": STEPS, "save_steps": EVERY, "logging_steps": 2, "learning_rate": 0.01, precision: True}
    arguments |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": []}
    arguments |= {"gradient_accumulation_steps": 2}
    if sharded:
        config = {"version": 2} if sharded is True else {"version": 1, "use_orig_params": sharded == "orig"}
        arguments |= {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    args = transformers.TrainingArguments(str(folder), **arguments)
    args._n_gpu = 1  # One process would otherwise take all GPUs, under DataParallel.
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    # Six updates in an epoch, so that steps 4 and 8 are inside an epoch.
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24 * _world_size(), 8))]
    options = {"model": model, "args": args, "train_dataset": rows, "callbacks": [Watch()]}
    trainer = TransformersTrainer(**_ours(location, tier), **options) if location else transformers.Trainer(**options)
    _seed_each_gpu_apart()
    trainer.train(resume_from_checkpoint=bool(location))
    return model, trainer.optimizer, trainer.accelerator.scaler


def _lightning(folder, location, precision, begin_step, *, sharded=False, tier=None, accumulation=1):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(width=32, dropout=0.2)

        def configure_model(self):
            if sharded is True:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, index):
            assert batch.is_cuda
            begin_step(self.global_step)
            self.log("loss", loss := (self.net(batch)[:, 0] - batch[:, 0]).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01, fused=True)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    size, model = _world_size(), Model()
    loader = torch.utils.data.DataLoader(torch.randn(24 * size, 5), batch_size=4, shuffle=True, pin_memory=True)
    strategy = pl.strategies.ModelParallelStrategy(size, 1) if sharded else "ddp" if size > 1 else "auto"
    if sharded in ("orig", "flat"):
        strategy = pl.strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, use_orig_params=sharded == "orig")
    options = {"accelerator": "cuda", "devices": size, "strategy": strategy, "max_steps": STEPS}
    options |= {"precision": {"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision], "default_root_dir": folder}
    options |= {"callbacks": [pl.callbacks.ModelCheckpoint(folder / "names", every_n_train_steps=EVERY)]}
    options |= {"accumulate_grad_batches": accumulation}
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = LightningTrainer(**_ours(location, tier), **options) if location else pl.Trainer(**options)
    _seed_each_gpu_apart()
    trainer.fit(model, loader, ckpt_path="last" if location else None)
    return model, trainer.optimizers[0], getattr(trainer.precision_plugin, "scaler", None)


def _accelerate(folder, location, precision, begin_step, *, sharded, tier=None):
    policy = {"auto_wrap_policy": "size_based_wrap", "min_num_params": 100, "use_orig_params": sharded == "orig"}
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1, **policy)
    accelerator = accelerate.Accelerator(fsdp_plugin=plugin, mixed_precision=precision)
    model = accelerator.prepare(mlp(width=32, dropout=0.2).to(torch.bfloat16 if precision == "bf16" else None))
    is_fused = precision != "fp16"  # torch's scaler for FSDP1 does not work with it.
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=0.01, fused=is_fused))
    _seed_each_gpu_apart()

    def train(step):
        begin_step(step - 1)
        batch = torch.randn(4, 5, device="cuda")
        accelerator.backward((model(batch)[:, 0] - batch[:, 0]).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    if location is None:
        for step in range(1, STEPS + 1):
            train(step)
    else:
        state = {"model": model, "optim": optimizer} | ({"scaler": accelerator.scaler} if accelerator.scaler else {})
        with waypost.Checkpointer(location, state, every=EVERY, local=_ours(location, tier)["local"]) as checkpointer:
            for step in checkpointer.steps(STEPS):
                train(step)
    return model, optimizer, accelerator.scaler


FRAMEWORKS = {"transformers": _transformers, "lightning": _lightning, "accelerate": _accelerate}
