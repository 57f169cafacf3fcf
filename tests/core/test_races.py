"""Each race, in both orders, forced by holding one thread in its wait."""

import queue

import pytest

from safe_external_env import ActionTimeoutError, EpisodeClosedError, InvalidStepError, TooManyEpisodesError
from safe_external_env.core import start, step_queue
from testkit.clock import Call, Latch
from testkit.envs import Rig, act, answer, eventually, lifecycle, obs, waiting_steps


def reaper(clock):
    """While no call is blocked, it is the one thread that waits on the clock."""
    clock.settle()
    [thread] = clock._waits
    return thread


@pytest.mark.parametrize("on_limit", ["raise", "wait", "evict"])
def test_a_start_that_wakes_before_the_reaper_gets_the_expired_episodes_slot(clock, on_limit):
    with Rig(max_concurrent=1, on_limit=on_limit, idle_timeout=1, clock=clock) as env:
        env.start_episode("a")
        thread = reaper(clock)
        clock.hold(thread)
        clock.advance(5)
        call = clock.call(env.start_episode, "b")
        clock.release(thread)
        assert call.result() == "b"
        assert env.outcomes == {"a": "reaped"}


@pytest.mark.parametrize("call", ["end", "get_action", "log_action", "log_returns", "keep_alive", "leaving", "close"])
def test_expiry_is_final_though_the_driver_wakes_before_the_reaper(clock, call):
    with Rig(idle_timeout=1, clock=clock) as env:
        with env.episode("a") as episode:
            act(env, clock, "a", obs(0))
            thread = reaper(clock)
            clock.hold(thread)
            clock.advance(5)
            arguments = {"log_action": (obs(1), 1), "log_returns": (1,), "keep_alive": ()}.get(call, (obs(1),))
            if call == "close":
                closing = Call(env.close)  # It joins the reaper, so it cannot settle while that is held.
                eventually(lambda: env.reports)
            elif call != "leaving":
                with pytest.raises(EpisodeClosedError, match="reaped"):
                    getattr(episode, call)(*arguments)
        clock.release(thread)
        if call == "close":
            closing.result()
        assert [report.outcome for report in env.reports] == ["reaped"]
        assert [step.terminated for step in waiting_steps(env)] == [False]


def test_the_reaper_beats_an_end_that_comes_during_its_hook(clock):
    latch = Latch(clock)
    with Rig(idle_timeout=1, clock=clock, hook=lambda report: latch.wait()) as env:
        act(env, clock, env.start_episode("a"), obs(0))
        clock.advance(1)
        with pytest.raises(EpisodeClosedError, match="reaped"):
            env.end_episode("a", obs(1))
        latch.open()
        assert [report.outcome for report in env.reports] == ["reaped"]
        assert [step.terminated for step in waiting_steps(env)] == [False]


@pytest.mark.parametrize("order", ["slot first", "timeout first"])
def test_a_slot_that_frees_as_its_waiter_times_out_is_not_lost(clock, order):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        waiter = clock.call(env.start_episode, "waiter", timeout=1)
        clock.hold(waiter)
        events = [lambda: env.end_episode("holder", None), lambda: clock.advance(1)]
        for event in events if order == "slot first" else reversed(events):
            event()
        clock.release(waiter)
        assert waiter.result() == "waiter"
        assert (env.episode_stats().open, env.episode_stats().rejected) == (1, 0)


def test_a_waiter_that_fails_passes_its_slot_on(clock):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        first, twin, third = (clock.call(env.start_episode, name) for name in ("same", "same", "third"))
        clock.hold(twin)
        env.end_episode("holder", None)
        env.end_episode(first.result(), None)
        clock.release(twin)
        with pytest.raises(EpisodeClosedError, match="already completed"):
            twin.result()
        assert third.result() == "third"


def test_a_late_action_is_never_handed_to_the_next_request(clock):
    with Rig(action_timeout=1, clock=clock) as env:
        first = clock.call(env.get_action, env.start_episode("a"), obs(0))
        [late] = waiting_steps(env)
        clock.advance(1)
        with pytest.raises(queue.Empty):
            first.result()
        with pytest.raises(EpisodeClosedError, match="ActionTimeoutError"):
            env.get_action("a", obs(1))  # Upstream's retry.

        second = clock.call(env.get_action, env.start_episode("b"), obs(2))
        answer(env, late, 1)
        clock.settle()
        assert second.blocked
        answer(env, waiting_steps(env)[-1], 2)
        assert second.result() == 2
        assert env.outcomes == {"a": "aborted"}
        assert isinstance(env.reports[0].error, ActionTimeoutError)


def test_an_action_that_comes_at_the_timeout_is_used(clock):
    with Rig(action_timeout=1, clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        clock.hold(call)
        clock.advance(1)
        answer(env, *waiting_steps(env), 3)
        clock.release(call)
        assert call.result() == 3


def test_an_action_is_withheld_if_the_hook_has_run_since(clock):
    with Rig(max_concurrent=1, on_limit="evict", clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        clock.hold(call)
        answer(env, *waiting_steps(env), 3)
        env.start_episode()
        clock.release(call)
        with pytest.raises(EpisodeClosedError):
            call.result()
        assert env.reports[0].steps == 0


def test_a_timed_out_step_that_nobody_read_becomes_the_last(clock):
    with Rig(action_timeout=1, clock=clock) as env:
        act(env, clock, env.start_episode("a"), obs(0))
        env.log_returns("a", 5, {"k": 1})
        clock.call(env.get_action, "a", obs(1))
        clock.call(env.get_action, env.start_episode("never acted"), obs(9))
        clock.advance(1)
        [step] = waiting_steps(env)
        [turn] = step.turns.values()
        assert (step.last, turn.observation[0], turn.reward, turn.info, turn.truncated) == (True, 1, 5, {"k": 1}, True)


def test_two_threads_cannot_step_one_episode(clock):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode("a"), obs(0))
        with pytest.raises(InvalidStepError, match="already waiting"):
            env.get_action("a", obs(1))
        answer(env, *waiting_steps(env), 6)
        assert call.result() == 6


def test_get_actions_keeps_the_others_when_one_episode_closes_in_the_wait(clock):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_actions, {env.start_episode(name): obs(0) for name in "ab"})
        env.end_episode("a", obs(1))
        answer(env, *waiting_steps(env), 5)
        assert call.result() == {"b": 5}
        with pytest.raises(EpisodeClosedError, match="'a' has already completed"):
            call.result()["a"]
        with pytest.raises(EpisodeClosedError):
            env.get_actions({"b": obs(1), "a": obs(1)})
        assert waiting_steps(env) == []


def test_a_start_straight_after_a_reap_waits_for_the_hook_but_not_for_ever(clock):
    latch = Latch(clock)
    with Rig(max_concurrent=1, idle_timeout=100, clock=clock, hook=lambda report: latch.wait()) as env:
        env.start_episode()
        clock.advance(100)
        refused = clock.call(env.start_episode)
        clock.advance(start.HOOK_GRACE)
        with pytest.raises(TooManyEpisodesError, match="on_episode_closed is still running"):
            refused.result()
        admitted = clock.call(env.start_episode, "next")
        latch.open()
        assert admitted.result() == "next"


def test_a_logger_that_outruns_the_sampler_is_made_to_wait(clock, monkeypatch):
    monkeypatch.setattr(step_queue, "MAX_UNREAD_STEPS", 3)
    with Rig(clock=clock) as env:
        env.start_episode("a")
        calls = [clock.call(env.log_action, "a", obs(t), 1) for t in range(4)]
        assert [call.blocked for call in calls] == [False, False, False, True]
        steps = waiting_steps(env)
        assert [step.turns["agent0"].observation[0] for step in steps] == [0, 1, 2, 3]
        answer(env, steps[-1], 0)
        assert calls[-1].result() is None


def test_a_finalizer_or_signal_that_breaks_into_the_lock_does_not_deadlock(clock):
    env = Rig(clock=clock)
    episode = env.episode("a").__enter__()
    env.start_episode("b")
    with lifecycle(env).lock:
        episode.__exit__(GeneratorExit, GeneratorExit(), None)
        env.close()
        assert env.episode_stats().open == 2  # Nothing changed under the interrupted code.
    clock.settle()
    assert env.outcomes == {"a": "aborted", "b": "aborted"}
