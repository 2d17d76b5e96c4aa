"""Damage on the way to an S3 server without TLS."""

from dataclasses import replace

import pytest
from storage.faulty import MIB, get, put

DATA = bytes(range(256)) * (32 * MIB // 256)
on_minio = pytest.mark.parametrize("faulty", ["minio"], indirect=True)


def garble(request, forward):
    return forward(replace(request, body=b"!" + request.body[1:]))


def guards(faulty):
    """What guarded the parts so far."""
    parts = [request.headers for request in faulty.proxy.seen if "partNumber" in request.target]
    signed = {"SHA-256" for headers in parts if len(headers["x-amz-content-sha256"]) == 64}
    return signed | {"CRC" for headers in parts if "x-amz-checksum-crc64nvme" in headers}


@on_minio
@pytest.mark.parametrize(
    ("options", "guard"), [({}, "SHA-256"), ({"unsigned_payload": True, "checksum_algorithm": "CRC64NVME"}, "CRC")]
)
def test_a_part_that_is_damaged_on_its_way_is_sent_again(faulty, options, guard):
    store = faulty.store(**options)
    put(store, "first", DATA)
    assert guards(faulty) == {guard}
    rule = faulty.proxy.inject(garble, "partNumber=2")
    put(store, "second", DATA)
    assert rule.fired and get(faulty.direct, "second") == DATA
