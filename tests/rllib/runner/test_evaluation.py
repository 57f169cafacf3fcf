"""Sampling without exploration, and RLlib's own evaluation, on a driver that the runner cannot reset."""

import time

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, eventually, obs
from testkit.runners import agents, built_on, column, config_for, for_agents, play_episode, report, running
from testkit.samplers import built, configure, rows

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

both_rigs = pytest.mark.parametrize("rig", [Rig, MultiRig])
BOX = spaces.Box(-1, 1, (2,))


def episodes_of(steps, **options):
    def script(env):
        while True:
            play_episode(env, steps, **options)

    return script


@both_rigs
def test_explore_can_be_switched_and_whole_episodes_are_played_in_the_mode_asked_for(rig):
    with running(rig(episodes_of(20), actions=BOX)) as runner:
        for _ in range(2):
            for explore in (True, False, True):
                chunks = runner.sample(num_timesteps=3, explore=explore)
                assert column(chunks, "action_logp").shape == (3,)
            [own] = agents(runner.sample(num_episodes=1, explore=False))
            assert np.array_equal(own.get_actions(), column([own], "action_dist_inputs")[:, :2])
            assert (len(own), own.is_done) == (20, True)
        assert report(runner)["external_env"]["steps_dropped"] == 2 * (20 - 9)


@both_rigs
def test_a_module_may_give_other_columns_when_it_explores(rig):
    class Moody(TorchRLModule):
        def _forward(self, batch, **kwargs):
            return {"actions": batch["obs"][:, 1].long()}

        def _forward_exploration(self, batch, **kwargs):
            return {**self._forward(batch), "bonus": batch["obs"][:, 0]}

    env, buffer = rig(episodes_of(100)), EpisodeReplayBuffer(100)
    with running(env, config_for(env).rl_module(rl_module_spec=RLModuleSpec(module_class=Moody))) as runner:
        samples = [runner.sample(num_timesteps=3, explore=explore) for explore in (True, False, True)]
    assert ["bonus" in own.extra_model_outputs for chunks in samples for own in agents(chunks)] == [True, False, True]
    assert column(samples[2], "bonus").tolist() == [6, 7, 8]
    buffer.add([own for chunks in samples for own in agents(chunks)])
    assert buffer.get_num_timesteps() == 9


@both_rigs
@pytest.mark.parametrize("unit", ["episodes", "timesteps"])
@pytest.mark.parametrize("own_runner", [False, True])
@pytest.mark.usefixtures("ray_cluster")
def test_evaluation_counts_episodes_that_are_not_for_training(rig, unit, own_runner):
    env = rig(episodes_of(2, training_enabled=False))
    config = config_for(env, in_evaluation=own_runner, evaluation_duration=4, evaluation_duration_unit=unit)
    if own_runner:
        with running(env, config, worker_index=0) as runner:
            assert len(rows(Call(runner.sample, **{f"num_{unit}": 4}).result())) == (8 if unit == "episodes" else 4)
            metrics = report(runner)
    else:
        with built_on(env, config) as algorithm:
            metrics = algorithm.evaluate()["env_runners"]
    assert (metrics["num_env_steps_sampled"], metrics["num_episodes"]) == ((8, 4) if unit == "episodes" else (4, 2))
    assert metrics["episode_return_mean"] == 2


@pytest.mark.parametrize("unit", ["episodes", "timesteps"])
def test_a_sample_as_long_as_an_evaluation_is_not_taken_for_one(unit):
    def script(env):
        while True:
            play_episode(env, 1, reward=1)
            play_episode(env, 1, reward=-1, training_enabled=False)

    with running(Rig(script), worker_index=0, evaluation_duration=10, evaluation_duration_unit=unit) as runner:
        assert [row.reward for row in rows(runner.sample(**{f"num_{unit}": 10}))] == [1] * 10


@both_rigs
@pytest.mark.usefixtures("ray_cluster")
def test_evaluation_on_the_training_runner_counts_only_what_the_new_weights_play_and_training_goes_on(rig):
    env = rig(realtime=True)
    config = config_for(env, evaluation_duration=1)
    with built_on(env, config) as algorithm:
        runner = algorithm.env_runner
        runner.sample(num_timesteps=0)
        play_episode(env, 2, reward=1)
        across = env.start_episode()
        env.get_action(across, for_agents(env, obs(0)))
        runner.env.handle.step_queue.wake()
        eventually(lambda: not env.episode_stats().unread_steps)
        evaluation = Call(algorithm.evaluate)
        eventually(lambda: runner._collector.processor.backlog.dropped == 2)
        env.get_action(across, for_agents(env, obs(1)))
        play_episode(env, 3, reward=10)
        result = evaluation.result()["env_runners"]
        assert (result["num_episodes"], result["num_env_steps_sampled"], result["episode_return_mean"]) == (1, 3, 30)

        play_episode(env, 2, training_enabled=False)
        for t in (2, 3):
            env.get_action(across, for_agents(env, obs(t)))
        assert [row.observation[0] for row in rows(runner.sample(num_timesteps=2))] == [1, 2]
        health = report(runner)["external_env"]
    assert (health["steps_dropped"], health["episodes_started"]) == (3, 4)


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
def test_evaluate_with_no_runner_of_its_own_outlasts_the_sample_timeout():
    def slow(env):
        while True:
            play_episode(env, 2)
            time.sleep(0.1)

    with built(
        configure("runner", lambda context: Rig(slow), sample_timeout_s=0.2, evaluation_duration=6)
    ) as algorithm:
        result = algorithm.evaluate()["env_runners"]
    assert (result["num_episodes"], result["episode_return_mean"]) == (6, 2)
