"""A bare ``get_action`` round trip through a ``BaseEnv``, with no policy, beside upstream's class."""

import queue
import threading

import numpy as np
from ray.rllib.env.external_env import ExternalEnv

from safe_external_env import SafeExternalEnv
from testkit.envs import ACTIONS, OBSERVATIONS

from .side_by_side import race, report


def round_trips(base, threads, idle, calls):
    class Env(base):
        def run(self):
            closing.wait()

        def close(self):
            closing.set()

    def drive(episode_id):
        observation = np.zeros(3, np.float32)
        while True:
            env.get_action(episode_id, observation)

    closing = threading.Event()
    env = Env(ACTIONS, OBSERVATIONS)
    adapter = env.to_base_env()
    for _ in range(idle):
        env.start_episode()
    for _ in range(threads):
        threading.Thread(target=quietly, args=(drive, env.start_episode()), daemon=True).start()

    def work():
        done = 0
        while done < calls:
            observations = adapter.poll()[0]
            adapter.send_actions({env_id: {"agent0": 1} for env_id in observations})
            done += len(observations)
        return done

    return work


def quietly(function, *args):
    try:
        function(*args)
    except (queue.Empty, RuntimeError):  # Upstream's own timeout, or our close at exit.
        return


def main():
    times = race(
        {
            "upstream": round_trips(ExternalEnv, 1, 0, 3000),
            "ours": round_trips(SafeExternalEnv, 1, 0, 3000),
            "ours, 10,000 idle": round_trips(SafeExternalEnv, 1, 10_000, 3000),
            "upstream, 10,000 idle": round_trips(ExternalEnv, 1, 10_000, 10),
            "upstream, 16 threads": round_trips(ExternalEnv, 16, 0, 3000),
            "ours, 16 threads": round_trips(SafeExternalEnv, 16, 0, 3000),
        },
        rounds=31,
    )
    report(times, "ours", "upstream", 1)
    report(times, "ours, 16 threads", "upstream, 16 threads", 1)
    report(times, "ours, 10,000 idle", "upstream, 10,000 idle", 0.01)
    report(times, "ours, 10,000 idle", "ours", 1.2)


if __name__ == "__main__":
    main()
