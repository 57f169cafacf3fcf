"""The tests' fault injection at full size, 100,000 episodes on faulty motors, and as many from 16 threads."""

import argparse
import logging
import time
from collections import Counter

from testkit.crowds import sixteen_threads
from testkit.faults import CASES, inject

from . import motor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="SAMPLER", help="run only these samplers' share, or `motor`")
    options = parser.parse_args()
    logging.getLogger("safe_external_env").disabled = True
    faults, outcomes = Counter(), Counter()
    for index, (sampler, on_limit) in enumerate(CASES):
        if options.only and sampler not in options.only:
            continue
        episodes, began = len(range(index, options.episodes, len(CASES))), time.monotonic()
        struck, closed = inject(sampler, episodes, options.seed + index, on_limit, rate=0.003)
        print(f"{sampler}, {on_limit}: {episodes} episodes held in {time.monotonic() - began:.0f} s", flush=True)
        faults += struck
        outcomes += closed
    if faults:
        print(f"Faults: {dict(faults)}\nOutcomes: {dict(outcomes)}", flush=True)
    if not options.only or "motor" in options.only:
        motor.measure(options.episodes // 10, options.seed)
    if options.only and "base_env" not in options.only:
        return
    sixteen_threads(episodes=options.episodes // 160)
    print(f"16 threads: {options.episodes // 160 * 16} episodes lost no step, reward or ending")


if __name__ == "__main__":
    main()
