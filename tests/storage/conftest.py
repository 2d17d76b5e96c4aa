from __future__ import annotations

import pytest
from proxy import Proxy
from servers import for_session, run_minio
from storage.faulty import Faulty

from waypost.storage.locations import open_store


@pytest.fixture(autouse=True)
def _stay_on_loopback(no_cloud):
    pass


@pytest.fixture
def store(place):
    return open_store(place.url, place.options)


@pytest.fixture
def faulty(request):
    """A new run behind a proxy: on moto, or on the server named by indirect parametrization."""
    server = request.getfixturevalue(getattr(request, "param", "moto"))
    with Proxy(server.endpoint) as proxy:
        yield Faulty(server, proxy, server.new_url())


@pytest.fixture(scope="session")
def minio_in_europe():
    yield from for_session(run_minio(region="eu-west-1"))


@pytest.fixture
def no_rival(monkeypatch):
    """Spare the wait for a second writer that follows each `create` where there are no create-only writes."""
    monkeypatch.setattr("waypost.storage.remote.store._SETTLE_SECONDS", (0, 0))
