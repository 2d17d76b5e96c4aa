"""The accounts of made-up histories, whose every second is known, and what the report draws of them."""

import re

import pytest
from ranks import run_ranks

import waypost
from waypost import tools
from waypost.journal import files, keeper
from waypost.journal.entries import SUPERVISED, Began, Blame, Measured, Noted, Process, Span, Start, Stepped
from waypost.journal.journal import MOST_METRICS, Journal
from waypost.storage.locations import open_store


def history(run, *starts, hosts="aaaa"):
    """A start is its first step and the seconds of each step. It fails 2 s after those, and is gone for 10 s."""
    journal, at = Journal.empty(), 1000.0
    for number, (step, durations) in enumerate(starts):
        name, times = str(number), {"began": at, "until": at, "seen": at, "first_step": step, "step": step}
        process = Process(hosts[number], None, 1)
        entries = [
            Began(Span(writer=name, launch=name, process=process, ranks=1, start=Start(3, 1, 0.5), **times), None)
        ]
        for seconds in durations:
            entries.append(Stepped(at := at + seconds, step := step + 1, 0.25, None))
        entries.append(Noted(Blame(launch=name, time=at + 2, certainty=SUPERVISED, cause="died", host=process.host)))
        journal.take_in(name, enumerate(entries, 1))
        at += 10
    files.write(open_store(run), files.new_writer(), 0, journal)
    return tools.status(run)


def test_a_restarts_slow_first_step_is_a_phase_of_the_restart(run):
    status = history(run, (0, [31.25, *[1.25] * 9]), (8, [21.25, *[1.25] * 3]), (12, [0.75]))
    phases = {"noticing": 4, "relaunch": 7, "imports": 6, "set-up": 2, "load": 1, "slow first step": 20}
    assert status.restart_phases.by_name() == pytest.approx(phases)
    assert status.shares == pytest.approx({"training": 42.5, "stalls": 3.75, "restarts": 40, "steps redone": 2})
    assert "slow first step 20 s" in tools.report(run)


@pytest.mark.parametrize(
    "starts",
    [
        [(0, [80, *[1] * 17]), (10, [1] * 10)],
        [(0, [1, 1, 1, 50]), (3, [30, 1]), (5, [9, 1]), (2, [40, 1, 1])],
        [(0, [20]), (0, []), (0, [20, 1, 1])],
    ],
)
def test_the_timelines_bands_are_as_wide_as_its_legend_says(run, starts):
    status, widths = history(run, *starts), dict.fromkeys(["training", "stall", "down", "redone"], 0.0)
    for kind, width in re.findall(r'<rect class="(\w+)" x="[^"]*" y="[^"]*" width="([^"]*)"', tools.report(run)):
        widths[kind] += float(width)
    drawn = [width / sum(widths.values()) for width in widths.values()]
    assert drawn == pytest.approx([each / status.wall_seconds for each in status.shares.values()], abs=0.001)


@pytest.mark.parametrize(("hosts", "is_named"), [("aaa", False), ("aab", True)])
def test_a_host_is_named_for_its_failures_only_if_there_is_another(run, hosts, is_named):
    history(run, (0, [1]), (1, [1]), (2, [1]), hosts=hosts)
    assert ("Failures repeat on a" in tools.report(run)) == is_named


@pytest.mark.parametrize("observer", [0, 1])
def test_the_loss_and_the_watched_metrics_are_kept_and_lead_the_report_among_any_number(run, observer):
    def work(rank):
        sizes, add = [], keeper.Keeper.add
        keeper.Keeper.add = lambda self, entry: (
            sizes.append(len(entry.values) if isinstance(entry, Measured) else 0),
            add(self, entry),
        )
        options = {"keep": waypost.Keep(highest="score"), "guard": waypost.Guard(metrics="norm")}
        with waypost.Checkpointer(run, {}, **options) as checkpointer:
            for step in checkpointer.steps(6):
                checkpointer.observe(**{f"layer/{rank}/{n}": 1.0 for n in range(500)})
                if rank == observer and step > 2:
                    checkpointer.observe(norm=1.0, score=step, loss=1 / step)
        return max(sizes, default=0)

    assert 0 < run_ranks(2, work)[0] <= MOST_METRICS + 3, "what the journal has no room for does not wait in memory"
    curves = files.read(open_store(run)).journal.metrics
    assert (
        len(curves) == MOST_METRICS + 3 and [len(curves[name].points) for name in ("loss", "score", "norm")] == [4] * 3
    )
    assert re.findall("<figcaption>(.*?)<", tools.report(run))[:4] == ["loss", "score", "norm", "Step, by wall time"]
