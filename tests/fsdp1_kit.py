"""One small model under FSDP1's variants and under other layouts. The fixtures of FSDP1 hold this model."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(5, 7), nn.Dropout(0.0), nn.Linear(7, 5)
        self.gain = nn.Parameter(torch.tensor([0.5]))

    def forward(self, x):
        return x + self.gain * self.down(self.drop(self.up(x).tanh()))


class Net(nn.Module):
    """It has a tie, a parameter of one element, a buffer, and a weight that does not lie row by row."""

    def __init__(self, seed=0, dropout=0.0, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.conv = nn.Embedding(11, 5), nn.Conv2d(3, 3, 3, padding=1)
        self.conv.to(memory_format=torch.channels_last)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(5, 11, bias=False)
        self.register_buffer("seen", torch.zeros(()))
        if tied:
            self.head.weight = self.embed.weight
        for block in self.blocks:
            block.drop.p = dropout

    def forward(self, ids):
        if self.training:
            self.seen += 0.3
        return self.head(self.blocks(self.conv(self.embed(ids)))) * (1 + self.seen / 8)


def build(layout, *, seed=0, dropout=0.0, tied=True, optimizer=torch.optim.AdamW):
    """`layout` is a list of words, such as "orig mixed"."""
    words, model = set(layout.split()), Net(seed, dropout, tied)
    if "frozen" in words:
        (model.blocks[0].up if "orig" in words else model.blocks[0]).requires_grad_(False)
    if "checkpointed" in words:
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    if words & {"flat", "orig"}:
        options = {"device_id": torch.device("cpu"), "use_orig_params": "orig" in words}
        policy = {nn.Conv2d} if "convs" in words else {Block}
        options["auto_wrap_policy"] = None if "whole" in words else ModuleWrapPolicy(policy)
        for strategy in ShardingStrategy:
            if strategy.name in words:
                options["sharding_strategy"] = strategy
        if "HYBRID_SHARD" in words:
            options["device_mesh"] = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("r", "s"))
        if "mixed" in words:
            options["mixed_precision"] = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
        if "ignored" in words:
            options["ignored_states"] = [model.conv]
        model = FullyShardedDataParallel(model, **options)
    elif "fsdp2" in words:  # It takes no other order.
        model.conv.to(memory_format=torch.contiguous_format)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model, mesh=mesh)
    elif words & {"ddp", "zero"}:
        model = DistributedDataParallel(model)
    trained = [each for each in model.parameters() if each.requires_grad]
    if "zero" in words:
        return {"model": model, "optim": ZeroRedundancyOptimizer(trained, optimizer, lr=0.02)}
    return {"model": model, "optim": optimizer(trained, lr=0.02, foreach=False)}


def loss_of(model, step, *, by_rank=True):
    seed = step * 16 + (dist.get_rank() if by_rank and dist.is_initialized() else 0)
    ids = torch.randint(11, (2, 3, 4), generator=torch.Generator().manual_seed(seed))
    return nn.functional.cross_entropy(model(ids).float().flatten(0, 2), ids.flatten().roll(1))


def train(state, step, *, by_rank=True):
    state["optim"].zero_grad()
    (loss := loss_of(state["model"], step, by_rank=by_rank)).backward()
    state["optim"].step()
    return loss.item()


def accumulate(state, step):
    """Three batches to an update, of which the second is not synced."""
    with state["model"].no_sync() if step % 3 == 2 else nullcontext():
        (loss := loss_of(state["model"], step)).backward()
    if step % 3 == 0:
        state["optim"].step()
        state["optim"].zero_grad()
    return loss.item()


def local_state(state):
    """This rank's own shards and moments."""
    optimizer = state["optim"]
    return [
        [each.detach().clone(), {name: value.clone() for name, value in optimizer.state.get(each, {}).items()}]
        for each in state["model"].parameters()
    ]
