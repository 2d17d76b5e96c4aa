"""llmq's checkpoints: safetensors files for each rank, with every tensor split evenly on dimension 0."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import torch

from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, ForeignTensor, adam_state, assembled
from waypost.convert.json_files import parse_json
from waypost.convert.safetensors_files import read_header
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import Box, strides_for
from waypost.parallel import each
from waypost.storage.base import Listing, Store

DESCRIPTION_NAME = "checkpoint.json"
VERSION = 20260120

_SHARD = re.compile(r"(weights|adam\.m|adam\.v|adam\.m\.scales)\.shard_\d+_of_(\d+)\.safetensors")
_ELEMENTS_PER_SCALE = 128


class _Distributed(msgspec.Struct):
    world: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class _Run(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=0, lt=10**18)]
    rng: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] = []


class _Description(msgspec.Struct):
    version: int
    distributed: _Distributed
    run: _Run
    loader: dict[str, Any] | None = msgspec.field(name="data-loader", default=None)


def is_llmq(listing: Listing) -> bool:
    return any(map(_SHARD.fullmatch, listing.files))


def read_llmq(store: Store, listing: Listing) -> ForeignState:
    file = Extent.of_file(store, DESCRIPTION_NAME)
    text = file.read(0, file.size, "its end")
    whole = parse_json(text, dict[str, Any], file.url)
    if whole.get("version", VERSION) != VERSION:
        raise MismatchError(f"{file.url} has llmq's version {whole['version']!r}, and Waypost reads {VERSION}.")
    described = parse_json(text, _Description, file.url)
    world, step = described.distributed.world, described.run.step
    present = {match[1] for match in map(_SHARD.fullmatch, listing.files) if match}
    weights, first, second = (_shards(store, kind, world) for kind in ("weights", "adam.m", "adam.v"))
    is_scaled = [name for name, shards in first.items() if shards[0].dtype.startswith("float8")]
    scales = _shards(store, "adam.m.scales", world) if is_scaled or "adam.m.scales" in present else {}
    moments = {}
    for name in first | second:
        for kind, held in (("weights", weights), ("adam.m", first), ("adam.v", second), ("adam.m.scales", scales)):
            if name not in held and (held is not scales or name in is_scaled):
                raise CorruptError(f"{store.url} is incomplete: its {kind} shards lack {name}.")
        shards = first[name]
        momentum = _dequantized(shards, scales[name], f"{store.url}: {name}") if name in is_scaled else _joined(shards)
        moments[name] = {"exp_avg": momentum, "exp_avg_sq": _joined(second[name])}
        if {moment.shape for moment in moments[name].values()} != {_joined(weights[name]).shape}:
            raise CorruptError(f"{store.url} is malformed: the moments of {name} have another shape than it has.")
    items = {
        "model": {name: _joined(shards) for name, shards in weights.items()},
        "optim": adam_state(moments, step) if moments else None,
        "data": described.loader,
        "run": {**whole["run"], "rng": bytes(described.run.rng)},
    }
    return ForeignState("llmq", store.url, {name: item for name, item in items.items() if item}, step)


def _shards(store: Store, kind: str, world: int) -> dict[str, list[ForeignTensor]]:
    names = [f"{kind}.shard_{rank:03}_of_{world:03}.safetensors" for rank in range(world)]
    headers = each(lambda name: read_header(store, name), names, threads=store.hints.parallel)
    forms = [{name: (place.dtype, place.shape) for name, place in header.items()} for header in headers]
    for file, form in zip(names, forms, strict=True):
        if odd := [name for name in forms[0] | form if form.get(name) != forms[0].get(name)]:
            raise CorruptError(f"{store.url}/{file} and {names[0]} do not hold equal parts of {odd[0]}.")
    return {name: [header[name].tensor(store) for header in headers] for name in headers[0]}


def _joined(shards: list[ForeignTensor]) -> ForeignTensor:
    if not shards[0].shape:
        return shards[0]
    rows, *rest = shards[0].shape

    def given(shard: ForeignTensor) -> Callable[[], ForeignTensor]:
        return lambda: shard

    pieces = [(Box((rank * rows, *(0 for _ in rest)), s.shape), given(s)) for rank, s in enumerate(shards)]
    return assembled(shards[0].dtype, (rows * len(shards), *rest), pieces)


def _dequantized(shards: list[ForeignTensor], scales: list[ForeignTensor], what: str) -> ForeignTensor:
    def fits(values: ForeignTensor, factors: ForeignTensor) -> bool:
        return math.prod(factors.shape) == -(-math.prod(values.shape) // _ELEMENTS_PER_SCALE)

    if fits(values := _joined(shards), factors := _joined(scales)):
        return _scaled(values, factors)
    if fits(shards[0], scales[0]):  # Each rank's last block is short.
        return _joined(list(map(_scaled, shards, scales)))
    raise CorruptError(f"{what} has {math.prod(factors.shape)} scales for {math.prod(values.shape)} elements.")


def _scaled(values: ForeignTensor, factors: ForeignTensor) -> ForeignTensor:
    def fill(box: Box, target: torch.Tensor) -> None:
        scales = torch.empty(factors.shape, dtype=torch.float32, device="cpu")
        factors.fill(Box.whole(factors.shape), scales)
        index = torch.zeros((), dtype=torch.int64, device="cpu")
        for at, size, stride in zip(*box, strides_for(values.shape, None), strict=True):
            index = index.unsqueeze(-1) + torch.arange(at, at + size, device="cpu") * stride
        values.fill(box, target)
        target.mul_(scales.view(-1)[index.floor_divide_(_ELEMENTS_PER_SCALE)])

    return ForeignTensor("float32", values.shape, fill)
