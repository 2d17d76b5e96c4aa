"""Going on in an epoch on another number of ranks, or with another batch size.

Where all ranks cut their batches from one order of the samples, they have consumed a prefix of that order. The rest
of the order is then dealt out anew.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import msgspec
import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler

from waypost.data import draws
from waypost.data.torch_loaders import is_called, is_stream, sampler_name
from waypost.state.reach import attributes_of
from waypost.state.streams import stream_of


class Sharing(msgspec.Struct, frozen=True):
    """How the ranks share an epoch."""

    ranks: int
    batch_size: int | None = None
    """Of all ranks together. None if the loader does not say."""
    is_one_order: bool = False
    samples: int | None = None


def _chain(loader: Any) -> list[Any]:
    """From the sampler whose indices are loaded to the one that makes the batches."""
    chain = [getattr(loader, sampler_name(loader))]
    while (below := attributes_of(chain[-1]).get("batch_sampler")) is not None:
        chain.append(below)
    return chain


def _samples_in(loader: Any) -> Any:
    """The sampler of single samples, if its order is simply cut into batches."""
    *above, batches = _chain(loader)
    is_cut = type(batches).__name__ == "BatchSampler" and type(batches).__module__.startswith("torch")
    return batches.sampler if is_cut and all(type(each).__name__ == "BatchSamplerShard" for each in above) else None


def _is_distributed(sampler: Any) -> bool:
    is_lightnings = type(sampler).__name__ == "DistributedSamplerWrapper"
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ or is_lightnings


def sharing_of(iterable: Any, loader: Any, ranks: int) -> Sharing:
    if loader is None:
        return Sharing(ranks)
    chain, dataset, parts = _chain(loader), loader.dataset, 1
    size = getattr(chain[-1], "batch_size", None if loader._auto_collation else 1)
    is_shared = True
    if is_called(iterable, "DataLoaderDispatcher"):
        parts = 1 if iterable.split_batches else iterable.state.num_processes
    elif is_called(dataset, "IterableDatasetShard"):
        parts = dataset.num_processes
    elif is_called(chain[0], "BatchSamplerShard"):
        parts = 1 if chain[0].split_batches else chain[0].num_processes
    elif _is_distributed(sampler := _samples_in(loader)):
        parts = sampler.num_replicas
    else:  # Accelerate leaves a sampler whole only where all ranks are to get the same.
        is_shared = is_called(iterable, "DataLoaderShard") and not is_stream(dataset)
    is_cut = loader.num_workers <= 1 if is_stream(dataset) else _samples_in(loader) is not None
    samples = len(dataset) if isinstance(dataset, Sized) and not is_stream(dataset) else None
    return Sharing(ranks, size * parts if type(size) is int else None, is_cut and (is_shared or ranks == 1), samples)


def shuffle_of(loader: Any) -> bytes | None:
    """Just before the first index is drawn: the generator whose `randperm` is the epoch's order, if there is one."""
    sampler = _samples_in(loader)
    each_sample = getattr(type(sampler), "__iter__", None)
    generator = torch.Generator()
    if each_sample is DistributedSampler.__iter__ and sampler.shuffle:
        generator.manual_seed(sampler.seed + sampler.epoch)
    elif each_sample is not RandomSampler.__iter__ or sampler.replacement or len(sampler) != len(sampler.data_source):
        return None
    elif sampler.generator is None:
        generator.set_state(torch.get_rng_state())
        generator.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))
    elif sampler.generator.device.type == "cpu":
        generator = sampler.generator
    else:
        return None
    return bytes(generator.get_state().numpy().tobytes())


class Prefix(msgspec.Struct):
    """What was consumed under other sharings."""

    samples: int
    shuffle: bytes | None = None
    sign: list[int] = []
    """Some of the last samples before the cut. An order that does not have them there is another order."""


class OtherOrderError(Exception):
    pass


class _Rest:
    """This rank's share of the samples after a cut."""

    def __init__(self, sampler: Any, cut: Prefix, samples: int) -> None:
        self._whole, self._cut, self._samples = sampler, cut, samples
        self._part, self._parts, self._drops = 0, 1, False
        if _is_distributed(sampler):
            self._part, self._parts, self._drops = sampler.rank, sampler.num_replicas, sampler.drop_last
            self._whole = whole = copy.copy(sampler)
            whole.rank, whole.num_replicas, whole.total_size = 0, 1, len(sampler.dataset)
            whole.num_samples = whole.total_size

    def __len__(self) -> int:
        left = max(0, (self._samples if self._cut.shuffle else len(self._whole)) - self._cut.samples)
        return left // self._parts if self._drops else -(-left // self._parts)

    def __iter__(self) -> Iterator[Any]:
        return self._share(iter(self._whole))

    def _share(self, whole: Iterable[Any]) -> Iterator[Any]:
        order, cut = list(whole), self._cut  # Also where it is not used, since the next epoch goes on from its draws.
        if cut.shuffle and (stream := stream_of(generator := torch.Generator())):
            draws.put(stream, cut.shuffle)
            order = torch.randperm(self._samples, generator=generator, device="cpu").tolist()
        if cut.samples < len(order) and not set(order[: cut.samples]).issuperset(cut.sign):
            raise OtherOrderError
        rest = itertools.chain(order[cut.samples :], itertools.cycle(order))
        yield from itertools.islice(rest, self._part, len(self) * self._parts, self._parts)


class _RestOfStream(IterableDataset[Any]):
    def __init__(self, whole: Any, consumed: int) -> None:
        self._whole, self._consumed = whole, consumed

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._consumed, None)

    def __len__(self) -> int:
        return max(0, len(self._whole) - self._consumed)


def after(cut: Prefix | None, loader: Any) -> dict[str, Any]:
    """The attributes with which `loader` serves only what comes after `cut`."""
    if cut is None:
        return {}
    if is_called(loader.dataset, "IterableDatasetShard"):
        shard = copy.copy(loader.dataset)
        shard.dataset = _RestOfStream(shard.dataset, cut.samples)
        return {"dataset": shard}
    if is_stream(loader.dataset):
        return {"dataset": _RestOfStream(loader.dataset, cut.samples)}
    chain = list(map(copy.copy, _chain(loader)))
    for holder, below in itertools.pairwise(chain):
        holder.batch_sampler = below
    chain[-1].sampler = _Rest(chain[-1].sampler, cut, len(loader.dataset))
    return {sampler_name(loader): chain[0]}
