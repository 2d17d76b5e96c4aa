"""A run's checkpoints, from their records alone."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format.record import Summary
from waypost.loading.best import best_of, stored_rankings
from waypost.loading.contents import jsonable
from waypost.parallel import each
from waypost.run import marks
from waypost.run.names import Folder
from waypost.run.retention import Candidate
from waypost.run.stored import Stored
from waypost.storage.locations import StorageOptions
from waypost.tools.targets import Target, Where, resolve


class Listed(msgspec.Struct, frozen=True, kw_only=True):
    """One save. Where there is no whole record, only what the folder's name says is known."""

    step: int
    attempt: int
    url: str
    health: Literal["ok", "spiked", "damaged", "unfinished"]
    on_line: bool
    pinned: bool
    created: str | None = None
    size_bytes: int | None = None
    world_size: int | None = None
    epoch: int | None = None
    metrics: dict[str, Any] = {}
    """Its scores too."""
    finite: bool = True
    """False if its save found a NaN or an infinity in a parameter."""
    thinned: bool = False
    best: bool = False
    """Whether it is among the run's best, by the rules that the run was kept by or by its trainer's word."""


Save: TypeAlias = tuple[Listed, Summary | None]


def list_checkpoints(where: Where, *, all: bool = False, storage_options: StorageOptions | None = None) -> list[Listed]:
    """The checkpoints that a load could use, oldest first. Shards are not read.

    `all` adds saves that are unfinished, known to be damaged, or off the line. A checkpoint that is
    named by its step or folder is always listed.
    """
    return split(where, all=all, storage_options=storage_options)[0]


def split(where: Where, *, all: bool, storage_options: StorageOptions | None) -> tuple[list[Listed], list[Listed]]:
    """The saves to list, and those to leave out."""
    target = resolve(where, storage_options)
    shown, hidden = list[Listed](), list[Listed]()
    for listed, _ in survey_with_best(target):
        is_usable = listed.on_line and listed.health in ("ok", "spiked")
        (shown if all or target.chosen or is_usable else hidden).append(listed)
    return shown, hidden


def survey(target: Target, marked: marks.Marks | None = None) -> list[Save]:
    """Every save that the target covers, by step and then by attempt."""
    run = target.run
    if run is None:
        stored = target.one()
        return [_look(stored, stored.place, None, on_line=True)]
    marked, line = marked or marks.Marks(run.store), set(run.line_folders())
    folders = [target.chosen.place] if target.chosen else run.folders

    def look(folder: Folder) -> tuple[Listed, Summary | None]:
        return _look(Stored(run.store, folder), folder, marked, on_line=folder in line)

    # Threads only wait for each other on a local disk, where the time goes into parsing.
    threads = run.store.hints.parallel * 2 if run.store.hints.gap_bytes else 1
    found, taken = each(look, folders, threads=threads), set()
    for index, (listed, summary) in reversed(list(enumerate(found))):
        if listed.on_line and listed.health != "unfinished":
            if listed.step in taken:  # A later attempt saved the same step.
                found[index] = msgspec.structs.replace(listed, on_line=False), summary
            taken.add(listed.step)
    return found


def survey_with_best(target: Target, marked: marks.Marks | None = None) -> list[Save]:
    if target.run is None:
        return survey(target)
    store = target.run.store
    found = survey(target, marked := marked or marks.Marks(store))
    best = best_of(store, None if target.chosen else candidates(found, marked), stored_rankings(store, marked))
    return [(msgspec.structs.replace(each, best=(each.step, each.attempt) in best), summary) for each, summary in found]


def candidates(saves: list[Save], marked: marks.Marks) -> dict[Folder, Candidate]:
    """Those of `saves` that are on the line, as retention sees them."""
    return {
        Folder(listed.step, listed.attempt): Candidate(
            listed.step,
            marks.metrics_of(summary) | marked.scores(Folder(listed.step, listed.attempt)) if summary else {},
            pinned=listed.pinned,
            healthy=listed.health != "spiked",
            damaged=listed.health == "damaged",
            nonfinite=summary.nonfinite if summary else None,
            thinned=listed.thinned,
            unasked=bool(summary and summary.unasked),
        )
        for listed, summary in saves
        if listed.on_line and listed.health != "unfinished"
    }


def _look(
    stored: Stored, folder: Folder, marked: marks.Marks | None, *, on_line: bool
) -> tuple[Listed, Summary | None]:
    kinds = marked.kinds.get(folder, set()) if marked else set()
    known: dict[str, Any] = {**folder._asdict(), "url": stored.url, "on_line": on_line, "pinned": marks.PIN in kinds}
    try:
        summary = stored.summary()
        metrics = jsonable(marks.metrics_of(summary) | (marked.scores(folder) if marked else {}))
    except NotFoundError:
        return Listed(health="unfinished", **known), None
    except CorruptError:
        return Listed(health="damaged", **known), None
    listed = Listed(
        health="damaged" if marks.DAMAGED in kinds else "ok" if summary.healthy else "spiked",
        created=summary.created,
        size_bytes=summary.size_bytes,
        world_size=summary.world_size,
        epoch=summary.epoch,
        metrics=metrics,
        finite=not summary.nonfinite_parameters,
        thinned=summary.is_thinned,
        **known,
    )
    return listed, summary
