"""From a PID's recording to a deployed policy for the pendulum, with no training step on the rig.

    python examples/warm_start.py record        The PID balances the pendulum, and is recorded. Needs no Ray.
    python examples/warm_start.py learn         PPO starts from that recording, and its policy is exported.
    python examples/pendulum.py --play pendulum.onnx

With --updates, PPO goes on to train on the rig before the export.
"""

import argparse

import numpy as np
from pendulum_rig import Pendulum, ppo_config

from safe_external_env import export_policy, play, warm_start


def pid(observation):
    """REPLACE THIS with the controller that you have. An integral term would belong in the observation too."""
    angle, target, velocity = observation
    against_gravity = -0.2 * target
    return np.clip([against_gravity - 0.8 * (angle - target) - 0.5 * velocity], -1, 1)


def record(options):
    play(Pendulum(), pid, episodes=options.episodes, record=options.folder)
    print(f"Recorded. To see the episodes: safe-external-env show {options.folder}")


def learn(options):
    algorithm = ppo_config().build_algo()
    try:
        report = warm_start(algorithm, options.folder)
        error = report.fits["default_policy"].action_error
        print(f"From {report.steps} steps, the policy is within {error:.1%} of the motor's range of the PID.")
        for update in range(options.updates):
            mean = algorithm.train()["env_runners"].get("episode_return_mean", np.nan)
            print(f"Update {update + 1}: mean return {mean:.0f}")
        export_policy(algorithm, options.policy)
    finally:
        algorithm.stop()
    print(f"Policy: {options.policy}. Try it with: python examples/pendulum.py --play {options.policy}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["record", "learn"])
    parser.add_argument("--folder", default="runs", help="where the recording is")
    parser.add_argument("--episodes", type=int, default=4, help="how many to record, of five seconds each")
    parser.add_argument("--updates", type=int, default=0, help="how many to make on the rig")
    parser.add_argument("--policy", default="pendulum.onnx", help="where to save the policy")
    options = parser.parse_args()
    if options.step == "record":
        record(options)
    else:
        learn(options)


if __name__ == "__main__":
    main()
