"""Buckets that lock, version or softly delete their objects."""

import json
import re
import secrets

import boto3
import pytest
import torch
from command import command
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from proxy import Proxy, Reply, answer, refuse
from servers import ACCESS_KEY, SECRET_KEY
from storage.faulty import MIB, get, put

import waypost
from waypost.storage.locations import open_store


@pytest.fixture
def admin(minio):
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    return boto3.client("s3", "us-east-1", endpoint_url=minio.endpoint, **keys)


@pytest.fixture
def locked(admin):
    admin.create_bucket(Bucket=(name := f"b{secrets.token_hex(4)}"), ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 3}}
    admin.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    return name


@pytest.fixture
def as_strict_as_s3(minio):
    """MinIO checks a checksum that it is given, but unlike S3 does not insist on one. Yields options and refusals."""
    text = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Part requests with Object Lock parameters"
    refused = []

    def insist(request, forward):
        if any(name.startswith(("x-amz-checksum-", "content-md5")) for name in request.headers):
            return forward(request)
        refused.append(request.line)
        return refuse(400, "InvalidRequest", text)(request, forward)

    with Proxy(minio.endpoint) as proxy:
        proxy.inject(insist, "^PUT", times=None)
        yield minio.options(proxy.url), refused


def test_a_run_is_saved_and_pruned_under_object_lock(locked, as_strict_as_s3):
    (options, refused), run, state = as_strict_as_s3, f"s3://{locked}/run", {"w": torch.rand(3 << 20)}
    with waypost.Checkpointer(run, state, keep=waypost.Keep(last=1), storage_options=options) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    waypost.load(run, loaded := {"w": None}, storage_options=options)
    assert refused and torch.equal(loaded["w"], state["w"])
    assert [each.step for each in waypost.checkpoints(run, storage_options=options)] == [2]


@pytest.mark.parametrize("chunk_bytes", [MIB, 50 * MIB])
def test_a_ranks_first_write_under_object_lock_may_be_a_large_shard(locked, as_strict_as_s3, minio, chunk_bytes):
    (options, refused), data = as_strict_as_s3, bytes(range(256)) * (110 * MIB // 256)
    put(open_store(f"s3://{locked}/run", options), "shard", data, chunk_bytes)
    assert "partNumber" in refused[0] and get(open_store(f"s3://{locked}/run", minio.options()), "shard") == data


def billing(url, options):
    said = command("doctor", url, "--json", "--state-size", "1MB", options=options).json
    (check,) = [check for check in said["checks"] if check["name"] == "billing"]
    return f"{check['detail']} {check['remedy']}".strip()


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch):
    monkeypatch.setattr("waypost.doctor.location._SIZES", (MIB,))


def test_the_doctor_says_what_a_versioned_bucket_bills(minio, admin, locked):
    assert billing(minio.new_url(), minio.options()) == "deleted checkpoints are not kept"
    said = billing(f"s3://{locked}/run", minio.options())
    assert "for good." in said and "144 checkpoints (144 MB) more each day" in said and "NoncurrentVersionExp" in said
    rule = {"Status": "Enabled", "Filter": {"Prefix": "run/"}, "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
    admin.put_bucket_lifecycle_configuration(Bucket=locked, LifecycleConfiguration={"Rules": [rule]})
    said = billing(f"s3://{locked}/run", minio.options())
    assert "for 1 day." in said and "Object Lock keeps every checkpoint for 3 days" in said and "432 check" in said
    assert "for good." in billing(f"s3://{locked}/other", minio.options())
    with Proxy(minio.endpoint) as proxy:
        proxy.inject(refuse(403, "AccessDenied"), r"\?(lifecycle|object-lock)", times=None)
        assert "unless a lifecycle rule" in billing(f"s3://{locked}/run", minio.options(proxy.url))


EXPIRY = {"rule": [{"action": {"type": "Delete"}, "condition": {"daysSinceNoncurrentTime": 2}}]}
ON_GCS = {
    "1,008 checkpoints .*gs://bucket --clear-soft-delete": {"softDeletePolicy": {"retentionDurationSeconds": "604800"}},
    "are not kept": {"softDeletePolicy": {"retentionDurationSeconds": "0"}},
    "for 2 days.* 288 checkpoints": {"versioning": {"enabled": True}, "lifecycle": EXPIRY},
    "could not be read.* 7 days by default": {"kind": "error"},
}


@pytest.mark.parametrize("expected", ON_GCS)
def test_the_doctor_says_what_gcs_bills(gcs, expected):
    with Proxy(gcs.endpoint) as proxy:
        body = json.dumps({"kind": "storage#bucket"} | ON_GCS[expected]).encode()
        proxy.inject(answer(Reply(body=body)), "^GET /storage/v1/b/bucket$")
        assert re.search(expected, billing(gcs.new_url(), gcs.options(proxy.url)))
        (asked,) = [request for request in proxy.seen if "/storage/v1/" in request.target]
    assert asked.headers["authorization"] == f"Bearer {SECRET_KEY}"


def test_a_service_account_gets_a_token_to_ask_gcs_with(gcs, tmp_path, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    with Proxy(gcs.endpoint) as proxy:
        account = {"type": "service_account", "private_key": key.decode(), "private_key_id": "1"}
        account |= {"client_email": "job@example.invalid", "project_id": "p", "token_uri": f"{proxy.url}/token"}
        (tmp_path / "key.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        proxy.inject(answer(Reply(body=b'{"access_token": "dummy-token", "expires_in": 3600}')), "^POST /token")
        proxy.inject(answer(Reply(body=b'{"kind": "storage#bucket"}')), "^GET /storage/v1/b/bucket$")
        assert billing(gcs.new_url(), {"endpoint": proxy.url}) == "deleted checkpoints are not kept"
