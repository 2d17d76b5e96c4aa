"""A small GPT over bytes, and text that is on every machine."""

from __future__ import annotations

import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.data import Dataset

from waypost.data import Batches

_BYTES, _CONTEXT, _WIDTH, _HEADS, _LAYERS, _DROPOUT = 256, 64, 128, 4, 3, 0.1
BATCH_SIZE = 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.out = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(_DROPOUT))
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
            nn.Dropout(_DROPOUT),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, _WIDTH)
        self.positions = nn.Embedding(_CONTEXT, _WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTES))

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.tokens(inputs) + self.positions.weight))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class PythonSource(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """The top-level modules of the standard library, as `(inputs, targets)` of bytes."""

    def __init__(self) -> None:
        folder = Path(sysconfig.get_path("stdlib"))
        text = bytearray().join(path.read_bytes() for path in sorted(folder.glob("*.py")))
        if len(text) <= _CONTEXT:
            raise FileNotFoundError(f"{folder} has no Python source to train on. Use a complete Python installation.")
        self._text = torch.frombuffer(text, dtype=torch.uint8)

    def __len__(self) -> int:
        return (len(self._text) - 1) // _CONTEXT

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        chunk = self._text[index * _CONTEXT : (index + 1) * _CONTEXT + 1].long()
        return chunk[:-1], chunk[1:]


def build_state(device_type: str = "cpu") -> dict[str, Any]:
    """The model under FSDP2, with AdamW, a schedule and the data. Call on every rank."""
    torch.manual_seed(0)
    model = GPT()
    mesh = init_device_mesh(device_type, (torch.distributed.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + torch.distributed.get_rank())  # Each rank drops out differently.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return {
        "model": model,
        "optim": optimizer,
        "sched": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200),
        "data": Batches(PythonSource(), batch_size=BATCH_SIZE),
    }


def train_step(state: dict[str, Any]) -> float:
    """One update, and this rank's loss."""
    device = state["model"].positions.weight.device
    loss = state["model"](*(each.to(device) for each in next(state["data"])))
    loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()
    return float(loss.detach())
