"""The server as docs/protocol.md describes it, and its refusals, while another client goes on."""

import contextlib
import errno
import socket
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from websockets.exceptions import ConnectionClosed

from safe_external_env import EnvClosedError
from safe_external_env.core.turns import SOLO
from safe_external_env.remote.server import client_session, sessions
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs
from testkit.servers import MultiServer, Server, answering

from ..raw import greeted


@contextlib.contextmanager
def served(server=None, **hello):
    with (
        answering(server or Server()) as server,
        greeted(server.address) as other,
        greeted(server.address, **hello) as raw,
    ):
        assert other.ask("start", "theirs")["type"] == raw.ask("start", "a")["type"] == "ok"
        yield server, raw
        server.sampling.set()
        seen = {"0": obs(5)} if isinstance(server, MultiServer) else obs(5)
        assert other.ask("get_action", "theirs", observation=seen)["action"] in (5, {"0": 5})


def test_an_episode_with_its_requests_sent_ahead():
    with served() as (server, raw):
        assert raw.welcome["action_space"] == {"kind": "Discrete", "n": 10, "start": 0}
        raw.send("get_action", "a", observation=obs(1))
        raw.send("log_action", "a", observation=obs(2), action=7, reward=0.5, info={"k": 1})
        raw.send("keep_alive", "a")
        raw.send("end", "a", observation=obs(3), reward=2, applied=6, truncated=True)
        assert [raw.read() for _ in range(4)] == [{"type": "action", "episode": "a", "action": 1}] + [
            {"type": "ok", "episode": "a"}
        ] * 3
        eventually(lambda: len(server.steps) == 3)
        turns = [step.turns[SOLO] for step in server.steps]
        assert [(t.observation[0], t.reward, t.truncated) for t in turns] == [
            (1, 0, False),
            (2, 0.5, False),
            (3, 2, True),
        ]
        assert (turns[1].info, server.steps[2].applied) == ({"k": 1}, {SOLO: 6})
        assert "already completed" in raw.ask("start", "a")["message"]


@pytest.mark.parametrize("kind", ["get_action", "log_action", "keep_alive"])
@pytest.mark.parametrize(("outcome", "fault"), [("aborted", False), ("evicted", True)])
def test_a_client_hears_how_its_episode_closed_before_a_request_fails_for_it(monkeypatch, kind, outcome, fault):
    """From the error alone, a rig would report an abort, and count a pause towards its ``max_aborts``."""
    monkeypatch.setattr(sessions.Sessions, "closed", lambda *_: None)  # The request reaches the loop before the news.
    with answering(Server(max_concurrent=1, on_limit="evict")) as server, greeted(server.address) as raw:
        raw.ask("start", "a")
        if outcome == "aborted":
            server.pause(abort=True)
        else:
            raw.ask("start", "b")
        notice = raw.ask(kind, "a", observation=obs(1), action=1)
        assert (notice["type"], notice.get("outcome"), notice.get("fault")) == ("closed", outcome, fault)
        assert raw.read()["error"] == "EpisodeClosedError"


def test_json_keys_stand_for_integer_agents():
    with served(MultiServer({0: ACTIONS, 1: ACTIONS}, {0: OBSERVATIONS, 1: OBSERVATIONS})) as (server, raw):
        assert raw.ask("get_action", "a", observation={"0": obs(1), "1": obs(2)})["action"] == {"0": 1, "1": 2}
        raw.ask("get_action", "a", observation={"0": obs(1)}, reward={"1": 3}, done={"1": "truncated"})
        assert server.steps[1].turns[1].truncated and server.steps[1].turns[1].reward == 3


def test_a_subclass_sees_each_call_and_its_faults_stay_on_the_server(caplog):
    class Scaled(Server):
        def get_action(self, episode_id, observation):
            return super().get_action(episode_id, observation) + {1: 1, 5: 0}[observation[0]]

    with served(Scaled()) as (_, raw):
        assert raw.ask("get_action", "a", observation=obs(1))["action"] == 2
        assert raw.ask("get_action", "a", observation=obs(2))["message"].startswith("The server raised KeyError.")
    assert "KeyError: 2" in caplog.text


@pytest.mark.parametrize("name", ["theirs", "client-1/theirs", "../client-1/theirs"])
def test_another_clients_episode_is_not_found(name):
    with served() as (server, raw):
        for kind in ("get_action", "end", "keep_alive"):
            reply = raw.ask(kind, name, observation=obs(1))
            assert reply["error"] == "EpisodeClosedError" and "not found" in reply["message"]
        assert raw.ask("abort", name)["type"] == raw.ask("start", name)["type"] == "ok"
        assert server.episode_stats().open == 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"observation": [1, 2]}, "shape"),
        ({"observation": [1, 2, float("nan")]}, "finite"),
        ({"observation": None}, "Bad observation"),
        ({"observation": [0] * 2000 + ["x" * 500_000]}, "expected numbers"),
        ({"reward": [0] * 2000 + ["x" * 500_000]}, "one finite number"),
        ({"reward": 10**400}, "one finite number"),
        ({"applied": 10}, "from 0 to 9"),
        ({"type": "log_action", "action": "left"}, "Bad action"),
        ({"type": "log_action", "action": 1, "decision": {}}, "no policy"),
        ({"type": "end", "truncated": "yes"}, "True or False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_step_aborts_its_episode_in_little_memory(fields, words):
    with served() as (server, raw):
        raw.ask("get_action", "a", observation=obs(1))
        tracemalloc.start()
        reply = raw.ask("get_action", "a", **{"observation": obs(2), **fields})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert reply["error"] == "InvalidStepError" and words in reply["message"] and peak < 20e6
        assert raw.read()["outcome"] == "aborted"
        assert raw.ask("get_action", "a", observation=obs(3), reward=1)["lost"]
        assert raw.ask("start", "b")["type"] == "ok"
        assert server.episode_stats().lost_steps == 1 + ("reward" in fields)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"kind": "reset\n"}, r"no request 'reset\n'"),
        ({"kind": "start"}, "needs an"),
        ({"kind": "start", "episode": "b\nERROR forged"}, "printable"),
        ({"kind": "start", "episode": "b" * 201}, "1 to 200"),
    ],
)
def test_a_request_that_cannot_be_answered_ends_the_connection(message, words, caplog):
    with served() as (server, raw):
        raw.send(**message)
        assert words in raw.refusal()
        eventually(lambda: server.reports)
    assert all(record.getMessage().isprintable() for record in caplog.records)


def test_a_clients_text_stays_text():
    with served(MultiServer()) as (_, raw):
        assert "printable" in raw.ask("get_action", "a", observation={"x\x1b[2J": obs(1)})["message"]
        raw.read()
        raw.ask("start", "b")
        raw.ask("abort", "b", reason="one\ntwo")
        assert r"one\ntwo" in raw.ask("keep_alive", "b")["message"]


def test_episodes_and_unanswered_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(client_session, "MAX_EPISODES", 2)
    monkeypatch.setattr(client_session, "MAX_UNANSWERED_BYTES", 2**20)
    with served() as (server, raw):
        assert [raw.ask("start", name).get("error") for name in "bc"] == [None, "TooManyEpisodesError"]
        server.sampling.clear()
        with contextlib.suppress(ConnectionClosed):
            for _ in range(10):
                raw.send("get_action", "a", observation=obs(1), info={"lists": [[]] * 4000})
        assert "unanswered" in raw.refusal()


def test_a_client_that_comes_back_frees_its_slots_and_has_its_lost_steps_counted():
    with served(Server(max_concurrent=2), client="secret") as (server, raw):
        raw.ask("get_action", "a", observation=obs(1))
        raw.ask("get_action", "a", observation=obs(1), reward=1)
        for _ in range(2):  # As when the welcome is lost.
            with greeted(server.address, client="secret", steps=5, settled=0) as again:
                assert again.ask("start", "b")["type"] == "ok"
                assert server.episode_stats().lost_steps == 4
        with greeted(server.address, client="of an earlier server", steps=100, settled=97):
            assert server.episode_stats().lost_steps == 7


def test_infinite_bounds_are_null_in_json():
    space = spaces.Box(np.float32([0, -np.inf]), np.inf)
    with answering(Server(observations=space)) as server, greeted(server.address) as raw:
        assert [raw.welcome["observation_space"][bound] for bound in ("low", "high")] == [[0, None], None]


def test_the_port_is_held_only_from_start_to_close():
    with answering(Server()) as first:
        second = Server(port=first.port)
        assert pytest.raises(OSError, second.start).value.errno == errno.EADDRINUSE
    with answering(second):
        pass
    closed = Server(port=first.port)
    closed.close()
    pytest.raises(EnvClosedError, closed.start)
    socket.create_server(("127.0.0.1", first.port)).close()
