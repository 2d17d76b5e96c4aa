"""What a rank says of its part of a snapshot, and the record that all ranks' notes make between them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import xxhash

from waypost.errors import CorruptError
from waypost.format import sealed
from waypost.format.layout import Count, from_runs
from waypost.format.record import DEFAULT_PART, File
from waypost.format.shard_reader import ShardReader
from waypost.format.shard_writer import BLOCK_BYTES
from waypost.run.commit import new_record, seal_record
from waypost.run.line import Attempt
from waypost.run.names import Folder
from waypost.saving.payload import Payload
from waypost.saving.plan import INLINE_BYTES, Planner
from waypost.saving.structure import NO_DIGEST, Digests, Hashes, Outline, Structure, Team, digest_keys
from waypost.state.manifest import Manifest, Personal
from waypost.storage.base import Readable

_NAME = re.compile(r"snapshot_([0-9]{3,7})_of_([0-9]{3,7})\.json")
DUE_NAME = "owed"
"""An empty file beside the record of a snapshot that was due at the location."""


def note_name(rank: int, ranks: int) -> str:
    return f"snapshot_{rank:03}_of_{ranks:03}.json"


def noted_ranks(names: Iterable[str]) -> dict[int, int]:
    """The ranks whose notes are among `names`, each with the size of its job."""
    return {int(match[1]): int(match[2]) for match in map(_NAME.fullmatch, names) if match}


class Note(sealed.Sealed, kw_only=True):
    folder: Folder
    rank: Count
    attempt: Attempt
    created: str
    files: list[File]
    outline: bytes
    personal: Personal
    assumed: bytes
    metrics: dict[str, Any]
    epoch: Count | None
    healthy: bool
    config: bytes | None
    stall_seconds: float
    trained_seconds: float
    restarts: Count
    is_durable: bool = False
    is_unasked: bool = False
    mates: list[str] = []
    nonfinite_parameters: list[str] | None = None
    digests: bytes = b""
    values: dict[str, bytes] = {}
    """`completed` adds these two, so that only a recovery pays for them."""

    @classmethod
    def of(cls, payload: Payload, attempt: Attempt, rank: int, files: list[File], nonfinite: list[str]) -> Note:
        details = payload.details
        return cls(
            **sealed.current(["snapshot"]),
            folder=Folder(payload.step, attempt.attempt),
            rank=rank,
            attempt=attempt,
            created=sealed.timestamp(),
            files=files,
            outline=payload.plan.outline,
            personal=payload.plan.personal,
            assumed=payload.assumed,
            metrics=payload.metrics,
            epoch=payload.epoch,
            healthy=details.healthy,
            is_durable=details.is_durable,
            is_unasked=details.is_unasked,
            mates=list(details.mates),
            nonfinite_parameters=nonfinite,
            config=None if rank else details.config,
            stall_seconds=round(payload.stall_seconds, 6),
            trained_seconds=round(details.trained_seconds, 3),
            restarts=details.restarts,
        )


def _outline(note: Note) -> Outline:
    try:
        return msgspec.msgpack.decode(note.outline, type=Outline)
    except msgspec.MsgspecError as error:
        raise CorruptError(f"Rank {note.rank}'s note on {note.folder.name} is malformed: {error}") from None


def _doubtful(manifest: Manifest, ranks: int) -> list[str]:
    """The keys under which other ranks might hold the same, and then the values."""
    tied = {*manifest.aliases, *manifest.aliases.values()}
    is_known = [
        spec.in_pieces or bool(spec.placement and len(list(from_runs(spec.placement.ranks))) == ranks)
        for spec in manifest.specs
    ]
    tensors = [key for key, index in manifest.tensors.items() if key in tied or not is_known[index]]
    return [*(tensors if ranks > 1 else ()), *manifest.values]


def completed(store: Readable, path: str, rank: int, ranks: int) -> Note:
    """A note from the folder at `path`, with what the ranks would have told each other at a save."""
    note = sealed.read(store, f"{path}/{note_name(rank, ranks)}", Note)
    manifest = _outline(note).manifest
    shards = [ShardReader(store, f"{path}/{file.path}", file, BLOCK_BYTES) for file in note.files]
    keys = _doubtful(manifest, ranks)
    staged = {manifest.aliases.get(key, key) for key in keys if key in manifest.tensors}
    digests = {key: each for shard in shards for key, each in shard.digests(staged).items()}
    state = next(shard for shard in shards if shard.file.part == DEFAULT_PART)
    for key in manifest.values:
        digests[key] = xxhash.xxh3_128_digest(text := state.value(key))
        if rank == 0 and len(text) <= INLINE_BYTES:
            note.values[key] = bytes(text)
    note.digests = b"".join(digests.get(manifest.aliases.get(key, key), NO_DIGEST) for key in keys)
    return note


def record_of(notes: Sequence[Note]) -> bytes:
    """From the completed notes of all ranks, in order. Its shards may hold copies that it makes no use of."""
    first = notes[0]
    if len({(note.folder, note.attempt.token, note.assumed) for note in notes}) > 1:
        raise CorruptError(f"The ranks' replicas differed at {first.folder.name}, and none kept its own.")
    ranks_of: dict[bytes, list[int]] = {}
    for note in notes:
        ranks_of.setdefault(note.outline, []).append(note.rank)
    teams = [Team(_outline(notes[ranks[0]]), ranks) for ranks in ranks_of.values()]
    structure = Structure(teams, [note.personal for note in notes])
    sent = {}
    for outline, ranks in teams:
        starts = {key: at * len(NO_DIGEST) for at, key in enumerate(_doubtful(outline.manifest, len(notes)))}
        wanted = [starts.get(key) for key in digest_keys(outline.manifest, structure.compared)]
        for rank in ranks:
            own, unlike_any = notes[rank].digests, (rank + 1).to_bytes(len(NO_DIGEST))
            sent[rank] = Digests(b"".join(unlike_any if at is None else own[at : at + len(NO_DIGEST)] for at in wanted))
    hashes = Hashes.of(structure, [sent[rank] for rank in range(len(notes))], None)
    assert hashes is not None
    plan = Planner(structure, may_divide=False).plan(hashes, first.values)
    nonfinite = {key for note in notes for key in note.nonfinite_parameters or ()}
    record = new_record(
        first.attempt,
        first.folder.step,
        [file for note in notes for file in note.files],
        first.config,
        {name for outline, _ in teams for name in outline.manifest.features},
        epoch=next((note.epoch for note in notes if note.epoch is not None), None),
        world_size=len(notes),
        metrics={name: value for note in reversed(notes) for name, value in note.metrics.items()},
        healthy=all(note.healthy for note in notes),
        unasked=first.is_unasked,
        mates=first.mates,
        nonfinite_parameters=None if first.nonfinite_parameters is None else len(nonfinite),
        stall_seconds=max(note.stall_seconds for note in notes),
        trained_seconds=first.trained_seconds,
        restarts=first.restarts,
        layouts=plan.layouts,
        per_rank=structure.per_rank,
        entries=plan.entries,
    )
    return seal_record(msgspec.structs.replace(record, created=first.created))
