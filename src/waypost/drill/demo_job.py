"""The demo's script, which torchrun starts on each rank: `python -m waypost.drill.demo_job PLAN EVENTS`."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

import msgspec
import torch
import torch.distributed as dist
import xxhash

import waypost
from waypost.drill.demo_model import build_state, train_step
from waypost.drill.kills import FatalStore
from waypost.drill.messages import DemoPlan, Fingerprint, Finished, Message, Messenger, RankResumed, RankStepped
from waypost.storage import register_store


class _Events(Messenger):
    def tell_once(self, event: Message) -> None:
        if dist.get_rank() == 0:
            self.tell(event)


def _digest(tensors: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        parts = [tensor.detach()]
        if hasattr(tensor, "to_local"):  # Not full_tensor(), which can corrupt the heap of torch 2.13's gloo.
            parts *= dist.get_world_size()
            dist.all_gather_object(parts, tensor.detach().to_local().cpu().clone())
        for part in parts:
            digest.update(part.cpu().numpy().tobytes())
    return digest.hexdigest()


def fingerprint(state: dict[str, Any]) -> Fingerprint:
    """Taken from the live objects, not through Waypost. Call on every rank."""
    parameters = list(state["model"].parameters())
    moments = [value for each in parameters for _, value in sorted(state["optim"].state.get(each, {}).items())]
    return Fingerprint(_digest(parameters), _digest(moments), state["data"].position)


def _train(plan: DemoPlan, events: _Events) -> None:
    location = plan.location
    if kill := plan.kill:
        register_store("fatal", lambda url: FatalStore(plan.location, kill, events))
        location = "fatal://run"
    state = build_state("cuda" if plan.on_gpus else "cpu")
    with waypost.Checkpointer(location, state, every=plan.every) as checkpointer:
        events.tell_once(RankResumed(checkpointer.resume(), fingerprint(state)))
        for step in checkpointer.steps(plan.steps):
            events.tell_once(RankStepped(step, train_step(state)))
    events.tell_once(Finished(fingerprint(state)))


def use_deterministic_kernels() -> None:
    """Call before CUDA starts. Some kernels otherwise add in any order, and two unbroken jobs would differ."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    # The fused attention kernels use atomic additions in their backward pass. This leaves the plain kernel.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _join_over_nccl() -> None:
    use_deterministic_kernels()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("nccl", device_id=device)


def main() -> None:
    plan, events = msgspec.json.decode(sys.argv[1], type=DemoPlan), _Events(sys.argv[2])
    logging.getLogger("waypost").addHandler(events)
    torch.set_num_threads(1)
    if plan.on_gpus:
        _join_over_nccl()
    else:
        dist.init_process_group("gloo")
    _train(plan, events)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
