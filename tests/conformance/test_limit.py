"""At most ``max_concurrent`` episodes are open or closing. Over a link, that is of all clients together."""

import contextlib
import threading
import time

import pytest

from safe_external_env import EpisodeClosedError, TooManyEpisodesError
from testkit.clock import Call
from testkit.envs import eventually, obs

from .driving import HeldHook, outcomes, still_blocked
from .places import (
    CONCURRENT_EPISODES,
    CONNECTS,
    LINKS,
    PATIENCE,
    RUNNERS,
    WITH_RAY,
    everywhere,
)

each_on_limit = pytest.mark.parametrize("on_limit", ["raise", "wait", "evict"])


def rival(site, **options):
    """Who competes for the slots: another client, where there can be one."""
    return site.join(**options) if site.place.link else site.driver


@everywhere()
def test_under_raise_a_start_at_the_limit_is_refused_and_costs_the_holders_nothing(place):
    with place.open(max_concurrent=2) as site:
        driver, other = site.driver, rival(site)
        driver.start_episode("first")
        driver.start_episode("second")
        for starter in (driver, other):
            pytest.raises(TooManyEpisodesError, starter.start_episode).match("max_concurrent=2")
        driver.get_action("first", obs(0))
        driver.end_episode("first", obs(1))
        driver.start_episode("third")  # At once: its own end has made room.
        stats = site.env.episode_stats()
        assert (stats.started, stats.open, stats.rejected) == (3, 2, 2)
        assert outcomes(driver, 1) == {"first": "ended"}


@everywhere()
def test_under_wait_starts_take_their_turns_in_order_of_arrival(place):
    with place.open(max_concurrent=1, on_limit="wait") as site:
        driver, other = site.driver, rival(site)
        other.end_episode(other.start_episode(), None)  # Or its short timeout could pass while it connects.
        driver.start_episode("holder")
        pytest.raises(TooManyEpisodesError, other.start_episode, timeout=0.05)
        eventually(lambda: site.env.episode_stats().waiting == 0)
        first = Call(other.start_episode, "first")
        eventually(lambda: site.env.episode_stats().waiting == 1)
        second = Call(driver.start_episode, "second")
        eventually(lambda: site.env.episode_stats().waiting == 2)
        driver.end_episode("holder", None)
        assert first.result() == "first" and still_blocked(second)
        other.end_episode("first", None)
        assert second.result() == "second"


@everywhere()
def test_under_evict_the_idlest_episode_makes_room(place):
    with place.open(max_concurrent=2, on_limit="evict") as site:
        driver, other = site.driver, rival(site)
        driver.start_episode("older")
        driver.start_episode("idlest")
        driver.get_action("older", obs(0))
        eventually(lambda: site.env.open_episodes()[0].steps == 1)
        other.start_episode("newcomer")
        assert [report.episode_id for report in driver.reports] == ["idlest"]  # Safe before the newcomer moves.
        assert outcomes(site.env, 1) == outcomes(driver, 1) == {"idlest": "evicted"}
        pytest.raises(EpisodeClosedError, driver.get_action, "idlest", obs(0)).match("evicted")
        driver.get_action("older", obs(1))


def end(episode):
    episode.end(obs(1))


def fail(episode):
    raise OSError("the cable is pulled")


@everywhere(slow=RUNNERS)
@pytest.mark.parametrize(("on_limit", "close"), [("raise", end), ("wait", fail), ("evict", end), ("evict", None)])
def test_a_slot_is_held_until_the_hook_returns(place, on_limit, close):
    def hold():
        with contextlib.suppress(OSError), site.driver.episode("held") as episode:
            episode.get_action(obs(0))
            close(episode)

    hook = HeldHook()
    with place.open(max_concurrent=1, on_limit=on_limit, hook=hook) as site, hook:
        other = rival(site)
        holder = Call(hold) if close else Call(site.driver.start_episode, "held")
        eventually(lambda: site.env.episode_stats().started == 1)
        eventually(lambda: site.env.episode_stats().open == 0 if close else not holder.blocked)
        start = Call(other.start_episode, "next", timeout=PATIENCE)
        assert hook.entered.wait(PATIENCE) and still_blocked(start)
        hook.release()
        assert start.result() == "next"
        holder.result()


@everywhere(slow=WITH_RAY)
def test_so_is_the_slot_of_a_reaped_episode(place):
    hook = HeldHook()
    with place.open(max_concurrent=1, on_limit="wait", idle_timeout=0.2, hook=hook) as site, hook:
        other = rival(site)
        site.driver.start_episode("held")
        start = Call(other.start_episode, "next")
        assert hook.entered.wait(PATIENCE) and still_blocked(start)
        hook.release()
        assert start.result() == "next"


@everywhere(among=LINKS)
def test_a_client_that_closes_holds_its_slot_until_its_hook_returns(place):
    hook = HeldHook()
    with place.open(max_concurrent=1, on_limit="wait", hook=hook) as site, hook:
        other = site.join()
        site.driver.start_episode("held")
        start, closing = Call(other.start_episode, "next"), Call(site.driver.close)
        assert hook.entered.wait(PATIENCE) and still_blocked(start)
        hook.release()
        assert start.result() == "next"
        closing.result()


@everywhere(among=CONNECTS)
@each_on_limit
def test_a_connected_env_keeps_a_limit_of_its_own_too(place, on_limit):
    with place.open() as site:
        driver = site.join(max_concurrent=1, on_limit=on_limit)
        driver.start_episode("first")
        if on_limit == "evict":
            driver.start_episode("second")
            assert outcomes(driver, 1) == {"first": "evicted"}
        else:
            pytest.raises(TooManyEpisodesError, driver.start_episode, "second", timeout=0.2)
        eventually(lambda: site.env.episode_stats().open == 1)  # The server keeps no slot for the other.


class Motors:
    """Counts the episodes between the return of their start and the return of their hook."""

    def __init__(self):
        self.most, self.stopped = 0, []
        self._moving, self._lock = set(), threading.Lock()

    def start(self, episode_id):
        with self._lock:
            if episode_id not in self.stopped:  # It may have been evicted already.
                self._moving.add(episode_id)
            self.most = max(self.most, len(self._moving))

    def stop(self, report):
        time.sleep(0.005)
        with self._lock:
            self._moving.discard(report.episode_id)
            self.stopped.append(report.episode_id)


@everywhere(CONCURRENT_EPISODES, slow=RUNNERS)
@each_on_limit
def test_six_threads_with_slow_hooks_never_pass_a_limit_of_two(place, on_limit):
    def work(driver):
        for number in range(6):
            with contextlib.suppress(TooManyEpisodesError, EpisodeClosedError), driver.episode() as episode:
                motors.start(episode.id)
                episode.get_action(obs(0))
                if number % 3:
                    episode.end(obs(1))

    motors = Motors()
    with place.open(max_concurrent=2, on_limit=on_limit, hook=motors.stop) as site:
        drivers = [site.driver, rival(site, hook=motors.stop), rival(site, hook=motors.stop)]
        for call in [Call(work, driver) for driver in drivers * 2]:
            call.result()
    assert 1 <= motors.most <= 2
    assert len(motors.stopped) == len(set(motors.stopped)) == sum(d.episode_stats().started for d in set(drivers))
