"""Files in other formats are refused by name, and raw tokens never are, however they start."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch

from waypost.data import TokenFiles

IDS = np.random.default_rng(0).zipf(1.2, 400_000).clip(max=50_256).astype(np.uint16)
RAW = IDS.tobytes()
LINES = "".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in IDS[:5000].reshape(50, -1))
CSV = "".join(",".join(map(str, row)) + "\r\n" for row in IDS[:5000].reshape(50, -1))
PROSE = "Über die Brücke kam ein Läufer, und er grüßte.\n" * 200


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(stream):
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.bin", RAW)


def tarred(stream):
    with tarfile.open(fileobj=stream, mode="w") as archive:
        (member := tarfile.TarInfo("train.bin")).size = len(RAW)
        archive.addfile(member, io.BytesIO(RAW))


def arrow(kind):
    pa = pytest.importorskip("pyarrow")
    from pyarrow import feather, parquet

    table = pa.table({"input_ids": IDS})
    if kind in ("zstd", "lz4"):
        return pa.compress(RAW, kind, asbytes=True)
    if kind != "stream":
        return written(
            lambda stream: {"feather": feather.write_feather, "parquet": parquet.write_table}[kind](table, stream)
        )
    with pa.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table tokens (id)")
    data = connection.serialize()
    connection.close()
    return data


OTHERS = {
    "an Arrow stream": lambda: arrow("stream"),
    "an Arrow or Feather": lambda: arrow("feather"),
    "a Parquet": lambda: arrow("parquet"),
    "compressed with zstd": lambda: arrow("zstd"),
    "compressed with LZ4": lambda: arrow("lz4"),
    "compressed with gzip": lambda: gzip.compress(RAW, 1),
    "compressed with zlib": lambda: zlib.compress(RAW, 1),
    "compressed with bzip2": lambda: bz2.compress(RAW[:9000]),
    "compressed with xz": lambda: lzma.compress(RAW[:9000]),
    "a safetensors": lambda: safetensors.numpy.save({"input_ids": IDS}),
    "a file from torch.save": lambda: written(lambda stream: torch.save(torch.arange(5000), stream)),
    "a file from torch": lambda: written(lambda s: torch.save([1] * 99, s, _use_new_zipfile_serialization=False)),
    "a zip archive from numpy.savez": lambda: written(lambda stream: np.savez(stream, ids=IDS)),
    "a zip archive. Unpack": lambda: written(zipped),
    "a tar archive": lambda: written(tarred),
    "a pickle": lambda: pickle.dumps(IDS),
    "a pickle.": lambda: pickle.dumps(IDS[:5000].tolist(), 2),
    "an HDF5": lambda: b"\x89HDF\r\n\x1a\n\0\0\0\0\0\x08\x08\0" + RAW,
    "an SQLite": database,
    "a shard from LitData": lambda: struct.pack("<4I", 2, 16, 1016, 16 + len(RAW)) + RAW,
}


def first_tokens(path, dtype="uint16"):
    return TokenFiles(path, seq_len=16, dtype=dtype)[0][0].tolist()


@pytest.mark.parametrize("what", OTHERS)
def test_another_format_is_refused_whatever_its_name_and_also_when_cut_short(tmp_path, what):
    (tmp_path / "a.bin").write_bytes(RAW)
    data = OTHERS[what]()
    for part in (data, data[: len(data) * 9 // 80 * 8])[: 1 if "LitData" in what else 2]:
        (tmp_path / "b.bin").write_bytes(part)
        for paths, dtype in (("*.bin", "uint16"), ("b.bin", "uint32"), ("b.bin", None), ("", "uint16")):
            with pytest.raises(ValueError, match=rf"b\.bin is {what}"):
                first_tokens(tmp_path / paths, dtype)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("text", "what"), [(LINES, "JSON"), (CSV, "CSV"), (PROSE, "CSV or plain text")], ids=range(3))
def test_text_is_refused_in_any_encoding(tmp_path, text, what, encoding):
    path = tmp_path / ("a.txt" if encoding == "utf-16-le" else "a.bin")
    path.write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=f"{path.name} is {what}.*numpy.save"):
        first_tokens(path)


def test_tokens_that_start_like_another_format_are_read(tmp_path):
    starts = (
        b"PK\x03\x04|\x1f\x8b\x08|\x78\x9c|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh9|\x04\x22\x4d\x18|PAR1|ARROW1\0\0|FEA1|ORC"
    )
    starts += b"|\xff\xff\xff\xff|\x89HDF\r\n\x1a\n|\x80\x02|\x80\x04\x95|\x80\x02."
    starts += b'|\x10\0\0\0\0\0\0\0{"|{"input_ids": [|[1, 2'
    starts += b"|\xff\xfe|\xfe\xff|\xef\xbb\xbf|\x93NUMPY|MMIDIDX\0|GGUF|version https://git-lfs|\x88\xd8\x34\x01"
    rests = [IDS[at : at + 2000] for at in range(0, 20_000, 2000)]
    rests += [np.arange(1000, 6000), np.random.default_rng(1).integers(50_257, size=9000)]
    for start in starts.split(b"|"):
        for rest in rests:
            ids = np.concatenate([np.frombuffer(start + b"\0" * (len(start) % 2), "<u2"), rest]).astype("<u2")
            ids.tofile(tmp_path / "a.bin")
            assert first_tokens(tmp_path / "a.bin") == ids[:16].tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_tokens_that_are_characters_or_all_alike_are_read(tmp_path, dtype):
    alike = [[token] * 5000 for token in (0, 640, 0x2020, 0x2000, 0x4141, 50_256, 65_535)]
    for ids in (list(LINES.encode()), list(PROSE.encode()), list(range(0x4141, 0x4161)), *alike):
        np.array(ids, dtype).tofile(tmp_path / "a.bin")
        assert first_tokens(tmp_path / "a.bin", dtype) == ids[:16]


@pytest.mark.parametrize(("stored", "given"), [("uint32", "uint16"), ("int64", "uint16"), ("int64", "uint32")])
def test_ids_that_are_wider_than_dtype_says_are_refused_with_a_remedy_that_works(tmp_path, stored, given):
    (ids := IDS.astype(stored) * 3).tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match=f"holds {stored[-2:]}-bit ids, not {given}"):
        first_tokens(path, given)
    np.save(tmp_path / "a.npy", np.fromfile(path, stored))
    assert first_tokens(tmp_path / "a.npy", given) == ids[:16].tolist()


@pytest.mark.parametrize("dtype", ["<i4", "<i8"])
def test_wide_ids_are_refused_despite_negative_padding(tmp_path, dtype):
    ids = np.random.default_rng(0).integers(0, 50_000, 4000).astype(dtype)
    ids[::7] = -100
    ids.tofile(tmp_path / "ids.bin")
    with pytest.raises(ValueError, match=f"holds {ids.itemsize * 8}-bit ids"):
        TokenFiles(tmp_path / "ids.bin", seq_len=2, dtype="uint16")
