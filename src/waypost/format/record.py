"""The record, `checkpoint.json`: a checkpoint exists exactly when its record does."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

import msgspec
import xxhash

from waypost.errors import CheckpointError, CorruptError
from waypost.format import sealed
from waypost.format.layout import ITEM_BYTES, Count, Layout, Runs, StoredShape, runs_are_valid

RECORD_NAME = "checkpoint.json"
CONFIG_NAME = "config.yaml"
HASH = "xxh3"
DEFAULT_PART = "state"
THINNED = "thinned"
MAX_HEADER_BYTES = 100_000_000  # What the safetensors library accepts.
MAX_BLOCK_BYTES = 16 << 20
_PLAIN_PATH = re.compile(r"(?:[\w-]{1,255}/){0,2}[\w-][\w.-]{0,254}", re.ASCII)  # The usual, known at once.


class Cut(msgspec.Struct, frozen=True):
    """The checkpoint that an attempt continued from."""

    attempt: Count
    step: Count


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    """One shard."""

    path: str
    """Relative to the checkpoint's folder, or to the run if `spread`."""
    part: str
    rank: Count
    size: Count
    header_bytes: Count
    data_bytes: Count
    hash: str
    spread: bool = False


class Sharding(msgspec.Struct, frozen=True):
    """How a DTensor was placed: the mesh's shape, and the dimension that each mesh dimension cut."""

    mesh: StoredShape
    dims: tuple[Count | None, ...]


class Form(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to make the tensor again where there is no live one to load it into."""

    accelerator: bool = False
    parameter: bool = False
    requires_grad: bool = False
    order: StoredShape | None = None
    """The dimensions from the largest stride to the smallest, if not in their own order."""
    sharding: Sharding | None = None
    numpy: str | None = None
    """For a NumPy array, the JSON of its dtype as a `.npy` header describes it."""


PLAIN = Form()
_NOT_INLINE = msgspec.Raw()


class TensorEntry(msgspec.Struct, frozen=True, omit_defaults=True, tag="tensor", gc=False):
    """Stored in the pieces of `layout`, or whole by `rank`, or whole by each rank of its `Copy`."""

    dtype: str
    shape: StoredShape
    part: str = DEFAULT_PART
    layout: Count | None = None
    rank: Count | None = None
    form: Form = PLAIN


class ValueEntry(msgspec.Struct, frozen=True, omit_defaults=True, tag="value", gc=False):
    """Held in `json`, or stored in a shard by `rank`, or by each rank of its `Copy`."""

    json: msgspec.Raw = _NOT_INLINE
    rank: Count | None = None


class AliasEntry(msgspec.Struct, frozen=True, tag="alias", gc=False):
    """The same memory as the tensor at the key `of`."""

    of: str


class Copy(msgspec.Struct, frozen=True):
    ranks: Runs
    entry: TensorEntry | ValueEntry


class VariedEntry(msgspec.Struct, frozen=True, tag="varied"):
    """A key under which the ranks held different things."""

    copies: Annotated[tuple[Copy, ...], msgspec.Meta(min_length=1)]


Entry: TypeAlias = TensorEntry | ValueEntry | AliasEntry | VariedEntry


class Holders(msgspec.Struct, frozen=True):
    """The ranks that held a `PerRank` with one `key`."""

    ranks: Runs
    key: int | str | None


class Attachment(msgspec.Struct, frozen=True):
    """A small file beside the record."""

    size: Annotated[int, msgspec.Meta(ge=0, le=sealed.MAX_BYTES)]
    hash: str

    @classmethod
    def of(cls, data: bytes) -> Attachment:
        return cls(len(data), xxhash.xxh3_128_hexdigest(data))


class Rollback(msgspec.Struct, frozen=True):
    """One return to an earlier checkpoint after a spike."""

    step: Count
    """Where the spike was."""
    to_step: Count
    cause: str
    skips: dict[str, tuple[Count, Count]] = {}
    """For each item that is a stream of batches, the positions that it must never serve again."""


class Summary(sealed.Sealed, kw_only=True):
    """The part of a record that a listing needs."""

    step: Count
    epoch: Count | None
    attempt: Count
    token: str
    parent: Cut | None
    created: str
    world_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
    metrics: dict[str, Any]
    size_bytes: Count
    """Of all shards together."""
    healthy: bool = True
    """False if a guard saw a spike that training had not come back from."""
    config: Attachment | None = None
    rollbacks: list[Rollback] = []
    stall_seconds: float = 0.0
    write_seconds: float = 0.0
    trained_seconds: float = 0.0
    """The time from the start of training to this checkpoint, less what restarts lost."""
    restarts: Count = 0
    nonfinite: Count | None = None
    """How many of its weights hold a NaN or an infinity, if the save counted them."""
    nonfinite_parameters: Count | None = None
    """How many of those are parameters. A sound model may hold an infinity elsewhere, as in a mask."""
    unasked: bool = False
    """Whether it is Waypost's own doing: a save by the default timer, or a snapshot."""
    mates: list[str] = []
    """The runs that the same loop saved at the same step, by one decision; as relative paths from this run."""

    @property
    def is_thinned(self) -> bool:
        """Whether only its models are left."""
        return THINNED in self.requires


class _Frame(Summary, kw_only=True):
    hash: str
    block_bytes: Annotated[int, msgspec.Meta(ge=1024, le=MAX_BLOCK_BYTES)]
    files: list[File]
    layouts: list[Layout]
    per_rank: dict[str, list[Holders]]


class Record(_Frame, kw_only=True):
    entries: dict[str, Entry]


class _Unopened(_Frame, kw_only=True):
    """A record whose entries are still JSON. Most are like many others, and are parsed and checked once."""

    entries: dict[str, msgspec.Raw]


def stays_inside(path: str) -> bool:
    """Whether `path` is relative, plain, and cannot lead out of the folder that it starts from."""
    return _PLAIN_PATH.fullmatch(path) is not None or (
        len(path) <= 1024
        and "\\" not in path
        and "\0" not in path
        and all(part not in ("", ".", "..") and len(part.encode()) <= 255 for part in path.split("/"))
    )


def table_bytes(data_bytes: int, block_bytes: int) -> int:
    """The size of the block hashes over `data_bytes`."""
    return 8 * -(-data_bytes // block_bytes)


def parse_record(data: bytes, url: str) -> Record:
    """A record that is safe to act on: its checksum holds and it agrees with itself."""
    unopened = sealed.unseal(data, _Unopened, url)
    texts = list(map(bytes, unopened.entries.values()))
    key_of = dict(zip(texts, unopened.entries, strict=True))
    parsed = dict(zip(key_of, sealed.parse(b"[%s]" % b",".join(key_of), list[Entry], url), strict=True))
    entries = dict(zip(unopened.entries, map(parsed.__getitem__, texts), strict=True))
    record = Record(**{**msgspec.structs.asdict(unopened), "entries": entries})
    if record.hash != HASH:
        raise CheckpointError(f"{url} uses the hash {record.hash!r}, which needs a newer Waypost.")
    if fault := _fault_in_files(record) or _fault_in_entries(record, key_of.values()):
        raise CorruptError.of_file(url, f"is malformed: {fault}")
    return record


def _fault_in_files(record: Record) -> str | None:
    for file in record.files:
        if not stays_inside(file.path):
            return f"the path {file.path[:200]!r} points outside the run"
        if not 10 <= file.header_bytes <= MAX_HEADER_BYTES:
            return f"the header of {file.path} has {file.header_bytes} bytes; the limit is {MAX_HEADER_BYTES}"
        if file.size != file.header_bytes + file.data_bytes + table_bytes(file.data_bytes, record.block_bytes):
            return f"the sizes of {file.path} do not add up"
    if len({(file.part, file.rank) for file in record.files}) != len(record.files):
        return "it lists a shard twice"
    return None


def _fault_in_entries(record: Record, keys: Iterable[str]) -> str | None:
    stored_bytes = sum(file.data_bytes for file in record.files)
    layouts: set[tuple[int, tuple[int, ...]]] = set()

    def is_valid(entry: TensorEntry | ValueEntry, *, in_copy: bool) -> bool:
        if entry.rank is not None and entry.rank >= record.world_size:
            return False
        if isinstance(entry, ValueEntry):
            return in_copy or bool(entry.json) or entry.rank is not None
        if entry.dtype not in ITEM_BYTES or not _form_fits(entry):
            return False
        if not all(entry.shape):
            return math.prod(size or 1 for size in entry.shape) < 1 << 56
        if math.prod(entry.shape) * ITEM_BYTES[entry.dtype] > stored_bytes:
            return False
        if entry.layout is None:
            return in_copy or entry.rank is not None
        if (entry.layout, entry.shape) not in layouts:
            if entry.layout >= len(record.layouts):
                return False
            if not record.layouts[entry.layout].is_valid(entry.shape, record.world_size):
                return False
            layouts.add((entry.layout, entry.shape))
        return True

    for key in keys:
        entry = record.entries[key]
        if isinstance(entry, TensorEntry | ValueEntry):
            valid = is_valid(entry, in_copy=False)
        elif isinstance(entry, AliasEntry):
            valid = isinstance(record.entries.get(entry.of), TensorEntry | VariedEntry)
        else:
            valid = all(
                runs_are_valid(copy.ranks, record.world_size) and is_valid(copy.entry, in_copy=True)
                for copy in entry.copies
            )
        if not valid:
            return f"the entry {key[:200]!r} does not describe anything that its shards could hold"
    for key, holders in record.per_rank.items():
        if not holders or not all(runs_are_valid(each.ranks, record.world_size) for each in holders):
            return f"the ranks of {key[:200]!r} are not valid"
    return None


def _form_fits(entry: TensorEntry) -> bool:
    form, dims = entry.form, list(range(len(entry.shape)))
    if form.order is not None and sorted(form.order) != dims:
        return False
    return form.sharding is None or (
        len(form.sharding.mesh) == len(form.sharding.dims)
        and all(dim is None or dim in dims for dim in form.sharding.dims)
    )
