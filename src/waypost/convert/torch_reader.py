"""Reading what `torch.save` wrote, leaving the tensors in the file."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from typing import Any

from waypost.convert.extents import Extent, Summed
from waypost.convert.pickles import Storage, settle, unpickle
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import ITEM_BYTES

_ZIP_START = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BLOCK_BYTES = 16 << 10


class _File(io.RawIOBase):
    """An extent as a file. Parsers make many tiny reads, so it fetches and keeps a few whole blocks."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._extent.size)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._extent.size - self._position)]
        if len(target) > _BLOCK_BYTES:
            self._extent.read_into(self._position, target)
        elif target:
            first, skip = divmod(self._position, _BLOCK_BYTES)
            blocks = range(first, (self._position + len(target) - 1) // _BLOCK_BYTES + 1)
            target[:] = b"".join(map(self._block, blocks))[skip : skip + len(target)]
        self._position += len(target)
        return len(target)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            if len(self._blocks) >= 16:
                self._blocks.clear()
            start = number * _BLOCK_BYTES
            self._blocks[number] = self._extent.read(start, min(_BLOCK_BYTES, self._extent.size - start), "a block")
        return self._blocks[number]


def is_torch_file(start: bytes) -> bool:
    return start.startswith(_ZIP_START) or (start.startswith(b"\x80") and _OLD_MAGIC in start)


def read_saved(extent: Extent, sums: list[Summed]) -> Any:
    """The saved value, with `ForeignTensor`s. `sums` gains what to `check` once they have been read."""
    file = _File(extent)
    start = file.read(32)
    if not start or not is_torch_file(start):
        raise CorruptError(f"{extent.url} does not hold what torch.save writes at byte {extent.start}.")
    file.seek(0)
    value = _read_zip(extent, file, sums) if start.startswith(_ZIP_START) else _read_old(extent, file)
    return settle(value, extent.url)


def _read_zip(extent: Extent, file: _File, sums: list[Summed]) -> Any:
    storages: dict[str, Storage] = {}
    try:
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" not in members or "constants.pkl" in members:
                raise MismatchError(f"{extent.url} is a zip file, but not one that torch.save wrote.")
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise MismatchError(f"{extent.url} is big-endian. Load it with torch and save it again here.")
            value = unpickle(archive.read(members["data.pkl"]), extent.url, storages)
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError, RuntimeError, zlib.error) as error:
        raise CorruptError(f"{extent.url} is truncated or damaged ({error}). Fetch the file again.") from None
    for key, storage in storages.items():
        if (info := members.get(f"data/{key}")) is None:
            raise CorruptError(f"{extent.url} is incomplete: it lacks the data of storage {key}.")
        if info.compress_type != zipfile.ZIP_STORED:
            raise MismatchError(f"{extent.url} has been compressed. Load it with torch and save it again.")
        extent.part(info.header_offset, 30, f"the header of storage {key}")
        file.seek(info.header_offset + 26)
        start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        storage.extent = Summed(extent.part(start, info.file_size, f"storage {key}"), info.CRC)
        sums.append(storage.extent)
    return value


def _read_old(extent: Extent, raw: _File) -> Any:
    """The form before torch 1.6: five pickles, and then each storage after its length."""
    storages: dict[str, Storage] = {}
    file = io.BufferedReader(raw)
    *_, value, keys = (unpickle(file, extent.url, storages) for _ in range(5))
    if type(keys) is not list or sorted(map(str, keys)) != sorted(storages):
        raise CorruptError(f"{extent.url} is malformed: its list of storages does not fit its tensors.")
    start = file.tell()
    for key in keys:
        storage = storages[str(key)]
        storage.extent = extent.part(start + 8, storage.elements * ITEM_BYTES[storage.dtype], f"storage {key}")
        start += 8 + storage.extent.size
    return value
