"""Sampler 2, and on it a regression test for each of upstream's faults that conformance does not cover."""

import gc
import itertools
import re
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from safe_external_env import DriverStoppedError, EpisodeClosedError, UnsupportedError
from safe_external_env.core import history
from safe_external_env.rllib.old_stack import base_env
from safe_external_env.rllib.versions import HAS_TRUNCATION
from testkit import samplers
from testkit.clock import Call
from testkit.crowds import sixteen_threads
from testkit.envs import MultiRig, Rig, endless, eventually, obs
from testkit.samplers import rows, sampling

SOLO = "agent0"
each_sampler = pytest.mark.parametrize("sampler", samplers.BASE_ENVS)


def log_episode(env, number):
    with env.episode() as episode:
        episode.log_action(obs(number), 1)
        episode.end(obs(number))


def test_the_end_of_one_episode_and_the_start_of_the_next_share_a_poll_under_a_limit_of_one():
    with Rig(max_concurrent=1) as env:
        for number in range(4):
            log_episode(env, number)
        adapter = env.to_base_env()
        polls = [{env_id: seen[SOLO][0] for env_id, seen in adapter.poll()[0].items()} for _ in range(5)]
    assert polls == [{0: 0}, {0: 0, 1: 1}, {1: 1, 0: 2}, {0: 2, 1: 3}, {1: 3}]


def test_a_poll_holds_all_that_waits_and_each_action_finds_its_caller():
    with Rig() as env:
        env.start_episode("idle")
        calls = [Call(env.get_action, env.start_episode(), obs(number)) for number in range(5)]
        eventually(lambda: env.episode_stats().unread_steps == 5)
        adapter = env.to_base_env()
        poll = adapter.poll()
        assert len(poll) == (6 if HAS_TRUNCATION else 5)
        adapter.send_actions({env_id: {SOLO: int(seen[SOLO][0])} for env_id, seen in poll[0].items()})
        assert [call.result() for call in calls] == [0, 1, 2, 3, 4]


def test_idle_episodes_add_no_work_to_a_step():
    def lines_run(idle):
        count = Counter()

        def trace(frame, event, argument):
            count[event] += 1
            return trace

        with Rig() as env:
            adapter, active = env.to_base_env(), env.start_episode()
            for _ in range(idle):
                env.start_episode()
            for tracer in (None, trace):
                sys.settrace(tracer)
                env.log_action(active, obs(0), 1)
                env.log_returns(active, 1)
                adapter.send_actions({env_id: {SOLO: 0} for env_id in adapter.poll()[0]})
                sys.settrace(None)
        return count["line"]

    assert lines_run(1000) == lines_run(0) > 0


@each_sampler
def test_finished_episodes_leave_nothing_in_the_worker(sampler, monkeypatch):
    monkeypatch.setattr(history, "MAX_REMEMBERED_IDS", 10)
    env = Rig(lambda env: endless(env, 1))
    env.on_episode_closed = lambda report: None

    def held_after(batches):
        for _ in range(batches):
            worker.sample()
            worker.get_metrics()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with sampling(sampler, env, rollout_fragment_length=20, batch_mode="complete_episodes") as worker:
        held_after(2)
        tracemalloc.start()
        try:
            before, after = held_after(3), held_after(15)
        finally:
            tracemalloc.stop()
    assert (after - before) / 300 < 500  # Upstream keeps 3,200 bytes for each.


@each_sampler
def test_a_reaped_episodes_steps_reach_a_batch(sampler):
    def script(env):
        env.log_action(env.start_episode("abandoned"), obs(7), 1)
        env.log_returns("abandoned", 3)
        env.closing.wait()

    env = Rig(script, idle_timeout=0.5)
    with sampling(sampler, env, rollout_fragment_length=1, batch_mode="complete_episodes") as worker:
        [row] = rows(worker.sample())
    assert row[:6] == (obs(7), 1, 3, obs(7), False, True)


@each_sampler
def test_a_driver_that_raises_does_not_hang_the_worker(sampler):
    env = Rig(lambda env: 1 / 0)
    with sampling(sampler, env) as worker, pytest.raises(DriverStoppedError, match="ZeroDivisionError"):
        worker.sample()


@each_sampler
def test_the_callers_info_is_not_written_to(sampler):
    info = {"k": 1}

    def script(env):
        with env.episode(training_enabled=False) as episode:
            episode.get_action(obs(0))
            episode.log_returns(1, info)
            episode.end(obs(1), truncated=True)
        endless(env)

    with sampling(sampler, Rig(script), rollout_fragment_length=8) as worker:
        worker.sample()
    assert info == {"k": 1}


@each_sampler
@pytest.mark.parametrize("multi", [False, True])
def test_an_endless_untrained_episode_does_not_grow_in_the_sampler(sampler, multi, monkeypatch):
    from ray.rllib.algorithms.callbacks import DefaultCallbacks

    monkeypatch.setattr(base_env, "MAX_UNTRAINED_STEPS", 10)
    lengths = []

    class Watch(DefaultCallbacks):
        def on_episode_step(self, *, episode, **kwargs):
            lengths.append(episode.length)

    def script(env):
        live = env.start_episode(training_enabled=False)
        for t in range(100):
            env.get_action(live, {t % 3: obs(-1)} if multi else obs(-1))
        with env.episode() as episode:
            episode.get_action({0: obs(5)} if multi else obs(5))
            episode.end(None)
        env.closing.wait()

    env = (MultiRig if multi else Rig)(script)
    settings = {"rollout_fragment_length": 1, "batch_mode": "complete_episodes", "callbacks_class": Watch}
    with sampling(sampler, env, policies={"p"} if multi else None, **settings) as worker:
        trained = []
        while not trained:
            trained = rows(worker.sample())
        assert env.episode_stats().open == 1
    assert [row.observation for row in trained] == [obs(5)]
    assert max(lengths) <= 11


@each_sampler
@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_a_long_episode_is_shown_as_a_series_and_loses_no_step(sampler, mode, monkeypatch):
    from ray.rllib.algorithms.callbacks import DefaultCallbacks

    monkeypatch.setattr(base_env, "MAX_FINISHED_AGENTS", 5)
    known, expected = [], []

    class Watch(DefaultCallbacks):
        def on_episode_step(self, *, episode, **kwargs):
            known.append(len(episode.get_agents()))

    def script(env):
        """Agent 0 stays, and moves now and then. Each of the others moves once."""
        for repeat in itertools.count():  # The repeats push the first one's rows out of half-full fragments.
            with env.episode() as episode:
                for t in range(1, 100):
                    agent = t if t % 8 else 0
                    action = episode.get_action({agent: obs(-1 if repeat else t)})[agent]
                    expected.extend([] if repeat else [(obs(t), action, t)])
                    episode.log_returns({agent: t}, None, {agent: agent != 0})
                episode.end({})

    settings = {"rollout_fragment_length": 7, "batch_mode": mode, "callbacks_class": Watch}
    with sampling(sampler, MultiRig(script), policies={"p"}, **settings) as worker:
        trained = []
        while len(trained) < 250:
            trained += rows(worker.sample())
    assert sorted(row[:3] for row in trained if row.observation != obs(-1)) == expected
    assert max(known) <= 8


@each_sampler
def test_agents_that_move_only_once_are_trained_on(sampler):
    def script(env):
        with env.episode() as episode:
            for agent in itertools.count():
                episode.get_action({agent: obs(agent)})
                episode.log_returns({agent: agent}, None, {agent: True})

    with sampling(sampler, MultiRig(script), policies={"p"}, rollout_fragment_length=50) as worker:
        trained = rows(worker.sample()) + rows(worker.sample())
    assert len(trained) > 50
    assert all(row.terminated and row.reward == row.observation[0] for row in trained)


def test_an_action_that_came_after_its_episode_closed_is_marked():
    with Rig() as env:
        call, adapter = Call(env.get_action, env.start_episode("a"), obs(0)), env.to_base_env()
        adapter.poll()
        env.end_episode("a", None)
        adapter.send_actions({0: {SOLO: 1}})
        pytest.raises(EpisodeClosedError, call.result)
        assert adapter.poll()[-2][0][SOLO]["action_applied"] is False


@pytest.mark.parametrize(
    ("habit", "warns"), [("ends none", True), ("ends half", True), ("ends all", False), ("keeps all going", False)]
)
def test_a_driver_that_walks_away_from_its_episodes_is_named_within_a_minute(habit, warns, clock, caplog):
    with Rig(clock=clock, idle_timeout=None) as env:
        adapter, ids = env.to_base_env(), []
        env.start_episode()  # With none open, a start would wait for a poll, which is this same thread's to make.
        for number in range(20):
            ids.append(env.start_episode())
            for episode_id in ids if habit == "keeps all going" else ids[-1:] * 3:
                env.log_action(episode_id, obs(0), 1)
                adapter.send_actions({env_id: {SOLO: 0} for env_id in adapter.poll()[0]})
            if habit == "ends all" or (habit == "ends half" and number % 2):
                env.end_episode(ids[-1], None)
            clock._now += 3
    assert bool(re.search(r"started at \S+test_base_env.py:\d+.*end_episode.*idle_timeout", caplog.text)) == warns


@each_sampler
def test_an_error_that_ends_rllibs_sampler_for_good_closes_the_env(sampler, caplog):
    from ray.rllib.algorithms.callbacks import DefaultCallbacks

    class Interrupt(DefaultCallbacks):
        def on_episode_step(self, **kwargs):
            raise KeyboardInterrupt

    env = Rig(endless)
    with sampling(sampler, env, callbacks_class=Interrupt) as worker:
        pytest.raises(KeyboardInterrupt, worker.sample)
        pytest.raises(StopIteration, worker.sample)
        eventually(lambda: not env.is_alive(), patience=10)
        assert list(env.outcomes.values()) == ["aborted"]
        assert "Build the algorithm again" in caplog.text


def test_sixteen_threads_lose_no_step_reward_or_ending():
    sixteen_threads(episodes=100)


def test_an_overshoot_is_clipped():
    with Rig() as env:
        env.log_action(env.start_episode(), [2e6, 0, -2e6], 1)
        assert np.array_equal(env.to_base_env().poll()[0][0][SOLO], [1e6, 0, -1e6])


def test_refusals():
    with pytest.raises(UnsupportedError, match="let the library's runner serve"):
        Rig(realtime=True).to_base_env()
    with pytest.raises(ValueError, match="num_envs_per_worker"):
        Rig().to_base_env(num_envs=2)
