"""How a run's job is doing, and what its failures have cost."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import suppress
from typing import Literal

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.events import Failure
from waypost.journal import files
from waypost.journal.accounts import SILENCE_S, Accounts, RestartPhases, account, is_alive, when
from waypost.journal.entries import Divergence, Straggler
from waypost.journal.journal import Journal
from waypost.run.line import Run
from waypost.storage.locations import StorageOptions
from waypost.tools.targets import Where, resolve

State = Literal["running", "restarting", "finished", "preempted", "interrupted", "failed", "unknown"]


class RepeatedHost(msgspec.Struct, frozen=True):
    host: str
    failures: int


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """For a run without a journal, `state` is "unknown", and only its newest checkpoint is told of."""

    url: str
    state: State
    alive: bool = False
    step: int | None
    saved_step: int | None
    """The newest checkpoint at the location."""
    is_finite: bool = True
    """False if a parameter of that checkpoint holds a NaN or an infinity."""
    local_step: int | None = None
    """The newest in the local tier, if that is later."""
    steps_at_risk: int = 0
    seconds_at_risk: float = 0.0
    """These two are the work since `saved_step`."""
    last_step_time: str | None = None
    world_size: int | None = None
    host: str | None = None
    """The first rank's."""
    goodput: float | None = None
    """`training_seconds` over `wall_seconds`, which is the sum of the next four."""
    wall_seconds: float = 0.0
    training_seconds: float = 0.0
    stall_seconds: float = 0.0
    restart_seconds: float = 0.0
    redone_seconds: float = 0.0
    restart_phases: RestartPhases = RestartPhases()
    """They add up to `restart_seconds`."""
    steps_redone: int = 0
    restarts: int = 0
    preemptions: int = 0
    rollbacks: int = 0
    failure_count: int = 0
    failures: list[Failure] = []
    """Those that the journal still has, oldest first."""
    repeated_hosts: list[RepeatedHost] = []
    """Those on which more than one of `failures` happened, worst first."""
    is_on_one_host: bool = True
    """Whether all of the run's jobs have run on the same machine."""
    stragglers: list[Straggler] = []
    differing_replicas: list[Divergence] = []

    @property
    def shares(self) -> dict[str, float]:
        """The seconds that make up the wall time, by what they went on."""
        return {
            "training": self.training_seconds,
            "stalls": self.stall_seconds,
            "restarts": self.restart_seconds,
            "steps redone": self.redone_seconds,
        }


def status(where: Where, *, storage_options: StorageOptions | None = None) -> Status:
    """Of the run that `where` is, or is in. It reads the journal and lists the run."""
    target = resolve(where, storage_options)
    if target.run is None:
        return Status(url=target.url, state="unknown", step=(step := target.one().place.step), saved_step=step)
    return look(target.run, files.read(target.run.store).journal)[0]


def look(run: Run, journal: Journal) -> tuple[Status, Accounts]:
    newest = next(run.line(), None)
    saved = newest.place.step if newest else None
    is_finite = True
    with suppress(CorruptError, NotFoundError):
        is_finite = not (newest and newest.summary().nonfinite_parameters)
    accounts = account(journal.spans, journal.blames, journal.earlier, safe_step=saved or 0)
    if not journal.spans:
        return Status(url=run.store.url, state="unknown", step=saved, saved_step=saved, is_finite=is_finite), accounts
    last, totals, failures = journal.spans[-1], accounts.totals, [failure for _, failure in accounts.failures]
    has_failed = bool(failures) and accounts.failures[-1][0] == len(journal.spans) - 1
    state: State = "running" if is_alive(last) and not has_failed else "failed"
    if not has_failed and (last.ending == "finished" or last.ending == "preempted" or last.ending == "interrupted"):
        state = last.ending
    elif journal.restarting > max(last.seen, time.time() - SILENCE_S):
        state = "restarting"
    step, training_s = max(last.step, saved or 0), max(0.0, totals.training_seconds)
    wall_s = training_s + totals.stall_seconds + totals.restart_seconds + totals.redone_seconds
    hosts = Counter(failure.host for failure in failures if failure.host).most_common()
    machines = {span.process.host for span in journal.spans} | {host for host, _ in hosts}
    unsplit_s = max(0.0, totals.restart_seconds - sum(totals.phases.by_name().values()))
    result = Status(
        url=run.store.url,
        state=state,
        alive=state in ("running", "restarting"),
        step=step,
        saved_step=saved,
        is_finite=is_finite,
        local_step=last.local_step if (last.local_step or 0) > (saved or 0) else None,
        steps_at_risk=step - (saved or 0),
        seconds_at_risk=journal.step_seconds.sum_after(saved or 0),
        last_step_time=when(last.until),
        world_size=last.ranks,
        host=last.process.host,
        goodput=training_s / wall_s if wall_s else 0.0,
        wall_seconds=wall_s,
        training_seconds=training_s,
        stall_seconds=totals.stall_seconds,
        restart_seconds=totals.restart_seconds,
        redone_seconds=totals.redone_seconds,
        restart_phases=totals.phases + RestartPhases(relaunch=unsplit_s),
        steps_redone=totals.steps_redone,
        restarts=totals.restarts,
        preemptions=totals.preemptions,
        rollbacks=totals.rollbacks,
        failure_count=totals.failures,
        failures=failures,
        repeated_hosts=[RepeatedHost(host, count) for host, count in hosts if count > 1],
        is_on_one_host=len(machines) == 1 and all(span.is_on_one_host for span in journal.spans),
        stragglers=[each for each in journal.findings if isinstance(each, Straggler)],
        differing_replicas=[each for each in journal.findings if isinstance(each, Divergence)],
    )
    return result, accounts


def suspicions(status: Status, *, most: int) -> list[str]:
    """A sentence for each thing that wants a look: the `most` worst or newest of each kind."""
    known, hosts = len(status.failures), [] if status.is_on_one_host else status.repeated_hosts
    lines = [
        *[f"The weights of step {status.saved_step or 0:,} are not finite: they hold NaN or infinity."]
        * (not status.is_finite),
        *(f"Failures repeat on {each.host}: {each.failures:,} of {known:,}." for each in hosts[:most]),
        *(f"At step {each.step:,}, {each.description}." for each in status.stragglers[-most:]),
        *(f"At step {each.step:,}, {each.description}." for each in status.differing_replicas[-most:]),
    ]
    return list(dict.fromkeys(lines))


def account_of(failure: Failure) -> str:
    who = "the job" if failure.rank is None else f"rank {failure.rank}"
    return f"{who} on {failure.host} {failure.cause}" if failure.host else f"{who} {failure.cause}"
