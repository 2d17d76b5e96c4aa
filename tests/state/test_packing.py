"""Long sequences and large bytes are stored as a few arrays, and come back exactly."""

import dataclasses
import datetime
import enum
import itertools
import math
from collections import OrderedDict, deque, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Box, assert_same, caught, files_under, reseal
from ranks import run_ranks

import waypost
from waypost import tools
from waypost.format.containers import Branch
from waypost.state import packing, unpacking
from waypost.state.small_values import SmallDecoder

ROWS = 2100
Transition = namedtuple("Transition", ["state", "action", "next_state"])


class Move(enum.Enum):
    LEFT = 1


@dataclasses.dataclass(frozen=True)
class Sample:
    tokens: list
    reward: float = 0.0


KINDS = {
    "numbers": lambda n: (n, n / 7, n % 2 == 0, None, -0.0, math.nan, -math.inf, "é", b"\0"),
    "odd numbers": lambda n: (2**70 + n, "\ud800", 1j, Move.LEFT, datetime.date(2020, 1, 2)),
    "arrays": lambda n: (np.full(3, n, np.float32), np.float64(n), np.bool_(n % 2), np.array(n), np.zeros((0, 2))),
    "bare arrays": lambda n: np.arange(n % 5, dtype=">i2"),
    "tensors": lambda n: Transition(
        torch.full((1, 2), n / 3), torch.tensor(n), None if n % 9 else torch.ones(2).half()
    ),
    "dicts": lambda n: {"obs": OrderedDict(x=np.ones(2) * n), n % 3: [n] * (n % 4), "info": {}},
    "classes": lambda n: (Sample([n, n], n / 2), SimpleNamespace(n=n)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_come_back_exactly_from_a_few_entries(run, kind):
    rows = deque(map(KINDS[kind], range(ROWS)), maxlen=5000)
    waypost.save(run, {"rows": rows, "agent": Box({"memory": list(rows)})})
    state = {"rows": (live := deque(list(rows)[:5], maxlen=5000)), "agent": Box({"memory": []})}
    waypost.load(run, state)
    assert_same([live, state["agent"].state["memory"]], [rows, list(rows)])
    alone = waypost.save(run, {"rows": rows}, step=1)
    assert len(alone.keys()) < 25 and "packed" in Path(alone.url, "checkpoint.json").read_text()
    assert_same(alone.read("rows"), rows)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TREES = st.recursive(
    LEAVES | st.lists(st.floats(), max_size=2).map(np.array),
    lambda below: st.lists(below, max_size=3) | st.tuples(below, below) | st.dictionaries(st.text(max_size=1), below),
    max_leaves=6,
)


@settings(deadline=None)
@given(st.lists(st.tuples(TREES), min_size=1, max_size=8))
def test_any_rows_come_back(some):
    rows = some * ROWS
    if packed := packing.pack(Branch("list", rows)):
        unpacker = unpacking.Unpacker("rows", SmallDecoder(), lambda column: unpacking.new_leaves(None, column))
        assert_same(unpacker.whole(packed.description)[-20:], rows[-20:])


@pytest.mark.parametrize("make", [lambda n: np.full(64, n), lambda n: torch.full((64,), n), lambda n: [n] * 64])
def test_what_two_rows_share_is_stored_once_and_stays_shared(run, make):
    seen = list(map(make, range(ROWS + 1)))
    saved = waypost.save(run, {"rows": list(itertools.pairwise(seen))})
    rows = saved.read("rows")
    assert rows[3][1] is rows[4][0] and rows[3][0] is not rows[4][0]
    assert sum(map(len, files_under(run).values())) < ROWS * 64 * 8 * 1.2


def test_a_row_that_is_also_elsewhere_in_the_state_stays_one(run):
    episodes = [[n] for n in range(ROWS)]
    waypost.save(run, {"episodes": episodes, "current": episodes[-1]})
    waypost.load(run, state := {"episodes": [], "current": []})
    assert state["episodes"] == episodes and state["current"] is state["episodes"][-1]


def test_a_row_that_cannot_be_saved_is_named(run):
    with pytest.raises(waypost.CheckpointError, match=f"rows/{ROWS}/1 is a builtins.object"):
        waypost.save(run, {"rows": [(1, 2)] * ROWS + [(1, object())]})


def test_a_snapshot_does_not_follow_later_changes(run):
    state = {"rows": [(np.zeros(2), [0]) for _ in range(ROWS)], "data": bytearray(2 << 20)}
    with waypost.Checkpointer(run, state) as checkpointer:
        pending = checkpointer.save(1)
        state["rows"][0][0][0] = state["rows"][0][1][0] = 1
        state["data"] += b"more"
        assert_same(pending.wait().read("rows")[0], (np.zeros(2), [0]))
        checkpointer.resume()
    assert_same(state["data"], bytearray(2 << 20))


def test_each_rank_gets_its_own_rows_and_others_can_share_them_out(run):
    def rows(rank):
        return [(rank, np.full(2, rank)) for _ in range(ROWS)]

    def work(rank):
        waypost.save(run, {"rows": waypost.PerRank(rows(rank))})
        waypost.load(run, state := {"rows": waypost.PerRank([])})
        assert_same(state["rows"].obj, rows(rank))

    run_ranks(2, work)
    waypost.load(run, state := {"rows": waypost.PerRank([], on_resize=lambda saved: saved[0] + saved[1])})
    assert_same(state["rows"].obj, rows(0) + rows(1))
    name, text = caught(waypost.load, run, {"rows": []})
    assert name == "MismatchError" and "differed between the ranks" in text


def test_an_optimizer_with_a_group_for_each_of_many_parameters(run):
    def built():
        model = torch.nn.ParameterList(torch.ones(1) for _ in range(ROWS))
        return {"model": model, "optim": torch.optim.SGD([{"params": [each]} for each in model])}

    (state := built())["optim"].param_groups[7]["lr"] = 0.5
    waypost.save(run, state)
    waypost.load(run, state := built())
    assert state["optim"].param_groups[7]["lr"] == 0.5


def test_rows_are_exported_as_rows(run, tmp_path):
    rows = [Transition(np.full(2, n, np.float32), n, torch.ones(1)) for n in range(ROWS)]
    waypost.save(run, {"a": torch.ones(3), "rows": rows, "data": b"x" * (2 << 20), "z": torch.zeros(2)})
    tools.export(run, tmp_path / "all.pt")
    found = torch.load(tmp_path / "all.pt")
    assert_same(found["rows"][9], {"state": torch.full((2,), 9.0), "action": 9, "next_state": torch.ones(1)})
    assert_same([found["a"], found["z"], found["data"]], [torch.ones(3), torch.zeros(2), b"x" * (2 << 20)])


def test_a_description_that_does_not_add_up_is_damage(run):
    saved = waypost.save(run, {"rows": [(n, n) for n in range(ROWS)]})

    def swap(record):
        record["entries"]["rows/rows/lengths"] = {"type": "alias", "of": "rows/rows/items/data"}

    reseal(Path(saved.url, "checkpoint.json"), swap)
    with pytest.raises(waypost.CorruptError, match="rows is malformed: a column has 4200 values"):
        waypost.load(run, {"rows": []})


def test_tensors_that_share_memory_in_any_other_way_come_back_so(run):
    seen = [torch.tensor([n + 1j]) for n in range(ROWS + 1)]
    waypost.save(run, {"rows": [(each, each.conj()) for each in seen]}, step=1)
    waypost.save(run, {"rows": [(one, {"next": other}) for one, other in itertools.pairwise(seen)]}, step=2)
    waypost.save(run, {"rows": [(each,) for each in seen], "last": seen[-1]}, step=3)
    states = [{"rows": []}, {"rows": []}, {"rows": [], "last": None}]
    for step, state in enumerate(states, 1):
        waypost.load(run, state, step=step)
    assert [each.item() for each in states[0]["rows"][3]] == [3 + 1j, 3 - 1j]
    assert states[1]["rows"][0][1]["next"].data_ptr() == states[1]["rows"][1][0].data_ptr()
    assert states[2]["rows"][-1][0].data_ptr() == states[2]["last"].data_ptr()


def test_as_many_live_rows_are_filled_in_place(run):
    def rows(arrays, tensors):
        return {"rows": [(array, {"t": tensor}) for array, tensor in zip(arrays, tensors, strict=True)]}

    saved, live = ((np.random.rand(ROWS, 2), torch.rand(ROWS, 3)) for _ in range(2))
    waypost.save(run, rows(*saved))
    waypost.load(run, state := rows(*live))
    assert_same(live, saved)
    assert state["rows"][5][0].base is live[0]


def test_live_rows_that_overlap_or_are_held_elsewhere_still_get_the_saved_values(run):
    saved = {"rows": list(np.random.rand(ROWS, 2)), "last": np.ones(2)}
    waypost.save(run, saved)
    line, apart = np.zeros(ROWS + 1), list(np.zeros((ROWS, 2)))
    for state in ({"rows": [line[n : n + 2] for n in range(ROWS)], "last": None}, {"rows": apart, "last": apart[9]}):
        waypost.load(run, state)
        assert_same(state, saved)
