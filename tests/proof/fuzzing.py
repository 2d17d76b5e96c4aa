"""What the fuzzers feed, and how they change it. A target returns, or raises one of Waypost's own errors.

Checksums would stop nearly every input at the door, so each target seals its input first, as a forger would.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import json
import pathlib
import random
import shutil
import struct
import uuid
import warnings
import zoneinfo

import numpy as np
import safetensors.torch
import torch
import xxhash
from kit import Box, mlp, train

import waypost
from waypost import tools
from waypost.format import sealed
from waypost.format.values import Tree
from waypost.state.small_values import SmallDecoder, SmallEncoder

Point = collections.namedtuple("Point", ["x", "y"])
Colour = enum.Enum("Colour", ["RED", "BLUE"], module=__name__)
Flags = enum.Flag("Flags", ["A", "B"], module=__name__)


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


VALUES = [
    *(1 << 70, float("nan"), 1j, "\ud800", b"ab", bytearray(b"c"), range(3), slice(1, None)),
    *(fractions.Fraction(1, 3), decimal.Decimal("1.5"), uuid.UUID(int=1), pathlib.Path("a")),
    *(datetime.date(2020, 1, 1), datetime.time(1, tzinfo=zoneinfo.ZoneInfo("UTC")), datetime.timedelta(1)),
    *((1, [2]), {1, 2}, frozenset({(1,)}), {1: "a", (2,): None}, collections.deque([1], 3), collections.Counter("ab")),
    *(collections.defaultdict(list, a=[]), Point(1, 2), Colour.RED, Flags.A | Flags.B, Settings(0.1)),
    *(torch.float16, torch.device("cpu"), torch.Size([2]), np.float32(1), np.dtype([("a", "<i2", (2,))])),
]
_NUMBERS = [0, 1, 2, 3, 4, 8, -1, 255, 1 << 20, 1 << 31, 1 << 40, (1 << 63) - 1, 1 << 63, 1 << 70, 0.5]
_WORDS = ["", "x", "entry", "object", "module", "optimizer", "generator", "subclass", "sparse", "boxed", "a/b", "\0"]
_WORDS += ["type", "value", "of", "rank", "layout", "form", "json", "float8_e4m3fn", "bool", "F8_E4M3", "BOOL", "C64"]
_ODDITIES = [None, True, [], {}, [[]], {"type": "entry"}, [0, 1 << 62, 1 << 62], {"type": "alias", "of": "x"}]


def _places(node, found):
    for name in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        found.append((node, name))
        _places(node[name], found)
    return found


def mutate_json(data, rng):
    """`data` with a few nodes replaced, dropped, renamed or doubled; None if it is not JSON."""
    try:
        root = [json.loads(data)]
        for _ in range(rng.choice([1, 1, 2, 4])):
            places = _places(root, [])
            (node, name), (other, other_name) = rng.choice(places), rng.choice(places)
            borrowed, roll = json.loads(json.dumps(other[other_name])), rng.random()
            alike = [each[at] for each, at in places if at == name and isinstance(at, str)]
            if roll < 0.3 and type(node[name]) in (int, str):
                node[name] = rng.choice(_NUMBERS if type(node[name]) is int else _WORDS)
            elif roll < 0.5 and alike:
                node[name] = json.loads(json.dumps(rng.choice(alike)))
            elif roll < 0.65 or node is root:
                node[name] = borrowed
            elif roll < 0.8:
                node[name] = json.loads(json.dumps(rng.choice(rng.choice([_NUMBERS, _WORDS, _ODDITIES]))))
            elif roll < 0.9:
                del node[name]
            elif isinstance(node, list):
                node.append(json.loads(json.dumps(node[name])))
            else:
                node[rng.choice([str(other_name), rng.choice(_WORDS)])] = borrowed
        return json.dumps(root[0], separators=(",", ":")).encode()
    except (ValueError, RecursionError):
        return None


def mutate_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([16, 128, 1 << 20])) + 1)
    return data[:at] + rng.choice([rng.randbytes(rng.randrange(4)), b"9" * 20, b"-1", b",0"]) + data[at + 1 :]


def _seal(text):
    body = text[1:]
    return b'{"checksum":"%s",' % xxhash.xxh3_128_hexdigest(body).encode() + body


def _unsealed(path):
    document = json.loads(path.read_bytes())
    del document["checksum"]
    return document


def _state():
    model, tied = mlp(width=2), torch.ones(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    corners = [((0, 0), (1, 2)), ((1, 0), (1, 1)), ((1, 1), (1, 1))]
    return {
        "model": model,
        "optim": optimizer,
        "object": Box({"t": torch.ones(2), "n": 1}),
        "x": tied,
        "tied": tied,
        "turned": torch.ones(3, 2).t(),
        "empty": torch.ones(0, 3),
        "array": np.zeros(2, dtype=">i4"),
        "sparse": torch.eye(2).to_sparse(),
        "grid": [waypost.Piece(torch.ones(2), offset=[at], global_shape=[4]) for at in (0, 2)],
        "boxes": [waypost.Piece(torch.ones(size), offset=at, global_shape=[2, 2]) for at, size in corners],
        "mine": waypost.PerRank([1], key="a"),
        "rng": np.random.default_rng(0),
        "plain": {"a": (1, torch.ones(1)), "b": Point(1, 2)},
        "long": "v" * 70_000,
    }


class Target:
    refusals = (waypost.CheckpointError,)

    def run(self, data):
        """Returns whether `data` was accepted."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self.feed(data)
        except self.refusals:
            return False
        return True


class Record(Target):
    def __init__(self, folder):
        self.location = folder / "run"
        waypost.save(self.location, _state(), metrics={"loss": 1.0})
        self.path = next(self.location.rglob("checkpoint.json"))
        document = _unsealed(self.path)
        varied = _unsealed(self.path) | {"world_size": 2}
        for key in ("x", "object", "rng", "optim/param_groups", "mine"):
            copies = [{"ranks": [[rank, 1, 0]], "entry": document["entries"][key]} for rank in (0, 1)]
            varied["entries"][key] = {"type": "varied", "copies": copies}
        self.seeds = [json.dumps(each).encode() for each in (document, varied)]

    def feed(self, data):
        self.path.write_bytes(_seal(data))
        self.read()

    def read(self):
        refusals = []
        (checkpoint,) = waypost.checkpoints(self.location)
        for read in (
            lambda: (checkpoint.metrics, checkpoint.config, checkpoint.verify()),
            lambda: [checkpoint.read(item) for item in {key.partition("/")[0] for key in checkpoint.keys()}],  # noqa: SIM118
            lambda: waypost.load(checkpoint, _state()),
        ):
            try:
                read()
            except self.refusals as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]


class Header(Record):
    def __init__(self, folder):
        super().__init__(folder)
        self.document = _unsealed(self.path)
        self.file = next(file for file in self.document["files"] if file["part"] == "state")
        self.shard = self.path.with_name(self.file["path"])
        whole = self.shard.read_bytes()
        self.seeds, self.rest = [whole[8 : self.file["header_bytes"]]], whole[self.file["header_bytes"] :]

    def feed(self, data):
        header = len(data).to_bytes(8, "little") + data
        self.shard.write_bytes(header + self.rest)
        digest = xxhash.xxh3_128_hexdigest(header + self.rest[self.file["data_bytes"] :])
        self.file.update(hash=digest, header_bytes=len(header), size=len(header) + len(self.rest))
        super().feed(json.dumps(self.document).encode())


class Values(Target):
    def __init__(self, folder):
        self.seeds = [json.dumps(SmallEncoder().encode(VALUES[at::5], "v")).encode() for at in range(5)]

    def feed(self, data):
        SmallDecoder().decode(sealed.parse(data, Tree, "input"), "v")


class Llmq(Target):
    """The input is a JSON object with the description and each shard's header."""

    def __init__(self, folder):
        self.source, self.location = folder / "llmq", folder / "imported"
        self.source.mkdir()
        run = {"step": 3, "rng": [1, 2], "past_losses.values": [0.5]}
        parts = {"json": {"version": 20260120, "distributed": {"world": 2}, "data-loader": {"seed": 1}, "run": run}}
        self.bodies = {}
        for kind, tensor in {
            "weights": torch.ones(2, 64, dtype=torch.bfloat16),
            "adam.m": torch.ones(2, 64).to(torch.float8_e4m3fn),
            "adam.m.scales": torch.ones(1),
            "adam.v": torch.ones(2, 64),
        }.items():
            whole = safetensors.torch.save({"w": tensor})
            end = 8 + int.from_bytes(whole[:8], "little")
            parts[kind], self.bodies[kind] = json.loads(whole[8:end]), whole[end:]
        empty = {kind: {"w": {**parts[kind]["w"], "shape": [0, 4], "data_offsets": [0, 0]}} for kind in self.bodies}
        self.seeds = [json.dumps(each).encode() for each in (parts, parts | empty)]

    def feed(self, data):
        try:
            parts = json.loads(data)
            texts = {name: json.dumps(parts[name]).encode() for name in ("json", *self.bodies)}
        except (ValueError, LookupError, TypeError, RecursionError):
            texts = dict.fromkeys(("json", *self.bodies), data)
        (self.source / "checkpoint.json").write_bytes(texts["json"])
        for kind, body in self.bodies.items():
            for rank in (0, 1):
                path = self.source / f"{kind}.shard_00{rank}_of_002.safetensors"
                path.write_bytes(len(texts[kind]).to_bytes(8, "little") + texts[kind] + body)
        shutil.rmtree(self.location, ignore_errors=True)
        imported = tools.import_checkpoint(self.source, self.location)
        try:
            (checkpoint,) = waypost.checkpoints(self.location)
            for item in imported.items:
                checkpoint.read(item)
        except Exception as error:
            raise AssertionError("What was imported does not load.") from error


class Tokens(Target):
    def __init__(self, folder):
        self.path = folder / "tokens.bin"
        npy = io.BytesIO()
        np.save(npy, np.arange(20, dtype=np.uint16))
        self.seeds = [npy.getvalue(), struct.pack("<3i", 20240520, 1, 20).ljust(1024 + 40, b"\0"), bytes(range(40))]

    def feed(self, data):
        self.path.write_bytes(data)
        try:
            files = waypost.data.TokenFiles(self.path, seq_len=4, dtype="uint16")
        except ValueError as error:
            # A bad file is a bad argument. Waypost's own error names it; NumPy's would not.
            if str(self.path) in str(error):
                raise waypost.CorruptError from error
            raise
        assert all(len(files[index][0]) == 4 for index in (0, -1))


TARGETS = {"record": Record, "header": Header, "values": Values, "llmq": Llmq, "tokens": Tokens}


def mutate(data, seed, blindly=mutate_bytes):
    rng = random.Random(seed)
    return (rng.random() < 0.85 and mutate_json(data, rng)) or blindly(data, rng)
