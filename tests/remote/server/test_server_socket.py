import asyncio
import collections
import contextlib
import http.client
import json
import logging
import pickle
import socket
import ssl
import threading
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from safe_external_env import PolicyServer
from safe_external_env.remote.connection import MESSAGES_PER_TURN
from safe_external_env.remote.server import server_socket as bounds
from safe_external_env.remote.server.access import Access
from safe_external_env.remote.server.requests import Requests
from safe_external_env.remote.server.server_socket import ServerSocket
from testkit.envs import ACTIONS, OBSERVATIONS, eventually
from testkit.servers import Server, answering

from ..child import Child
from ..raw import PATIENCE, connected, greeted

TOKEN = "correct horse"


class Echo:
    def __init__(self, connection, listener):
        self.connection, self.lost, self.listener = connection, listener.losses.append, listener
        connection.welcome({})

    def receive(self, message, weight):
        if message["type"] == "beat":
            self.listener.beats_by_turn[self.listener.turn] += 1
        else:
            self.connection.send(message)


@contextlib.contextmanager
def opened(token=None, ssl=False, origins=(), count_turns=False):
    """A listener, and beside the test's own connections a good client, which must go on being served."""
    access = Access("127.0.0.1", token, None, ssl, origins)
    listener, loop = ServerSocket("127.0.0.1", 0, access), asyncio.new_event_loop()
    listener.warnings, listener.losses, listener.turn, listener.beats_by_turn = [], [], 0, collections.Counter()

    def next_turn():
        listener.turn += 1
        loop.call_soon(next_turn)

    if count_turns:
        next_turn()
    with listener.bind() as listening, contextlib.closing(loop):
        serving = listener.serve(listening, lambda connection, _: Echo(connection, listener), listener.warnings.append)
        task = loop.create_task(serving)
        thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
        thread.start()
        try:
            if ssl:
                yield listener
                return
            with greeted(listener.address, token=token) as bystander:
                yield listener
                assert bystander.ask("still here") == {"type": "still here"}
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


def http_reply(port, request):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as plain, plain.makefile("rb") as reply:
        plain.sendall(request)
        return reply.read()


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        ({"token": None}, "token is wrong or missing"),
        ({"token": TOKEN[:-1]}, "token is wrong or missing"),
        ({"token": ["\ud800"]}, "token is wrong or missing"),
        ({"version": 2}, "speaks version 1"),
        ({"version": "1"}, "as a number"),
        ({"link_timeout": float("nan")}, "link_timeout must be from"),
        ({"padding": "x" * 40_000}, "under 32 KiB"),
    ],
)
def test_a_bad_hello_is_refused_and_no_token_is_logged(hello, words, caplog):
    caplog.set_level(logging.DEBUG)
    with opened(TOKEN) as listener, connected(listener.address) as raw:
        raw.send("hello", **{"version": 1, "token": TOKEN, **hello})
        assert words in raw.refusal()
    logged = [record.getMessage() for record in caplog.records if record.name != "websockets.client"]
    assert words in listener.warnings[0] and TOKEN[:-1] not in str([listener.warnings, logged])


@pytest.mark.parametrize(
    ("frame", "words"),
    [(pickle.dumps({"type": "x"}), "pickle"), ("{", "not valid JSON"), ('{"type":' + "[" * 9999, "nested")],
    ids=["pickle", "malformed", "deep"],
)
def test_a_bad_frame_is_refused(frame, words):
    with opened() as listener, greeted(listener.address) as raw:
        raw.socket.send(frame)
        assert words in raw.refusal()
        eventually(lambda: listener.losses)


def test_a_frame_that_is_too_large_is_refused_by_its_header():
    with opened() as listener, greeted(listener.address) as raw:
        raw.socket.socket.sendall(b"\x82\xff" + (2**40).to_bytes(8, "big") + bytes(4))
        closed = pytest.raises(ConnectionClosed, raw.read).value.rcvd
        assert closed.code == 1009 and "33554432" in closed.reason


def test_fragments_make_one_message():
    with opened() as listener, greeted(listener.address) as raw:
        raw.socket.send(['{"ty', "", 'pe": "whole"}'])
        assert raw.read() == {"type": "whole"}


def test_an_origin_is_refused_unless_it_is_listed():
    with opened(origins=["https://game.example"]) as listener:
        with pytest.raises(InvalidStatus) as refusal, connected(listener.address, origin="https://other.example"):
            pass
        assert refusal.value.response.status_code == 403 and b"origins=" in refusal.value.response.body
        with greeted(listener.address, {"origin": "https://game.example"}):
            pass


def test_a_post_of_a_pickle_is_told_which_import_to_change():
    with (
        opened() as listener,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", listener.port, timeout=PATIENCE)) as web,
    ):
        web.request("POST", "/", pickle.dumps(bytes(5_000_000)))
        response = web.getresponse()
        assert response.status == 405
        assert "from safe_external_env import PolicyClient" in response.reason
        assert response.reason in response.read().decode()


def test_those_who_only_connect_make_room_and_are_sent_away(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_AWAITING_HELLO", 4)
    with opened() as listener, contextlib.ExitStack() as stack:
        idlers = [stack.enter_context(socket.create_connection(("127.0.0.1", listener.port), 3)) for _ in range(10)]
        with greeted(listener.address):
            assert [idler.recv(1) for idler in idlers[:7]] == [b""] * 7
        monkeypatch.setattr(bounds, "HELLO_WAIT", 1.0)
        with connected(listener.address) as raw:
            assert "No hello came" in raw.refusal()


def test_the_number_of_clients_is_bounded(monkeypatch):
    with opened() as listener, connected(listener.address) as raw:
        monkeypatch.setattr(bounds, "MAX_CLIENTS", 1)
        raw.send("hello", version=1)
        assert "takes no more" in raw.refusal()


def test_a_client_that_never_reads_is_cut_off():
    with opened() as listener, greeted(listener.address, {"max_queue": 1}) as raw:
        with contextlib.suppress(ConnectionClosed):
            for _ in range(100):
                raw.send("echo", text="x" * 2**20)
        eventually(lambda: listener.losses == ["it left more than 16 MiB unread"])


def test_silence_ends_a_connection_but_a_slow_message_does_not():
    with opened() as listener, greeted(listener.address, link_timeout=1) as raw:
        for byte in b'\x81\x8f\0\0\0\0{"type":"slow"}':
            raw.socket.socket.sendall(bytes([byte]))
            time.sleep(0.07)
        assert raw.read() == {"type": "slow"}
        reason = "the client was silent for link_timeout=1 s"
        assert pytest.raises(ConnectionClosed, raw.read).value.rcvd.reason == reason
        eventually(lambda: listener.losses == [reason])


def test_tls(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificates.authority.issue_cert("127.0.0.1").configure_cert(context)
    # The raw client reads on one thread and writes on another. It loses its request if a ticket comes meanwhile.
    context.num_tickets = 0
    with opened(ssl=context) as listener:
        with pytest.raises(ssl.SSLCertVerificationError), connected(listener.address):
            pass
        with greeted(listener.address, {"ssl": certificates.client}) as raw:
            assert raw.ask("secret") == {"type": "secret"}


def test_a_version_may_be_written_as_a_float():
    with opened() as listener, greeted(listener.address, version=1.0) as raw:
        assert raw.welcome["version"] == 1


def test_cookies_may_fill_the_bound_on_a_hello():
    with opened() as listener:
        with greeted(listener.address, {"additional_headers": {"Cookie": "a=" + "x" * 30_000}}) as raw:
            assert raw.ask("in") == {"type": "in"}
        reply = http_reply(listener.port, b"GET / HTTP/1.1\r\nCookie: a=" + b"x" * 33_000 + b"\r\n\r\n")
        assert reply.startswith(b"HTTP/1.1 431") and b"32 KiB" in reply


@pytest.mark.parametrize("line", [b"GET /healthz HTTP/1.1", b"GET /healthz?from=proxy HTTP/1.0"])
def test_a_health_check_needs_no_token_and_learns_nothing(line):
    with opened(TOKEN) as listener:
        head, body = http_reply(listener.port, line + b"\r\nHost: trainer\r\n\r\n").split(b"\r\n\r\n")
        assert http_reply(listener.port, b"GET /other HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 426")
    status, *headers = head.split(b"\r\n")
    assert (status, body, listener.warnings) == (b"HTTP/1.1 200 OK", b"ok\n", [])
    assert {header.split(b":")[0] for header in headers} == {b"Date", b"Connection", b"Content-Length", b"Content-Type"}


@pytest.mark.parametrize("frames", ["one", "many"])
def test_a_flood_of_messages_is_spread_over_turns_of_the_loop(frames):
    beat = '{"type":"beat"}'
    with opened(count_turns=True) as listener, greeted(listener.address) as raw:
        if frames == "one":
            raw.socket.send(f"[{','.join([beat] * 3000)}]")
        else:
            raw.socket.socket.sendall((b"\x81\x8f\0\0\0\0" + beat.encode()) * 3000)
        assert raw.ask("after them") == {"type": "after them"}
    assert sum(listener.beats_by_turn.values()) == 3000
    assert max(listener.beats_by_turn.values()) <= MESSAGES_PER_TURN


def test_so_is_a_flood_of_starts_in_one_frame(monkeypatch):
    start, this_turn, counts = Requests.start, [], []

    def counted(*args, **kwargs):
        if not this_turn:
            asyncio.get_running_loop().call_soon(this_turn.clear)
        this_turn.append(None)
        counts.append(len(this_turn))
        return start(*args, **kwargs)

    monkeypatch.setattr(Requests, "start", counted)
    names = [str(number) for number in range(300)]
    with answering(Server()) as server, greeted(server.address) as raw:
        raw.socket.send(json.dumps([{"type": "start", "episode": name} for name in names]))
        assert [raw.read() for _ in names] == [{"type": "ok", "episode": name} for name in names]
    assert max(counts) <= MESSAGES_PER_TURN < len(counts)


def test_a_port_that_is_taken_names_the_remedy():
    def refusal(port):
        return str(pytest.raises(OSError, PolicyServer(ACTIONS, OBSERVATIONS, port=port).start).value)

    with opened() as listener:
        by_a_server = refusal(listener.port)
    with socket.create_server(("127.0.0.1", listener.port)):
        by_something_else = refusal(listener.port)
    assert "close_all()" in by_a_server and "close_all()" not in by_something_else
    for remedy in ("worker_index", "evaluation_config", "max_concurrent_trials"):
        assert remedy in by_a_server and remedy in by_something_else


@pytest.mark.parametrize("fate", ["closed", "dead"])
def test_a_forked_helper_does_not_keep_the_port(fate):
    with Child("forks_a_helper", fate) as trainer:
        port = trainer.hear()["port"]
        assert trainer.process.wait(PATIENCE) == 0
        with answering(Server(port=port)) as server, greeted(server.address):
            trainer.tell()


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "trainer", "localhost.example"])
def test_a_host_other_than_loopback_needs_a_token(host):
    pytest.raises(ValueError, PolicyServer, ACTIONS, OBSERVATIONS, host=host).match("needs a token.*token=")
    pytest.raises(ValueError, PolicyServer, ACTIONS, OBSERVATIONS, host=host, operator_token="x").match("needs a token")
    pytest.raises(ValueError, PolicyServer, ACTIONS, OBSERVATIONS, host=host, token="").match("token must be")
