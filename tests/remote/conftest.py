import socket
import ssl
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def certificates():
    authority = pytest.importorskip("trustme").CA()
    server, client = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return SimpleNamespace(server=server, client=client)


def _port():
    """Held but not listened at, so that only the server under test can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def port():
    yield from _port()


@pytest.fixture
def other_port():
    yield from _port()
