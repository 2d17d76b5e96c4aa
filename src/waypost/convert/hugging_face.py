"""Hugging Face folders: reading their weights and config, and writing safetensors with an index."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from waypost.convert import dcp_files
from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, ForeignTensor
from waypost.convert.json_files import read_json
from waypost.convert.model_files import ModelFolder
from waypost.convert.naming import fit_to_skeleton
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
from waypost.format import metadata
from waypost.format.layout import Count
from waypost.format.record import MAX_HEADER_BYTES, stays_inside
from waypost.state import adapters, memory
from waypost.storage.base import Listing, Store

CONFIG_NAME = "config.json"
INDEX_NAME = SINGLE_NAME + INDEX_SUFFIX

_PICKLED_NAMES = ("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_MODULES = "modules.json"
_TRAINER_STATE = "trainer_state.json"
# Accelerate numbers all but the first of each kind. The Trainer has one of each, in files that end in .pt.
_FURTHER_MODEL = re.compile(r"(?:model|pytorch_model)(_[0-9]+)\.(?:safetensors|bin)")
_FSDP_MODEL = re.compile(r"pytorch_model_fsdp(?:_0|(_[0-9]+))?(?:\.bin|/)")
_FSDP_OPTIMIZER = re.compile(r"optimizer(?:_0|(_[0-9]+))/")
_FSDP_OTHER = re.compile(r"(scaler)\.pt|(custom_checkpoint_[0-9]+)\.pkl")
_TRAINING = re.compile(r"(optim|sched)(?:izer|uler)(_[0-9]+)?\.(?:pt|bin)")


def read_safetensors(store: Store, key: str) -> dict[str, ForeignTensor]:
    places = read_places(store, key)
    tensors = {place: place.tensor(store) for place in places.values()}
    return {name: tensors[place] for name, place in places.items()}


def read_folder(store: Store, listing: Listing, *, for_load: bool, weights_only: bool) -> ForeignState | None:
    """None if it has no weights. The folder of a `Trainer` or an `Accelerator` gives its optimizers and schedulers too.

    `for_load` leaves the names as they are in the file, since the live model will say what they are to be.
    """
    found, read = ForeignState("safetensors", store.url), {CONFIG_NAME, _TRAINER_STATE}

    def unpickled(name: str) -> Any:
        read.add(name)
        refuse_pointer(file := Extent.of_file(store, name))
        return read_saved(file, found.sums)

    def weights_in(name: str) -> dict[str, Any]:
        parts = files_of_index(store, name) if name.endswith(INDEX_SUFFIX) else {}
        read.update([name, *parts])
        if name.removesuffix(INDEX_SUFFIX).endswith(SUFFIX):
            return read_safetensors(store, name)
        found.format, weights = "torch", {} if parts else unpickled(name)
        for file, names in parts.items():
            part = unpickled(file)
            check_indexed(store, file, names, part if isinstance(part, dict) else ())
            weights |= part
        if not isinstance(weights, dict):
            raise CorruptError(f"{store.url}/{name} is malformed: it does not hold a state dict.")
        return weights

    def in_folder(name: str, item: str) -> Any:
        read.add(name)
        found.format = "dcp"
        if not isinstance(saved := dcp_files.read_nested(store, found.sums, name).get(item), dict):
            raise CorruptError(f"{store.url}/{name} is malformed: it has no {item}.")
        return saved

    pickled = (name + end for name in _PICKLED_NAMES for end in ("", INDEX_SUFFIX) if name + end in listing.files)
    names = [*listing.files, *(f"{each}/" for each in listing.folders)]
    if first := find_weights(store, listing) or next(pickled, None):
        found.items = {"model": weights_in(first)}
        found.folder = ModelFolder(store, {_exported_name(first): dict(found.items["model"])})
    for name in names:  # What Accelerate writes under FSDP.
        if (model := _FSDP_MODEL.fullmatch(name)) and (item := f"model{model[1] or ''}") not in found.items:
            found.items[item] = in_folder(name, "model") if name.endswith("/") else weights_in(name)
        elif (optimizer := _FSDP_OPTIMIZER.fullmatch(name)) and not weights_only:
            found.items[f"optim{optimizer[1] or ''}"] = in_folder(name, "optimizer")
    if "model" not in found.items:
        return None
    for other in filter(None, map(_FSDP_OTHER.fullmatch, () if first else names)):
        try:
            found.items[other[1] or other[2]] = unpickled(other[0])
        except MismatchError:  # A script's own object may pickle anything.
            read.remove(other[0])
    for name in listing.files:
        if name not in read and (model := _FURTHER_MODEL.fullmatch(name)) and f"model{model[1]}" not in found.items:
            found.items[f"model{model[1]}"] = weights_in(name)
        elif not weights_only and (training := _TRAINING.fullmatch(name)):
            found.items["".join(training.groups(""))] = unpickled(name)
    if CONFIG_NAME in listing.files:
        found.config = read_json(store, CONFIG_NAME, dict[str, Any])
        if not for_load:
            _name_as_the_model_does(found)
    if found.folder:
        found.folder.add("", listing.files, with_code="auto_map" in (found.config or ()))
        if _MODULES in listing.files:
            read |= _read_chain(found, store, for_load=for_load)
        if {CONFIG_NAME, _ADAPTER_CONFIG, _MODULES}.isdisjoint(listing.files):
            found.folder = None
        else:
            read.update(found.folder.names)
    if _ADAPTER_CONFIG in listing.files and "adapter" in (first or "adapter"):
        settings = adapters.settings(read_json(store, _ADAPTER_CONFIG, dict[str, Any]))
        found.items["model"] = metadata.carrying(found.items["model"], {"": {adapters.CONFIG: settings}})
    if _TRAINER_STATE in listing.files:
        found.step = read_json(store, _TRAINER_STATE, _TrainerState).global_step
    if left := [name for name in names if name not in read]:
        found.notes.append(f"Not imported: {', '.join(left)}.")
    return found


def _exported_name(name: str) -> str:
    """The libraries all read safetensors. A variant's name, as in `model.fp16.safetensors`, is dropped."""
    stem = name.partition(".")[0]
    return f"{stem if stem in ('adapter_model', 'diffusion_pytorch_model') else 'model'}{SUFFIX}"


class _Module(msgspec.Struct):
    name: str
    path: str


def _read_chain(found: ForeignState, store: Store, *, for_load: bool) -> set[str]:
    """The further modules of a sentence-transformers model. Returns their folders."""
    modules = read_json(store, _MODULES, list[_Module])
    for module in modules:
        if not module.path:
            found.chain[module.name] = None
            continue
        if not stays_inside(module.path):
            raise CorruptError(f"{store.url}/{_MODULES} is malformed: {module.path[:200]!r} points outside.")
        names, folder = store.list(module.path).files, f"{module.path}/"
        found.folder.add(folder, names, with_code=False)
        if SINGLE_NAME in names:
            weights = read_safetensors(store, folder + SINGLE_NAME)
        elif _PICKLED_NAMES[0] in names:
            weights = read_saved(Extent.of_file(store, folder + _PICKLED_NAMES[0]), found.sums)
        else:
            continue
        found.chain[module.name] = found.folder.weights[folder + SINGLE_NAME] = weights
        if not for_load:
            found.items["model"] |= {f"{module.name}.{name}": each for name, each in weights.items()}
    return {f"{module.path}/" for module in modules}


class _TrainerState(msgspec.Struct):
    global_step: Count | None = None


def _name_as_the_model_does(found: ForeignState) -> None:
    """A resume is strict, so it needs the tensors as the model has them, with the tied names and the prefix."""
    weights, config, notes = found.items["model"], found.config, found.notes
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures and isinstance(architecture := architectures[0], str)):
        return
    if (skeleton := fit_to_skeleton(architecture, config, weights)) is None:
        notes.append(
            f"Names are as in the file, so tied weights may be absent: no installed transformers builds {architecture}."
        )
        return
    fitted, used = skeleton[0], skeleton[0].used
    if added := [name for name in fitted.made if name not in weights]:
        notes.append(f"Named {len(added)} of the tensors as {architecture} does, such as {added[0]}.")
    if obsolete := sorted(fitted.obsolete - used):
        notes.append(f"Left out {len(obsolete)} of the tensors, which {architecture} ignores, such as {obsolete[0]}.")
    rest = {name: value for name, value in weights.items() if name not in used and name not in fitted.obsolete}
    made = {name: each.value for name, each in fitted.made.items()}
    found.items["model"] = made | {name: value for name, value in rest.items() if name not in made}
    if found.folder:
        in_file = set(map(id, weights.values()))
        found.folder.converted = [name for name, value in made.items() if id(value) not in in_file]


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
