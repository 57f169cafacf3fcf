"""An episode with no call for ``idle_timeout`` is reaped, and no other is."""

import contextlib
import time

import pytest

from safe_external_env import EpisodeClosedError, InvalidStepError
from testkit.clock import Call
from testkit.envs import eventually, obs

from .driving import LONG, outcomes, report_of, step
from .places import (
    CONNECTS,
    FACE,
    PATIENCE,
    RUNNER,
    everywhere,
)

SHORT = 0.1


@everywhere()
def test_an_idle_episode_is_reaped_for_good_while_the_trainer_is_busy(place):
    with place.open(idle_timeout=SHORT) as site, site.stalled():
        began = time.monotonic()
        site.driver.start_episode("idle")
        assert outcomes(site.driver, 1) == {"idle": "reaped"}
        assert time.monotonic() - began >= SHORT
        pytest.raises(EpisodeClosedError, site.driver.get_action, "idle", obs(0)).match("reaped")
        assert site.driver.episode_stats().reaped == 1
        assert outcomes(site.env, 1) == {"idle": "reaped"}


@everywhere(among=CONNECTS)
def test_the_servers_idle_timeout_reaches_the_hook_of_a_connected_env(place):
    with place.open(server={"idle_timeout": SHORT}) as site:
        site.driver.start_episode("idle")
        assert outcomes(site.env, 1) == outcomes(site.driver, 1) == {"idle": "reaped"}


@everywhere(slow=[FACE, RUNNER])
def test_each_kind_of_call_renews_the_lease_and_so_does_waiting_for_the_policy(place):
    def refused_call():
        with contextlib.suppress(InvalidStepError):
            refused.get_action([0])

    def step_until_woken():
        while not site.trainer.awake.is_set():
            step(waiting)

    with place.open(idle_timeout=LONG) as site, contextlib.ExitStack() as stack:
        names = ["kept", "rewarded", "refused", "waiting"]
        kept, rewarded, refused, waiting = (stack.enter_context(site.driver.episode(name)) for name in names)
        with site.stalled():
            stepping, until = Call(step_until_woken), time.monotonic() + 1.5 * LONG
            while time.monotonic() < until:
                kept.keep_alive()
                rewarded.log_returns(0)
                refused_call()
                time.sleep(0.01)
        assert site.driver.reports == site.env.reports == []
        stepping.result(PATIENCE)


@everywhere()
def test_a_reaped_episode_reports_what_it_did(place):
    with place.open(idle_timeout=LONG) as site, site.driver.episode("idle") as episode:
        step(episode, 3)
        own, sampled = report_of(site.driver, "idle"), report_of(site.env, "idle")
        assert (own.outcome, own.steps, own.total_reward) == ("reaped", 3, 3)
        assert (sampled.outcome, sampled.steps) == ("reaped", 3)
        if place.link == "client" and sampled.total_reward == 2:
            # Both ends have the lease, and the server's ran out first. The last reward came too late for it.
            eventually(lambda: site.env.episode_stats().lost_steps == 1)
        else:
            assert sampled.total_reward == 3
