"""Putting a `Core` and a `Loop` together, for a Checkpointer or for a framework's adapter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from datetime import timedelta
from typing import Any

from waypost.cluster.groups import Ranks
from waypost.events import Event
from waypost.format.config import to_yaml
from waypost.loading.load import LoadOptions
from waypost.options import RunOptions, settled
from waypost.recovery import environment
from waypost.recovery.context import ContextListener
from waypost.recovery.status import StatusListener, own_status
from waypost.recovery.tier.settings import Local, chosen
from waypost.run.names import check_step
from waypost.run.retention import Keep
from waypost.saving.overlap import WhatOverlaps
from waypost.saving.schedule import Schedule
from waypost.state.accelerate import with_prepared
from waypost.state.findings import Globs
from waypost.state.markers import check_state
from waypost.storage.locations import Location, StorageOptions, is_open_to_parent
from waypost.training.callback import Callback, check_callback
from waypost.training.closing import Closing
from waypost.training.core import Core, Framework
from waypost.training.exchange import Exchange
from waypost.training.guard import Guard
from waypost.training.loop import Loop
from waypost.training.observer import Observer
from waypost.training.position import Position
from waypost.training.recorder import Recorder
from waypost.training.restoring import InitFrom, RestoreEvent, Restoring
from waypost.training.signals import StopSignals


def assemble(
    owner: object,
    location: Location | None,
    state: MutableMapping[str, Any],
    ranks: Ranks,
    *,
    every: int | str | timedelta | None,
    keep: Keep | None,
    local: Local | None,
    guard: Guard | None,
    allow_missing: str | Iterable[str],
    allow_extra: str | Iterable[str],
    on_event: Callable[[Event], object] | None,
    stop_on: Iterable[int | str] | int | str,
    prefix_strategy: Callable[[int], str] | None,
    storage_options: StorageOptions | None,
    allow_unsaved: str | Iterable[str] = (),
    mtbf: str | timedelta | None = None,
    max_failed_saves: int | None = None,
    config: Any = None,
    init_from: InitFrom = None,
    on_restore: Callable[[RestoreEvent], object] | None = None,
    overlap: WhatOverlaps = False,
    framework: Framework | None = None,
) -> tuple[Core, Loop, Closing]:
    """The keywords are the Checkpointer's. For `owner`, see `Closing`."""
    check_state(state, to_load=True)
    state = with_prepared(state)
    if not isinstance(guard, Guard | None):
        raise TypeError(f"guard must be a waypost.Guard(...) or None, not {guard!r}.")
    if max_failed_saves is not None and check_step(max_failed_saves, name="max_failed_saves") < 1:
        raise ValueError("max_failed_saves must be at least 1, which raises the first failure.")
    check_callback(on_event)
    if not (isinstance(overlap, bool) or overlap == "snapshots"):
        raise TypeError(f'overlap must be True or False, or "snapshots" for those of a GPU only; not {overlap!r}.')
    if location is None and local is None:  # The environment's folder is every job's.
        raise ValueError("location=None leaves nowhere to save. Give a location, or local=waypost.Local(path).")
    signals, observer, position = StopSignals(stop_on), Observer(state, guard), Position()
    missing, extra = Globs(allow_missing, name="allow_missing"), Globs(allow_extra, name="allow_extra")
    options = settled(
        RunOptions(
            client="checkpointer",
            location=location,
            storage_options=storage_options,
            keep=keep,
            local=chosen(local),
            schedule=Schedule(every, mtbf),
            stops_on_signals=bool(signals.signals),
        )
    )
    if options.keep and options.schedule:
        options.schedule.insist_on(options.keep.every, options.keep.weights_every)
    core = Core(
        options,
        ranks,
        state,
        observer=observer,
        config=None if config is None else to_yaml(config),
        framework=framework or Framework(),
        prefix_strategy=prefix_strategy,
        overlap=overlap,
        max_failed_saves=max_failed_saves,
        allow_unsaved=Globs(allow_unsaved, name="allow_unsaved"),
        # `waypost run` sets up a tier with every="auto" by itself.
        is_tier_asked_for=options.local is not None and (local is not None or options.local.every != "auto"),
    )
    _add_listeners(core, options, guard, on_event)
    kind = Loop
    if environment.is_rescue():
        from waypost.training.rescue import RescueLoop

        kind, init_from = RescueLoop, None
    to_resume = LoadOptions(
        allow_missing=missing,
        allow_extra=extra,
        reports_extra=framework is None,
        to_resume=True,
        caller="resume",
        tracker=core.tracker,
    )
    restoring = Restoring(
        core=core,
        position=position,
        observer=observer,
        storage_options=options.storage_options,
        options=to_resume,
        init_from=init_from,
        on_restore=on_restore,
    )
    loop = kind(core, position=position, observer=observer, restoring=restoring, signals=signals)
    closing = Closing(loop, owner)
    core.warm()
    core.tracker.start()
    signals.listen()
    return core, loop, closing


def _add_listeners(
    core: Core, options: RunOptions, guard: Guard | None, on_event: Callable[[Event], object] | None
) -> None:
    rules = filter(None, (options.keep.lowest, options.keep.highest)) if options.keep else ()
    watched = [*(rule if isinstance(rule, str) else rule[0] for rule in rules), *(guard.metrics if guard else ())]
    folder, recorder = core.tier.folder, Recorder(core.journal_store, core.ranks, core.events, watched)
    core.listen(ContextListener(folder and (folder.path, folder.interval_s)))
    if status := own_status():
        needs_script = bool(options.storage_options) or not is_open_to_parent(core.url)
        core.listen(listener := StatusListener(status, folder.to_hand_in if folder else None, needs_script))
        core.tracker.on_step(listener.optimizer_stepped)
    # In this order, so that each has heard the last from the one before when it is told of the close.
    core.listen(Exchange(core.ranks, core.events, recorder))
    core.listen(recorder)
    if on_event:
        core.listen(Callback(on_event, core.events))
