"""Hugging Face folders: reading their weights and config, and writing safetensors with an index."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from waypost.convert.foreign import Extent, ForeignState, ForeignTensor
from waypost.convert.json_files import read_json
from waypost.convert.pretrained import Naming
from waypost.convert.safetensors_files import (
    INDEX_SUFFIX,
    SINGLE_NAME,
    SPELLINGS,
    SUFFIX,
    check_indexed,
    files_of_index,
    find_weights,
    read_places,
    refuse_pointer,
)
from waypost.convert.torch_reader import read_saved
from waypost.errors import CorruptError, MismatchError
from waypost.format.record import MAX_HEADER_BYTES
from waypost.state import memory
from waypost.storage.base import Listing, Store

CONFIG_NAME = "config.json"
INDEX_NAME = SINGLE_NAME + INDEX_SUFFIX

_PICKLED_NAME = "pytorch_model.bin"
_TRAINER_FILES = {"optim": "optimizer.pt", "sched": "scheduler.pt"}


def read_safetensors(store: Store, key: str) -> dict[str, ForeignTensor]:
    places = read_places(store, key)
    tensors = {place: place.tensor(store) for place in places.values()}
    return {name: tensors[place] for name, place in places.items()}


def read_folder(store: Store, listing: Listing) -> ForeignState | None:
    """None if it has no weights. A `Trainer`'s folder gives its optimizer and scheduler too."""
    found = ForeignState("safetensors", store.url)

    def unpickled(name: str) -> Any:
        refuse_pointer(file := Extent.of_file(store, name))
        return read_saved(file, found.sums)

    if key := find_weights(store, listing):
        weights = read_safetensors(store, key)
    elif _PICKLED_NAME in listing.files:
        found.format, weights = "torch", unpickled(_PICKLED_NAME)
    elif _PICKLED_NAME + INDEX_SUFFIX in listing.files:
        found.format, weights = "torch", {}
        for file, names in files_of_index(store, _PICKLED_NAME + INDEX_SUFFIX).items():
            part = unpickled(file)
            check_indexed(store, file, names, part if isinstance(part, dict) else ())
            weights |= part
    else:
        return None
    if not isinstance(weights, dict):
        raise CorruptError(f"{store.url}/{_PICKLED_NAME} is malformed: it does not hold a state dict.")
    if CONFIG_NAME in listing.files:
        found.config = read_json(store, CONFIG_NAME, dict[str, Any])
        weights = _as_the_model_names_them(weights, found.config, found.notes)
    found.items = {"model": weights} | {i: unpickled(n) for i, n in _TRAINER_FILES.items() if n in listing.files}
    return found


def _as_the_model_names_them(weights: dict[str, Any], config: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A resume is strict, so it needs the tied names and the prefix that the file leaves out."""
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures and isinstance(architecture := architectures[0], str)):
        return weights
    if (model := _skeleton(architecture, config)) is None:
        notes.append(
            f"Names are as in the file, so tied weights may be absent: no installed transformers builds {architecture}."
        )
        return weights
    naming = Naming(model)
    naming.tie_shared(dict(model.named_parameters(remove_duplicate=False)))
    stored = {name: twin for name in model.state_dict() if (twin := naming.stored_name(name, weights))}
    used = set(stored.values())
    unused = [name for name in weights if name not in used]
    obsolete = [name for name in unused if naming.is_obsolete(name)]
    if added := [name for name in stored if name not in weights]:
        notes.append(f"Named {len(added)} of the tensors as {architecture} does, such as {added[0]}.")
    if obsolete:
        notes.append(f"Left out {len(obsolete)} of the tensors, which {architecture} ignores, such as {obsolete[0]}.")
    return {name: weights[twin] for name, twin in stored.items()} | {n: weights[n] for n in unused if n not in obsolete}


def _skeleton(architecture: str, config: dict[str, Any]) -> torch.nn.Module | None:
    """One of transformers' own models, without memory. Code that a config points to is never loaded."""
    if find_spec("transformers") is None:
        return None
    try:
        import transformers

        kind = getattr(transformers, architecture)
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        # These settings can name a kernel or a backbone to download, and change no weight's name.
        if config.get("use_pretrained_backbone") or config.get("backbone"):
            return None
        settings = {name: value for name, value in config.items() if not name.endswith("_implementation")}
        with torch.device("meta"):
            model: torch.nn.Module = kind(kind.config_class.from_dict(settings, attn_implementation="eager"))
    except Exception:  # Whatever it is, the weights can still be imported under their own names.
        return None
    return model


class WeightsFile(NamedTuple):
    name: str
    header: bytes
    tensors: list[torch.Tensor]
    """On the meta device, in the order of their bytes."""


def plan_files(tensors: Mapping[str, torch.Tensor], max_bytes: int | None) -> tuple[list[WeightsFile], bytes | None]:
    """The files that hold `tensors`, and their index if there are several. A tensor with two names keeps the first."""
    groups: list[dict[str, torch.Tensor]] = [{}]
    first: dict[int, str] = {}
    tied: dict[str, str] = {}
    size = 0
    for name, tensor in tensors.items():
        if memory.DTYPE_NAMES[tensor.dtype] not in SPELLINGS:
            raise MismatchError(f"{name} is {tensor.dtype}, which safetensors cannot hold. Export with --format torch.")
        if first.setdefault(id(tensor), name) != name:
            tied[name] = first[id(tensor)]
            continue
        if groups[-1] and max_bytes is not None and size + tensor.nbytes > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return [_file(SINGLE_NAME, groups[0], tied)], None
    names = [f"model-{number + 1:05}-of-{len(groups):05}{SUFFIX}" for number in range(len(groups))]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for group in groups for tensor in group.values())},
        "weight_map": {name: file for file, group in zip(names, groups, strict=True) for name in group},
    }
    return [_file(name, group, tied) for name, group in zip(names, groups, strict=True)], as_json(index)


def _file(name: str, tensors: dict[str, torch.Tensor], tied: dict[str, str]) -> WeightsFile:
    ties = {twin: kept for twin, kept in tied.items() if kept in tensors}
    header: dict[str, Any] = {"__metadata__": {**ties, "format": "pt"}}
    # The widest elements first, so that every tensor is aligned for readers that map the file.
    ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].element_size()), 0
    for key, tensor in ordered:
        spelled = SPELLINGS[memory.DTYPE_NAMES[tensor.dtype]]
        header[key] = {"dtype": spelled, "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise MismatchError(f"{len(tensors)} tensors are too many for one file. Give a smaller --max-shard-size.")
    return WeightsFile(name, len(text).to_bytes(8, "little") + text, [tensor for _, tensor in ordered])


def as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, default=str).encode() + b"\n"


def model_config(config: Any, dtype: str | None) -> bytes | None:
    """`config.json`, if the checkpoint's config, or an entry of it, is that of a transformers model."""
    candidates = [config, *config.values()] if isinstance(config, dict) else []
    for found in candidates:
        if isinstance(found, dict) and isinstance(found.get("model_type"), str):
            cast = {name: dtype for name in ("dtype", "torch_dtype") if dtype and (name in found or name == "dtype")}
            return as_json(found | cast)
    return None
