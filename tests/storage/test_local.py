"""Folders on filesystems that lack something, or fail."""

import errno
import os
import stat

import pytest
from storage.faulty import MIB, get, noise, put, run_python

from waypost.errors import StorageError
from waypost.storage import Listing
from waypost.storage.local import LocalStore


@pytest.fixture
def store(tmp_path):
    return LocalStore(str(tmp_path))


@pytest.fixture
def break_call(monkeypatch):
    """Make an `os` function fail where `when` holds. Returns the list of calls that failed."""

    def patch(name, number, when=lambda *_: True):
        real, failed = getattr(os, name), []

        def call(*arguments):
            if not when(*arguments):
                return real(*arguments)
            failed.append(arguments)
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(os, name, call)
        return failed

    return patch


def is_folder(fd):
    return stat.S_ISDIR(os.fstat(fd).st_mode)


@pytest.mark.parametrize("number", [errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP])
def test_create_works_without_hard_links(store, tmp_path, break_call, number):
    failed = break_call("link", number)
    assert store.create("claim", b"first")
    assert not store.create("claim", b"other")
    assert failed
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"claim": b"first"}


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS, errno.ENOTSUP])
def test_everything_works_without_fsync(store, break_call, number):
    failed = break_call("fsync", number)
    put(store, "step/file", b"x")
    assert store.create("step/record", b"y")
    store.delete("step/file")
    assert failed
    assert store.list("step") == Listing(files=("record",))


@pytest.mark.parametrize("of_folder", [False, True])
def test_a_failing_fsync_commits_nothing(store, tmp_path, break_call, of_folder):
    failed = break_call("fsync", errno.EIO, lambda fd: is_folder(fd) == of_folder)
    with pytest.raises(StorageError, match="Input/output error"):
        store.create("record", b"x")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(StorageError, match="Input/output error"):
        put(store, "file", b"x")
    assert len(failed) == 2


def test_a_file_and_every_new_folder_above_it_are_synced(store, tmp_path, break_call):
    synced = set()
    break_call("fsync", errno.EIO, lambda fd: synced.add(os.fstat(fd).st_ino))
    put(store, "a/b/file", b"x")
    assert synced >= {(tmp_path / name).stat().st_ino for name in ("", "a", "a/b", "a/b/file")}


def test_a_link_that_nfs_repeated_is_a_success_and_is_synced(store, monkeypatch, break_call):
    link, synced = os.link, []
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    break_call("fsync", errno.EIO, lambda fd: synced.append(is_folder(fd)))
    assert store.create("claim", b"mine")
    assert False in synced and synced[-1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_explained(store, tmp_path):
    (tmp_path / "file").symlink_to("/dev/full")
    with pytest.raises(StorageError, match=r"No space left on device\. Free some space"):
        put(store, "file", b"x")


def test_a_write_that_runs_out_of_room_halfway_leaves_nothing(tmp_path):
    printed = run_python(f"""
        import resource
        from waypost.errors import StorageError
        from waypost.storage.local import LocalStore
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        store, data = LocalStore({str(tmp_path)!r}), bytes(2000)
        for write in (lambda: store.write("a", [memoryview(data)], 2000), lambda: store.create("b", data)):
            try:
                write()
            except StorageError as error:
                print(error)
    """)
    assert printed.count("Raise the limit on file sizes") == 2
    assert list(tmp_path.iterdir()) == []


def test_partial_writes_and_reads_are_continued(store, monkeypatch):
    writev, preadv = os.writev, os.preadv
    monkeypatch.setattr(os, "writev", lambda fd, buffers: writev(fd, [buffers[0][:70_001]]))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:70_001]], at))
    put(store, "file", noise(MIB), chunk_bytes=100_000)
    assert get(store, "file") == noise(MIB)


def test_a_failing_read_is_not_a_missing_file(store, break_call):
    put(store, "file", b"x")
    break_call("preadv", errno.ESTALE)
    with pytest.raises(StorageError, match="mounted and healthy"):
        get(store, "file")


def test_a_link_to_an_absent_volume_is_named_by_reads_and_writes(tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    store = LocalStore(str(tmp_path / "scratch/run"))
    reads = store.list, store.open, lambda key: store.read(key, 1)
    for operation in (*reads, lambda key: store.create(key, b"x"), lambda key: put(store, key, b"x")):
        with pytest.raises(StorageError, match="Mount or create its target"):
            operation("step/file")
    (tmp_path / "unmounted").mkdir()
    assert store.create("step/file", b"x")


def test_a_file_is_not_a_location(tmp_path):
    (tmp_path / "model.pt").touch()
    store = LocalStore(str(tmp_path / "model.pt"))
    for operation in (lambda: store.list(""), lambda: put(store, "step/file", b"x")):
        with pytest.raises(StorageError, match="must be a folder"):
            operation()


def test_create_loses_to_a_folder_of_that_name(store, tmp_path):
    (tmp_path / "claim").mkdir()
    assert not store.create("claim", b"x")


def test_the_temporary_file_of_a_killed_writer_is_hidden_and_goes_with_its_folder(store, tmp_path):
    (tmp_path / "step").mkdir()
    (tmp_path / "step/.0123456789abcdef.waypost-tmp").touch()
    assert store.list("step") == Listing()
    store.remove_folder("step")
    assert list(tmp_path.iterdir()) == []
