import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import types
import uuid

import numpy as np
import pytest
import torch
from kit import Box, assert_same, files_under

import waypost

Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = "warm"


class Mode(enum.IntFlag):
    A = 1
    B = 2


@dataclasses.dataclass
class Progress:
    tokens: int
    best: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    name: str


VALUES = [
    *(None, True, 0, -7, 2**53 + 1, -(2**200), 1.0, -0.0, 1e-320, 0.1, float("nan"), float("-inf"), 1 - 2j),
    *("", "größe/名@%", "\udc80\ud83d", b"\0\xff", bytearray(b"ab"), range(1, 9, 2), slice(1, None, 2)),
    *([], (), {}, [1, [2, (3,)]], {1: "a", "1": "b", (1, 2): None, None: 0, 0.5: 1}, {"type": "entry"}),
    *({1, 2, "x"}, frozenset({(1, 2)}), collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
    *(collections.deque([1, 2], maxlen=3), collections.defaultdict(list, a=[1]), Point(1, [2])),
    *(Phase.WARM, Mode.A | Mode.B, Progress(3, {"x": torch.ones(2)}), Frozen("a")),
    *(types.SimpleNamespace(a=1), argparse.Namespace(lr=0.1), pathlib.Path("/a/b"), uuid.UUID(int=5)),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.channels_last, np.dtype("<i2")),
    *(np.float64(0.1), np.float16("nan"), np.int8(-3), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-02")),
    *(np.arange(6).reshape(2, 3).T, np.array(3.5), np.zeros((0, 2)), np.array(["a", "bc"]), np.arange(4)[::-1]),
    *(np.arange(3, dtype=">i4"), np.array([1 + 2j]), np.ones(2, dtype=[("a", "f4", (2,)), ("b", "u1")])),
    {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: torch.ones(2), "1": torch.ones(3), (0,): torch.ones(4)},
    list(range(100_000)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_exact_type(run, value):
    checkpoint = waypost.save(run, {"bare": value, "inside": Box(value)})
    state = {"bare": None, "inside": Box()}
    waypost.load(run, state)
    assert_same(state["bare"], value)
    assert_same(state["inside"].state, value)
    assert_same(checkpoint.read("bare"), value)


def test_a_deque_keeps_its_length_and_a_defaultdict_its_factory(run):
    waypost.save(run, {"q": collections.deque([1], 2), "d": collections.defaultdict(lambda: 7, a=1)})
    state = {"q": None, "d": collections.defaultdict(lambda: 7)}
    waypost.load(run, state)
    assert (state["q"].maxlen, state["d"]["a"], state["d"]["new"]) == (2, 1, 7)


def test_a_class_defined_in_a_function_comes_back(run):
    @dataclasses.dataclass
    class Local:
        value: int

    waypost.save(run, {"x": [Local(3)]})
    state = {"x": []}
    waypost.load(run, state)
    assert state["x"] == [Local(3)]


def test_containers_are_restored_in_place_however_they_grew(run):
    waypost.save(run, {"log": {"losses": [1.0, torch.ones(2)], "new": {3}}, "progress": Progress(5), "n": 4})
    losses, progress = [9.0, None, 7.0], Progress(0)
    log = {"losses": losses, "stale": 1}
    state = {"log": log, "progress": progress, "n": 0}
    waypost.load(run, state)
    assert state["log"] is log and log["losses"] is losses and state["progress"] is progress
    assert_same(state, {"log": {"losses": [1.0, torch.ones(2)], "new": {3}}, "progress": Progress(5), "n": 4})


def test_an_objects_tensors_may_have_grown(run):
    waypost.save(run, {"replay": Box({"items": torch.arange(9), "more": [torch.ones(1)]})})
    replay = Box({"items": torch.zeros(2), "gone": torch.ones(1)})
    waypost.load(run, {"replay": replay})
    assert_same(replay.state, {"items": torch.arange(9), "more": [torch.ones(1)]})


def test_an_objects_placeholders_that_share_memory_get_their_own_values(run):
    waypost.save(run, {"o": Box({"a": torch.ones(2), "b": torch.full((2,), 2.0)})})
    box = Box(dict.fromkeys("ab", torch.zeros(2)))
    waypost.load(run, {"o": box})
    assert_same(box.state, {"a": torch.ones(2), "b": torch.full((2,), 2.0)})


def test_arrays_load_in_place_whatever_their_strides(run):
    waypost.save(run, {"a": np.arange(6.0).reshape(2, 3), "b": np.arange(3)})
    a, b = np.zeros((3, 2)).T, np.zeros(3, int)
    waypost.load(run, {"a": a, "b": b})
    assert a.tolist() == [[0, 1, 2], [3, 4, 5]] and b.tolist() == [0, 1, 2]


GENERATORS = {
    "python": (lambda seed: random.Random(seed), lambda g: g.gauss()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn(1, generator=g).item()),
    "legacy": (np.random.RandomState, lambda g: g.randn()),
    **{
        bits: (lambda seed, bits=bits: np.random.Generator(getattr(np.random, bits)(seed)), lambda g: g.normal())
        for bits in ("PCG64", "MT19937", "Philox", "SFC64")
    },
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_goes_on_where_it_was(run, make, draw):
    generator, live = make(1), make(2)
    draw(generator)
    waypost.save(run, {"live": generator, "grown": [generator]})
    state = {"live": live, "grown": []}
    waypost.load(run, state)
    expected = [draw(generator) for _ in range(3)]
    assert [draw(live) for _ in range(3)] == [draw(state["grown"][0]) for _ in range(3)] == expected


def _contains_itself():
    value = []
    value.append(value)
    return value


class Tagged(torch.Tensor):
    pass


def _freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


UNSAVABLE = {
    "object": object,
    "function": lambda: print,
    "dict subclass": lambda: type("Attributes", (dict,), {})(),
    "object array": lambda: np.array([None]),
    "masked array": lambda: np.ma.array([1]),
    "meta": lambda: torch.ones(2, device="meta"),
    "subclass": lambda: torch.ones(2).as_subclass(Tagged),
    "lazy": lambda: torch.nn.LazyLinear(2),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "freed": _freed,
    "tensor as a key": lambda: {torch.ones(1): 1},
    "cycle": _contains_itself,
    "loader": lambda: torch.utils.data.DataLoader([1]),
}


@pytest.mark.parametrize("make", UNSAVABLE.values(), ids=UNSAVABLE)
def test_what_could_not_come_back_is_refused_by_key_and_nothing_is_written(run, make):
    waypost.save(run, {"x": 1})
    before = files_under(run)
    with pytest.raises(waypost.CheckpointError, match=r"Step 1 was not saved.*extra/bad"):
        waypost.save(run, {"x": 2, "extra": {"bad": make()}}, step=1)
    assert files_under(run) == before
