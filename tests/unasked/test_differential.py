"""A fixed handful of the draws that `python -m soak differential` makes by the hundred."""

import pytest
from jobs import needs_proc
from unasked.differential import CannotMount, compare
from unasked.drawn_job import FAULTS, FORMS, LIMITS, SCHEDULES, draw

DRAWS = [draw(seed) for seed in (0, 1, 5, 7, 11, 14, 16, 23, 37, 68, 72, 84, 296, 509, 596, 677)]


def name_of(drawn):
    return f"{drawn.seed}-{drawn.form.replace(' ', '_')}-{drawn.schedule}-{drawn.limit}-{drawn.fault}"


@needs_proc
@pytest.mark.parametrize("drawn", DRAWS, ids=name_of)
def test_a_job_ends_no_worse_with_the_defaults(drawn):
    try:
        _, bare = compare(drawn)
    except CannotMount:
        pytest.skip("needs the right to mount")
    assert bare.digests, f"The job without the defaults did not finish, so nothing was compared.\n{bare.story}"


def test_the_fixed_seeds_draw_every_choice():
    choices = {"form": FORMS, "schedule": SCHEDULES, "limit": LIMITS, "fault": FAULTS}
    for name, values in (choices | {"ranks": (1, 2), "is_launched": (False, True)}).items():
        assert {getattr(drawn, name) for drawn in DRAWS} == set(values), name
