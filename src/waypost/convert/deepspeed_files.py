"""The folder of DeepSpeed's `save_checkpoint` under ZeRO, in which each rank has stretches of flat tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, ForeignTensor, in_memory, put
from waypost.convert.torch_reader import read_saved
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import Box, Shape, span_of, strides_for
from waypost.state import memory
from waypost.state.kinds.deepspeed import COUNTERS
from waypost.storage.base import Listing, Store

_OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)[0-9]+_mp_rank_[0-9]+_optim_states\.pt")
_OTHER_PARALLELISM = re.compile(r"mp_rank_0*[1-9]|layer_|expert_|expp_rank_")


class _Stretch(NamedTuple):
    """Of one parameter, in the `flat`th flat tensor of a rank."""

    rank: int
    flat: int
    at: int
    size: int


def is_zero(listing: Listing) -> bool:
    return any(map(_OPTIMIZER_FILE.fullmatch, listing.files))


def read_zero(store: Store, listing: Listing) -> ForeignState:
    if odd := next(filter(_OTHER_PARALLELISM.search, listing.files), None):
        raise MismatchError(
            f"{store.url}/{odd} is from tensor, pipeline or expert parallelism, and Waypost reads only ZeRO's data "
            "parallelism. Convert the weights with DeepSpeed's own scripts, and import those."
        )
    found = ForeignState("deepspeed", store.url)
    try:
        _Folder(store, listing, found).read()
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise CorruptError(f"{store.url} is malformed, or from a DeepSpeed that is too old: {error!r}.") from None
    return found


class _Folder:
    def __init__(self, store: Store, listing: Listing, found: ForeignState) -> None:
        self._store, self._found = store, found
        self._is_stage_3 = "zero_pp_rank_0_mp_rank_00_model_states.pt" in listing.files
        self._model = self._model_file(0)
        start = next(match[1] for match in map(_OPTIMIZER_FILE.fullmatch, listing.files) if match)
        self._ranks = [
            self._file(f"{start}{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
            for rank in range(self._model["dp_world_size"])
        ]

    def _file(self, name: str) -> Any:
        return read_saved(Extent.of_file(self._store, name), self._found.sums)

    def _model_file(self, rank: int) -> Any:
        return self._file(f"zero_pp_rank_{rank}_" * self._is_stage_3 + "mp_rank_00_model_states.pt")

    def read(self) -> None:
        stage_3, saved = self._is_stage_3, self._model
        masters = [each["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"] for each in self._ranks]
        inner = [each["optimizer_state_dict" if stage_3 else "base_optimizer_state"] for each in self._ranks]
        weights, state = dict(saved["module"]), {}
        for name, shape, stretches in self._by_share(masters[0]) if stage_3 else self._by_mapping():
            weights[name] = _joined(shape, [(masters[each.rank][each.flat], each) for each in stretches])
            state[name] = {
                field: _joined(shape, [(inner[each.rank]["state"][each.flat][field], each) for each in stretches])
                if isinstance(value, ForeignTensor) and value.shape
                else in_memory(torch.tensor(float(value)))
                if field == "step" and not isinstance(value, ForeignTensor)
                else _copy_of(value)
                for field, value in inner[0]["state"].get(stretches[0].flat, {}).items()
            }
        if stage_3:
            weights |= self._frozen()
        weights |= {name: weights[first] for name, first in (saved.get("shared_params") or {}).items()}
        groups = zip(inner[0]["param_groups"], saved["param_shapes"], strict=True)
        progress = {name: saved[name] for name in COUNTERS if name in saved}
        progress |= {"loss_scaler": self._ranks[0].get("loss_scaler") or {}, "lr_scheduler": saved["lr_scheduler"]}
        optimizer = {"state": state, "param_groups": [group | {"params": list(names)} for group, names in groups]}
        self._found.items = {"model": weights, "optim": optimizer | {"deepspeed": progress}}
        self._found.step, self._found.config = saved["global_steps"], saved.get("ds_config")

    def _by_mapping(self) -> Iterator[tuple[str, Shape, list[_Stretch]]]:
        for number, shapes in enumerate(self._model["param_shapes"]):
            for name, shape in shapes.items():
                places = (each["param_slice_mappings"][number].get(name) for each in self._ranks)
                stretches = [_Stretch(rank, number, at["start"], at["numel"]) for rank, at in enumerate(places) if at]
                yield name, tuple(shape), stretches

    def _by_share(self, flats: list[ForeignTensor]) -> Iterator[tuple[str, Shape, list[_Stretch]]]:
        flat = at = 0
        for shapes in self._model["param_shapes"]:
            for name, shape in shapes.items():
                if at == flats[flat].shape[0]:
                    flat, at = flat + 1, 0
                yield name, tuple(shape), (stretches := self._shares(shape, flat, at))
                at += stretches[0].size

    def _shares(self, shape: Shape, flat: int, at: int) -> list[_Stretch]:
        """At stage 3 all ranks have equal shares of each parameter, padded at its end."""
        total, ranks = math.prod(shape), len(self._ranks)
        share = -(-total // ranks)
        return [_Stretch(rank, flat, at, max(0, min(share, total - rank * share))) for rank in range(ranks)]

    def _frozen(self) -> dict[str, ForeignTensor]:
        shapes = self._model.get("frozen_param_shapes") or {}
        held = [self._model_file(rank)["frozen_param_fragments"] for rank in range(len(self._ranks)) if shapes]
        return {
            name: _joined(tuple(shape), [(held[each.rank][name], each) for each in self._shares(shape, 0, 0)])
            for name, shape in shapes.items()
        }


def _copy_of(value: Any) -> Any:
    """Parameters that shared a count must not share it in an optimizer that counts for each."""
    return ForeignTensor(value.dtype, value.shape, value.fill) if isinstance(value, ForeignTensor) else value


def _joined(shape: Shape, parts: list[tuple[ForeignTensor, _Stretch]]) -> ForeignTensor:
    fits = all(each.at + each.size <= flat.shape[0] for flat, each in parts)
    if not fits or sum(each.size for _, each in parts) != math.prod(shape):
        raise ValueError(f"the ranks' parts do not add up to a parameter of shape {shape}")
    dtype, strides = parts[0][0].dtype, strides_for(shape, None)

    def fill(box: Box, target: torch.Tensor) -> None:
        values = torch.empty(span_of(box.size, strides), dtype=memory.DTYPES[dtype], device="cpu")
        start = -sum(at * stride for at, stride in zip(box.offset, strides, strict=True))
        for flat, each in parts:
            low, high = max(0, start), min(len(values), start + each.size)
            if low < high:
                flat.fill(Box((each.at + low - start,), (high - low,)), values[low:high])
            start += each.size
        put(target, values.as_strided(box.size, strides))

    return ForeignTensor(dtype, shape, fill)
