"""When a ``PolicyClient`` closes, and what programs that were written for RLlib's client expect of it."""

import asyncio
import gc
import os
import threading
import time

import pytest

from safe_external_env import EnvClosedError, PolicyClient
from testkit.envs import eventually, obs
from testkit.servers import PATIENCE, Server, answering

from ..child import Child


@pytest.fixture
def server():
    with answering(Server(idle_timeout=None)) as server:  # So it starts no thread of its own for the reaper.
        yield server


def test_a_client_lives_for_as_long_as_a_thread_that_outlives_the_main_one(server):
    with Child("worker_after_main", server.address) as client:
        assert client.hear() == {"actions": [0, 1, 2, 3, 4]}
        assert client.hear()["hook"] == "aborted"
        assert client.process.wait(PATIENCE) == 0


def test_a_client_that_nobody_holds_closes_and_delivers_its_steps(server):
    def game():
        client = PolicyClient(server.address, "remote", on_episode_closed=reports.append)
        client.get_action(client.start_episode(), obs(1))

    before, reports = set(threading.enumerate()), []
    for _ in range(5):
        game()
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before and len(server.reports) == 5)
    assert [report.outcome for report in reports] == ["aborted"] * 5
    assert not any(isinstance(report.error, ConnectionError) for report in server.reports)


def test_a_with_block_holds_its_client(server):
    with PolicyClient(server.address, "remote").episode() as episode:
        gc.collect()
        assert [episode.get_action(obs(t)) for t in range(5)] == list(range(5))
        episode.end(None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("connected", [False, True])
def test_a_forked_child_is_refused_and_leaves_the_parents_connection_whole(port, connected):
    with Child("forks", f"127.0.0.1:{port}", connected) as client:
        errors = None if connected else client.hear()
        with answering(Server(port=port)):
            errors = errors or client.hear()
            assert list(errors.values()) == ["UnsupportedError"] * 5, errors
            assert [client.hear(), client.hear()] == [{"status": 0}, {"action": 7}]


@pytest.mark.parametrize("kind", ["async def", "lambda"])
def test_close_on_the_loop_of_an_async_hook_lets_the_hook_run_at_once(server, kind):
    async def main():
        stopped = asyncio.Event()

        async def stop(report):
            stopped.set()

        hook = stop if kind == "async def" else lambda report: stop(report)
        client = PolicyClient(server.address, "remote", on_episode_closed=hook)
        async with client.episode() as episode:
            await episode.get_action(obs(1))
            await episode.log_returns(5)
            began = time.monotonic()
            client.close()
            await stopped.wait()
            assert time.monotonic() - began < 5  # A close that blocked the loop would give up only after 10 s.
        pytest.raises(EnvClosedError, client.start_episode)

    asyncio.run(main())
    eventually(lambda: server.reports)
    assert server.reports[0].total_reward == 5


def test_the_attributes_of_rllibs_client_can_be_read(server):
    session = object()
    with PolicyClient(server.address, "local", False, session) as client:
        assert (client.local, client.update_interval, client.session) == (True, False, session)
        pytest.raises(AttributeError, getattr, client, "env").match(r"connect\(env, address\)")
        pytest.raises(AttributeError, getattr, client, "rollout_worker").match("update_policy_weights")
    with PolicyClient(server.address, "remote") as client:
        assert (client.local, client.update_interval, client.session) == (False, 10, None)


def test_a_subclass_may_own_those_names(server):
    class Game(PolicyClient):
        session = property(lambda self: "read-only")

        def __init__(self):
            self.local = self.env = "before"
            super().__init__(server.address, "remote")
            self.update_interval = self.rollout_worker = self.name = self.record = "after"

    with Game() as game:
        assert game.get_action(game.start_episode(), obs(3)) == 3
        assert (game.local, game.env, game.session) == ("before", "before", "read-only")
        assert game.update_interval == game.rollout_worker == "after"
