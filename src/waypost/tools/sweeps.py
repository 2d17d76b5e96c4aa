"""Several runs at once: finding them below a folder or a prefix, and a row for each."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec

from waypost.errors import CheckpointError, CorruptError, NotFoundError
from waypost.journal import files as journal
from waypost.loading.best import best_of, stored_rankings
from waypost.loading.checkpoint import Checkpoint
from waypost.parallel import each
from waypost.run import marks
from waypost.run.line import Run
from waypost.run.names import ATTEMPTS, JOURNAL, Folder
from waypost.run.retention import Candidate, Ranking, best_by, usable
from waypost.run.stored import Stored
from waypost.storage.base import Listing, Store
from waypost.storage.locations import StorageOptions, open_store
from waypost.tools.listing import candidates, survey
from waypost.tools.statuses import State, look
from waypost.tools.targets import Target, Where, is_run, resolve

_DEEPEST, _MOST_FOLDERS = 4, 20_000
_LATER_CALL = re.compile(r"train-[0-9]+")
_LOSSES = ("val_loss", "eval_loss", "val/loss", "eval/loss", "loss")


class BestOfRun(msgspec.Struct, frozen=True):
    step: int
    metric: str | None
    """None where a trainer has named its best checkpoint, and that has none of the usual losses."""
    value: float | None


class SweepRow(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """The run's URL, without the folders that all the runs share."""
    url: str
    state: State = "unknown"
    step: int | None = None
    best: BestOfRun | None = None
    goodput: float | None = None
    size_bytes: int = 0
    """Of all the run's checkpoints."""
    settings: dict[str, Any] = {}
    """Those of its newest checkpoint's config in which the runs differ, by dotted name."""
    error: str | None = None
    """Why the run could not be read."""


def find_runs(where: Where | Iterable[Where], *, storage_options: StorageOptions | None = None) -> list[str]:
    """The URLs of the runs that are named, and of those up to four levels below a folder or a prefix that is named."""
    given = [where] if isinstance(where, str | os.PathLike | Checkpoint) else where
    return list(dict.fromkeys(url for one in given for url in _runs_at(one, storage_options)))


def several(given: Sequence[str], options: StorageOptions | None) -> list[str] | None:
    """`find_runs`, or None if just one run or checkpoint is named."""
    if len(given) == 1:
        with suppress(NotFoundError):
            resolve(given[0], options)
            return None
    return find_runs(given, storage_options=options)


def _runs_at(where: Where, options: StorageOptions | None) -> list[str]:
    try:
        target = resolve(where, options)
    except NotFoundError:
        is_folder = not isinstance(where, Checkpoint) and not os.path.isfile(where)
        if is_folder and (found := _runs_below(open_store(where, options), options)):  # type: ignore[arg-type]
            return found
        raise
    if target.chosen:
        raise ValueError(f"{target.url} is one checkpoint. Give it alone, or give whole runs.")
    return [target.url]


def _threads(store: Store) -> int:
    """Threads only wait for each other on a local disk, where the time goes into parsing."""
    return store.hints.parallel if store.hints.gap_bytes else 1


def _runs_below(root: Store, options: StorageOptions | None) -> list[str]:
    def look_into(path: str) -> tuple[bool, list[str]]:
        try:
            listing = root.list(path)
        except CheckpointError:  # Such as another user's folder.
            listing = Listing()
        is_ours = any(name in (ATTEMPTS, JOURNAL) or Folder.parse(name) for name in listing.folders)
        if is_ours := is_ours and _is_a_run(open_store(f"{root.url}/{path}", options)):
            return True, list(filter(_LATER_CALL.fullmatch, listing.folders))
        return False, [name for name in listing.folders if not name.startswith(".")]

    found, level, count = list[str](), [""], 0
    for _ in range(_DEEPEST + 1):
        if (count := count + len(level)) > _MOST_FOLDERS:
            raise ValueError(
                f"{root.url} has more than {_MOST_FOLDERS:,} folders. Name one that is nearer to the runs."
            )
        seen = dict(zip(level, each(look_into, level, threads=_threads(root)), strict=True))
        found += [path for path, (is_ours, _) in seen.items() if is_ours]
        level = [f"{path}/{name}".removeprefix("/") for path, (_, names) in seen.items() for name in names]
    return [f"{root.url}/{path}" for path in sorted(found, key=_by_numbers)]


def _is_a_run(store: Store) -> bool:
    return is_run(Run(store)) or bool(journal.read(store).journal.spans)


def _by_numbers(path: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"([0-9]+)", path)]


def short_names(urls: Sequence[str]) -> list[str]:
    """Without the folders that all share. Runs in different buckets keep their URLs."""
    shared = [parts[0] for parts in takewhile(_are_alike, zip(*(url.split("/")[:-1] for url in urls), strict=False))]
    start = "" if "://" in urls[0] and len(shared) < 3 else "/".join([*shared, ""])
    return [url.removeprefix(start) for url in urls]


def _are_alike(parts: Sequence[str]) -> bool:
    return len(set(parts)) == 1


def sweep(where: Where | Iterable[Where], *, storage_options: StorageOptions | None = None) -> list[SweepRow]:
    """A row for each of `find_runs(where)`. A run that cannot be read gets a row that says why."""
    return rows_of(find_runs(where, storage_options=storage_options), storage_options)


def rows_of(urls: Sequence[str], options: StorageOptions | None) -> list[SweepRow]:
    def row(named: tuple[str, str]) -> SweepRow:
        try:
            return _row(named[0], open_store(named[1], options))
        except CheckpointError as error:
            return SweepRow(name=named[0], url=named[1], error=str(error))

    threads = max((_threads(open_store(url, options)) for url in urls[:1]), default=1)
    rows = each(row, list(zip(short_names(urls), urls, strict=True)), threads=threads)
    names = _differing([one for one in rows if one.settings])
    return [
        msgspec.structs.replace(one, settings={name: one.settings[name] for name in names if name in one.settings})
        for one in rows
    ]


def _row(name: str, store: Store) -> SweepRow:
    run, marked = Run(store), marks.Marks(store)
    status, saves = look(run, journal.read(store).journal)[0], survey(Target(store.url, run, None), marked)
    line, config = candidates(saves, marked), None
    if line:
        with suppress(CorruptError, NotFoundError):
            config = Checkpoint(Stored(store, max(line))).config
    return SweepRow(
        name=name,
        url=store.url,
        state=status.state,
        step=status.step,
        best=_best(store, line, stored_rankings(store, marked)),
        goodput=status.goodput,
        size_bytes=sum(listed.size_bytes or 0 for listed, _ in saves),
        settings=dict(_flat(config or {}, "")),
    )


def _best(store: Store, line: dict[Folder, Candidate], rankings: list[Ranking]) -> BestOfRun | None:
    """The run's own best. For a run that has none, the checkpoint with the lowest of the usual losses."""
    rankings = [*rankings, *(Ranking(name, 1, "lowest") for name in _LOSSES)]
    own = [line[folder] for folder in best_of(store, line, rankings[: -len(_LOSSES)])][:1]
    for ranking in rankings:
        for found in best_by(ranking, own or usable(line.values())) if ranking.metric != marks.TRAINERS_BEST else ():
            return BestOfRun(found.step, ranking.metric, found.metrics[ranking.metric])
    return BestOfRun(own[0].step, None, None) if own else None


def _flat(config: dict[Any, Any], start: str) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{start}{name}.")
        else:
            yield f"{start}{name}", json.loads(json.dumps(value, default=str), parse_constant=str)


def _differing(rows: Sequence[SweepRow]) -> list[str]:
    """Without those that only repeat each run's name, such as its folder."""

    def is_telling(name: str) -> bool:
        values = [row.settings.get(name) for row in rows]
        repeats = (
            isinstance(value, str) and "/" in value and value.rstrip("/").endswith(row.name.rpartition("/")[2])
            for row, value in zip(rows, values, strict=True)
        )
        return len(set(map(repr, values))) > 1 and not all(repeats)

    return list(filter(is_telling, dict.fromkeys(name for row in rows for name in row.settings)))
