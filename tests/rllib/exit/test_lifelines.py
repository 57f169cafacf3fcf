import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env.rllib.exit import lifelines


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server


@pytest.mark.parametrize("peer_lives", [True, False])
def test_a_hangup_is_a_death_only_if_the_peer_takes_no_new_connection(server, peer_lives):
    until = threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(lifelines.hold, server.getsockname(), until)
            for _ in range(3):
                server.accept()[0].close()
            with server.accept()[0] as line:
                line.sendall(b"a greeting")
                assert not held.done()
                until.set() if peer_lives else server.close()
            assert held.result(30) is peer_lives
        finally:
            until.set()


def test_a_peer_that_was_never_reached_is_not_taken_for_dead(server):
    address = server.getsockname()
    assert not lifelines.refuses(address)
    server.close()
    assert lifelines.refuses(address)
    with pytest.raises(ConnectionRefusedError):
        lifelines.hold(address, threading.Event())
