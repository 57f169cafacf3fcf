"""realtime=True. Here the test is the driver, and stands for the learner by not calling sample()."""

import contextlib
import gc
import threading

import pytest

from safe_external_env import DriverStoppedError
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, endless, eventually, obs
from testkit.samplers import configure, needs_runner, rows, sampling

pytestmark = needs_runner

if HAS_RUNNER:
    from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer


@contextlib.contextmanager
def started(rig=Rig, config=None, **settings):
    env = rig(realtime=True)
    with sampling("runner", env, config, train_batch_size=40, **settings) as runner:
        assert runner.sample(**{"num_episodes" if "batch_mode" in settings else "num_timesteps": 0}) == []
        yield env, runner


def drive(env, episode_id, times):
    for t in times:
        env.get_action(episode_id, obs(t))


def dropped(runner):
    return runner.get_metrics()["external_env"]["steps_dropped"].peek()


def test_actions_flow_between_samples_and_their_steps_go_into_the_next():
    with started() as (env, runner):
        drive(env, env.start_episode(), range(31))
        assert [row.observation[0] for row in rows(runner.sample(num_timesteps=5))] == list(range(30))
        assert dropped(runner) == 0


def test_overflow_drops_the_oldest_and_counts_them_and_a_replay_buffer_takes_the_gap():
    buffer = EpisodeReplayBuffer(1000)
    with started() as (env, runner):
        drive(env, env.start_episode("a"), range(6))
        buffer.add(runner.sample(num_timesteps=1))
        drive(env, "a", range(6, 201))
        chunks = runner.sample(num_timesteps=1)
        times = [row.observation[0] for row in rows(chunks)]
        assert 30 <= len(times) <= 40
        assert times == list(range(200 - len(times), 200))
        assert dropped(runner) == 195 - len(times)
        buffer.add(chunks)
        drive(env, "a", range(201, 204))
        buffer.add(runner.sample(num_timesteps=1))
    assert sorted(len(episode) for episode in buffer.episodes) == [5, len(times) + 3]


def test_with_whole_episodes_overflow_drops_whole_episodes():
    with started(batch_mode="complete_episodes") as (env, runner):
        for number in range(5):
            drive(env, env.start_episode(str(number)), [number] * 15)
            env.end_episode(str(number), obs(number))
        drive(env, env.start_episode(), [9, 9])
        assert [(len(e), e.get_observations(0)[0]) for e in runner.sample(num_episodes=2)] == [(15, 3), (15, 4)]
        assert dropped(runner) == 45


def test_multi_agent_overflow():
    with started(MultiRig, policies={"p"}) as (env, runner):
        env.start_episode("a")
        for t in range(200):
            env.get_action("a", {t % 2: obs(t)})
        times = sorted(row.observation[0] for row in rows(runner.sample(num_timesteps=1)))
        assert 30 <= len(times) <= 40
        assert times == list(range(198 - len(times), 198))


@pytest.mark.usefixtures("without_snapshots")
def test_inference_never_sees_half_loaded_weights(monkeypatch):
    with started() as (env, runner):
        loading, finish, events = threading.Event(), threading.Event(), []
        load, forward = runner.module.set_state, runner.module._forward_exploration

        def slow_load(state):
            loading.set()
            finish.wait(20)
            load(state)
            events.append("loaded")

        monkeypatch.setattr(runner.module, "set_state", slow_load)
        monkeypatch.setattr(
            runner.module, "_forward_exploration", lambda *a, **k: (events.append("forward"), forward(*a, **k))[1]
        )
        update = Call(runner.set_state, state={"rl_module": runner.module.get_state(), "weights_seq_no": 1})
        loading.wait(20)
        action = Call(env.get_action, env.start_episode(), obs(0))
        eventually(lambda: env.episode_stats().unread_steps)
        action.join(0.1)  # Time for a server that ignored the lock to show it.
        finish.set()
        update.result(), action.result()
        assert events == ["loaded", "forward"]


def test_packing_a_batch_does_not_hold_up_an_action(monkeypatch):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    with started() as (env, runner):
        drive(env, env.start_episode("a"), range(3))
        pack, answered = SingleAgentEpisode.to_numpy, []

        def pack_after_an_action(episode):
            answered.append(Call(env.get_action, "a", obs(3)).result())
            return pack(episode)

        monkeypatch.setattr(SingleAgentEpisode, "to_numpy", pack_after_an_action)
        assert len(rows(runner.sample(num_timesteps=1))) == 2
        assert len(answered) == 1


def test_evaluation_counts_only_episodes_that_the_new_weights_played_throughout():
    config = configure("runner", in_evaluation=True)
    with started(config=config, batch_mode="complete_episodes") as (env, runner):
        for name, reward in (("before", 1), ("across", 2), ("after", 3)):
            drive(env, env.start_episode(name), range(2))
            if name == "across":
                runner.set_state(state={"rl_module": runner.module.get_state()})
            env.log_returns(name, reward)
            env.end_episode(name, obs(2))
        assert [episode.get_return() for episode in runner.sample(num_episodes=1)] == [3]
        assert runner.get_metrics()["episode_return_mean"].peek() == 3


def test_a_stopped_driver_is_reported_after_its_steps():
    env = Rig(lambda env: drive(env, env.start_episode(), range(4)), realtime=True)
    with sampling("runner", env) as runner:
        assert len(rows(runner.sample())) == 3
        for _ in range(2):
            pytest.raises(DriverStoppedError, runner.sample)


def test_objects_stay_frozen_until_the_last_env_closes_though_no_runner_is_stopped():
    with started() as (first, _), started() as (second, _):
        first.close()
        assert gc.get_freeze_count() > 0
        second.close()
        assert gc.get_freeze_count() == 0


def test_stopping_the_runner_undoes_the_freeze():
    with started() as (_, runner):
        assert gc.get_freeze_count() > 0
        runner.stop()
        assert gc.get_freeze_count() == 0


def test_a_driver_that_outruns_sample_does_not_make_it_miss_its_batch():
    env = Rig(endless, realtime=True)
    with sampling("runner", env, train_batch_size=8, sample_timeout_s=None) as runner:
        assert all(len(rows(runner.sample())) >= 8 for _ in range(200))
