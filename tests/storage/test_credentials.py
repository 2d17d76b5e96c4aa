"""Credentials, region and endpoint come from where each cloud's CLI finds them."""

import hashlib
import json
import re
import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import proxy as faults
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from proxy import Proxy, Reply
from servers import ACCESS_KEY, AZURE_ACCOUNT, AZURE_KEY, SECRET_KEY, free_port
from storage.faulty import MIB, get, noise, put, run_python, whole_story

from waypost.errors import StorageError
from waypost.storage.locations import open_store

EXPIRED = faults.refuse(400, "ExpiredToken", "The provided token has expired.")


@pytest.fixture
def aws_files(no_cloud):
    def write(name, text):
        path = no_cloud / ".aws" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


@pytest.fixture
def set_env(monkeypatch):
    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    return set_all


def keys(profile, access_key):
    return f"[{profile}]\naws_access_key_id = {access_key}\naws_secret_access_key = {SECRET_KEY}\n"


def signer(request):
    """The access key and the region that signed `request`."""
    return re.search(r"Credential=([^/]+)/\d+/([^/]+)/", request.headers["authorization"]).groups()


def who_writes(faulty, options=None):
    put(open_store(faulty.url, options), "file", b"x")
    return signer(faulty.proxy.seen[-1])


def test_an_endpoint_and_keys_in_the_environment_are_all_that_minio_needs(minio, set_env):
    set_env(AWS_ENDPOINT_URL=minio.endpoint, AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    store = open_store(minio.new_url())
    put(store, "file", noise(9 * MIB))
    assert get(store, "file") == noise(9 * MIB)


def test_options_outrank_the_environment_which_outranks_a_profile(faulty, aws_files, set_env):
    aws_files("credentials", keys("default", "of-default") + keys("other", "of-other"))
    aws_files(
        "config",
        f"[default]\nendpoint_url = {faulty.proxy.url}\n"
        "[profile other]\nregion = eu-north-1\nservices = local\n"
        f"[services local]\ns3 =\n  endpoint_url = {faulty.proxy.url}\n",
    )
    assert who_writes(faulty) == ("of-default", "us-east-1")
    set_env(AWS_PROFILE="other")
    assert who_writes(faulty) == ("of-other", "eu-north-1")
    set_env(AWS_ACCESS_KEY_ID="of-env", AWS_SECRET_ACCESS_KEY=SECRET_KEY, AWS_SESSION_TOKEN="token-of-env")
    set_env(AWS_DEFAULT_REGION="us-west-1")
    assert who_writes(faulty) == ("of-env", "us-west-1")
    assert faulty.proxy.seen[-1].headers["x-amz-security-token"] == "token-of-env"
    assert who_writes(faulty, {"profile": "default"}) == ("of-default", "us-west-1")
    set_env(AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{free_port()}")
    assert who_writes(faulty, faulty.options(region="sa-east-1")) == (ACCESS_KEY, "sa-east-1")
    assert "x-amz-security-token" not in faulty.proxy.seen[-1].headers


def test_options_may_have_the_names_that_boto3_gives_them(faulty):
    options = {"endpoint_url": faulty.proxy.url, "region_name": "eu-west-3"}
    options |= {"aws_access_key_id": "of-options", "aws_secret_access_key": SECRET_KEY}
    assert who_writes(faulty, options) == ("of-options", "eu-west-3")


def test_other_options_reach_obstore(faulty):
    def provider():
        return {
            "access_key_id": "provided",
            "secret_access_key": SECRET_KEY,
            "token": None,
            "expires_at": None,
        }

    options = {
        "endpoint": faulty.proxy.url,
        "credential_provider": provider,
        "server_side_encryption": "AES256",
    }
    assert who_writes(faulty, options | {"client_options": {"user_agent": "trainer"}})[0] == "provided"
    headers = faulty.proxy.seen[-1].headers
    assert (headers["x-amz-server-side-encryption"], headers["user-agent"]) == ("AES256", "trainer")


def test_a_role_is_assumed(faulty, aws_files, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url, AWS_PROFILE="trainer")
    aws_files("credentials", keys("base", "of-base"))
    role = "arn:aws:iam::123456789012:role/trainer"
    aws_files("config", f"[profile trainer]\nregion = us-east-1\nrole_arn = {role}\nsource_profile = base\n")
    assert who_writes(faulty)[0].startswith("ASIA")
    assert who_writes(faulty)[0].startswith("ASIA")
    assert [signer(seen)[0] for seen in faulty.proxy.seen if seen.line == "POST /"] == ["of-base"]


def test_an_sso_session_is_used(faulty, aws_files, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    start = f"{faulty.proxy.url}/start"
    aws_files(
        "config",
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n",
    )
    token = {"accessToken": "dummy", "expiresAt": "2999-01-01T00:00:00Z"}
    aws_files(f"sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json", json.dumps(token))
    role = {
        "accessKeyId": "of-sso",
        "secretAccessKey": SECRET_KEY,
        "sessionToken": "t",
        "expiration": 9 * 10**12,
    }
    portal = faults.answer(Reply(body=json.dumps({"roleCredentials": role}).encode()))
    rule = faulty.proxy.inject(portal, "/federation/credentials")
    # A new process, as botocore fixes the folder of its cache when it is imported.
    run_python(f"import waypost.storage as s; s.open({faulty.url!r} + '/file', 'wb').close()")
    assert rule.fired == 1
    assert signer(faulty.proxy.seen[-1])[0] == "of-sso"


@pytest.mark.parametrize("source", ["file", "container"])
def test_credentials_are_renewed_during_a_long_upload(faulty, aws_files, set_env, source):
    current = "first"

    def serve(request, forward):
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        issued = {"AccessKeyId": current, "SecretAccessKey": SECRET_KEY, "Token": "t", "Expiration": expiry}
        return Reply(body=json.dumps(issued).encode())

    def issue():
        if source == "file":
            aws_files("credentials", keys("default", current))

    def chunks():
        nonlocal current
        yield memoryview(bytes(8 * MIB))
        current = "second"
        issue()
        time.sleep(0.15)  # obstore asks at most ten times a second.
        yield memoryview(bytes(MIB))

    issue()
    faulty.proxy.inject(serve, "GET /role", times=None)
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{faulty.proxy.url}/role")
    open_store(faulty.url).write("file", chunks(), 9 * MIB)
    signers = [signer(seen)[0] for seen in faulty.proxy.seen if seen.method == "POST"]
    assert signers == ["first", "second"]


@pytest.mark.parametrize(("size", "stage"), [(10, "PUT"), (17 * MIB, "partNumber=2")])
def test_credentials_that_expire_early_are_looked_up_again(faulty, aws_files, set_env, size, stage):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    aws_files("credentials", keys("default", "first"))

    def expire(request, forward):
        aws_files("credentials", keys("default", "second"))
        return EXPIRED(request, forward)

    rule = faulty.proxy.inject(expire, stage)
    put(open_store(faulty.url), "file", noise(size))
    assert rule.fired == 1
    assert signer(faulty.proxy.seen[-1])[0] == "second"
    assert get(faulty.direct, "file") == noise(size)


@pytest.mark.parametrize("halfway", ["", "[defau"])
def test_a_credentials_file_may_be_caught_while_it_is_rewritten(faulty, aws_files, set_env, halfway):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    aws_files("credentials", keys("default", "first"))
    store = open_store(faulty.url)
    aws_files("credentials", halfway)
    put(store, "file", b"x")
    assert signer(faulty.proxy.seen[-1])[0] == "first"


def test_a_provider_that_has_worked_is_waited_for(faulty):
    failures = []

    def provider():
        if failures:
            raise failures.pop()
        return {"access_key_id": "a", "secret_access_key": SECRET_KEY, "expires_at": datetime.now(UTC)}

    store = open_store(faulty.url, {"endpoint": faulty.proxy.url, "credential_provider": provider})
    put(store, "file", b"x")
    failures += [ConnectionError()] * 3
    assert store.read("file", 1) == b"x"
    assert failures == []


def test_credentials_that_stay_expired_are_reported(faulty):
    rule = faulty.proxy.inject(EXPIRED, times=None)
    with pytest.raises(StorageError, match=r"the credentials have expired.*Renew them"):
        faulty.store().read("file", 10)
    assert rule.fired == 4


@pytest.mark.parametrize("faulty", ["minio"], indirect=True)
def test_an_upload_too_far_along_to_start_over_fails_and_leaves_no_file(faulty):
    rule = faulty.proxy.inject(EXPIRED, "partNumber=10")
    with pytest.raises(StorageError, match="the credentials have expired"):
        faulty.store().write("file", [memoryview(noise(MIB))] * 80, 80 * MIB)
    assert rule.fired == 1
    assert faulty.direct.list("").files == ()


def test_a_failing_credential_process_does_not_leak_its_output(faulty, aws_files, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    aws_files("config", "[default]\ncredential_process = sh -c 'echo dummy-secret >&2; exit 1'\n")
    with pytest.raises(StorageError, match="could not be fetched") as caught:
        open_store(faulty.url).list("")
    assert "dummy-secret" not in whole_story(caught.value)


def test_a_broken_credentials_file_is_named_but_not_quoted(faulty, aws_files, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    aws_files("credentials", "aws_secret_access_key = dummy-secret\n")
    with pytest.raises(StorageError, match="credentials cannot be parsed") as caught:
        open_store(faulty.url)
    assert "dummy-secret" not in whole_story(caught.value)


def test_having_no_credentials_is_explained(faulty, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url)
    with pytest.raises(StorageError, match=r"no AWS credentials were found\. Set AWS_ACCESS_KEY_ID"):
        open_store(faulty.url).list("")
    assert faulty.proxy.seen == []


def test_an_unknown_profile_is_named(faulty):
    with pytest.raises(StorageError, match="profile 'absent' does not exist"):
        open_store(faulty.url, {"endpoint": faulty.proxy.url, "profile": "absent"})


@pytest.mark.parametrize("profile", ["", "default"])
def test_empty_variables_and_a_default_profile_without_a_file_do_no_harm(faulty, set_env, profile):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url, AWS_ACCESS_KEY_ID="of-env", AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    set_env(AWS_PROFILE=profile, AWS_REGION="", AWS_DEFAULT_REGION="", AWS_CA_BUNDLE="", AWS_SESSION_TOKEN="")
    assert who_writes(faulty) == ("of-env", "us-east-1")


def test_keys_in_the_options_need_no_profile(faulty, set_env):
    set_env(AWS_PROFILE="absent")
    assert who_writes(faulty, faulty.options())[0] == ACCESS_KEY


def test_empty_variables_do_not_hide_the_files(faulty, aws_files, set_env):
    aws_files("credentials", keys("default", "of-default"))
    aws_files("config", f"[default]\nregion = eu-north-1\nendpoint_url = {faulty.proxy.url}\n")
    set_env(AWS_CONFIG_FILE="", AWS_SHARED_CREDENTIALS_FILE="", AWS_DEFAULT_REGION="", AWS_ACCESS_KEY_ID="")
    set_env(AWS_METADATA_SERVICE_NUM_ATTEMPTS="", AWS_METADATA_SERVICE_TIMEOUT="0.5")
    store = open_store(faulty.url)
    assert store._driver._settings.endpoint == faulty.proxy.url
    assert who_writes(faulty) == ("of-default", "eu-north-1")


def test_half_a_key_pair_is_named(faulty, set_env):
    set_env(AWS_ENDPOINT_URL=faulty.proxy.url, AWS_ACCESS_KEY_ID="of-env")
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as caught:
        open_store(faulty.url).list("")
    assert not caught.value.is_outage and faulty.proxy.seen == []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"colour": "dummy-secret"}, ValueError, "'colour' is not valid"),
        ({"account_key": "dummy-secret"}, ValueError, "'account_key' is not valid"),
        ({"secret_access_key": None}, ValueError, "needs both"),
        ({"endpoint": "127.0.0.1:9000"}, ValueError, "must have the form"),
        ({"endpoint": "http://me:dummy-secret@127.0.0.1"}, ValueError, "without keys"),
        ({"retry_for": 30}, TypeError, "retry_for.* is not a duration"),
        ({"client_options": "fast"}, TypeError, "must be a dict"),
        ({"credential_provider": "dummy-secret"}, TypeError, "must be a function"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(faulty, changes, error, message):
    with pytest.raises(error, match=message) as caught:
        faulty.store(**changes)
    assert "dummy-secret" not in whole_story(caught.value)


def test_a_private_ca_is_trusted_once_it_is_named(moto, tmp_path, set_env):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    url = moto.new_url()
    with Proxy(moto.endpoint, tls=context) as proxy:
        with pytest.raises(StorageError, match=r"certificate .* is not trusted.*AWS_CA_BUNDLE"):
            open_store(url, moto.options(proxy.url)).list("")
        set_env(AWS_CA_BUNDLE=str(tmp_path / "ca.pem"))
        store = open_store(url, moto.options(proxy.url))
        put(store, "file", noise(9 * MIB))
        assert get(store, "file") == noise(9 * MIB)


def test_gcs_is_configured_by_the_environment(gcs, set_env):
    set_env(GOOGLE_BASE_URL=gcs.endpoint, GOOGLE_BEARER_TOKEN=SECRET_KEY)
    assert open_store(gcs.new_url()).create("file", b"x")


@pytest.mark.parametrize("style", ["obstore", "az", "connection string"])
def test_azure_is_configured_by_the_environment(azurite, set_env, style):
    endpoint = f"{azurite.endpoint}/{AZURE_ACCOUNT}"
    connection = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={endpoint};"
    variables = {
        "obstore": {"ACCOUNT_NAME": AZURE_ACCOUNT, "ACCOUNT_KEY": AZURE_KEY, "ENDPOINT": endpoint},
        "az": {"ACCOUNT": AZURE_ACCOUNT, "KEY": AZURE_KEY, "ENDPOINT": endpoint},
        "connection string": {"CONNECTION_STRING": connection},
    }
    set_env(**{f"AZURE_STORAGE_{name}": value for name, value in variables[style].items()})
    assert open_store(azurite.new_url()).create("file", b"x")


def test_an_azure_key_in_the_options_outranks_a_token_in_the_environment(azurite, set_env):
    set_env(AZURE_STORAGE_TOKEN="dummy-token")
    assert open_store(azurite.new_url(), azurite.options()).create("file", b"x")


def test_azure_without_an_account_is_explained():
    with pytest.raises(ValueError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        open_store("az://bucket/run", {"endpoint": f"http://127.0.0.1:{free_port()}", "account_key": AZURE_KEY})
