"""Pins and verdicts of damage, which lie outside the checkpoints' folders because those never change."""

from __future__ import annotations

from waypost.format import sealed
from waypost.run.names import MARKS, Folder
from waypost.storage.base import Store

PIN = "pin"
DAMAGED = "damaged"


def put(run: Store, folder: Folder, kind: str) -> None:
    run.create(folder.mark_key(kind), sealed.seal(sealed.Sealed(**sealed.current())))


def remove(run: Store, folder: Folder, kind: str) -> None:
    run.delete(folder.mark_key(kind))


def read_all(run: Store) -> dict[Folder, set[str]]:
    """A mark is its file's name, so that a torn pin still holds."""
    found: dict[Folder, set[str]] = {}
    for name in run.list(MARKS).files:
        stem, _, kind = name.removesuffix(".json").partition(".")
        if folder := Folder.parse(stem):
            found.setdefault(folder, set()).add(kind)
    return found
