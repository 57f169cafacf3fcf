"""Restored weights reach every rig at once, and stale ones reach none."""

import contextlib
import copy
import importlib.util
import os
import time

import numpy as np
import pytest

from safe_external_env import EpisodeClosedError, PolicyClient, PolicyServer
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import OBSERVATIONS, Rig, endless, eventually, obs
from testkit.policies import TORQUE
from testkit.runners import built_on, column, config_for, report, running
from testkit.samplers import built, configure, steps_sampled

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from safe_external_env.rllib import rollback

SNAPSHOTS = "SAFE_EXTERNAL_ENV_SNAPSHOTS"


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
    [([5, 3], 0), ([5, 3, 3], 0), ([5, 3, 6], 2), ([5, 5], 0), ([5, 2, 3], 0)],
    ids=["stale", "stale twice", "stale, then new", "the same number", "stale, but rising"],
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


def weights_of(module):
    return np.concatenate([own.ravel() for own in module.get_state(inference_only=True).values()])


@pytest.mark.usefixtures("ray_cluster")
def test_every_way_back_gives_the_old_weights_a_higher_version(tmp_path):
    env = Rig(more_is_better, actions=TORQUE)
    with built_on(env, config_for(env, lr=0.01)) as algorithm:
        runner, learners = algorithm.env_runner, algorithm.learner_group
        algorithm.save_to_path(tmp_path / "untrained")
        untrained = weights_of(runner.module)
        algorithm.train()
        algorithm.save_to_path(tmp_path / "saved")
        saved, state = weights_of(runner.module), copy.deepcopy(algorithm.get_state())
        for go_back, expected in [
            (lambda: algorithm.restore_from_path(tmp_path / "saved"), saved),
            (lambda: algorithm.restore_from_path(tmp_path / "untrained"), untrained),
            (lambda: algorithm.restore(str(tmp_path / "saved")), saved),
            (lambda: algorithm.set_state(copy.deepcopy(state)), saved),
            (lambda: learners.restore_from_path(tmp_path / "saved" / "learner_group"), saved),
            (lambda: learners.set_state(copy.deepcopy(state["learner_group"])), saved),
            (lambda: learners.set_weights(state["learner_group"]["learner"]["rl_module"]), saved),
        ]:
            algorithm.train()
            rejected = rollback.weights_version(algorithm)
            assert runner._weights_seq_no == rejected
            assert not np.array_equal(weights_of(runner.module), expected)
            go_back()
            np.testing.assert_array_equal(weights_of(runner.module), expected)
            assert runner._weights_seq_no == rollback.weights_version(algorithm) == rejected + 1

        pytest.raises(FileNotFoundError, algorithm.restore_from_path, tmp_path / "missing")
        algorithm.train()
        assert runner._weights_seq_no > rejected + 1

        latest = weights_of(runner.module)
        for at_least in (1000, 5):
            rollback.raise_version(algorithm, at_least)
            assert runner._weights_seq_no == rollback.weights_version(algorithm) == 1000
        np.testing.assert_array_equal(weights_of(runner.module), latest)
        algorithm.save_to_path(tmp_path / "late")

    env = Rig(more_is_better, actions=TORQUE)
    with built_on(env, config_for(env)) as algorithm:
        algorithm.restore_from_path(tmp_path / "late")
        assert algorithm.env_runner._weights_seq_no == 1000  # A resume is no rollback.


@pytest.mark.usefixtures("ray_cluster")
def test_an_ordinary_envs_algorithm_is_restored_as_rllib_does_it(tmp_path):
    with built(configure("default", "CartPole-v1")) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        algorithm.train()
        algorithm.restore_from_path(tmp_path)
        assert rollback.weights_version(algorithm) == algorithm.env_runner._weights_seq_no == 1


QUICK = {"train_batch_size": 16, "min_time_s_per_iteration": 0, "min_sample_timesteps_per_iteration": 16}
REPLAY = {**QUICK, "num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 8}
APPO = {**QUICK, "num_learners": 0, "rollout_fragment_length": 16, "circular_buffer_num_batches": 1, "lr": 0.01}


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("algorithm_config", "settings"),
    [
        (SACConfig, REPLAY),
        (DQNConfig, {**REPLAY, "target_network_update_freq": 8}),
        pytest.param(APPOConfig, {**APPO, "target_network_update_freq": 1}, marks=pytest.mark.slow),
    ],
    ids=["SAC", "DQN", "APPO"],
)
def test_the_target_networks_go_on_at_once_after_a_rollback(algorithm_config, settings, tmp_path):
    def targets_after_training(steps):
        goal = steps_sampled(algorithm.train()) + steps
        while steps_sampled(algorithm.train()) < goal:
            pass
        return targets()

    def targets():
        rollback.finish_updates(algorithm)
        pairs = algorithm.learner_group._learner.module["default_policy"].get_target_network_pairs()
        return np.concatenate([own.detach().numpy().ravel() for _, target in pairs for own in target.parameters()])

    env = Rig(endless) if algorithm_config is DQNConfig else Rig(more_is_better, actions=TORQUE)
    # Before Ray 2.61 or so, APPO counts its trained steps only every twenty updates.
    soon = 400 if algorithm_config is APPOConfig else 16
    with built_on(env, config_for(env, algorithm=algorithm_config, **settings)) as algorithm:
        targets_after_training(soon)
        algorithm.save_to_path(tmp_path)
        targets_after_training(4 * soon)
        algorithm.restore_from_path(tmp_path)
        restored = targets()
        assert (targets_after_training(soon) != restored).any()


class Stamped(DefaultAPPOTorchRLModule):
    """Its stamp travels with its weights, and no update changes it. Its best action's second number is the stamp."""

    def setup(self):
        super().setup()
        self.register_buffer("stamp", torch.zeros(1))

    def _forward(self, batch, **kwargs):
        outputs = super()._forward(batch, **kwargs)
        second_mean = torch.tensor([0.0, 1.0, 0.0, 0.0])
        inputs = outputs["action_dist_inputs"] * (1 - second_mean) + self.stamp * second_mean
        return {**outputs, "action_dist_inputs": inputs}


def notes_stamps(env):
    while True:
        with env.episode(explore=False) as episode:
            for _ in range(8):
                action = episode.get_action(obs(1))
                env.stamps.append(round(action[1] / TORQUE.high[1]))
                episode.log_returns(float(action[0]))
                time.sleep(0.001)
            episode.end(obs(1))


REMOTE = {**APPO, "runners": 1}
long = pytest.mark.long


@pytest.mark.timeout(400)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("algorithm_config", "settings", "rollbacks", "snapshots"),
    [
        pytest.param(APPOConfig, REMOTE, 50, True, marks=[pytest.mark.slow, pytest.mark.every_version]),
        pytest.param(APPOConfig, REMOTE, 50, False, marks=long),
        pytest.param(APPOConfig, APPO, 10, True, marks=long),
        pytest.param(APPOConfig, {**REMOTE, "num_learners": 1, "num_cpus_per_learner": 0}, 10, True, marks=long),
        pytest.param(APPOConfig, {**REMOTE, "create_local_env_runner": False}, 10, True, marks=long),
        pytest.param(PPOConfig, {"runners": 1, "create_local_env_runner": False, "lr": 0.01}, 3, True, marks=long),
    ],
    ids=["APPO", "APPO, no snapshots", "APPO, local", "APPO, remote learner", "APPO, no local runner", "PPO"],
)
def test_live_rollbacks_never_put_rejected_weights_back_on_a_rig(
    algorithm_config, settings, rollbacks, snapshots, monkeypatch, tmp_path
):
    """The stamp is 0 in the save and 1 in all weights to be rejected. The rig reads it, whatever the version says."""

    def stamp(value):
        def on_learner(learner):
            learner.module["default_policy"].stamp.fill_(value)

        algorithm.learner_group.foreach_learner(on_learner)

    def stamps_since_last_asked():
        def on_runner(runner):
            seen = runner.env.handle.env.stamps
            wanted = len(seen) + 2  # The next may be of an action that was chosen before this call.
            eventually(lambda: len(seen) >= wanted)
            taken = seen[:]
            del seen[: len(taken)]
            return taken

        group = algorithm.env_runner_group
        return group.foreach_env_runner(on_runner, local_env_runner=not group.num_remote_workers())[0]

    def rig(context):
        os.environ[SNAPSHOTS] = str(int(snapshots))  # In the runner's own process.
        env = Rig(notes_stamps, actions=TORQUE, realtime=True)
        env.stamps = []
        return env

    def train():
        return algorithm.train().get("env_runners", {}).get("external_env", {})

    monkeypatch.setenv(SNAPSHOTS, "")  # So that it is put back, also where the runner's process is this one.
    config = configure("default", rig, algorithm_config, **settings)
    with built(config.rl_module(rl_module_spec=RLModuleSpec(Stamped))) as algorithm:
        path = "snapshot" if snapshots and importlib.util.find_spec("onnxscript") else "connectors"
        eventually(lambda: train().get(f"actions_from_{path}"), patience=200)
        algorithm.save_to_path(tmp_path)
        for _ in range(rollbacks):
            stamp(1)
            assert any(algorithm.train() and stamps_since_last_asked()[-1] == 1 for _ in range(200))
            algorithm.train()  # Leaves samples, updates and weights in flight.
            if algorithm.env_runner_group.num_remote_workers():  # RLlib sends no weights while such a call lasts.
                algorithm.env_runner_group.foreach_env_runner_async(lambda runner: time.sleep(0.02), tag="set_state")
            algorithm.restore_from_path(tmp_path)
            stamps = stamps_since_last_asked()
            assert (stamps[-1], stamps) == (0, sorted(stamps, reverse=True))
            for _ in range(3):
                algorithm.train()
            assert set(stamps_since_last_asked()) == {0}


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
