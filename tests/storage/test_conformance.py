"""The promises of the `Store` protocol, on every backend."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from storage.faulty import MIB, get, noise, put

from waypost.errors import NotFoundError
from waypost.storage import Listing
from waypost.storage.locations import open_store, parent_store


@pytest.mark.parametrize("size", [0, 1, 100_000, 8 * MIB + 1])
def test_what_is_written_comes_back(store, size):
    put(store, "a/b/file", noise(size))
    assert get(store, "a/b/file") == noise(size)


def test_chunks_of_any_size_are_stored_in_order(store):
    sizes = [0, 3, 8 * MIB, *[17] * 3000, 300_000, 0, 1, *[100_000] * 30, 5 * MIB + 1, 9]
    data = memoryview(noise(sum(sizes)))
    ends = np.cumsum(sizes).tolist()
    store.write("file", (data[end - size : end] for size, end in zip(sizes, ends, strict=True)), len(data))
    assert get(store, "file") == data


@pytest.mark.parametrize("place", ["local", "minio", "msc-s3"], indirect=True)
def test_a_write_holds_only_a_window_of_its_chunks(store):
    alive = weakref.WeakValueDictionary()
    most = 0

    def copies():
        nonlocal most
        for index in range(40):
            alive[index] = copy = np.full(4 * MIB, index, np.uint8)
            most = max(most, len(alive))
            yield memoryview(copy)

    store.write("file", copies(), 160 * MIB)
    assert most * 4 <= 100
    last = bytearray(2)
    store.open("file").read_into(156 * MIB - 1, [memoryview(last)])
    assert list(last) == [38, 39]
    store.delete("file")


@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_an_error_of_the_chunks_is_raised_as_it_is_and_leaves_no_file(store, size):
    error = ZeroDivisionError("from the caller")

    def chunks():
        yield memoryview(noise(size))
        raise error

    with pytest.raises(ZeroDivisionError) as caught:
        store.write("file", chunks(), size + 1)
    assert caught.value is error
    assert store.list("") == Listing()


def test_a_write_replaces(store):
    put(store, "file", b"the first, longer text")
    put(store, "file", b"second")
    assert store.read("file", 100) == b"second"


def test_read_stops_at_its_limit(store):
    put(store, "file", b"0123456789")
    put(store, "empty", b"")
    limits = (0, 4, 10, 1 << 40)
    assert [store.read("file", limit) for limit in limits] == [b"", b"0123", b"0123456789", b"0123456789"]
    assert store.read("empty", 10) == b""


def test_a_read_fills_its_buffers_in_turn_and_falls_short_only_at_the_end(store):
    data = noise(3 * MIB)
    put(store, "file", data)
    cases = [
        (0, [8, 0, 100]),
        (70_000, [1, MIB + 5, 0, *[3] * 2000]),
        (len(data) - 10, [4, 4, 4, 4]),
        (len(data), [5]),
        (len(data) + 7, [5]),
        (5, []),
    ]
    used = store.open("file")
    assert used.size == len(data)
    for offset, sizes in cases:
        for blob in (used, fresh := store.open("file")):
            buffers = [bytearray(size) for size in sizes]
            expected = data[offset : offset + sum(sizes)]
            assert blob.read_into(offset, [memoryview(buffer) for buffer in buffers]) == len(expected)
            assert b"".join(buffers) == expected.ljust(sum(sizes), b"\0")
        fresh.close()
    used.close()


def test_threads_read_one_blob_at_once(store):
    data = noise(2 * MIB)
    put(store, "file", data)
    blob, into, step = store.open("file"), memoryview(bytearray(len(data))), MIB // 4
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda at: blob.read_into(at, [into[at : at + step]]), range(0, len(data), step))
    assert list(counts) == [step] * 8
    assert into == data


@pytest.mark.parametrize("key", ["absent", "no/such/folder", "folder", "folder/fil"])
def test_a_missing_file_is_not_found(store, key):
    put(store, "folder/file", b"x")
    with pytest.raises(NotFoundError, match=key):
        store.read(key, 10)
    with pytest.raises(NotFoundError, match=key):
        get(store, key)
    with pytest.raises(NotFoundError, match=key):
        store.open(key).read_into(0, [memoryview(bytearray(1))])


def test_create_never_replaces(store):
    assert store.create("a/claim", b"first")
    assert not store.create("a/claim", b"other")
    assert not store.create("a/claim", b"firs")
    assert not store.create("a/claim", b"first and more")
    assert store.create("a/claim", b"first")
    assert store.read("a/claim", 100) == b"first"
    assert store.list("a") == Listing(files=("claim",))


def test_one_of_several_racing_creators_wins(store):
    start = threading.Barrier(4)

    def create(index):
        start.wait()
        return store.create("claim", b"%d" % index)

    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(create, range(4)))
    assert sum(won) == 1
    assert store.read("claim", 10) == b"%d" % won.index(True)


def test_a_listing_has_only_what_is_directly_inside(store):
    assert store.list("") == Listing()
    for key in ("z", "a", ".hidden", "step/one", "step/deep/two", "step_2/three"):
        put(store, key, b"x")
    assert store.list("") == Listing(files=(".hidden", "a", "z"), folders=("step", "step_2"))
    assert store.list("step") == Listing(files=("one",), folders=("deep",))
    assert store.list("ste") == Listing()


def test_a_run_does_not_see_one_whose_name_extends_its_own(store, place):
    put(open_store(f"{place.url}-2", place.options), "file", b"x")
    assert store.list("") == Listing()


def test_names_are_taken_literally(store):
    names = ("a b", "c+d=e&f", "g%20h", "i#j", "k[0]*~", "é漢")
    for name in names:
        put(store, f"f g/{name}", name.encode())
    assert store.list("f g").files == names
    assert [store.read(f"f g/{name}", 100).decode() for name in names] == list(names)


def test_delete_takes_one_file_and_can_be_repeated(store):
    put(store, "step/one", b"1")
    put(store, "step/one2", b"2")
    store.delete("step/one")
    store.delete("step/one")
    store.delete("never/there")
    assert store.list("step") == Listing(files=("one2",))


def test_a_folder_is_removed_only_once_it_is_empty(store):
    put(store, "step/file", b"1")
    store.remove_folder("step")
    assert store.read("step/file", 10) == b"1"
    store.delete("step/file")
    store.remove_folder("step")
    store.remove_folder("step")
    assert store.list("") == Listing()


def test_the_url_opens_the_store_again_and_leads_to_its_parent(store, place):
    put(store, "file", b"x")
    assert open_store(f"{place.url}/", place.options).url == store.url
    assert open_store(store.url, place.options).read("file", 10) == b"x"
    assert parent_store(store.url, place.options).read("run/file", 10) == b"x"


def test_the_hints_keep_a_load_small(store):
    assert 0 < 2 * store.hints.request_bytes * store.hints.parallel <= 128 * MIB
