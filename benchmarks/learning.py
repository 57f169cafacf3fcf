"""The env steps that each sampler needs to solve a task."""

import argparse
import random

import ray
from gymnasium.spaces import Box
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

from safe_external_env import ExternalEnvRunner, SafeExternalEnv
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit import drivers
from testkit.samplers import built, configure, mean_return, steps_sampled

PPO = {"train_batch_size": 1000, "minibatch": 125, "epochs": 6, "lr": 1e-3, "vf_loss_coeff": 0.01, "hidden": (32, 32)}
GIVE_UP = 100_000


class Aim(SafeExternalEnv):
    """Four targets to an episode, and a cost for the distance from each."""

    def __init__(self, config):
        super().__init__(Box(-1, 1, (1,)), Box(-1, 1, (1,)))

    def run(self):
        chance = random.Random(0)
        while True:
            with self.episode() as episode:
                for _ in range(4):
                    target = chance.uniform(-0.8, 0.8)
                    episode.log_returns(-abs(episode.get_action([target])[0] - target))
                episode.end([0])


class Connectors(ExternalEnvRunner):
    use_snapshots = False


def cartpole(sampler, env=drivers.CartPole, settings=None, **env_config):
    return configure(sampler, env, env_config=env_config, **{**PPO, **(settings or {})})


def dqn():
    settings = {"hidden": (64, 64), "lr": 1e-3, "n_step": 3, "metrics_num_episodes_for_smoothing": 20}
    sampler = "runner" if HAS_RUNNER else "base_env"  # The newest RLlib cannot build its old DQN.
    return configure(sampler, drivers.CartPole, DQNConfig, env_config={"logged": 0.2}, **settings)


def recall():
    config = configure("runner", drivers.Recall, **{**PPO, "lr": 3e-3})
    return config.rl_module(
        model_config={"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 4, "fcnet_hiddens": [16]}
    )


def sac():
    settings = {"hidden": (32,), "train_batch_size": 64, "num_steps_sampled_before_learning_starts": 100}
    quick = {"actor_lr": 3e-3, "critic_lr": 1e-2, "alpha_lr": 3e-3, "initial_alpha": 0.1, "rollout_fragment_length": 10}
    reports = {"min_time_s_per_iteration": 0, "min_sample_timesteps_per_iteration": 200}
    return configure("runner", Aim, SACConfig, **settings, **quick, **reports)


def appo():
    settings = {"train_batch_size": 100, "lr": 1e-2, "rollout_fragment_length": 50, "entropy_coeff": 0}
    reports = {"min_time_s_per_iteration": 0, "min_sample_timesteps_per_iteration": 500}
    return configure("runner", Aim, APPOConfig, **settings, **reports)


def echo(sampler):
    return configure(sampler, drivers.Echo, policies={"p0", "p1"}, mapping="p{}".format, **{**PPO, "lr": 1e-2})


TASKS = {  # The config, the mean return to reach, and how many seeds.
    "native": (lambda: cartpole("face", "CartPole-v1"), 150, 3),
    "face": (lambda: cartpole("face"), 150, 3),
    "runner": (lambda: cartpole("runner"), 150, 3),
    "realtime": (lambda: cartpole("runner", settings={"runners": 1}, realtime=True, pace=0.001), 150, 1),
    "interleaved": (lambda: cartpole("base_env", settings={"rollout_fragment_length": 200}, width=5), 150, 1),
    "dqn-logged": (dqn, 150, 1),
    "sac": (sac, -0.8, 1),  # Random actions get about -2.4.
    "appo": (appo, -0.8, 1),
    "recall": (recall, 0.95, 1),  # Without memory, 0.5 is the most.
    "turns-base-env": (lambda: echo("base_env"), 3.8, 1),
    "turns-runner": (lambda: echo("runner"), 3.8, 1),
}


def steps_to_solve(config, target):
    with built(config) as algorithm:
        while True:
            result = algorithm.train()
            if mean_return(result) >= target:
                trained = result.get("learners", {}).get("__all_modules__", {}).get("num_env_steps_trained_lifetime", 0)
                waits = not isinstance(config, APPOConfig)  # APPO samples on while it learns, as fast as it can.
                return int(steps_sampled(result)) if waits else f"{steps_sampled(result):.0f} ({trained:.0f} trained)"
            if steps_sampled(result) > GIVE_UP:
                return f"NOT SOLVED ({mean_return(result):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"some of {list(TASKS)}")
    parser.add_argument("--seeds", type=int, help="in place of each task's own number")
    options = parser.parse_args()
    ray.init(num_cpus=4, include_dashboard=False)
    for name in options.tasks:
        make, target, seeds = TASKS[name]
        usual = make().env_runner_cls
        has_snapshots = HAS_RUNNER and usual is None and make().enable_env_runner_and_connector_v2
        has_snapshots = has_snapshots and not make().is_multi_agent
        paths = {", snapshot": usual, ", connectors": Connectors} if has_snapshots else {"": usual}
        for path, runner in paths.items():
            configs = [make().debugging(seed=seed + 1) for seed in range(options.seeds or seeds)]
            for config in configs:
                config.env_runner_cls = runner
            steps = [steps_to_solve(config, target) for config in configs]
            print(f"{name}{path}: a mean return of {target} after {steps} steps", flush=True)


if __name__ == "__main__":
    main()
