"""Megatron-Core's GPT on GPUs, in its own training loop. A *layout* is a list of words, such as "tp2 bf16"."""

import logging
import os
import queue
import sys
from functools import partial

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch.distributed as dist
from frameworks.jobs import dying, run_example
from gpu.nccl_ranks import swap_gloo_for_nccl
from kit import assert_same, caught
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.device import drivers_left_alone

# Each job is a fork of the process that imports this, which must not have started CUDA.
sys.modules["torchao"] = sys.modules["transformers"] = None
vars(torch.jit).setdefault("script", lambda function: function)  # Megatron names it on import, and torch 2.16 lacks it.
with drivers_left_alone():
    from megatron.core import dist_checkpointing, distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.moe import moe_utils

vars(moe_utils).setdefault("te_general_gemm", None)  # Without Transformer Engine, 0.16.1 forgets to.
logging.getLogger("megatron").setLevel(logging.ERROR)
LENGTH, ROWS = 4, 4


def _route_on_the_host():
    """The stand-in can neither sort nor take the top k, as a mixture of experts does."""
    topk, argsort = torch.topk, torch.Tensor.argsort

    def best(values, *arguments, **options):
        indices = topk(values.detach().cpu(), *arguments, **options).indices.cuda()
        return values.gather(options.get("dim", -1), indices), indices

    torch.topk = best
    torch.Tensor.argsort = lambda values, *arguments, **options: argsort(values.cpu(), *arguments, **options).cuda()


if "EMU_HOME" in os.environ:
    _route_on_the_host()


def _size(words, name):
    return next((int(word.removeprefix(name)) for word in words if word.rstrip("0123456789") == name), 1)


def build(layout, seed=1):
    words = set(layout.split())
    tp, pp, ep, vp = (_size(words, name) for name in ("tp", "pp", "ep", "vp"))
    if dist.get_backend() == "gloo":
        swap_gloo_for_nccl()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, vp if vp > 1 else None, expert_model_parallel_size=ep)
    seed += 100 * parallel_state.get_pipeline_model_parallel_rank()  # As Megatron-LM has it.
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    dtype = torch.bfloat16 if "bf16" in words else torch.float16 if "fp16" in words else torch.float32
    precision = {"bf16": "bf16" in words, "fp16": "fp16" in words, "params_dtype": dtype}
    experts, dropout = 4 if "moe" in words else None, 0.1 * ("dropout" in words)
    config = TransformerConfig(
        num_layers=4 if "deep" in words else 2,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp if vp > 1 else None,
        expert_model_parallel_size=ep,
        num_moe_experts=experts,
        moe_token_dispatcher_type="alltoall",
        pipeline_dtype=dtype,
        hidden_dropout=dropout,
        attention_dropout=dropout,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **precision,
    )
    is_distributed = "whole" not in words
    wrapping = distributed.DistributedDataParallelConfig(
        use_distributed_optimizer=is_distributed,
        overlap_param_gather="overlap" in words,
        overlap_grad_reduce="overlap" in words,
        grad_reduce_in_fp32=True,
    )
    chunks = []
    for number in range(vp):
        stage = {"vp_stage": number if vp > 1 else None}
        model = GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts),
            vocab_size=48 if "padded" in words else 32,
            max_sequence_length=LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, **stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, **stage),
            share_embeddings_and_output_weights=True,
            **stage,
        ).cuda()
        if "frozen" in words:
            for layer in model.decoder.layers:
                layer.mlp.requires_grad_(layer.layer_number > 1)
        model = model if dtype is torch.float32 else Float16Module(config, model)
        chunks.append(distributed.DistributedDataParallel(config, wrapping, model))
    settings = optimizer.OptimizerConfig(
        lr=0.01,
        min_lr=0.001,
        use_distributed_optimizer=is_distributed,
        initial_loss_scale=2.0**10,
        loss_scale_window=2,
        **precision,
    )
    optim = optimizer.get_megatron_optimizer(settings, chunks)
    config.grad_scale_func = optim.scale_loss
    sched = OptimizerParamScheduler(optim, 0.0, 0.01, 0.001, 2, 9, "cosine", 0.01, 0.01, 9, "constant")
    sched.step(1)
    return {"model": chunks, "optim": optim, "sched": sched}


def train(state, step):
    """One update, over the same rows in every layout. Returns their mean loss."""
    chunks, rank, ranks = state["model"], *(getattr(parallel_state, f"get_data_parallel_{n}")() for n in _PLACE)
    rows = torch.randint(32, (ROWS, 1, LENGTH), generator=torch.Generator().manual_seed(step))[rank::ranks].cuda()
    positions = torch.arange(LENGTH, device="cuda")[None]
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)

    def forward(batches, model):
        ids = next(batches)
        return model(ids, positions, mask, labels=ids.roll(1, 1)), lambda each: (each.mean(), each.detach().mean())

    for chunk in chunks:
        chunk.zero_grad_buffer()
    state["optim"].zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(rows) for _ in chunks],
        model=chunks,
        num_microbatches=len(rows),
        seq_length=LENGTH,
        micro_batch_size=1,
    )
    state["optim"].step()
    state["sched"].step(1)
    dist.all_reduce(total := sum(losses, torch.zeros((), device="cuda")).float())
    return total.item() / ROWS / parallel_state.get_tensor_model_parallel_world_size()


_PLACE = ("rank", "world_size")


def _local(state):
    """This rank's master weights and moments, its schedule, its loss scale and its random streams."""
    members = [each for each in state["optim"].chained_optimizers if each.optimizer]
    return {
        "tensors": [
            [each.detach().cpu(), {name: value.cpu() for name, value in sorted(member.optimizer.state[each].items())}]
            for member in members
            for each in member.get_parameters()
        ],
        "rates": [group["lr"] for group in state["optim"].param_groups],
        "sched": state["sched"].state_dict(),
        "scale": state["optim"].get_loss_scale().item(),
        "streams": {**tensor_parallel.get_cuda_rng_tracker().get_states(), "": torch.cuda.get_rng_state()},
    }


def unbroken(layout, steps):
    """Without Waypost."""
    state = build(layout)
    return [train(state, step) for step in range(1, steps + 1)], _local(state)


def job(run, layout, steps, *, seed=1, every=None):
    state = build(layout, seed)
    with waypost.Checkpointer(run, state, every=every) as checkpointer:
        return [train(state, step) for step in checkpointer.steps(steps)], _local(state)


def killed_saving(run, layout):
    caught(job, dying(run, 4), layout, 4, every=2)


def resumes_to_the_bit(run, layout, *, is_begun=False):
    losses, end = unbroken(layout, 4)
    if not is_begun:
        job(run, layout, 2)
    assert_same(job(run, layout, 4, seed=2), (losses[2:], end))
    return end["scale"]


def goes_on_in(folder, first, *others):
    """The losses of the unbroken job after step 2, and those in each other layout. Each also saves what it loaded."""
    with waypost.Checkpointer(folder / "first", state := build(first)) as checkpointer:
        for step in checkpointer.steps(2):
            train(state, step)
    losses = [[train(state, step) for step in (3, 4)]]
    for layout in others:
        with waypost.Checkpointer(folder / "first", state := build(layout, 2)) as checkpointer:
            assert checkpointer.resume() == 2
        waypost.save(folder / layout, state, step=2)
        losses.append([train(state, step) for step in (3, 4)])
    return losses


def streams_in_another_layout(run):
    """For each rank: its streams as seeded, and after a resume with stages turned into tensor-parallel ranks."""
    job(run, "pp2 dropout", 1)
    seeded = _local(state := build("tp2 dropout"))["streams"]
    with waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.resume()
    both = [{name: each.tolist() for name, each in streams.items()} for streams in (seeded, _local(state)["streams"])]
    dist.all_gather_object(ranks := [None, None], both)
    return ranks


def goes_back_and_takes_weights(folder):
    """In one process: a load of everything, and one of the weights alone into chunks without their wrappers."""
    state = build("bf16 overlap")
    train(state, 1)
    waypost.save(folder, state, step=1)
    expected = [train(state, step) for step in (2, 3)], _local(state)
    waypost.load(folder, state)
    assert_same(([train(state, step) for step in (2, 3)], _local(state)), expected)
    state = build("bf16 overlap", 2)
    waypost.load(folder, {"model": [chunk.module.module for chunk in state["model"]]})
    return expected[0], [train(state, step) for step in (2, 3)]


def rolls_back(run, tier):
    """After a step whose loss is said to be NaN. Returns the steps that were made."""
    expected, made = unbroken(layout := "tp2 bf16 dropout", 4)[1], []
    options = {"every": 1, "guard": waypost.Guard(), "local": waypost.Local(tier, every=1)}
    with waypost.Checkpointer(run, state := build(layout), **options) as checkpointer:
        for step in checkpointer.steps(4):
            loss = train(state, step)
            checkpointer.observe(loss=float("nan") if step == 3 and step not in made else loss)
            made.append(step)
    assert_same(_local(state), expected)
    return made


def loads_torch_dist(folder, first, other, metadata):
    """The losses after step 2 in the job that wrote Megatron's own folder, and in one that loaded it."""

    def go_on(state):
        return [train(state, 3), train(state, 4), state["optim"].get_loss_scale().item()]

    state = build(first)
    for step in (1, 2):
        train(state, step)
    model = state["model"][0].module.sharded_state_dict(metadata=dict(metadata))
    saved = {"model": model, "optimizer": state["optim"].sharded_state_dict(model, metadata=dict(metadata))}
    (folder := folder / "iter_0000002").mkdir(parents=True, exist_ok=True)
    # Its writers are forks, to which pinned memory is not passed on; and it would spawn a process to hold a queue.
    preload = filesystem_async.FileSystemWriterAsync.preload_tensors
    filesystem_async.FileSystemWriterAsync.preload_tensors = staticmethod(lambda buckets, _: preload(buckets, False))
    filesystem_async._results_queue = queue.Queue()
    dist_checkpointing.save({**saved, "opt_param_scheduler": state["sched"].state_dict(), "iteration": 2}, str(folder))
    expected, state = go_on(state), build(other, 2)
    if metadata.get("distrib_optim_sharding_type") == "dp_reshardable":
        assert "optim is wanted, but was not saved" in caught(waypost.load, folder, state)[1]
        return waypost.load(folder, state, allow_missing="optim").step, expected[:1], go_on(state)[:1]
    report = waypost.load(folder.parent, state)
    return report.step, expected, go_on(state)


def extra_states(run):
    """As Transformer Engine's layers have them: bytes in a tensor. Returns what each layer was given back."""

    def fitted(layout):
        state, given = build(layout), {}
        for layer in state["model"][0].module.decoder.layers:
            linear = layer.mlp.linear_fc2
            own = partial(lambda number, _: torch.full((number,), number, dtype=torch.uint8), layer.layer_number)
            take = partial(lambda number, _, value: given.update({number: value.tolist()}), layer.layer_number)
            linear.__class__ = type(
                "Fp8", (type(linear),), {"get_extra_state": _bound(own), "set_extra_state": _bound(take)}
            )
        return state, given

    waypost.save(run, fitted("pp2")[0], step=0)
    state, given = fitted("tp2")
    waypost.load(run, state)
    return given


def _bound(function):
    return lambda *arguments: function(*arguments)


def counts_in_groups(folder):
    """The step counts, after a load into an optimizer that counts as Transformer Engine's does, and after one back."""

    def fused():
        (inner := (state := build("", 2))["optim"].optimizer).__class__ = type("FusedAdam", (torch.optim.AdamW,), {})
        return state, inner

    train(state := build(""), 1)
    waypost.save(folder / "torch", state, step=1)
    state, inner = fused()
    waypost.load(folder / "torch", state)
    counts = {group["step"] for group in inner.param_groups if group["params"]}, set().union(*inner.state.values())
    waypost.save(folder / "fused", state, step=1)
    waypost.load(folder / "fused", state := build("", 2))
    return *counts, {each["step"].item() for each in state["optim"].optimizer.state.values()}


def saves_what_trains(run):
    def state_of(layout, seed):
        state = build(layout, seed)
        return state | {"model": list(map(waypost.Trainable, state["model"]))}

    waypost.save(run, state_of("frozen", 1), step=0)
    waypost.load(run, state_of("frozen pp2", 1))
    return caught(waypost.load, run, state_of("frozen", 2))[1]


def loads_a_plain_state_dict(run):
    """As earlier releases stored a model without its wrappers."""
    saved, loaded = (build("tp2", seed)["model"][0].module for seed in (1, 2))
    waypost.save(run, {"model": saved.state_dict()}, step=0)
    waypost.load(run, {"model": loaded})
    assert_same(*([each.detach().cpu() for each in model.parameters()] for model in (loaded, saved)))


def example(*arguments):
    swap_gloo_for_nccl()
    return run_example("megatron_gpt.py", *arguments)["sched"].num_steps


def refusals(run):
    state = build("")
    alone = caught(waypost.save, run, {"optim": state["optim"]}, step=1)
    state["optim"].config.use_precision_aware_optimizer = True
    precise = caught(waypost.save, run, state, step=1)
    fully_shard(model := build("whole")["model"][0].module)
    return alone, precise, caught(waypost.save, run, {"model": model}, step=1)
