"""The job that is killed and damaged: FSDP2 on two ranks, with dropout, AdamW, a scheduler and shuffled data."""

import torch
import xxhash
from kit import bits
from ranks import CONTEXT
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost

WIDTH = 129

# Imported once, by the process that the ranks are forked from, so that a restart costs no imports.
CONTEXT.set_forkserver_preload(
    ["soak.job", "torch._dynamo", "waypost.data", "waypost.training.checkpointer", "waypost.storage.remote.buckets"]
)


def new_state(rank: int) -> dict:
    torch.manual_seed(0)
    samples = torch.utils.data.TensorDataset(torch.randn(100, WIDTH))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + rank)
    return {
        "model": model,
        "optim": optimizer,
        "sched": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
        "data": waypost.data.Batches(samples, batch_size=4),
    }


def train_step(state: dict) -> None:
    (batch,) = next(state["data"])
    (state["model"](batch) - batch).square().mean().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()


def local_tensors(state: dict) -> list[torch.Tensor]:
    parameters = list(state["model"].parameters())
    moments = [value for each in parameters for _, value in sorted(state["optim"].state[each].items())]
    return [each.to_local() if hasattr(each, "to_local") else each for each in (*parameters, *moments)]


def digest(state: dict) -> str:
    """Of every bit that this rank's training depends on, read without Waypost's help."""
    small = repr((sorted(state["sched"].state_dict().items()), state["data"].position))
    tensors = [*local_tensors(state), torch.get_rng_state()]
    return xxhash.xxh3_128_hexdigest(b"".join(map(bits, tensors)) + small.encode())
