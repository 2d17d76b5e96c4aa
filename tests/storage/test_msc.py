"""What is particular to msc:// locations."""

import sys

import proxy as faults
import pytest
from servers import SECRET_KEY, msc_s3_profile, msc_url
from storage.faulty import get, noise, put, whole_story

from waypost.errors import StorageError
from waypost.storage.locations import open_store


@pytest.fixture
def open_profile(tmp_path, monkeypatch):
    return lambda profile, **options: open_store(msc_url(profile, tmp_path, monkeypatch), options)


def impatient(endpoint):
    """A profile that leaves all retries to Waypost."""
    profile = msc_s3_profile(endpoint, retries={"total_max_attempts": 1})
    return profile | {"retry": {"attempts": 1, "delay": 0}}


def test_a_file_profile_is_a_folder(open_profile, tmp_path):
    store = open_profile({"storage_provider": {"type": "file", "options": {"base_path": str(tmp_path)}}})
    put(store, "file", b"data")
    assert store.url.startswith("msc://")
    assert [path.read_bytes() for path in tmp_path.glob("*/run/file")] == [b"data"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("msc.yaml", "profiles:\n\tlocal: SECRET\n", "does not parse as YAML, at line 2"),
        ("msc.json", '{"profiles": {\n"local": "SECRET",\n}}', "does not parse as JSON, at line [23]"),
        ("msc.yaml", "profiles:\n  local:\n    storage_provider: {type: SECRET}\n", "is malformed at line [23]"),
    ],
)
def test_a_configuration_at_fault_is_named_with_its_line_and_not_quoted(tmp_path, monkeypatch, name, text, said):
    (tmp_path / name).write_text(text.replace("SECRET", SECRET_KEY))
    monkeypatch.setenv("MSC_CONFIG", str(tmp_path / name))
    with pytest.raises(StorageError, match=f"{tmp_path / name} {said}") as error:
        open_store("msc://local/run")
    assert SECRET_KEY not in whole_story(error.value)


def test_an_aws_configuration_that_does_not_parse_is_named_with_its_line(tmp_path, monkeypatch, moto):
    (tmp_path / "config").write_text(f"[default]\nregion = us-east-1\n{SECRET_KEY}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(StorageError, match="config cannot be parsed, at line 3") as error:
        open_store(moto.new_url(), {"endpoint": moto.endpoint}).list("")
    assert SECRET_KEY not in whole_story(error.value)


def test_a_missing_bucket_is_neither_an_empty_run_nor_a_missing_file(open_profile, moto):
    store = open_profile(msc_s3_profile(moto.endpoint, "no-such-bucket"))
    for operation in (
        store.list,
        store.delete,
        lambda key: get(store, key),
        lambda key: put(store, key, b"x"),
    ):
        with pytest.raises(StorageError, match=r"the bucket of the profile .* does not exist"):
            operation("file")


@pytest.mark.parametrize("fault", [faults.slow_down, faults.cut, faults.lose_reply])
def test_a_passing_fault_is_outlasted(open_profile, faulty, fault):
    store = open_profile(impatient(faulty.proxy.url))
    rules = [faulty.proxy.inject(fault, pattern) for pattern in ("PUT .*file", "GET .*file", "PUT .*claim")]
    put(store, "file", noise(1000))
    assert get(store, "file") == noise(1000)
    assert store.create("claim", b"x")
    assert [rule.fired for rule in rules] == [1, 1, 1]


def test_a_short_body_is_fetched_again(open_profile, faulty):
    store = open_profile(impatient(faulty.proxy.url))
    put(store, "file", noise(1000))
    rule = faulty.proxy.inject(faults.short_body, "GET")
    assert store.read("file", 2000) == noise(1000)
    assert rule.fired == 1


@pytest.mark.parametrize(
    "fault",
    [faults.slow_down, faults.cut, faults.refuse(403, "AccessDenied"), faults.answer(faults.Reply(404))],
)
def test_an_outage_is_neither_an_empty_run_nor_a_missing_file(open_profile, faulty, fault):
    store = open_profile(impatient(faulty.proxy.url), retry_for="10ms")
    rule = faulty.proxy.inject(fault, times=None)
    for operation in (store.list, lambda key: store.read(key, 10)):
        with pytest.raises(StorageError, match=f"{store.url}/file.*Check the profile"):
            operation("file")
    assert rule.fired >= 2


def test_a_profile_with_a_manifest_is_not_written_to(open_profile, moto):
    manifest = {"type": "manifest", "options": {"manifest_path": "manifests", "writable": True}}
    store = open_profile(msc_s3_profile(moto.endpoint) | {"metadata_provider": manifest})
    with pytest.raises(StorageError, match="other ranks would not see"):
        put(store, "file", b"x")


def test_an_unknown_profile_is_named(open_profile, moto):
    open_profile(msc_s3_profile(moto.endpoint))
    with pytest.raises(StorageError, match=r"'absent' is not defined.*MSC_CONFIG"):
        open_store("msc://absent/run")


def test_a_broken_profile_is_not_quoted(open_profile, moto):
    with pytest.raises(StorageError, match="could not be opened") as caught:
        open_profile(msc_s3_profile(moto.endpoint) | {"storage_provider": SECRET_KEY})
    assert SECRET_KEY not in whole_story(caught.value)


def test_the_options_of_another_backend_are_refused():
    with pytest.raises(ValueError, match="'region'"):
        open_store("msc://profile/run", {"region": "us-east-1"})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "multistorageclient", None)
    with pytest.raises(StorageError, match="`msc` extra"):
        open_store("msc://profile/run")
