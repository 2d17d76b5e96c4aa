"""Replacing files such that a failure leaves the earlier ones as they were."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from waypost.errors import CheckpointError
from waypost.parallel import read_ahead
from waypost.storage.base import Store
from waypost.storage.local import LocalStore

_CHUNK_BYTES = 16 << 20


class NewFile(NamedTuple):
    name: str
    size: int
    chunks: Iterable[memoryview]


def replace_files(store: Store, files: Sequence[NewFile], earlier: Sequence[str]) -> None:
    """Write `files`, and only once all are whole, put them in place of `earlier`.

    Give the file that makes the others a whole last in `files` and first in `earlier`. Then at no moment do old and
    new ones pass for one set.
    """
    names = [file.name for file in files]
    # An object appears whole or not at all, so one alone can go straight to its place.
    is_direct = not earlier or (len(files) == 1 and not isinstance(store, LocalStore))
    drafts = names if is_direct else [f".{secrets.token_hex(8)}.waypost-tmp" for _ in files]
    try:
        for key, file in zip(drafts, files, strict=True):
            with closing(read_ahead(file.chunks)) as chunks:
                store.write(key, chunks, file.size)
    except BaseException:
        with suppress(CheckpointError):
            for key in set(drafts).difference(earlier):
                store.delete(key)
        raise
    for name in earlier:
        if name not in names or (name == names[-1] and len(names) > 1):
            store.delete(name)
    for key, file in zip(() if is_direct else drafts, files, strict=False):
        if not (isinstance(store, LocalStore) and store.rename(key, file.name)):
            store.write(file.name, _chunks(store, key, file.size), file.size)
            with suppress(CheckpointError):  # The file is in place, also where nothing may be deleted.
                store.delete(key)


def _chunks(store: Store, key: str, size: int) -> Iterator[memoryview]:
    with closing(store.open(key)) as blob:
        for start in range(0, size, _CHUNK_BYTES):
            chunk = memoryview(bytearray(min(_CHUNK_BYTES, size - start)))
            yield chunk[: blob.read_into(start, [chunk])]
