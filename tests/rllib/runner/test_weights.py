"""Restored weights reach every rig at once, and stale ones reach none."""

import contextlib
import time

import numpy as np
import pytest

from safe_external_env import EpisodeClosedError, ExternalEnvRunner, PolicyClient, PolicyServer
from safe_external_env.rllib.versions import HAS_RUNNER

from ...support.clock import Call
from ...support.envs import OBSERVATIONS, Rig, eventually, obs
from ...support.policies import TORQUE
from ...support.runners import built_on, column, config_for, report, running
from ...support.samplers import built, configure

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig


def more_is_better(env):
    while True:
        with env.episode() as episode:
            for _ in range(8):
                episode.log_returns(float(episode.get_action(obs(1))[0]))
                time.sleep(0.001)
            episode.end(obs(1))


def best_action(env):
    with env.episode(training_enabled=False, explore=False) as episode:
        action = episode.get_action(obs(1))
        episode.end(obs(1))
    return action.tolist()


def filled(runner, value, version):
    weights = {name: np.full_like(own, value) for name, own in runner.module.get_state().items()}
    return {"rl_module": weights, "weights_seq_no": version}


@pytest.mark.parametrize(
    ("versions", "kept"),
    [([5, 3], 0), ([5, 3, 3], 0), ([5, 3, 6], 2), ([5, 5], 1), ([5, 2, 3], 2)],
    ids=["stale", "stale twice", "stale, then new", "the same number", "a learner that was set back"],
)
def test_stale_weights_are_ignored_and_do_not_lend_their_number(versions, kept):
    with running(Rig(more_is_better, actions=TORQUE)) as runner:
        for index, version in enumerate(versions):
            runner.set_state(filled(runner, index, version))
        assert {float(own.flat[0]) for own in runner.module.get_state().values()} == {kept}
        assert column(runner.sample(num_timesteps=1), "weights_seq_no").tolist() == [versions[kept]]


@pytest.mark.usefixtures("ray_cluster", "either_path")
def test_a_rollback_of_all_or_of_part_of_the_algorithm_reaches_a_moving_rig(tmp_path):
    env = Rig(more_is_better, actions=TORQUE, realtime=True)
    with built_on(env, config_for(env, lr=0.01)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        good = best_action(env)
        for component in (None, "learner_group", "learner_group/learner/rl_module"):
            algorithm.train()
            assert best_action(env) != good
            if component is None:
                algorithm.restore_from_path(tmp_path)
            else:
                algorithm.restore_from_path(tmp_path / component, component=component)
            assert best_action(env) == good


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("algorithm_config", "local_runner"), [(PPOConfig, True), (PPOConfig, False), (APPOConfig, True)]
)
def test_a_rollback_reaches_a_remote_rig_and_lasts(algorithm_config, local_runner, tmp_path):
    def on_the_rig(question):
        return algorithm.env_runner_group.foreach_env_runner(question, local_env_runner=False)[0]

    def best():
        return on_the_rig(lambda runner: best_action(runner.env.envs[0]))

    def train_until_it_differs_from(action):
        assert any(algorithm.train() and best() != pytest.approx(action, abs=1e-3) for _ in range(100))

    def wait_for_the_learner():
        """APPO's has a thread, which goes on with the batches that it has after train() has returned."""

        def weights():
            return np.concatenate([own.ravel() for own in algorithm.get_weights()["default_policy"].values()])

        before = None
        while not np.array_equal(before, before := weights()):
            time.sleep(1 if algorithm_config is APPOConfig else 0)

    config = configure("runner", lambda _: Rig(more_is_better, actions=TORQUE, realtime=True), algorithm_config)
    config.env_runners(num_env_runners=1, create_local_env_runner=local_runner).reporting(min_time_s_per_iteration=0.3)
    with built(config.training(lr=0.01, train_batch_size_per_learner=100)) as algorithm:
        algorithm.train()
        train_until_it_differs_from(best())
        wait_for_the_learner()
        algorithm.save_to_path(tmp_path)
        algorithm.restore_from_path(tmp_path)
        good = best()
        train_until_it_differs_from(good)
        wait_for_the_learner()
        if local_runner:  # While a call with this tag is in flight, RLlib sends no weights.
            algorithm.env_runner_group.foreach_env_runner_async(lambda runner: time.sleep(2), tag="set_state")
        algorithm.restore_from_path(tmp_path)
        assert best() == pytest.approx(good, abs=1e-5)
        on_the_rig(lambda runner: len(runner.sample()))  # Here APPO's runner pulls the weights with the highest number.
        assert best() == pytest.approx(good, abs=1e-5)
        train_until_it_differs_from(good)


@contextlib.contextmanager
def with_a_local_client(realtime):
    server = PolicyServer(TORQUE, OBSERVATIONS, port=0, realtime=realtime)
    with built_on(server, config_for(server, lr=0.01)) as algorithm:
        algorithm.env_runner.sample(num_timesteps=0)
        with PolicyClient(server.address, "local") as client:
            client.update_policy_weights()
            yield algorithm, client


def play_steps(client, steps):
    with contextlib.suppress(EpisodeClosedError), client.episode() as episode:
        for _ in range(steps):
            episode.log_returns(float(episode.get_action(obs(1))[0]))
        episode.end(obs(1))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster", "with_snapshots")
@pytest.mark.parametrize("realtime", [False, True])
def test_a_rollback_reaches_a_local_client_whose_latencies_are_reported(realtime, tmp_path):
    with with_a_local_client(realtime) as (algorithm, client):

        def train():
            driver = Call(play_steps, client, 64)
            health = algorithm.train()["env_runners"]["external_env"]
            driver.result()
            client.update_policy_weights()
            return health

        health = train()
        assert health["actions_from_connectors"] == 0
        assert 0 < health["action_latency_p50_ms"] <= health["action_latency_max_ms"]
        algorithm.save_to_path(tmp_path)
        good = best_action(client)
        train()
        assert best_action(client) != good
        algorithm.restore_from_path(tmp_path)
        eventually(lambda: time.sleep(0.1) or best_action(client) == good)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster", "with_snapshots")
def test_diverged_weights_reach_no_local_client_and_make_train_raise_until_they_are_replaced():
    with with_a_local_client(realtime=True) as (algorithm, client):
        runner = algorithm.env_runner
        runner.set_state(filled(runner, np.nan, 1))
        assert list(report(runner)["external_env"]["no_snapshot"]) == ["not_finite"]
        client.update_policy_weights()
        play_steps(client, 64)
        pytest.raises(ValueError, algorithm.train).match("Training has diverged")
        runner.set_state(filled(runner, 0.01, 2))
        client.update_policy_weights()
        play_steps(client, 8)
        runner.sample(num_timesteps=8)
        assert report(runner)["external_env"]["actions_from_snapshot"] == 8


@pytest.mark.usefixtures("ray_cluster")
def test_a_runner_that_hears_of_a_restore_late_takes_whichever_weights_are_newest(tmp_path):
    def first_weight(runner):
        return float(next(iter(runner.module.get_state().values())).flat[0])

    env = Rig(more_is_better, actions=TORQUE)
    with built_on(env, config_for(env)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        restored = first_weight(algorithm.env_runner)
        other = ExternalEnvRunner(config_for(Rig(actions=TORQUE)), worker_index=1, log_dir=algorithm.logdir)
        try:
            for offered_version, expected in ((None, restored), (0, 2), (4, 2)):
                other.set_state(filled(other, 9, 9))
                algorithm.restore_from_path(tmp_path)
                other.set_state({} if offered_version is None else filled(other, 2, offered_version))
                assert first_weight(other) == expected
        finally:
            other.stop()
