"""One rank's side of a save, from its snapshot to the commit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from waypost.catalog.attempts import Attempt
from waypost.catalog.names import Folder, shard_name
from waypost.catalog.stored import Stored
from waypost.cluster.channel import Operation
from waypost.engine.coordinator import Begin, Contents, Coordinator, Description, Hello, Past, Receipt, shard_key
from waypost.engine.destination import Destination
from waypost.engine.hashes import NO_DIGEST, Digests, abridge, digest_keys
from waypost.engine.plan import Orders
from waypost.engine.share import Share, Stretch
from waypost.engine.stage import Snapshot
from waypost.errors import CheckpointError
from waypost.format import finite
from waypost.format.keys import VALUE_SUFFIX
from waypost.format.layout import in_runs
from waypost.format.record import DEFAULT_PART, File
from waypost.format.shard_writer import Content, write_shard
from waypost.parallel import each
from waypost.storage.base import Store


@dataclass(kw_only=True)
class Cargo:
    """All that a rank saves at one step. It shares nothing with the live state but what `snapshot` does."""

    step: int
    share: Share
    snapshot: Snapshot
    values: dict[str, bytes]
    metrics: dict[str, Any]
    epoch: int | None
    is_durable: bool = True
    """False for a save that is due in the local tier only."""
    counts_nonfinite: bool = False
    healthy: bool = True
    stall_seconds: float = 0.0
    past: Past = Past()  # noqa: RUF009


class Committed(NamedTuple):
    stored: Stored
    size_bytes: int


def write(
    operation: Operation,
    cargo: Cargo,
    destination: Destination,
    coordinator: Coordinator,
    on_claim: Callable[[Attempt], None],
) -> Committed:
    """Carry out the save with the other ranks: plan, write the shards, and commit."""
    started: list[str] = []
    commit_round = None
    try:
        with operation:
            prefix = destination.join(operation.rank)
            attempt, orders = _plan(operation, cargo, prefix, destination, coordinator, on_claim)
            folder = Folder(cargo.step, attempt.attempt)
            store = destination.open(operation, attempt, cargo, orders)
            commit_round = operation.round
            receipt = _write_shards(operation, store, cargo, prefix, folder, orders, started)
            if cargo.snapshot.overlap:
                cargo.snapshot.overlap.confirm()
            return Committed(*destination.commit(operation, folder, receipt, coordinator.record))
    except BaseException:
        # Give the space back, which a full disk needs, but only if there is certainly no record.
        if started and operation.failure and operation.failure.skipped_round == commit_round:
            with suppress(CheckpointError):
                for key in started:
                    store.delete(key)
        raise


def check_structure(operation: Operation, share: Share, coordinator: Coordinator) -> None:
    """Raise what a save would find wrong with the ranks' states together. Nothing is written."""
    hello = Hello(share.outline_digest, share.personal_digest)
    kind = tuple[list[str] | None, list[int], list[str] | None]
    compared, describers, _ = operation.agree(hello, coordinator.recognise, types=(Hello, kind))
    if compared is None:
        _describe(operation, share, describers, coordinator)


def _describe(operation: Operation, share: Share, describers: list[int], coordinator: Coordinator) -> list[str]:
    description = Description(share.outline if operation.rank in describers else b"", share.personal)
    return operation.agree(description, coordinator.learn, types=(Description, list[str]))


def _plan(
    operation: Operation,
    cargo: Cargo,
    prefix: str | None,
    destination: Destination,
    coordinator: Coordinator,
    on_claim: Callable[[Attempt], None],
) -> tuple[Attempt, Orders]:
    share = cargo.share
    begin = operation.agree(
        Hello(share.outline_digest, share.personal_digest),
        lambda hellos: coordinator.begin(cargo.step, destination.begin(cargo.step), hellos),
        types=(Hello, Begin),
    )
    on_claim(begin.attempt)
    compared = _describe(operation, share, begin.describers, coordinator) if begin.compared is None else begin.compared
    whole = sent = Digests(_digests(cargo, compared))
    if operation.rank not in begin.describers:
        sent = abridge(whole.listed, share.manifest, compared, begin.suspects)
    orders: Orders | None = None
    while orders is None:  # A second time, and in full, if ranks differ where that was not expected.
        orders = operation.agree(
            Contents(sent, prefix, cargo.metrics, cargo.epoch, cargo.healthy, cargo.stall_seconds),
            lambda contents: coordinator.order(contents, cargo.values, cargo.past, destination.announce),
            types=(Contents, Orders | None),
        )
        sent = whole
    return begin.attempt, orders


def _write_shards(
    operation: Operation,
    store: Store,
    cargo: Cargo,
    prefix: str | None,
    folder: Folder,
    orders: Orders,
    started: list[str],
) -> Receipt:
    rank = operation.rank
    parts = cargo.share.to_write(orders, rank)
    values = {key: text for key, text in cargo.values.items() if in_runs(rank, orders.writers.get(key, ()))}
    if values:
        parts.setdefault(DEFAULT_PART, [])

    def write_part(part: str) -> File:
        texts = values if part == DEFAULT_PART else {}
        contents = [content for content, _ in parts[part]]
        contents += [Content(key + VALUE_SUFFIX, "uint8", (len(t),), len(t)) for key, t in texts.items()]
        tensors = cargo.snapshot.bytes_of(stretch for _, stretch in parts[part])
        name = shard_name(part, rank, operation.size)
        key = shard_key(folder, name, prefix)
        started.append(key)
        data = itertools.chain(tensors, map(memoryview, texts.values()))
        written = write_shard(store, key, contents, data, cargo.snapshot.chunk_bytes)
        return File(name if prefix is None else key, part, rank, *written, spread=prefix is not None)

    nonfinite = _nonfinite(cargo, orders, rank) if cargo.counts_nonfinite else None
    files = each(write_part, sorted(parts), threads=min(3, store.hints.parallel))
    return Receipt(files, sum(content.size_bytes for pieces in parts.values() for content, _ in pieces), nonfinite)


def _nonfinite(cargo: Cargo, orders: Orders, rank: int) -> list[str]:
    def are_finite(dtype: str, stretches: Iterable[Stretch]) -> bool:
        return all(finite.is_finite(dtype, data) for data in cargo.snapshot.bytes_of(stretches))

    return [
        key
        for dtype, pieces in cargo.share.weights(orders, rank).items()
        if not are_finite(dtype, (stretch for _, stretch in pieces))  # The usual, in a few long runs.
        for key, stretch in pieces
        if not are_finite(dtype, [stretch])
    ]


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
