"""Object stores behind a proxy that misbehaves."""

import logging
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import proxy as faults
import pytest
from proxy import Reply
from servers import ACCESS_KEY, AZURE_KEY, SECRET_KEY, free_port
from storage.faulty import MIB, get, noise, put, whole_story

from waypost.errors import NotFoundError, StorageError
from waypost.parallel import each
from waypost.storage import Listing
from waypost.storage.locations import open_store
from waypost.storage.remote.buckets import part_bytes

every_cloud = pytest.mark.parametrize("faulty", ["minio", "gcs", "azurite"], indirect=True)
LARGE = 8 * MIB + 100
PART = "PUT .*(partNumber|comp=block&)"
FINISH = "POST .*uploadId|comp=blocklist"
PASSING = {
    "503": faults.slow_down,
    "500": faults.internal_error,
    "429": faults.refuse(429, "TooManyRequests"),
    "cut": faults.cut,
    "lost reply": faults.lose_reply,
}
OUTAGES = {
    "503": faults.slow_down,
    "cut": faults.cut,
    "403": faults.refuse(403, "AccessDenied"),
    "a gateway's 404": faults.answer(Reply(404, body=b"<html>No route</html>")),
    "a gateway's 200": faults.answer(Reply(200, body=b"<html><body>Back soon</body></html>")),
}
READS = {
    "list": lambda store: store.list(""),
    "read": lambda store: store.read("file", 10),
    "size": lambda store: store.open("file").size,
    "read_into": lambda store: store.open("file").read_into(0, [memoryview(bytearray(1))]),
}
WRITES = {
    "write": lambda store: put(store, "file", b"x"),
    "upload": lambda store: put(store, "file", noise(LARGE)),
    "create": lambda store: store.create("file", b"x"),
    "delete": lambda store: store.delete("file"),
}


@pytest.mark.parametrize("fault", PASSING)
def test_every_request_outlasts_a_passing_fault(faulty, fault):
    store = faulty.store()

    def despite_fault(pattern, operation):
        rule = faulty.proxy.inject(PASSING[fault], pattern)
        result = operation()
        assert rule.fired == 1
        return result

    despite_fault("PUT", lambda: put(store, "file", b"data"))
    assert despite_fault("PUT", lambda: store.create("claim", b"mine"))
    assert despite_fault("GET", lambda: store.read("file", 10)) == b"data"
    assert despite_fault("GET", lambda: store.list("")) == Listing(files=("claim", "file"))
    despite_fault("DELETE", lambda: store.delete("file"))
    assert faulty.direct.list("") == Listing(files=("claim",))


@every_cloud
@pytest.mark.parametrize("fault", ["503", "cut", "lost reply"])
def test_an_upload_outlasts_a_fault_at_each_of_its_stages(faulty, fault):
    stages = [PART, FINISH] if faulty.server.scheme == "az" else ["POST .*uploads", PART, FINISH]
    rules = [faulty.proxy.inject(PASSING[fault], stage) for stage in stages]
    put(faulty.store(), "file", noise(LARGE))
    assert [rule.fired for rule in rules] == [1] * len(stages)
    assert get(faulty.direct, "file") == noise(LARGE)


@pytest.mark.parametrize("faulty", ["minio"], indirect=True)
def test_a_long_upload_repeats_only_the_part_that_failed_and_finds_that_it_finished(faulty):
    data = noise(MIB) * 81
    cut = faulty.proxy.inject(faults.cut, PART, skip=9)
    lost = faulty.proxy.inject(faults.lose_reply, FINISH)
    put(faulty.store(), "file", data, chunk_bytes=3 * MIB + 1)
    assert (cut.fired, lost.fired) == (1, 1)
    parts = [int(seen.headers["content-length"]) for seen in faulty.proxy.seen if re.search(PART, seen.line)]
    assert sum(parts) <= len(data) + 8 * MIB
    assert set(parts) == {8 * MIB, MIB}
    assert get(faulty.direct, "file") == data


def test_an_older_file_is_not_taken_for_an_upload_that_failed_to_finish(faulty):
    put(faulty.direct, "file", bytes(LARGE))
    rule = faulty.proxy.inject(faults.refuse(400, "InvalidPart"), FINISH, times=None)
    with pytest.raises(StorageError, match="InvalidPart"):
        put(faulty.store(), "file", noise(LARGE))
    assert rule.fired


def test_the_parts_of_an_upload_travel_together(faulty):
    all_here = threading.Barrier(3, timeout=60)

    def wait_for_the_others(request, forward):
        all_here.wait()
        return forward(request)

    rule = faulty.proxy.inject(wait_for_the_others, PART, times=3)
    put(faulty.store(), "file", bytes(17 * MIB))
    assert rule.fired == 3 and not all_here.broken


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40, 48 << 40])
def test_parts_fit_an_object_of_any_size(size):
    assert 5 * MIB <= part_bytes(size) <= 5 << 30
    assert part_bytes(size) * 10_000 >= size


@pytest.mark.parametrize(("announced", "given"), [(10, 9), (10, 11), (LARGE, LARGE - 1), (LARGE, LARGE + 1)])
def test_a_write_of_the_wrong_length_stores_nothing(faulty, announced, given):
    with pytest.raises(ValueError, match="announced"):
        faulty.store().write("file", [memoryview(bytes(given))], announced)
    assert faulty.direct.list("") == Listing()
    assert len(faulty.proxy.lines("DELETE .*uploadId")) == len(faulty.proxy.lines("POST .*uploads"))


@pytest.mark.parametrize("fault", [faults.cut_body, faults.short_body, faults.stall_body, faults.stall])
def test_a_body_that_does_not_all_arrive_is_fetched_again(faulty, fault):
    data = noise(3 * MIB)
    put(faulty.direct, "file", data)
    store = faulty.store(stall_timeout="500ms")
    rules = [faulty.proxy.inject(fault, "GET"), faulty.proxy.inject(fault, "GET", skip=2)]
    assert get(store, "file") == data
    assert [rule.fired for rule in rules] == [1, 1]


def test_a_stalled_part_is_sent_again(faulty):
    rule = faulty.proxy.inject(faults.stall, PART)
    put(faulty.store(stall_timeout="1s"), "file", noise(LARGE))
    assert rule.fired == 1
    assert get(faulty.direct, "file") == noise(LARGE)


@pytest.mark.parametrize("read", ["read", "size", "read_into", "list"])
def test_a_body_that_is_always_short_is_never_a_short_file(faulty, read):
    put(faulty.direct, "file", b"0123456789")
    rule = faulty.proxy.inject(faults.short_body, times=None)
    with pytest.raises(StorageError, match="the reply"):
        READS[read](faulty.store(retry_for="10ms"))
    assert rule.fired >= 2


@every_cloud
@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_is_neither_an_empty_run_nor_a_missing_file(faulty, outage):
    store = faulty.store(retry_for="10ms")
    assert store.list("") == Listing()
    for read in READS.values():
        rule = faulty.proxy.inject(OUTAGES[outage], times=None)
        with pytest.raises(StorageError, match=re.escape(faulty.url)):
            read(store)
        assert rule.fired
        faulty.proxy.heal()
    assert store.list("") == Listing()


@pytest.mark.parametrize("write", WRITES)
def test_lasting_throttling_ends_with_the_url_and_a_remedy(faulty, write):
    rule = faulty.proxy.inject(faults.slow_down, "PUT|DELETE", times=None)
    with pytest.raises(StorageError, match=f"{faulty.url}/file: .*SlowDown.*prefix_strategy.*retry_for"):
        WRITES[write](faulty.store(retry_for="200ms"))
    assert rule.fired >= 2
    assert faulty.direct.list("") == Listing()


def test_a_stray_404_is_not_a_missing_file(faulty):
    put(faulty.direct, "file", b"data")
    rule = faulty.proxy.inject(OUTAGES["a gateway's 404"])
    assert faulty.store().read("file", 10) == b"data"
    assert rule.fired == 1


def test_a_server_that_gives_no_error_codes_can_still_report_a_missing_file(faulty):
    rule = faulty.proxy.inject(lambda request, forward: replace(forward(request), body=b""), "/run/", times=1)
    with pytest.raises(NotFoundError):
        faulty.store().read("file", 10)
    assert rule.fired == 1


def test_retries_are_logged_and_leave_the_global_generator_alone(faulty, caplog):
    state = random.getstate()
    rule = faulty.proxy.inject(faults.slow_down, times=3)
    put(faulty.store(), "file", b"x")
    assert rule.fired == 3
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and "SlowDown" in warnings[0]
    assert random.getstate() == state


def test_a_file_replaced_during_a_read_is_not_mixed_with_its_successor(faulty):
    put(faulty.direct, "file", b"a" * 100)
    blob = faulty.store().open("file")
    blob.read_into(0, [memoryview(bytearray(50))])
    put(faulty.direct, "file", b"b" * 100)
    with pytest.raises(StorageError, match="replaced"):
        blob.read_into(50, [memoryview(bytearray(50))])


def test_opening_costs_no_request_and_the_size_brings_the_header(faulty):
    put(faulty.direct, "file", noise(MIB))
    blob = faulty.store().open("file")
    assert faulty.proxy.seen == []
    assert blob.size == MIB
    assert blob.read_into(0, [memoryview(bytearray(4096))]) == 4096
    assert len(faulty.proxy.seen) == 1


@every_cloud
@pytest.mark.parametrize("known_server", [False, True])
def test_a_create_whose_reply_is_lost_reports_what_the_store_holds(faulty, known_server):
    store = faulty.store()
    if known_server:
        assert store.create("earlier", b"x")
    rule = faulty.proxy.inject(faults.lose_reply, "PUT")
    assert store.create("record", b"mine")
    assert rule.fired == 1

    def rival_comes_first(request, forward):
        assert faulty.direct.create("claim", b"rival")
        forward(request)

    rule = faulty.proxy.inject(rival_comes_first, "PUT")
    assert not store.create("claim", b"mine")
    assert rule.fired == 1
    assert faulty.direct.read("claim", 10) == b"rival"


def test_a_create_that_never_gets_a_reply_is_still_found_to_have_landed(faulty):
    store = faulty.store(retry_for="10ms")
    assert store.create("earlier", b"x")
    rule = faulty.proxy.inject(faults.lose_reply, "PUT", times=None)
    assert store.create("record", b"mine")
    assert rule.fired >= 2


def test_a_create_that_cannot_be_read_back_says_that_it_may_have_landed(faulty):
    store = faulty.store(retry_for="10ms")
    assert store.create("earlier", b"x")
    rule = faulty.proxy.inject(faults.lose_reply, times=None)
    with pytest.raises(StorageError, match="may have been written"):
        store.create("record", b"mine")
    assert rule.fired


def test_a_create_that_collides_with_one_that_then_fails_is_repeated(faulty):
    rule = faulty.proxy.inject(faults.refuse(409, "ConditionalRequestConflict"), "PUT")
    assert faulty.store().create("claim", b"mine")
    assert rule.fired == 1


def test_a_create_takes_one_request_once_the_server_is_known(faulty):
    assert faulty.store().create("first", b"x")
    faulty.proxy.seen.clear()
    assert faulty.store().create("second", b"x")
    assert len(faulty.proxy.seen) == 1


@pytest.mark.parametrize("lack", [faults.ignore_create_only, faults.reject_create_only])
def test_create_works_without_create_only_writes(faulty, lack, caplog):
    rule = faulty.proxy.inject(lack, "PUT", times=None)
    store = faulty.store()
    put(faulty.direct, "taken", b"first")
    assert not store.create("taken", b"other")
    assert store.create("claim", b"first")
    assert not store.create("claim", b"other")
    assert rule.fired
    assert caplog.text.count("no create-only writes") == 1

    # Both racers see no file, and both write.
    both_writing = threading.Barrier(2, timeout=60)

    def wait_for_the_rival(request, forward):
        both_writing.wait()
        return forward(request)

    race = faulty.proxy.inject(wait_for_the_rival, "PUT .*/raced", times=2)
    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(lambda data: store.create("raced", data), [b"0", b"1"]))
    assert race.fired == 2 and sum(won) == 1
    assert faulty.direct.read("raced", 10) == b"%d" % won.index(True)
    assert faulty.direct.read("claim", 10) == faulty.direct.read("taken", 10) == b"first"


@every_cloud
def test_a_missing_bucket_is_named_at_the_first_request(faulty):
    store = open_store(f"{faulty.server.scheme}://no-such-bucket/run", faulty.options())
    for operation in (READS | WRITES).values():
        faulty.proxy.seen.clear()
        with pytest.raises(StorageError, match=r"'no-such-bucket' does not exist.*Create it"):
            operation(store)
        assert len(faulty.proxy.seen) == 1


@pytest.mark.parametrize(
    ("faulty", "option", "cause"),
    [
        ("minio", "secret_access_key", "the secret key is wrong"),
        ("minio", "access_key_id", "the access key is unknown"),
        ("azurite", "account_key", "the account key or token is wrong"),
    ],
    indirect=["faulty"],
)
def test_a_wrong_key_is_explained_and_not_repeated(faulty, option, cause):
    store = faulty.store(**{option: "d3JvbmdrZXk="})
    for operation in (READS["list"], WRITES["write"], WRITES["upload"]):
        with pytest.raises(StorageError, match=cause) as caught:
            operation(store)
        assert not re.search(f"d3JvbmdrZXk|{SECRET_KEY}|{AZURE_KEY}", whole_story(caught.value))


@pytest.mark.parametrize("status", [400, 403, 503])
def test_secrets_that_a_server_repeats_stay_out_of_errors_and_logs(faulty, status, caplog):
    caplog.set_level(logging.DEBUG)
    token = "dummy/session+token"
    quoted = f"{token} {SECRET_KEY} {ACCESS_KEY}"
    rule = faulty.proxy.inject(faults.refuse(status, "Odd", quoted, CanonicalRequest=quoted), times=None)
    store = faulty.store(session_token=token, retry_for="10ms")
    for operation in (READS | WRITES).values():
        with pytest.raises(StorageError, match="Odd") as caught:
            operation(store)
        assert "dummy" not in whole_story(caught.value) + caplog.text + store.url + repr(vars(store))
    assert rule.fired


@pytest.mark.parametrize("faulty", ["azurite"], indirect=True)
def test_a_signature_in_the_query_stays_out_of_errors(faulty):
    rule = faulty.proxy.inject(faults.cut, "sig=dummysignature", times=None)
    store = faulty.store(account_key=None, sas_key="sv=2023-11-03&sig=dummysignature", retry_for="10ms")
    with pytest.raises(StorageError, match="was cut") as caught:
        store.read("file", 10)
    assert rule.fired
    assert "dummysignature" not in whole_story(caught.value)


def test_the_region_of_a_bucket_is_followed_unless_the_options_fix_another(minio_in_europe, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    url, options = minio_in_europe.new_url(), minio_in_europe.options()
    put(open_store(url, options), "file", noise(LARGE))
    assert get(open_store(url, options | {"region": "eu-west-1"}), "file") == noise(LARGE)
    with pytest.raises(StorageError, match=r"is in the region eu-west-1, not us-east-2\. Set"):
        open_store(url, options | {"region": "us-east-2"}).list("")


def test_a_redirect_to_another_region_is_followed(faulty):
    def as_aws_does(request, forward):
        if "/ap-south-1/" in request.headers.get("authorization", ""):
            return forward(request)
        return Reply(301, {"x-amz-bucket-region": "ap-south-1"})

    faulty.proxy.inject(as_aws_does, times=None)
    put(faulty.store(), "file", b"data")
    assert faulty.store().read("file", 10) == b"data"
    assert [line.split()[0] for line in faulty.proxy.lines()] == ["PUT", "HEAD", "PUT", "GET"]


def test_a_server_that_has_never_answered_is_given_up_on_before_the_deadline(moto):
    endpoint = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StorageError, match=rf"{endpoint} refused the connection \(7 tries.*Check the endpoint"):
        put(open_store(moto.new_url(), moto.options(endpoint)), "file", noise(LARGE))


def test_https_to_a_plain_server_is_explained(moto):
    store = open_store(moto.new_url(), moto.options(moto.endpoint.replace("http:", "https:")))
    with pytest.raises(StorageError, match="does not speak TLS"):
        store.list("")


@pytest.mark.parametrize("faulty", ["minio"], indirect=True)
def test_a_listing_goes_on_past_the_thousand_names_of_one_reply(faulty):
    """A run whose newest checkpoint fell off the first page would resume from an old one."""
    names, direct = [f"step_{number:04}" for number in range(1003)], faulty.direct
    each(lambda name: put(direct, f"{name}/x", b"x"), names, threads=8)
    assert faulty.store().list("").folders == tuple(names)
    assert len(faulty.proxy.lines("continuation-token")) == 1
