"""DeepSpeed on the CPU, over gloo."""

import importlib
import logging
import os
from contextlib import nullcontext, suppress
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from frameworks import transformers_jobs
from frameworks.jobs import dying
from kit import assert_same, caught, mlp, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import waypost

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is only slow.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # An extension that it would compile.
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # Once, since it takes seconds.


def _model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(mlp(width=7, dropout=0.2), torch.nn.Linear(1, 1))
    model[1].bias.requires_grad_(False)
    return model


def _optimizer(model):
    groups = [[each for each in model.parameters() if each.requires_grad and each.dim() == dim] for dim in (2, 1)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.01)


def _engine(stage, precision, lr=0.01, scale_power=17):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 4}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": lr, "warmup_num_steps": 6}}
    if precision:
        config[precision] = {"enabled": True} | (
            {"initial_scale_power": scale_power, "loss_scale_window": 3} if precision == "fp16" else {}
        )
    model = _model()
    return deepspeed.initialize(model=model, optimizer=_optimizer(model), config=config)[0]


def _truth(engine):
    """By DeepSpeed's own accessors."""
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._hp_optimizer_states_linked = False  # It links only the first group by itself.
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    trained = {name: each for name, each in engine.module.named_parameters() if each.requires_grad}
    return {
        "weights": {name: safe_get_full_fp32_param(each).clone() for name, each in trained.items()},
        "moments": {name: safe_get_full_optimizer_state(each, "exp_avg_sq").clone() for name, each in trained.items()},
        "progress": (engine.global_steps, engine.skipped_steps, float(engine.optimizer.loss_scale), engine.get_lr()),
    }


def _step(engine):
    for _ in range(2):
        batch = torch.randn(2, 5).to(next(engine.parameters()).dtype)
        engine.backward((engine(batch).float() - 1).square().mean())
        engine.step()


def train(run, stage, precision, total, *, die=None, own_folder=None):
    engine = _engine(stage, precision)
    torch.manual_seed(dist.get_rank())
    checkpointer = waypost.Checkpointer(dying(run, die) if die else run, {"model": engine}, every=4)
    with suppress(Exception) if die and dist.get_rank() else nullcontext(), checkpointer:
        for _ in checkpointer.steps(total):
            _step(engine)
    if own_folder:
        engine.save_checkpoint(own_folder)
    return None if die else _truth(engine)


def load_without_deepspeed(run, sharded):
    model = _model()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = _optimizer(model)
    waypost.load(run, {"model": model, "optim": optimizer}, cast=True)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = whole(
        {"weights": trained, "moments": {n: optimizer.state[each]["exp_avg_sq"] for n, each in trained.items()}}
    )
    model(torch.randn(2, 5)).sum().backward()
    optimizer.step()
    return found


def through_fsdp1(run, other):
    """From one engine into FSDP1, and from there into an engine at another stage."""
    model = _model()
    optimizer = _optimizer(model)
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    waypost.load(run, state := {"model": wrapped, "optim": optimizer}, cast=True)
    waypost.save(other, state, step=1)
    waypost.load(other, {"model": (engine := _engine(2, None))})
    return {name: _truth(engine)[name] for name in ("weights", "moments")}


def save_in_an_accumulation(run):
    engine = _engine(2, None)
    engine.backward(engine(torch.randn(2, 5)).sum())
    engine.step()
    return caught(waypost.save, run, {"model": engine}, step=1)


def under_the_trainer(folder, stage, **options):
    # Accelerate knows of no DeepSpeed without a GPU.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    config |= {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "gradient_accumulation_steps": "auto",
    }
    return transformers_jobs.train(folder, deepspeed=config, use_cpu=False, **options)


def _wrapped_as(fused):
    """Without ZeRO, DeepSpeed flattens the weights only for its fused Adam, which needs a GPU."""
    return mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW) if fused else nullcontext()


def without_zero(folder, precision, fused):
    def life(name, total, lr=0.01):
        with _wrapped_as(fused):
            engine = _engine(0, precision, lr)
        assert hasattr(engine.optimizer, "fp32_groups_flat") == fused
        torch.manual_seed(dist.get_rank())
        with waypost.Checkpointer(folder / name, {"model": engine}) as checkpointer:
            for _ in checkpointer.steps(total):
                _step(engine)
        scale = engine.optimizer.loss_scale_config.cur_scale if precision else None
        progress = [engine.global_steps, engine.skipped_steps, engine.get_lr(), scale]
        return whole([dict(engine.module.state_dict()), *progress])

    unbroken = life("unbroken", 12)
    assert precision != "fp16" or unbroken[4] != 2**17  # The loss scaler has been at work.
    life("broken", 5)
    assert_same(life("broken", 12), unbroken)
    assert train(folder / "broken", 2, precision, 12)["progress"][:2] == tuple(unbroken[1:3])
    assert life("broken", 13, lr=0.005)[3] == [0.005] * 2


def from_its_own_folder_without_zero(folder):
    """Follows the error's advice."""
    _step(engine := _engine(0, None))
    engine.save_checkpoint(str(folder))
    _, text = caught(waypost.load, folder, {"model": (model := _model())})
    waypost.load(text.partition("as in ")[2].partition(": ")[0], {"model": model})
    assert_same(dict(model.state_dict()), dict(engine.module.state_dict()))
    return text


def loaded_weights_last(folder, stage, precision):
    """The rate is zero, so a step changes nothing unless it brings other weights back."""
    source = _model()
    with torch.no_grad():
        for parameter in source.parameters():
            parameter.copy_((parameter + 1).bfloat16())
    waypost.save(folder / "weights", {"model": source})
    waypost.save(folder / "renamed", {"net": source})
    routes = {
        "engine": lambda engine: waypost.load(folder / "weights", {"model": engine}, cast=True),
        "module": lambda engine: waypost.load(folder / "weights", {"model": engine.module}, cast=True),
        "rename": lambda engine: waypost.load(
            folder / "renamed", {"model": engine.module}, cast=True, rename={"net": "model"}
        ),
        "init_from": lambda engine: _start_from(folder, {"model": engine}),
        "init_from of the module": lambda engine: _start_from(folder, {"model": engine.module}),
    }
    for name, load in routes.items():
        engine = _engine(stage, precision, lr=0.0, scale_power=4)
        _step(engine)
        load(engine)
        _step(engine)
        assert engine.global_steps == 2 and not engine.skipped_steps
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            found = {key: each.detach().float().clone() for key, each in engine.module.named_parameters()}
        assert_same(found, {key: each.detach() for key, each in source.named_parameters()}, name)


def _start_from(folder, state):
    with waypost.Checkpointer(folder / "new", state, init_from=folder / "weights") as checkpointer:
        checkpointer.resume()


def saved_as_a_module(run):
    """As earlier releases stored an engine without ZeRO, with its optimizer as an item."""
    old, new = _engine(0, "bf16"), _engine(0, "bf16")
    _step(old)
    waypost.save(run, {"model": dict(old.state_dict()), "optim": old.optimizer}, step=1)
    with waypost.Checkpointer(run, {"model": new, "optim": new.optimizer}) as checkpointer:
        assert checkpointer.resume() == 1
    assert_same(new.optimizer.state_dict(), old.optimizer.state_dict())
    assert_same(dict(new.state_dict()), dict(old.state_dict()))


def inside_a_dict(run):
    return caught(waypost.Checkpointer, run, {"models": {"actor": _engine(2, None)}})


def under_lightning(folder, location, stage, **options):
    """As `lightning_jobs.fit`. Lightning's own checks for GPUs are left out."""
    from frameworks import lightning_jobs
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    strategy = DeepSpeedStrategy(stage=stage, process_group_backend="gloo", logging_batch_size_per_gpu=4)
    strategy.config["zero_optimization"] |= {"overlap_comm": False, "stage3_param_persistence_threshold": 0}
    options |= {"strategy": strategy, "model": {"normalise": False}}

    def gathered(value):
        if isinstance(value, dict):  # The weights, which ZeRO has partitioned.
            return [safe_get_full_fp32_param(each).clone() for each in strategy.model.parameters()]
        return whole(value)

    with (
        mock.patch.object(DeepSpeedStrategy, "setup_environment", DDPStrategy.setup_environment),
        mock.patch("lightning.pytorch.strategies.deepspeed._validate_device_index_selection"),
        mock.patch.object(deepspeed, "initialize", lambda args, start=deepspeed.initialize, **named: start(**named)),
        mock.patch.object(lightning_jobs.Model, "configure_model", lightning_jobs.pl.LightningModule.configure_model),
        mock.patch.object(lightning_jobs, "whole", gathered),
    ):
        return lightning_jobs.fit(folder, location, **options)
