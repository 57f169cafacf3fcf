"""The recipes of docs/replay.md, taken from the page."""

import hashlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import SafeExternalEnv

from ..support.samplers import built, configure, needs_runner, rows, steps_sampled
from ..test_docs import ROOT, samples

pytestmark = [needs_runner, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(400)]


def recipes():
    names = {}
    exec("\n".join(samples(ROOT / "docs" / "replay.md")), names)
    return SimpleNamespace(**names)


class Valve(SafeExternalEnv):
    def __init__(self, config):
        super().__init__(spaces.Box(0, 10, (1,)), spaces.Dict(time=spaces.Box(0, 9, (1,)), open=spaces.Discrete(2)))
        self.by_hand = config.get("by_hand")

    def run(self):
        while True:
            with self.episode() as episode:
                for t in range(7):
                    observation = {"time": [t], "open": 1}
                    episode.log_action(observation, [7.5]) if self.by_hand else episode.get_action(observation)
                    episode.log_returns(100 if self.by_hand else 1, {"t": t})
                episode.end({"time": [7], "open": 0})


def sac(warm_up):
    from ray.rllib.algorithms.sac import SACConfig

    config = configure("runner", Valve, SACConfig, min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=5)
    config.training(num_steps_sampled_before_learning_starts=warm_up, train_batch_size_per_learner=8, alpha_lr=0.05)
    return config.training(replay_buffer_config={"capacity": 100})


def fingerprint(algorithm):
    buffer, learner = algorithm.local_replay_buffer, algorithm.learner_group._learner
    weights = [np.ravel(part).tolist() for part in learner.module["default_policy"].get_state().values()]
    whole = repr((rows(list(buffer.episodes)), buffer._sum_segment.value, weights))
    return hashlib.sha256(whole.encode()).hexdigest(), round(learner.curr_log_alpha["default_policy"].item(), 5)


def go_on(folder):
    algorithm = recipes().resume(sac(warm_up=20), folder)
    try:
        print("Resumed:", fingerprint(algorithm))
        result = algorithm.train()
        held = len(rows(list(algorithm.local_replay_buffer.episodes)))
        print(
            "Trained:",
            float(steps_sampled(result)),
            held,
            np.isfinite(result["learners"]["default_policy"]["total_loss"]),
        )
    finally:
        algorithm.stop()


@pytest.mark.slow
def test_sac_resumes_in_a_new_process_with_its_buffer_whole(tmp_path):
    import ray

    with built(sac(warm_up=20)) as algorithm:
        for _ in range(5):
            algorithm.train()
        saved = fingerprint(algorithm)
        recipes().save(algorithm, tmp_path)
    command = [sys.executable, "-c", f"from {__name__} import go_on; go_on({str(tmp_path)!r})"]
    variables = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    process = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=300)
    assert saved[1] < 0, "the temperature has not moved"
    assert f"Resumed: {saved}" in process.stdout, process.stdout + process.stderr
    assert "Trained: 30.0 30 True" in process.stdout, process.stdout + process.stderr


def test_sac_starts_from_recorded_demonstrations(tmp_path):
    page = recipes()
    page.record(sac(warm_up=0).environment(env_config={"by_hand": True}), tmp_path, episodes=3)
    with built(sac(warm_up=0)) as algorithm:
        page.add_demonstrations(algorithm, tmp_path)
        held = [row[:3] for row in rows(list(algorithm.local_replay_buffer.episodes))]
        assert held == [([0, 1, t], [0.5], 100) for t in range(7)] * 3
        result = [algorithm.train() for _ in range(2)][-1]
        assert algorithm.local_replay_buffer.get_num_timesteps() == 21 + 10
    assert result["env_runners"]["episode_return_mean"] == 7
    assert result["learners"]["default_policy"]["qf_loss"] > 10, "no demonstration was drawn"
