"""Recognising and checking one token file, from its size and a few small reads."""

from __future__ import annotations

import io
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from xxhash import xxh3_64

from waypost.data.lookalikes import HEAD_BYTES, other_format

_PROBES = 4
_PROBE_BYTES = 16 * 1024

# llm.c starts a file with 256 int32s: a magic number, a version and the number of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}

# Megatron's index starts with a magic, a version, the dtype's code and the numbers of sequences and documents. Each
# sequence's length follows, as int32, and then where each starts, as int64.
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")
# Ids are never negative, so these are the dtypes that such a file has when it is read without its index.
_INDEX_DTYPES = {1: "<u1", 2: "<u1", 3: "<u2", 4: "<u4", 5: "<i8", 8: "<u2"}

# What follows the magic tells a header from raw tokens that happen to start alike.
_NPY_START = re.compile(rb"\x93NUMPY(\x01\x00..|[\x02\x03]\x00....)\{", re.DOTALL)
_LEAST_TO_JUDGE = 256


class BadFile(Exception):
    """What is wrong with a file, worded to follow its path, and the remedy."""


@dataclass(frozen=True)
class TokenFile:
    name: str
    path: Path
    dtype: np.dtype[Any]
    header_bytes: int
    tokens: int
    fingerprint: str

    @property
    def size_bytes(self) -> int:
        return self.header_bytes + self.tokens * self.dtype.itemsize


def inspect(name: str, path: Path, raw_dtype: np.dtype[Any] | None) -> TokenFile:
    """Describe the file, or raise `BadFile`. `raw_dtype` counts only if it has neither a header nor an index."""
    # Opening a named pipe would block.
    if path.exists() and not path.is_file():
        raise BadFile("is not a regular file, so it cannot be memory-mapped. Write the tokens to a file")
    with open(path, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        indexed = _megatron_layout(path.with_suffix(".idx")) if path.suffix == ".bin" else None
        dtype, header_bytes, tokens = indexed or _layout(path, stream, size, raw_dtype)
        expected = header_bytes + tokens * dtype.itemsize
        if size != expected:
            raise BadFile(
                f"is {'truncated' if size < expected else 'too long'}: its {'index' if indexed else 'header'} "
                f"promises {tokens:,} tokens in {expected:,} bytes, but it has {size:,} bytes. Copy or write it again"
            )
        return TokenFile(name, path, dtype, header_bytes, tokens, fingerprint(stream, dtype, header_bytes, tokens))


def fingerprint(stream: BinaryIO, dtype: np.dtype[Any], header_bytes: int, tokens: int) -> str:
    """A hash of the start, the end and two places between. It is stored, so it must never change."""
    size = tokens * dtype.itemsize
    probe = min(size, _PROBE_BYTES)
    digest = xxh3_64(dtype.str.encode())
    for turn in range(_PROBES):
        stream.seek(header_bytes + (size - probe) * turn // (_PROBES - 1))
        digest.update(stream.read(probe))
    return digest.hexdigest()


def _layout(path: Path, stream: BinaryIO, size: int, raw_dtype: np.dtype[Any] | None) -> tuple[np.dtype[Any], int, int]:
    if not (head := stream.read(HEAD_BYTES)):
        raise BadFile("is empty. Copy or write it again, or leave it out of paths")
    if head.startswith(npy.MAGIC_PREFIX) and (raw_dtype is None or path.suffix == ".npy" or _NPY_START.match(head)):
        return _npy_layout(head)
    if head[:4] in _LLMC and (raw_dtype is None or not any(head[64:_LLMC_HEADER_BYTES] or head[12:])):
        return _llmc_layout(head)
    if problem := other_format(path, stream):
        raise BadFile(problem)
    if raw_dtype is None:
        raise BadFile(
            "has no .npy or llm.c header, and no Megatron .idx beside it. "
            'If it holds raw tokens, give dtype="uint16" or "uint32"'
        )
    if size % raw_dtype.itemsize:
        raise BadFile(
            f"is truncated, or not {raw_dtype.name}: {size:,} bytes are no whole number of tokens. "
            "Check dtype, or copy the file again"
        )
    if size % 8 == 0 and _holds_wider(head, np.dtype("<u4"), most_above=0):
        raise BadFile(f"holds 64-bit ids, not {raw_dtype.name}. Save numpy.fromfile(path, 'int64') with numpy.save")
    if size % 4 == 0 and raw_dtype.itemsize == 2 and _holds_wider(head, raw_dtype, most_above=7):
        raise BadFile(
            'holds 32-bit ids, not uint16. Give dtype="uint32", or if they are uint16, save them with numpy.save'
        )
    return raw_dtype, 0, size // raw_dtype.itemsize


def _holds_wider(head: bytes, half: np.dtype[Any], *, most_above: int) -> bool:
    """Whether every second number is the upper half of an id, which no vocabulary takes past `most_above`."""
    padding = np.iinfo(half).max  # That of a small negative id, such as -100.
    if most_above < int.from_bytes(head[half.itemsize : 2 * half.itemsize], "little") < padding:
        return False
    lower, upper = np.frombuffer(head, half, len(head) // (2 * half.itemsize) * 2).reshape(-1, 2).T
    is_narrow = len(lower) >= _LEAST_TO_JUDGE and upper.max(initial=0, where=upper != padding) <= most_above
    return bool(is_narrow) and len(np.unique(lower)) > 2 * most_above + 2


def _megatron_layout(index: Path) -> tuple[np.dtype[Any], int, int] | None:
    """None if there is no such index."""
    if not index.is_file():
        return None
    with open(index, "rb") as stream:
        head, size = stream.read(_INDEX_HEADER.size), os.fstat(stream.fileno()).st_size
        if not _INDEX_MAGIC.startswith(head[: len(_INDEX_MAGIC)]):
            return None
        _, version, code, sequences, documents = _INDEX_HEADER.unpack(head.ljust(_INDEX_HEADER.size, b"\0"))
        if size < _INDEX_HEADER.size + 12 * sequences + 8 * documents:
            raise BadFile(f"has a truncated index, {index.name}. Copy or write that again")
        if version != 1 or code not in _INDEX_DTYPES:
            raise BadFile(f"has an index of version {version} and dtype {code}, not of token ids. Save them as .npy")
        if not sequences:
            raise BadFile(f"is empty, as {index.name} says. Leave it out of paths")
        stream.seek(_INDEX_HEADER.size + 4 * (sequences - 1))
        (length,) = struct.unpack("<i", stream.read(4))
        stream.seek(_INDEX_HEADER.size + 12 * sequences - 8)
        (start,) = struct.unpack("<q", stream.read(8))
    dtype = np.dtype(_INDEX_DTYPES[code])
    return dtype, 0, start // dtype.itemsize + length


def _npy_layout(head: bytes) -> tuple[np.dtype[Any], int, int]:
    # Parsed from memory, so that a damaged length field cannot make numpy read gigabytes.
    stream = io.BytesIO(head)
    readers = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
    try:
        shape, _, dtype = readers[npy.read_magic(stream)[0]](stream)
    except Exception:  # numpy passes on whatever Python's tokenizer and parser raise
        raise BadFile("has a truncated or malformed .npy header. Copy or write it again") from None
    if dtype.kind not in "iu":
        raise BadFile(f"holds {dtype} values, not token ids. Save it as uint16 or uint32")
    if len(shape) != 1 or shape[0] < 0:
        raise BadFile(f"has shape {shape}, not one run of tokens. Save array.reshape(-1)")
    return dtype, stream.tell(), shape[0]


def _llmc_layout(head: bytes) -> tuple[np.dtype[Any], int, int]:
    if len(head) < _LLMC_HEADER_BYTES:
        raise BadFile("is truncated within its llm.c header. Copy or write it again")
    known, dtype = _LLMC[head[:4]]
    version, tokens = struct.unpack_from("<iI", head, 4)
    if version != known:
        raise BadFile(f"has llm.c header version {version}, not {known}. Save the tokens with numpy.save")
    return np.dtype(dtype), _LLMC_HEADER_BYTES, tokens
