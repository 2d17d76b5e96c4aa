import pytest


@pytest.fixture(autouse=True)
def _stay_on_loopback(no_cloud):
    pass
