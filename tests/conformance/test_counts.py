"""``episode_stats()`` counts each episode once, and each step is trained on or counted as lost."""

import contextlib

import pytest

from safe_external_env import EpisodeClosedError, TooManyEpisodesError
from testkit.envs import eventually, obs

from .driving import outcomes, play_episode, step
from .places import LINKS, TRAINING, everywhere

COUNTS = ("started", "open", "ended", "aborted", "reaped", "evicted", "rejected", "waiting", "lost_steps")


def counts(env):
    stats = env.episode_stats()
    assert stats.started == stats.open + stats.ended + stats.aborted + stats.reaped + stats.evicted
    return {name: getattr(stats, name) for name in COUNTS if getattr(stats, name)}


@everywhere()
def test_both_ends_count_what_the_driver_did(place):
    with place.open(max_concurrent=2) as site:
        driver = site.driver
        assert counts(driver) == {}
        for steps in range(3):
            play_episode(driver, steps=steps)
            with contextlib.suppress(OSError), driver.episode() as episode:
                step(episode, steps)
                raise OSError
        driver.start_episode()
        driver.start_episode()
        pytest.raises(TooManyEpisodesError, driver.start_episode)
        expected = {"started": 8, "open": 2, "ended": 3, "aborted": 3, "rejected": 1}
        assert counts(driver) == counts(site.env) == expected
        driver.close()
        outcomes(site.env, 8)
        assert counts(driver) == counts(site.env) == {"started": 8, "ended": 3, "aborted": 5, "rejected": 1}


@everywhere(among=TRAINING)
def test_an_evicted_episode_keeps_its_steps(place):
    with place.open(max_concurrent=1, on_limit="evict") as site:
        with site.driver.episode("evicted") as episode:
            step(episode, 3)
            play_episode(site.driver, "next", steps=0)
        rows = site.rows()
        lost = site.env.episode_stats().lost_steps
        assert [row.observation for row in rows] == [obs(t) for t in range(3 - lost)]
        assert [row.reward for row in rows] == [1] * len(rows) and not any(row.terminated for row in rows)
        assert lost == site.driver.episode_stats().lost_steps <= (3 if place.link else 0)


@everywhere(among=LINKS)
def test_a_client_that_closes_delivers_its_last_steps(place):
    with place.open() as site:
        for _ in range(5):
            play_episode(site.driver, steps=20)
        with site.driver.episode() as episode:
            step(episode, 20)
            site.driver.close()
        eventually(lambda: len(site.trainer.rows) == 120)
    assert site.driver.episode_stats().lost_steps == site.env.episode_stats().lost_steps == 0


@everywhere(among=LINKS)
def test_when_the_server_closes_no_step_is_lost_uncounted(place):
    with place.open() as site:
        steps = 0
        with pytest.raises(EpisodeClosedError), site.driver.episode() as episode:
            while True:
                step(episode)
                steps += 1
                if steps == 50:
                    site.env.close()
        site.env.serving.result()
    rewarded = sum(row.reward for row in site.trainer.rows)
    # The client also counts steps that arrived but were not confirmed.
    assert rewarded <= steps <= rewarded + site.driver.episode_stats().lost_steps
