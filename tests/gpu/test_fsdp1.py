"""FSDP1 with its shards on the host, in pinned memory, while it computes on a GPU."""

import pytest
import torch
from gpu.nccl_ranks import most_ranks, run_over_nccl
from kit import mlp
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import waypost

pytestmark = pytest.mark.cuda


def test_offloaded_shards_resume_to_the_bit(tmp_path):
    def build(seed, use_orig_params):
        model = FullyShardedDataParallel(
            mlp(seed, 32, 0.2),
            device_id=torch.cuda.current_device(),
            use_orig_params=use_orig_params,
            cpu_offload=CPUOffload(True),
            auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear}),
            mixed_precision=MixedPrecision(torch.bfloat16),
        )
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.01)}

    def train(state):
        state["optim"].zero_grad()
        (loss := state["model"](torch.randn(4, 5, device="cuda")).float().square().mean()).backward()
        state["optim"].step()
        return loss.item()

    def work(rank):
        for use_orig_params in (False, True):
            state = build(0, use_orig_params)
            unbroken = [train(state) for _ in range(5)]
            for seed, steps in ((0, 2), (1, 5)):
                state = build(seed, use_orig_params)
                with waypost.Checkpointer(tmp_path / str(use_orig_params), state) as checkpointer:
                    losses = [train(state) for _ in checkpointer.steps(steps)]
            assert losses == unbroken[2:]

    run_over_nccl(most_ranks(), work)
