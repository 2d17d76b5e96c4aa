"""The insides of loaders: torch's, torchdata's, Accelerate's, Fabric's and those of `datasets`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import fetch

from waypost.state.markers import is_stateful
from waypost.state.reach import attributes_of
from waypost.state.torch_features import Feature

FETCHERS: tuple[Any, ...] = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
LOADER = Feature("the position of a DataLoader", "_iterator _index_sampler _auto_collation")
ITERATOR = Feature("the position of a DataLoader", "_index_sampler _next_data")


def loader_classes() -> list[Any]:
    """Those whose own `__iter__` makes an iterator."""
    stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
    return [DataLoader, stateful] if stateful else [DataLoader]


def is_plain(loader: Any) -> bool:
    """Whether it is such a loader, and iterates as they do."""
    return any(getattr(type(loader), "__iter__", None) is kind.__iter__ for kind in loader_classes())


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def is_called(value: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def inside(iterable: Any) -> tuple[Any, bool]:
    """The loader behind the wrappers that are known, if any; and whether its batches come out of them one for one."""
    is_one_for_one = True
    while not is_plain(iterable):
        fields, name = attributes_of(iterable), type(iterable).__name__
        if name in ("DataLoaderShard", "DataLoaderDispatcher") and not fields.get("skip_batches"):
            iterable, is_one_for_one = fields.get("base_dataloader"), is_one_for_one and name == "DataLoaderShard"
        elif name == "_FabricDataLoader":
            iterable = fields.get("_dataloader")
        elif is_called(iterable, "tqdm"):
            iterable = fields.get("iterable")
        elif is_called(iterable, "CombinedLoader") and len(iterable.flattened) == 1 and iterable._mode != "sequential":
            iterable = iterable.flattened[0]
        else:
            return None, False
    return iterable, is_one_for_one


def may_draw(holder: Any, name: str) -> bool:
    """Whether an attribute can lead to something that decides what a loader serves."""
    if isinstance(holder, nn.Module):
        return name == "_modules" or not name.startswith("_") or name.endswith(("rng", "generator"))
    is_foreign = type(holder).__module__.partition(".")[0] in ("datasets", "multiprocessing", "logging", "accelerate")
    if is_foreign and not hasattr(type(holder), "__iter__"):
        return False
    return name not in ("_iterator", "trainer", "dl_state_dict") and not name.endswith(("ex_iterable", "_state_dict"))


def sampler_name(loader: Any) -> str:
    return "batch_sampler" if loader._auto_collation else "sampler"


@contextmanager
def with_attributes(loader: Any, **attributes: Any) -> Iterator[None]:
    """Past the loader's refusal to have them set."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(before)


def has_iterator_in_hand(loader: Any) -> bool:
    """torchdata makes one ahead to answer `state_dict()`, which Accelerate calls at once."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def forget_iterator(loader: Any) -> None:
    loader._iterator = None
    if "next_iter_state" in vars(loader):
        loader.next_iter_state, loader._initial_iter_for_state_dict = None, False


def forget_own_position(loader: Any) -> None:
    """What torchdata's loader was given, or has made ahead, is not where the job stands."""
    if has_iterator_in_hand(loader) or vars(loader).get("next_iter_state") is not None:
        forget_iterator(loader)


def load_a_sample(dataset: Any) -> None:
    if is_stream(dataset):
        next(iter(dataset), None)
    elif len(dataset):
        dataset[0]


def go_to(fetcher: Any, state: Any, iterators_state: Any) -> None:
    """Have a stream go on from its own state."""
    dataset = fetcher.dataset
    if state is not None:
        dataset.load_state_dict(state)
    fetcher.dataset_iter = iter(dataset)
    if iterators_state is not None and is_stateful(fetcher.dataset_iter):
        fetcher.dataset_iter.load_state_dict(iterators_state)
    if attributes_of(dataset).get("_starting_state_dict"):  # `datasets` would begin every later pass there too.
        first = list(itertools.islice(fetcher.dataset_iter, 1))
        dataset._starting_state_dict, fetcher.dataset_iter = None, itertools.chain(first, fetcher.dataset_iter)
