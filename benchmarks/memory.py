"""What is kept for a finished episode: on the face, or under a real RolloutWorker beside upstream."""

import gc
import tracemalloc

import numpy as np
import psutil
from ray.rllib.algorithms.ppo import PPOTorchPolicy
from ray.rllib.evaluation.rollout_worker import RolloutWorker

from safe_external_env import SafeExternalEnv
from safe_external_env.core.history import MAX_REMEMBERED_IDS
from safe_external_env.rllib.versions import HAS_NEW_STACK_BY_DEFAULT, UpstreamEnv
from testkit.envs import ACTIONS, OBSERVATIONS
from testkit.samplers import BASE_ENVS, configure


def one_step_episodes(base):
    class Env(base):
        def run(self):
            observation = np.zeros(3, np.float32)
            while True:
                episode_id = self.start_episode()
                self.get_action(episode_id, observation)
                self.log_returns(episode_id, 1.0)
                self.end_episode(episode_id, observation)

    return Env(ACTIONS, OBSERVATIONS)


def on_the_face():
    with one_step_episodes(SafeExternalEnv) as env:
        for finished in range(1, 1_000_001):
            env.reset()
            env.step(0)
            if finished in (100_000, 1_000_000):
                print(f"{finished:,} finished episodes: {psutil.Process().memory_info().rss / 1e6:.2f} MB resident")


def under_a_worker(base, sampler, warm_up, measured):
    config = configure(sampler, rollout_fragment_length=500, batch_mode="complete_episodes")
    worker = RolloutWorker(
        env_creator=lambda _: one_step_episodes(base), config=config, default_policy_class=PPOTorchPolicy
    )

    def held_after(episodes):
        for _ in range(episodes // 500):
            worker.sample()
            worker.get_metrics()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = held_after(warm_up), held_after(measured)
    tracemalloc.stop()
    worker.stop()
    print(
        f"{base.__name__}, {sampler}: {(after - before) / measured:.1f} B for each of {measured} episodes", flush=True
    )


def main():
    if HAS_NEW_STACK_BY_DEFAULT:  # Upstream's class no longer runs under a worker.
        on_the_face()
        return
    under_a_worker(UpstreamEnv, BASE_ENVS[-1], 500, 2_000)
    for sampler in BASE_ENVS:
        under_a_worker(SafeExternalEnv, sampler, MAX_REMEMBERED_IDS + 2_000, 5_000)


if __name__ == "__main__":
    main()
