"""Any layout loads into any other, and any value comes back as it was."""

import collections
import copy
import itertools
import math
import shutil

import msgspec
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same, bits
from proof.fuzzing import VALUES, Point, Settings
from ranks import run_ranks

import waypost
from waypost.format.layout import Box, covers_exactly
from waypost.state.small_values import SmallDecoder, SmallEncoder

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.complex128, torch.float8_e4m3fn]
# The larger ones cross the blocks that are hashed.
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4) | st.sampled_from([[70_001], [301, 257], [3, 40_000]])


@st.composite
def tilings(draw, shape):
    """Boxes that cover `shape`, each with a rank and an order in memory. They need not form a grid."""
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(draw(st.integers(0, 6))):
        offset, size = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        at = draw(st.integers(0, size[dim]))
        boxes.append((offset, [*size[:dim], at, *size[dim + 1 :]]))
        boxes.append(
            ([*offset[:dim], offset[dim] + at, *offset[dim + 1 :]], [*size[:dim], size[dim] - at, *size[dim + 1 :]])
        )
    return [(*box, draw(st.integers(0, 5)), draw(st.permutations(range(len(shape))))) for box in boxes]


@st.composite
def reshardings(draw):
    shape = draw(SHAPES)
    return shape, draw(st.sampled_from(DTYPES)), draw(tilings(shape)), draw(tilings(shape))


def noise(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    size = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator).view(dtype).view(shape)


def pieces(whole, tiling, rank, world_size):
    found = []
    for offset, size, owner, order in tiling:
        if owner % world_size == rank:
            part = whole[tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))]
            laid_out = part.permute(order).clone(memory_format=torch.contiguous_format)
            part = laid_out.permute([order.index(dim) for dim in range(len(order))])
            found.append(waypost.Piece(part, offset=offset, global_shape=whole.shape))
    return found


def save_all(rank, world_size, run, cases):
    state = {f"x{n}": pieces(noise(*case[:2]), case[2], rank, world_size) for n, case in enumerate(cases)}
    waypost.save(run, state)


def load_all(rank, world_size, run, cases):
    blank = [torch.zeros(case[0], dtype=case[1]) for case in cases]
    state = {f"x{n}": pieces(blank[n], case[3], rank, world_size) for n, case in enumerate(cases)}
    waypost.load(run, {name: mine for name, mine in state.items() if mine})
    for case, mine in zip(cases, state.values(), strict=True):
        for got, expected in zip(mine, pieces(noise(*case[:2]), case[3], rank, world_size), strict=True):
            assert bits(got.tensor) == bits(expected.tensor), case


def test_any_layout_loads_into_any_other(scratch, examples):
    @examples(100)
    @given(reshardings())
    def check(case):
        shutil.rmtree(scratch / "run", ignore_errors=True)
        save_all(0, 1, scratch / "run", [case])
        load_all(0, 1, scratch / "run", [case])
        assert_same(waypost.checkpoints(scratch / "run")[0].read("x0"), noise(*case[:2]))

    check()


def test_any_layout_on_three_ranks_loads_into_any_other_on_two(scratch, examples):
    cases = []
    examples(40)(given(reshardings())(lambda case: cases.append(case)))()
    run_ranks(3, save_all, 3, scratch, cases)
    run_ranks(2, load_all, 2, scratch, cases)


def test_a_cover_is_exact_when_each_element_is_in_one_box(examples):
    @examples(200)
    @given(tilings([4, 5]), st.integers(0, 6), st.integers(-1, 1), st.integers(-1, 1))
    def check(tiling, index, down, right):
        boxes = [Box(tuple(offset), tuple(size)) for offset, size, _, _ in tiling]
        (row, column), size = boxes[index % len(boxes)]
        if (moved := Box((row + down, column + right), size)).inside((4, 5)):
            boxes[index % len(boxes)] = moved
        cells = [c for box in boxes for c in itertools.product(*(range(a, a + n) for a, n in zip(*box, strict=True)))]
        assert covers_exactly(boxes, (4, 5)) == (len(set(cells)) == len(cells) == 20)

    check()


TEXT = st.text(st.characters(codec=None), max_size=4) | st.sampled_from(["type", "value", "0", "%#0", "a/b", "a%2Fb"])
KEYS = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=3) | st.tuples(st.integers(0, 2), TEXT)
SCALARS = st.one_of(
    *(KEYS, st.floats(), st.fractions(), st.decimals(allow_nan=False), st.uuids(), st.complex_numbers(allow_nan=False)),
    *(st.dates(), st.timedeltas(), st.datetimes(timezones=st.none() | st.timezones()), st.sampled_from(VALUES)),
)


def nested(leaves):
    def containers(children):
        lists, dicts = st.lists(children, max_size=3), st.dictionaries(KEYS, children, max_size=3)
        return st.one_of(
            *(lists, lists.map(tuple), lists.map(collections.deque), dicts, dicts.map(collections.OrderedDict)),
            *(st.sets(KEYS, max_size=3), st.builds(Point, children, children), st.builds(Settings, children)),
        )

    return st.recursive(leaves, containers, max_leaves=10)


def test_any_value_comes_back_from_its_json(examples):
    @examples(300)
    @given(nested(SCALARS))
    def check(value):
        text = msgspec.json.encode(SmallEncoder().encode(value, "v"))
        assert_same(SmallDecoder().decode(msgspec.json.decode(text), "v"), value)

    check()


def test_any_value_with_tensors_in_it_comes_back_from_a_checkpoint(scratch, examples):
    tensors = st.builds(noise, st.lists(st.integers(1, 2), max_size=2), st.sampled_from(DTYPES))

    @examples(100)
    @given(nested(tensors | SCALARS), nested(SCALARS))
    def check(value, live):
        shutil.rmtree(scratch / "run", ignore_errors=True)
        waypost.save(scratch / "run", {"v": value})
        state = {"v": copy.deepcopy(live)}
        waypost.load(scratch / "run", state)
        assert_same(state["v"], value)

    check()
