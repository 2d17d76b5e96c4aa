"""Writing what `torch.load` reads, as a stream of known size. `torch.save` would need every tensor in memory."""

from __future__ import annotations

import io
import pickle
import struct
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from waypost.convert.pickles import STORAGE_DTYPES
from waypost.state import memory

_STORAGES = {dtype: f"{name}Storage" for name, dtype in STORAGE_DTYPES.items() if name != "Untyped"}
_ALIGNMENT = 64  # What torch.load(mmap=True) needs.
_IN_EXTRA = 0xFFFFFFFF
# Needs zip64; names are UTF-8 and the CRC follows the data; stored; 1 January 1980.
_FORM = struct.pack("<HHHHH", 45, 0x0808, 0, 0, 0x21)


class _StorageOf:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        hooks: dict[int, Any] = OrderedDict()
        args = _StorageOf(value), 0, tuple(value.shape), value.stride(), False, hooks
        # These two names are part of the file format, whatever their underscores say.
        if memory.DTYPE_NAMES[value.dtype] in _STORAGES:
            return torch._utils._rebuild_tensor_v2, args
        return torch._utils._rebuild_tensor_v3, (*args, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _StorageOf):
            return None
        tensor, key = value.tensor, str(len(self.tensors))
        self.tensors.append(tensor)
        if name := _STORAGES.get(memory.DTYPE_NAMES[tensor.dtype]):
            return "storage", getattr(torch, name), key, "cpu", tensor.numel()
        return "storage", torch.UntypedStorage, key, "cpu", tensor.nbytes


class Archive:
    """One saved value. Its tensors are contiguous ones on the meta device, whose bytes come later."""

    def __init__(self, value: Any) -> None:
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        pickler.dump(value)
        self.tensors = pickler.tensors
        """In the order in which `chunks` asks for their bytes."""
        self._small = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
        sizes = {name: len(data) for name, data in self._small.items()}
        sizes |= {f"data/{number}": tensor.nbytes for number, tensor in enumerate(self.tensors)}
        self._members: list[tuple[str, int, int]] = []
        self._end = 0
        for name, size in sizes.items():
            self._members.append((name, self._end, size))
            self._end += len(_header(name, self._end)) + size + len(_trailer(0, size))
        self.size = self._end + len(self._directory([0] * len(sizes)))

    def chunks(self, next_tensor: Callable[[], Iterable[memoryview]]) -> Iterator[memoryview]:
        crcs = []
        for name, start, size in self._members:
            yield memoryview(_header(name, start))
            crc = 0
            for chunk in [memoryview(self._small[name])] if name in self._small else next_tensor():
                crc = zlib.crc32(chunk, crc)
                yield chunk
            crcs.append(crc)
            yield memoryview(_trailer(crc, size))
        yield memoryview(self._directory(crcs))

    def _directory(self, crcs: list[int]) -> bytes:
        listed = bytearray()
        for (name, start, size), crc in zip(self._members, crcs, strict=True):
            path, extra = _path(name), struct.pack("<HHQQQ", 1, 24, size, size, start)
            fields = crc, _IN_EXTRA, _IN_EXTRA, len(path), len(extra), 0, 0, 0, 0, _IN_EXTRA
            listed += b"PK\x01\x02\x2d\x00" + _FORM + struct.pack("<IIIHHHHHII", *fields) + path + extra
        count, size = len(crcs), len(listed)
        listed += b"PK\x06\x06" + struct.pack("<QHHIIQQQQ", 44, 45, 45, 0, 0, count, count, size, self._end)
        listed += b"PK\x06\x07" + struct.pack("<IQI", 0, self._end + size, 1)
        return bytes(listed + b"PK\x05\x06" + struct.pack("<HHHHIIH", 0, 0, 0xFFFF, 0xFFFF, _IN_EXTRA, _IN_EXTRA, 0))


def _path(name: str) -> bytes:
    return f"archive/{name}".encode()


def _header(name: str, start: int) -> bytes:
    path, extra = _path(name), struct.pack("<HHQQ", 1, 16, 0, 0)
    padding = -(start + 30 + len(path) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    return b"PK\x03\x04" + _FORM + struct.pack("<IIIHH", 0, 0, 0, len(path), len(extra)) + path + extra


def _trailer(crc: int, size: int) -> bytes:
    return b"PK\x07\x08" + struct.pack("<IQQ", crc, size, size)
