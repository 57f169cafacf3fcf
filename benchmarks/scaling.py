"""Time and memory for each unit of work, at ten times the usual size beside the usual size."""

import contextlib
import gc
import logging
import time
import tracemalloc

from safe_external_env import EnvClosedError, SafeExternalEnv
from safe_external_env.core.step_queue import MAX_UNREAD_STEPS
from testkit.clock import Call
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs

from .side_by_side import race, report


class Env(SafeExternalEnv):
    def __init__(self, **options):
        super().__init__(ACTIONS, OBSERVATIONS, **options)

    def run(self):
        self._safe_external_env.supervisor.stopped.wait()


def open_and_close(size):
    with Env() as env:
        for _ in range(size):
            env.start_episode()
    return size


def reap(size):
    with Env(idle_timeout=0.001) as env:
        for _ in range(size):
            env.start_episode()
        eventually(lambda: env.episode_stats().reaped == size)
    return size


def wait_in_line(size):
    with Env(max_concurrent=1, on_limit="wait") as env:
        holder = env.start_episode()
        calls = [Call(lambda: env.end_episode(env.start_episode(), None)) for _ in range(size)]
        env.end_episode(holder, None)
        for call in calls:
            call.result()
    return size


def close_on_blocked_threads(size):
    def drive():
        with contextlib.suppress(EnvClosedError), env.episode() as episode:
            episode.get_action(obs(0))

    with Env() as env:
        env.on_episode_closed = lambda report: time.sleep(0.002)
        calls = [Call(drive) for _ in range(size)]
        eventually(lambda: env.episode_stats().unread_steps == size)
    for call in calls:
        call.result()
    return size


def one_batch(size):
    with Env() as env:
        adapter = env.to_base_env()
        call = Call(env.get_actions, {env.start_episode(): obs(0) for _ in range(size)})
        adapter.send_actions({env_id: {"agent0": 0} for env_id in adapter.poll()[0]})
        return len(call.result())


def log_with_no_sampler(size):
    """Tries to log ``size`` steps. Past the bound on unread steps, the call waits."""
    with Env() as env:
        episode_id = env.start_episode()
        call = Call(lambda: [env.log_action(episode_id, obs(0), 0) for _ in range(size)])
        eventually(lambda: not call.blocked or env.episode_stats().unread_steps >= MAX_UNREAD_STEPS)
    return size


def reaping_delays():
    delays = []
    with Env(idle_timeout=0.01) as env:
        env.on_episode_closed = lambda report: delays.append(time.monotonic() - began - 0.01)
        for count in range(1, 201):
            began = time.monotonic()
            env.start_episode()
            eventually(lambda count=count: len(delays) == count)
    return delays


def peak_bytes(work, size):
    tracemalloc.start()
    work(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / size


def main():
    logging.getLogger("safe_external_env").disabled = True
    gc.freeze()  # Or only the larger size would pay for full collections of what Ray has imported.
    for work, size in (
        (open_and_close, 10_000),
        (reap, 3_000),
        (wait_in_line, 100),
        (close_on_blocked_threads, 100),
        (one_batch, 1_000),
        (log_with_no_sampler, 1_000),
    ):
        small, large = (f"{work.__name__}({n})" for n in (size, 10 * size))
        report(race({small: lambda w=work, n=size: w(n), large: lambda w=work, n=size: w(10 * n)}, 5), large, small)
        print(f"    bytes for each: {peak_bytes(work, 10 * size):.0f}, against {peak_bytes(work, size):.0f}")
    print(f"From an expiry to its hook, the worst of 200: {1e3 * max(reaping_delays()):.1f} ms, target 50")


if __name__ == "__main__":
    main()
