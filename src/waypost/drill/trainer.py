"""The program that torchrun starts on each rank: `python -m waypost.drill.trainer PLAN EVENTS`."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
import torch.distributed as dist
import xxhash

import waypost
from waypost.drill.events import Event, Fingerprint, Finished, Killed, Plan, Resumed, Stepped, Warned
from waypost.drill.model import build_state, train_step
from waypost.storage import register_store
from waypost.storage.local import LocalStore


class _Events(logging.Handler):
    """Appends events to a file, Waypost's warnings among them."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.WARNING)
        self._path = path

    def tell(self, event: Event) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def tell_once(self, event: Event) -> None:
        if dist.get_rank() == 0:
            self.tell(event)

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(Warned(record.getMessage()))


class _FatalStore(LocalStore):
    """A folder in which this process is killed, halfway through its optimizer shard of `step`."""

    def __init__(self, folder: str, step: int, events: _Events) -> None:
        super().__init__(folder)
        self._step, self._events = step, events

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        def until_killed() -> Iterator[memoryview]:
            passed = 0
            for chunk in chunks:
                yield chunk
                passed += len(chunk)
                if passed >= size // 2:
                    self._events.tell(Killed(dist.get_rank(), key))
                    os.kill(os.getpid(), signal.SIGKILL)

        fatal = key.startswith(f"step_{self._step:08}") and "/optim." in key
        super().write(key, until_killed() if fatal else chunks, size)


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


def _train(plan: Plan, events: _Events) -> None:
    location, fatal_step = plan.location, plan.kill_at_save
    if fatal_step is not None and dist.get_rank() == dist.get_world_size() - 1:
        register_store("fatal", lambda url: _FatalStore(plan.location, fatal_step, events))
        location = "fatal://run"
    state = build_state()
    with waypost.Checkpointer(location, state, every=plan.every) as checkpointer:
        events.tell_once(Resumed(checkpointer.resume(), fingerprint(state)))
        for step in checkpointer.steps(plan.steps):
            events.tell_once(Stepped(step, train_step(state)))
    events.tell_once(Finished(fingerprint(state)))


def main() -> None:
    plan, events = msgspec.json.decode(sys.argv[1], type=Plan), _Events(sys.argv[2])
    logging.getLogger("waypost").addHandler(events)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    _train(plan, events)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
