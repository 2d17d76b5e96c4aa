"""Recognising files that are not raw tokens. Read as such, they would train a model on noise without any error.

Any bytes can be a file's first tokens, so a short signature counts only where the format's structure follows it.
"""

from __future__ import annotations

import codecs
import os
import pickletools
import re
import struct
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh32_intdigest

HEAD_BYTES = 16 * 1024
_TEXT_BYTES = 2048

_SAVE = "save the token ids as one flat array with numpy.save"
_LEAVE = "Leave it out of paths"
_UNPACK = "Unpack it"
_TEXT_SUFFIXES = {".txt", ".text", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".md", ".yaml", ".yml", ".xml"}
_CONTROLS = re.compile("[\x00-\x08\x0b\x0e-\x19\x1c-\x1f\x7f]")
_SEPARATORS = re.compile("[ \t\n,;]")
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZSTD = b"\x28\xb5\x2f\xfd"
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


class _File:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size = stream, os.fstat(stream.fileno()).st_size
        self.head = self.at(0, HEAD_BYTES)

    def at(self, offset: int, count: int) -> bytes:
        """Empty outside the file."""
        return os.pread(self._stream.fileno(), count, offset) if 0 <= offset < self.size else b""

    def number(self, offset: int, count: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.at(offset, count), "little", signed=signed)

    def ends_with(self, trailer: bytes) -> bool:
        return self.at(self.size - len(trailer), len(trailer)) == trailer


def _inflates(file: _File) -> bool:
    with suppress(zlib.error):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either of the two headers.
        # Two bytes are all of zlib's header, and a few more can inflate by chance.
        return len(inflater.decompress(file.head)) >= 256 or inflater.eof
    return False


def _is_zstd(file: _File) -> bool:
    """Each block's header gives the place of the next."""
    start = 8 + file.number(4, 4) if file.head[:4] != _ZSTD else 0  # After a frame of metadata.
    flags = file.number(start + 4, 1)
    if file.at(start, 4) != _ZSTD or flags & 8:
        return False
    is_one_segment = flags >> 5 & 1
    at = start + 6 - is_one_segment + (0, 1, 2, 4)[flags & 3] + (is_one_segment, 2, 4, 8)[flags >> 6]
    for blocks in range(12):
        if at >= file.size:
            return blocks >= 4 and file.size > HEAD_BYTES
        header = file.number(at, 3)
        kind, size = header >> 1 & 3, header >> 3
        at += 3 + (1 if kind == 1 else size)
        if kind == 3 or size > 128 << 10 or not (size or header & 1):
            return False
        if header & 1:
            at += flags & 4
            return at == file.size or file.at(at, 4) == _ZSTD or file.at(at + 1, 3) == b"\x2a\x4d\x18"
    return True


def _is_lz4(file: _File) -> bool:
    end = 6 + (file.head[4] & 8) + 4 * (file.head[4] & 1)
    return xxh32_intdigest(file.head[4:end]) >> 8 & 255 == file.number(end, 1)


def _is_zip(file: _File) -> bool:
    """By its directory at the end, or else by the name of its first member."""
    name = file.head[30 : 30 + file.number(26, 2)]
    return file.at(file.size - 22, 4) == b"PK\x05\x06" or bool(re.fullmatch(rb"([\w ./-]{5,})?", name))


def _is_tar(file: _File) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(file.head[:512], "utf-8", "replace"))
    return False


def _is_arrow_stream(file: _File) -> bool:
    """It starts with a flatbuffer whose table says that it is a schema."""
    table = 8 + file.number(8, 4)
    fields = table - file.number(table, 4, signed=True)
    return (
        8 < fields < 8 + file.number(4, 4) > table
        and file.number(fields, 2) in (10, 12, 14)
        and file.number(table + file.number(fields + 6, 2), 1) == 1
    )


def _is_pickle(file: _File) -> bool:
    """Follows its instructions, and runs none."""
    at, seen = 2, set()
    for _ in range(24):
        opcode = _OPCODES.get(file.at(at, 1))
        if opcode is None or opcode.name in ("STOP", "PROTO"):
            return at == file.size - 1 and file.ends_with(b".")
        seen.add(opcode.name)
        at, size = at + 1, opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            if not (names := re.match(rb"[\w.]+\n[\w.]+\n", file.at(at, 512))):
                return False
            size = names.end()
        elif size < 0:
            size = _LENGTH_BYTES[size] + file.number(at, _LENGTH_BYTES[size])
        at += size
    return len(seen) >= 4


def _is_tfrecord(file: _File) -> bool:
    """The first record's length is followed by its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in file.head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == file.number(8, 4)


def _is_offset_table(file: _File) -> bool:
    """A count of samples, where each starts, and where the last ends."""
    count = file.number(0, 4)
    if not count or file.number(4 + 4 * count, 4) != file.size:
        return False
    starts = [start for (start,) in struct.iter_unpack("<I", file.at(4, 4 * min(count + 1, 1024)))]
    return starts[0] >= 8 + 4 * count and starts == sorted(set(starts))


class _Kind(NamedTuple):
    start: bytes
    """A pattern for the first bytes."""
    problem: str
    confirm: Callable[[_File], bool] | None = None


def _read_with(what: str, reader: str) -> str:
    return f"is {what}. Read it with {reader}, and {_SAVE}"


_TORCH = _read_with("a file from torch.save", "torch.load")
_ARROW = _read_with("an Arrow or Feather table", "pyarrow.feather.read_table")
_PARQUET = _read_with("a Parquet table", "pyarrow.parquet.read_table")
_PICKLE = _read_with("a pickle", "the library that wrote it")
_GZIP = f"is compressed with gzip. {_UNPACK}"
_ZIP = rb"PK\x03\x04[\x00-\x3f]...[\x00\x08\x09\x0c\x0e\x5d]\x00.{16}[^\x00]\x00.."
_KINDS = (
    _Kind(_ZIP + rb"[^\x00]*/data\.pkl", _TORCH),
    _Kind(_ZIP + rb"[^\x00]*\.npy", _read_with("a zip archive from numpy.savez", "numpy.load")),
    _Kind(_ZIP + rb"|PK(\x03\x04|\x05\x06)\x00+\Z", f"is a zip archive. {_UNPACK}", _is_zip),
    _Kind(rb".{257}ustar", f"is a tar archive. {_UNPACK}", _is_tar),
    _Kind(rb"7z\xbc\xaf\x27\x1c\x00[\x02-\x04]", f"is a 7z archive. {_UNPACK}"),
    _Kind(rb"\x1f\x8b\x08", _GZIP, _inflates),
    _Kind(rb"\x1f\x8b\x08\x00+\Z", _GZIP),  # As a download leaves it that has reserved its room.
    _Kind(rb"\x78[\x01\x5e\x9c\xda]", f"is compressed with zlib. {_UNPACK}", _inflates),
    _Kind(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", f"is compressed with zstd. {_UNPACK}", _is_zstd),
    _Kind(rb"\x04\x22\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]", f"is compressed with LZ4. {_UNPACK}", _is_lz4),
    _Kind(rb"BZh[1-9]1AY&SY", f"is compressed with bzip2. {_UNPACK}"),
    _Kind(
        rb"\xfd7zXZ\x00",
        f"is compressed with xz. {_UNPACK}",
        lambda file: zlib.crc32(file.head[6:8]) == file.number(8, 4),
    ),
    _Kind(rb"PAR1\x15[\x00\x04\x06]\x15", _PARQUET),
    _Kind(rb"PAR1", _PARQUET, lambda file: file.ends_with(b"PAR1")),
    _Kind(rb"ARROW1\x00\x00\xff{4}", _ARROW),
    _Kind(rb"ARROW1|FEA1", _ARROW, lambda file: file.ends_with(b"ARROW1") or file.ends_with(b"FEA1")),
    _Kind(rb"\xff{4}", _read_with("an Arrow stream", "pyarrow.ipc.open_stream(path).read_all()"), _is_arrow_stream),
    _Kind(
        rb'.{4}\x00{4}\s*\{\s*".*?(data_offsets|__metadata__)"',
        _read_with("a safetensors file", "safetensors.numpy.load_file"),
    ),
    _Kind(
        rb"(.{512})?\x89HDF\r\n\x1a\n([\x00\x01]\x00{4}|[\x02\x03])[\x04\x08]{2}", _read_with("an HDF5 file", "h5py")
    ),
    _Kind(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", _TORCH),
    _Kind(rb"\x80[\x02-\x05]", _PICKLE, _is_pickle),
    _Kind(rb".{0,64}cnumpy[\w.]*\n_reconstruct\n", _PICKLE),  # The oldest protocols have no opening.
    _Kind(rb".{4}\x00{4}", _read_with("a TFRecord file", "tf.data.TFRecordDataset"), _is_tfrecord),
    _Kind(rb".{3}\x00", _read_with("a shard from LitData or Mosaic Streaming", "that library"), _is_offset_table),
    _Kind(rb"Obj\x01.*?avro\.schema", _read_with("an Avro file", "fastavro")),
    _Kind(rb"ORC", _read_with("an ORC table", "pyarrow.orc"), lambda file: file.at(file.size - 5, 4) == b"\x03ORC"),
    _Kind(rb"SQLite format 3\x00..[\x01\x02]{2}.\x40\x20\x20", _read_with("an SQLite database", "sqlite3")),
    _Kind(rb".{16}\xde\xc0\xef\xbe\x01\x00{3}", _read_with("an LMDB database", "lmdb")),
    _Kind(rb"MMIDIDX\x00\x00.\x00{7}", f"is a Megatron index. {_LEAVE}"),
    _Kind(rb"GGUF[\x01-\x03]\x00{3}..\x00{6}", f"is a model in GGUF. {_LEAVE}"),
    _Kind(rb"\n.\n.<\w+>\x15", f"is a SentencePiece model. {_LEAVE}"),
    _Kind(rb"\x89PNG\r\n\x1a\n.{4}IHDR|\xff\xd8\xff...(JFIF|Exif)\x00", f"is an image. {_LEAVE}"),
    _Kind(rb"%PDF-\d\.\d\s+%", f"is a PDF document. {_LEAVE}"),
)
_STARTS = [re.compile(kind.start, re.DOTALL) for kind in _KINDS]


def _text_in(head: bytes, *, is_named_as_text: bool) -> str:
    """What the file starts with, if it is text."""

    def decoded(encoding: str) -> str:
        """Empty unless it reads as text. Of the bytes of token ids, a tenth or more are control characters."""
        with suppress(UnicodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(head)
            most = len(text) // (25 if is_named_as_text else 100)
            return text if _CONTROLS.subn("", text, most + 1)[1] <= most else ""
        return ""

    if encoding := next((name for mark, name in _WIDE_MARKS.items() if head.startswith(mark)), None):
        text = decoded(encoding)
        is_in_words = len(_SEPARATORS.findall(text)) >= max(3, len(text) / 200)
        return text if is_named_as_text or is_in_words else ""
    if text := (unicode := decoded("utf-8-sig")) or decoded("latin-1"):
        # A few tokens, or a run of neighbouring ids, can be printable by chance.
        is_varied = len(set(head[1::2])) > 2 and (bool(unicode) or len(head) >= 256)
        return text if is_named_as_text or is_varied or re.fullmatch(r"(\d[ ,\n]){128,}\d?", text) else ""
    # Text in little-endian UTF-16 is, byte for byte, what a tokenizer of characters writes. Only its name can tell.
    for encoding in ("utf-16-be", "utf-16-le")[: 1 + is_named_as_text]:
        text = decoded(encoding)
        if 2 * len(text.encode("ascii", "ignore")) > len(text) and len(set(text)) > 2:
            return text
    return ""


def _text_problem(text: str) -> str:
    if text.startswith("version https://git-lfs"):
        return "is a Git LFS pointer. Fetch the data with `git lfs pull`"
    if text.lstrip().lower().startswith(("<!doctype html", "<html", "<?xml")):
        return "is a web page or XML, as a failed download leaves. Fetch the data again"
    what = "JSON or JSON Lines" if re.match(r'\s*(\{\s*["}]|\[\s*[\d"{[])', text) else "CSV or plain text"
    return f"is {what}, not binary tokens. {_LEAVE}, or parse or tokenize it and {_SAVE}"


def other_format(path: Path, stream: BinaryIO) -> str | None:
    """What the file is, if it is recognisably not raw tokens, and the remedy. Worded to follow its path."""
    file = _File(stream)
    for start, (_, problem, confirm) in zip(_STARTS, _KINDS, strict=True):
        if start.match(file.head) and (confirm is None or confirm(file)):
            return problem
    text = _text_in(file.head[:_TEXT_BYTES], is_named_as_text=path.suffix.lower() in _TEXT_SUFFIXES)
    return _text_problem(text) if text else None
