"""The demo's script, which torchrun starts on each rank: `python -m waypost.drill.demo_job PLAN EVENTS`."""

from __future__ import annotations

import logging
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
from waypost.drill.messages import DemoPlan, Fingerprint, Finished, Message, Messenger, Resumed, Stepped
from waypost.storage import register_store


class _Events(Messenger):
    def tell_once(self, event: Message) -> None:
        if dist.get_rank() == 0:
            self.tell(event)


def _digest(tensors: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(whole.detach().numpy().tobytes())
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
    state = build_state()
    with waypost.Checkpointer(location, state, every=plan.every) as checkpointer:
        events.tell_once(Resumed(checkpointer.resume(), fingerprint(state)))
        for step in checkpointer.steps(plan.steps):
            events.tell_once(Stepped(step, train_step(state)))
    events.tell_once(Finished(fingerprint(state)))


def main() -> None:
    plan, events = msgspec.json.decode(sys.argv[1], type=DemoPlan), _Events(sys.argv[2])
    logging.getLogger("waypost").addHandler(events)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    _train(plan, events)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
