import inspect
import sys
import threading

import pytest

from safe_external_env import EpisodeClosedError, TooManyEpisodesError
from safe_external_env.core import start
from testkit.clock import Call, Latch
from testkit.envs import Rig, act, obs


def test_the_error_names_each_holder_and_the_ways_out(clock):
    with Rig(max_concurrent=1, clock=clock) as env:
        _, line = env.start_episode("holder"), inspect.currentframe().f_lineno
        clock.advance(7)
        env.log_returns("holder", 0)
        clock.advance(2)
        with pytest.raises(TooManyEpisodesError) as refusal:
            env.start_episode()
        holder = f"'holder': age 9.0 s, idle 2.0 s, 0 steps, started by thread 'MainThread' at {__file__}:{line}"
        for part in (holder, "max_concurrent=1", "with self.episode()", "'wait'", "'evict'", "idle_timeout"):
            assert part in str(refusal.value)
        assert (env.episode_stats().started, env.episode_stats().rejected) == (1, 1)
        assert repr(env) == "<Rig 1/1 episodes open>"


def test_an_ended_episode_does_not_count_though_no_sampler_has_read_it():
    with Rig(max_concurrent=1) as env:
        for _ in range(3):
            episode_id = env.start_episode()
            env.log_action(episode_id, obs(0), 1)
            env.end_episode(episode_id, obs(1))
        assert (env.episode_stats().ended, env.episode_stats().unread_steps) == (3, 6)


def test_the_default_is_no_limit():
    with Rig() as env:
        for number in range(10_000):
            env.start_episode(str(number))
        assert env.episode_stats().open == 10_000
    assert len(env.reports) == 10_000


def test_waiters_are_served_in_order_and_a_newcomer_does_not_jump_the_queue(clock):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("0")
        waiters = [clock.call(env.start_episode, str(number)) for number in (1, 2, 3)]
        clock.hold(waiters[0])
        env.end_episode("0", None)
        with pytest.raises(TooManyEpisodesError, match="3 other starts are waiting"):
            env.start_episode(timeout=0)
        clock.release(waiters[0])
        for number in (1, 2, 3):
            assert [episode.episode_id for episode in env.open_episodes()] == [str(number)]
            env.end_episode(str(number), None)
            clock.settle()


def test_a_wait_times_out_and_the_next_in_line_still_gets_the_slot(clock):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        hasty, patient = clock.call(env.start_episode, timeout=5), clock.call(env.start_episode, "patient")
        clock.advance(4.9)
        assert hasty.blocked
        clock.advance(0.1)
        with pytest.raises(TooManyEpisodesError):
            hasty.result()
        env.end_episode("holder", None)
        assert patient.result() == "patient"


def test_waiters_are_bounded(clock, monkeypatch):
    monkeypatch.setattr(start, "MAX_WAITERS", 2)
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode()
        assert all(clock.call(env.start_episode).blocked for _ in range(2))
        with pytest.raises(TooManyEpisodesError, match="2 other starts"):
            env.start_episode()


def test_eviction_takes_the_episode_that_was_idle_longest(clock, caplog):
    with Rig(max_concurrent=3, on_limit="evict", clock=clock) as env:
        for name in ("waits", "active", "idle"):
            env.start_episode(name)
        clock.call(env.get_action, "waits", obs(0))
        clock.advance(1)
        act(env, clock, "active", obs(0))
        env.start_episode("new")
        assert env.outcomes == {"idle": "evicted"}
        clock.settle()  # The slot is free before the line is logged.
        assert f"'idle' was evicted to make room for episode 'new'. Thread 'MainThread' started it at {__file__}" in (
            caplog.text
        )
        with pytest.raises(EpisodeClosedError, match=r"evicted 0\.0 s ago, to make room for episode 'new'"):
            env.log_returns("idle", 1)


def test_an_episode_that_waits_for_the_policy_is_evicted_if_no_other_can_be(clock):
    with Rig(max_concurrent=1, on_limit="evict", clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        env.start_episode()
        with pytest.raises(EpisodeClosedError, match="evicted"):
            call.result()


def test_a_start_with_a_used_id_evicts_nothing():
    with Rig(max_concurrent=1, on_limit="evict") as env:
        env.start_episode("a")
        with pytest.raises(ValueError, match="already started"):
            env.start_episode("a")
        assert env.reports == []


def test_two_evicting_starts_behind_one_slow_hook_both_get_through(clock):
    latch = Latch(clock)
    with Rig(max_concurrent=1, on_limit="evict", clock=clock, hook=lambda report: latch.wait()) as env:
        env.start_episode("a")
        calls = [clock.call(env.start_episode, name) for name in "bc"]
        assert all(call.blocked for call in calls)
        latch.open()
        assert [call.result() for call in calls] == ["b", "c"]
        assert env.outcomes == {"a": "evicted", "b": "evicted"}


@pytest.mark.parametrize("on_limit", ["raise", "wait", "evict"])
def test_sixteen_threads_never_hold_four_of_three_slots(on_limit):
    """An episode holds its slot until its hook returns, so the hook is where the count goes down."""
    lock, holding, released, most = threading.Lock(), set(), set(), [0]

    def hook(report):
        with lock:
            holding.discard(report.episode_id)
            released.add(report.episode_id)

    def fight():
        for _ in range(150):
            try:
                with env.episode() as episode:
                    with lock:
                        if episode.id not in released:
                            holding.add(episode.id)
                        most[0] = max(most[0], len(holding), env.episode_stats().open)
                    threading.Event().wait(1e-5)  # Lets the others at the limit.
                    episode.end(None)
            except (TooManyEpisodesError, EpisodeClosedError):
                pass

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with Rig(max_concurrent=3, on_limit=on_limit, hook=hook) as env:
            for call in [Call(fight) for _ in range(16)]:
                call.result(100)
    finally:
        sys.setswitchinterval(interval)
    stats = env.episode_stats()
    assert most == [3]
    assert stats.started + stats.rejected == 16 * 150
    assert stats.started == stats.ended + stats.evicted == len(env.reports) == len(released)
