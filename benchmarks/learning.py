"""The env steps that each sampler needs to solve a task. Name tasks to run only those."""

import sys

import ray
from ray.rllib.algorithms.dqn import DQNConfig

from safe_external_env.rllib.versions import HAS_RUNNER
from tests.support import drivers
from tests.support.samplers import built, configure, mean_return, steps_sampled

PPO = {"train_batch_size": 1000, "minibatch": 125, "epochs": 6, "lr": 1e-3, "vf_loss_coeff": 0.01, "hidden": (32, 32)}
GIVE_UP = 100_000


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


def echo(sampler):
    return configure(sampler, drivers.Echo, policies={"p0", "p1"}, mapping="p{}".format, **{**PPO, "lr": 1e-2})


TASKS = {  # The config, the mean return to reach, and how many seeds.
    "native": (lambda: cartpole("face", "CartPole-v1"), 150, 3),
    "face": (lambda: cartpole("face"), 150, 3),
    "runner": (lambda: cartpole("runner"), 150, 3),
    "realtime": (lambda: cartpole("runner", settings={"runners": 1}, realtime=True, pace=0.001), 150, 1),
    "interleaved": (lambda: cartpole("base_env", settings={"rollout_fragment_length": 200}, width=5), 150, 1),
    "dqn-logged": (dqn, 150, 1),
    "recall": (recall, 0.95, 1),  # Without memory, 0.5 is the most.
    "turns-base-env": (lambda: echo("base_env"), 3.8, 1),
    "turns-runner": (lambda: echo("runner"), 3.8, 1),
}


def steps_to_solve(config, target):
    with built(config) as algorithm:
        while True:
            result = algorithm.train()
            if mean_return(result) >= target:
                return int(steps_sampled(result))
            if steps_sampled(result) > GIVE_UP:
                return f"NOT SOLVED ({mean_return(result):.1f})"


def main():
    ray.init(num_cpus=4, include_dashboard=False)
    for name in sys.argv[1:] or TASKS:
        make, target, seeds = TASKS[name]
        steps = [steps_to_solve(make().debugging(seed=seed), target) for seed in range(1, seeds + 1)]
        print(f"{name}: a mean return of {target} after {steps} steps", flush=True)


if __name__ == "__main__":
    main()
