"""The journal itself: what entries add up to. No I/O."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from operator import attrgetter

from waypost.format import sealed
from waypost.journal.accounts import Totals, account
from waypost.journal.curves import Curve
from waypost.journal.entries import (
    Began,
    Blame,
    Divergence,
    Ended,
    Entry,
    Measured,
    Noted,
    Saved,
    Span,
    Stepped,
    Straggler,
    Watching,
)

MOST_SPANS, MOST_BLAMES, MOST_FINDINGS, MOST_METRICS = 2000, 2000, 100, 64
_MOST_WATCHED = 16
LOSSES = ("loss", "train_loss", "train/loss", "val_loss", "eval_loss")


class Journal(sealed.Sealed, kw_only=True):
    spans: list[Span] = []
    blames: list[Blame] = []
    findings: list[Straggler | Divergence] = []
    earlier: Totals = Totals()
    """Of the spans that have made room for later ones."""
    step_seconds: Curve
    metrics: dict[str, Curve] = {}
    watched: list[str] = []
    """The metrics of the last jobs' `Keep` and guard. Like the losses, they do not count toward `MOST_METRICS`."""
    saves: dict[str, Curve] = {}
    """`stall_seconds`, `write_seconds` and `size_bytes`."""
    restarting: float = 0.0
    """When a launcher last said that it is starting the job again."""

    @classmethod
    def empty(cls) -> Journal:
        return cls(**sealed.current(["journal"]), step_seconds=Curve())

    @classmethod
    def merged(cls, journals: Sequence[Journal]) -> Journal:
        """The one that was written last, with the spans and notes that only others have."""
        whole = max(journals, key=_age, default=cls.empty())
        spans = {(span.writer, span.began): span for span in whole.spans}
        horizon = whole.spans[0].began if whole.earlier.spans else 0.0
        for span in (span for each in journals for span in each.spans if span.began >= horizon):
            if span.entries > spans.setdefault(key := (span.writer, span.began), span).entries:
                spans[key] = span
        whole.spans = list(spans.values())
        whole.restarting = max((each.restarting for each in journals), default=0.0)
        if len({each.spans[-1].writer for each in journals if each.spans}) > 1:
            whole.spans.sort(key=attrgetter("began"))
        for each in journals:
            whole.note([*(blame for blame in each.blames if blame.time >= horizon), *each.findings])
        return whole

    @property
    def features(self) -> list[str]:
        """What a reader must know of."""
        has_phases = any(span.start or span.usual_step_s or span.warm_up_s for span in self.spans)
        return ["journal", *["phases"] * has_phases, *["watched"] * bool(self.watched)]

    @property
    def foremost(self) -> list[str]:
        """The metrics that it always keeps."""
        return list(dict.fromkeys([*LOSSES, *self.watched]))

    def span_of(self, writer: str) -> Span | None:
        return next((span for span in reversed(self.spans) if span.writer == writer), None)

    def take_in(self, writer: str, entries: Iterable[tuple[int, Entry]]) -> None:
        """Each entry comes with its number among the writer's."""
        span = self.span_of(writer)
        for number, entry in entries:
            match entry:
                case Began():
                    span = self._begin(entry)
                case Noted(note):
                    self.note([note])
                case Measured(step, values):
                    for name, value in values.items():
                        if name in self.metrics or name in self.foremost or len(self._others()) < MOST_METRICS:
                            self.metrics.setdefault(name, Curve()).add(step, value)
                case Watching(names):
                    self.watched = list(dict.fromkeys([*names, *self.watched]))[: max(len(names), _MOST_WATCHED)]
                    for name in self._others()[MOST_METRICS:]:
                        del self.metrics[name]
                case Saved(step, costs):
                    for name, cost in costs.items():
                        self.saves.setdefault(name, Curve()).add(step, cost)
                case Stepped(time, step, stall_s, local_step) if span:
                    self._advance(span, time, step, stall_s)
                    span.ending, span.local_step = None, local_step
                case Ended(time, stall_s, ending, detail) if span:
                    # Of what followed the last step, only the stalls are known to have served the run.
                    self._advance(span, min(time, span.until + stall_s), span.step, stall_s)
                    span.ending, span.detail, span.seen = ending, detail, time
            if span:
                span.entries = max(span.entries, number)

    def note(self, notes: Iterable[Blame | Straggler | Divergence]) -> None:
        """One that it has already is not added again."""
        blames, findings = dict.fromkeys(self.blames), {(each.time, each.description): each for each in self.findings}
        for note in notes:
            if isinstance(note, Blame):
                blames[note] = None
            else:
                findings[note.time, note.description] = note
        self.blames = sorted(blames, key=attrgetter("time"))[-MOST_BLAMES:]
        self.findings = sorted(findings.values(), key=attrgetter("time"))[-MOST_FINDINGS:]

    def _others(self) -> list[str]:
        foremost = self.foremost
        return [name for name in self.metrics if name not in foremost]

    def _advance(self, span: Span, time: float, step: int, stall_s: float) -> None:
        passed_s = max(0.0, time - span.until)
        stall_s = min(stall_s, passed_s)
        if (steps := step - span.step) > 0:
            work_s = passed_s - stall_s
            if span.usual_step_s is not None:
                span.warm_up_s = max(0.0, work_s - steps * span.usual_step_s)
                work_s, span.usual_step_s = work_s - span.warm_up_s, None
            self.step_seconds.add(step, work_s / steps, steps=steps)
        span.until, span.step, span.stall_s = span.until + passed_s, max(step, span.step), span.stall_s + stall_s
        span.seen = max(span.seen, span.until)

    def _begin(self, began: Began) -> Span:
        span = copy.copy(began.span)
        if self.spans:
            self._complete(last := self.spans[-1], began)
            span.lost_steps = max(0, last.step - span.first_step)
            span.lost_s = self.step_seconds.sum_after(span.first_step)
            if span.writer != last.writer and last.ending != "finished":
                span.usual_step_s = self.step_seconds.usual() or last.usual_step_s
        for curve in (self.step_seconds, *self.metrics.values(), *self.saves.values()):
            curve.rewind(span.first_step)
        self.spans.append(span)
        if len(self.spans) > MOST_SPANS:
            self._make_room(MOST_SPANS // 10)
        return span

    def _complete(self, last: Span, began: Began) -> None:
        """The last entries of a span can be lost with its node. Its checkpoint and its supervisors know more."""
        if last.ending not in (None, "failed"):
            return
        if began.span.first_step > last.step and began.saved:
            self._advance(last, min(began.saved, began.span.began), began.span.first_step, 0.0)
        for blame in self.blames:
            if blame.launch == last.launch and blame.step is not None and blame.step > last.step:
                # A hang is reported long after the last step.
                points = self.step_seconds.points
                usual = last.until + points[-1].mean * (blame.step - last.step) if points else blame.time
                self._advance(last, min(blame.time, usual, began.span.began), blame.step, 0.0)

    def _make_room(self, count: int) -> None:
        horizon = self.spans[count].began
        self.earlier = account(self.spans, self.blames, self.earlier, first=count).totals
        self.spans, self.blames = self.spans[count:], [blame for blame in self.blames if blame.time >= horizon]


def _age(journal: Journal) -> tuple[float, int]:
    return max(((span.seen, span.entries) for span in journal.spans[-2:]), default=(0.0, 0))
