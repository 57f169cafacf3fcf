"""The recipe for saving a replay buffer that users copied from the manual of release 0.3.0."""

import hashlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import SafeExternalEnv
from testkit.samplers import built, configure, needs_runner, rows, steps_sampled

from ..test_docs import ROOT, page_of_release, samples

pytestmark = [needs_runner, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(400)]


def recipes():
    names = {}
    exec("\n".join(samples(page_of_release("0.3.0", "replay"))), names)
    return SimpleNamespace(**names)


class Valve(SafeExternalEnv):
    def __init__(self, config):
        super().__init__(spaces.Box(0, 10, (1,)), spaces.Dict(time=spaces.Box(0, 9, (1,)), open=spaces.Discrete(2)))

    def run(self):
        while True:
            with self.episode() as episode:
                for t in range(7):
                    episode.get_action({"time": [t], "open": 1})
                    episode.log_returns(1, {"t": t})
                episode.end({"time": [7], "open": 0})


def sac():
    from ray.rllib.algorithms.sac import SACConfig

    config = configure("runner", Valve, SACConfig, min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=5)
    config.training(num_steps_sampled_before_learning_starts=20, train_batch_size_per_learner=8, alpha_lr=0.05)
    return config.training(replay_buffer_config={"capacity": 100})


def fingerprint(algorithm):
    buffer, learner = algorithm.local_replay_buffer, algorithm.learner_group._learner
    weights = [np.ravel(part).tolist() for part in learner.module["default_policy"].get_state().values()]
    whole = repr((rows(list(buffer.episodes)), buffer._sum_segment.value, weights))
    return hashlib.sha256(whole.encode()).hexdigest(), round(learner.curr_log_alpha["default_policy"].item(), 5)


def go_on(folder):
    algorithm = recipes().resume(sac(), folder)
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

    with built(sac()) as algorithm:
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
