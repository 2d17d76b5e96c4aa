"""Writing a shard: a safetensors file whose last tensor holds a hash of each block of the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec
import xxhash

from waypost.errors import UnsavableError
from waypost.format.hashing import BlockHasher
from waypost.format.keys import OWN_ITEM, VALUE_SUFFIX
from waypost.format.layout import in_header
from waypost.format.record import MAX_HEADER_BYTES, table_bytes
from waypost.storage.base import Store

# Small blocks keep a ranged read close to the bytes that it needs. Up to this size xxhash also keeps
# the GIL, so that a background thread does not queue for it again after every block.
BLOCK_BYTES = 64 << 10
TABLE_NAME = f"{OWN_ITEM}@hashes"
METADATA = {"__metadata__": {"format": "pt"}}
_CHUNK_BYTES = 8 << 20  # Still in the processor's cache when it is written.
_HASHED_CHUNK_BYTES = 32 << 20  # After each write, a thread beside training waits up to 5 ms for the GIL.


class HeaderEntry(msgspec.Struct, frozen=True, gc=False):
    """One tensor in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Content(NamedTuple):
    """One tensor to be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


class Written(NamedTuple):
    size: int
    header_bytes: int
    data_bytes: int
    hash: str


def file_hash(header: bytes | bytearray, table: bytes | bytearray) -> str:
    digest = xxhash.xxh3_128(header)
    digest.update(table)
    return digest.hexdigest()


def value_contents(texts: Mapping[str, bytes]) -> list[Content]:
    return [Content(key + VALUE_SUFFIX, "uint8", (len(text),), len(text)) for key, text in texts.items()]


def lay_out(contents: Iterable[Content], start: int = 0) -> tuple[dict[str, HeaderEntry], int]:
    """Their places, end to end from `start`, and where the last ends."""
    entries, end = {}, start
    for name, dtype, shape, size in contents:
        entries[name] = HeaderEntry(*in_header(dtype, shape), (end, end + size))
        end += size
    return entries, end


def table_entry(data_bytes: int) -> dict[str, HeaderEntry]:
    table = table_bytes(data_bytes, BLOCK_BYTES)
    return {TABLE_NAME: HeaderEntry("U8", (table // 8, 8), (data_bytes, data_bytes + table))}


@lru_cache(maxsize=4)
def _header(contents: tuple[Content, ...]) -> tuple[bytes, int]:
    entries, end = lay_out(contents)
    text = msgspec.json.encode({**METADATA, **entries, **table_entry(end)})
    # The data starts on a page boundary, which the kernel copies faster and mapped readers need.
    text += b" " * (-(len(text) + 8) % (4096 if end > 1 << 20 else 16))
    if len(text) + 8 > MAX_HEADER_BYTES:
        raise UnsavableError(f"{len(entries)} tensors are too many for one shard. Save them as fewer, larger ones.")
    return len(text).to_bytes(8, "little") + text, end


def _chunks(buffer: memoryview, size: int) -> Iterator[memoryview]:
    return (buffer[start : start + size] for start in range(0, len(buffer), size))


class Hashed(NamedTuple):
    """The first blocks of a shard's data, which something else hashes while they are written."""

    size_bytes: int = 0
    table: Callable[[], bytes] = bytes


def write_shard(
    store: Store, key: str, contents: Iterable[Content], data: Iterable[memoryview], hashed: Hashed | None = None
) -> Written:
    """Write the tensors `contents`, whose bytes are `data`, end to end. Durable on return."""
    header, data_bytes = _header(tuple(contents))
    hasher, (skipped, first_table), tables = BlockHasher(BLOCK_BYTES), hashed or Hashed(), []

    def stream() -> Iterator[memoryview]:
        yield memoryview(header)
        seen = 0
        for buffer in data:
            ahead, seen = skipped - seen, seen + len(buffer)
            if ahead > 0:
                # Cut where the file's offset is round, which spares a direct write a copy.
                cut = min(ahead, -(len(header) + skipped - ahead) % _HASHED_CHUNK_BYTES)
                yield from filter(None, [buffer[:cut], *_chunks(buffer[cut:ahead], _HASHED_CHUNK_BYTES)])
                buffer = buffer[ahead:]
            size = len(buffer)
            for chunk in _chunks(buffer, _CHUNK_BYTES) if size > _CHUNK_BYTES else (buffer,) if size else ():
                hasher.update(chunk)
                yield chunk
        if seen != data_bytes:
            raise RuntimeError(f"{key} was given {seen} bytes, but its header promises {data_bytes}.")
        tables.append(first_table() + hasher.table())
        yield memoryview(tables[0])

    size = len(header) + data_bytes + table_bytes(data_bytes, BLOCK_BYTES)
    store.write(key, stream(), size)
    return Written(size, len(header), data_bytes, file_hash(header, tables[0]))
