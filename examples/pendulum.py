"""PPO balances a simulated inverted pendulum whose physics run on the wall clock, like hardware.

    python examples/pendulum.py [--faults]                     Trains, and then plays the best policy.
    python examples/pendulum.py --play pendulum/best.onnx      Plays a saved policy.
    python examples/pendulum.py --listen 127.0.0.1:9900        Trains on a rig in another process, which is started by
    python examples/pendulum.py --connect ws://127.0.0.1:9900

Stop the training with Ctrl-C, and it goes on from there when you start it again. `safe-external-env show pendulum`
lists its saves, and `tensorboard --logdir pendulum` draws its learning curve.

The class ``Pendulum``, in pendulum_rig.py, is the same in all three places. --play and --connect need neither Ray nor
PyTorch: `pip install "./skinny[onnx]" loop-rate-limiters` is enough for them.
"""

import argparse
import contextlib
import statistics

from pendulum_rig import EPISODE_SECONDS, Pendulum, ppo_config
from pendulum_simulation import FaultyDevice

from safe_external_env import connect, load_policy, play, train


class WatchedPendulum(Pendulum):
    """Says how its episodes went: each of them, or during training only those that a fault has cut short."""

    def __init__(self, config):
        super().__init__(config)
        if config["faults"]:
            self.device_class = FaultyDevice
        self.quiet = config.get("quiet", False)
        self.durations = []

    def on_episode_closed(self, report):
        if report.outcome == "ended":
            self.durations.append(report.duration)
        if report.outcome != "ended" or not self.quiet:
            motor = "ON" if self.device.on else "off"
            print(f"Episode {report.outcome} after {report.duration:.1f} s. Motor: {motor}", flush=True)


def deploy(rig, policy_file):
    print(f"Playing {policy_file}", flush=True)
    play(rig, load_policy(policy_file), episodes=5)
    print(f"The deployed policy stayed upright for {statistics.mean(rig.durations):.1f} of {EPISODE_SECONDS:g} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--play", metavar="FILE", help="play a saved policy, with no trainer")
    place.add_argument("--listen", metavar="HOST:PORT", help="be the trainer for rigs that connect")
    place.add_argument("--connect", metavar="ADDRESS", help="be a rig for a trainer that listens")
    parser.add_argument("--faults", action="store_true", help="inject sensor errors and a frozen driver")
    parser.add_argument("--folder", default="pendulum", help="where to save")
    parser.add_argument("--steps", type=int, default=9000, help="how many to train for, at 100 a second")
    options = parser.parse_args()

    settings = {"faults": options.faults}
    if options.connect:
        connect(WatchedPendulum(settings), options.connect)
    elif options.play:
        deploy(WatchedPendulum(settings), options.play)
    else:
        config = ppo_config(WatchedPendulum).environment(env_config={**settings, "quiet": True})
        train(config, options.folder, steps=options.steps, listen=options.listen, save_every=10)
        if not options.listen:
            deploy(WatchedPendulum(settings), f"{options.folder}/best.onnx")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
