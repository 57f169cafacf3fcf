"""What clients see when the server's env closes."""

import threading

import pytest

from safe_external_env import EnvClosedError, PolicyServer, play
from safe_external_env.samplers.interface import handle_of
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs
from testkit.servers import Server, answering

from ..raw import PATIENCE, greeted, last_messages


@pytest.mark.parametrize("dismiss", [False, True])
def test_a_clean_close_is_never_an_error_of_an_episode_or_a_start(dismiss):
    server = Server(max_concurrent=2, on_limit="wait", dismiss_clients=dismiss)
    with answering(server), greeted(server.address) as raw:
        raw.ask("start", "idle"), raw.ask("start", "asking")
        server.sampling.clear()
        raw.send("get_action", "asking", observation=obs(1))
        raw.send("get_action", "asking", observation=obs(2), reward=1)
        raw.send("start", "in line")
        eventually(lambda: server.episode_stats().waiting)
        server.close()
        messages = last_messages(raw)
    assert server.episode_stats().lost_steps == 1
    if dismiss:
        assert [(m["type"], m["dismissed"], m["temporary"]) for m in messages] == [("refused", True, False)]
    else:
        assert messages == []


def test_clients_are_not_dismissed_by_a_server_that_was_cut_short():
    server = Server(dismiss_clients=True)
    with answering(server), greeted(server.address) as raw:
        handle_of(server).supervisor.stop_episodes(EnvClosedError("The process got SIGTERM."))
        assert last_messages(raw) == []


def test_another_envs_close_does_not_reach_the_client_as_its_own():
    class Proxy(Server):
        def get_action(self, episode_id, observation):
            raise EnvClosedError("The env is closed.")

    with answering(Proxy()) as server, greeted(server.address) as raw:
        raw.ask("start", "a")
        assert raw.ask("get_action", "a", observation=obs(1))["error"] == "SafeExternalEnvError"


def test_the_end_that_stops_a_play_is_answered():
    server = PolicyServer(ACTIONS, OBSERVATIONS, port=0)
    server.start()
    playing = threading.Thread(target=play, args=(server, lambda observation: 1), kwargs={"episodes": 1})
    playing.start()
    with greeted(server.address) as raw:
        raw.ask("start", "a"), raw.ask("get_action", "a", observation=obs(1))
        raw.send("end", "a", reward=1)
        assert last_messages(raw) == [{"type": "ok", "episode": "a"}]
    playing.join(PATIENCE)
