"""What Waypost does differently inside a drilled script. `waypost.drilled` is the way here."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from waypost.drill.digests import ScratchRun
from waypost.drill.kills import die
from waypost.drill.messages import CutOff, Instructions, Message, Messenger, Opened, Peeked, Refused, Resumed, Stepped
from waypost.drill.shield import Shield, ShieldedStore
from waypost.recovery import environment
from waypost.recovery.tier.settings import Local
from waypost.run.retention import Keep
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Schedule
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.training.loop import Loop
from waypost.training.signals import StopSignals

log = logging.getLogger("waypost")
_AWAIT_END_S = 60


class StandIn:
    def __init__(self, orders: str) -> None:
        self.orders = msgspec.json.decode(orders, type=Instructions)
        self.messenger, self._shield = Messenger(self.orders.events), Shield(Path(self.orders.scratch))
        self._run: str | None = None
        self._tier: str | None = None

    def shielded(self, store: Store) -> Store:
        """What `open_store` gives in place of `store`."""
        if not self._shield.is_twin(store.url):
            return ShieldedStore(store, self._shield)
        return ScratchRun(store.url, self.orders.kill, self.messenger) if store.url == self._run else store

    def adopt(
        self,
        location: Location | None,
        storage_options: StorageOptions | None,
        every: object,
        local: Local | None,
        signals: StopSignals,
        keep: Keep | None,
    ) -> tuple[str | None, Schedule, Keep]:
        """The location, schedule and retention that a Checkpointer gets in place of its own, with no local tier."""
        if settings := environment.local_settings():
            self._tier, os.environ[environment.SWITCH[0]] = settings[0], "0"
        tier = local.path if local else self._tier
        if (where := tier if location is None else location) is not None:
            self._run, real = self._claim(where, storage_options)
            self.messenger.tell(Opened(real))
        # Without any of these the real job saves only when the script says so, and then so must this one.
        is_scheduled = every is not None or tier is not None or bool(signals.signals)
        return None if where is None else self._run, Schedule(1 if is_scheduled else None), keep or Keep(last=2)

    def loop(self, **parts: Any) -> Loop:
        return _DrilledPilot(drill=self, **parts)

    def side_run(self, location: Location, storage_options: StorageOptions | None) -> str:
        """Where `waypost.save` saves instead."""
        if self._run is None:
            self.halt(
                Refused(
                    "it saves with waypost.save() or a DCP Writer before it has a Checkpointer, and only a "
                    "Checkpointer tells the drill of steps and resumes. Let a waypost.Checkpointer save the state."
                )
            )
        return self._claim(location, storage_options)[0]

    def refuse_framework(self) -> NoReturn:
        self.halt(
            Refused(
                "it uses the Lightning or Transformers adapter, where the framework decides when to save and how to "
                "resume. Run it twice into new locations, kill and restart one, and use `waypost diff --values`."
            )
        )

    def halt(self, event: Message) -> NoReturn:
        """Stop here, with no exception: the script's ending might upload what it takes for a trained model."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.messenger.tell(event)
        time.sleep(_AWAIT_END_S)  # The drill ends all ranks. One that left first would look like a failure.
        os._exit(1)

    def _claim(self, location: Location, storage_options: StorageOptions | None) -> tuple[str, str]:
        """The scratch folder that stands for the run, and the run's own name."""
        store = open_store(location, storage_options)
        if not isinstance(store, ShieldedStore):
            return store.url, store.url
        if not self._shield.claim(store.twin):
            self.halt(Peeked())
        return str(store.twin), store.real_url


@dataclass(kw_only=True)
class _DrilledPilot(Loop):
    drill: StandIn

    def resume(self, step: int | None, **how: Any) -> int:
        log.addHandler(self.drill.messenger)  # A resume's warnings may name the cause of a difference.
        try:
            step = super().resume(step, **how)
        finally:
            log.removeHandler(self.drill.messenger)
        if self.meetings.rank == 0:
            self.drill.messenger.tell(Resumed(step))
        return step

    def save_by_hand(self, step: int, metrics: Mapping[str, Any] | None, **how: Any) -> PendingSave:
        self._before_saving(step)
        save = super().save_by_hand(step, metrics, **how)
        self._after_saving(step)
        return save

    def between_steps(self, step: int, metrics: Mapping[str, Any] | None, **how: Any) -> PendingSave | None:
        self._before_saving(step)
        save = super().between_steps(step, metrics, **how)
        self._after_saving(
            step if self.position.completed is None else self.position.completed
        )  # It may have rolled back.
        return save

    def _before_saving(self, step: int) -> None:
        kill, rank = self.drill.orders.kill, self.meetings.rank
        if rank == 0:
            self.drill.messenger.tell(Stepped(step))
        if kill and (kill.step, kill.rank, kill.in_save) == (step, rank, False):
            self.wait()  # So that one seed always leads to the same resumes.
            die(kill, self.drill.messenger)

    def _after_saving(self, step: int) -> None:
        if step >= self.drill.orders.last_step:
            self.wait()
            self.drill.halt(CutOff())
