"""The two soaks of the connection, at full size. They need no Ray, and fail at the first broken promise.

python -m benchmarks.connection_soak [--restarts 200] [--episodes 100000]
"""

import argparse
import logging
import sys
import time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=200, help="of the trainer, under four rigs; 0 skips this")
    parser.add_argument("--episodes", type=int, default=100_000, help="through the faulty proxy; 0 skips this")
    parser.add_argument("--upset-every", type=int, default=2000, help="episodes to each signal or restart, or 0")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    sys.modules.update(ray=None, torch=None)
    from testkit import soaks

    logging.getLogger("safe_external_env").setLevel(logging.ERROR)
    if options.restarts:
        began = time.monotonic()
        result = soaks.restarts(options.restarts, options.seed)
        print(f"No rig ended in {options.restarts} restarts, in {time.monotonic() - began:.0f} s: {result}", flush=True)
    if options.episodes:
        began = time.monotonic()
        result = soaks.faults(options.episodes, options.seed, upset_every=options.upset_every)
        print(f"The limit, the hooks and the counts held, in {time.monotonic() - began:.0f} s: {result}")


if __name__ == "__main__":
    main()
