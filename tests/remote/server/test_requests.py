"""What a request does to the env: overrides, fields that are null, values, and the reasons for aborts."""

import contextlib
import json
import logging
import threading

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.core.turns import SOLO
from safe_external_env.remote import wire
from safe_external_env.rllib import versions
from safe_external_env.samplers.interface import handle_of
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs
from testkit.servers import MultiServer, Server, answering

from ..raw import PATIENCE, greeted


@contextlib.contextmanager
def started(server, **sampling):
    with answering(server, **sampling), greeted(server.address) as raw:
        assert raw.ask("start", "a")["type"] == "ok"
        yield raw


class Locked(Server):
    """As a server that was written for threads might be."""

    def __init__(self, **options):
        super().__init__(**options)
        self.lock, self.entered = threading.Lock(), []

    def get_action(self, episode_id, observation):
        self.entered.append(episode_id)
        with self.lock:
            return super().get_action(episode_id, observation)

    def log_returns(self, episode_id, reward, info=None):
        self.entered.append(episode_id)
        with self.lock:
            super().log_returns(episode_id, reward, info)

    def start_episode(self, episode_id=None, training_enabled=True):
        return super().start_episode(episode_id, training_enabled)


def test_an_override_may_hold_a_lock_while_it_waits():
    server = Locked()
    with started(server) as first, greeted(server.address) as second:
        second.ask("start", "a"), second.ask("get_action", "a", observation=obs(0))
        server.sampling.clear()
        first.send("get_action", "a", observation=obs(1))
        eventually(server.lock.locked)
        second.send("get_action", "a", observation=obs(2), reward=1)
        eventually(lambda: len(server.entered) == 3)
        assert second.ask("start", "b") == {"type": "ok", "episode": "b"}
        server.sampling.set()
        assert (first.read()["action"], second.read()["action"]) == (1, 2)


def test_a_lost_connection_takes_an_overridden_start_out_of_the_line():
    server = Locked(max_concurrent=1, on_limit="wait")
    with started(server):
        with greeted(server.address) as second:
            second.send("start", "b")
            eventually(lambda: server.episode_stats().waiting == 1)
        eventually(lambda: server.episode_stats().waiting == 0)
    assert server.episode_stats().started == 1


@pytest.mark.parametrize("opens_first", [True, False])
def test_a_connection_that_is_lost_inside_an_overridden_start_leaves_no_slot_taken(opens_first, caplog):
    inside, go_on = threading.Event(), threading.Event()

    class Slow(Server):
        def start_episode(self, episode_id=None, training_enabled=True):
            if opens_first:
                super().start_episode(episode_id)
            inside.set()
            go_on.wait(PATIENCE)
            return episode_id if opens_first else super().start_episode(episode_id)

    caplog.set_level(logging.INFO, "safe_external_env")
    with answering(Slow(max_concurrent=1, on_limit="wait")) as server:
        with greeted(server.address, confirms_safe=True) as raw:
            raw.send("start", "a")
            assert inside.wait(PATIENCE)
        eventually(lambda: "has gone" in caplog.text)
        go_on.set()
        with greeted(server.address) as raw:
            assert raw.ask("start", "b")["type"] == "ok"
            assert server.episode_stats().aborted == opens_first


def test_an_override_that_makes_up_the_ids_loses_no_episode_when_a_client_repeats_one():
    class Renaming(Server):
        def start_episode(self, episode_id=None, training_enabled=True):
            return super().start_episode()

    with answering(Renaming()) as server:
        with greeted(server.address) as raw:
            raw.socket.send(json.dumps([{"type": kind, "episode": "a"} for kind in ("start", "start", "end", "start")]))
            assert [raw.read()["type"] for _ in range(4)] == ["ok", "error", "ok", "ok"]
        eventually(lambda: [report.outcome for report in server.reports] == ["ended", "aborted"])


@pytest.mark.parametrize("kind", [Server, MultiServer])
def test_a_server_with_no_overrides_starts_no_thread_for_its_requests(kind):
    def by_agent(value):
        return {"x": value} if kind is MultiServer else value

    with started(kind()) as raw:
        before = set(threading.enumerate())
        raw.ask("get_action", "a", observation=by_agent(obs(1)))
        step = {"observation": obs(1), "action": 1, "reward": 1, "applied": 2}
        assert raw.ask("log_action", "a", **{key: by_agent(value) for key, value in step.items()})["type"] == "ok"
        assert set(threading.enumerate()) <= before


OPTIONAL_FIELDS = """
    token link_timeout lists client steps settled name inference_mode confirms_safe operator training_enabled explore
    timeout reward info applied late latency done decision truncated reason error outcome
"""
NULLS = dict.fromkeys(OPTIONAL_FIELDS.split())


def test_null_is_the_default_of_every_optional_field():
    with answering(Server()) as server, greeted(server.address, **NULLS) as raw:
        assert raw.welcome["link_timeout"] == 2
        requests = [
            {"type": "start", "episode": "a"},
            {"type": "get_action", "episode": "a", "observation": obs(1)},
            {"type": "log_action", "episode": "a", "observation": obs(2), "action": 3},
            {"type": "end", "episode": "a", "observation": None},
            {"type": "start", "episode": "b"},
            {"type": "abort", "episode": "b", "observation": None},
        ]
        raw.socket.send(json.dumps([{**NULLS, **request} for request in requests]))
        assert sorted(raw.read()["type"] for _ in requests) == ["action"] + ["ok"] * 5
        eventually(lambda: len(server.steps) == 3)
    assert server.steps[0].episode.training_enabled and server.steps[0].episode.explore
    assert server.steps[2].terminated
    assert [report.error for report in server.reports] == [None, None]


def test_an_agents_null_is_the_same_as_no_entry():
    server = MultiServer()
    with started(server) as raw:
        seen = {"x": obs(1), "y": obs(2)}
        raw.ask("get_action", "a", observation=seen)
        nothing = {"x": None, "y": None}
        told = {"reward": {"x": 2, "y": None}, "info": nothing, "done": nothing, "applied": nothing}
        assert raw.ask("get_action", "a", observation=seen, **told)["action"] == {"x": 1, "y": 2}
    assert [(turn.reward, turn.done) for turn in server.steps[1].turns.values()] == [(2, False), (0, False)]


@pytest.mark.skipif(versions.SPACES is not spaces, reason="this Ray uses the old gym, which has no Text")
@pytest.mark.parametrize("binary", [True, False], ids=["MessagePack", "JSON"])
def test_an_image_crosses_beside_text(binary):
    image, task = np.full((224, 224, 3), 7, np.uint8), "pick, " * 1000
    server = Server(ACTIONS, spaces.Tuple([spaces.Box(0, 255, image.shape, np.uint8), spaces.Text(len(task))]))
    with started(server, policy=lambda step: {SOLO: 1}) as raw:
        data = wire.Encoder(binary).encode({"type": "get_action", "episode": "a", "observation": [image, task]})
        raw.socket.send(data, text=not binary)
        assert raw.read()["action"] == 1
    seen_image, seen_task = server.steps[0].turns[SOLO].observation
    assert (seen_image == image).all() and seen_task == task


def test_an_action_names_its_weights():
    server = Server()
    handle = handle_of(server)
    handle.begin()
    with contextlib.closing(server), greeted(server.address) as raw:
        raw.ask("start", "a")
        raw.send("get_action", "a", observation=obs(1))
        handle.answer(handle.take(), [{SOLO: 4}], 17)
        assert raw.read() == {"type": "action", "episode": "a", "action": 4, "weights_version": 17}


@pytest.mark.parametrize(
    ("abort", "words"),
    [
        ({"reason": "by OSError: stalled", "error": "OSError: stalled"}, "by its client: OSError: stalled"),
        ({"reason": "by OSError: stalled"}, "by its client: by OSError: stalled"),
        ({"error": "Überhitzt\x1b[2J\n" + "x" * 10_000}, r"Überhitzt\x1b[2J\nxxx"),
    ],
    ids=["error", "only a reason", "escape codes"],
)
def test_a_clients_abort_has_its_reason_in_the_report_and_the_log(abort, words, caplog):
    server = Server()
    with started(server) as raw:
        raw.ask("abort", "a", **abort)
    [report] = server.reports
    assert words in str(report.error) and len(str(report.error)) < 400
    [line] = [record.getMessage() for record in caplog.records if "was aborted" in record.getMessage()]
    assert words.rpartition(": ")[2] in line and line.isprintable()


@pytest.mark.parametrize("outcome", ["reaped", "evicted", "aborted", "ended"])
def test_an_episode_that_a_client_reaped_or_evicted_is_reported_so(outcome):
    server = Server()
    with started(server) as raw:
        raw.ask("abort", "a", outcome=outcome, reason="after a while")
    assert [report.outcome for report in server.reports] == ["aborted" if outcome == "ended" else outcome]


def test_the_welcome_has_the_servers_timeouts():
    with started(Server(idle_timeout=None, action_timeout=30)) as raw:
        assert (raw.welcome["idle_timeout"], raw.welcome["action_timeout"]) == (None, 30)


def test_a_clients_coming_and_going_is_logged(caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    with answering(Server()) as server:
        with greeted(server.address, name="left\n\x1b[2J"):
            pass
        eventually(lambda: len(caplog.records) == 2)
    assert {record.levelname for record in caplog.records} == {"INFO"}
    came, went = caplog.messages
    assert came.startswith(r"The rig 'left\n\x1b[2J' at 127.0.0.1:") and came.endswith("has connected.")
    assert went.endswith("has gone: the connection was closed.")


def test_no_error_shows_another_clients_episode():
    server = Server(ACTIONS, OBSERVATIONS, max_concurrent=2)
    with started(server) as raw, greeted(server.address) as other:
        other.ask("start", "secret")
        assert "secret" not in raw.ask("start", "b")["message"]
        theirs = server.open_episodes()[1].episode_id
        handle_of(server).abort(None, KeyError(theirs))
        for text in (raw.read()["message"], raw.ask("keep_alive", "a")["message"]):
            assert "aborted by KeyError" in text and "secret" not in text
        assert "KeyError: 'secret'" in other.read()["message"]
        raw.ask("start", "client-9/c")
        assert "of episode 'client-9/c', but" in raw.ask("end", "client-9/c", applied=1)["message"]
        assert "belongs to the connection that started it" in other.ask("keep_alive", "client-9/c")["message"]
