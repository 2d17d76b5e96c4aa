"""Attempts and the line: how one writer at a time gets a run, and which of its checkpoints are its history."""

from __future__ import annotations

import bisect
import itertools
import math
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec

from waypost.errors import CorruptError, NotFoundError, SupersededError
from waypost.format import sealed
from waypost.format.layout import Count
from waypost.format.record import RECORD_NAME, Cut, Rollback
from waypost.run.index import LAG, RunIndex, read_index
from waypost.run.names import ATTEMPTS, MARKS, Folder, attempt_key, attempt_number
from waypost.run.stored import Stored
from waypost.storage.base import Listing, Store

JOB_VARIABLE = "WAYPOST_JOB"
"""Set by a launcher that restarts its job: 16 hex digits, with which the tokens of all that job's claims begin."""
_MOST_SINCE_A_RESTART = 64
_LINKS_WORTH_A_REACH = 8


class Attempt(sealed.Sealed, kw_only=True):
    attempt: Count
    token: str
    parent: Cut | None
    created: str
    reason: str
    """Why it began: "start", "resume", "retry" after a failed save, "rollback", "append" for a lone save, or "anew"
    for a job that has ended the line to start over."""
    rollbacks: list[Rollback] = []
    """All of the run's, so far."""
    local_only: bool = False
    """When it began, the line had checkpoints only in a local tier, whose loss is no damage to the run."""
    reach: dict[Count, Count | None] | msgspec.UnsetType = msgspec.UNSET
    """For each earlier attempt that had folders, its last step on the line, or None. It spares reading all claims."""


def claimed_numbers(store: Store) -> list[int]:
    numbers = map(attempt_number, store.list(ATTEMPTS).files)
    return sorted(number for number in numbers if number is not None)


def read_attempt(store: Store, number: int) -> Attempt | None:
    """The claim on `number`, or None if it is missing or damaged."""
    try:
        attempt = sealed.read(store, attempt_key(number), Attempt)
    except (NotFoundError, CorruptError):
        return None
    return attempt if attempt.attempt == number else None


def new_attempt(number: int, parent: Cut | None, reason: str, rollbacks: Sequence[Rollback] = ()) -> Attempt:
    return Attempt(
        **sealed.current(),
        attempt=number,
        token=(os.environ.get(JOB_VARIABLE, "") + secrets.token_hex(16))[:32],
        parent=parent,
        created=sealed.timestamp(),
        reason=reason,
        rollbacks=list(rollbacks),
    )


def superseded(store: Store, why: str) -> SupersededError:
    return SupersededError(
        f"Another job has taken over {store.url}: {why}. Nothing of its work was changed. "
        "Stop this job, or give it a location of its own."
    )


def claim_attempt(store: Store, attempt: Attempt) -> None:
    """Take the attempt's number, or raise `SupersededError`. Claiming it twice is harmless."""
    won = store.create(attempt_key(attempt.attempt), sealed.seal(attempt))
    # Read back, because some stores overwrite where they should refuse.
    if not won or read_attempt(store, attempt.attempt) != attempt:
        raise superseded(store, f"it claimed attempt {attempt.attempt} first")


def start_anew(store: Store) -> bool:
    """End the line, if it has checkpoints, so that nothing resumes from them. They go after the next commit."""
    run = Run(store)
    if has_checkpoints := next(run.line(), None) is not None:
        claim_attempt(store, new_attempt(run.next_attempt, None, "anew"))
    return has_checkpoints


def check_none_later(store: Store, attempt: Attempt) -> None:
    """Raise `SupersededError` if a later attempt has been claimed."""
    newest = max(claimed_numbers(store), default=0)
    if newest > attempt.attempt:
        raise superseded(store, f"it claimed attempt {newest}, and this job is attempt {attempt.attempt}")


def check_still_newest(store: Store, attempt: Attempt) -> None:
    """Raise `SupersededError` if another job has claimed this attempt's number, or a later one."""
    check_none_later(store, attempt)
    stored = read_attempt(store, attempt.attempt)
    if stored is not None and stored.token != attempt.token:
        raise superseded(store, f"attempt {attempt.attempt} is now its own")


def check_job_still_newest(store: Store) -> None:
    """For a job that has been restarted: raise `SupersededError` if another took the run from its earlier self."""
    if not (job := os.environ.get(JOB_VARIABLE)):
        return
    numbers = claimed_numbers(store)
    for number in reversed(numbers[-_MOST_SINCE_A_RESTART:]):
        if (attempt := read_attempt(store, number)) and attempt.token.startswith(job):
            if number != numbers[-1]:
                raise superseded(store, f"it claimed attempt {numbers[-1]}, and this job was attempt {number}")
            return


class Link(NamedTuple):
    """What an attempt says of the line before it."""

    parent: Cut | None
    reach: Mapping[int, int | None] = {}

    @classmethod
    def of(cls, claim: Attempt) -> Link:
        return cls(claim.parent, claim.reach or {})


def _folders_in(listing: Listing) -> list[Folder]:
    return sorted(filter(None, map(Folder.parse, listing.folders)))


class Run:
    """One look at a run. A store that cannot be listed raises; it never looks empty."""

    def __init__(self, store: Store, links: dict[int, Link] | None = None) -> None:
        """`links` has what earlier looks read from claims, which never change. This look adds to it."""
        self.store, self._lasting_links = store, {} if links is None else links
        listing = store.list("")
        self.is_lone_checkpoint = RECORD_NAME in listing.files
        self.has_marks = MARKS in listing.folders
        self.folders = _folders_in(listing)
        # Listed second: a writer claims before it makes a folder, so no folder's claim is missed.
        self.claimed = claimed_numbers(store) if ATTEMPTS in listing.folders else []
        self._links: dict[int, Link | None] = {}
        self._links_read = 0

    @property
    def next_attempt(self) -> int:
        return 1 + max([*self.claimed, *(folder.attempt for folder in self.folders)], default=0)

    def _link_of(self, number: int) -> Link | None:
        """None if nothing readable says what the attempt continued from."""
        if number not in self._links:
            if number not in self._lasting_links:
                self._links_read += 1
                if self._links_read == LAG and self.index:
                    self.take_links(self.index)
            self._links[number] = self._lasting_links.get(number) or self._read_link(number)
        return self._links[number]

    @cached_property
    def index(self) -> RunIndex | None:
        return read_index(self.store) if self.has_marks else None

    def take_links(self, stored: RunIndex) -> None:
        for number, parent in stored.parents.items():
            self._lasting_links.setdefault(number, Link(parent))

    def parents(self) -> dict[int, Cut | None]:
        """For an index: what the claims along the line say. A claim with a reach is left out, as it says more."""
        walked = [number for number, _ in self._walk({folder.attempt for folder in self.folders})]
        links = {number: self._lasting_links.get(number) for number in walked}
        return {number: link.parent for number, link in links.items() if link and not link.reach}

    def _read_link(self, number: int) -> Link | None:
        if attempt := read_attempt(self.store, number):
            return self._lasting_links.setdefault(number, Link.of(attempt))
        # Records repeat the cut, for runs that were put together from checkpoint folders. Such a run
        # may mix the first attempts of several, so "no parent" ends the line only when a claim says it.
        for folder in self.folders:
            if folder.attempt == number:
                with suppress(NotFoundError, CorruptError):
                    parent = Stored(self.store, folder).summary().parent
                    return Link(parent) if parent else None
        return None

    def _walk(self, held: Collection[int], start: Cut | None = None) -> Iterator[tuple[int, float]]:
        """The attempts on the line, newest first, each with its last step there.

        Claims are read only as far as the caller goes, and as it takes to place the attempts in `held`.
        """
        last_attempt, last_step = (start.attempt, start.step) if start else (math.inf, math.inf)
        earlier = sorted(held)
        for number in sorted({*self.claimed, *held}, reverse=True):
            if number > last_attempt:
                continue
            yield number, last_step
            del earlier[bisect.bisect_left(earlier, number) :]
            if not earlier:
                return
            # Where a link is lost, the attempt before it is the best guess, and hides nothing.
            if (link := self._link_of(number)) is None:
                continue
            if link.parent is None:
                return
            if all(each in link.reach for each in earlier):
                reached = ((each, link.reach[each]) for each in reversed(earlier))
                yield from ((each, min(step, last_step)) for each, step in reached if step is not None)
                return
            last_attempt, last_step = link.parent.attempt, min(last_step, link.parent.step)

    def reach_from(self, head: Cut) -> dict[int, int | None] | None:
        """For the claim that continues from `head`, if the walk to the oldest folder has become long."""
        held = {folder.attempt for folder in self.folders}
        steps = {number: int(step) for number, step in self._walk(held, head)}
        is_certain = self._links.keys() <= self._lasting_links.keys() and all(
            link is None or link.parent is None or link.parent.attempt in self.claimed
            for link in [Link(head), *self._links.values()]
        )
        if not is_certain or len(self._links) < _LINKS_WORTH_A_REACH:
            return None
        return {number: steps.get(number) for number in sorted(held)}

    def rollbacks(self) -> list[Rollback]:
        """Those of the newest attempt that says. Each attempt repeats its predecessor's."""
        for number in reversed(self.claimed):
            if attempt := read_attempt(self.store, number):
                return attempt.rollbacks
        return []

    def reached(self) -> int:
        """A step that the run is known to have come to, whether or not its checkpoint is left."""
        link = self._link_of(self.claimed[-1]) if self.claimed else None
        return link.parent.step if link and link.parent else 0

    def line_folders(self, elsewhere: Iterable[Folder] = ()) -> Iterator[Folder]:
        """Of the run's folders and those `elsewhere`, the ones on the line, newest first, with or without a record."""
        by_attempt: dict[int, list[Folder]] = {}
        for folder in sorted({*self.folders, *elsewhere}, reverse=True):
            by_attempt.setdefault(folder.attempt, []).append(folder)
        for number, last_step in self._walk(by_attempt):
            yield from (folder for folder in by_attempt.get(number, ()) if folder.step <= last_step)

    def line(self, *, replaced: bool = False, wanted: Callable[[int], bool] = lambda step: True) -> Iterator[Stored]:
        """The committed checkpoints on the line, newest first, damaged ones included.

        With `replaced`, also the earlier saves of a step that was saved again. After the newest checkpoint, only the
        steps that are `wanted` are looked for.
        """
        if (newest := self._newest()) is None:
            return
        yield Stored(self.store, newest)
        seen = {newest.step}
        for folder in itertools.dropwhile(lambda folder: folder != newest, self.line_folders()):
            if (
                folder != newest
                and wanted(folder.step)
                and (replaced or folder.step not in seen)
                and (stored := Stored(self.store, folder)).exists()
            ):
                seen.add(folder.step)
                yield stored

    def at(self, step: int) -> Stored | None:
        """The line's checkpoint of `step`."""
        return next((each for each in self.line(wanted=step.__eq__) if each.place.step == step), None)

    def newest_steps(self) -> str:
        """For an error's message; empty if the line is."""
        steps = [str(each.place.step) for each in itertools.islice(self.line(), 11)]
        return ", ".join(reversed(steps[:10] + ["..."] * (len(steps) > 10)))

    def _newest(self) -> Folder | None:
        """A folder without a record may have been pruned after a commit that this look has missed.

        Passing over it could then find an old milestone, or nothing, so that takes two looks that agree.
        """
        before = None
        while True:
            passed, newest = [], None
            for folder in self.line_folders():
                if Stored(self.store, folder).exists():
                    newest = folder
                    break
                passed.append(folder)
            if not passed or passed == before:
                return newest
            before, self.folders = passed, _folders_in(self.store.list(""))

    def given_up(self) -> list[Folder]:
        """The folders from before the run last started anew."""
        for number in reversed(self.claimed):
            if not (earlier := [folder for folder in self.folders if folder.attempt < number]):
                break
            if (claim := read_attempt(self.store, number)) and claim.reason == "anew":
                return earlier
        return []

    def check_never_committed(self) -> None:
        """Given an empty line, raise unless the run is truly new."""
        remedy = "Nothing was deleted. To start afresh, use a new location or empty this one."
        newest = read_attempt(self.store, self.claimed[-1]) if self.claimed else None
        for folder in sorted(set(self.folders) - set(self.given_up()), reverse=True):
            if (stored := Stored(self.store, folder)).exists():
                if newest and newest.reason == "rollback" and not stored.summary().healthy:
                    raise CorruptError(
                        f"The guard has left {self.store.url} no healthy checkpoint to go on from. To go on from "
                        f'one that it turned down, start a new run with init_from=Fork("{stored.url}"). {remedy}'
                    )
                raise CorruptError(
                    f"{self.store.url} has lost the checkpoints that its last attempt continued from. Others "
                    f"remain, such as {stored.url}; copy one into a new run to go on from it. {remedy}"
                )
        if newest and (cut := newest.parent) and not newest.local_only:
            raise CorruptError(f"{self.store.url} had a checkpoint at step {cut.step}, but now it has none. {remedy}")
