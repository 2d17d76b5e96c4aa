"""A dataset of fixed-length chunks in memory-mapped token files."""

from __future__ import annotations

import mmap
import operator
import os
import warnings
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import Dataset

from waypost.data.arguments import listing, whole_number
from waypost.data.token_formats import BadFile, TokenFile, fingerprint, inspect
from waypost.data.token_paths import PathArgument, find_files
from waypost.errors import CorruptError

_MOST_OPEN_FILES = 16


class TokenFiles(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Token files, cut into `(inputs, targets)`: `seq_len` int64s each, the targets one token ahead.

    `paths` is a file, a glob pattern, or several of either; the files are taken in order of name.
    `.npy` and llm.c files are recognised by their headers, and Megatron's `.bin` by the `.idx` beside it.
    Any other file is raw little-endian tokens, and needs `dtype`: "uint16" or "uint32".
    A file that is truncated or malformed raises `ValueError`, as does one in another format, such as Arrow or text.

    `Batches` shuffles the files each epoch and the chunks within each file, and refuses to resume on
    files that have changed.
    """

    def __init__(
        self,
        paths: PathArgument | Iterable[PathArgument],
        *,
        seq_len: int,
        dtype: DTypeLike | torch.dtype | None = None,
    ) -> None:
        self._seq_len = whole_number(seq_len, name="seq_len", least=1)
        self._files = _inspect_all(paths, _raw_dtype(dtype))
        # A chunk's last target is the next chunk's first input.
        self._chunks = [max(file.tokens - 1, 0) // self._seq_len for file in self._files]
        self._first_chunk = [0, *accumulate(self._chunks)]
        self._maps: dict[int, mmap.mmap] = {}
        short = [f"{file.path} has {file.tokens:,}" for file in self._files if file.tokens <= self._seq_len]
        need = f"seq_len={self._seq_len} needs {self._seq_len + 1:,} tokens in a file"
        if len(short) == len(self._files):
            raise ValueError(f"{need}, and none has that many. Lower seq_len.\n{listing(short)}")
        if short:
            warnings.warn(f"{need}, so these are not served:\n{listing(short)}", stacklevel=2)

    @property
    def seq_len(self) -> int:
        return self._seq_len

    def __len__(self) -> int:
        return self._first_chunk[-1]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        index, length = operator.index(index), self._first_chunk[-1]
        if not -length <= index < length:
            raise IndexError(f"There is no chunk {index}: the files hold {length:,}.")
        index %= length
        number = bisect_right(self._first_chunk, index) - 1
        file = self._files[number]
        start = file.header_bytes + (index - self._first_chunk[number]) * self._seq_len * file.dtype.itemsize
        chunk = np.frombuffer(self._map(number), file.dtype, self._seq_len + 1, start)
        # Two copies, so that masking the targets in place leaves the inputs alone.
        return torch.from_numpy(chunk[:-1].astype(np.int64)), torch.from_numpy(chunk[1:].astype(np.int64))

    def _map(self, number: int) -> mmap.mmap:
        file = self._files[number]
        mapped = self._maps.get(number)
        if mapped is None:
            mapped = _open(file)
            # Each map holds a descriptor, which closes with the last reference to it.
            self._maps = dict([*self._maps.items(), (number, mapped)][-_MOST_OPEN_FILES:])
        # Touching a page past the end of a file that has shrunk would kill the process with SIGBUS.
        elif mapped.size() != file.size_bytes:
            raise _changed(file)
        return mapped

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_maps": {}}

    def __repr__(self) -> str:
        return f"<TokenFiles: {len(self):,} chunks of {self._seq_len} tokens in {len(self._files):,} files>"


def _raw_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    with suppress(TypeError, ValueError):
        parsed = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
        if parsed.str in ("<u2", "<u4"):
            return parsed
    raise ValueError(f'dtype={dtype!r} must be "uint16" or "uint32". For other types, use .npy files.')


def _inspect_all(paths: PathArgument | Iterable[PathArgument], dtype: np.dtype[Any] | None) -> list[TokenFile]:
    files, problems = [], []
    for name, path in find_files(paths).items():
        try:
            files.append(inspect(name, path, dtype))
        except BadFile as problem:
            problems.append(f"{path} {problem}.")
        except OSError as error:
            problems.append(f"{path} cannot be read: {error.strerror}.")
    if problems:
        raise ValueError(f"These token files cannot be used:\n{listing(problems)}")
    return files


def _open(file: TokenFile) -> mmap.mmap:
    with open(file.path, "rb") as stream:
        if (
            os.fstat(stream.fileno()).st_size != file.size_bytes
            or fingerprint(stream, file.dtype, file.header_bytes, file.tokens) != file.fingerprint
        ):
            raise _changed(file)
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _changed(file: TokenFile) -> CorruptError:
    return CorruptError(f"{file.path} has changed since TokenFiles checked it. Put the original file back.")
