"""Buffers that `state_dict()` leaves out. They are saved for a model that is built without values."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from waypost.errors import UnsavableError
from waypost.format.keys import OWN_ITEM
from waypost.format.record import TensorEntry
from waypost.format.values import ENTRY
from waypost.state import memory, torch_private
from waypost.state.modules import ModuleView

if TYPE_CHECKING:
    from waypost.state.capture import Capture
    from waypost.state.restore import Restorer

log = logging.getLogger("waypost")


def _buffers(key: str, view: ModuleView) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in view.submodules:
        if names := torch_private.unsaved_buffers(module):
            for name in sorted(names):
                if isinstance(buffer := getattr(module, name, None), torch.Tensor):
                    yield f"{key}/{view.name(prefix + name)}", buffer


def save(walk: Capture, key: str, view: ModuleView) -> None:
    for name, buffer in _buffers(key, view):
        with suppress(UnsavableError):  # Its module makes it anew, and did not ask for it to be saved.
            walk.own("buffers", name, buffer.detach())


def restore(restorer: Restorer, key: str, view: ModuleView) -> None:
    """A buffer that the script has computed stays, since that may follow from a setting that has changed."""
    for name, buffer in _buffers(key, view):
        stored = f"{OWN_ITEM}/buffers/{name}"
        entry = restorer.entry_at(stored)
        fits = isinstance(entry, TensorEntry) and entry.shape == buffer.shape
        if buffer.is_meta and fits:
            with restorer.within(is_buffer=True), restorer.tensors.casting():
                restorer.decode(ENTRY, stored, restorer.materialize(buffer, stored))
        elif buffer.is_meta and not restorer.terms.allow_missing.covers(name):
            restorer.findings.problems.append(
                f"{name} is a non-persistent buffer on the meta device, and none of its shape is stored; "
                "give it its values first, or build the model on a real device"
            )
        elif fits and type(buffer) is torch.Tensor and _was_left_empty(buffer, view):
            with restorer.within(is_buffer=True):
                restorer.then(partial(_fill, restorer, name, buffer, restorer.decode(ENTRY, stored)), turn=0)


def _was_left_empty(buffer: torch.Tensor, view: ModuleView) -> bool:
    """As `to_empty` leaves a model: neither the buffer nor most of the parameters have ever been written to."""
    return torch_private.changes(buffer) == 0 and view.is_unwritten


def _fill(restorer: Restorer, name: str, buffer: torch.Tensor, stored: torch.Tensor) -> None:
    if not memory.same_bits(buffer, stored := stored.to(buffer)):
        if restorer.terms.rank == 0:
            log.warning("%s takes its stored values, since the model looks uninitialised, as after to_empty().", name)
        with torch.no_grad():
            buffer.copy_(stored)
