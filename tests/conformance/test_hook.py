"""``on_episode_closed`` runs once for each episode, however it closes, and waits for nothing else."""

import contextlib
import threading

import pytest

from safe_external_env import EnvClosedError
from testkit.clock import Call
from testkit.envs import obs

from .driving import HeldHook, outcomes, play_episode, report_of, step, wait_until_starved
from .places import PATIENCE, everywhere


@everywhere()
def test_it_runs_once_for_each_way_out_with_what_the_driver_did(place):
    threads = []
    with place.open(hook=lambda report: threads.append(threading.current_thread())) as site:
        driver = site.driver
        play_episode(driver, "ended", steps=3)
        play_episode(driver, "empty", steps=0)
        with driver.episode("truncated") as episode:
            step(episode)
            episode.end(obs(1), truncated=True)
        with driver.episode("left") as episode:
            step(episode, 2)
        for error in (OSError, KeyboardInterrupt, SystemExit):
            with contextlib.suppress(error), driver.episode(error.__name__) as episode:
                step(episode)
                raise error
        assert len(driver.reports) == 7  # Each before its block was left.
        driver.get_action(driver.start_episode("open"), obs(0))
        driver.log_returns("open", 1)
        driver.close()
        assert len(driver.reports) == 8
        expected = (
            {"ended": 3, "empty": 0, "truncated": 1},
            {"left": 2, "OSError": 1, "KeyboardInterrupt": 1, "SystemExit": 1, "open": 1},
        )
        for env in (driver, site.env):
            for outcome, steps_by_id in zip(("ended", "aborted"), expected):
                for episode_id, steps in steps_by_id.items():
                    report = report_of(env, episode_id)
                    assert (report.outcome, report.steps, report.total_reward) == (outcome, steps, steps), episode_id
    assert len(driver.reports) == len(site.env.reports) == 8
    assert threading.main_thread() not in threads  # Where Ctrl-C could cut it short.
    assert driver.reports[0].started_at.rpartition(":")[0].endswith("driving.py")


@everywhere()
def test_what_it_raises_is_logged_and_the_slot_is_freed(place, caplog):
    with place.open(max_concurrent=1, hook=lambda report: 1 / 0) as site:
        play_episode(site.driver, "first")
        play_episode(site.driver, "second")
        assert outcomes(site.driver, 2) == {"first": "ended", "second": "ended"}
    assert "ZeroDivisionError" in caplog.text


@everywhere()
def test_it_may_call_the_library(place):
    seen = []
    with place.open(hook=lambda report: seen.append(site.driver.episode_stats().ended)) as site:
        play_episode(site.driver)
    assert seen == [1]


@everywhere()
def test_one_that_blocks_holds_up_no_other_episode(place):
    hook = HeldHook()
    with place.open(hook=hook) as site, hook:
        held = Call(play_episode, site.driver, "held")
        assert hook.entered.wait(PATIENCE)
        play_episode(site.driver, "other")
        assert report_of(site.env, "other").outcome == "ended" and held.blocked
        hook.release()
        held.result()


@everywhere()
def test_closing_runs_the_hooks_side_by_side_and_wakes_each_caller_though_the_trainer_is_busy(place):
    def drive():
        with site.driver.episode("stepping") as episode:
            while True:
                steps.append(episode.get_action(obs(0)))

    barrier, steps = threading.Barrier(3, timeout=PATIENCE), []
    with place.open(max_concurrent=3, on_limit="wait", hook=lambda report: barrier.wait()) as site:
        site.driver.start_episode("idle")
        site.driver.start_episode("idle too")
        with site.stalled():
            stepping = Call(drive)
            wait_until_starved(site, lambda: len(steps) if site.driver.episode_stats().open == 3 else object())
            waiting = Call(site.driver.start_episode)
            closing = Call(site.driver.close)
            for call in (stepping, waiting):
                pytest.raises(EnvClosedError, call.result)
            assert set(outcomes(site.driver, 3).values()) == {"aborted"}
        closing.result()
        pytest.raises(EnvClosedError, site.driver.start_episode)
    assert not barrier.broken
