"""Imports, forks and exits, each in an interpreter of its own."""

import os

import pytest
from storage.faulty import MIB, get, run_python

from waypost.storage.locations import open_store

PRELUDE = """
import os, signal, threading
from waypost.errors import StorageError
from waypost.storage.locations import open_store

def store():
    return open_store({url!r}, {options!r})

def in_child(action):
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            print(action(), flush=True)
        except StorageError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""
on_s3 = pytest.mark.parametrize("place", ["moto"], indirect=True)


def run(place, *lines):
    return run_python("\n".join([PRELUDE.format(url=place.url, options=place.options), *lines])).splitlines()


def test_importing_loads_no_backend(tmp_path):
    loaded = run_python(f"""
        import sys, waypost.storage as storage
        storage.open({str(tmp_path / "file")!r}, "w").close()
        assert storage.HexPrefixStrategy()(5) == "0000000000/__5_"
        print(sorted(sys.modules.keys() & {{"torch", "obstore", "botocore", "multistorageclient"}}))
    """)
    assert loaded == "[]"


@on_s3
def test_a_child_forked_before_the_first_request_works_and_a_later_one_is_refused(place):
    before, inherited, reopened, parent = run(
        place,
        "opened = store()",
        "in_child(lambda: opened.create('file', b'child'))",
        "opened.list('')",
        "in_child(lambda: opened.list(''))",
        "in_child(lambda: store().read('file', 10))",
        "print(opened.read('file', 10))",
    )
    assert (before, parent) == ("True", "b'child'")
    assert "was forked" in inherited and "spawn" in reopened


@on_s3
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs the names of threads")
def test_a_child_is_refused_if_its_parent_used_obstore_directly(place):
    [child] = run(
        place,
        "from obstore.store import S3Store",
        f"own = S3Store('bucket', config={place.options!r}, client_options={{'allow_http': True}})",
        "own.put('file', b'')",
        "in_child(lambda: store().list(''))",
    )
    assert "was forked" in child


@on_s3
def test_a_fork_during_an_upload_does_not_disturb_it(place):
    run(
        place,
        "def chunks():",
        "    for _ in range(3):",
        f"        yield memoryview(bytes({6 * MIB}))",
        "        in_child(lambda: 'a loader')",
        f"store().write('file', chunks(), {18 * MIB})",
    )
    assert get(open_store(place.url, place.options), "file") == bytes(18 * MIB)


@pytest.mark.parametrize("place", ["msc-s3"], indirect=True)
def test_a_child_gets_a_working_msc_store(place):
    lines = ["opened = store()", "opened.create('file', b'x')", "in_child(lambda: opened.read('file', 10))"]
    assert run(place, *lines) == ["b'x'"]


@pytest.mark.parametrize("place", ["moto", "msc-s3"], indirect=True)
def test_uploads_finish_after_the_main_thread_has_returned(place):
    run(
        place,
        "opened, begun, leaving = store(), threading.Event(), threading.Event()",
        "def chunks():",
        "    begun.set()",
        "    leaving.wait()",
        f"    yield from [memoryview(bytes({MIB}))] * 17",
        "def save():",
        f"    opened.write('during', chunks(), {17 * MIB})",
        "    threading.main_thread().join()",
        f"    store().write('after', chunks(), {17 * MIB})",
        "    store().create('record', b'x')",
        "threading.Thread(target=save).start()",
        "begun.wait()",
        "leaving.set()",
    )
    store = open_store(place.url, place.options)
    assert store.list("").files == ("after", "during", "record")
    assert get(store, "during") == get(store, "after") == bytes(17 * MIB)


@on_s3
def test_the_first_request_may_come_after_the_main_thread_has_returned(place):
    late = "lambda: (threading.main_thread().join(), print(store().create('file', b'x')))"
    assert run(place, f"threading.Thread(target={late}).start()") == ["True"]
