"""torchdata's `StatefulDataLoader`, whose own load forgets the iterators that it has handed out."""

from __future__ import annotations

import gc
import sys
import weakref
from functools import partial
from typing import Any

import torch

from waypost.errors import MismatchError
from waypost.format.values import Tree
from waypost.state.kinds import objects
from waypost.state.kinds.kind import Kind
from waypost.state.restorer import Restorer


def is_stateful_loader(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ()))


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


KIND = Kind(save=objects.save, restore=restore)
