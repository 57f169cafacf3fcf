"""A driver is never kept waiting beyond its timeouts, and a dead policy ends in the safe stop."""

import asyncio
import contextlib
import itertools
import threading
import time

import pytest

from safe_external_env import ActionTimeoutError, EpisodeClosedError
from safe_external_env.core import step_queue
from safe_external_env.remote.client import relay
from testkit.clock import Call
from testkit.envs import eventually, obs

from .driving import LONG, outcomes, play_episode, report_of, step, still_blocked
from .places import (
    CLIENT_REMOTE,
    CONNECT_LOCAL,
    CONNECTS,
    FALLBACKS,
    LINKS,
    PATIENCE,
    RUNNER,
    RUNNERS,
    everywhere,
)

ACTION_TIMEOUT = 0.2
FALLBACK = 3


def errors_of_a_dead_policy(place):
    """After a fallback, a server still waits for the action. Its timeout may then pass between the driver's calls."""
    return (ActionTimeoutError, EpisodeClosedError) if place.mode == "remote" else ActionTimeoutError


def for_patience():
    """Counts, and fails the test once it has gone on for too long."""
    give_up = time.monotonic() + PATIENCE / 3
    for number in itertools.count():
        assert time.monotonic() < give_up, "the driver was never stopped"
        yield number


@everywhere()
def test_a_timeout_with_no_fallback_aborts_only_when_it_passes(place):
    with place.open() as site:
        with site.driver.episode("served") as episode:
            episode.get_action(obs(0), timeout=60)
            episode.end(obs(1))
        with site.stalled(), site.driver.episode("late") as episode:
            with pytest.raises(ActionTimeoutError):
                for _ in for_patience():
                    began = time.monotonic()
                    episode.get_action(obs(0), timeout=0.05)
            assert time.monotonic() - began >= 0.05
            assert isinstance(report_of(site.driver, "late").error, ActionTimeoutError)
            pytest.raises(EpisodeClosedError, episode.get_action, obs(1))
        play_episode(site.driver, "afterwards")
        assert outcomes(site.env, 3) == {"served": "ended", "late": "aborted", "afterwards": "ended"}


@everywhere()
def test_action_timeout_aborts_a_call_that_has_no_timeout_of_its_own(place):
    with place.open(action_timeout=ACTION_TIMEOUT) as site, site.stalled(), site.driver.episode("late") as episode:
        with pytest.raises(ActionTimeoutError):
            for _ in for_patience():
                step(episode)
        assert isinstance(report_of(site.driver, "late").error, ActionTimeoutError)


@everywhere(among=CONNECTS)
def test_so_does_the_servers(place):
    with place.open(server={"action_timeout": ACTION_TIMEOUT}) as site, site.stalled():
        with pytest.raises(ActionTimeoutError), site.driver.episode("late") as episode:
            for _ in for_patience():
                step(episode)
        assert isinstance(report_of(site.driver, "late").error, ActionTimeoutError)


@everywhere(FALLBACKS)
def test_fallbacks_carry_an_episode_through_a_stall_and_are_counted(place):
    def late():
        return site.driver.episode_stats().late_actions

    def is_late(timeout):
        before = late()
        action = episode.get_action(obs(0), timeout=timeout, fallback=FALLBACK)
        episode.log_returns(1)
        assert late() == before or action == FALLBACK
        return late() > before

    with place.open() as site, site.driver.episode("a") as episode:
        with site.stalled():
            eventually(lambda: is_late(0.005) and late() >= 5 and site.trainer.asleep.is_set())
        assert not is_late(PATIENCE)
        episode.end(obs(1))
        assert outcomes(site.driver, 1) == outcomes(site.env, 1) == {"a": "ended"}
        assert site.env.episode_stats().late_actions == late()


@everywhere(FALLBACKS)
@pytest.mark.parametrize("length", [3, 10**9], ids=["short episodes", "one long episode"])
def test_a_dead_policy_reaches_the_safe_stop(place, length):
    def drive():
        while True:
            with site.driver.episode() as episode:
                for _ in range(length):
                    episode.get_action(obs(0), timeout=0.005, fallback=FALLBACK)
                    episode.log_returns(1)
                episode.end(obs(1))

    def cannot_start():
        """As safe: a local client that is a whole window ahead of the trainer."""
        before = site.driver.episode_stats()
        return (
            place.mode == "local"
            and before.late_actions
            and still_blocked(driving)
            and before.open == 0
            and site.driver.episode_stats() == before
        )

    with place.open(action_timeout=ACTION_TIMEOUT) as site, site.stalled():
        driving = Call(drive)
        eventually(lambda: not driving.blocked or cannot_start(), PATIENCE / 2)
        if not driving.blocked:
            pytest.raises(errors_of_a_dead_policy(place), driving.result)
            eventually(lambda: any(isinstance(report.error, ActionTimeoutError) for report in site.driver.reports[:]))
            assert site.driver.episode_stats().open == 0


@everywhere(FALLBACKS, slow=RUNNERS)
def test_a_policy_that_is_only_late_now_and_then_is_not_taken_for_dead(place):
    with place.open(action_timeout=LONG) as site, site.driver.episode() as episode:
        until = time.monotonic() + 1.4 * LONG
        while time.monotonic() < until:
            episode.get_action(obs(0), timeout=0, fallback=FALLBACK)
            episode.get_action(obs(1), timeout=PATIENCE, fallback=FALLBACK)
            time.sleep(0.05)
        assert site.driver.episode_stats().late_actions and not site.driver.reports


@everywhere()
@pytest.mark.parametrize("timeout", ["action_timeout", "idle_timeout"])
def test_a_frozen_loop_does_not_keep_the_motor_on(place, timeout):
    """Under ``action_timeout`` the task's action never comes. Under ``idle_timeout`` it comes, and is never read."""

    async def drive():
        with contextlib.suppress(ActionTimeoutError, EpisodeClosedError):
            async with site.driver.episode() as episode:
                while True:
                    steps.append(await episode.get_action(obs(0)))

    async def until_the_task_is_starved():
        """Counts the loop's turns, not seconds, since a busy machine may take any time to open the episode."""
        quiet_turns = 0
        while quiet_turns < 20 and not stopped.is_set():
            before = len(steps)
            await asyncio.sleep(ACTION_TIMEOUT / 40)
            waits = site.trainer.asleep.is_set() and site.driver.episode_stats().open and len(steps) == before
            quiet_turns = quiet_turns + 1 if waits else 0

    async def main():
        task = asyncio.ensure_future(drive())
        while timeout == "action_timeout":
            await until_the_task_is_starved()
            before = len(steps)
            if stopped.wait(PATIENCE / 6):  # Freezes the loop.
                break
            await until_the_task_is_starved()
            assert len(steps) > before  # Its action was only slow to come, so this freeze showed nothing.
        while timeout == "idle_timeout" and not steps and not stopped.is_set():
            await asyncio.sleep(0.005)
        in_time = stopped.wait(PATIENCE / 6)  # Freezes the loop.
        task.cancel()
        await asyncio.wait([task])
        assert in_time

    stopped, steps = threading.Event(), []
    with place.open(hook=lambda report: stopped.set(), **{timeout: ACTION_TIMEOUT}) as site:
        stall = site.stalled() if timeout == "action_timeout" else contextlib.nullcontext()
        with stall:
            asyncio.run(main())


@everywhere(among=[*RUNNERS, CLIENT_REMOTE.behind(RUNNER), CONNECT_LOCAL])
def test_under_realtime_actions_keep_coming_through_an_update(place):
    with place.open(realtime=True) as site, site.stalled(), site.driver.episode() as episode:
        while not site.trainer.asleep.is_set():
            step(episode)
            site.trainer.asleep.wait(0.001)
        for _ in range(300):  # More than a local client's window, without realtime.
            episode.get_action(obs(0), timeout=PATIENCE)


@pytest.fixture
def lead(place, monkeypatch):
    """How many steps a rig makes for a realtime server whose sampler has stopped. The bounds are lowered, for speed."""
    window, unread = relay.LOCAL_WINDOW + 50, 40
    monkeypatch.setattr(relay, "WINDOW", window)
    monkeypatch.setattr(step_queue, "MAX_UNREAD_STEPS", unread)
    return range(window + unread, window + 3 * unread) if place.mode == "local" else range(1)


@everywhere(among=LINKS)
def test_when_a_realtime_servers_sampler_stops_a_rig_waits_with_its_episode_open(place, lead):
    def drive():
        for t in range(lead.stop):
            actions.append(episode.get_action(obs(t)))

    actions = []
    with place.open(realtime=True) as site, site.driver.episode("a") as episode:
        with site.stalled():
            assert site.trainer.asleep.wait(PATIENCE)
            driving = Call(drive)
            eventually(lambda: len(actions) >= lead.start)
            assert still_blocked(driving) and len(actions) in lead
            assert site.driver.episode_stats().open == 1
        driving.result(PATIENCE)
        episode.end(obs(0))
        assert outcomes(site.env, 1) == {"a": "ended"}
        eventually(lambda: len(site.trainer.rows) == lead.stop)


@everywhere(among=LINKS)
@pytest.mark.parametrize("options", [{}, {"timeout": 0.005, "fallback": FALLBACK}], ids=["no fallback", "fallback"])
def test_with_action_timeout_it_reaches_the_safe_stop_instead(place, lead, options):
    with place.open(realtime=True, server={"action_timeout": ACTION_TIMEOUT}) as site, site.stalled():
        assert site.trainer.asleep.wait(PATIENCE)
        errors = errors_of_a_dead_policy(place) if options else ActionTimeoutError
        with pytest.raises(errors), site.driver.episode("a") as episode:
            for _ in for_patience():
                episode.get_action(obs(0), **options)
        report = report_of(site.driver, "a")
        assert isinstance(report.error, ActionTimeoutError)
        assert report.steps - site.driver.episode_stats().late_actions <= lead.stop
