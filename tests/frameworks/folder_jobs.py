"""Sharded folders as Accelerate, Lightning, Fabric and torchtitan write them on the CPU."""

import importlib.util
import logging
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.checkpointing import save_accelerator_state, save_custom_state
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from kit import Box, mlp, train, whole
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import waypost

logging.getLogger("lightning").setLevel(logging.ERROR)


def _sharded(seed=0):
    return fully_shard(mlp(seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def _gathered(model, optimizer):
    """The weights and the moments by name."""
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return whole(dict(weights)), whole(state["state"])


def accelerate(folder, version):
    """The calls of `save_state`, which itself shards only on a GPU."""
    PartialState(cpu=True)
    model = _sharded() if version == 2 else FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer, 3, seed=0)
    scheduler.step()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type="SHARDED_STATE_DICT")
    plugin.set_state_dict_type()
    accelerator = SimpleNamespace(num_processes=dist.get_world_size(), process_index=dist.get_rank())
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    save_accelerator_state(folder, [], [], [scheduler], [], dist.get_rank(), 0)
    save_custom_state(Box({"tokens": 7}), folder)
    return _gathered(model, optimizer)


def fabric(folder):
    strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1)
    (fabric := Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    model = fabric.setup(inner := mlp())
    optimizer = torch.optim.AdamW(inner.parameters(), lr=0.01)
    train(inner, optimizer, 3, seed=0)
    fabric.save(folder, {"model": model, "optim": optimizer, "step": 3, "tokens": 7})
    return _gathered(inner, optimizer)


def lightning(folder):
    class Model(pl.LightningModule):
        def configure_model(self):
            for name, child in mlp().named_children():
                self.add_module(name, child)
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

        def forward(self, batch):
            return torch.nn.Sequential(*self.children())(batch)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=pl.strategies.ModelParallelStrategy(2, 1), **options)
    trainer.fit(model := Model(), iter(torch.randn(3, 4, 5)))
    trainer.save_checkpoint(folder)
    return _gathered(model, trainer.optimizers[0])


def _titan(seed):
    from torchtitan.components.checkpoint import ModelWrapper
    from torchtitan.components.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optimizer import OptimizersContainer

    optimizers = OptimizersContainer([model := _sharded(seed)], torch.optim.AdamW, {"lr": 0.01})
    schedulers = LRSchedulersContainer(optimizers, lambda step: 0.5**step)
    return model, {"model": ModelWrapper(model), "optimizer": optimizers, "lr_scheduler": schedulers}


def torchtitan(folder):
    """The state dict is that of its `CheckpointManager`. Its own containers must take the folder back."""
    # Without the package's __init__, which imports GPU kernels.
    sys.modules["torchtitan"] = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
    from torchtitan.components.checkpoint import CheckpointManager

    model, state = _titan(0)
    train(model, optimizer := state["optimizer"].optimizers[0], 3, seed=0)
    state["lr_scheduler"].step()
    states = state | {"train_state": Box({"step": 3, "ntokens_seen": 7})}
    dcp.save(CheckpointManager._flattened_model_states_sd(None, states), checkpoint_id=folder / "step-3")
    other, again = _titan(1)
    waypost.load(folder, again)
    torch.testing.assert_close(_gathered(other, again["optimizer"].optimizers[0]), _gathered(model, optimizer))
    assert again["lr_scheduler"].state_dict()["last_epoch"] == 1
    return _gathered(model, optimizer)
