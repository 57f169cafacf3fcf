"""Timing on a noisy machine: contenders take turns, and each is compared within its own round."""

import statistics
import time


def race(contenders, rounds, clock=time.perf_counter):
    """``contenders`` maps a name to a function that does some work and returns how many units it did.

    Returns, for each name, the seconds for one unit in each round.
    """
    for work in contenders.values():
        work()
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            began = clock()
            units = work()
            times[name].append((clock() - began) / units)
    return times


def report(times, name, baseline, target=None):
    """Print the median of the rounds' ratios, and whether it is at most ``target``."""
    ratio = statistics.median(own / base for own, base in zip(times[name], times[baseline]))
    own, base = (1e6 * statistics.median(times[key]) for key in (name, baseline))
    verdict = "" if target is None else f", target {target:g}: {'met' if ratio <= target else 'MISSED'}"
    print(f"{name}: {own:.1f} us; {baseline}: {base:.1f} us; ratio {ratio:.3g}{verdict}", flush=True)
