"""A pause holds back starts until ``resume``. With ``abort``, it also closes what is open."""

import time

import pytest

from safe_external_env import EpisodeClosedError, TooManyEpisodesError
from testkit.clock import Call
from testkit.envs import eventually, obs

from .driving import LONG, HeldHook, outcomes, play_episode, report_of, step, still_blocked
from .places import (
    CONNECTS,
    LINKS,
    PATIENCE,
    PLACES,
    RUNNERS,
    TRAINING,
    case,
    everywhere,
)

#: A link can be paused at its server, and a connected env can be by itself. A ``PolicyClient`` has no ``pause``.
each_end = pytest.mark.parametrize(
    ("place", "end"),
    [case(place, "env", slow=place in RUNNERS) for place in PLACES]
    + [case(place, "driver", name="at the rig") for place in CONNECTS],
)


@each_end
@pytest.mark.parametrize("on_limit", ["raise", "evict"])
def test_open_episodes_finish_and_starts_wait_whatever_on_limit_is(place, end, on_limit):
    with place.open(max_concurrent=1, on_limit=on_limit) as site:
        paused = getattr(site, end)
        with site.driver.episode("open") as episode:
            paused.pause()
            assert paused.episode_stats().paused
            start = Call(site.driver.start_episode, "next")
            assert still_blocked(start)
            step(episode, 2)
            episode.end(obs(2))
        pytest.raises(TooManyEpisodesError, site.driver.start_episode, timeout=0.05).match("paused")
        assert outcomes(site.env, 1) == {"open": "ended"}  # First, since a client's end may still be on its way.
        assert start.blocked
        paused.resume()
        assert start.result() == "next" and not paused.episode_stats().paused


@each_end
def test_a_start_that_was_waiting_for_a_slot_does_not_slip_through(place, end):
    with place.open(max_concurrent=1, on_limit="wait") as site:
        site.driver.start_episode("holder")
        start = Call(site.driver.start_episode, "next")
        eventually(lambda: site.env.episode_stats().waiting)
        getattr(site, end).pause(abort=True)
        assert outcomes(site.driver, 1) == {"holder": "aborted"} and still_blocked(start)
        getattr(site, end).resume()
        assert start.result() == "next"
        site.driver.get_action("next", obs(0))


@each_end
def test_abort_runs_the_hook_and_tells_the_driver_why(place, end):
    hook = HeldHook()
    with place.open(hook=hook) as site, hook, site.driver.episode("held") as episode:
        step(episode, 2)
        pausing = Call(getattr(site, end).pause, abort=True)
        assert hook.entered.wait(PATIENCE)
        if getattr(site, end) is site.driver:
            assert still_blocked(pausing)
        hook.release()
        pausing.result()
        assert outcomes(site.driver, 1) == outcomes(site.env, 1) == {"held": "aborted"}
        pytest.raises(EpisodeClosedError, episode.get_action, obs(2)).match("pause")


@everywhere(among=TRAINING)
def test_training_goes_on_after_a_pause_longer_than_every_timeout(place):
    with place.open(idle_timeout=LONG, action_timeout=LONG) as site:
        with site.driver.episode("before") as episode:
            step(episode, 3)
            site.env.pause(abort=True)
        after = Call(play_episode, site.driver, "after", steps=4)
        time.sleep(1.2 * LONG)
        site.env.resume()
        after.result()
        assert outcomes(site.env, 2) == {"before": "aborted", "after": "ended"}
        rows = site.rows()
        assert sum(row.reward for row in rows) + site.env.episode_stats().lost_steps == 7
        assert site.driver.episode_stats().lost_steps == site.env.episode_stats().lost_steps


@everywhere(among=LINKS)
def test_one_rig_is_paused_by_its_name_also_when_it_comes_back_and_the_others_go_on(place):
    with place.open(name="left", max_concurrent=2, on_limit="wait") as site:
        right = site.join(name="right")
        site.driver.start_episode("a")
        with right.episode() as episode:
            site.env.pause(rig="left", abort=True)
            assert report_of(site.driver, "a").outcome == "aborted"
            step(episode)
        site.driver.close()
        left = site.join(name="left")
        start = Call(left.start_episode, "b")
        assert still_blocked(start)
        with right.episode(timeout=PATIENCE), right.episode(timeout=PATIENCE):  # The paused start holds no slot.
            assert start.blocked
        site.env.resume(rig="left")
        assert start.result() == "b"


@everywhere(among=CONNECTS)
def test_a_rig_that_pauses_itself_holds_no_slot_of_the_server(place):
    with place.open(max_concurrent=1, on_limit="wait") as site:
        site.driver.pause()
        start = Call(site.driver.start_episode, "a")
        assert still_blocked(start)
        play_episode(site.join(), timeout=PATIENCE / 3)
        site.driver.resume()
        assert start.result() == "a"
