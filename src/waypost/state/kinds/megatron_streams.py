"""The random streams that Megatron-Core keeps for its tensor-parallel and expert-parallel regions.

Megatron relies on which ranks share a stream: dropout outside those regions must be equal on all tensor-parallel ranks.
So in another layout, each stream starts anew from how the script has seeded it, which keeps just those streams equal.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import msgspec
import torch
import xxhash

from waypost.device import Accelerator
from waypost.format.keys import OWN_ITEM
from waypost.format.record import VariedEntry
from waypost.format.values import ENTRY
from waypost.state.kinds.kind import Kind
from waypost.state.kinds.megatron import FEATURE, Models
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.streams import Stream, global_streams, stream_of

_KEY = f"{OWN_ITEM}/{FEATURE}/streams"


def _streams() -> dict[str, Stream]:
    # `get_cuda_rng_tracker()` would make a tracker, which the script may want to be of another class.
    tracker = sys.modules["megatron.core.tensor_parallel.random"]._CUDA_RNG_STATE_TRACKER
    states = tracker.get_states() if tracker else {}
    return {name: stream_of(state) or _in_tracker(tracker, name) for name, state in states.items()}


def _in_tracker(tracker: Any, name: str) -> Stream:
    """Without CUDA graphs, the tracker holds no generators, but their states."""

    def put(state: torch.Tensor) -> None:
        tracker.set_states(tracker.get_states() | {name: state})

    return Stream(
        "torch:cuda",
        lambda: tracker.get_states()[name].numpy().tobytes(),
        lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda seed: put(torch.Generator("cuda").manual_seed(seed).get_state()),
    )


def save(walk: SaveWalk) -> None:
    if walk.takes_rngs and (streams := _streams()):
        walk.own(FEATURE, "streams", {name: stream.get() for name, stream in streams.items()})


def restore(restorer: Restorer) -> None:
    source = restorer.source
    if not restorer.takes_rngs or _KEY not in source.entries:
        return
    streams = _streams()
    if restorer.same_world and not Models.of(restorer).is_laid_out_anew:
        for name, state in restorer.decode(ENTRY, _KEY).items():
            if name in streams:
                restorer.then(partial(streams[name].set, state), Finishing.GENERATORS)
            else:
                restorer.findings.problems.append(
                    f"Megatron's random stream {name} was saved, but this job has none of that name; "
                    "call model_parallel_cuda_manual_seed() before you resume"
                )
        return
    anew = {f"{_KEY}/{name}": stream for name, stream in streams.items()}
    for key, stream in global_streams(Accelerator.find(may_start=False)).items():
        if source.world_size == 1 or isinstance(source.entries.get(key), VariedEntry):  # Otherwise all go on with it.
            anew[key] = stream
    for key, stream in anew.items():
        seed = xxhash.xxh3_64_intdigest(msgspec.json.encode([stream.get(), source.step])) >> 1
        restorer.findings.derived.append(key)
        restorer.then(partial(stream.seed, seed), Finishing.GENERATORS)


KIND = Kind(save_rest=save, restore_rest=restore)
