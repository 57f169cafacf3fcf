"""Our extra arguments get past an override that knows nothing of them, on whichever thread it calls ``super()``."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env import TooManyEpisodesError
from safe_external_env.remote.server.remote_driver import RemoteDriver
from testkit.envs import Rig, obs, waiting_steps


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(20)


class Forwarding(Rig):
    def start_episode(self, episode_id=None, training_enabled=True):
        return elsewhere(super().start_episode, episode_id, training_enabled)

    def get_action(self, episode_id, observation):
        return elsewhere(super().get_action, episode_id, observation)

    def end_episode(self, episode_id, observation):
        elsewhere(super().end_episode, episode_id, observation)


def test_timeout_fallback_truncated_and_stop_hold():
    stops = []
    with Forwarding(action_timeout=10) as env:
        with env.episode(stop=lambda: stops.append(1)) as episode:
            assert episode.get_action(obs(0), timeout=0, fallback=3) == 3
            episode.end(obs(1), truncated=True)
        last = waiting_steps(env)[-1]
        assert (last.last, last.terminated, last.episode.options, stops) == (True, False, {}, [1, 1])


def test_the_options_of_a_start_follow_its_id():
    with Forwarding() as env:
        record = RemoteDriver(env).start("a", explore=False, started_at="a client", rig="left")
        assert (record.explore, record.rig) == (False, "left")
        env.pause()
        with pytest.raises(TooManyEpisodesError), env.episode("b", timeout=0):
            pass


def test_with_no_id_to_follow_they_are_refused_and_nothing_stays_open():
    with Forwarding() as env:
        with pytest.raises(TypeError, match="explore cannot reach it"), env.episode(explore=False):
            pass
        assert (env.episode_stats().open, env.episode_stats().aborted) == (0, 1)


def test_they_reach_an_episode_that_the_overrides_know_by_another_id():
    class Prefixing(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            return super().start_episode("own-a")[4:]

        def get_action(self, episode_id, observation):
            return elsewhere(super().get_action, f"own-{episode_id}", observation)

    with Prefixing(action_timeout=10) as env, env.episode() as episode:
        assert (episode.id, episode.get_action(obs(0), timeout=0, fallback=3)) == ("a", 3)
