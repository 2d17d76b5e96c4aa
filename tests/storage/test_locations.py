"""Locations as users write them."""

from pathlib import Path

import boto3
import pytest
from servers import ACCESS_KEY, BUCKET, SECRET_KEY
from storage.faulty import put, whole_story

import waypost.storage
from waypost.storage import Listing, locations, register_store
from waypost.storage.local import LocalStore
from waypost.storage.locations import open_store, parent_store


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("/data/run/", "/data/run"),
        (Path("/data/x/../run"), "/data/run"),
        ("file:///data/my%20run", "/data/my run"),
        ("FILE://localhost/data/run/", "/data/run"),
        (Path("file:///data/run"), "/data/run"),
        ("/data/12:/run", "/data/12:/run"),
    ],
)
def test_a_folder_has_one_url(location, url):
    assert open_store(location).url == url


def test_a_relative_folder_does_not_move_with_the_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("run")
    monkeypatch.chdir("/")
    put(store, "file", b"x")
    assert (tmp_path / "run/file").exists()


@pytest.mark.parametrize(
    ("location", "url", "parent"),
    [
        ("S3://bucket//a///b/", "s3://bucket/a/b", "s3://bucket/a"),
        ("s3://bucket/lr=1e-3 #2", "s3://bucket/lr=1e-3 #2", "s3://bucket"),
        ("s3://bucket/", "s3://bucket", "s3://bucket"),
    ],
)
def test_a_prefix_has_one_url_and_a_parent(moto, location, url, parent):
    assert open_store(location, moto.options()).url == url
    assert parent_store(url, moto.options()).url == parent


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "is not a location"),
        ("ftp://me:hunter2@host/run", r"ftp:// locations are not supported.*s3://.*register_store"),
        (Path("s3://bucket/run"), "as a str, not a Path"),
        ("file://data/run", "absolute path"),
        ("s3://", "has the form s3://bucket/path"),
        ("s3:///run", "has the form s3://bucket/path"),
        ("s3://me:hunter2@bucket/run", "not in the URL"),
        ("az://bucket/run?sig=hunter2", "not in the URL"),
        ("gs://bucket/a/../b", "plain path"),
    ],
)
def test_a_bad_location_is_explained_without_its_secrets(location, message):
    with pytest.raises(ValueError, match=message) as caught:
        open_store(location)
    assert "hunter2" not in whole_story(caught.value)


@pytest.mark.parametrize("arguments", [(None,), (b"/run",), ("/run", "region=x"), ("/run", {1: 2})])
def test_arguments_of_the_wrong_type_are_refused(arguments):
    with pytest.raises(TypeError):
        open_store(*arguments)


def test_folders_made_in_a_console_hold_no_files(moto):
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    console = boto3.Session(region_name="us-east-1", **keys).client("s3", endpoint_url=moto.endpoint)
    for marker in ("made/", "made/step/"):
        console.put_object(Bucket=BUCKET, Key=marker)
    store = open_store(f"s3://{BUCKET}/made", moto.options())
    assert (store.list(""), store.list("step")) == (Listing(folders=("step",)), Listing())


def test_a_registered_scheme_is_looked_up_at_each_call(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "_factories", dict(locations._factories))

    def factory(url, volume="a"):
        return LocalStore(f"{tmp_path}/{volume}/{url.removeprefix('vol://')}", url=url)

    with pytest.raises(ValueError, match="not supported"):
        open_store("vol://run")
    register_store("VOL", factory)
    put(open_store("vol://run/"), "file", b"a")
    with waypost.storage.open("vol://run/file", "wb", storage_options={"volume": "b"}) as file:
        file.write(b"b")
    assert [(tmp_path / volume / "run/file").read_text() for volume in "ab"] == ["a", "b"]


@pytest.mark.parametrize("scheme", ["", "c", "vol://", "file", None])
def test_a_bad_scheme_is_not_registered(scheme):
    with pytest.raises(ValueError, match="cannot be registered"):
        register_store(scheme, LocalStore)
