import ssl
from types import SimpleNamespace

import pytest

from safe_external_env.remote import tokens
from testkit.servers import reserved_port


@pytest.fixture(scope="session")
def certificates():
    authority = pytest.importorskip("trustme").CA()
    server, client = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return SimpleNamespace(server=server, client=client, authority=authority)


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch):
    for variable in (tokens.CLIENT, tokens.OPERATOR):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def other_port():
    with reserved_port() as port:
        yield port
