"""The kinds of object in a state, each in a module with its save beside its restore. `kind.py` says what one has.

Tensors, arrays, containers and plain values are no kinds: the walk takes them itself, in bulk where it can.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist

from waypost.state.kinds.kind import Compound, Kind
from waypost.state.markers import PerRank, as_pieces, is_stateful
from waypost.state.megatron_layout import as_chunks, as_optimizer_or_scheduler
from waypost.state.module_view import as_modules
from waypost.state.optimizer_view import as_optimizers
from waypost.state.streams import stream_of


class KindEntry(NamedTuple):
    """When a kind is needed. Its module is not imported before."""

    module: str
    claims: Callable[[Any], Any] | None = None
    """Something true for a live value of this kind. The first kind in the list to claim a value gets it."""
    tags: tuple[str, ...] = ()
    """The types under which such values are stored."""
    is_in_use: Callable[[bool], bool] = lambda is_tracked: False
    """Whether it may have more to do than for the values that it claims. A Checkpointer's state is tracked."""


def _always(is_tracked: bool) -> bool:
    return True


def _if_tracked(is_tracked: bool) -> bool:
    return is_tracked


def _if_imported(library: str) -> Callable[[bool], bool]:
    return lambda is_tracked: library in sys.modules


def _is_processor(value: Any) -> bool:
    bases = ("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin")
    return hasattr(type(value), "save_pretrained") and any(kind.__name__ in bases for kind in type(value).__mro__)


def _instance_of(module: str, name: str) -> Callable[[Any], bool]:
    return lambda value: module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


KINDS = (
    KindEntry("deepspeed", is_in_use=_if_imported("deepspeed")),
    KindEntry("per_rank", lambda value: isinstance(value, PerRank) and value),
    KindEntry("pieces", as_pieces),
    KindEntry("megatron", as_chunks),
    KindEntry("megatron_optimizers", as_optimizer_or_scheduler, is_in_use=_if_imported("megatron.core.optimizer")),
    KindEntry("modules", as_modules, ("module",)),
    KindEntry("optimizers", as_optimizers, ("optimizer",), _always),
    KindEntry("streams", stream_of, ("generator",), _if_tracked),
    KindEntry("megatron_streams", is_in_use=_if_imported("megatron.core.tensor_parallel.random")),
    KindEntry("loaders", _instance_of("torchdata.stateful_dataloader", "StatefulDataLoader")),
    KindEntry("processors", _is_processor),
    KindEntry("objects", is_stateful, ("object", "function")),
    KindEntry("subclasses", tags=("subclass", "sparse")),
    KindEntry("structure", is_in_use=_always),
    KindEntry("frozen_base", is_in_use=_always),
    KindEntry("pretrained", is_in_use=_always),
    KindEntry("metrics", is_in_use=_if_imported("torchmetrics")),
    KindEntry("ddp", is_in_use=lambda is_tracked: dist.is_initialized()),
    KindEntry("gradients", is_in_use=_if_tracked),
    KindEntry("settings", is_in_use=_if_tracked),
)
_CLAIMS = [(each.claims, each.module) for each in KINDS if each.claims]
_BY_TAG = {tag: each.module for each in KINDS for tag in each.tags}


@cache
def _kind(module: str) -> Kind:
    kind: Kind = importlib.import_module(f"{__name__}.{module}").KIND
    return kind


def claiming(value: Any) -> Iterator[tuple[Kind, Any]]:
    """The kinds that claim `value`, each with what it makes of it."""
    for claims, module in _CLAIMS:
        if claimed := claims(value):
            yield _kind(module), claimed


def stored_as(tag: str | None) -> Kind | None:
    return _kind(_BY_TAG[tag]) if tag in _BY_TAG else None


def in_use(*, is_tracked: bool) -> list[Kind]:
    return [_kind(each.module) for each in KINDS if each.is_in_use(is_tracked)]


def take_out(state: Mapping[str, Any]) -> tuple[list[Compound], Mapping[str, Any]]:
    """The compounds among the items, and the state without the items that those cover."""
    compounds: list[Compound] = []
    for kind in in_use(is_tracked=False):
        if kind.take_out:
            found, state = kind.take_out(state)
            compounds += found
    return compounds, state
