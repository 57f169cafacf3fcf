"""Whole algorithms, built and stopped as users do."""

import threading
from typing import ClassVar

import pytest
import ray
from ray.rllib.algorithms.dqn import DQNConfig

from safe_external_env import DriverStoppedError, SafeExternalEnv, UnsupportedError
from safe_external_env.rllib.versions import HAS_NEW_STACK_BY_DEFAULT, HAS_RUNNER, RAY, UpstreamEnv
from testkit import drivers, samplers
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, obs
from testkit.samplers import built, configure, steps_sampled

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(300)]
DEFAULT = "runner" if HAS_RUNNER else "face" if HAS_NEW_STACK_BY_DEFAULT else "base_env"


@pytest.mark.parametrize(
    ("runners", "mode", "seed"),
    [
        (0, "truncate_episodes", 1),
        (0, "complete_episodes", None),
        pytest.param(1, "truncate_episodes", None, marks=pytest.mark.long),
        pytest.param(1, "complete_episodes", 1, marks=[pytest.mark.slow, pytest.mark.every_version]),
    ],
)
def test_an_upstream_style_driver_trains_on_the_default_sampler(runners, mode, seed):
    with built(configure(DEFAULT, drivers.SerialRig, runners=runners, batch_mode=mode, seed=seed)) as algorithm:
        results = [algorithm.train() for _ in range(3)]
    if DEFAULT == "face":  # With no remote runner, Ray 2.45 gets the lifetime's count wrong for any env.
        assert all(result["env_runners"]["num_env_steps_sampled"] >= 64 for result in results)
    else:
        assert steps_sampled(results[-1]) >= 3 * 64


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [sampler for sampler in samplers.ALL if sampler != DEFAULT])
def test_it_trains_on_the_other_samplers(sampler):
    config = configure(sampler, drivers.SerialRig, runners=1, batch_mode="complete_episodes", seed=1)
    with built(config) as algorithm:
        results = [algorithm.train() for _ in range(3)]
    assert steps_sampled(results[-1]) >= 3 * 64


@pytest.mark.skipif(RAY >= (2, 3), reason="upstream's false alarm is Ray 2.2's")
def test_upstream_fails_on_the_same_driver_with_its_false_alarm():
    import gym

    class Upstream(drivers.serial_rig(UpstreamEnv)):
        def __init__(self, config):
            super().__init__(config)
            self.action_space = gym.spaces.Box(-1, 1, (1,))
            self.observation_space = gym.spaces.Box(-100, 100, (3,))

    config = configure("base_env", Upstream, runners=1, batch_mode="complete_episodes")
    with built(config) as algorithm, pytest.raises(Exception, match="Too many concurrent episodes"):
        algorithm.train()


class Watched(Rig):
    instances: ClassVar[list] = []
    unwound = False

    def __init__(self, config):
        super().__init__()
        self.instances.append(self)

    def run(self):
        try:
            endless(self, length=1000)
        finally:
            self.unwound = True


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_stop_closes_the_env_and_no_probe_reaches_the_motor(sampler):
    Watched.instances.clear()
    with built(configure(sampler, Watched, seed=3)) as algorithm:
        [env] = Watched.instances
        assert env.ident is None  # Built and seeded, but not started.
        algorithm.train()
    assert env.unwound
    assert env.closing.is_set()
    assert [report.outcome for report in env.reports] == ["aborted"]


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_a_class_that_only_declares_spaces_builds_and_says_so_when_sampled(sampler):
    class Declares(SafeExternalEnv):
        def __init__(self, config):
            super().__init__(ACTIONS, OBSERVATIONS)

        def run(self):
            pass

    config = configure(sampler, Declares, seed=1)
    with built(config) as algorithm, pytest.raises(DriverStoppedError, match=r"run\(\) returned"):
        algorithm.train()


@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_a_subclass_with_its_own_reset_and_step_trains(sampler):
    class Helpers(SafeExternalEnv):
        def __init__(self, config):
            super().__init__(ACTIONS, OBSERVATIONS)

        def reset(self):
            assert threading.current_thread() is self
            return obs(0)

        def step(self, action):
            return obs(action)

        def run(self):
            while True:
                with self.episode() as episode:
                    episode.end(self.step(episode.get_action(self.reset())))

    with built(configure(sampler, Helpers, seed=1)) as algorithm:
        assert steps_sampled(algorithm.train()) == 64


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_a_sensor_that_overshoots_never_kills_training(sampler, caplog):
    def script(env):
        while True:
            with env.episode() as episode:
                for _ in range(30):
                    episode.get_action([1.0001e6, 0, 0])
                episode.end([0, -1.0001e6, 0])

    with built(configure(sampler, lambda config: Rig(script), train_batch_size=256)) as algorithm:
        assert steps_sampled(algorithm.train()) == 256
    assert caplog.text.count("Widen the bounds") == 1


@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_two_policies_train_in_a_turn_based_game(sampler):
    config = configure(sampler, drivers.Echo, policies={"p0", "p1"}, mapping="p{}".format)
    with built(config) as algorithm:
        result = [algorithm.train() for _ in range(2)][-1]
    assert {"p0", "p1"} <= set(result.get("learners") or result["info"]["learner"])


@pytest.mark.skipif(HAS_NEW_STACK_BY_DEFAULT, reason="the newest RLlib cannot build its old DQN, with any env")
@pytest.mark.parametrize("sampler", samplers.BASE_ENVS)
def test_dqn_trains_on_logged_actions(sampler):
    config = configure(sampler, drivers.CartPole, DQNConfig, min_sample_timesteps_per_iteration=100)
    config.env_config, config.num_steps_sampled_before_learning_starts = {"logged": 0.2, "width": 2}, 50
    with built(config) as algorithm:
        assert algorithm.train()["num_env_steps_trained"] > 0


def test_a_creator_that_captures_a_built_env_is_told_to_build_it_inside():
    env = Rig()
    with pytest.raises(UnsupportedError, match="Build the env inside the creator"):
        ray.tune.register_env("captured", lambda config: env)
