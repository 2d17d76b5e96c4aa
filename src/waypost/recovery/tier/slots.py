"""A slot: staging memory that is a rank's shards themselves, mapped from the tier, so that it outlives the process."""

from __future__ import annotations

import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from waypost.device import Device, Pin
from waypost.format.hashing import BlockHasher
from waypost.format.record import CONFIG_NAME, DEFAULT_PART, RECORD_NAME, File
from waypost.format.shard_writer import BLOCK_BYTES, METADATA, file_hash, lay_out, table_entry, value_contents
from waypost.recovery.status import replace_file
from waypost.recovery.tier.notes import DUE_NAME
from waypost.run.names import Folder, shard_name
from waypost.saving.hash_helper import HashHelper
from waypost.saving.payload import Payload, StagedBytes
from waypost.saving.plan import SavePlan, Stretch, content_of
from waypost.saving.targets import Targets
from waypost.storage.files import allocate

_ENTRY_BYTES = 128  # What an entry of a header takes at most, besides its name and its shape.


class _Shard:
    """One part's file. Its header has room to spare, so that the tensors stay where they are as the values change."""

    def __init__(self, folder: str) -> None:
        while True:
            self.path = os.path.join(folder, secrets.token_hex(8))
            self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            self.close = weakref.finalize(self, _discard, self.fd, self.path, os.getpid())
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            if os.fstat(self.fd).st_nlink:  # Before it was locked, another rank may have taken it for a dead one's.
                break
            self.close()
        self.pin: Pin | None = None

    def unpin(self) -> None:
        pin, self.pin = self.pin, None
        if pin:
            pin.release()

    def lay_out(self, plan: SavePlan, part: str, items: list[int]) -> list[int]:
        """Make the file fit `items`, and return where each lies in it."""
        self.stretches = [Stretch(item, 0, plan.items[item].size_bytes) for item in items]
        held = [plan.items[item] for item in items]
        entries, self._tensor_bytes = lay_out(content_of(item.key, item.spec, item.box) for item in held)
        manifest, by_item = plan.manifest, dict(zip(items, entries.values(), strict=True))
        self._tied = {
            key: {
                content_of(key, plan.items[item].spec, plan.items[item].box).name: by_item[item]
                for item, _, _ in plan.stretches(key)
                if item in by_item
            }
            for key in manifest.aliases
        }
        opening = msgspec.json.encode({**METADATA, **entries})[:-1] + b","
        names = manifest.values if part == DEFAULT_PART else []
        spare = len(msgspec.json.encode([self._tied, names])) + _ENTRY_BYTES * (len(names) + 1)
        self._opened, size = 8 + len(opening), 8 + len(opening) + spare
        self._header_bytes = size + -size % mmap.PAGESIZE
        size = self._header_bytes + self._tensor_bytes
        self.unpin()
        os.ftruncate(self.fd, size)
        allocate(self.fd, 0, size)  # A touch would answer a shortage with SIGBUS.
        self.map = mmap.mmap(self.fd, size, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.map[: self._opened] = (self._header_bytes - 8).to_bytes(8, "little") + opening
        return [self._header_bytes + entry.data_offsets[0] for entry in entries.values()]

    def seal(self, staged: StagedBytes, values: Mapping[str, bytes], tied: Container[str]) -> tuple[int, int, int, str]:
        """Add all but the tensors, and return the last fields of its `File`."""
        entries, data_bytes = lay_out(value_contents(values), self._tensor_bytes)
        for key, names in self._tied.items():
            entries |= names if key in tied else {}
        closing = msgspec.json.encode(entries | table_entry(data_bytes))[1:]
        self.map[self._opened : self._header_bytes] = closing.ljust(self._header_bytes - self._opened)
        hasher, texts = BlockHasher(BLOCK_BYTES), b"".join(values.values())
        with staged.hashing(self.stretches) as hashed:
            hasher.update(memoryview(self.map)[self._header_bytes + hashed.size_bytes :])
            hasher.update(memoryview(texts))
            table = hashed.table() + hasher.table()
        with open(self.fd, "wb", closefd=False) as file:
            file.seek(len(self.map))
            file.writelines([texts, table])
            size = file.truncate()
        return size, self._header_bytes, data_bytes, file_hash(self.map[: self._header_bytes], table)


def _discard(fd: int, path: str, owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError):
            os.unlink(path)
    os.close(fd)


class Slot:
    """Its files keep their names. A snapshot's folder links to them for as long as they hold that snapshot."""

    def __init__(self, folder: str) -> None:
        self._folder, self._helper = folder, HashHelper()
        self._shards: dict[str, _Shard] = {}
        self._plan: SavePlan | None = None
        self._targets: Targets | None = None
        self._links: list[Path] = []
        self.folder: Folder | None = None
        self.payload: Payload | None = None
        """These two say what it holds, once that is sealed."""
        self.is_dispensable = False

    @property
    def size_bytes(self) -> int:
        return self._plan.size_bytes if self._plan else 0

    def fits(self, plan: SavePlan) -> bool:
        return plan is self._plan

    def fit(self, plan: SavePlan) -> None:
        """Raises `OSError` if there is no room. It must be empty."""
        self._plan = self._targets = None
        parts: dict[str, list[int]] = {DEFAULT_PART: []}
        for position, item in enumerate(plan.items):
            parts.setdefault(item.spec.part, []).append(position)
        for part in self._shards.keys() - parts.keys():
            self._close(self._shards.pop(part))
        os.makedirs(self._folder, 0o700, exist_ok=True)
        places: dict[int, tuple[int, int]] = {}
        for part, items in parts.items():
            if part not in self._shards:
                self._shards[part] = _Shard(self._folder)
            offsets = (shard := self._shards[part]).lay_out(plan, part, items)
            places |= {item: (shard.fd, offset) for item, offset in zip(items, offsets, strict=True)}
        self._places, self._plan = [places[item] for item in range(len(plan.items))], plan

    def ready(self, plan: SavePlan, sources: Sequence[torch.Tensor]) -> Targets:
        if self._targets is None:
            maps = {shard.fd: shard.map for shard in self._shards.values()}
            for device in Device.holding(sources)[:1] if plan.has_accelerator else ():
                self._pin(device, {item.spec.part for item in plan.items if item.spec.form.accelerator})
            self._targets = Targets(plan, sources, StagedBytes(maps, self._places, self._helper, None))
        return self._targets

    def _pin(self, device: Device, parts: set[str]) -> None:
        for shard in map(self._shards.__getitem__, parts):
            shard.pin = shard.pin or Pin(device, shard.map)
            if shard.pin.has_failed:
                return

    def seal(self, payload: Payload, rank: int, ranks: int, tied: Container[str]) -> list[File]:
        """`tied` are the keys that need names of their own though they are another key's memory here."""
        assert self._targets is not None
        return [
            File(
                shard_name(part, rank, ranks),
                part,
                rank,
                *shard.seal(self._targets.staged, payload.values if part == DEFAULT_PART else {}, tied),
            )
            for part, shard in self._shards.items()
        ]

    def publish(self, path: Path, files: Sequence[File], name: str, note: bytes) -> None:
        """Into the folder at `path`. The note comes last, and whole."""
        path.parent.mkdir(0o700, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        names = (name, RECORD_NAME, CONFIG_NAME, DUE_NAME, *(file.path for file in files))
        self._links = [path / each for each in names]
        for file in files:
            os.link(self._shards[file.part].path, path / file.path)
        replace_file(path / name, note)

    def empty(self) -> None:
        self.folder = self.payload = None
        for path in self._links:
            path.unlink(missing_ok=True)
        if self._links:
            with suppress(OSError):  # The node's last rank succeeds.
                self._links[0].parent.rmdir()
        self._links = []

    def close(self) -> None:
        """A snapshot that it holds stays in its folder."""
        self._plan = self._targets = self.payload = None
        self._helper.close()
        while self._shards:
            self._close(self._shards.popitem()[1])

    @staticmethod
    def _close(shard: _Shard) -> None:
        shard.unpin()
        if os.fstat(shard.fd).st_nlink <= 1 and os.path.exists(shard.path):
            os.ftruncate(shard.fd, 0)  # A loader's forks have it open too, and would keep its pages.
        shard.close()
