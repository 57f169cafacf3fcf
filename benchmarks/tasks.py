"""Concurrent asyncio episodes on the runner: the threads that they take, and the forward passes that they share."""

import time

from testkit.crowds import serve_a_crowd

STEPS = 5


def main():
    for count in (50, 500, 5_000):
        began = time.perf_counter()
        threads, passes = serve_a_crowd(count, STEPS)
        print(
            f"{count} episodes: {threads} threads added; {sum(passes)} actions in {len(passes)} forward passes, "
            f"the largest of {max(passes)}; {time.perf_counter() - began:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
