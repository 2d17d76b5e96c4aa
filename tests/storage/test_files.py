"""`waypost.storage.open`."""

import io
import zipfile
from functools import partial

import pytest
from storage.faulty import MIB, noise

import waypost.storage
from waypost.errors import AlreadyExistsError, NotFoundError, StorageError

on_two = pytest.mark.parametrize("place", ["local", "moto"], indirect=True)


@pytest.fixture
def open_file(place):
    return partial(waypost.storage.open, f"{place.url}/notes/file", storage_options=place.options)


def test_bytes_and_text_come_back(open_file):
    with open_file("wb") as file:
        file.write(noise(9 * MIB))
    with open_file() as file:
        assert file.read(5) == noise(9 * MIB)[:5]
        assert file.read() == noise(9 * MIB)[5:]
        assert file.seek(-3, io.SEEK_END) == 9 * MIB - 3
        assert file.read(10) == noise(9 * MIB)[-3:]
    with open_file("w") as file:
        print("één", "two", sep="\n", file=file)
    with open_file("r") as file:
        assert list(file) == ["één\n", "two\n"]


@on_two
def test_a_format_that_seeks_can_be_written_and_read(open_file):
    with open_file("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", noise(1000))
        archive.writestr("b", b"last")
    with open_file("rb") as file, zipfile.ZipFile(file) as archive:
        assert (archive.read("b"), archive.read("a")) == (b"last", noise(1000))


@on_two
@pytest.mark.parametrize(("mode", "half"), [("w", "half"), ("wb", b"half")])
def test_an_exception_leaves_the_old_file(open_file, mode, half):
    with open_file("w") as file:
        file.write("old")
    with pytest.raises(ZeroDivisionError), open_file(mode) as file:
        file.write(half)
        raise ZeroDivisionError
    assert file.closed
    with pytest.raises(LookupError):
        open_file("w", encoding="no-such-encoding")
    with open_file("r") as file:
        assert file.read() == "old"


@on_two
def test_x_never_replaces(open_file):
    slow = open_file("x")
    slow.write("slow")
    with open_file("x") as file:
        file.write("first")
    with pytest.raises(AlreadyExistsError):
        slow.close()
    with pytest.raises(AlreadyExistsError):
        open_file("x")
    with open_file("r") as file:
        assert file.read() == "first"


@on_two
def test_a_missing_file_is_reported_at_once(open_file):
    with pytest.raises(NotFoundError, match="notes/file"):
        open_file("rb")


def test_a_failed_write_is_raised_by_close(moto):
    file = waypost.storage.open("s3://no-such-bucket/file", "w", storage_options=moto.options())
    with pytest.raises(StorageError, match="does not exist"):
        file.close()
    assert file.closed


@pytest.mark.parametrize("arguments", [{"mode": "a"}, {"mode": "r+"}, {"mode": ""}, {"encoding": "utf-8"}])
def test_a_mode_that_cannot_work_is_refused(tmp_path, arguments):
    with pytest.raises(ValueError, match="mode="):
        waypost.storage.open(tmp_path / "file", **arguments)


def test_a_bucket_is_not_a_file(moto):
    with pytest.raises(ValueError, match="is not a file"):
        waypost.storage.open("s3://bucket", storage_options=moto.options())
