"""What a command was pointed at: a run, a checkpoint's folder, or `RUN@STEP`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeAlias

from waypost.errors import NotFoundError
from waypost.format.record import RECORD_NAME
from waypost.journal import files as journal
from waypost.loading.best import split_step
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.parallel import each
from waypost.run.holding import holding
from waypost.run.leases import Lease
from waypost.run.line import Run
from waypost.run.names import INTENT_NAME, Folder
from waypost.run.retiring import is_lost
from waypost.run.stored import Stored, lone_checkpoint
from waypost.storage.base import Listing, Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location

Where: TypeAlias = Location | Checkpoint


class Target(NamedTuple):
    url: str
    run: Run | None
    """None for a checkpoint's folder that lies in no run."""
    chosen: Stored | None
    """None for a whole run."""

    def checkpoints(self) -> list[Stored]:
        """The one that was named, or the line, oldest first. Never empty."""
        if self.chosen:
            return [self.chosen]
        assert self.run is not None
        return list(self.run.line())[::-1] or [self.one()]

    def one(self) -> Stored:
        """The one that was named, or the newest."""
        if self.chosen:
            return self.chosen
        assert self.run is not None
        if newest := next(self.run.line(), None):
            return newest
        self.run.check_never_committed()
        raise NotFoundError(f"{self.url} has no finished checkpoint yet.")


def is_run(run: Run) -> bool:
    return bool(run.folders or run.claimed)


def resolve(where: Where, options: StorageOptions | None) -> Target:
    if isinstance(where, Checkpoint):
        stored = stored_of(where)
        return Target(stored.url, Run(stored.store) if stored.folder else None, stored)
    location, step = split_step(where, options)
    target = _open(open_store(location, options), options)
    if step is None:
        return target
    run = None if target.chosen else target.run
    found = run.at(step) if run else target.one()
    if found is None or found.place.step != step:
        newest = target.one()
        have = run.newest_steps() if run else newest.place.step
        raise NotFoundError(f"{target.url} has no step {step}. It has {have}.")
    return Target(found.url, target.run, found)


@contextmanager
def held_one(target: Target) -> Iterator[Stored]:
    """The checkpoint that was named, or the newest, which retention spares meanwhile."""
    lost = None
    while True:
        with holding(stored := target.one(), at_once=True):
            # A job deletes its newest only for a newer one, which the next look finds.
            if target.chosen or stored.folder == lost or not is_lost(stored):
                yield stored
                return
        target, lost = target._replace(run=Run(stored.store)), stored.folder


@contextmanager
def held_all(target: Target) -> Iterator[tuple[Target, list[Stored]]]:
    """A new look at the target, and its `checkpoints`, all of which retention spares meanwhile."""
    if target.chosen:
        with held_one(target) as stored:
            yield target, [stored]
        return
    assert target.run is not None
    store = target.run.store
    with closing(Lease(store, None, is_for_all=True)) as lease:
        lost = None
        while True:
            line = (target := target._replace(run=Run(store))).checkpoints()
            # A deletion that began before the lease goes on to its end.
            gone = each(is_lost, line, threads=store.hints.parallel)
            if not gone[-1] or line[-1].folder == lost:
                break
            lost = line[-1].folder
        lease.end_at(line[-1].place)
        yield (
            target,
            [stored for stored, has_gone in zip(line, gone, strict=True) if not has_gone or stored is line[-1]],
        )


def _open(store: Store, options: StorageOptions | None) -> Target:
    foreign = NotFoundError(
        f"{store.url} is not a Waypost run or checkpoint. For another format, `waypost import` makes one of it, "
        "and `waypost seal` lets a folder be verified."
    )
    if os.path.isfile(store.url):
        raise foreign
    run = Run(store)
    above, name = split_location(store.url)
    if (folder := Folder.parse(name)) and not is_run(run):
        if not run.is_lone_checkpoint:
            raise NotFoundError(f"There is no checkpoint at {store.url}: its save did not finish, or it was deleted.")
        parent = open_store(above, options)
        return Target(store.url, Run(parent), Stored(parent, folder))
    if run.is_lone_checkpoint and _is_ours(store):
        return Target(store.url, None, lone_checkpoint(store, options))
    if is_run(run):
        return Target(store.url, run, None)
    if journal.read(store).journal.spans:  # Its job has yet to save.
        return Target(store.url, run, None)
    if store.list("") == Listing():
        raise NotFoundError(f"There is no run or checkpoint at {store.url}. Check the location.")
    raise foreign


def _is_ours(store: Store) -> bool:
    """llmq also calls a file `checkpoint.json`. One of ours that is damaged still has its intent beside it."""
    return INTENT_NAME in store.list("").files or b'"checksum"' in store.read(RECORD_NAME, 64)


def options_for_dest(
    source: Where, dest: Where, options: StorageOptions | None, own: StorageOptions | None
) -> StorageOptions | None:
    """Its own, or else the source's, unless those are meant for another kind of store."""
    if own is not None:
        return own
    urls = (each.url if isinstance(each, Checkpoint) else each for each in (source, dest))
    theirs, ours = (split_location(url)[0].rpartition("://")[0] for url in urls)
    return options if theirs in ("", ours) else None
