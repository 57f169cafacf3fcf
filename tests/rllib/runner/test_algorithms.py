"""RLlib's algorithms and services on ExternalEnvRunner."""

import inspect
import itertools
import os
import time

import numpy as np
import pytest

from safe_external_env import SafeExternalEnv, load_recording
from safe_external_env.rllib.versions import RAY
from testkit import drivers
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, obs
from testkit.samplers import built, configure, needs_runner, steps_sampled

pytestmark = [needs_runner, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(300)]


def weights(algorithm):
    return np.concatenate([np.ravel(value) for value in algorithm.env_runner.module.get_state().values()])


def trains(config):
    with built(config) as algorithm:
        before = weights(algorithm)
        for _ in range(60):
            algorithm.train()
            after = weights(algorithm)
            assert np.isfinite(after).all()
            if not np.array_equal(before, after):
                return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("realtime", [pytest.param(False, marks=pytest.mark.long), True])
def test_appo(realtime):
    from ray.rllib.algorithms.appo import APPOConfig

    config = configure("runner", drivers.CartPole, APPOConfig, runners=1, min_time_s_per_iteration=0.5)
    config.environment(env_config={"width": 3, "realtime": realtime, "pace": 0.001 * realtime})
    with built(config.training(train_batch_size_per_learner=100)) as algorithm:
        trained = (algorithm.train().get("learners", {}).get("default_policy", {}) for _ in range(100))
        assert np.isfinite(next(result["total_loss"] for result in trained if "total_loss" in result))


@pytest.mark.parametrize("realtime", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dqn_with_prioritized_replay_on_interleaved_and_logged_steps(realtime):
    from ray.rllib.algorithms.dqn import DQNConfig

    config = configure("runner", drivers.CartPole, DQNConfig, min_sample_timesteps_per_iteration=500)
    config.environment(env_config={"width": 5, "logged": 0.2, "realtime": realtime, "pace": 0.001 * realtime})
    config.env_runners(rollout_fragment_length=8).training(num_steps_sampled_before_learning_starts=50)
    capacity = 200 if RAY >= (2, 61) else 50_000  # Ray 2.53 raises when it evicts an episode that is still going.
    buffer = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": capacity, "alpha": 0.6, "beta": 0.4}
    assert trains(config.training(replay_buffer_config=buffer))


@pytest.mark.slow
def test_sac_with_random_warm_up():
    from ray.rllib.algorithms.sac import SACConfig

    config = configure("runner", drivers.SerialRig, SACConfig, min_time_s_per_iteration=0)
    assert trains(config.training(num_steps_sampled_before_learning_starts=50, train_batch_size_per_learner=16))


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.slow
def test_ppo_with_an_lstm(multi):
    policies = {"policies": {"p"}} if multi else {}
    config = configure("runner", drivers.Echo if multi else drivers.Recall, rollout_fragment_length=7, **policies)
    config.train_batch_size = 63
    config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4, "fcnet_hiddens": [8]})
    with built(config) as algorithm:
        [losses] = [r for name, r in algorithm.train()["learners"].items() if name != "__all_modules__"]
    assert np.isfinite(losses["total_loss"])


def test_a_restored_checkpoint_trains_on(tmp_path):
    from ray.rllib.algorithms.algorithm import Algorithm

    with built(configure("runner", drivers.CartPole)) as algorithm:
        algorithm.train()
        saved = weights(algorithm)
        algorithm.save_to_path(tmp_path)
    restored = Algorithm.from_checkpoint(tmp_path)
    try:
        assert np.array_equal(weights(restored), saved)
        assert steps_sampled(restored.train()) == 128
        assert not np.array_equal(weights(restored), saved)
    finally:
        restored.stop()


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_evaluation(runners):
    config = configure("runner", lambda config: Rig(lambda env: endless(env, 4, reward=2)))
    config.evaluation(evaluation_interval=1, evaluation_duration=3, evaluation_num_env_runners=runners)
    with built(config) as algorithm:
        for _ in range(2):
            result = algorithm.train()["evaluation"]["env_runners"]
            assert (result["num_episodes"], result["episode_return_mean"]) == (3, 8)


class Forgetful(SafeExternalEnv):
    """Forgets two episodes, one of which is evicted, and then ends its others."""

    def __init__(self, config):
        self.worker = config.worker_index
        super().__init__(ACTIONS, OBSERVATIONS, max_concurrent=2, on_limit="evict", record=config["folder"])

    def run(self):
        for _ in range(2):
            self.get_action(self.start_episode(), obs(self.worker))
        with self.episode() as episode:
            while True:
                episode.get_action(obs(self.worker))


@pytest.mark.slow
def test_two_runners_share_a_recording_and_their_metrics_add_up_name_the_leak_and_reach_tensorboard(tmp_path):
    from ray.tune.logger import TBXLoggerCallback

    folder, logs = tmp_path / "recording", tmp_path / "logs"
    with built(configure("runner", Forgetful, runners=2, env_config={"folder": folder})) as algorithm:
        result = [algorithm.train() for _ in range(2)][-1]
        seen = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: (runner.env.worker, runner.env.open_episodes()[0].started_at), local_env_runner=False
        )
    line = inspect.getsourcelines(Forgetful.run)[1] + 2
    assert seen == [(1, f"{__file__}:{line}"), (2, f"{__file__}:{line}")]
    health, site = result["env_runners"]["external_env"], f"{os.path.basename(__file__)}:{line}"
    counts = ("episodes_started", "episodes_open", "episodes_evicted", "episodes_ended", "starts_rejected")
    assert [health[name] for name in (*counts, "steps_dropped")] == [6, 4, 2, 0, 0, 0]
    assert (health["leaked_at"], list(health["longest_idle_s"])) == ({site: 2}, [site])
    assert 0 < health["action_latency_p50_ms"] <= health["action_latency_p99_ms"] <= health["action_latency_max_ms"]

    recorded = list(load_recording(folder))
    assert sorted((episode.observations[0, 0], episode.outcome) for episode in recorded) == [
        (worker, outcome) for worker in (1, 2) for outcome in ("aborted", "aborted", "evicted")
    ]
    assert not any(episode.missing_steps for episode in recorded)
    assert sum(map(len, recorded)) >= steps_sampled(result)

    class Trial:
        local_path = str(logs)
        evaluated_params = None

        def init_local_path(self):
            pass

    board, trial = TBXLoggerCallback(), Trial()
    board.log_trial_result(2, trial, result)
    board.log_trial_end(trial)
    [events] = logs.iterdir()
    assert b"ray/tune/env_runners/external_env/action_latency_p99_ms" in events.read_bytes()


@pytest.mark.slow
def test_with_realtime_ppo_trains_on_data_at_most_two_updates_old():
    ages = []

    def note_ages(*, env_runner, samples, **kwargs):
        versions = np.concatenate([episode.get_extra_model_outputs("weights_seq_no") for episode in samples])
        ages.append(env_runner._weights_seq_no - versions.min())

    config = configure("runner", drivers.CartPole).environment(env_config={"realtime": True, "width": 2})
    with built(config.callbacks(on_sample_end=note_ages)) as algorithm:
        for _ in range(8):
            algorithm.train()
    assert 1 <= max(ages) <= 2


@pytest.mark.slow
@pytest.mark.every_version
def test_a_plant_whose_fragment_outlasts_the_sample_timeout_trains_and_loses_nothing():
    def slow(env):
        with env.episode() as episode:
            for taken in itertools.count():
                env.taken = taken
                episode.get_action(obs(0))
                time.sleep(0.05)  # 64 steps take over 3 s.

    with built(configure("runner", lambda config: Rig(slow), runners=1, sample_timeout_s=2)) as algorithm:
        trained = steps_sampled(algorithm.train())
        [taken] = algorithm.env_runner_group.foreach_env_runner(lambda r: r.env.taken, local_env_runner=False)
    assert trained >= 64
    assert taken - trained in (0, 1)  # One step may have been taken since.
