"""Bringing the state back: resuming, starting from other weights, and rolling back."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import yaml
from torch import nn

from waypost import api
from waypost.data import Batches
from waypost.errors import CheckpointError, NotFoundError, SpikeError
from waypost.events import LoadReport
from waypost.format import config as configs
from waypost.format.record import Cut, Rollback
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.load import Load, Loaded, LoadOptions, load_into
from waypost.recovery import environment
from waypost.run.line import check_job_still_newest
from waypost.run.writer import RunWriter
from waypost.state.markers import Trainable
from waypost.state.modules import as_modules
from waypost.state.survey import find
from waypost.storage.locations import Location, open_store
from waypost.training.guard import Alarm
from waypost.training.meeting import Meetings

log = logging.getLogger("waypost")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoreEvent:
    """What `on_restore` is told after a load."""

    reason: Literal["resume", "fallback", "rollback", "init"]
    from_step: int | None
    """The step that was left: the spike's, the newest that was passed over, or where this process was."""
    to_step: int
    report: LoadReport | None
    """None after an `init_from` function."""


class Hooks(NamedTuple):
    init_from: Location | Checkpoint | Callable[..., object] | None
    on_restore: Callable[[RestoreEvent], object] | None
    config: bytes | None


class Restoring:
    def __init__(
        self,
        state: MutableMapping[str, Any],
        writer: RunWriter,
        options: LoadOptions,
        meetings: Meetings,
        hooks: Hooks,
        how: Callable[..., Load] | None,
    ) -> None:
        if hooks.on_restore is not None and not callable(hooks.on_restore):
            raise TypeError(f"on_restore must be a function of one event, not {hooks.on_restore!r}.")
        if not (hooks.init_from is None or callable(hooks.init_from) or isinstance(hooks.init_from, Checkpoint)):
            open_store(hooks.init_from, options.storage_options)
        if not (hooks.init_from is None or callable(hooks.init_from) or _models(state)):
            raise ValueError("init_from loads the state's models, but it has none. Give a function instead.")
        self._state, self._writer, self._options, self._meetings, self._hooks = state, writer, options, meetings, hooks
        self._how = how
        warn_of_mistakes(state, hooks.init_from)
        self.rollbacks: list[Rollback] = []
        self.on_loaded: Callable[[Loaded], None] = lambda loaded: None
        """Called as soon as the state is back, before the run or the user's hooks are touched."""
        self.on_overwrite: Callable[[], None] = lambda: None
        self.url = writer.store.url

    def resume(
        self,
        step: int | None,
        *,
        at: int | None,
        before: int | None,
        may_be_empty: bool,
        initialise: bool,
        rngs_since: str,
    ) -> Loaded:
        """`at` is the step that this process has come to, if it has trained or resumed before."""
        if at is None and environment.restart_count():
            self._meetings.on_first("resume()", lambda: check_job_still_newest(self._writer.store))
        options = dataclasses.replace(
            self._options, rewind=at is not None, before=before, on_overwrite=self.on_overwrite, rngs_since=rngs_since
        )
        loaded = load_into(self._state, self._writer.store, step, options, self._how)
        if loaded.report is None and not may_be_empty:
            raise NotFoundError(f"There is no checkpoint at {self.url}.")
        self.on_loaded(loaded)
        self.rollbacks = loaded.rollbacks
        self._writer.resumed(_cut(loaded), loaded.next_attempt, self.rollbacks)
        if loaded.report is None:
            if initialise:
                self._initialise()
            return loaded
        self._skip(self.rollbacks)
        if self._meetings.rank == 0:
            self._log_config_changes(loaded)
        if loaded.passed_over is None:
            self._tell(RestoreEvent(reason="resume", from_step=at, to_step=loaded.report.step, report=loaded.report))
        else:
            event = RestoreEvent(
                reason="fallback", from_step=loaded.passed_over, to_step=loaded.report.step, report=loaded.report
            )
            self._tell(event)
        return loaded

    def roll_back(self, alarm: Alarm, limit: int) -> Loaded:
        what = f"At step {alarm.step}, {alarm.cause}."
        if len(self.rollbacks) >= limit:
            raise SpikeError(
                f"{what} The run has used its {limit} rollbacks, and nothing was deleted. "
                "Mend the cause, or raise max_rollbacks."
            )
        # If leaving out one step's batches did not help, the cause came earlier: leave out all since the
        # checkpoint, and where there is nothing between, the checkpoint itself is suspect.
        last = self.rollbacks[-1] if self.rollbacks else None
        again = last is not None and alarm.step <= last.step
        suspect = again and last is not None and alarm.step == last.to_step + 1
        loaded = self._load_before([alarm.step - 1] * suspect + [alarm.step], what)
        self.on_loaded(loaded)
        cut, report = _cut(loaded), loaded.report
        assert cut is not None and report is not None
        streams = find(self._state, Batches)
        skips = {
            name: (min(start, streams[name].position) if again else start, stop)
            for name, (start, stop) in alarm.skips.items()
            if name in streams and start < stop
        }
        rollbacks = [*self.rollbacks, Rollback(alarm.step, cut.step, alarm.cause, skips)]
        self._meetings.on_first("rollback", lambda: self._writer.roll_back(cut, rollbacks))
        self.rollbacks = rollbacks
        self._skip(rollbacks)
        if self._meetings.rank == 0:
            skipped = ", ".join(f"samples {start}-{stop} of {name}" for name, (start, stop) in skips.items())
            log.warning(
                "%s Rolled back to step %d (%d of %d), skipping %s.",
                *(
                    what,
                    cut.step,
                    len(rollbacks),
                    limit,
                    skipped or "nothing, as the state has no waypost.data.Batches",
                ),
            )
        self._tell(RestoreEvent(reason="rollback", from_step=alarm.step, to_step=cut.step, report=report))
        return loaded

    def disown(self, checkpoint: Checkpoint, alarm: Alarm) -> None:
        """Cut the line before the spike, past a checkpoint that was saved before the alarm was known."""
        cut = Cut(checkpoint.attempt, alarm.step - 1)
        self._meetings.on_first("rollback", lambda: self._writer.roll_back(cut, self.rollbacks))

    def _load_before(self, limits: Sequence[int], what: str) -> Loaded:
        for limit in limits:
            try:
                options = dataclasses.replace(self._options, rewind=True, before=limit, on_overwrite=self.on_overwrite)
                return load_into(self._state, self._writer.store, None, options, self._how)
            except NotFoundError:
                continue
        raise SpikeError(
            f"{what} There is no healthy checkpoint before it to roll back to. Mend the cause, or save sooner."
        )

    def _skip(self, rollbacks: Iterable[Rollback]) -> None:
        streams = find(self._state, Batches)
        for rollback in rollbacks:
            for name, (start, stop) in rollback.skips.items():
                if name in streams:
                    streams[name].skip(start, stop)

    def _initialise(self) -> None:
        source, report = self._hooks.init_from, None
        if source is None:
            return
        if callable(source):
            arguments = () if _takes_nothing(source) else (self._state,)
            self._meetings.together("init_from", lambda: source(*arguments))
        else:
            options = dataclasses.replace(
                self._options, cast=True, to_resume=False, weights_only=True, own=None, tracker=None
            )
            report = api.load_from(source, _models(self._state), None, options)
        self._tell(RestoreEvent(reason="init", from_step=None, to_step=0, report=report))

    def _tell(self, event: RestoreEvent) -> None:
        # Called on every rank, whether or not it has a hook, so that some may have none.
        self._meetings.together("on_restore", lambda: self._hooks.on_restore and self._hooks.on_restore(event))

    def _log_config_changes(self, loaded: Loaded) -> None:
        if self._hooks.config is None or loaded.stored is None:
            return
        try:
            before = Checkpoint(loaded.stored).config
        except CheckpointError as error:
            log.warning("The config could not be compared with the saved one: %s", error)
            return
        if before is not None and (
            changed := list(configs.changes(configs.as_plain(before), yaml.safe_load(self._hooks.config)))
        ):
            log.warning("The config has changed since %s: %s", loaded.stored.url, "; ".join(changed))


def _cut(loaded: Loaded) -> Cut | None:
    return Cut(loaded.summary.attempt, loaded.summary.step) if loaded.summary else None


def _models(state: MutableMapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in state.items() if as_modules(item)}


def _takes_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def warn_of_mistakes(state: Mapping[str, Any], init_from: object) -> None:
    for name, item in state.items():
        if type(item) is dict and item.keys() == {"state", "param_groups"}:
            log.warning(
                "%s is an optimizer's state_dict(), a copy that training leaves behind. Give the optimizer.", name
            )
    if callable(init_from) and (trainables := find(state, Trainable)):
        log.warning(
            "%s is a Trainable, whose frozen parameters are not saved, and init_from runs only at the first start. "
            "Load those parameters yourself at every start, before resuming.",
            min(trainables),
        )
    elif init_from is not None and not callable(init_from):
        others = {name: item for name, item in state.items() if not as_modules(item)}
        for key in find(others, nn.Module):
            log.warning("init_from loads only the modules that are items of the state, so not %s.", key)
