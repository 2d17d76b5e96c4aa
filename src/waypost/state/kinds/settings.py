"""Optimizer and scheduler settings that the script has changed since it was last run.

Each checkpoint holds what the script had constructed. On a resume there are three values of a setting: that one, what
the script constructs now, and what training had made of it. If the first two agree, the third comes back.
"""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import msgspec
import torch

from waypost.format.keys import OWN_ITEM
from waypost.format.values import ENTRY
from waypost.state import schedulers
from waypost.state.kinds.kind import Kind
from waypost.state.optimizer_view import groups_of, identity_of, is_optimizer_like, options_of, put_option
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.schedulers import Settings, plain_settings
from waypost.state.survey import MARK

log = logging.getLogger("waypost")

_KEY = f"{OWN_ITEM}/settings"
_RATES = ("lr", "initial_lr", "_last_lr", "base_lrs")
_PROGRESS = ("_last_lr", "last_epoch", "_step_count", "_is_initial", "_get_lr_called_within_step")
_NEED_STATE = ("amsgrad", "ams_bound", "centered")


class _Built(msgspec.Struct):
    """One optimizer or scheduler, as constructed."""

    kind: str
    groups: list[Settings] = []
    """An optimizer's options."""
    settings: Settings = {}
    """A scheduler's."""
    of: str | None = None
    """The key of a scheduler's optimizer."""
    steps: int | None = None
    """How far a scheduler had come at the save."""


_first_seen: dict[int, _Built] = {}
"""By id, for as long as the object lives: a later Checkpointer over it would see only what training has made of it."""


class Constructed:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.live: dict[str, Any] = {}
        self.built: dict[str, _Built] = {}
        for key, value in objects.items():
            if is_optimizer_like(value) and groups_of(value):
                groups = [plain_settings(options_of(group)) for group in value.param_groups]
                self._add(key, value, _Built(type(value).__name__, groups))
        owners = {identity_of(optimizer): key for key, optimizer in self.live.items()}
        found = {key: scheduler for key, value in objects.items() if (scheduler := schedulers.as_scheduler(value))}
        self.per_process = {id(found[key]) for key in found if schedulers.steps_for_each_process(objects[key])}
        parts = {id(part) for each in found.values() for part in schedulers.parts_of(each)}
        for key, scheduler in found.items():
            if id(scheduler) not in parts:
                parts.add(id(scheduler))  # It may also be there inside a wrapper.
                of = owners.get(identity_of(schedulers.optimizer_of(scheduler)))
                self._add(
                    key, scheduler, _Built(schedulers.kind_of(scheduler), [], schedulers.settings_of(scheduler), of)
                )

    def _add(self, key: str, value: Any, built: _Built) -> None:
        self.live[key] = value
        self.built[key] = msgspec.structs.replace(_first_seen.get(id(value), built), of=built.of)

    def settle(self) -> None:
        """From here on, the objects are training's."""
        for key, value in self.live.items():
            if id(value) not in _first_seen and type(value).__weakrefoffset__:
                _first_seen[id(value)] = self.built[key]
                weakref.finalize(value, _first_seen.pop, id(value), None).atexit = False


def save(walk: SaveWalk) -> None:
    if walk.is_early:
        return
    constructed: Constructed = walk.tracker.constructed
    constructed.settle()
    if constructed.built:
        each_now = {
            key: msgspec.structs.asdict(built)
            | {"steps": None if built.groups else schedulers.steps_of(constructed.live[key])}
            for key, built in constructed.built.items()
        }
        walk.own("settings", None, each_now)


def restore(restorer: Restorer) -> None:
    constructed: Constructed = restorer.tracker.constructed
    constructed.settle()
    before: dict[str, _Built] = {}
    if _KEY in restorer.source.entries and restorer.pick(_KEY):
        try:
            before = msgspec.convert(restorer.decode(ENTRY, _KEY), dict[str, _Built])
        except msgspec.ValidationError as error:
            raise restorer.malformed(_KEY, error) from None
    now = constructed.built
    for key, built in now.items():
        if built.groups or built.of is None:
            family = [key, *(name for name, each in now.items() if each.of == key)]
            if key in before:
                _Change(restorer, constructed, before, family).plan()
            elif restorer.is_stored(key):
                _plan_without_baseline(restorer, constructed, family)


def _plan_without_baseline(restorer: Restorer, constructed: Constructed, family: list[str]) -> None:
    def report(key: str) -> None:
        live, built = constructed.live[key], constructed.built[key]
        groups = [plain_settings(options_of(group)) for group in live.param_groups] if built.groups else []
        loaded = _Built("", groups, {} if built.groups else schedulers.settings_of(live))
        if differences := [
            f"{name} is {stored!r}, not {given!r}" for name, given, stored in _differences(built, loaded)
        ]:
            log.warning(
                "The checkpoint does not say how %s was constructed, so its stored values win over the script's: %s. "
                "To change one, set it after the resume.",
                *(key, "; ".join(differences[:12])),
            )

    for key in filter(restorer.is_stored, family):
        if not constructed.built[key].groups and MARK not in key and (stored := restorer.stored_fields(key)):
            ours = set(constructed.live[key].state_dict() or ())
            if stored - ours - set(_PROGRESS) - {"verbose"} and ours - stored - set(_PROGRESS):
                restorer.findings.problems.append(_another_class(key, constructed.built[key].kind, "another scheduler"))
        if restorer.terms.rank == 0:
            restorer.then(partial(report, key), Finishing.VALUES)


def _another_class(key: str, kind: str, stored: str) -> str:
    return (
        f"{key} is a {kind}, but was saved by {stored}, whose progress means nothing to it; to begin a new schedule "
        f"here, give it another name in the state, and list that in allow_missing= and {key!r} in allow_extra="
    )


def _differences(old: _Built, new: _Built) -> Iterator[tuple[str, Any, Any]]:
    pairs = [("", old.settings, new.settings)]
    for number, (one, other) in enumerate(zip(old.groups, new.groups, strict=False)):
        pairs.append((f" of group {number}" if len(new.groups) > 1 else "", one, other))
    for where, one, other in pairs:
        for name in other:
            if name in one and not _equal(one[name], other[name]) and schedulers.leaf(name) not in _PROGRESS:
                yield f"{name}{where}", one[name], other[name]


def _rate(built: _Built) -> float:
    rates = [each.get("lr") for each in built.groups] or built.settings.get("_last_lr", [])
    return float(sum(each for each in rates if isinstance(each, int | float)))


def _equal(one: Any, other: Any) -> bool:
    return bool(one == other) or repr(one) == repr(other)  # NaN too.


class _Change:
    """One optimizer and its schedulers; or a scheduler whose optimizer is not in the state."""

    def __init__(
        self, restorer: Restorer, constructed: Constructed, before: dict[str, _Built], family: list[str]
    ) -> None:
        self._restorer, self._live, self._key = restorer, constructed.live, family[0]
        self._per_process = constructed.per_process
        self._new = {key: constructed.built[key] for key in family}
        self._old = {key: before[key] for key in family if key in before}
        self._is_rescheduled = {key for key, each in before.items() if each.of == self._key} != set(family[1:])
        self._schedulers = [key for key in self._old if not self._new[key].groups]
        if self._new[self._key].groups:  # Groups are matched by their parameters, so they may be in another order.
            stored, live = self._old[self._key].groups, self._live[self._key].param_groups
            origins = (restorer.group_origins.get(id(group), number) for number, group in enumerate(live))
            groups = [
                stored[at] if at < len(stored) else ours
                for at, ours in zip(origins, self._new[self._key].groups, strict=False)
            ]
            self._old[self._key] = msgspec.structs.replace(self._old[self._key], groups=groups)

    def plan(self) -> None:
        findings, old, new = self._restorer.findings, self._old, self._new
        if problems := list(self._refusals()):
            findings.problems += problems
            return
        if any(old[key].settings.get("last_epoch") != new[key].settings.get("last_epoch") for key in self._schedulers):
            return  # One of the two had been trained or loaded before it was first seen, so they do not compare.
        if (kind := old[self._key].kind) != (now := new[self._key].kind):
            findings.notes.append(f"The script now constructs {self._key} as a {now}, which takes over {kind}'s state.")
        changes = {key: list(_differences(old[key], new[key])) for key in old}
        if not any(changes.values()) and not self._is_rescheduled:
            return
        for key, changed in changes.items():
            if changed:
                told = "; ".join(f"{name} {was!r} -> {now!r}" for name, was, now in changed[:12])
                findings.notes.append(
                    f"The script now constructs {key} with other settings, which take effect: {told}."
                )
        names = [name for key, changed in changes.items() for name, _, _ in changed]
        self._takes_new_rate = self._is_rescheduled or any(schedulers.CODE in name for name in names)
        is_scheduled = any(changes[key] for key in self._schedulers) or any(
            word in name for name in names for word in ("lr", "momentum", "betas")
        )
        self._replayed = [key for key in self._schedulers if is_scheduled and schedulers.can_replay(self._live[key])]
        try:
            outcomes = list[dict[str, _Built]]()
            for scale in self._scales():
                with suppress(Exception) if outcomes else nullcontext():
                    outcomes.append(self._by_now(new, scale))
            self._restorer.then(partial(self._apply, self._by_now(old), outcomes), Finishing.VALUES)
        except Exception as error:  # A scheduler's own, as for a cycle that would have ended by now.
            findings.problems.append(
                f"the new settings of {' and '.join(self._replayed)} do not reach the step that the run is at "
                f"({error}); lengthen the schedule, or construct it as before"
            )

    def _refusals(self) -> Iterator[str]:
        for key in self._schedulers:
            if self._old[key].kind != self._new[key].kind:
                yield _another_class(key, self._new[key].kind, f"a {self._old[key].kind}")
        new = self._new[self._key]
        needy = (*_NEED_STATE, "momentum") if new.kind == "RMSprop" else _NEED_STATE
        for was, now in zip(self._old[self._key].groups, new.groups, strict=False):
            for name in needy:
                if now.get(name) and name in was and not was[name]:
                    yield (
                        f"{self._key} now has {name}={now[name]}, which needs state that was never kept; "
                        "construct it as before, which keeps its state, or go on in a new run without that state, "
                        f"with init_from=waypost.Fork(..., without=[{self._key!r}])"
                    )

    def _scales(self) -> list[float]:
        """What the schedulers' counts may be multiplied by.

        Accelerate steps a scheduler once for each process, and scripts may or may not stretch their schedules to match.
        """
        ranks = len(self._restorer.terms.members) / self._restorer.source.world_size
        is_per_process = any(id(self._live[key]) in self._per_process for key in self._replayed)
        return [ranks, 1.0] if is_per_process and ranks != 1 else [1.0]

    def _by_now(self, built: dict[str, _Built], scale: float = 1.0) -> dict[str, _Built]:
        """What the schedulers would have made of these settings by the checkpoint's step."""
        built = copy.deepcopy(built)
        if self._replayed:
            optimizer = self._live[self._replayed[0]].optimizer
            groups = built[self._key].groups or [plain_settings(options_of(each)) for each in optimizer.param_groups]
            steps = [
                (self._live[key], built[key].settings, round((self._old[key].steps or 0) * scale))
                for key in self._replayed
            ]
            schedulers.replay(optimizer, groups, steps)
        return built

    def _apply(self, old: dict[str, _Built], outcomes: list[dict[str, _Built]]) -> None:
        live = self._live[self._key]
        loaded = _Built("", settings=schedulers.settings_of(live)) if not old[self._key].groups else None
        rate = _rate(loaded or _Built("", [plain_settings(options_of(each)) for each in live.param_groups]))
        new = min(outcomes, key=lambda each: abs(_rate(each[self._key]) - rate))
        written: dict[int, Any] = {}
        updates = []
        groups = self._live[self._key].param_groups if new[self._key].groups else ()
        for group, was, now in zip(groups, old[self._key].groups, new[self._key].groups, strict=False):
            if not self._replayed and was.get("initial_lr") and was.get("lr") == now.get("lr") and "initial_lr" in now:
                was, now = was | {"lr": was["initial_lr"]}, now | {"lr": now["initial_lr"]}  # Both begin a warm-up.
            updates += [
                (group, name, value) for name, value in self._merged(was, now, plain_settings(options_of(group)))
            ]
        for key in self._schedulers:
            places = schedulers.places_of(self._live[key])
            merged = self._merged(old[key].settings, new[key].settings, schedulers.settings_of(self._live[key]))
            updates += [(*places[name], value) for name, value in merged if name in places]
        for owner, name, value in updates:
            owner[name] = put_option(owner.get(name), value, written)
            if name in ("fused", "capturable"):
                self._move_counts(owner)

    def _merged(self, old: Settings, new: Settings, stored: Settings) -> Iterator[tuple[str, Any]]:
        for name, value in new.items():
            is_rate = schedulers.leaf(name) in _RATES
            if name not in stored or (is_rate and self._takes_new_rate):
                yield name, value
            elif name in old and not _equal(old[name], value):
                yield name, _merge(old[name], value, stored[name], is_rate=is_rate)

    def _move_counts(self, group: dict[str, Any]) -> None:
        for parameter in group["params"]:
            state = getattr(self._live[self._key], "state", {}).get(parameter, {})
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(
                    parameter.device if group.get("fused") or group.get("capturable") else "cpu"
                )


def _merge(old: Any, new: Any, stored: Any, *, is_rate: bool) -> Any:
    """A rate that training had also changed, as on a plateau, keeps that change as a factor."""
    if _equal(old, new):
        return stored
    if not is_rate or _equal(stored, old) or _equal(stored, new):
        return new
    if type(old) is type(new) is type(stored) is list and len(old) == len(new) <= len(stored):
        return [_merge(*each, is_rate=True) for each in zip(old, new, stored, strict=False)] + stored[len(new) :]
    return new * (stored / old) if all(type(each) in (int, float) for each in (old, new, stored)) and old else new


KIND = Kind(save_rest=save, restore_rest=restore)
