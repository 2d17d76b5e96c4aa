"""One rank's side of a save, from its snapshot to the commit."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from waypost.catalog.attempts import Attempt, read_attempt
from waypost.catalog.names import Folder, attempt_key, shard_name
from waypost.cluster.channel import Operation
from waypost.engine.coordinator import Begin, Contents, Coordinator, Description, Hello, Past, Receipt, shard_key
from waypost.engine.hashes import NO_DIGEST, Digests, abridge, digest_keys
from waypost.engine.plan import Orders
from waypost.engine.share import Share
from waypost.engine.stage import Snapshot
from waypost.errors import CheckpointError, StorageError
from waypost.format.keys import VALUE_SUFFIX
from waypost.format.layout import in_runs
from waypost.format.record import DEFAULT_PART, File
from waypost.format.shard_writer import Content, write_shard
from waypost.parallel import each
from waypost.storage.base import Store

_VISIBLE_WITHIN_S = 5.0


@dataclass(kw_only=True)
class Cargo:
    """All that a rank saves at one step. It shares nothing with the live state but what `snapshot` does."""

    step: int
    share: Share
    snapshot: Snapshot
    values: dict[str, bytes]
    metrics: dict[str, Any]
    epoch: int | None
    prefix: str | None
    healthy: bool = True
    stall_seconds: float = 0.0
    past: Past = Past()  # noqa: RUF009


class RankWriter:
    def __init__(self, store: Store, coordinator: Coordinator) -> None:
        self.store, self._coordinator = store, coordinator
        self._seen_token: str | None = None

    def write(self, operation: Operation, cargo: Cargo) -> tuple[Folder, int]:
        """Carry out the save with the other ranks. Returns its folder and size once it is committed."""
        started: list[str] = []
        commit_round = None
        try:
            with operation:
                folder, orders = self._plan(operation, cargo)
                self._prepare(operation, cargo, orders)
                commit_round = operation.round
                receipt = self._write_shards(operation, cargo, folder, orders, started)
                if cargo.snapshot.overlap:
                    cargo.snapshot.overlap.confirm()
                size = operation.agree(receipt, self._coordinator.commit, types=(Receipt, int))
                self._conclude(operation, cargo, folder)
                return folder, size
        except BaseException:
            # Give the space back, which a full disk needs, but only if there is certainly no record.
            if operation.failure and operation.failure.skipped_round == commit_round:
                with suppress(CheckpointError):
                    for key in started:
                        self.store.delete(key)
            raise

    def _plan(self, operation: Operation, cargo: Cargo) -> tuple[Folder, Orders]:
        share, coordinator = cargo.share, self._coordinator
        begin = operation.agree(
            Hello(share.outline_digest, share.personal_digest),
            lambda hellos: coordinator.begin(cargo.step, hellos),
            types=(Hello, Begin),
        )
        self._begun(operation, begin.attempt)
        compared = begin.compared
        if compared is None:
            description = Description(share.outline if operation.rank in begin.describers else b"", share.personal)
            compared = operation.agree(description, coordinator.learn, types=(Description, list[str]))
        whole = sent = Digests(_digests(cargo, compared))
        if operation.rank not in begin.describers:
            sent = abridge(whole.listed, share.manifest, compared, begin.suspects)
        orders: Orders | None = None
        while orders is None:  # A second time, and in full, if ranks differ where that was not expected.
            orders = operation.agree(
                Contents(sent, cargo.prefix, cargo.metrics, cargo.epoch, cargo.healthy, cargo.stall_seconds),
                lambda contents: coordinator.order(contents, cargo.values, cargo.past),
                types=(Contents, Orders | None),
            )
            sent = whole
        return Folder(cargo.step, begin.attempt.attempt), orders

    def _begun(self, operation: Operation, attempt: Attempt) -> None:
        if operation.rank and self._seen_token != attempt.token:
            await_claim(self.store, attempt.attempt, attempt.token)
            self._seen_token = attempt.token

    def _prepare(self, operation: Operation, cargo: Cargo, orders: Orders) -> None:
        """For rounds of a subclass, before the shards are written."""

    def _conclude(self, operation: Operation, cargo: Cargo, folder: Folder) -> None:
        """For rounds of a subclass, after the first rank's commit."""

    def tidy(self, operation: Operation) -> None:
        """For a subclass, on every rank, after a save that went well."""

    def _write_shards(
        self, operation: Operation, cargo: Cargo, folder: Folder, orders: Orders, started: list[str]
    ) -> Receipt:
        rank = operation.rank
        parts = cargo.share.to_write(orders, rank)
        values = {key: text for key, text in cargo.values.items() if in_runs(rank, orders.writers.get(key, ()))}
        if values:
            parts.setdefault(DEFAULT_PART, [])

        def write(part: str) -> File:
            texts = values if part == DEFAULT_PART else {}
            contents = [content for content, _ in parts[part]]
            contents += [Content(key + VALUE_SUFFIX, "uint8", (len(t),), len(t)) for key, t in texts.items()]
            tensors = cargo.snapshot.bytes_of(stretch for _, stretch in parts[part])
            name = shard_name(part, rank, operation.size)
            key = shard_key(folder, name, cargo.prefix)
            started.append(key)
            data = itertools.chain(tensors, map(memoryview, texts.values()))
            written = write_shard(self.store, key, contents, data, cargo.snapshot.chunk_bytes)
            spread = cargo.prefix is not None
            return File(key if spread else name, part, rank, *written, spread=spread)

        files = each(write, sorted(parts), threads=min(3, self.store.hints.parallel))
        return Receipt(files, sum(content.size_bytes for pieces in parts.values() for content, _ in pieces))


def await_claim(store: Store, number: int, token: str) -> None:
    """Shards written to a disk that only looks like the first rank's would be lost without a word."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_S
    while (claim := read_attempt(store, number)) is None or claim.token != token:
        if time.monotonic() > deadline:
            raise StorageError(
                f"{store.url} is not shared with rank 0, whose {attempt_key(number)} is not there. "
                "Give all ranks one location, on a shared filesystem or in a bucket, or use waypost.Local."
            )
        time.sleep(0.1)


def _digests(cargo: Cargo, compared: Sequence[str]) -> bytes:
    digests = []
    for key in digest_keys(cargo.share.manifest, compared):
        if key in cargo.values:
            digests.append(xxhash.xxh3_128_digest(cargo.values[key]))
        elif stretches := cargo.share.stretches(key):
            digest = xxhash.xxh3_128()
            for buffer in cargo.snapshot.bytes_of(stretches):
                digest.update(buffer)
            digests.append(digest.digest())
        else:
            digests.append(NO_DIGEST)
    return b"".join(digests)
