"""Bringing the state back: resuming, starting from other weights, and rolling back."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, Literal, TypeAlias

import yaml
from torch import nn

from waypost.api import load_from
from waypost.device import Accelerator
from waypost.errors import CheckpointError, NotFoundError, SpikeError
from waypost.events import (
    CheckpointAdopted,
    Event,
    LoadReport,
    RolledBack,
    SaveDone,
    StepsLost,
    UploadDone,
    Waiting,
    WeightsRead,
)
from waypost.format import config as configs
from waypost.format.record import Cut, Rollback
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.load import LoadOptions
from waypost.loading.sources import RunSource
from waypost.recovery import environment
from waypost.recovery.renamed import note_resumed, refuse_another_run
from waypost.recovery.status import reached_before
from waypost.run.line import check_job_still_newest
from waypost.run.steps import AT_STEP
from waypost.state.markers import EPOCHS, PerRank, Trainable
from waypost.state.module_view import as_modules
from waypost.state.optimizer_view import is_optimizer_like
from waypost.state.streams import global_streams
from waypost.state.survey import Behind, find
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.training.core import Core
from waypost.training.fork import Fork
from waypost.training.guard import Alarm
from waypost.training.observer import Observer
from waypost.training.origin import Origin, Origins
from waypost.training.position import Position

log = logging.getLogger("waypost")

InitFrom: TypeAlias = Location | Checkpoint | Fork | Callable[..., object] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoreEvent:
    """What `on_restore` is told after a load."""

    reason: Literal["resume", "fallback", "rollback", "init", "fork"]
    from_step: int | None
    """The step that was left: the spike's, the newest that was passed over, or where this process was."""
    to_step: int
    report: LoadReport | None
    """None after an `init_from` function."""


@dataclasses.dataclass(kw_only=True)
class Restoring:
    core: Core
    position: Position
    observer: Observer
    storage_options: StorageOptions | None
    options: LoadOptions
    init_from: InitFrom
    on_restore: Callable[[RestoreEvent], object] | None

    def __post_init__(self) -> None:
        self.state, self.config = self.core.state, self.core.config
        if self.on_restore is not None and not callable(self.on_restore):
            raise TypeError(f"on_restore must be a function of one event, not {self.on_restore!r}.")
        where = self.init_from.location if isinstance(self.init_from, Fork) else self.init_from
        if not (self.init_from is None or callable(self.init_from) or isinstance(where, Checkpoint)):
            _check_location(where, self.storage_options)
        if not (isinstance(self.init_from, Fork | None) or callable(self.init_from) or _models(self.state)):
            raise ValueError("init_from loads the state's models, but it has none. Give a function instead.")
        _warn_of_mistakes(self.state, self.init_from)
        self._place: PerRank[Any] = PerRank(None, on_resize=itemgetter(0))
        own = ChainMap({EPOCHS: self._place}, self.observer.own_state)
        self.options = dataclasses.replace(self.options, own=own)
        self._ranks, self._writer = self.core.ranks, self.core.writer
        self._rollbacks: list[Rollback] = []
        self._origins, self._has_let_go = None, False
        if isinstance(self.init_from, Fork):
            self._origins = Origins(self.init_from, self.core.store, self.storage_options)
            self.core.listen(self._let_go_of_the_origin)

    def loaded(self, step: int, *, is_of_a_fork: bool = False) -> None:
        """As soon as the state is back, before the run or the user's hooks are touched."""
        self.observer.restored()
        if self.core.best:
            self.core.best.forget()
        self.position.loaded(step, self._place.obj, is_of_a_fork=is_of_a_fork)

    def load_again(self) -> None:
        """What was last loaded, as part of that resume or rollback."""
        position = self.position
        unfinished = position.unfinished
        if position.is_of_a_fork:
            assert isinstance(self.init_from, Fork)
            self._fork(self.init_from, rewind=True)
        else:
            self._load(self.core.source(step=position.completed), rewind=True)
        self._skip(self._rollbacks)
        self.observer.restored()
        position.restored()
        if unfinished is not None:
            position.begin_step(unfinished)

    def resume(self, step: int | None, *, before: int | None, rngs_since: str) -> tuple[RunSource, LoadReport | None]:
        """There is no report if the job starts from step 0."""
        try:
            return self._resume(step, before, rngs_since)
        except NotFoundError:
            if self.position.unfinished is None or step is not None:
                raise
            raise self.position.nowhere_to_go_back() from None

    def _resume(self, step: int | None, before: int | None, rngs_since: str) -> tuple[RunSource, LoadReport | None]:
        at = self.position.completed
        if at is None and environment.restart_count():
            self._ranks.from_first("resume()", lambda: check_job_still_newest(self.core.store))
        source = self.core.source(step=step, before=before)
        report = self._load(source, rewind=at is not None, rngs_since=rngs_since)
        if report is None and self.position.unfinished is not None:
            raise NotFoundError(f"There is no checkpoint at {self.core.store.url}.")
        if report is None and at is None and environment.restart_count():
            self._ranks.from_first("resume()", partial(refuse_another_run, self.core.url))
        fork = self.init_from if isinstance(self.init_from, Fork) and not report else None
        if fork:
            report = self._fork(fork, rewind=at is not None, rngs_since=rngs_since)
        note_resumed(self.core.url)
        self.position.overwriting()
        self.core.continue_from(source)
        self.loaded(report.step if report else 0, is_of_a_fork=fork is not None)
        self._rollbacks = source.rollbacks
        if at is None and step is None and self._ranks.rank == 0:
            reached = max(source.reached(), reached_before(self.core.store.url))
            if reached > (done := report.step if report else 0):
                self.core.emit(StepsLost(done, reached))
        if fork and report:
            self._tell(RestoreEvent(reason="fork", from_step=None, to_step=report.step, report=report))
            return source, report
        if report is None or source.stored is None:
            self._initialise()
            return source, report
        self._skip(self._rollbacks)
        if self._ranks.rank == 0:
            self._log_config_changes(Checkpoint(source.stored))
        if (passed_over := source.offer.passed_over) is None:
            self._tell(RestoreEvent(reason="resume", from_step=at, to_step=report.step, report=report))
        else:
            self._tell(RestoreEvent(reason="fallback", from_step=passed_over, to_step=report.step, report=report))
        return source, report

    def roll_back(self, alarm: Alarm, limit: int) -> None:
        what = f"At step {alarm.step}, {alarm.cause}."
        if len(self._rollbacks) >= limit:
            raise SpikeError(
                f"{what} The run has used its {limit} rollbacks, and nothing was deleted. "
                "Mend the cause, or raise max_rollbacks."
            )
        again = bool(self._rollbacks) and alarm.step <= self._rollbacks[-1].step
        in_vain = self._rollbacks[-1].to_step if again and not alarm.is_of_replicas else None
        limits = self.core.tier.rollback_limits(alarm.step, of_replicas=alarm.is_of_replicas, in_vain=in_vain)
        source, report = self._load_before(limits, what)
        cut = source.cut
        assert cut is not None
        self.core.adopt(source)
        self.loaded(cut.step)
        streams = self.observer.streams()
        skips = {
            name: (min(start, streams[name].position) if again else start, stop)
            for name, (start, stop) in alarm.skips.items()
            if name in streams and start < stop
        }
        rollbacks = [*self._rollbacks, Rollback(alarm.step, cut.step, alarm.cause, skips)]
        self._ranks.from_first("rollback", lambda: self._writer.roll_back(cut, rollbacks))
        self._rollbacks = rollbacks
        self._skip(rollbacks)
        event = RolledBack(alarm.step, cut.step, alarm.cause, skips, len(rollbacks), limit, alarm.is_of_replicas)
        self.core.emit(event)
        self._tell(RestoreEvent(reason="rollback", from_step=alarm.step, to_step=cut.step, report=report))

    def disown_suspects(self, alarm: Alarm) -> None:
        """Cut the line before the spike, past any checkpoint that was saved before the alarm was known."""
        self.core.tier.distrust(since=alarm.step)
        self.observer.set_alarm(alarm)  # So that a save after the error is caught is marked on every rank.
        self.core.emit(Waiting())
        if failure := self.core.tier.settle(forgive=True):
            raise failure
        if (last := self.core.last_save(at_location=False)) and last.step >= alarm.step > 0:
            first_suspect = self.core.tier.rollback_limits(alarm.step, of_replicas=alarm.is_of_replicas, in_vain=None)[
                -1
            ]
            cut = Cut(last.wait().attempt, max(0, first_suspect - 1))
            self._ranks.from_first("rollback", lambda: self._writer.roll_back(cut, self._rollbacks))

    def _load(self, source: RunSource, **changes: Any) -> LoadReport | None:
        options = dataclasses.replace(self.options, on_overwrite=self.position.overwriting, **changes)
        self._place.obj = None
        return self.core.load(source, options)

    def _load_before(self, limits: Sequence[int], what: str) -> tuple[RunSource, LoadReport | None]:
        for limit in limits:
            source = self.core.source(before=limit)
            with suppress(NotFoundError):
                return source, self._load(source, rewind=True)
        raise SpikeError(
            f"{what} There is no healthy checkpoint before it to roll back to. Mend the cause, or save sooner."
        )

    def _skip(self, rollbacks: Iterable[Rollback]) -> None:
        streams = self.observer.streams()
        for rollback in rollbacks:
            for name, (start, stop) in rollback.skips.items():
                if name in streams:
                    streams[name].skip(start, stop)

    def _fork(self, fork: Fork, **changes: Any) -> LoadReport:
        options = dataclasses.replace(
            self.options,
            rename=fork.rename,
            grow=fork.grow,
            without=fork.without,
            caller="fork",
            on_overwrite=self.position.overwriting,
            **changes,
        )
        origins, storage_options = self._origins, self.storage_options
        assert origins is not None
        origin = self._ranks.from_first("resume()", origins.earlier, Origin | None)
        where = origins.url_of(origin.below) if origin else fork.location
        report = load_from(where, self.state, options, self._ranks, storage_options)
        self.core.emit(WeightsRead())
        origin = origin or self._ranks.from_first("resume()", lambda: origins.note(report.url), Origin | None)
        for name, stream in self.observer.streams().items():
            if not (fork.without.covers(name) or name in report.missing):
                for rollback in origin.rollbacks if origin else ():
                    for stored_name, skip in rollback.skips.items():
                        if fork.rename(stored_name) == name:
                            stream.skip(*skip)
        return report

    def _let_go_of_the_origin(self, event: Event) -> None:
        """Once the fork has a checkpoint at its location."""
        is_there = isinstance(event, UploadDone) or (isinstance(event, SaveDone) and event.is_at_location)
        is_there |= isinstance(event, CheckpointAdopted) and event.step_at_location is not None
        if is_there and event.rank == 0 and self._origins and not self._has_let_go:
            self._has_let_go = True
            self._origins.let_go()

    def _initialise(self) -> None:
        source, report = self.init_from, None
        if source is None or isinstance(source, Fork):
            return
        if callable(source):
            arguments = () if _takes_nothing(source) else (self.state,)
            self._ranks.together("init_from", lambda: source(*arguments))
        else:
            options = dataclasses.replace(
                self.options, cast=True, to_resume=False, weights_only=True, own=None, tracker=None, caller="init"
            )
            report = load_from(source, _models(self.state), options, self._ranks, self.storage_options)
            self.core.emit(WeightsRead())
        self._tell(RestoreEvent(reason="init", from_step=None, to_step=0, report=report))

    def _tell(self, event: RestoreEvent) -> None:
        # A job that was never stopped has no resume, so what the hook draws then must not count.
        is_stop = self.on_restore and event.reason in ("resume", "fallback")
        streams = global_streams(Accelerator.find(may_start=False)).values() if is_stop else ()
        restored = [(stream, stream.get()) for stream in streams]
        # Called on every rank, whether or not it has a hook, so that some may have none.
        self._ranks.together("on_restore", lambda: self.on_restore and self.on_restore(event))
        for stream, state in restored:
            stream.set(state)

    def _log_config_changes(self, checkpoint: Checkpoint) -> None:
        if self.config is None:
            return
        try:
            before = checkpoint.config
        except CheckpointError as error:
            log.warning("The config could not be compared with the saved one: %s", error)
            return
        if before is not None and (
            changed := list(configs.changes(configs.as_plain(before), yaml.safe_load(self.config)))
        ):
            log.warning("The config has changed since %s: %s", checkpoint.url, "; ".join(changed))


def _check_location(where: Any, storage_options: StorageOptions | None) -> None:
    """Without looking at it, since it is needed only at the first start."""
    open_store(re.sub(f"{AT_STEP}/?$", "", where) if isinstance(where, str) else where, storage_options)


def _models(state: MutableMapping[str, Any]) -> dict[str, Any]:
    """Where no item is a model: the wrappers that hold a model, and no optimizer."""
    if models := {name: item for name, item in state.items() if as_modules(item)}:
        return models
    behind = {name: Behind({name: item}) for name, item in state.items() if not is_optimizer_like(item)}
    return {name: state[name] for name, found in behind.items() if found.views and not found.optimizers}


def _takes_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def _warn_of_mistakes(state: Mapping[str, Any], init_from: object) -> None:
    """Those in a state that no save would show."""
    if callable(init_from) and (trainables := find(state, Trainable)):
        log.warning(
            "%s is a Trainable, whose frozen parameters are not saved, and init_from runs only at the first start. "
            "Load those parameters yourself at every start, before resuming.",
            min(trainables),
        )
    elif not (isinstance(init_from, Fork | None) or callable(init_from)):
        others = {name: item for name, item in state.items() if not as_modules(item)}
        for key in find(others, nn.Module):
            log.warning("init_from loads only the modules that are items of the state, so not %s.", key)
