"""Chunks that a thread makes ahead of their writer."""

import threading
from contextlib import closing

import pytest

from waypost.parallel import read_ahead

LARGE = memoryview(bytes(8 << 20))


def test_chunks_come_in_order_and_only_a_few_are_made_ahead():
    made = []

    def chunks():
        for number in range(6):
            made.append(number)
            yield from (memoryview(bytes([number])), memoryview(b""), LARGE)

    small = [(chunk[0], len(made)) for chunk in read_ahead(chunks()) if len(chunk) == 1]
    assert [number for number, _ in small] == list(range(6))
    assert all(count <= number + 2 for number, count in small)


def test_the_next_chunk_is_made_while_the_last_is_in_use_and_closing_waits_for_it():
    began, may_end, ended = threading.Event(), threading.Event(), []

    def chunks():
        yield LARGE
        began.set()
        ended.append(may_end.wait(60))

    with closing(read_ahead(chunks())) as ahead:
        next(ahead)
        assert began.wait(60)
        threading.Timer(0.05, may_end.set).start()
    assert ended == [True]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_error_reaches_the_writer(count):
    def chunks():
        yield from [LARGE] * count
        raise KeyError("damaged")

    with pytest.raises(KeyError, match="damaged"):
        list(read_ahead(chunks()))
