"""Each fault does to a plain HTTP client what its name says."""

import http.client
from urllib.parse import urlsplit

import proxy as faults
import pytest
from storage.faulty import put

from waypost.storage import Listing

# moto reads the region from a signature, but does not check it.
SIGNED = "AWS4-HMAC-SHA256 Credential=key/20000101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=0"


def ask(faulty, method, body=None, timeout=30, **headers):
    connection = http.client.HTTPConnection(urlsplit(faulty.proxy.url).netloc, timeout=timeout)
    headers = {"authorization": SIGNED} | {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        connection.request(method, f"{faulty.url.removeprefix('s3:/')}/file", body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def test_a_rule_fires_for_the_requests_that_it_counts_out(faulty):
    rule = faulty.proxy.inject(faults.slow_down, "PUT", times=2, skip=1)
    statuses = [ask(faulty, method, b"")[0] for method in ("PUT", "GET", "PUT", "PUT", "PUT")]
    assert statuses == [200, 200, 503, 503, 200]
    assert rule.fired == 2


@pytest.mark.parametrize(("fault", "files"), [(faults.cut, ()), (faults.lose_reply, ("file",))])
def test_a_cut_keeps_the_request_from_the_server_and_a_lost_reply_does_not(faulty, fault, files):
    faulty.proxy.inject(fault)
    with pytest.raises(ConnectionError):
        ask(faulty, "PUT", b"data")
    assert faulty.direct.list("") == Listing(files=files)


@pytest.mark.parametrize(
    ("fault", "error", "timeout"),
    [
        (faults.cut_body, http.client.IncompleteRead, 30),
        (faults.stall_body, TimeoutError, 0.2),
        (faults.stall, TimeoutError, 0.2),
    ],
)
def test_a_broken_download_fails(faulty, fault, error, timeout):
    put(faulty.direct, "file", b"data")
    faulty.proxy.inject(fault)
    with pytest.raises(error):
        ask(faulty, "GET", timeout=timeout)


def test_a_short_body_looks_whole(faulty):
    put(faulty.direct, "file", b"data")
    faulty.proxy.inject(faults.short_body)
    assert [ask(faulty, "GET"), ask(faulty, "GET")] == [(200, b"da"), (200, b"data")]


@pytest.mark.parametrize(("fault", "status"), [(faults.ignore_create_only, 200), (faults.reject_create_only, 501)])
def test_create_only_writes_can_be_taken_away(faulty, fault, status):
    put(faulty.direct, "file", b"data")
    assert ask(faulty, "PUT", b"new", if_none_match="*")[0] == 412
    faulty.proxy.inject(fault)
    assert ask(faulty, "PUT", b"new", if_none_match="*")[0] == status
