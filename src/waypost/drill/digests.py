"""Hashing each checkpoint key by key as it is committed, so that a drill need not keep them all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec
import xxhash

from waypost.drill.kills import FatalStore
from waypost.drill.messages import Digest, RankSaved
from waypost.format.record import TensorEntry
from waypost.loading.contents import Contents
from waypost.loading.slabs import TensorStream
from waypost.loading.tensors import CheckpointReader
from waypost.run.names import Folder
from waypost.run.reader import variants
from waypost.run.stored import Stored
from waypost.tools.text import brief, printable

_SCALAR_CHARACTERS = 40
_TRAINERS_BOOKKEEPING = ("place/data/habits/", "place/seconds")
"""A resumed trainer has seen fewer of its loader's passes, so it notes other things about that loader."""


class ScratchRun(FatalStore):
    """Tells of each checkpoint before any rank learns of its commit, and so before a kill or pruning can come."""

    def create(self, key: str, data: bytes) -> bool:
        created = super().create(key, data)
        folder = Folder.parse(key.partition("/")[0])
        if created and folder and key == folder.record_key:
            contents = Contents(reader := CheckpointReader(Stored(self, folder)))
            writers = sorted({file.rank for file in contents.record.files})
            digests = _of_tensors(reader, contents.tensors()) | _of_values(contents)
            digests = {key: each for key, each in digests.items() if not key.startswith(_TRAINERS_BOOKKEEPING)}
            self._messenger.tell(RankSaved(folder.step, contents.record.world_size, writers, digests))
        return created


def _of_tensors(reader: CheckpointReader, keys: Iterable[str]) -> dict[str, Digest]:
    hashes = {key: xxhash.xxh3_128() for key in keys}
    copies = [
        (key, *held) for key in hashes for held in variants(reader, key) if isinstance(held[1].entry, TensorEntry)
    ]
    stream = TensorStream(reader, [(held, None) for *_, held in copies])
    for key, rank, held in copies:
        assert isinstance(held.entry, TensorEntry)
        hashes[key].update(f"{rank} {held.entry.dtype} {held.entry.shape}".encode())
        for chunk in stream.next_tensor():
            hashes[key].update(chunk)
    return {printable(key): Digest(digest.hexdigest()) for key, digest in hashes.items()}


def _of_values(contents: Contents) -> dict[str, Digest]:
    by_key: dict[str, list[Any]] = {}
    for rank in range(contents.record.world_size):
        for key, value in contents.values(rank).items():
            by_key.setdefault(key, []).append(value)
    return {printable(key): _of_value(by_rank) for key, by_rank in by_key.items()}


def _of_value(by_rank: list[Any]) -> Digest:
    texts = list(map(ascii, by_rank))
    shown = brief(by_rank[0], 60) if len(set(texts)) == 1 else f"by rank {brief(by_rank, 60)}"
    is_scalar = (
        all(type(value) in (int, float, str) for value in by_rank) and max(map(len, texts)) <= _SCALAR_CHARACTERS
    )
    return Digest(xxhash.xxh3_128_hexdigest(msgspec.json.encode(texts)), printable(shown), is_scalar)
