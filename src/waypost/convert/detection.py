"""Telling a foreign checkpoint's format from what is there."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from waypost.convert import dcp_files, deepspeed_files, hugging_face, llmq, megatron, sharded_folders
from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, as_items
from waypost.convert.json_files import read_json
from waypost.convert.probing import is_file
from waypost.convert.safetensors_files import INDEX_SUFFIX, SUFFIX, refuse_pointer
from waypost.convert.torch_reader import is_torch_file, read_saved
from waypost.errors import CorruptError, MismatchError, NotFoundError
from waypost.loading.best import split_step
from waypost.run.line import Run
from waypost.run.names import INTENT_NAME
from waypost.storage.base import Listing, Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location

_NUMBERED = re.compile(r"(?:.*[-_.=])?(?:step|iter|checkpoint|ckpt)[-_=]?([0-9]{1,18})(?:\.[a-z]+)?")
_WEIGHTS = re.compile(r"\.(?:pt|pth|bin|ckpt|safetensors|distcp|pth\.tar)$")
_MOST_LOOKED_INTO, _MOST_NAMED = 50, 8
_TRACKER_NAME = "latest_checkpointed_iteration.txt"
_FORMATS = "DCP, Megatron-LM's torch_dist, DeepSpeed's ZeRO, llmq, Hugging Face safetensors and torch.save"


def read_foreign(
    location: Location,
    options: StorageOptions | None,
    *,
    step: int | None = None,
    for_load: bool = False,
    weights_only: bool = False,
) -> ForeignState:
    """A file, a folder, or a folder of numbered checkpoints: its newest, or the one of `step` or at `@STEP`."""
    above, name = split_location(location)
    parent = open_store(above, options)
    if name and is_file(parent, name):
        found = _read_file(parent, name)
    else:
        location, at = split_step(location, options)
        read = partial(_read_folder, for_load=for_load, weights_only=weights_only)
        found = _read_run(open_store(location, options), step if at is None else at, options, read)
        step = None if found.url != open_store(location, options).url else step if at is None else at
    if found.step is None:
        counts = (found.items.get(name) for name in ("step", "global_step", "iteration", "iter_num"))
        found.step = next((count for count in counts if type(count) is int and count >= 0), None)
    if found.step is None and (numbered := _NUMBERED.fullmatch(found.url.rpartition("/")[2])):
        found.step = int(numbered[1])
    if step not in (None, 0, found.step):
        raise NotFoundError(f"{found.url} is one checkpoint, not a run, and has no step {step}. Leave the step out.")
    return found


def _read_file(store: Store, name: str) -> ForeignState:
    file = Extent.of_file(store, name)
    start = file.read(0, min(file.size, 32), "its start")
    if is_torch_file(start) and start[8:9] != b"{":
        found = ForeignState("torch", file.url)
        found.items = as_items(read_saved(file, found.sums))
        return found
    if start[8:9] == b"{" or name.endswith((SUFFIX, SUFFIX + INDEX_SUFFIX)):
        return ForeignState("safetensors", file.url, {"model": hugging_face.read_safetensors(store, name)})
    refuse_pointer(file)
    if file.size < 32:
        raise CorruptError(f"{file.url} is truncated: it has only {file.size} bytes. Fetch the file again.")
    raise MismatchError(
        f"{file.url} is neither safetensors nor from torch.save. For {_FORMATS} folders, name the folder."
    )


def _read_run(
    store: Store,
    step: int | None,
    options: StorageOptions | None,
    read: Callable[[Store, Listing], ForeignState | None],
) -> ForeignState:
    listing = store.list("")
    if listing == Listing():
        raise NotFoundError(f"There is nothing at {store.url}. Check the location.")
    if Run(store).folders or INTENT_NAME in listing.files:
        raise MismatchError(f"{store.url} is in Waypost's own format already. Use `waypost copy`.")
    steps = {int(match[1]): match[0] for match in map(_NUMBERED.fullmatch, listing.folders) if match}
    if (step is None or not steps) and (found := read(store, listing)):
        return found
    if step is None and _TRACKER_NAME in listing.files:
        try:
            step = read_json(store, _TRACKER_NAME, int)
        except CorruptError:  # In place of a number, it may name this folder.
            if "release" not in listing.folders:
                raise
            steps = {0: "release"}
    if step is None and not steps and {"latest", "checkpoint"} <= {*listing.files, *listing.folders}:
        steps = {0: "checkpoint"}  # Lightning's DeepSpeedStrategy has DeepSpeed write into a folder of this name.
    if steps and (name := steps.get(max(steps) if step is None else step)):
        inner = open_store(f"{store.url}/{name}", options)
        if found := read(inner, inner.list("")):
            return found
        if within := _readable_within(inner):
            raise NotFoundError(f"{inner.url} is no checkpoint as a whole. {within}")
        raise CorruptError(f"{inner.url} is incomplete: it holds no checkpoint. Name an earlier one.")
    if step is not None:
        have = ", ".join(map(str, sorted(steps)[-10:])) or "none"
        raise NotFoundError(f"{store.url} has no folder for step {step}. The steps that it has: {have}.")
    if within := _readable_within(store):
        raise NotFoundError(f"{store.url} is no checkpoint as a whole. {within}")
    raise NotFoundError(f"{store.url} holds no checkpoint. Besides its own, Waypost reads {_FORMATS}.")


def _readable_within(store: Store) -> str:
    """A sentence that names the files and the folders in it that may be checkpoints; "" if there are none."""
    listing = store.list("")
    folders = [
        name for name in listing.folders[:_MOST_LOOKED_INTO] if any(map(_WEIGHTS.search, store.list(name).files))
    ]
    names = sorted([*filter(_WEIGHTS.search, listing.files), *folders], key=lambda name: (len(name), name))
    listed = "..., " * (len(names) > _MOST_NAMED) + ", ".join(names[-_MOST_NAMED:])
    return f"Name one of these inside it, as in {store.url}/{names[-1]}: {listed}." if names else ""


def _read_folder(store: Store, listing: Listing, *, for_load: bool, weights_only: bool) -> ForeignState | None:
    if megatron.is_megatron(store, listing):
        return megatron.read_megatron(store, listing)
    if dcp_files.METADATA_NAME in listing.files or any(name.endswith(".distcp") for name in listing.files):
        return sharded_folders.read_dcp_folder(store, listing)
    if deepspeed_files.is_zero(listing):
        return deepspeed_files.read_zero(store, listing)
    if llmq.is_llmq(listing):
        return llmq.read_llmq(store, listing)
    return hugging_face.read_folder(store, listing, for_load=for_load, weights_only=weights_only)
