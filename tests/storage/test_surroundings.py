"""Where a filesystem or a cloud differs from the plain case. NFS is imitated by its errors."""

import errno
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from proxy import Proxy

from waypost.errors import NotFoundError, StorageError
from waypost.storage import local
from waypost.storage.base import Listing
from waypost.storage.locations import open_store
from waypost.storage.remote.aws import configure_s3
from waypost.storage.remote.settings import common_settings


def stale(*_):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


def test_a_stale_file_is_missing_only_if_another_node_has_deleted_it(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.create("folder/file", b"data")
    blob, real_unlink = store.open("folder/file"), os.unlink
    with monkeypatch.context() as patch:
        for name in ("preadv", "scandir", "unlink"):
            patch.setattr(os, name, stale)
        acts = [lambda: blob.read_into(0, [memoryview(bytearray(4))])]
        acts += [lambda: store.list("folder"), lambda: store.delete("folder/file")]
        for act in acts:
            with pytest.raises(StorageError, match="Stale"):
                act()
        real_unlink(tmp_path / "folder/file")
        os.rmdir(tmp_path / "folder")
        with pytest.raises(NotFoundError):
            acts[0]()
        assert [act() for act in acts[1:]] == [Listing(), None]
    blob.close()


def test_on_nfs_a_name_is_looked_up_again_once_its_folder_has_been_opened(tmp_path, monkeypatch):
    real_open = os.open

    def revealing(path, *arguments):
        if path == tmp_path:
            (tmp_path / "file").write_bytes(b"data")
        return real_open(path, *arguments)

    monkeypatch.setattr(os, "open", revealing)
    with pytest.raises(NotFoundError):
        open_store(tmp_path).read("file", 9)
    monkeypatch.setattr(local, "filesystem_of", lambda _: "nfs4")
    assert open_store(tmp_path).read("file", 9) == b"data"


@pytest.mark.parametrize("status", [200, 400])
def test_federated_credentials_for_gcs(gcs, tmp_path, monkeypatch, status):
    class Exchange(BaseHTTPRequestHandler):
        def do_POST(self):
            assert b"subject_token=dummy-identity" in self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b'{"access_token": "dummy-exchanged", "expires_in": 3600, "error": "invalid_grant"}')

    (tmp_path / "identity").write_text("dummy-identity")
    with HTTPServer(("127.0.0.1", 0), Exchange) as exchange, Proxy(gcs.endpoint) as proxy:
        threading.Thread(target=exchange.serve_forever, daemon=True).start()
        info = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/dummy",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://127.0.0.1:{exchange.server_port}/v1/token",
            "credential_source": {"file": str(tmp_path / "identity")},
        }
        (tmp_path / "credentials.json").write_text(json.dumps(info))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        store = open_store(gcs.new_url(), {"endpoint": proxy.url})
        if status == 200:
            assert store.create("file", b"data") and store.read("file", 9) == b"data"
            assert {request.headers["authorization"] for request in proxy.seen} == {"Bearer dummy-exchanged"}
        else:
            with pytest.raises(StorageError, match="credentials.json gave no token.*invalid_grant"):
                store.list("")
        exchange.shutdown()


def test_a_directory_bucket_is_known_by_its_name_unless_another_server_is_named(moto):
    """No request is made, since obstore asks AWS itself for a session, whatever the endpoint."""
    for endpoint, expected in ((None, True), (moto.endpoint, None)):
        settings = common_settings("s3", "runs--use1-az4--x-s3", moto.options() | {"endpoint": endpoint})
        configure_s3(settings)
        assert settings.config.get("s3_express") is expected


def test_a_part_is_not_repeated_for_longer_than_its_signature_lasts(moto):
    driver = open_store(moto.new_url(), moto.options() | {"retry_for": "1h"})._driver
    assert driver._build(1).retry_config["retry_timeout"].total_seconds() < 300


def test_the_blob_that_stands_for_an_empty_folder_on_azure_is_deleted(azurite):
    store = open_store(azurite.new_url(), azurite.options())
    for key in ("empty", "full", "full/file"):
        store.write(key, [], 0)
    store.remove_folder("empty"), store.remove_folder("full")
    assert store.list("") == Listing(("full",), ("full",))
