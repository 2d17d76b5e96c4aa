"""The states that are saved. Call on every rank."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from benchmarks.results import SHRINK


def gpt2_small():
    def block():
        linears = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
        norms = {name: nn.LayerNorm(768) for name in ("norm1", "norm2")}
        return nn.ModuleDict({**norms, **{name: nn.Linear(n, m // SHRINK) for name, (n, m) in linears.items()}})

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(50257 // SHRINK, 768), nn.Embedding(1024, 768)
            self.blocks, self.norm = nn.ModuleList(block() for _ in range(12)), nn.LayerNorm(768)

    return Model()


def resnet50():
    """Its 161 parameters of 102 MB, and its 159 buffers."""

    def convolution(inputs, outputs, kernel):
        return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs))

    layers, inputs = [convolution(3, 64, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        layers.append(convolution(inputs, 4 * width, 1))
        for _ in range(blocks):
            layers += [convolution(inputs, width, 1), convolution(width, width, 3), convolution(width, 4 * width, 1)]
            inputs = 4 * width
    return nn.Sequential(*layers, nn.Linear(inputs, 1000))


def with_moments(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        for tensor in local_tensors({"weight": parameter.detach(), **moments}):
            tensor.uniform_()
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optim": optimizer}


def large():
    """GPT-2 small under FSDP2 with AdamW's moments: 444 DTensors, 1.49 GB."""
    with torch.device("meta"):
        model = fully_shard(gpt2_small())
    model.to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    return with_moments(model)


def flat(count, rows, columns):
    """`count` DTensors of floats, in one dict."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())
    shards = (torch.rand(rows // dist.get_world_size(), columns) for _ in range(count // SHRINK))
    return {"model": {f"t{n}": DTensor.from_local(shard, mesh, [Shard(0)]) for n, shard in enumerate(shards)}}


def many():
    """9,000 DTensors of 64 x 64 floats, 147 MB."""
    return flat(9000, 64, 64)


def layers():
    """1,000 linear layers of 64 x 64 under AdamW, of its own on each rank: 8,000 tensors, 50 MB a rank."""
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(1000 // SHRINK)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(1, 64)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optim": optimizer}


def replicated():
    """GPT-2 small with AdamW's moments, whole and equal on every rank, as under DDP: 1.49 GB a rank."""
    torch.manual_seed(0)
    return with_moments(gpt2_small())


WORKLOADS = {"large": large, "many": many, "replicated": replicated}


def as_state_dict(state):
    """The same tensors in plain dicts, for peers, which are then not charged for `state_dict()`."""
    if "optim" not in state:
        return state
    model, optimizer = state["model"], state["optim"]
    moments = {name: dict(optimizer.state[parameter]) for name, parameter in model.named_parameters()}
    return {"model": dict(model.state_dict()), "optim": moments}


def leaves(value):
    if isinstance(value, dict):
        return [leaf for child in value.values() for leaf in leaves(child)]
    return [value]


def local_tensors(value):
    """This rank's memory in a state dict."""
    return [leaf.to_local() if isinstance(leaf, DTensor) else leaf for leaf in leaves(value)]


def fingerprint(state_dict):
    """A number that depends on every value and on its tensor and row, but not on how many ranks share them."""
    total = 0
    for number, (leaf, local) in enumerate(zip(leaves(state_dict), local_tensors(state_dict), strict=True), 1):
        if isinstance(leaf, DTensor):
            first = dist.get_rank() * -(-len(leaf) // dist.get_world_size())
            rows = local.view(torch.int32).reshape(len(local), -1).sum(1, dtype=torch.int32)
            total += number * int((rows * torch.arange(first + 1, first + 1 + len(rows))).sum())
        elif dist.get_rank() == 0:
            total += number * int(local.view(torch.int32).sum())
    totals = [None] * dist.get_world_size()
    dist.all_gather_object(totals, total)
    return sum(totals)
