"""What differs between two checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format.keys import OWN_ITEM, item_of
from waypost.format.record import TensorEntry
from waypost.loading.contents import Contents, matches, size_of
from waypost.run.reader import Found, first_held, held_by
from waypost.run.stored import RecordReader, Stored
from waypost.storage.locations import StorageOptions
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import Where, held_one, options_for_dest, resolve


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    kind: Literal["removed", "added", "shape", "dtype", "config", "value", "tensor"]
    before: Any = None
    after: Any = None
    changed: int | None = None
    """For a tensor, how many of its `elements` differ."""
    elements: int | None = None
    max_abs: float | None = None
    """The largest change of an element. None if one is NaN or infinite, or the dtype has no arithmetic."""
    relative: float | None = None
    """The L2 norm of the change over that of the first tensor. None also if that norm is zero."""


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    first: str
    second: str
    differences: list[Difference]


def diff(
    first: Where,
    second: Where,
    *,
    values: bool = False,
    keys: str | Iterable[str] = (),
    storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare the keys, shapes, dtypes and config of two checkpoints, however each is sharded.

    `values` also reads both, a slice at a time, and measures each change. `keys` are globs that choose
    what is compared, and leave the config out.
    """
    patterns = [keys] if isinstance(keys, str) else list(keys)
    second_options = options_for_dest(first, second, storage_options, None)
    targets = resolve(first, storage_options), resolve(second, second_options)
    with held_one(targets[0]) as old, held_one(targets[1]) as new:
        return _compare((old, new), patterns, values, progress)


def _compare(stored: tuple[Stored, Stored], patterns: list[str], values: bool, progress: Progress | None) -> Comparison:
    try:
        old, new = (Contents(RecordReader(each)) for each in stored)
        found = [] if patterns else list(_configs(old.config(), new.config(), ""))
        before, after = (
            {key: each for key, each in _everything(contents).items() if matches(key, patterns)}
            for contents in (old, new)
        )
        if patterns and not before and not after:
            raise NotFoundError(f"No key of either checkpoint matches {' or '.join(patterns)}. See `waypost show`.")
        found += _structure(before, after)
        if values:
            found += _values(old, new, before, after, Meter(progress))
    except CorruptError as error:
        raise next((each for each in stored if each.has_changed()), stored[0]).explain(error) from None
    return Comparison(first=stored[0].url, second=stored[1].url, differences=found)


def _everything(contents: Contents) -> dict[str, Any]:
    return contents.tensors() | contents.values()


def _brief(value: Any) -> Any:
    if isinstance(value, Found) and isinstance(value.entry, TensorEntry):
        return f"{value.entry.dtype} {list(value.entry.shape)}"
    return value


def _configs(old: Any, new: Any, key: str) -> Iterator[Difference]:
    if isinstance(old, dict | None) and isinstance(new, dict | None) and (old or new):
        old, new = old or {}, new or {}
        for name in old | new:
            below = f"{key}.{name}" if key else name
            if (name in old) == (name in new) or old.get(name) or new.get(name):
                yield from _configs(old.get(name), new.get(name), below)
            else:
                yield Difference(key=below, kind="config", before=old.get(name), after=new.get(name))
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Difference(key=key, kind="config", before=old, after=new)


def _structure(before: dict[str, Any], after: dict[str, Any]) -> Iterator[Difference]:
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if key not in after:
            yield Difference(key=key, kind="removed", before=_brief(old))
        elif key not in before:
            yield Difference(key=key, kind="added", after=_brief(new))
        elif isinstance(old, Found) != isinstance(new, Found):
            yield Difference(key=key, kind="dtype", before=_brief(old), after=_brief(new))
        elif isinstance(old, Found) and isinstance(new, Found):
            for field in ("shape", "dtype"):
                if (was := getattr(old.entry, field)) != (now := getattr(new.entry, field)):
                    yield Difference(key=key, kind=field, before=was, after=now)


def _values(old: Contents, new: Contents, before: dict[str, Any], after: dict[str, Any], meter: Meter) -> list[Any]:
    from waypost.tools.changes import measure

    found, pairs = [], []
    same_ranks = old.record.world_size == new.record.world_size
    for key in [key for key in before if key in after]:
        if isinstance(before[key], Found) and isinstance(after[key], Found):
            pairs += _tensor_pairs(old, new, key, same_ranks=same_ranks)
        elif not isinstance(before[key], Found) and not isinstance(after[key], Found) and before[key] != after[key]:
            found.append(Difference(key=key, kind="value", before=before[key], after=after[key]))
    if same_ranks and any(map(old.is_varied, _value_keys(old))) | any(map(new.is_varied, _value_keys(new))):
        named = {difference.key for difference in found}
        for rank in range(1, old.record.world_size):
            was, now = old.values(rank), new.values(rank)
            found += [
                Difference(key=f"{key}@{rank}", kind="value", before=was[key], after=now[key])
                for key in was
                if key in now and key in before and key not in named and was[key] != now[key]
            ]
    meter.total = sum(size_of(held.entry) for _, *both in pairs for held in both)
    for (key, _, _), change in zip(pairs, measure(old, new, [pair[1:] for pair in pairs], meter), strict=True):
        if change.changed:
            found.append(Difference(key=key, kind="tensor", **change._asdict()))
    return found


def _value_keys(contents: Contents) -> set[str]:
    return {key for key in contents.record.entries if item_of(key) != OWN_ITEM} - contents.tensors().keys()


def _tensor_pairs(old: Contents, new: Contents, key: str, *, same_ranks: bool) -> list[tuple[str, Any, Any]]:
    """What each rank had is compared with what it has now, if the ranks are the same; otherwise the first's."""
    was, now = first_held(old.reader, key), first_held(new.reader, key)
    first_ranks: dict[tuple[Found, Found], int] = {}
    for rank in range(old.record.world_size if same_ranks and (old.is_varied(key) or new.is_varied(key)) else 1):
        pair = held_by(old.reader, key, rank) or was, held_by(new.reader, key, rank) or now
        if isinstance(pair[0].entry, TensorEntry) and isinstance(pair[1].entry, TensorEntry):
            first_ranks.setdefault(pair, rank)
    return [
        (f"{key}@{rank}" if len(first_ranks) > 1 else key, one, other)
        for (one, other), rank in first_ranks.items()
        if getattr(one.entry, "shape", None) == getattr(other.entry, "shape", None)
    ]
