"""The drill's part inside a user's script: a plugin that moves its run to a scratch folder, listens, and kills.

It imports no torch, since the script may have yet to set up the environment for that.
"""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import msgspec

from waypost.drill.kills import die
from waypost.drill.messages import (
    CutOff,
    Instructions,
    Kill,
    Message,
    Messenger,
    Opened,
    Peeked,
    RankResumed,
    RankStepped,
    Refused,
)
from waypost.drill.shield import Shield, ShieldedStore
from waypost.event_stream import subscribe
from waypost.events import Event, RestoreBegan, RestoreDone, SaveDone, SaveFailed, SaveRequested, StepDone, StepSettled
from waypost.options import RunOptions, override
from waypost.recovery import environment
from waypost.run.retention import Keep
from waypost.saving.schedule import Schedule
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store, wrap_stores

log = logging.getLogger("waypost")

INSTRUCTIONS = "WAYPOST_DRILL"
_AWAIT_END_S = 60
_REFUSAL = (
    "it saves with waypost.save() or a DCP Writer before it has a Checkpointer, and only a "
    "Checkpointer tells the drill of steps and resumes. Let a waypost.Checkpointer save the state."
)


def install() -> None:
    plugin = _Plugin(msgspec.json.decode(os.environ[INSTRUCTIONS], type=Instructions))
    wrap_stores(plugin.shield)
    override(plugin.redirect)
    subscribe(plugin.listen)


class _Plugin:
    def __init__(self, instructions: Instructions) -> None:
        self._kill, self._last_step = instructions.kill, instructions.last_step
        self._messenger, self._shield = Messenger(instructions.messages), Shield(Path(instructions.scratch))
        self._run: str | None = None
        self._is_resuming = self._has_failed = False

    def shield(self, store: Store) -> Store:
        if not self._shield.is_twin(store.url):
            return ShieldedStore(store, self._shield)
        if store.url != self._run:
            return store
        from waypost.drill.digests import ScratchRun

        return ScratchRun(store.url, self._kill, self._messenger)

    def redirect(self, options: RunOptions) -> RunOptions:
        if options.client == "function" and self._run is None:
            self._halt(Refused(_REFUSAL))
        location = options.local.path if options.location is None and options.local else options.location
        assert location is not None
        scratch, real = self._claim(location, options.storage_options)
        if options.client == "function":
            return replace(options, location=scratch)
        self._run = scratch
        self._messenger.tell(Opened(real))
        # Without any of these the real job saves only when the script says so, and then so must this one.
        is_scheduled = (options.schedule and options.schedule.is_set) or options.local or options.stops_on_signals
        os.environ[environment.RESUME] = "1"  # As under `waypost run`, a trainer need not be told to resume.
        os.environ[environment.SWITCH[0]] = "0"  # So that the recovery context shows no tier either.
        schedule, keep = Schedule(1 if is_scheduled else None), options.keep or Keep(last=2)
        return replace(options, location=scratch, schedule=schedule, keep=keep, local=None)

    def listen(self, event: Event) -> None:
        match event if event.run == self._run else None:
            case RestoreBegan("resume"):
                self._is_resuming = True
                log.addHandler(self._messenger)  # A resume's warnings may name the cause of a difference.
            case RestoreDone(step) if self._is_resuming:
                self._is_resuming = False
                log.removeHandler(self._messenger)
                if event.rank == 0:
                    self._messenger.tell(RankResumed(step))
            case SaveDone() | SaveFailed():
                self._has_failed = isinstance(event, SaveFailed)
            case StepDone(step) | SaveRequested(step):
                if event.rank == 0:
                    self._messenger.tell(RankStepped(step))
                # After the saves so far, so that one seed always leads to the same resumes.
                if self._kill and self._kill == Kill(step, event.rank, in_save=False) and self._saves_went_well():
                    die(self._kill, self._messenger)
            case StepSettled(step) if step >= self._last_step and self._saves_went_well():
                self._halt(CutOff())

    def _saves_went_well(self) -> bool:
        """Waits for them. If not, the script goes on until the failure is raised in it."""
        from waypost.saving.pending import await_writes

        await_writes(self._run or "")
        return not self._has_failed

    def _halt(self, message: Message) -> NoReturn:
        """Stop here, with no exception: the script's ending might upload what it takes for a trained model."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._messenger.tell(message)
        time.sleep(_AWAIT_END_S)  # The drill ends all ranks. One that left first would look like a failure.
        os._exit(1)

    def _claim(self, location: Location, storage_options: StorageOptions | None) -> tuple[str, str]:
        """The scratch folder that stands for the run, and the run's own name."""
        store = open_store(location, storage_options)
        if not isinstance(store, ShieldedStore):
            return store.url, store.url
        if not self._shield.claim(store.twin):
            self._halt(Peeked())
        return str(store.twin), store.real_url
