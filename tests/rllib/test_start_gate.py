"""After an episode that completes a batch, the next start waits through the update, and not its first action."""

import pytest

from safe_external_env.samplers.interface import handle_of
from testkit import samplers
from testkit.envs import MultiRig, Rig, eventually, obs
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
def test_nor_with_several_agents():
    env = MultiRig(one_at_a_time)
    with running(env, batch_mode="complete_episodes") as runner:
        check(env, runner)


@needs_runner
@pytest.mark.slow
def test_nor_with_a_snapshot(monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.delenv("SAFE_EXTERNAL_ENV_SNAPSHOTS")
    env = Rig(one_at_a_time)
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


@needs_runner
def test_a_realtime_env_is_never_held():
    env = Rig(one_at_a_time, realtime=True)
    with running(env, batch_mode="complete_episodes") as runner:
        runner.sample()
        eventually(lambda: env.episode_stats().ended > 20)
        assert not handle_of(env).lifecycle.starts_held
