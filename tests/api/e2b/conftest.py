"""The unmodified E2B SDKs, pointed at a real server on loopback and never at the vendor."""

import os

import pytest
from e2b import Sandbox


def variables(client):
    url = client.url
    return {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": client.api_key, "E2B_DOMAIN": "localhost"}


@pytest.fixture(scope="module", autouse=True)
def _e2b_environment(client):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in variables(client).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def use_server(monkeypatch):
    """Points the SDKs at another server's client, for the rest of the test."""

    def use(client):
        for name, value in variables(client).items():
            monkeypatch.setenv(name, value)
        return client

    return use


@pytest.fixture
def sandbox():
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shared_sandbox(_e2b_environment):
    """For the tests of one file that leave it running."""
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox
