"""Megatron-Core's GPT with its distributed optimizer. Start it again with another parallelism, and it goes on.

waypost run --nproc-per-node 2 examples/frameworks/megatron_gpt.py runs/megatron --tensor-parallel 2 --steps 100
waypost run --nproc-per-node 2 examples/frameworks/megatron_gpt.py runs/megatron --pipeline-parallel 2
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import waypost

VOCABULARY, LENGTH, ROWS = 64, 16, 4

parser = argparse.ArgumentParser()
parser.add_argument("location", help="a folder or a URL such as s3://bucket/run")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--tensor-parallel", type=int, default=1)
parser.add_argument("--pipeline-parallel", type=int, default=1)
args = parser.parse_args()

if not dist.is_initialized():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tensor_parallel, args.pipeline_parallel)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    tensor_model_parallel_size=args.tensor_parallel,
    pipeline_model_parallel_size=args.pipeline_parallel,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=distributed.finalize_model_grads,
)
stage = {
    "pre_process": parallel_state.is_pipeline_first_stage(),
    "post_process": parallel_state.is_pipeline_last_stage(),
}
gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, **stage).cuda()
wrapping = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
chunks = [distributed.DistributedDataParallel(config, wrapping, gpt)]
settings = optimizer.OptimizerConfig(lr=1e-3, min_lr=1e-4, use_distributed_optimizer=True)
optim = optimizer.get_megatron_optimizer(settings, chunks)
sched = OptimizerParamScheduler(optim, 0.0, 1e-3, 1e-4, 10, 200, "cosine", 0.01, 0.01, 200, "constant")

positions = torch.arange(LENGTH, device="cuda")[None]
mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)


def forward(rows, model):
    ids = next(rows)[None].cuda()
    return model(ids, positions, mask, labels=ids.roll(-1, 1)), lambda losses: (losses.mean(), {})


state = {"model": chunks, "optim": optim, "sched": sched}
with waypost.Checkpointer(args.location, state, every=10, keep=waypost.Keep(last=2)) as ckpt:
    for step in ckpt.steps(args.steps):
        # The step decides the batch, so the data has no position to save.
        batch = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))
        rows = batch[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
        chunks[0].zero_grad_buffer()
        optim.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(rows)],
            model=chunks,
            num_microbatches=len(rows),
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        optim.step()
        sched.step(1)
