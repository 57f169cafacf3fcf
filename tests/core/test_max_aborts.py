"""After ``max_aborts`` faults in a row, the env pauses itself."""

import contextlib

import pytest

from safe_external_env import LinkError, TooManyEpisodesError
from testkit.envs import Rig, handle


def fail(env, error=None):
    error = error or OSError("too hot")
    with contextlib.suppress(type(error)), env.episode(timeout=0):
        raise error


def test_aborts_and_reaps_count_and_the_last_error_is_logged_and_given_as_the_reason(clock, caplog):
    with Rig(max_aborts=3, idle_timeout=1, clock=clock) as env:
        fail(env), env.start_episode(), clock.advance(1)
        assert not env.episode_stats().paused
        fail(env)
        pytest.raises(TooManyEpisodesError, env.start_episode, timeout=0).match("max_aborts=3.*OSError: too hot")
        [line] = [record for record in caplog.records if "paused itself" in record.message]
        assert (line.levelname, line.exc_info[0]) == ("ERROR", OSError)


@pytest.mark.parametrize("reset", [Rig.resume, lambda env: env.end_episode(env.start_episode(), None)])
def test_a_resume_or_an_episode_that_ends_resets_the_count(reset):
    with Rig(max_aborts=2) as env:
        fail(env), reset(env), fail(env)
        assert not env.episode_stats().paused
        for _ in range(2):
            fail(env)
            assert env.episode_stats().paused
            env.resume(), fail(env)


def test_what_is_no_fault_neither_counts_nor_resets_the_count(clock):
    with Rig(max_aborts=2, max_concurrent=1, on_limit="evict", clock=clock) as env:
        fail(env)
        for error in (LinkError("lost"), KeyboardInterrupt(), SystemExit()):
            fail(env, error)
        env.start_episode("evicted"), env.start_episode("paused")
        handle(env).lifecycle.abort_for_pause(lambda episode: True, wait=True)
        assert not env.episode_stats().paused
        fail(env)
        assert env.episode_stats().paused


def test_a_shutdown_does_not_count():
    with Rig(max_aborts=1) as env:
        env.start_episode()
    assert not env.episode_stats().paused


@pytest.mark.parametrize("value", [0, 1.5, "3", True])
def test_it_must_be_a_count(value):
    pytest.raises((TypeError, ValueError), Rig, max_aborts=value).match("max_aborts must be a whole number")
