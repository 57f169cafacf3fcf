import asyncio
import contextlib
import http.client
import logging
import pickle
import socket
import ssl
import threading
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from safe_external_env.remote.server import listener as doors
from safe_external_env.remote.server.listener import Door

from ..support.envs import eventually
from .raw import PATIENCE, greeted, stranger

TOKEN = "correct horse"


class Echo:
    def __init__(self, visitor, losses):
        self.visitor, self.lost = visitor, losses.append
        visitor.send({"type": "welcome"})

    def receive(self, message, weight):
        self.visitor.send(message)


@contextlib.contextmanager
def opened(token=None, ssl=None, origins=()):
    """A door, and beside the test's own connections a good client, which must go on being served."""
    door, loop = Door("127.0.0.1", 0, token, ssl, origins), asyncio.new_event_loop()
    door.warnings, door.losses = [], []
    with door.bind() as listener, contextlib.closing(loop):
        task = loop.create_task(door.serve(listener, lambda v, _: Echo(v, door.losses), door.warnings.append))
        thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
        thread.start()
        try:
            if ssl:
                yield door
                return
            with greeted(door.address, token=token) as bystander:
                yield door
                assert bystander.ask("still here") == {"type": "still here"}
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        ({"token": None}, "token is wrong or missing"),
        ({"token": TOKEN[:-1]}, "token is wrong or missing"),
        ({"token": ["\ud800"]}, "token is wrong or missing"),
        ({"version": 2}, "speaks version 1"),
        ({"link_timeout": float("nan")}, "link_timeout must be from"),
        ({"padding": "x" * 40_000}, "under 32 KiB"),
    ],
)
def test_a_bad_hello_is_refused_and_no_token_is_logged(hello, words, caplog):
    caplog.set_level(logging.DEBUG)
    with opened(TOKEN) as door, stranger(door.address) as raw:
        raw.send("hello", **{"version": 1, "token": TOKEN, **hello})
        assert words in raw.refusal()
    logged = [record.getMessage() for record in caplog.records if record.name != "websockets.client"]
    assert words in door.warnings[0] and TOKEN[:-1] not in str([door.warnings, logged])


@pytest.mark.parametrize(
    ("frame", "words"),
    [(pickle.dumps({"type": "x"}), "pickle"), ("{", "not valid JSON"), ('{"type":' + "[" * 9999, "nested")],
    ids=["pickle", "malformed", "deep"],
)
def test_a_bad_frame_is_refused(frame, words):
    with opened() as door, greeted(door.address) as raw:
        raw.socket.send(frame)
        assert words in raw.refusal()
        eventually(lambda: door.losses)


def test_a_frame_that_is_too_large_is_refused_by_its_header():
    with opened() as door, greeted(door.address) as raw:
        raw.socket.socket.sendall(b"\x82\xff" + (2**40).to_bytes(8, "big") + bytes(4))
        closed = pytest.raises(ConnectionClosed, raw.read).value.rcvd
        assert closed.code == 1009 and "33554432" in closed.reason


def test_fragments_make_one_message():
    with opened() as door, greeted(door.address) as raw:
        raw.socket.send(['{"ty', "", 'pe": "whole"}'])
        assert raw.read() == {"type": "whole"}


def test_an_origin_is_refused_unless_it_is_listed():
    with opened(origins=["https://game.example"]) as door:
        with pytest.raises(InvalidStatus) as refusal, stranger(door.address, origin="https://other.example"):
            pass
        assert refusal.value.response.status_code == 403 and b"origins=" in refusal.value.response.body
        with greeted(door.address, {"origin": "https://game.example"}):
            pass


def test_a_post_of_a_pickle_is_told_which_import_to_change():
    with (
        opened() as door,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", door.port, timeout=PATIENCE)) as web,
    ):
        web.request("POST", "/", pickle.dumps(bytes(5_000_000)))
        response = web.getresponse()
        assert response.status == 405
        assert "from safe_external_env import PolicyClient" in response.reason
        assert response.reason in response.read().decode()


def test_those_who_only_connect_make_room_and_are_sent_away(monkeypatch):
    monkeypatch.setattr(doors, "MAX_STRANGERS", 4)
    with opened() as door, contextlib.ExitStack() as stack:
        idlers = [stack.enter_context(socket.create_connection(("127.0.0.1", door.port), 3)) for _ in range(10)]
        with greeted(door.address):
            assert [idler.recv(1) for idler in idlers[:7]] == [b""] * 7
        monkeypatch.setattr(doors, "HELLO_WAIT", 1.0)
        with stranger(door.address) as raw:
            assert "No hello came" in raw.refusal()


def test_the_number_of_clients_is_bounded(monkeypatch):
    with opened() as door, stranger(door.address) as raw:
        monkeypatch.setattr(doors, "MAX_CLIENTS", 1)
        raw.send("hello", version=1)
        assert "takes no more" in raw.refusal()


def test_a_client_that_never_reads_is_cut_off():
    with opened() as door, greeted(door.address, {"max_queue": 1}) as raw:
        with contextlib.suppress(ConnectionClosed):
            for _ in range(100):
                raw.send("echo", text="x" * 2**20)
        eventually(lambda: door.losses == ["it left more than 16 MiB unread"])


def test_silence_ends_a_connection_but_a_slow_message_does_not():
    with opened() as door, greeted(door.address, link_timeout=1) as raw:
        for byte in b'\x81\x8f\0\0\0\0{"type":"slow"}':
            raw.socket.socket.sendall(bytes([byte]))
            time.sleep(0.07)
        assert raw.read() == {"type": "slow"}
        reason = "the client was silent for link_timeout=1 s"
        assert pytest.raises(ConnectionClosed, raw.read).value.rcvd.reason == reason
        eventually(lambda: door.losses == [reason])


def test_tls(certificates):
    with opened(ssl=certificates.server) as door:
        with pytest.raises(ssl.SSLCertVerificationError), stranger(door.address):
            pass
        with greeted(door.address, {"ssl": certificates.client}) as raw:
            assert raw.ask("secret") == {"type": "secret"}


def test_a_port_that_is_taken_names_the_remedy():
    with opened() as door:
        pytest.raises(OSError, Door("127.0.0.1", door.port, None, None, ()).bind).match("worker_index")


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "trainer", "localhost.example"])
def test_a_host_other_than_loopback_needs_a_token(host):
    pytest.raises(ValueError, Door, host, 9900, None, None, ()).match("needs a token.*token=")
    pytest.raises(ValueError, Door, host, 9900, "", None, ()).match("token must be")
