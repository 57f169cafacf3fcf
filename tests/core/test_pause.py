"""Pauses and holds keep episodes from starting."""

import asyncio

import pytest

from safe_external_env import EnvClosedError, EpisodeClosedError, TooManyEpisodesError
from safe_external_env.core.listeners import Listener
from safe_external_env.core.pauses import OWN_PAUSE
from safe_external_env.remote.server.remote_driver import RemoteDriver
from testkit.clock import Latch
from testkit.envs import Rig, act, handle, obs, turns


@pytest.mark.parametrize("on_limit", ["raise", "wait", "evict"])
def test_an_open_episode_may_finish_and_the_next_waits_for_the_resume(clock, on_limit):
    with Rig(max_concurrent=1, on_limit=on_limit, clock=clock) as env:
        env.start_episode("open")
        env.pause()
        start = clock.call(env.start_episode, "next")
        act(env, clock, "open", obs(0))
        env.end_episode("open", obs(1))
        clock.advance(1e6)
        stats = env.episode_stats()
        assert (start.blocked, stats.paused, stats.waiting, env.outcomes) == (True, True, 1, {"open": "ended"})
        env.resume()
        assert start.result() == "next"
        stats = env.episode_stats()
        assert (stats.paused, stats.waiting, stats.rejected) == (False, 0, 0)


def test_a_start_that_times_out_says_that_it_was_the_pause(clock):
    with Rig(clock=clock) as env:
        env.pause()
        start = clock.call(env.start_episode, timeout=5)
        clock.advance(4)
        assert start.blocked
        clock.advance(1)
        error = pytest.raises(TooManyEpisodesError, start.result)
        assert error.match(r"paused.*resume\(\)") and error.value.paused
        assert (env.episode_stats().rejected, env.episode_stats().waiting) == (1, 0)


def test_a_start_that_was_waiting_for_a_slot_is_held_too_and_keeps_its_timeout(clock):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        patient, hasty = clock.call(env.start_episode, "patient"), clock.call(env.start_episode, timeout=3)
        clock.advance(2)
        env.pause()
        env.end_episode("holder", None)
        clock.advance(1)
        pytest.raises(TooManyEpisodesError, hasty.result).match("paused")
        assert patient.blocked
        env.resume()
        assert patient.result() == "patient"


def test_with_abort_it_returns_when_the_hooks_have(clock):
    latch = Latch(clock)
    with Rig(clock=clock, hook=lambda report: latch.wait()) as env:
        driver = clock.call(env.get_action, env.start_episode("a"), obs(0))
        env.start_episode("b")
        pausing = clock.call(env.pause, abort=True)
        pytest.raises(EpisodeClosedError, driver.result).match("because of a pause")
        assert pausing.blocked
        latch.open()
        pausing.result()
        assert env.outcomes == {"a": "aborted", "b": "aborted"}


def test_a_start_may_have_a_pause_of_its_own_and_then_keeps_no_other_from_a_slot(clock):
    def start(name):
        return RemoteDriver(env).start(name, started_at="a test", pause_reason=lambda: paused.get(name)).episode_id

    paused = {}
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        env.pause()
        left, right = clock.call(start, "left"), clock.call(start, "right")
        paused["left"] = "a loose belt"
        RemoteDriver(env).recheck_starts()
        env.end_episode("holder", None)
        assert right.result() == "right"
        env.end_episode("right", None)
        clock.settle()
        assert left.blocked
        paused.clear()
        RemoteDriver(env).recheck_starts()
        assert left.result() == "left"


def test_closing_wakes_a_paused_start(clock):
    with Rig(clock=clock) as env:
        env.pause()
        start = clock.call(env.start_episode)
    pytest.raises(EnvClosedError, start.result)


def test_a_hook_may_pause_and_is_never_made_to_wait_for_the_resume(clock):
    refusals = []

    def hook(report):
        env.pause(abort=True)
        refusals.append(pytest.raises(TooManyEpisodesError, env.start_episode).value.paused)

    with Rig(clock=clock, hook=hook) as env:
        clock.call(env.end_episode, env.start_episode(), None).result()
        assert refusals == [True]


def test_a_task_waits_without_blocking_its_loop_and_can_be_cancelled():
    async def enter():
        async with env.episode() as episode:
            await episode.end(None)

    async def main():
        cancelled, resumed = asyncio.create_task(enter()), asyncio.create_task(enter())
        await turns()
        cancelled.cancel()
        await turns()
        assert env.episode_stats().waiting == 1
        env.resume()
        await resumed

    with Rig() as env:
        env.pause()
        asyncio.run(main())
        assert env.episode_stats().started == 1


def test_a_subclass_may_own_the_new_names():
    class Own(Rig):
        paused = record = "mine"

        def pause(self):
            raise AssertionError("the library called the subclass's pause")

        resume = pause

    with Own() as env:
        handle(env).lifecycle.set_pause(OWN_PAUSE, "a test")
        handle(env).lifecycle.abort_for_pause(lambda episode: True, wait=False)
        handle(env).lifecycle.set_pause(OWN_PAUSE, None)
        env.end_episode(env.start_episode(), None)
        assert (env.paused, env.record, env.episode_stats().ended) == ("mine", "mine", 1)


def test_abort_must_be_a_flag():
    with Rig() as env:
        pytest.raises(TypeError, env.pause, abort="yes").match("abort must be True or False")
        assert not env.episode_stats().paused


def test_with_abort_it_also_waits_for_a_hook_that_was_running_already(clock):
    latch = Latch(clock)
    with Rig(idle_timeout=1, clock=clock, hook=lambda report: latch.wait()) as env:
        env.start_episode()
        clock.advance(1)
        pausing = clock.call(env.pause, abort=True)
        assert pausing.blocked
        latch.open()
        pausing.result()


def test_on_the_episodes_own_loop_it_waits_for_a_plain_hook(clock):
    async def main():
        async with env.episode():
            env.pause(abort=True)
            paused.append(True)

    latch, paused = Latch(clock), []
    with Rig(clock=clock, hook=lambda report: latch.wait()) as env:
        loop = clock.call(asyncio.run, main())
        assert not paused
        latch.open()
        loop.result()


def test_each_source_lifts_only_its_own_pause_and_a_listener_hears_every_change(clock):
    class Hears(Listener):
        def pauses_changed(self):
            heard.append(handle(env).lifecycle.pause_reasons())

    heard = []
    with Rig(clock=clock) as env:
        handle(env).lifecycle.listen(Hears())
        env.pause()
        handle(env).lifecycle.set_pause("server", "a loose belt")
        handle(env).lifecycle.set_pause("server", "a loose belt")
        env.resume()
        pytest.raises(TooManyEpisodesError, env.start_episode, timeout=0).match("a loose belt")
        start = clock.call(env.start_episode, "a")
        handle(env).lifecycle.set_pause("server", None)
        assert start.result() == "a"
    own, servers = {"env": "pause() was called"}, {"server": "a loose belt"}
    assert heard == [own, {**own, **servers}, servers, {}]


@pytest.mark.parametrize("timeout", [None, 0, 5])
@pytest.mark.parametrize("on_limit", ["raise", "wait", "evict"])
def test_a_hold_is_no_pause_and_outlasts_any_timeout(clock, on_limit, timeout):
    with Rig(max_concurrent=1, on_limit=on_limit, clock=clock) as env:
        handle(env).lifecycle.hold_starts(True)
        handle(env).lifecycle.hold_starts(True, "another")
        start = clock.call(env.start_episode, "a", timeout=timeout)
        clock.advance(100)
        env.resume()
        handle(env).lifecycle.hold_starts(False)
        clock.settle()
        assert start.blocked and not env.episode_stats().paused
        handle(env).lifecycle.hold_starts(False, "another")
        assert (start.result(), env.episode_stats().rejected) == ("a", 0)


def test_starts_in_line_keep_their_places_and_the_rest_of_their_timeouts_through_a_hold(clock):
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        env.start_episode("holder")
        first, second = (clock.call(env.start_episode, name, timeout=5) for name in ("first", "second"))
        clock.advance(2)
        handle(env).lifecycle.hold_starts(True)
        env.end_episode("holder", None)
        clock.advance(100)
        assert first.blocked
        handle(env).lifecycle.hold_starts(False)
        clock.advance(2)
        assert (first.result(), second.blocked) == ("first", True)
        clock.advance(1)
        pytest.raises(TooManyEpisodesError, second.result)


def test_a_hold_that_a_listener_sets_at_a_close_catches_the_very_next_start(clock):
    class Holds(Listener):
        def closed(self, *event):
            handle(env).lifecycle.hold_starts(True)

    with Rig(clock=clock) as env:
        handle(env).lifecycle.listen(Holds())
        driver = clock.call(lambda: (env.end_episode(env.start_episode(), None), env.start_episode()))
        assert (driver.blocked, env.episode_stats().started) == (True, 1)
        handle(env).lifecycle.hold_starts(False)
        driver.result()
