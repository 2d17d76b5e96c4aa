"""Drilling a user's script: the jobs that are run, and what each must show before it counts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from waypost import plugins
from waypost.drill import plugin
from waypost.drill.jobs import Launch, Outcome, off_the_network, run_job
from waypost.drill.kills import choose_kills
from waypost.drill.messages import (
    CutOff,
    Instructions,
    Kill,
    Killed,
    Message,
    Opened,
    Peeked,
    RankResumed,
    RankSaved,
    RankStepped,
    Refused,
    Warned,
)
from waypost.drill.options import Options
from waypost.drill.shield import twins_in
from waypost.drill.verdict import History, Verdict, changing, first_difference, judge
from waypost.format.keys import item_of
from waypost.host import has_exited
from waypost.launch.agent import BAD_OPTIONS
from waypost.loading.contents import matches
from waypost.recovery import environment
from waypost.tools.text import counted

UNSUITED, FAILS, NEVER_SAVES, NEVER_RESUMES = 2, 5, 6, 7


class NoVerdict(Exception):
    """The drill could not be carried out on this script."""

    def __init__(self, exit_code: int, why: str) -> None:
        super().__init__(why)
        self.exit_code = exit_code


class Drill:
    def __init__(self, options: Options, scratch: Path, say: Callable[[str], None]) -> None:
        self._options, self._scratch, self._say = options, scratch, say
        self._script = options.script
        inherited = {name: text for name, text in os.environ.items() if name not in environment.FROM_THE_SUPERVISOR}
        self._environment = inherited | off_the_network() | {"TMPDIR": str(_temporary_folder(scratch))}
        self._location: str | None = None
        self.unbroken: History = {}
        self.resumes: list[int] = []
        self.hints: list[str] = []
        """What was seen at the resumes that may explain a difference."""

    def carry_out(self) -> Verdict:
        """Raises `NoVerdict` unless every kill fired and every restart resumed, or a difference came first."""
        saves = self._run_unbroken("Unbroken")
        self.unbroken = self._history(saves)
        self._require_something_to_compare(saves)
        killed, shortfall = self._run_with_kills(choose_kills(saves, self._options.seed))
        verdict = Verdict(None)
        if first_difference(self.unbroken, killed):
            again = self._history(self._run_unbroken("Unbroken again"))
            verdict = judge(self.unbroken, again, killed, first_resume=min(self.resumes, default=max(killed)))
        if shortfall and not verdict.difference:
            raise NoVerdict(
                FAILS,
                f"{shortfall} The drill needs a script that saves at the same steps every time: leave the timing to "
                "every=, and keep what decides when training ends in the state.",
            )
        return verdict

    def _run_unbroken(self, title: str) -> list[RankSaved]:
        while True:
            self._start_afresh()
            outcome = self._launch(None, "with no kill")
            if not outcome.all(Peeked):  # Otherwise one more real run is hidden now, and this start does not count.
                break
        by_step = {save.step: save for save in outcome.all(RankSaved) if save.step > 0}
        saves = [by_step[step] for step in sorted(by_step)]
        self._require_saves(outcome, saves)
        self._say(f"{title}: {counted(len(saves), 'checkpoint')}, up to step {saves[-1].step}.")
        return saves

    def _run_with_kills(self, kills: Sequence[Kill]) -> tuple[History, str | None]:
        """What the run saved, and what it should have done but did not."""
        self._start_afresh()
        saves: list[RankSaved] = []
        for number, kill in enumerate([*kills, None]):
            outcome = self._launch(
                kill,
                "when it was started again after a kill" if number else "at its second start",
                is_restart=number > 0,
            )
            saves += outcome.all(RankSaved)
            began = f"Resumed from step {self.resumes[-1]}" if number else "Started afresh"
            if kill and not self._has_fired(kill, outcome):
                return self._history(saves), f"{self._script} was never killed as planned: {kill}."
            if not kill and not any(save.step >= max(self.unbroken) for save in outcome.all(RankSaved)):
                return self._history(saves), f"After its kills, {self._script} never saved step {max(self.unbroken)}."
            self._say(f"{began}; killed {kill}." if kill else f"{began}; ran to step {saves[-1].step}.")
        history = self._history(saves)
        if missing := self.unbroken.keys() - history.keys():
            return history, f"With kills, {self._script} never saved step {min(missing)}."
        if (last := max(history)) > (end := max(self.unbroken)):
            return history, f"With kills, {self._script} trained on to step {last}, and unbroken it ends at step {end}."
        return history, None

    def _start_afresh(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(twins_in(self._scratch))

    def _launch(self, kill: Kill | None, when: str, *, is_restart: bool = False) -> Outcome:
        options, events = self._options, self._scratch / "events.jsonl"
        orders = Instructions(scratch=str(self._scratch), messages=str(events), last_step=options.steps, kill=kill)
        variables = self._environment | {
            plugins.VARIABLE: plugin.__name__,
            plugin.INSTRUCTIONS: msgspec.json.encode(orders).decode(),
        }
        outcome = run_job(Launch(options.line, variables, events, silence_s=options.hang_timeout_s), until=_is_over)
        self._require_suited(outcome)
        if is_restart:
            self._require_resume(outcome)
        if outcome.exit_code != 0 and not _is_over(outcome.events):
            raise self._failure(outcome, when)
        return outcome

    def _failure(self, outcome: Outcome, when: str) -> NoVerdict:
        if outcome.exit_code == BAD_OPTIONS:
            return NoVerdict(UNSUITED, f"{outcome.output.strip()}. See `waypost drill --help`.")
        steps = outcome.all(RankStepped)
        where = f"after step {steps[-1].step}" if steps else "before its first step"
        if outcome.exit_code is not None:
            why = (
                f"failed by itself {when}, {where}. Mend that, and drill again. "
                "If the scratch run is out of space, set TMPDIR to a larger disk."
            )
        elif outcome.all(Opened):
            why = (
                f"made no step for {self._options.hang_timeout_s:g} s {when}, {where}. If it is only slow, raise "
                "--hang-timeout. The drill sees a step only through steps(), maybe_save() or save()."
            )
        else:
            why = (
                f"made no waypost.Checkpointer in {self._options.hang_timeout_s:g} s. "
                "Give it one, or raise --hang-timeout if it is only slow to start."
            )
        return NoVerdict(FAILS, f"{self._script} {why}{outcome.last_words()}")

    def _require_suited(self, outcome: Outcome) -> None:
        reasons = [each.why for each in outcome.all(Refused)]
        locations = list(dict.fromkeys(each.location for each in outcome.all(Opened)))
        if len(locations) > 1:
            reasons.append(
                f"it has Checkpointers on {locations[0]} and on {locations[1]}, and a drill follows one run. "
                "Keep all state in one, and read other runs with waypost.load() or init_from."
            )
        if reasons:
            raise NoVerdict(UNSUITED, f"{self._script} cannot be drilled: {reasons[0]} Waypost left its run alone.")
        if locations and self._location not in (None, locations[0]):
            raise NoVerdict(
                NEVER_RESUMES,
                f"{self._script} never resumes: one start saves to {self._location}, and the next to {locations[0]}. "
                "Give the Checkpointer the same location at every start.",
            )
        self._location = locations[0] if locations else self._location

    def _require_saves(self, outcome: Outcome, saves: Sequence[RankSaved]) -> None:
        if len(saves) >= 2:
            return
        if not outcome.all(Opened):
            why = "never saves: it ended without making a waypost.Checkpointer. Give it one, with every=."
        elif not outcome.all(RankStepped):
            why = "never saves: it made no step. Loop over its Checkpointer's steps(), or call maybe_save() after each."
        else:
            why = (
                f"{'saved only once' if saves else 'never saved'} up to step {outcome.all(RankStepped)[-1].step}, "
                "and a "
                "drill needs two checkpoints. Give the Checkpointer every=, and at least two steps; "
                "if the script calls save() at longer intervals, raise --steps."
            )
        raise NoVerdict(NEVER_SAVES, f"{self._script} {why}{outcome.last_words()}")

    def _require_something_to_compare(self, saves: Sequence[RankSaved]) -> None:
        keys = {key for save in saves for key in save.digests}
        for glob in self._options.ignore:
            if not any(matches(key, [glob]) for key in keys):
                items = ", ".join(sorted(set(map(item_of, keys))))
                raise NoVerdict(
                    UNSUITED, f"--ignore {glob} matches no key. Keys start with an item of the state: {items}."
                )
        if changing(self.unbroken):
            return
        if changing({save.step: save.digests for save in saves}):
            raise NoVerdict(
                UNSUITED, "--ignore leaves no key that training changes, so nothing could differ. Ignore less."
            )
        raise NoVerdict(
            NEVER_SAVES,
            f"{self._script} never saves its training: all its checkpoints hold the same. "
            "Put the model and the optimizer themselves in the state, not copies.",
        )

    def _require_resume(self, outcome: Outcome) -> None:
        resumed = 0
        for event in outcome.events:
            if isinstance(event, RankResumed):
                resumed = event.step
            elif isinstance(event, RankStepped):
                self._require_going_on(resumed, event.step)
                break
        else:
            if outcome.exit_code != 0:
                return  # It failed or hung, which says more.
            raise NoVerdict(
                NEVER_RESUMES,
                f"{self._script} never resumes: started again after a kill, it ended without a step. "
                f"Let it go on from the step that resume() returns.{outcome.last_words()}",
            )
        self.resumes.append(resumed)
        self.hints += [f"At a resume, Waypost warned: {each.text}" for each in outcome.all(Warned)]

    def _require_going_on(self, resumed: int, first_step: int) -> None:
        if resumed == 0:
            raise NoVerdict(
                NEVER_RESUMES,
                f"{self._script} never resumes: started again after a kill, it trained without loading a checkpoint. "
                "Loop over steps(), or call resume() at every start; on an empty run it returns 0.",
            )
        if first_step < resumed:
            raise NoVerdict(
                NEVER_RESUMES,
                f"{self._script} never resumes its loop: it loaded step {resumed}, and then counted from step "
                f"{first_step}. Loop over steps(), or go on from the step that resume() returns.",
            )
        if first_step == resumed:
            self.hints.append(
                "After a resume, the loop gave the resumed step again. A step is the number of updates done: "
                "if it counts from 0, give maybe_save() one more."
            )

    def _has_fired(self, kill: Kill, outcome: Outcome) -> bool:
        """The rank said that it was about to die and is dead, and the step that it had done was lost."""
        is_dead_now = any(each.rank == kill.rank and has_exited(each.pid) for each in outcome.all(Killed))
        return is_dead_now and all(save.step != kill.step for save in outcome.all(RankSaved))

    def _history(self, saves: Sequence[RankSaved]) -> History:
        ignore = self._options.ignore
        return {
            save.step: {key: each for key, each in save.digests.items() if not (ignore and matches(key, ignore))}
            for save in saves
            if save.step > 0
        }


def _is_over(events: Sequence[Message]) -> bool:
    return len({event.location for event in events if isinstance(event, Opened)}) > 1 or any(
        isinstance(event, CutOff | Peeked | Refused) or (isinstance(event, Killed) and has_exited(event.pid))
        for event in events
    )


def _temporary_folder(scratch: Path) -> Path:
    """For what killed jobs leave in TMPDIR. It links to what the real one holds, where clusters stage their data."""
    folder = scratch / "tmp"
    folder.mkdir()
    with suppress(PermissionError):
        for entry in scratch.parent.iterdir():
            if entry != scratch:
                (folder / entry.name).symlink_to(entry)
    return folder
