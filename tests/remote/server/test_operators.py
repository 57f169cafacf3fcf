"""Status, pause and resume, as docs/protocol.md describes them."""

import contextlib
import json
import logging
import time

import pytest
from websockets.exceptions import ConnectionClosed

from safe_external_env.core.capabilities import Capabilities
from safe_external_env.remote.server import rigs, server_socket
from safe_external_env.samplers.interface import handle_of
from testkit.envs import eventually, obs
from testkit.servers import Server, answering

from ..raw import connected, greeted

TOKENS = {"token": "for clients", "operator_token": "for operators", "ssl": False}


@contextlib.contextmanager
def operated(capabilities=None, **options):
    with (
        answering(Server(**options), capabilities=capabilities) as server,
        greeted(server.address, operator=True, token=options.get("operator_token")) as operator,
    ):
        yield server, operator


def rigs_of(operator):
    return {rig["name"]: rig for rig in operator.ask("status")["rigs"]}


@pytest.mark.parametrize("request_type", ["status", "pause", "resume"])
@pytest.mark.parametrize("has_operator_token", [True, False])
def test_only_the_operators_token_will_do(request_type, has_operator_token):
    with answering(Server(**TOKENS) if has_operator_token else Server(token="for clients", ssl=False)) as server:
        if request_type == "resume":
            server.pause()
        hellos = [{"operator": True, "token": token} for token in ("for clients", "wrong", None)]
        for hello in [*hellos, {"token": "for clients"}]:
            with connected(server.address) as raw:
                raw.socket.send(json.dumps([{"type": "hello", "version": 1, **hello}, {"type": request_type}]))
                if "operator" not in hello:
                    assert raw.read()["type"] == "welcome"
                assert "operator" in raw.refusal()
                pytest.raises(ConnectionClosed, raw.read)
        assert server.episode_stats().paused == (request_type == "resume")


def test_an_operators_token_gives_no_right_to_step():
    with operated(**TOKENS) as (server, operator):
        assert operator.welcome == {"type": "welcome", "version": 1, "link_timeout": 60, "operator": True}
        with connected(server.address) as raw:
            raw.send("hello", version=1, token="for operators")
            assert "token is wrong" in raw.refusal()
        operator.send("start", "a")
        assert "An operator has no request 'start'" in operator.refusal()
        assert server.episode_stats().started == 0


def test_an_operators_token_holds_on_a_server_that_is_open_to_clients():
    with operated(operator_token="for operators") as (server, _), connected(server.address) as raw:
        raw.send("hello", version=1, operator=True)
        assert "operator's token is wrong" in raw.refusal()


def test_the_two_tokens_must_differ():
    pytest.raises(ValueError, Server, token="x", operator_token="x").match("same as token")
    pytest.raises(ValueError, Server, operator_token="").match("operator_token must be")


def test_a_full_server_still_takes_an_operator(monkeypatch):
    monkeypatch.setattr(server_socket, "MAX_CLIENTS", 1)
    monkeypatch.setattr(server_socket, "MAX_OPERATORS", 1)
    with (
        answering(Server()) as server,
        greeted(server.address),
        greeted(server.address, operator=True),
        connected(server.address) as raw,
    ):
        raw.send("hello", version=1, operator=True)
        assert "operators, and takes no more" in raw.refusal()


def test_status_follows_a_rig_through_an_update_its_death_and_its_return():
    with operated(max_concurrent=5) as (server, operator), greeted(server.address, name="idle", inference_mode="local"):
        with greeted(server.address, name="left", client="id") as left:
            left.ask("start", "a")
            left.ask("get_action", "a", observation=obs(1), latency=0.5)
            left.ask("get_action", "a", observation=obs(1), reward=1, applied=0, late=True, latency=0.1)
            server.sampling.clear()
            left.send("get_action", "a", observation=obs(1), reward=1, latency=0.2)
            left.send("end", "a", reward=1)
            left.ask("keep_alive", "a round trip")
            status = operator.ask("status")
            idle, rig = status.pop("rigs")
            assert status.pop("uptime") > 0 and rig.pop("since_last_step") >= 0 and rig.pop("steps_per_second") > 0
            counts = status.pop("counts")
            assert (counts["open"], counts["late_actions"]) == (1, 1)
            assert status == {
                "type": "status",
                "trains": True,
                "weights_version": None,
                "weights_age": None,
                "max_concurrent": 5,
                "paused": False,
                "pause_reason": None,
                "paused_rigs": [],
            }
            assert rig == {
                "name": "left",
                "address": "{}:{}".format(*left.socket.local_address),
                "connected": True,
                "clients": 1,
                "gone": None,
                "paused": False,
                "pauses": [],
                "mode": "remote",
                "open_episodes": 1,
                "steps": 3,
                "late_steps": 1,
                "lost_steps": 0,
                "latency": {"median": 0.2, "max": 0.5},
                "weights_version": None,
                "last_abort": None,
            }
            assert (idle["mode"], idle["since_last_step"], idle["latency"]) == ("local", None, None)
        eventually(lambda: rigs_of(operator)["left"]["last_abort"])
        rig = rigs_of(operator)["left"]
        assert (rig["connected"], rig["open_episodes"], rig["lost_steps"]) == (False, 0, 1)
        assert rig["gone"]["reason"] == "the connection was closed" and "is lost" in rig["last_abort"]["reason"]
        assert rig["last_abort"]["time"] == pytest.approx(time.time(), abs=60)
        with greeted(server.address, name="left", client="id", steps=5, settled=1):
            rig = rigs_of(operator)["left"]
            assert (rig["connected"], rig["gone"], rig["steps"], rig["lost_steps"]) == (True, None, 3, 3)
            assert rig["lost_steps"] == server.episode_stats().lost_steps


def test_status_has_the_version_and_the_wait_of_a_client_that_tells_neither():
    server = Server()
    handle = handle_of(server)
    handle.attach(Capabilities(trains=False))
    handle.begin()
    with contextlib.closing(server), greeted(server.address) as raw, greeted(server.address, operator=True) as operator:
        raw.ask("start", "a")
        raw.send("get_action", "a", observation=obs(1))
        steps = handle.take()
        handle.answer(steps, [dict.fromkeys(steps[0].turns, 1)], 17)
        raw.read()
        status = operator.ask("status")
    [rig] = status["rigs"]
    assert (status["trains"], status["weights_version"], rig["weights_version"]) == (False, 17, 17)
    assert rig["name"] == "unnamed-1" and rig["latency"]["max"] > 0


def test_the_rate_is_of_the_last_ten_seconds():
    class Clock:
        time = 0

        def now(self):
            return self.time

    clock = Clock()
    rig, rates = rigs.Rig("left", True, clock), []
    for seconds, per_second in [(2, 64), (30, 64), (30, 8), (11, 0)]:
        for _ in range(seconds):
            for _ in range(per_second):
                rig.stepped()
                clock.time += 1 / per_second
            clock.time += per_second == 0
        rates.append(rig.status(None)["steps_per_second"])
    assert rates == [64, 64, 8, 0]


def test_rigs_that_have_gone_are_bounded_and_unnamed_ones_push_out_no_named(monkeypatch):
    monkeypatch.setattr(rigs, "MAX_GONE_RIGS", 2)
    monkeypatch.setattr(rigs, "MAX_GONE_UNNAMED_RIGS", 1)
    with operated() as (server, operator), greeted(server.address, name="stays"):
        for name in ["stays", "a", "b", "a", "c", None, None]:
            with greeted(server.address, name=name):
                pass
            eventually(lambda: sum(rig["connected"] for rig in rigs_of(operator).values()) == 1)
        assert list(rigs_of(operator)) == ["a", "c", "stays", "unnamed-8"]


@pytest.mark.parametrize("hello", [{"name": "left"}, {"client": "id"}], ids=["named", "unnamed"])
@pytest.mark.parametrize("by", ["operator", "method"])
def test_one_rig_is_paused_across_its_connections_while_another_goes_on(hello, by):
    name = hello.get("name", "unnamed-2")
    with operated() as (server, operator), greeted(server.address, name="right") as right:
        right.ask("start", "a")
        with greeted(server.address, **hello) as left:
            left.ask("start", "a")
            if by == "operator":
                assert operator.ask("pause", rig=name, abort=True) == {"type": "ok", "paused": True, "open_episodes": 0}
            else:
                server.pause(rig=name, abort=True)
            assert left.read()["message"] == "The server closed the episode: it was aborted because of a pause."
        assert right.ask("get_action", "a", observation=obs(3))["action"] == 3
        assert right.ask("start", "b")["type"] == "ok"
        with greeted(server.address, **hello) as left:
            refusal = left.ask("start", "b", timeout=0)
            assert refusal["error"] == "TooManyEpisodesError" and "paused" in refusal["message"]
            left.send("start", "c")
            eventually(lambda: server.episode_stats().waiting == 1)
            status = operator.ask("status")
            assert (status["paused"], status["paused_rigs"]) == (False, [name])
            assert {rig["name"]: rig["paused"] for rig in status["rigs"]} == {name: True, "right": False}
            if by == "operator":
                assert operator.ask("resume", rig=name)["paused"] is False
            else:
                server.resume(name)
            assert left.read() == {"type": "ok", "episode": "c"}


def test_a_pause_of_all_lets_open_episodes_finish_and_holds_later_clients():
    with operated(max_concurrent=9) as (server, operator), greeted(server.address) as early:
        early.ask("start", "a")
        assert operator.ask("pause", rig=None, abort=None) == {"type": "ok", "paused": True, "open_episodes": 1}
        assert early.ask("get_action", "a", observation=obs(3))["action"] == 3
        with greeted(server.address) as late:
            assert "paused" in late.ask("start", "a", timeout=0)["message"]
            late.send("start", "b")
            eventually(lambda: server.episode_stats().waiting == 1)
            assert all(rig["paused"] for rig in rigs_of(operator).values())
            operator.ask("resume")
            assert late.read() == {"type": "ok", "episode": "b"}


def test_a_subclass_that_has_its_own_pause_and_resume_is_still_paused_by_an_operator():
    own = {"pause": 0.5, "paused": "its own", "resume": "from.ckpt", "record": [], "name": "game"}

    class Game(Server):
        def __init__(self):
            super().__init__()
            for name, value in own.items():
                setattr(self, name, value)

    with (
        answering(Game()) as server,
        greeted(server.address, operator=True) as operator,
        greeted(server.address) as raw,
    ):
        assert raw.ask("start", "a", timeout=0)["type"] == "ok"
        assert operator.ask("pause", abort=True) == {"type": "ok", "paused": True, "open_episodes": 0}
        assert raw.read()["outcome"] == "aborted"
        assert "paused" in raw.ask("start", "b", timeout=0)["message"]
        assert operator.ask("resume")["paused"] is False
        assert raw.ask("start", "c", timeout=0)["type"] == "ok"
    assert {name: getattr(server, name) for name in own} == own


def test_a_mistyped_name_does_not_pass_for_a_pause(caplog):
    with operated() as (server, operator), greeted(server.address, name="left"):
        reply = operator.ask("pause", rig="lefft")
        assert reply["type"] == "error" and "No rig named 'lefft' is known. The rigs are 'left'." in reply["message"]
        assert operator.ask("pause", rig=7)["type"] == operator.ask("pause", abort="yes")["type"] == "error"
        status = operator.ask("status")
        assert (status["paused"], status["paused_rigs"]) == (False, [])
        server.pause(rig="to come")
        assert [record.levelno for record in caplog.records if "'to come'" in record.message] == [logging.WARNING]
        assert operator.ask("resume", rig="to come")["type"] == "ok"
