"""torchdata's `StatefulDataLoader`, whose own load forgets the iterators that it has handed out."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections import deque
from functools import partial
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from waypost.errors import MismatchError, UnsavableError
from waypost.format.values import Tree
from waypost.state.kinds import objects
from waypost.state.kinds.kind import Kind
from waypost.state.markers import LOADER_REMEDY
from waypost.state.reach import reachable
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk


def is_stateful_loader(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ()))


def loses_its_buffer(dataset: Any) -> bool:
    """Whether it is, or holds, a shuffled stream of `datasets`, whose state leaves out the samples in its buffer."""
    if "datasets" not in sys.modules:
        return False
    held = reachable({"": dataset}, lambda holder, name: not name.endswith(("state_dict", "info", "features")))
    return any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in held.values())


def save(walk: SaveWalk, key: str, value: Any, _: object) -> Tree:
    sampler = getattr(value, "base_dataloader", value)._index_sampler
    while (below := getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)) is not None:
        sampler = below
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        raise UnsavableError(
            f"{key} is a loader whose state lacks the order in which its {type(sampler).__name__} has shuffled, so a "
            f"resume would repeat some samples and lose others. {LOADER_REMEDY}"
        )
    return objects.save(walk, key, value, _)


def _batches_in(state: Any) -> int:
    if state.get("_iterator_finished"):
        return 0
    snapshot = state.get("_snapshot")
    return int(snapshot["_snapshot_step"] + state["_steps_since_snapshot"] if snapshot else state["_num_yielded"])


def restore(restorer: Restorer, tree: Tree, key: str, live: Any, _: object) -> Any:
    return objects.restore(restorer, tree, key, live, _, partial(load, live, key=key, rewind=restorer.terms.rewind))


def load(given: Any, state: Any, *, key: str, rewind: bool) -> None:
    """Load `state`, so that the data goes on whether the script has called `iter(loader)` already or has yet to."""
    loader = getattr(given, "base_dataloader", given)  # Accelerate's only poses as one.
    handed_out = (
        weakref.ref(loader._iterator)
        if loader._iterator is not None and not loader._initial_iter_for_state_dict
        else None
    )
    given.load_state_dict(state)
    if given is not loader:
        given.dl_state_dict = dict(state)  # Until its next batch, it would still give the state from before.

    def first_iterator() -> Any:
        del loader._get_iterator
        if state and loses_its_buffer(loader.dataset):  # So the stream is read again, up to where it was.
            loader.next_iter_state = None
            with torch.random.fork_rng(devices=[]):
                deque(itertools.islice(iterator := loader._get_iterator(), _batches_in(state)), maxlen=0)
            return iterator
        # A new iterator draws a seed, which the unbroken run did not draw at this point.
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = first_iterator
    if handed_out and handed_out() is not None:
        gc.collect()
    # Only then now, since the script may yet set the sampler's epoch.
    if handed_out and (held := handed_out()) is not None:
        if given is not loader and not rewind:
            raise MismatchError(
                f"{key} is Accelerate's loader, which has already fetched a batch ahead that no resume can take back. "
                "Call resume() before taking the first batch, or use waypost.data.Batches."
            )
        fresh = loader._get_iterator()
        held.__dict__, fresh.__dict__ = fresh.__dict__, held.__dict__  # The old workers end with `fresh`.
        loader._iterator, loader._initial_iter_for_state_dict = held, True


KIND = Kind(save=save, restore=restore)
