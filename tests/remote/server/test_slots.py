"""The limit over all clients: a slot is held until the client's hook has returned."""

import contextlib
import json

import pytest

from safe_external_env.core.turns import SOLO
from safe_external_env.remote.server import episodes
from safe_external_env.remote.server.remote_driver import RemoteDriver
from safe_external_env.samplers.interface import handle_of
from testkit.envs import eventually, obs
from testkit.servers import Server, answering

from ..raw import greeted


@contextlib.contextmanager
def two_clients(on_limit="wait", **hello):
    """The first has the only slot, for its episode "a"."""
    with (
        answering(Server(max_concurrent=1, on_limit=on_limit)) as server,
        greeted(server.address, **hello) as first,
        greeted(server.address) as second,
    ):
        assert first.ask("start", "a")["type"] == "ok"
        yield server, first, second


def waits_for_a_slot(server, client):
    """Sends a start, and sees that it stays in line though the server's own hook has returned."""
    client.send("start", "b")
    eventually(lambda: server.episode_stats().waiting == 1 and server.reports)
    assert "not found" in client.ask("keep_alive", "a round trip")["message"]
    assert server.episode_stats().started == 1


@pytest.mark.parametrize("on_limit", ["wait", "evict"])
@pytest.mark.parametrize("release", ["safe", "lost link"])
def test_a_slot_is_held_until_its_client_is_safe_or_gone(on_limit, release):
    with two_clients(on_limit, confirms_safe=True) as (server, first, second):
        assert first.welcome["confirms_safe"] is True
        if on_limit == "wait":
            first.ask("end", "a")
        waits_for_a_slot(server, second)
        if on_limit == "evict":
            assert first.read()["message"].endswith("it was evicted to make room for another episode.")
        if release == "safe":
            first.send("safe", "a")
        else:
            first.socket.close()
        assert second.read() == {"type": "ok", "episode": "b"}


def test_a_client_that_does_not_opt_in_frees_its_slot_at_the_end():
    with two_clients() as (_, first, second):
        assert "confirms_safe" not in first.welcome
        first.ask("end", "a")
        assert second.ask("start", "b")["type"] == "ok"


def test_safe_may_come_early_and_frees_no_slot_of_an_open_episode():
    with two_clients(confirms_safe=True) as (server, first, second):
        first.send("safe", "a")
        first.send("safe", "never started")
        first.ask("keep_alive", "a")
        assert second.ask("start", "b", timeout=0)["error"] == "TooManyEpisodesError"
        unanswered = [("end", "a"), ("start", "c"), ("end", "c"), ("safe", "c"), ("start", "d")]
        first.socket.send(json.dumps([{"type": kind, "episode": name} for kind, name in unanswered]))
        assert [first.read() for _ in range(4)] == [{"type": "ok", "episode": name} for name in "accd"]
        assert server.episode_stats().open == 1


def test_a_start_waits_for_its_own_clients_end_that_is_queued_behind_an_update():
    with two_clients("raise") as (server, first, _):
        server.sampling.clear()
        first.send("get_action", "a", observation=obs(1))
        first.send("end", "a", reward=1)
        first.send("start", "b")
        assert first.ask("keep_alive", "a round trip")["episode"] == "a round trip"
        server.sampling.set()
        assert [first.read()["type"] for _ in range(3)] == ["action", "ok", "ok"]


def test_many_ends_and_then_starts_take_linear_work(monkeypatch):
    looks, any_before = [], episodes.UnansweredEnds._any_before
    monkeypatch.setattr(episodes.UnansweredEnds, "_any_before", lambda *args: looks.append(1) or any_before(*args))
    count = 300

    def frame(kind, letter, **fields):
        return [{"type": kind, "episode": f"{letter}{n}", **fields} for n in range(count)]

    with answering(Server(max_concurrent=count)) as server, greeted(server.address) as raw:
        server.sampling.clear()  # So that every start has every end before it.
        requests = frame("start", "a") + frame("get_action", "a", observation=obs(1)) + frame("end", "a")
        raw.socket.send(json.dumps([*requests, *frame("start", "b"), {"type": "keep_alive", "episode": "last"}]))
        assert [raw.read()["episode"] for _ in range(count + 1)][-1] == "last"
        server.sampling.set()
        assert {raw.read()["type"] for _ in range(3 * count)} == {"action", "ok"}
        assert server.episode_stats().open == count
    assert 2 * count <= len(looks) < 10 * count


def test_requests_that_piled_up_behind_an_update_let_another_clients_through(monkeypatch):
    renewed, keep_alive = [], RemoteDriver.keep_alive
    monkeypatch.setattr(RemoteDriver, "keep_alive", lambda handle, id: renewed.append(id) or keep_alive(handle, id))
    server = Server()
    server.start()
    with contextlib.closing(server), greeted(server.address) as first, greeted(server.address) as second:
        for client, name, count in [(first, "many", 2000), (second, "few", 1)]:
            client.ask("start", name)
            client.send("get_action", name, observation=obs(1))
            requests = [{"type": "keep_alive", "episode": name}] * count
            client.socket.send(json.dumps([*requests, {"type": "abort", "episode": "a round trip"}]))
            assert client.read()["episode"] == "a round trip"
        handle_of(server).answer(handle_of(server).take(), [{SOLO: 1}] * 2)
        eventually(lambda: len(renewed) == 2001)
    assert renewed.index("client-2/few") < 1000


@pytest.mark.parametrize("fallback", [False, True])
def test_an_abort_overtakes_a_wait_for_an_action_unless_it_has_more_to_tell(fallback):
    with two_clients() as (server, first, _):
        server.sampling.clear()
        first.send("get_action", "a", observation=obs(1))
        first.ask("keep_alive", "a round trip")
        first.send("abort", "a", reason="tired", **({"applied": 3, "late": True} if fallback else {}))
        if fallback:
            first.ask("keep_alive", "a round trip")
            server.sampling.set()
        assert [first.read()["type"] for _ in range(2)] == ["action" if fallback else "error", "ok"]
        eventually(lambda: server.reports)
        assert "tired" in str(server.reports[0].error)
        assert server.episode_stats().late_actions == fallback


@pytest.mark.parametrize("together", [False, True])
def test_a_start_that_was_given_up_in_a_pause_is_answered_at_once_and_evicts_nobody(together):
    with two_clients("evict") as (server, _, second):
        server.pause()
        start, abort = ({"type": kind, "episode": "b"} for kind in ("start", "abort"))
        if together:
            second.socket.send(json.dumps([start, abort]))
        else:
            second.socket.send(json.dumps(start))
            eventually(lambda: server.episode_stats().waiting)
            second.socket.send(json.dumps(abort))
        assert [second.read()["type"] for _ in range(2)] == ["error", "ok"]
        server.resume()
        assert "not found" in second.ask("keep_alive", "a round trip")["message"]
        stats = server.episode_stats()
        assert (stats.started, stats.open, stats.waiting) == (1, 1, 0)
