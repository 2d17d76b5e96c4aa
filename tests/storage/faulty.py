"""What the storage tests share."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import textwrap
import traceback
from dataclasses import dataclass
from functools import cache

import torch
from proxy import Proxy
from servers import Server

from waypost import Piece
from waypost.storage import Store
from waypost.storage.locations import open_store

MIB = 1 << 20


@dataclass(frozen=True)
class Faulty:
    server: Server
    proxy: Proxy
    url: str

    def options(self, **changes: object) -> dict[str, object]:
        return self.server.options(self.proxy.url) | changes

    def store(self, **changes: object) -> Store:
        """The run through the proxy."""
        return open_store(self.url, self.options(**changes))

    @property
    def direct(self) -> Store:
        """The run as it really is."""
        return open_store(self.url, self.server.options())


@cache
def noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def put(store: Store, key: str, data: bytes, chunk_bytes: int = MIB) -> None:
    view = memoryview(data)
    store.write(key, (view[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)), len(data))


def get(store: Store, key: str) -> bytes:
    blob = store.open(key)
    try:
        data = bytearray(blob.size)
        assert blob.read_into(0, [memoryview(data)]) == len(data)
        return bytes(data)
    finally:
        blob.close()


def keys_under(store: Store, folder: str = "") -> list[str]:
    listing = store.list(folder.rstrip("/"))
    deeper = (key for name in listing.folders for key in keys_under(store, f"{folder}{name}/"))
    return sorted([*(folder + name for name in listing.files), *deeper])


def damage(store: Store, key: str) -> None:
    """Flip one bit in the first byte of a shard's data."""
    data = bytearray(get(store, key))
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    put(store, key, bytes(data))


def state_at(step: int) -> dict[str, object]:
    return {"weights": torch.arange(64.0) + step, "note": f"step {step}"}


def half(rank: int, step: int, count: int = 4) -> dict[str, Piece]:
    """The state of one of two ranks."""
    tensor = torch.full((count,), 10.0 * step + rank)
    return {"weights": Piece(tensor, offset=(count * rank,), global_shape=(2 * count,))}


def whole_story(error):
    """All that a traceback or an error tracker could show, suppressed contexts included."""
    linked = [whole_story(other) for other in {error.__cause__, error.__context__} if other]
    return "".join([repr(error), *traceback.format_exception_only(error), *linked])


def run_python(code: str, **env: str) -> str:
    """What `code` prints in a new interpreter, which must exit cleanly."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
