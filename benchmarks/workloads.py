"""The states that are saved. Call on every rank."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard


def _gpt2_small():
    def block():
        linears = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
        norms = {name: nn.LayerNorm(768) for name in ("norm1", "norm2")}
        return nn.ModuleDict({**norms, **{name: nn.Linear(*sizes) for name, sizes in linears.items()}})

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
            self.blocks, self.norm = nn.ModuleList(block() for _ in range(12)), nn.LayerNorm(768)

    return Model()


def large():
    """GPT-2 small under FSDP2 with AdamW's moments: 444 DTensors, 1.49 GB."""
    with torch.device("meta"):
        model = fully_shard(_gpt2_small())
    model.to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        for tensor in (parameter.detach(), *moments.values()):
            tensor.to_local().uniform_()
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optim": optimizer}


def many():
    """9,000 DTensors of 64 x 64 floats, 147 MB."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    rows = 64 // dist.get_world_size()
    return {"model": {f"t{n}": DTensor.from_local(torch.rand(rows, 64), mesh, [Shard(0)]) for n in range(9000)}}


WORKLOADS = {"large": large, "many": many}


def as_state_dict(state):
    """The same tensors in plain dicts, for peers, which are then not charged for `state_dict()`."""
    if "optim" not in state:
        return state
    model, optimizer = state["model"], state["optim"]
    moments = {name: dict(optimizer.state[parameter]) for name, parameter in model.named_parameters()}
    return {"model": model.state_dict(), "optim": moments}


def local_tensors(value):
    """This rank's memory in a state dict."""
    if isinstance(value, dict):
        return [tensor for child in value.values() for tensor in local_tensors(child)]
    return [value.to_local() if isinstance(value, DTensor) else value]
