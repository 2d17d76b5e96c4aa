"""Small models, comparisons and damage that many tests share."""

import dataclasses
import json
import struct
from collections import deque
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import nn

from waypost.storage import register_store
from waypost.storage.local import LocalStore


def mlp(seed=0, width=7, dropout=0.0):
    """Its sizes divide evenly among no number of ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.Dropout(dropout), nn.ReLU(), nn.Linear(width, 1))


def train(model, optimizer, steps=1, seed=None, inputs=5):
    for step in range(steps):
        generator = None if seed is None else torch.Generator().manual_seed(seed + step)
        batch = torch.randn(4, inputs, generator=generator).to(next(model.parameters()).dtype)

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def whole(value):
    """A copy of `value` with every DTensor gathered. Call on every rank."""
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if isinstance(value, dict):
        return {name: whole(child) for name, child in value.items()}
    return type(value)(map(whole, value)) if type(value) in (list, tuple) else value


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(plain.element_size())
    return (plain.view(as_integers) if as_integers else plain).contiguous().numpy().tobytes()


def assert_same(got, expected, path="value"):
    """Equal in type, order and every bit."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (expected.dtype, expected.shape, expected.layout), path
        if expected.layout is not torch.strided:
            got, expected = got.to_dense(), expected.to_dense()
        assert bits(got) == bits(expected), f"{path}: {got} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    elif isinstance(expected, dict):
        assert_same(list(got), list(expected), f"keys of {path}")
        for (name, child), other in zip(expected.items(), got.values(), strict=True):
            assert_same(other, child, f"{path}/{name}")
    elif isinstance(expected, list | tuple | deque):
        assert len(got) == len(expected), path
        for index, (one, other) in enumerate(zip(got, expected, strict=True)):
            assert_same(one, other, f"{path}/{index}")
    elif dataclasses.is_dataclass(expected):
        assert_same(*([getattr(each, f.name) for f in dataclasses.fields(each)] for each in (got, expected)), path)
    elif isinstance(expected, float):
        assert struct.pack("d", got) == struct.pack("d", expected), f"{path}: {got} is not {expected}"
    else:
        assert got == expected, f"{path}: {got!r} is not {expected!r}"


def caught(function, *args, **options):
    """The name and text of what `function` raises, in a form that can leave a rank."""
    try:
        function(*args, **options)
    except Exception as error:
        return type(error).__name__, str(error)
    return None, "nothing was raised"


class Box:
    """An object with a state."""

    def __init__(self, state=None):
        self.state, self.loads = state, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


def files_under(folder, *, with_journal=False):
    """A journal is written by the clock, so it is left out unless the test is about it."""
    paths = [p for p in sorted(Path(folder).rglob("*")) if p.is_file() and (with_journal or p.parent.name != "journal")]
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths}


def flip(path, at=None):
    """Flip one bit; by default in the first byte of a shard's data."""
    data = bytearray(Path(path).read_bytes())
    data[8 + int.from_bytes(data[:8], "little") if at is None else at] ^= 1
    Path(path).write_bytes(data)


def reseal(path, change=None, text=None):
    """Rewrite a sealed file with a valid checksum, after `change` has edited its JSON or with the body `text`."""
    if text is None:
        document = json.loads(Path(path).read_bytes())
        del document["checksum"]
        change(document)
        text = json.dumps(document)
    body = text.encode()[1:]
    Path(path).write_bytes(b'{"checksum":"%s",' % xxhash.xxh3_128_hexdigest(body).encode() + body)


class ScriptedStore(LocalStore):
    """A folder that calls `script(operation, key)` before each operation, which may raise, wait or kill.

    The journal's operations come by the clock, so the script hears of them only if it asks.
    """

    def __init__(self, url, script, with_journal=False):
        super().__init__(url.partition("://")[2], url=url)
        self._script, self._with_journal = script, with_journal

    def _scripted(name):
        def operation(self, key, *args):
            if self._with_journal or not key.startswith("journal"):
                self._script(name, key)
            return getattr(LocalStore, name)(self, key, *args)

        return operation

    write, create, replace, read, open, list, delete, remove_folder = map(
        _scripted, ["write", "create", "replace", "read", "open", "list", "delete", "remove_folder"]
    )


def scripted(folder, script, *, with_journal=False):
    """A location for `folder` whose operations go through `script` first."""
    register_store("scripted", lambda url: ScriptedStore(url, script, with_journal))
    return f"scripted://{folder}"


MOST_READS = 50
"""Of one save, resume, load or pin, however long the run is."""


def counting_reads(folder):
    """A location for `folder`, and the list of the files that are read there. Listings do not count."""
    reads = []
    return scripted(folder, lambda operation, key: operation in ("read", "open") and reads.append(key)), reads
