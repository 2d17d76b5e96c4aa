"""Large files pass the page cache by, where the filesystem allows, and are the same either way."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import tempfile

import pytest
import torch
from kit import flip
from ranks import run_ranks

import waypost
from waypost.storage import direct
from waypost.storage.local import LocalStore

DATA = random.Random(0).randbytes(20_000_003)


@pytest.fixture
def disk(tmp_path):
    with open(tmp_path / "probe", "wb") as file:
        if not direct.prepare_to_write(file.fileno(), 4096):
            pytest.skip("needs a filesystem with direct I/O")
    return tmp_path


def cached_share(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        pages = (ctypes.c_ubyte * -(-len(memory) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(memory)), pages) == 0
        return sum(page & 1 for page in pages) / len(pages)


def in_chunks(sizes, memory=None):
    view, start = memoryview(memory or DATA)[: len(DATA)], 0
    for size in [*sizes, len(DATA)]:
        yield view[start : (start := start + size)]


@pytest.mark.parametrize("sizes", [[], [1, 0, 4095, 8 << 20], [8 << 20, 8 << 20], [997] * 20_000])
@pytest.mark.parametrize("aligned", [False, True])
def test_any_chunks_make_the_same_file(disk, sizes, aligned):
    memory = mmap.mmap(-1, len(DATA))
    memory.write(DATA)
    LocalStore(str(disk)).write("file", in_chunks(sizes, memory if aligned else None), len(DATA))
    assert cached_share(disk / "file") < 0.01 and (disk / "file").read_bytes() == DATA


def test_any_range_reads_back(disk):
    store, choose = LocalStore(str(disk)), random.Random(1)
    store.write("file", in_chunks([]), len(DATA))
    blob = store.open("file")
    assert blob.bypass_cache(0, len(DATA))
    for start in [0, len(DATA) - 5, len(DATA) + 5, *(choose.randrange(len(DATA)) for _ in range(20))]:
        buffers = [bytearray(choose.choice([0, 1, 5000, 5_000_000])) for _ in range(4)]
        count = blob.read_into(start, list(map(memoryview, buffers)))
        assert b"".join(buffers)[:count] == DATA[start : start + sum(map(len, buffers))]
    blob.close()


@pytest.mark.parametrize("blocking", [False, True])
def test_a_save_and_a_load_leave_the_page_cache_as_it_was(disk, blocking):
    state = {"a": torch.rand(9_000_001), "b": torch.rand(3_000_003).half(), "notes": ["x" * 100_000]}
    with waypost.Checkpointer(disk / "run", state) as checkpointer:
        waypost.save(disk / "run", state) if blocking else checkpointer.save(1)
    (shard,) = disk.rglob("*.safetensors")
    assert cached_share(shard) < 0.01
    waypost.load(disk / "run", loaded := dict.fromkeys(state))
    assert cached_share(shard) < 0.1 and torch.equal(loaded["a"], state["a"]) and torch.equal(loaded["b"], state["b"])


def test_what_is_cached_is_read_from_there_and_what_ranks_share_is_cached(disk):
    waypost.save(disk / "run", {"x": torch.ones(9_000_000)})
    (shard,) = disk.rglob("*.safetensors")
    run_ranks(2, lambda _: waypost.load(disk / "run", {"x": None}).step)
    assert cached_share(shard) > 0.9
    assert LocalStore(str(shard.parent)).open(shard.name).bypass_cache(0, 36_000_000) is None


def test_damage_is_found_by_a_direct_read(disk):
    waypost.save(disk / "run", {"x": torch.ones(9_000_000)})
    (shard,) = disk.rglob("*.safetensors")
    flip(shard, 20_000_000)
    with open(shard) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with pytest.raises(waypost.CorruptError, match="do not match their checksum"):
        waypost.load(disk / "run", {"x": None})
    assert cached_share(shard) < 0.1


@pytest.mark.parametrize(
    ("module", "call", "code"),
    [(fcntl, "fcntl", errno.EINVAL), (direct, "reserve_blocks", errno.ENOSPC), (os, "pwritev", errno.EINVAL)],
)
def test_a_filesystem_that_refuses_is_written_through_the_cache(disk, monkeypatch, module, call, code):
    real, flags, refused = getattr(module, call), fcntl.fcntl, []

    def refusing(fd, *arguments):
        if call != "pwritev" or flags(fd, fcntl.F_GETFL) & os.O_DIRECT:
            refused.append(call)
            raise OSError(code, os.strerror(code))
        return real(fd, *arguments)

    monkeypatch.setattr(module, call, refusing)
    LocalStore(str(disk)).write("file", in_chunks([5]), len(DATA))
    assert refused and cached_share(disk / "file") > 0.9 and (disk / "file").read_bytes() == DATA


def test_short_writes_are_carried_on(disk, monkeypatch):
    real = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, at: real(fd, [buffers[0][: 1 << 20]], at))
    LocalStore(str(disk)).write("file", in_chunks([]), len(DATA))
    assert (disk / "file").read_bytes() == DATA


def test_a_failed_write_leaves_no_file(disk, monkeypatch):
    real = os.pwritev

    def failing(fd, buffers, at):
        if at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, buffers, at)

    monkeypatch.setattr(os, "pwritev", failing)
    with pytest.raises(waypost.StorageError, match="No space") as caught:
        LocalStore(str(disk)).write("file", in_chunks([]), len(DATA))
    assert caught.value.is_full and not (disk / "file").exists()


def test_the_file_is_synced_once_it_is_whole(disk, monkeypatch):
    real, synced = os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_size), real(fd)))
    LocalStore(str(disk)).write("file", in_chunks([]), len(DATA))
    assert len(DATA) in synced


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a RAM disk")
def test_a_ram_disk_is_written_as_it_is():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        assert not direct.prepare_to_write(file.fileno(), len(DATA))
