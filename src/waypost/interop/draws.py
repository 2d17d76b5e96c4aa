"""The states of random streams at some moment, so that what a loader drew then can be drawn again after a resume."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from waypost.device import Accelerator
from waypost.state.streams import Stream, global_streams, stream_of

Draws = dict[str, Any]


def _streams(generators: Iterable[torch.Generator], *, on_devices: bool) -> dict[str, Stream]:
    own = {str(number): stream for number, each in enumerate(generators) if (stream := stream_of(each))}
    streams = global_streams(Accelerator.find(may_start=False) if on_devices else None)
    return {key.rpartition("/")[2]: stream for key, stream in streams.items()} | own


def take(generators: Iterable[torch.Generator] = (), *, on_devices: bool = False) -> Draws:
    """Of the global streams, and of `generators`."""
    return {name: stream.get() for name, stream in _streams(generators, on_devices=on_devices).items()}


def give(draws: Draws | None, generators: Iterable[torch.Generator] = ()) -> None:
    for name, stream in _streams(generators, on_devices=True).items() if draws else ():
        if draws and name in draws:
            stream.set(draws[name])
