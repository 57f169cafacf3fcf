"""What the tests of several promises do as a driver."""

import threading
import time

from testkit.envs import eventually, obs

from .places import PATIENCE

#: How long a test watches for something that must not happen. A busy machine can only make such a test pass.
GLANCE = 0.1
#: A timeout that must not pass between two calls, though a busy machine holds the driver up.
LONG = 1.2


def step(episode, count=1):
    for t in range(count):
        episode.get_action(obs(t))
        episode.log_returns(1)


def play_episode(driver, episode_id=None, steps=2, **options):
    with driver.episode(episode_id, **options) as episode:
        step(episode, steps)
        episode.end(obs(steps))


def outcomes(env, count):
    """By the id that the driver gave, once the hook of ``env`` has been given so many reports."""
    eventually(lambda: len(env.reports) >= count, PATIENCE)
    assert len(env.reports) == count
    return {drivers_id(report): report.outcome for report in env.reports}


def report_of(env, episode_id):
    eventually(lambda: episode_id in map(drivers_id, env.reports[:]), PATIENCE)
    [report] = [report for report in env.reports if drivers_id(report) == episode_id]
    return report


def drivers_id(report):
    """A server's id for the episode "a" is like "client-1/a#1"."""
    return report.episode_id.rpartition("/")[2].partition("#")[0]


def still_blocked(call):
    call.join(GLANCE)
    return call.blocked


def wait_until_starved(site, progress):
    """Wait until the stalled trainer has stopped, and then until the driver's ``progress()`` has too."""
    assert site.trainer.asleep.wait(PATIENCE)
    before = None
    while before != progress():
        before = progress()
        time.sleep(GLANCE)


class HeldHook:
    """A hook that does not return for the episode "held" until it is released, or its ``with`` block is left."""

    def __init__(self):
        self.entered, self._released = threading.Event(), threading.Event()
        self.release = self._released.set

    def __call__(self, report):
        if report.episode_id == "held":
            self.entered.set()
            self._released.wait(2 * PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()
