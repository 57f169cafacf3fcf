"""Each abort has its reason: in the report, in a later call's error and in the log, at both ends of a link."""

import contextlib
import logging

import pytest

from safe_external_env import ActionTimeoutError, EpisodeClosedError
from testkit.envs import eventually, obs

from .driving import report_of, step
from .places import LINKS, RUNNERS, everywhere


def raise_in_the_block(site, episode):
    raise OSError("the cable is pulled")


def time_out(site, episode):
    with site.stalled():
        for _ in range(10_000):
            episode.get_action(obs(0), timeout=0.02)


def logged(caplog, episode_id, words):
    return [
        record.getMessage()
        for record in caplog.records[:]
        if record.name.startswith("safe_external_env")
        and episode_id in record.getMessage()
        and words in record.getMessage()
    ]


@everywhere(slow=RUNNERS)
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("cause", "kind", "words"),
    [(raise_in_the_block, OSError, "the cable is pulled"), (time_out, ActionTimeoutError, "0.02 s")],
    ids=["exception", "timeout"],
)
def test_an_error_that_aborts_an_episode_is_told_everywhere(place, cause, kind, words, steps, caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    with place.open() as site:
        with pytest.raises(kind) as raised, site.driver.episode("episode-7") as episode:
            step(episode, steps)
            cause(site, episode)
        error = report_of(site.driver, "episode-7").error
        assert type(error) is kind and str(error) == str(raised.value)
        assert words in str(report_of(site.env, "episode-7").error)
        later = pytest.raises(EpisodeClosedError, site.driver.log_returns, "episode-7", 1)
        assert "aborted" in str(later.value) and kind.__name__ in str(later.value)
        eventually(lambda: len(logged(caplog, "episode-7", words)) == (2 if place.link else 1), 5)


@everywhere(slow=RUNNERS)
def test_so_is_a_block_that_is_left_without_an_end(place, caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    with place.open() as site:
        with site.driver.episode("episode-7") as episode:
            step(episode)
        pytest.raises(EpisodeClosedError, episode.log_returns, 1).match("without")
        eventually(lambda: len(logged(caplog, "episode-7", "without")) == (2 if place.link else 1), 5)


@everywhere(slow=RUNNERS)
def test_the_log_of_many_aborts_is_rationed(place, caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    with place.open() as site:
        for number in range(60):
            with contextlib.suppress(OSError), site.driver.episode(f"episode-{number}") as episode:
                raise_in_the_block(site, episode)
        report_of(site.env, "episode-59")
    assert 1 <= len(logged(caplog, "episode-", "the cable is pulled")) <= 20


@everywhere(among=LINKS)
def test_a_server_that_closes_is_a_lost_link(place):
    with place.open() as site, site.driver.episode("a") as episode:
        step(episode)
        site.env.close()
        assert isinstance(report_of(site.driver, "a").error, ConnectionError)
        lost = pytest.raises(EpisodeClosedError, episode.get_action, obs(0))
        assert isinstance(lost.value, ConnectionError) and "connection to the" in str(lost.value)
