import itertools
import json

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import assert_same
from safetensors.torch import load_file

import waypost
from waypost.format.layout import Box, covers_exactly, from_runs, to_runs
from waypost.format.record import File
from waypost.format.shard_reader import ShardReader
from waypost.format.shard_writer import BLOCK_BYTES, Content, write_shard
from waypost.storage.base import ReadHints
from waypost.storage.local import LocalStore

repeatable = settings(derandomize=True, deadline=None, database=None)


def test_the_safetensors_package_reads_a_shard(run):
    dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.float8_e4m3fn, torch.int32]
    tensors = {str(dtype): torch.rand(3, 5).to(dtype) for dtype in dtypes} | {"scalar": torch.tensor(1.5)}
    waypost.save(run, {"x": tensors, "complex": torch.ones(2, dtype=torch.complex128), "long": "é" * 5000})
    loaded = load_file(next(run.rglob("*.safetensors")))
    assert_same({name: loaded[f"x/{name}"] for name in tensors}, tensors)
    assert loaded["complex"].shape == (2, 16)
    assert json.loads(loaded["long@value"].numpy().tobytes()) == "é" * 5000


SIZE = 5 * BLOCK_BYTES + 123
edges = st.one_of(
    st.integers(0, SIZE), st.builds(lambda n, d: n * BLOCK_BYTES + d, st.integers(1, 5), st.integers(-1, 1))
)


@repeatable
@given(
    cuts=st.lists(edges, max_size=6),
    ranges=st.lists(st.tuples(edges, edges), max_size=6),
    gap=st.sampled_from([0, 1 << 17]),
)
def test_any_ranges_of_a_shard_written_in_any_chunks_are_read_right(tmp_path_factory, cuts, ranges, gap):
    store = LocalStore(str(tmp_path_factory.getbasetemp() / "ranges"))
    store.hints = ReadHints(request_bytes=2 * BLOCK_BYTES, gap_bytes=gap, parallel=2)
    data = memoryview(bytes(range(251)) * (SIZE // 251 + 1))[:SIZE]
    chunks = [data[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), SIZE])]
    written = write_shard(store, "s", [Content("x", "uint8", (SIZE,), SIZE)], chunks)
    reader = ShardReader(store, "s", File("s", "state", 0, *written), BLOCK_BYTES)
    segments = [(min(ends), memoryview(bytearray(abs(ends[0] - ends[1])))) for ends in ranges]
    reader.read(segments)
    assert not any(map(reader.bad_blocks, reader.stretches()))
    assert all(view == data[start : start + len(view)] for start, view in segments)


@repeatable
@given(st.lists(st.integers(0, 9)))
def test_runs_hold_any_sequence_of_ranks(ranks):
    assert list(from_runs(to_runs(ranks))) == ranks


spans = st.sampled_from([(0, 1), (1, 1), (0, 2)])


@settings(repeatable, max_examples=500)
@given(st.lists(st.tuples(spans, spans), max_size=4))
def test_coverage_is_judged_as_counting_would(boxes):
    counts = torch.zeros(2, 2)
    for (row, rows), (column, columns) in boxes:
        counts[row : row + rows, column : column + columns] += 1
    assert covers_exactly([Box(*zip(*box, strict=True)) for box in boxes], (2, 2)) == bool((counts == 1).all())
