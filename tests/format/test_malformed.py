"""A file with a valid checksum may still lie. Each lie is refused before anything large is allocated."""

import json

import pytest
import torch
import xxhash
from kit import files_under, reseal

import waypost
from waypost.format import sealed


@pytest.fixture
def record(run):
    piece = [waypost.Piece(torch.ones(2), offset=[at], global_shape=[4]) for at in (0, 2)]
    waypost.save(run, {"x": torch.ones(4), "pieces": piece, "v": [1]})
    return next(run.rglob("checkpoint.json"))


def setting(path, value):
    def change(document):
        for name in path[:-1]:
            document = document[name]
        document[path[-1]] = value

    return change


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


LIES = {
    "absolute path": (("files", 0, "path"), "/etc/passwd"),
    "path upwards": (("files", 0, "path"), "../../outside.safetensors"),
    "backslash": (("files", 0, "path"), "..\\x"),
    "huge header": (("files", 0, "header_bytes"), 1 << 40),
    "huge data": (("files", 0, "data_bytes"), 1 << 50),
    "no shards": (("files",), []),
    "huge tensor": (("entries", "x", "shape"), [1 << 40, 1 << 20]),
    "other shape": (("entries", "x", "shape"), [2, 2]),
    "negative shape": (("entries", "x", "shape"), [-1]),
    "too many dimensions": (("entries", "x", "shape"), [1] * 65),
    "unknown dtype": (("entries", "x", "dtype"), "object"),
    "no such rank": (("entries", "x", "rank"), 7),
    "no such part": (("entries", "x", "part"), "elsewhere"),
    "no such layout": (("entries", "pieces", "layout"), 7),
    "bad order": (("entries", "x", "form"), {"order": [5]}),
    "array of objects": (("entries", "x", "form"), {"numpy": '"|O"'}),
    "alias of itself": (("entries", "x"), {"type": "alias", "of": "x"}),
    "endless grid": (("layouts", 0, "split"), [[[0, 1 << 60], [2, 2]]]),
    "too few ranks": (("layouts", 0, "ranks"), [[0, 1, 0]]),
    "overlap": (("layouts", 0), {"type": "boxes", "boxes": [[[0], [2], 0], [[0], [2], 0]]}),
    "tiny blocks": (("block_bytes",), 1),
    "huge world": (("world_size",), 1 << 40),
    "wrong type": (("entries",), []),
    "deep value": (("entries", "v", "json"), nested(300)),
    "unknown value": (("entries", "v", "json"), {"type": "pickle", "value": "x"}),
    "value without content": (("entries", "v", "json"), {"type": "tuple"}),
    "bad scalar": (("entries", "v", "json"), {"type": "int", "value": []}),
    "entry of itself": (("entries", "v", "json"), {"type": "entry"}),
    "not a torch constant": (("entries", "v", "json"), {"type": "torch_constant", "value": "load"}),
}


@pytest.mark.parametrize(("path", "value"), LIES.values(), ids=LIES)
def test_a_record_that_lies_is_refused(run, record, path, value):
    reseal(record, setting(path, value))
    with pytest.raises(waypost.CorruptError, match="malformed"):
        waypost.load(run, {"x": None, "pieces": None, "v": None})


@pytest.mark.parametrize(
    "text", ['{"version":1,"requires":[],"x":' + "[" * 100_000, '{"version":1', '{"a":"\\ud800"}'], ids=len
)
def test_a_record_that_is_no_json_is_refused(run, record, text):
    reseal(record, text=text)
    with pytest.raises(waypost.CorruptError, match="malformed"):
        waypost.load(run, {"x": None})


def test_a_record_past_the_size_limit_is_refused(run, record):
    with record.open("ab") as file:
        file.truncate(sealed.MAX_BYTES * 1000)
    with pytest.raises(waypost.CorruptError, match="past the limit"):
        waypost.load(run, {"x": None})


@pytest.mark.parametrize("change", [setting(["version"], 2), setting(["requires"], ["zstd"]), setting(["hash"], "md9")])
def test_a_newer_format_raises_rather_than_falls_back(run, record, change):
    waypost.save(run, {"x": torch.ones(4)}, step=1)
    reseal(next(run.glob("step_*1-*/checkpoint.json")), change)
    with pytest.raises(waypost.CheckpointError, match="newer Waypost") as refusal:
        waypost.load(run, {"x": None})
    assert type(refusal.value) is waypost.CheckpointError


def test_a_class_that_a_checkpoint_names_is_not_imported_or_called(run, record):
    for name in ("antigravity:Flying", "subprocess:Popen"):
        reseal(record, setting(("entries", "v", "json"), {"type": "dataclass", "value": {}, "of": name}))
        with pytest.raises(waypost.MismatchError, match="has not defined"):
            waypost.load(run, {"v": None})


HEADERS = {
    "outside": lambda header: header.replace(b"[0,16]", b"[90,106]"),
    "backwards": lambda header: header.replace(b"[0,16]", b"[16,0]"),
    "no json": lambda header: b"{{",
    "deep": lambda header: b'{"a":{"b":' + b"[" * 50_000,
}


@pytest.mark.parametrize("change", HEADERS.values(), ids=HEADERS)
def test_a_shard_header_that_lies_is_refused(run, record, change):
    shard, (file,) = next(run.rglob("*.safetensors")), json.loads(record.read_bytes())["files"]
    data = shard.read_bytes()
    text = change(data[8 : file["header_bytes"]])
    header, rest = len(text).to_bytes(8, "little") + text, data[file["header_bytes"] :]
    shard.write_bytes(header + rest)
    digest = xxhash.xxh3_128_hexdigest(header + rest[file["data_bytes"] :])
    reseal(record, lambda r: r["files"][0].update(hash=digest, header_bytes=len(header), size=len(header + rest)))
    with pytest.raises(waypost.CorruptError, match=r"safetensors is malformed"):
        waypost.load(run, {"x": None})


def test_an_intent_cannot_have_foreign_files_deleted(run, record):
    (run.parent / "outside.txt").write_text("mine")
    (run / "inside.txt").write_text("mine")
    names = ["../outside.txt", "inside.txt", "attempts/0001.json", f"{record.parent.name}/../inside.txt"]
    reseal(record.with_name("intent.json"), lambda intent: intent["files"].extend(names))
    record.unlink()
    waypost.save(run, {"x": 1}, step=1)
    assert not record.parent.exists()
    assert {"outside.txt", "run/inside.txt", "run/attempts/0001.json"} <= files_under(run.parent).keys()
