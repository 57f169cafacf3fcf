"""The trainer stops cleanly, is away, or is no PolicyServer."""

import contextlib
import gc
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env import ActionTimeoutError, EpisodeClosedError, LinkError, PolicyClient, connect
from safe_external_env.core.listeners import Listener
from safe_external_env.remote import tokens
from safe_external_env.remote.client import link
from safe_external_env.samplers.interface import handle_of
from testkit.envs import Rig, eventually, obs
from testkit.servers import PATIENCE, Server, answering

from ..child import Child
from .scripted import Scripted


def test_a_lost_server_is_a_closed_episode_and_a_connection_error():
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        with answering(Server()) as server:
            client = stack.enter_context(PolicyClient(server.address, "remote", link_timeout=PATIENCE))
            idle, waiting = client.start_episode(), client.start_episode()
            server.sampling.clear()
            call = pool.submit(client.get_action, waiting, obs(1))
            eventually(lambda: any(episode.steps for episode in server.open_episodes()))
        errors = [call.exception(PATIENCE), pytest.raises(EpisodeClosedError, client.get_action, idle, obs(1)).value]
    for error in errors:
        assert isinstance(error, EpisodeClosedError) and isinstance(error, ConnectionError)
        assert "is lost" in str(error) and ".." not in str(error)


def test_a_step_that_a_lost_connection_never_answered_leaves_the_port():
    class Id(str):
        """Lives for as long as the episode's steps do."""

    class Keep(Listener):
        def opened(self, record, now):
            record.memory = memory = Id("memory")
            kept.add(memory)

    def script(env):
        with contextlib.suppress(ActionTimeoutError):
            env.get_action(env.start_episode(), obs(1), timeout=1.2)  # The step must be sent before it passes.
        env.closing.wait()

    env, kept = Rig(script), weakref.WeakSet()
    handle_of(env).lifecycle.listen(Keep())
    with ThreadPoolExecutor(1) as pool, Scripted() as server, contextlib.closing(env):
        pool.submit(connect, env, server.address, inference_mode="remote", link_timeout=PATIENCE)
        server.welcome()
        server.reply("start")
        server.expect("get_action")
        server.expect("abort")
        server.disconnect()
        server.welcome()
        eventually(lambda: env.reports)
        env.reports.clear()  # The error's traceback refers to the episode.
        eventually(lambda: gc.collect() is None or not kept)


@pytest.mark.parametrize("token", ["", "secret"], ids=["plain", "TLS"])
def test_a_dismissed_client_raises_at_each_start_and_connect_returns(token, monkeypatch, caplog):
    monkeypatch.setenv(tokens.CLIENT, token)

    def script(env):
        env.start_episode()
        env.start_episode()  # It waits for a slot.

    env, reports = Rig(script), []
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        with answering(Server(max_concurrent=2, on_limit="wait", dismiss_clients=True, token=token or None)) as server:
            client = PolicyClient(server.address, "remote", token=token or None, on_episode_closed=reports.append)
            episode = stack.enter_context(client).start_episode()
            done = pool.submit(connect, env, server.address, inference_mode="remote", link_timeout=PATIENCE)
            eventually(lambda: server.episode_stats().waiting == 1)
            start = pool.submit(client.start_episode)
            eventually(lambda: server.episode_stats().waiting == 2)
        assert done.result(PATIENCE).aborted == 1
        assert isinstance(start.exception(PATIENCE), LinkError)
        pytest.raises(LinkError, client.start_episode).match("dismissed")
        pytest.raises(ConnectionError, client.get_action, episode, obs(1))
    assert [isinstance(report.error, LinkError) for report in [*env.reports, *reports]] == [True, True]
    assert "run() raised" not in caplog.text


@pytest.mark.parametrize("was_there", [False, True])
def test_a_client_that_waits_for_its_server_keeps_saying_so(port, was_there, monkeypatch, caplog):
    monkeypatch.setattr(link, "WARN_EVERY", 0.01)
    with PolicyClient(f"127.0.0.1:{port}", "remote") as client:
        if was_there:
            with answering(Server(port=port)):
                client.start_episode()
            caplog.clear()
        eventually(lambda: caplog.text.count(f"Waiting for the server at 127.0.0.1:{port}") >= 2)


@contextlib.contextmanager
def answers_with(*answers, port=0):
    """A server that gives each connection the next answer, a byte at a time."""

    def serve():
        for answer in answers:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.recv(4096)
                for byte in answer:
                    connection.send(bytes([byte]))

    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        thread.join(PATIENCE)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n", "HTTP 200"),
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "HTTP 404"),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", "a faulty handshake"),
        (b"SSH-2.0-OpenSSH\r\n", "something other than HTTP"),
        (b"\x15\x03\x03\x00\x02\x02\x46", "something other than HTTP.*wss://"),  # A TLS alert.
    ],
)
def test_what_is_no_policy_server_is_named_but_a_proxys_error_or_a_cut_is_waited_out(answer, words, caplog):
    with (
        answers_with(b"HTTP/1.0 503 Service Unavailable\r\n\r\n", b"HTT", answer) as address,
        PolicyClient(address, "remote") as client,
    ):
        pytest.raises(LinkError, client.start_episode).match(f"answered with {words}.*PolicyServerInput")
    assert caplog.text.count("Waiting for the server") == 1


@pytest.mark.parametrize("token", [None, "secret"])
def test_a_rig_that_was_once_welcomed_waits_through_whatever_answers_in_the_servers_place(port, token, monkeypatch):
    monkeypatch.setattr(link, "_LONGEST_PAUSE", 0.01)
    answers = [b"HTTP/1.1 %d Error\r\n\r\n" % status for status in (200, 302, 403, 404, 426, 429, 500, 530)]
    with PolicyClient(f"127.0.0.1:{port}", "remote", token=token) as client:
        with answering(Server(port=port, token=token)):
            client.start_episode()
        with answers_with(*answers, b"SSH-2.0-OpenSSH\r\n", port=port):
            pass
        with answering(Server(port=port, token=token)):
            assert client.get_action(client.start_episode(timeout=PATIENCE), obs(4)) == 4


def test_a_client_that_holds_the_gil_is_told_that_it_was_the_silent_end():
    with answering(Server()) as server, Child("holds_the_gil", server.address, 0.5) as client:
        error = client.hear()["error"]
    assert "this client was silent for 1." in error and "link_timeout=0.5 s" in error and "GIL" in error
