"""Streams of random numbers: the global ones, and generators in the state."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from waypost.device import Accelerator
from waypost.format.keys import OWN_ITEM

GLOBAL_PREFIX = f"{OWN_ITEM}/rng/"
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Stream(NamedTuple):
    kind: str
    get: Callable[[], Any]
    """Its state, as plain data."""
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _arrays(value) for name, value in state.items()}
    return np.array(state, dtype=np.uint64) if isinstance(state, list) else state


def _python(source: Any) -> Stream:
    return Stream("python", source.getstate, source.setstate, source.seed)


def _numpy_legacy(source: Any) -> Stream:
    def get() -> Any:
        return _plain(source.get_state(legacy=False))

    def seed(number: int) -> None:
        bits = getattr(np.random, get()["bit_generator"])(number)
        source.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})

    return Stream(f"numpy.RandomState:{get()['bit_generator']}", get, lambda s: source.set_state(_arrays(s)), seed)


def _numpy(family: str, bits: Any) -> Stream:
    return Stream(
        f"{family}:{type(bits).__name__}",
        lambda: _plain(bits.state),
        lambda state: setattr(bits, "state", _arrays(state)),
        lambda number: setattr(bits, "state", type(bits)(number).state),
    )


def _torch(device: str, get: Callable[[], Any], put: Callable[[Any], object], seed: Any) -> Stream:
    return Stream(
        f"torch:{device}",
        lambda: get().numpy().tobytes(),
        lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        seed,
    )


def stream_of(value: Any) -> Stream | None:
    if isinstance(value, torch.Generator):
        return _torch(value.device.type, value.get_state, value.set_state, value.manual_seed)
    if type(value) is random.Random:
        return _python(value)
    if isinstance(value, np.random.RandomState):
        return _numpy_legacy(value)
    if isinstance(value, np.random.Generator):
        return _numpy("numpy.Generator", value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return _numpy("numpy.BitGenerator", value)
    return None


def new_generator(kind: str) -> Any:
    """A generator whose stream is of `kind`, or None if there can be none here."""
    family, _, detail = kind.partition(":")
    if family == "python":
        return random.Random()
    if family == "torch" and (
        detail == "cpu" or ((found := Accelerator.find(may_start=True)) and found.kind == detail)
    ):
        return torch.Generator(detail)
    if detail not in _BIT_GENERATORS:
        return None
    bits = getattr(np.random, detail)()
    makers: dict[str, Any] = {
        "numpy.Generator": np.random.Generator,
        "numpy.RandomState": np.random.RandomState,
    }
    return makers[family](bits) if family in makers else bits


def global_streams(accelerator: Accelerator | None) -> dict[str, Stream]:
    """The process's own streams, by key."""
    cpu = stream_of(torch.default_generator)
    assert cpu is not None
    streams = {"python": _python(random), "numpy": _numpy_legacy(np.random), "torch": cpu}
    if accelerator:
        for distance, generator in enumerate(accelerator.generators()):
            streams[f"{accelerator.kind}+{distance}"] = _torch(accelerator.kind, *generator)
    return {GLOBAL_PREFIX + name: stream for name, stream in streams.items()}
