from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waypost.data.order import Cursor, Permutation


@pytest.mark.parametrize("size", [*range(1, 19), 1023, 1024, 1025, 1026, 4099])
def test_a_shuffle_holds_every_index_once(size):
    shuffle = Permutation(size, key=size)
    assert sorted(shuffle[index] for index in range(size)) == list(range(size))


def test_every_order_of_a_few_files_is_about_as_likely():
    counts = Counter(tuple(Permutation(4, key)) for key in range(2400))
    assert len(counts) == 24
    assert 60 < min(counts.values()) <= max(counts.values()) < 140


def test_a_shuffle_keeps_no_trace_of_the_order_before():
    size = 10_000
    first, second = (np.array(list(Permutation(size, key))) for key in (1, 2))
    for left, right in [(first, np.arange(size)), (first[1:], first[:-1]), (first, second)]:
        assert abs(np.corrcoef(left, right)[0, 1]) < 0.04
    # A random order has about 1 - 1/e of all possible strides between neighbours.
    assert 0.61 < len(set(np.diff(first) % size)) / size < 0.65


@settings(deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 12), st.integers(1, 9)), max_size=8),
)
def test_the_cursor_serves_exactly_the_positions_that_were_not_skipped(turns):
    cursor, waiting = Cursor(), list(range(300))
    for start, length, count in turns:
        cursor = cursor.without([(start, start + length)])
        waiting = [position for position in waiting if not start <= position < start + length]
        assert [position for span in cursor.peek(count) for position in span] == waiting[:count]
        cursor, waiting = cursor.advance(count), waiting[count:]
        assert cursor.position == waiting[0]
        edges = [cursor.position, *(edge for skip in cursor.skips for edge in skip)]
        assert edges == sorted(set(edges))
