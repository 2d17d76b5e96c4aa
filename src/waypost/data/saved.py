"""The stored state of `Batches`: writing it, and judging whether one fits the live data.

Every later release must load version 1 and serve the same stream from it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh3_64

from waypost.data.arguments import listing
from waypost.data.order import Cursor, SampleOrder
from waypost.data.tokens import TokenFiles
from waypost.errors import CheckpointError, MismatchError

VERSION = 1
_MOST_LISTED = 1 << 20

_Count = Annotated[int, msgspec.Meta(ge=0)]
# Name, number of tokens, fingerprint. One string for each file keeps thousands of them cheap to save.
_FileLine = Annotated[str, msgspec.Meta(pattern=r"(?s)\A.+ [0-9]+ [0-9a-f]{16}\Z")]


class _Saved(msgspec.Struct):
    """The fields that are read back. The others only tell people where the data stood."""

    version: Literal[1]
    seed: int
    order: Literal["shuffled", "sequential"]
    length: _Count
    position: _Count
    skips: list[tuple[_Count, _Count]]
    seq_len: _Count | None = None
    files: list[_FileLine] | None = None
    parts: str | None = None


def _fingerprint_parts(dataset: Any, digest: xxh3_64) -> None:
    """Which samples a `Subset` or `ConcatDataset` holds, and in what order. It is stored, so it must never change."""
    # A subclass may keep none of its base's attributes.
    if isinstance(dataset, Subset) and hasattr(dataset, "indices"):
        indices = dataset.indices
        if isinstance(indices, range) and len(indices) > _MOST_LISTED:
            digest.update(f"range {indices.start} {indices.stop} {indices.step};".encode())
        elif (numbers := np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)).dtype.kind in "iu":
            digest.update(numbers.astype("<i8").tobytes())
        _fingerprint_parts(getattr(dataset, "dataset", None), digest)
    elif isinstance(dataset, ConcatDataset):
        for part, end in zip(getattr(dataset, "datasets", ()), getattr(dataset, "cumulative_sizes", ()), strict=False):
            digest.update(f"until {end};".encode())
            _fingerprint_parts(part, digest)
    elif isinstance(dataset, TokenFiles):
        for file in dataset._files:
            digest.update(f"{dataset.seq_len} {file.tokens} {file.fingerprint};".encode())


class StateCodec:
    """Turns a cursor into plain data that also identifies the stream, and back."""

    def __init__(self, order: SampleOrder, dataset: Any) -> None:
        self._order = order
        self._order_name = "shuffled" if order.shuffle else "sequential"
        self._tokens = tokens = dataset if isinstance(dataset, TokenFiles) else None
        self._dataset = dataset
        self._parts: str | None = None
        self._loaded_parts: str | None = None
        """Those of the last load, until they have been compared."""
        files = () if tokens is None else tokens._files
        self._lines = [f"{file.name} {file.tokens} {file.fingerprint}" for file in files]

    def encode(self, cursor: Cursor) -> dict[str, Any]:
        state: dict[str, Any] = {
            "version": VERSION,
            "seed": self._order.seed,
            "order": self._order_name,
            "length": self._order.length,
            "position": cursor.position,
            "skips": [list(skip) for skip in cursor.skips],
            "epoch": cursor.position // self._order.length,
        }
        if self._tokens is not None:
            place = self._order.place(cursor.position)
            state |= {
                "file_index": place.groups_before,
                "chunk_index": place.samples_before,
                "file_name": self._tokens._files[place.group].name,
                "seq_len": self._tokens.seq_len,
                "files": list(self._lines),
            }
        if parts := self._loaded_parts or self._live_parts():
            state["parts"] = parts
        return state

    def _live_parts(self) -> str | None:
        if self._parts is None and isinstance(self._dataset, Subset | ConcatDataset):
            _fingerprint_parts(self._dataset, digest := xxh3_64())
            self._parts = digest.hexdigest()
        return self._parts

    def load(self, state: object) -> Cursor:
        """`decode`, for a stream that goes on from there."""
        cursor = self.decode(state)
        self._parts, self._loaded_parts = None, _parse(state).parts
        return cursor

    def check_parts(self) -> None:
        """Before each batch. Not at the load itself, which may go on to restore a split's indices."""
        if self._loaded_parts and self._live_parts() not in (None, self._loaded_parts):
            raise MismatchError(
                "The Subset or ConcatDataset holds other samples than when its position was saved, or holds them in "
                "another order. Give random_split a seeded generator, or keep its indices in the state. To go on with "
                'these samples all the same, call batches.load_state_dict(batches.state_dict() | {"parts": None}).'
            )
        self._loaded_parts = None

    def decode(self, state: object) -> Cursor:
        """The cursor in `state`, if it points into this very stream."""
        saved = _parse(state)
        if changes := self._changes(saved):
            raise MismatchError(
                f"The data has changed since its position was saved:\n{listing(changes)}\n"
                "Going on would repeat or lose samples. Use the same data and settings as before, or "
                "leave the data out of what you load, to start it from its beginning."
            )
        return Cursor(saved.position).without(saved.skips)

    def _changes(self, saved: _Saved) -> list[str]:
        order, tokens = self._order, self._tokens
        changes = []
        if saved.seed != order.seed:
            changes.append(f"seed was {saved.seed} and is now {order.seed}")
        if saved.order != self._order_name:
            changes.append(f"shuffle was {not order.shuffle} and is now {order.shuffle}")
        if saved.length != order.length:
            changes.append(f"the dataset had {saved.length:,} samples and now has {order.length:,}")
        if tokens is None:
            if saved.files is not None:
                changes.append("the dataset was a TokenFiles and now is not")
        elif saved.files is None:
            changes.append("the dataset is now a TokenFiles and was not before")
        else:
            if saved.seq_len != tokens.seq_len:
                changes.append(f"seq_len was {saved.seq_len} and is now {tokens.seq_len}")
            if saved.files != self._lines:
                changes += _file_changes(saved.files, self._lines)
        return changes


def _parse(state: object) -> _Saved:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"The data position has version {version}, and this Waypost reads up to {VERSION}. Upgrade Waypost."
        )
    try:
        return msgspec.convert(state, _Saved)
    except msgspec.ValidationError as error:
        raise MismatchError(
            f"This is not a state that Batches saved ({error}). If the run used another loader, leave "
            "the data out of what you load, to start it from its beginning."
        ) from None


def _file_changes(old_lines: list[str], new_lines: list[str]) -> list[str]:
    old, new = _by_name(old_lines), _by_name(new_lines)
    added = {name: content for name, content in new.items() if name not in old}
    added_by_content = {content: name for name, content in added.items()}
    changed, gone = [], []
    for name, content in old.items():
        if name not in new:
            if (new_name := added_by_content.pop(content, None)) is not None:
                del added[new_name]
                changed.append(f"{name} is now called {new_name}")
            else:
                gone.append(f"{name} is gone")
        elif new[name][0] != content[0]:
            changed.append(f"{name} had {content[0]:,} tokens and now has {new[name][0]:,}")
        elif new[name] != content:
            changed.append(f"{name} has other contents")
    fresh = [f"{name} is new" for name in added]
    # Taken in turns, so that a list that is cut short still names both old and new files.
    kinds = (changed, gone, fresh)
    mixed = [kind[turn] for turn in range(max(map(len, kinds))) for kind in kinds if turn < len(kind)]
    return mixed or ["the files are in another order"]


def _by_name(lines: list[str]) -> dict[str, tuple[int, str]]:
    fields = (line.rsplit(" ", 2) for line in lines)
    return {name: (int(tokens), fingerprint) for name, tokens, fingerprint in fields}
