"""The threads that run hooks: many at once, none to be had, and code that breaks in on them."""

import itertools
import threading

import pytest

from testkit.clock import Latch
from testkit.envs import Rig, eventually


def before_each_hook_thread(monkeypatch, function):
    """Calls ``function`` with the count of earlier attempts, in the thread that is starting one."""
    start, attempts = threading.Thread.start, itertools.count()

    def patched(thread):
        if thread.name.endswith("-hook"):
            function(next(attempts))
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", patched)


@pytest.mark.parametrize("route", ["reaped", "aborted"])
def test_a_mass_closing_does_not_take_a_thread_for_each_episode(clock, route):
    threads = set()
    with Rig(idle_timeout=10, clock=clock, hook=lambda report: threads.add(threading.current_thread())) as env:
        for _ in range(20_000):
            env.start_episode()
        clock.advance(10 if route == "reaped" else 0)
    assert [report.outcome for report in env.reports] == [route] * 20_000
    assert len(threads) < 500


def test_stuck_hooks_among_quick_ones_hold_up_none(clock):
    latch = Latch(clock)
    with Rig(idle_timeout=10, clock=clock, hook=lambda report: report.episode_id % 7 or latch.wait()) as env:
        for number in range(300):
            env.start_episode(number)
        clock.advance(10)
        assert len(env.reports) == 300
        latch.open()


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
@pytest.mark.parametrize("refused", [0, 1])
def test_a_thread_that_is_refused_once_is_tried_again(clock, monkeypatch, error, refused):
    def refuse(attempt):
        if attempt == refused:
            raise error

    before_each_hook_thread(monkeypatch, refuse)
    latch = Latch(clock)
    with Rig(idle_timeout=10, clock=clock, hook=lambda report: latch.wait()) as env:
        for _ in range(5):
            env.start_episode()
        clock.advance(10)
        assert len(env.reports) == 5
        latch.open()


@pytest.mark.parametrize("threads_left", [0, 1])
def test_every_hook_runs_though_the_system_has_no_more_threads(monkeypatch, threads_left):
    def refuse(attempt):
        if attempt >= threads_left:
            raise RuntimeError("can't start new thread")

    before_each_hook_thread(monkeypatch, refuse)
    with Rig() as env:
        for name in "abc":
            env.start_episode(name)
    assert env.outcomes == dict.fromkeys("abc", "aborted")


def test_a_with_block_that_is_finalized_on_the_overseer_does_not_stall_it(clock, monkeypatch):
    latch = Latch(clock)
    with Rig(idle_timeout=10, clock=clock, hook=lambda report: latch.wait()) as env:

        def suspended():
            with env.episode("finalized"):
                yield

        for name in "abc":
            env.start_episode(name)
        clock.advance(5)
        generator = suspended()
        next(generator)
        before_each_hook_thread(monkeypatch, lambda attempt: attempt == 1 and generator.close())
        clock.advance(5)
        assert env.outcomes == {**dict.fromkeys("abc", "reaped"), "finalized": "aborted"}
        latch.open()


@pytest.mark.parametrize("part", ["lifecycle", "workers", "notices"])
def test_a_signal_handler_that_closes_the_env_waits_for_no_lock_of_its_own_thread(clock, part):
    def hook(report):
        raise RuntimeError("relay stuck")  # So that it needs the notices too.

    env = Rig(clock=clock, hook=hook)
    env.start_episode("motor")
    lifecycle = env._safe_external_env.lifecycle

    def interrupted_code():
        with lifecycle.lock if part == "lifecycle" else getattr(lifecycle, part)._lock:
            env.close()

    clock.call(interrupted_code).result()
    eventually(env.closing.is_set)
    assert env.outcomes == {"motor": "aborted"}
