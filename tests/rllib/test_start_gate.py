"""After an episode that completes a batch, the next start waits through the update, and not its first action."""

import pytest

from safe_external_env import PolicyServer, connect
from safe_external_env.samplers.interface import handle_of
from testkit import samplers
from testkit.clock import Call
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, endless, eventually, obs
from testkit.runners import play_episode, running
from testkit.samplers import needs_runner, rows, sampling


def one_at_a_time(env):
    while True:
        env.end_episode(env.start_episode(), None)  # One with no action leaves no step, and must hold nothing.
        play_episode(env, 3, timeout=0)


def check(env, worker):
    for episodes in (1, 2, 3):
        assert len(rows(worker.sample())) == 3
        eventually(lambda: env.episode_stats().waiting == 1)
        stats = env.episode_stats()
        assert (stats.started, stats.open, stats.rejected) == (2 * episodes, 0, 0)


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_no_episode_is_open_between_two_batches(sampler):
    env = Rig(one_at_a_time, max_concurrent=1)
    with sampling(sampler, env, batch_mode="complete_episodes", rollout_fragment_length=1) as worker:
        check(env, worker)


@needs_runner
@pytest.mark.parametrize("rig", [Rig, MultiRig])
def test_nor_where_the_connectors_serve(rig, monkeypatch):
    monkeypatch.setenv("SAFE_EXTERNAL_ENV_SNAPSHOTS", "0")
    env = rig(one_at_a_time)
    with running(env, batch_mode="complete_episodes") as runner:
        check(env, runner)


@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_one_thread_may_start_an_episode_while_its_others_wait(sampler):
    def in_turn(env):
        episodes = [env.start_episode() for _ in range(3)]
        while True:
            env.get_action(episodes[0], obs(0))
            env.end_episode(episodes.pop(0), obs(1))
            episodes.append(env.start_episode())

    with sampling(sampler, Rig(in_turn), batch_mode="complete_episodes", rollout_fragment_length=1) as worker:
        assert all(rows(worker.sample()) for _ in range(6))


@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_nothing_is_held_while_another_episode_is_open(sampler):
    """Or the other, whose driver waits in the start, would be reaped during a long update."""

    def beside_another(env):
        env.start_episode("other")
        play_episode(env, 3)
        env.start_episode("next")
        env.closing.wait()

    env = Rig(beside_another)
    with sampling(sampler, env, batch_mode="complete_episodes", rollout_fragment_length=1) as worker:
        assert len(rows(worker.sample())) == 3
        eventually(lambda: env.episode_stats().open == 2)


@needs_runner
def test_a_batch_that_needs_only_the_ends_that_are_queued_lets_no_start_through():
    env = Rig()
    with running(env) as runner:
        runner.sample(num_episodes=0)
        episodes = [env.start_episode() for _ in range(2)]
        for episode in episodes:
            env.log_action(episode, obs(0), 1)
            env.end_episode(episode, obs(1))
        assert [len(runner.sample(num_episodes=1)) for _ in episodes] == [1, 1]
        assert handle_of(env).lifecycle.starts_held


@needs_runner
def test_a_batch_of_steps_lifts_the_hold_that_a_batch_of_episodes_left():
    with running(Rig(one_at_a_time)) as runner:
        runner.sample(num_episodes=1)
        assert len(rows(runner.sample(num_timesteps=7))) == 7


@needs_runner
def test_a_server_with_several_clients_fills_every_batch():
    server = PolicyServer(ACTIONS, OBSERVATIONS, port=0)
    with sampling("runner", server) as runner:
        runner.sample(num_episodes=0)
        rigs = [Rig(endless) for _ in range(3)]
        calls = [Call(connect, rig, server.address, inference_mode="remote") for rig in rigs]
        while not all(rig.episode_stats().ended > 3 for rig in rigs):
            assert len(rows(runner.sample(num_episodes=1))) == 5
        for rig, call in zip(rigs, calls):
            rig.close()
            call.result()


@needs_runner
def test_a_realtime_env_is_never_held():
    env = Rig(one_at_a_time, realtime=True)
    with running(env, batch_mode="complete_episodes") as runner:
        runner.sample()
        eventually(lambda: env.episode_stats().ended > 20)
        assert not handle_of(env).lifecycle.starts_held
