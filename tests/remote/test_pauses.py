"""A pause lives on the rig: it holds the server's, tells the next server, and tells of its own."""

import contextlib
import threading

import pytest

from safe_external_env import LinkError, PolicyClient, TooManyEpisodesError, connect
from safe_external_env.remote.server.client_session import ClientSession
from safe_external_env.samplers.interface import handle_of
from testkit.clock import Call
from testkit.envs import Rig, eventually, obs
from testkit.proxy import Proxy
from testkit.servers import PATIENCE, Server, answering

from ..cli.commands import run, status_of


@contextlib.contextmanager
def connected_rig(address, name="left", link_timeout=PATIENCE, **options):
    """An env whose episodes the test drives itself."""
    running = threading.Event()
    env = Rig(lambda env: (running.set(), env.closing.wait()), **options)
    call = Call(connect, env, address, inference_mode="remote", name=name, link_timeout=link_timeout)
    with contextlib.closing(env):
        assert running.wait(PATIENCE)
        env.end_episode(env.start_episode(timeout=PATIENCE), None)
        yield env
    call.result()


def pauses_of(server, name="left"):
    rig = status_of(server.address)["rigs"].get(name, {})
    return rig.get("connected") and [(pause["by"], pause["reason"]) for pause in rig["pauses"]]


def assert_paused(driver):
    pytest.raises(TooManyEpisodesError, driver.start_episode, timeout=0.01).match("paused")


@pytest.mark.parametrize("abort", [False, True])
@pytest.mark.parametrize("rig", [None, "left"])
def test_starts_that_wait_for_the_rigs_own_slot_do_not_begin(rig, abort):
    with answering(Server()) as server, connected_rig(server.address, max_concurrent=1, on_limit="wait") as env:
        holder = env.start_episode()
        queued = [Call(env.start_episode) for _ in range(3)]
        eventually(lambda: env.episode_stats().waiting == 3)
        server.pause(rig=rig, abort=abort)
        if not abort:
            env.get_action(holder, obs(1))  # Its reply comes after the news of the pause.
            env.end_episode(holder, None)
        eventually(lambda: len(env.reports) == 2 and not server.episode_stats().open)
        assert env.episode_stats().started == 2 and all(start.blocked for start in queued)
        server.resume(rig)
        for _ in queued:
            eventually(env.open_episodes)
            env.end_episode(env.open_episodes()[0].episode_id, None)
        assert len({start.result() for start in queued}) == 3


@pytest.mark.parametrize(("name", "whom"), [("left", "left"), ("left", None), (None, None)])
def test_a_pause_outlasts_two_restarts_of_the_trainer_until_a_resume(name, whom, port):
    with contextlib.ExitStack() as stack:
        with answering(Server(port=port)) as server:
            env = stack.enter_context(connected_rig(server.address, name))
            server.pause(rig=whom)
        for last in (False, True):
            with answering(Server(port=port)) as server:
                eventually(server._connected_rigs)
                [known_as] = server._connected_rigs()
                assert pauses_of(server, known_as) == [("server", "the trainer called pause()")]
                env.resume()  # That lifts only the rig's own.
                assert_paused(env)
                if last:
                    assert run("resume", server.address, *filter(None, [whom])).status == 0
                    env.start_episode(timeout=PATIENCE)


@pytest.mark.parametrize("token", [None, "secret"], ids=["plain", "TLS"])
def test_a_pause_just_before_the_server_closes_reaches_a_rig_that_is_still_sending(token, monkeypatch):
    def send_before_reading():
        stalled.set()
        eventually(lambda: servers_end.ended)
        # Long enough for a server that does not wait for the rig to close its socket. The second write then fails.
        server.join(0.2)
        for _ in range(2):
            rigs_end.send({"type": "beat"})
            rigs_end.flush()

    monkeypatch.setattr("safe_external_env.remote.connection._LINGER", PATIENCE)
    stalled = threading.Event()
    with (
        answering(Server(token=token)) as server,
        PolicyClient(server.address, "remote", token=token, link_timeout=PATIENCE) as client,
    ):
        client.start_episode()
        rigs_end = client._PolicyClient__link._relay.connection
        [servers_end] = server._PolicyServer__server_socket._clients
        rigs_end.loop.call_soon_threadsafe(send_before_reading)
        assert stalled.wait(PATIENCE)
        server.pause()
        server.close()
        eventually(lambda: rigs_end.ended)
        assert client.episode_stats().paused


@pytest.mark.parametrize("token", [None, "secret"], ids=["plain", "TLS"])
def test_the_next_server_keeps_the_pause_though_the_rig_is_restarted_too(port, token):
    with (
        PolicyClient(f"127.0.0.1:{port}", "remote", token=token, name="left") as client,
        contextlib.ExitStack() as stack,
    ):
        with answering(Server(port=port, token=token)) as server:
            client.start_episode()
            server.pause()
        server = stack.enter_context(answering(Server(port=port, token=token)))
        eventually(server._connected_rigs)
        client.close()
        with PolicyClient(server.address, "remote", token=token, name="left") as again:
            eventually(lambda: again.episode_stats().paused)
        with PolicyClient(server.address, "remote", token=token, name="right") as other:
            other.start_episode(timeout=PATIENCE)


def test_a_rig_that_is_resumed_while_it_is_away_does_not_bring_its_pause_back(other_port):
    with (
        answering(Server()) as server,
        Proxy(server.port) as proxy,
        connected_rig(proxy.address, link_timeout=1) as env,
    ):
        server.pause(rig="left")
        eventually(lambda: env.episode_stats().paused)
        proxy.target, proxy.silent = other_port, True
        eventually(lambda: not server._connected_rigs())
        server.resume("left")
        proxy.target, proxy.silent = server.port, False
        env.start_episode(timeout=PATIENCE)


@pytest.mark.parametrize("whom", [["left"], []], ids=["by name", "all"])
def test_the_rigs_own_pause_is_shown_and_lifted(whom):
    with (
        answering(Server()) as server,
        connected_rig(server.address) as env,
        connected_rig(server.address, "right") as other,
    ):
        env.pause(), other.pause()
        server.pause(rig="left")
        eventually(lambda: [by for by, _ in pauses_of(server)] == ["server", "rig"] and pauses_of(server, "right"))
        out = run("status", server.address).out
        assert "connected, paused" in out and "left: paused by the rig: pause() was called" in out
        assert handle_of(server).paused_rigs() == ["left", "right"]
        assert run("resume", server.address, *whom).status == 0
        env.start_episode(timeout=PATIENCE)
        eventually(lambda: pauses_of(server) == [] and other.episode_stats().paused == bool(whom))


def test_the_next_server_hears_of_the_rigs_own_pause_and_resume_admits_that_it_cannot_reach_it(port):
    with contextlib.ExitStack() as rig:
        with answering(Server(port=port)) as server:
            env = rig.enter_context(connected_rig(server.address))
        env.pause()
        with answering(Server(port=port)) as server:
            eventually(lambda: pauses_of(server))
            rig.close()
            eventually(lambda: not server._connected_rigs())
            status, out, error = run("resume", server.address, "left")
    assert (status, out) == (1, "") and "stay paused: left" in error


@pytest.mark.slow
def test_a_hold_stops_a_starts_timeout_and_does_not_outlast_its_server(monkeypatch):
    monkeypatch.setattr("safe_external_env.remote.client.relay.HOOK_GRACE", 0)
    with contextlib.ExitStack() as rig:
        with answering(Server(max_concurrent=1, on_limit="wait")) as server:
            env = rig.enter_context(connected_rig(server.address, link_timeout=1))
            holder = env.start_episode()
            start = Call(env.start_episode, timeout=1)
            eventually(lambda: server.episode_stats().waiting)
            handle_of(server).lifecycle.hold_starts(True)
            eventually(lambda: handle_of(env).lifecycle.starts_held)
            env.end_episode(holder, None)
            start.join(2.2)  # Past its timeout, and the round trip that it allows for.
            assert start.blocked and not env.episode_stats().paused
            handle_of(server).lifecycle.hold_starts(False)
            start.result()
            handle_of(server).lifecycle.hold_starts(True)
            eventually(lambda: handle_of(env).lifecycle.starts_held)
        pytest.raises(LinkError, env.start_episode, timeout=0.05).match("in time")


def test_max_aborts_shows_in_status_with_the_last_error_and_the_command_resets_it():
    def fail():
        with contextlib.suppress(OSError), client.episode(timeout=PATIENCE):
            raise OSError("the fuse has blown")

    with answering(Server()) as server, PolicyClient(server.address, "remote", name="left", max_aborts=2) as client:
        fail(), fail()
        assert_paused(client)
        eventually(lambda: pauses_of(server))
        [line] = [line for line in run("status", server.address).out.splitlines() if "paused by the rig" in line]
        assert "max_aborts" in line and "the fuse has blown" in line
        run("resume", server.address, "left")
        fail()
        assert not client.episode_stats().paused


def test_the_servers_max_aborts_pauses_a_rig_again_that_was_resumed_by_name():
    def fail():
        with contextlib.suppress(OSError), client.episode(timeout=PATIENCE):
            raise OSError("the fuse has blown")

    with answering(Server(max_aborts=2)) as server, PolicyClient(server.address, "remote", name="left") as client:
        for _ in range(2):
            fail(), fail()
            eventually(lambda: client.episode_stats().paused, PATIENCE)
            assert_paused(client)
            server.resume("left")


def test_neither_end_counts_the_others_pause_against_max_aborts():
    with answering(Server(max_aborts=1)) as server, connected_rig(server.address, max_aborts=1) as env:
        env.start_episode()
        server.pause(abort=True)
        eventually(lambda: len(env.reports) == 2)
        assert list(handle_of(env).lifecycle.pause_reasons()) == ["server"]
        server.resume()
        env.start_episode()
        env.pause(abort=True)
        eventually(lambda: len(server.reports) == 3)
        assert not server.episode_stats().paused


def test_a_start_that_was_at_the_server_before_the_pause_says_that_the_pause_outlasted_it(monkeypatch):
    monkeypatch.setattr(ClientSession, "tell_pause", lambda session: None)  # As if the news were still on its way.
    with answering(Server()) as server, connected_rig(server.address) as env:
        server.pause()
        assert pytest.raises(TooManyEpisodesError, env.start_episode, timeout=0.01).value.paused
