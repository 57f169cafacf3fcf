"""100,000 faulted episodes on simulated motors, of which none may be left on. ``faults`` runs this too."""

import argparse
import logging
import time

from testkit.motor import FAULTS, LEFT_ON, OVERTOOK, STOPPED_UNAWARES, strike


def measure(episodes, seed=0, second_call=True):
    """Print what happened, and exit with an error if a promise was broken."""
    began = time.monotonic()
    events = strike(episodes, seed, second_call=second_call)
    print(f"{sum(events[fault] for fault in FAULTS)} faulted episodes in {time.monotonic() - began:.0f} s")
    print(f"Faults: { {fault: events[fault] for fault in FAULTS} }")
    print(f"Outcomes: { {outcome: events[outcome] for outcome in ('ended', 'aborted', 'reaped')} }")
    print(f"Episodes that {OVERTOOK}: {events[OVERTOOK]}")
    print(f"Motors {LEFT_ON}: {events[LEFT_ON]}; {STOPPED_UNAWARES}: {events[STOPPED_UNAWARES]}", flush=True)
    if events[LEFT_ON] or events[STOPPED_UNAWARES]:
        raise SystemExit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-second-call", action="store_true", help="show that this benchmark would notice")
    options = parser.parse_args()
    logging.getLogger("safe_external_env").disabled = True
    measure(options.episodes, options.seed, second_call=not options.without_second_call)


if __name__ == "__main__":
    main()
