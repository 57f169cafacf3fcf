"""The calls that only a server makes."""

import pickle
from types import SimpleNamespace

import pytest

from safe_external_env import EpisodeClosedError, LinkError, TooManyEpisodesError
from safe_external_env.core.capabilities import Capabilities
from safe_external_env.core.turns import SOLO
from safe_external_env.remote.server.remote_driver import RemoteDriver
from testkit.envs import Rig, handle, obs, waiting_steps


def held(env, episode_id):
    return RemoteDriver(env).start(episode_id, started_at="a client", hold_slot=True)


@pytest.mark.parametrize("on_limit", ["wait", "evict"])
def test_a_slot_is_held_until_the_client_is_safe(clock, caplog, on_limit):
    with Rig(max_concurrent=1, on_limit=on_limit, clock=clock) as env:
        first = held(env, "a")
        second = clock.call(env.start_episode, "b")
        if on_limit == "wait":
            env.end_episode("a", None)
        clock.advance(10)
        assert (len(env.reports), second.blocked) == (1, True)
        assert "still running for episode 'a', 10 s after it closed, at its client" in caplog.text
        for _ in range(2):
            RemoteDriver(env).release_slot(first)
        assert second.result() == "b"


def test_a_release_before_the_close_frees_nothing_early_and_holds_nothing_later():
    with Rig(max_concurrent=1) as env:
        RemoteDriver(env).release_slot(held(env, "a"))
        pytest.raises(TooManyEpisodesError, env.start_episode)
        env.end_episode("a", None)
        assert env.start_episode("b", timeout=0) == "b"


def test_an_override_that_raises_after_the_start_leaves_no_episode_and_no_held_slot():
    class Fussy(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            super().start_episode(episode_id, training_enabled)
            if episode_id == "a":
                raise KeyError(episode_id)

    with Fussy(max_concurrent=1) as env:
        pytest.raises(KeyError, held, env, "a")
        assert held(env, "b").episode_id == "b"
        assert env.outcomes == {"a": "aborted"}


@pytest.mark.parametrize(("change", "stored"), [(0, (3, "policy", 8)), (1, (4, "driver", None))])
def test_a_clients_decision_goes_through_an_override_and_is_dropped_if_that_changes_the_step(change, stored):
    class Overriding(Rig):
        def log_action(self, episode_id, observation, action):
            super().log_action(episode_id, list(observation), action + change)

    with Overriding() as env:
        record = held(env, "a")
        handle(env).step_queue.drain_latencies()
        RemoteDriver(env).log_decided("a", obs(0), 3, SimpleNamespace(version=8), latency=0.5)
        [step] = waiting_steps(env)
        assert (step.actions[SOLO], step.chooser, record.weights_version) == stored
        assert (step.decisions is None, list(handle(env).step_queue.drain_latencies()[0])) == (
            (True, []) if change else (False, [0.5])
        )


def test_a_start_that_is_aborted_while_it_waits_asks_to_be_admitted_again(clock):
    class Admitted:
        deadline = None

        def __init__(self, record, timeout):
            admitted.append(record)

        def submit(self, waker):
            return True

    admitted = []
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        handle(env).attach(Capabilities(admit=Admitted))
        env.start_episode("a")
        start = clock.call(env.start_episode, "b")
        handle(env).abort(admitted[1:], LinkError("The connection is lost."))
        env.end_episode("a", None)
        clock.settle()
        assert (start.result(), env.outcomes) == ("b", {"a": "ended"})
        assert [record.opened_at is not None for record in admitted] == [True, False, True]


def test_an_episode_that_lost_its_connection_raises_a_connection_error_that_carries_its_data(clock):
    with Rig(clock=clock) as env:
        record = held(env, "a")
        waiting = clock.call(env.get_action, "a", obs(0))
        handle(env).abort([record], LinkError("The connection is lost."))
        for call in (waiting.result, lambda: env.log_returns("a", 1)):
            error = pickle.loads(pickle.dumps(pytest.raises(EpisodeClosedError, call).value))
            assert isinstance(error, ConnectionError) and ".." not in str(error)
            assert (error.episode_id, error.outcome) == ("a", "aborted") and "connection is lost" in error.reason
        env.end_episode(env.start_episode("b"), None)
        assert not isinstance(pytest.raises(EpisodeClosedError, env.log_returns, "b", 1).value, ConnectionError)
