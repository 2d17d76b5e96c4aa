"""Object stores on loopback, with dummy keys, and the pytest fixtures that start them.

moto comes with the development dependencies. `.ci/install-servers` puts MinIO and Azurite in `.servers/`.
Without them their tests are skipped, or fail if `WAYPOST_REQUIRE_SERVERS` is set.
"""

from __future__ import annotations

import base64
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from proxy import Proxy

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
AZURE_ACCOUNT = "dummy"
AZURE_KEY = "ZHVtbXlrZXk="
BUCKET = "bucket"
BACKENDS = ("local", "file", "moto", "minio", "gcs", "azurite", "msc-file", "msc-s3")
_INSTALLED = Path(__file__).resolve().parent.parent / ".servers"


class MissingServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    """A running store that has the bucket `BUCKET`."""

    scheme: str
    endpoint: str

    def options(self, endpoint: str | None = None) -> dict[str, object]:
        """The `storage_options` that reach this server, or a proxy for it at `endpoint`."""
        endpoint = endpoint or self.endpoint
        if self.scheme == "gs":
            return {"endpoint": endpoint, "bearer_token": SECRET_KEY}
        if self.scheme == "az":
            account = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
            return {"endpoint": f"{endpoint}/{AZURE_ACCOUNT}", **account}
        return {"endpoint": endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}

    def new_url(self) -> str:
        return f"{self.scheme}://{BUCKET}/{secrets.token_hex(4)}/run"


@dataclass(frozen=True)
class Place:
    """An empty run, and the `storage_options` that open it."""

    url: str
    options: dict[str, object] | None = None


def _program(name: str, folder: str) -> str:
    if path := shutil.which(name, path=_INSTALLED / folder) or shutil.which(name):
        return path
    raise MissingServerError(f"{name} is not installed. Run .ci/install-servers.")


def _ask(endpoint: str, method: str, path: str, headers: dict[str, str] | None = None) -> int:
    connection = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=30)
    try:
        connection.request(method, path, headers=headers or {})
        return connection.getresponse().status
    finally:
        connection.close()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _running(command: list[str], env: dict[str, str], *, ready: str, parent: str | None = None) -> Iterator[str]:
    """Run `command`, with {port} and {data} filled in, and yield its endpoint once `ready` answers."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="waypost-server-", dir=parent) as folder:
        log, data = Path(folder, "log"), Path(folder, "data")
        data.mkdir()
        with log.open("wb") as output:
            process = subprocess.Popen(
                [command[0], *(word.format(port=port, data=data) for word in command[1:])],
                env={"PATH": os.environ["PATH"], "HOME": folder, **env},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(OSError, http.client.HTTPException):
                    if _ask(endpoint, "GET", ready) < 500:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield endpoint
        finally:
            process.kill()
            process.wait()


@contextmanager
def run_moto() -> Iterator[Server]:
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"]
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with _running(command, keys, ready="/") as endpoint:
        assert _ask(endpoint, "PUT", f"/{BUCKET}") == 200
        yield Server("s3", endpoint)


@contextmanager
def run_minio(*, region: str = "", parent: str | None = None) -> Iterator[Server]:
    """MinIO with its data in a temporary folder under `parent`. Given a `region`, it accepts no other."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    command = [_program("minio", "minio/bin"), "server", "{data}", "--address", "127.0.0.1:{port}"]
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_SITE_REGION": region,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with _running(command, env, ready="/minio/health/cluster", parent=parent) as endpoint:
        request = AWSRequest("PUT", f"{endpoint}/{BUCKET}")
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", region or "us-east-1").add_auth(request)
        assert _ask(endpoint, "PUT", f"/{BUCKET}", dict(request.headers)) == 200
        yield Server("s3", endpoint)


@contextmanager
def run_azurite() -> Iterator[Server]:
    command = [_program("azurite-blob", "azurite/node_modules/.bin"), "--location", "{data}", "--silent"]
    command += [
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        "{port}",
        "--disableTelemetry",
        "--skipApiVersionCheck",
    ]
    with _running(command, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}, ready="/") as endpoint:
        path = f"/{AZURE_ACCOUNT}/{BUCKET}"
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        signed = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        signed += [f"/{AZURE_ACCOUNT}{path}", "restype:container"]
        signature = hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(signed).encode(), "sha256")
        headers["authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(signature).decode()}"
        assert _ask(endpoint, "PUT", f"{path}?restype=container", headers) == 201
        yield Server("az", endpoint)


@contextmanager
def _translating(moto: Server, scheme: str) -> Iterator[Server]:
    """moto behind a proxy that makes its create-only writes atomic, and speaks GCS's XML API for them."""
    creating = threading.Lock()

    def rename(headers, old, new):
        return {name.replace(old, new): value for name, value in headers.items()}

    def translate(request, forward):
        headers = rename(request.headers, "x-goog-meta-", "x-amz-meta-")
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        with creating if "if-none-match" in headers else ExitStack():
            reply = forward(replace(request, headers=headers))
        if scheme == "s3":
            return reply
        return replace(reply, headers=rename(reply.headers, "x-amz-meta-", "x-goog-meta-"))

    with Proxy(moto.endpoint) as proxy:
        proxy.inject(translate, times=None)
        yield Server(scheme, proxy.url)


def msc_s3_profile(endpoint: str, bucket: str = BUCKET, **options: object) -> dict[str, object]:
    options |= {"base_path": bucket, "endpoint_url": endpoint, "region_name": "us-east-1"}
    keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    return {
        "storage_provider": {"type": "s3", "options": options},
        "credentials_provider": {"type": "S3Credentials", "options": keys},
    }


def msc_url(profile: dict[str, object], folder: Path, monkeypatch: pytest.MonkeyPatch) -> str:
    """A new run in `profile`, which `MSC_CONFIG` then defines."""
    name = f"p{secrets.token_hex(4)}"  # The client keeps each profile for the life of the process.
    config = folder / f"{name}.json"
    config.write_text(json.dumps({"profiles": {name: profile}}))
    monkeypatch.setenv("MSC_CONFIG", str(config))
    return f"msc://{name}/{name}/run"


def for_session(server) -> Iterator[Server]:
    """The body of a fixture that runs `server`."""
    with ExitStack() as stack:
        try:
            running = stack.enter_context(server)
        except MissingServerError as error:
            (pytest.fail if os.environ.get("WAYPOST_REQUIRE_SERVERS") else pytest.skip)(str(error))
        yield running


@pytest.fixture(scope="session")
def moto() -> Iterator[Server]:
    yield from for_session(run_moto())


@pytest.fixture(scope="session")
def minio() -> Iterator[Server]:
    yield from for_session(run_minio())


@pytest.fixture(scope="session")
def azurite() -> Iterator[Server]:
    yield from for_session(run_azurite())


@pytest.fixture(scope="session")
def gcs(moto: Server) -> Iterator[Server]:
    yield from for_session(_translating(moto, "gs"))


@pytest.fixture
def no_cloud(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Hide the developer's cloud settings, and point all fallbacks at a closed port. Returns the new home."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "MSC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    closed = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, f"http://{closed}")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, closed)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{closed}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    return home


@pytest.fixture(params=BACKENDS)
def place(request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, no_cloud: Path) -> Place:
    """An empty run on each backend in turn. For fewer, parametrize `place` indirectly."""
    match request.param:
        case "local":
            return Place(str(tmp_path / "runs/run"))
        case "file":
            return Place((tmp_path / "runs/run").as_uri())
        case "msc-file":
            profile = {"storage_provider": {"type": "file", "options": {"base_path": str(tmp_path)}}}
            return Place(msc_url(profile, no_cloud, monkeypatch))
        case "msc-s3":
            endpoint = request.getfixturevalue("moto").endpoint
            profile = msc_s3_profile(endpoint, multipart_threshold=8 << 20, multipart_chunksize=8 << 20)
            return Place(msc_url(profile, no_cloud, monkeypatch))
    server = request.getfixturevalue(request.param)
    return Place(server.new_url(), server.options())
