"""Feeds the decoder damaged frames: it may only refuse them, and must be quick about it.

python -m benchmarks.fuzz_wire --seconds 600
"""

import argparse
import resource

from testkit.fuzz import fuzz

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    read, refused, slowest = fuzz(options.seed, seconds=options.seconds)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{read:,} frames read, {refused:,} refused; slowest {1e3 * slowest:.0f} ms; peak memory {peak:.0f} MB")
