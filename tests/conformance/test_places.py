"""Each place is what its name says, and gives the refusal that ``CANNOT`` lists for what it lacks."""

import pytest

from safe_external_env import UnsupportedError
from testkit import samplers
from testkit.envs import eventually, obs

from . import places
from .driving import outcomes, play_episode, step
from .places import (
    CANNOT,
    CLIENT_REMOTE,
    CONNECT_LOCAL,
    FACE,
    LINKS,
    PLACES,
    RUNNERS,
    SNAPSHOT,
    case,
    everywhere,
)


def step_two_episodes(driver):
    with driver.episode() as first, driver.episode() as second:
        step(first)
        step(second)


def use(call):
    def in_an_episode(driver):
        with driver.episode() as episode:
            call(episode)

    return in_an_episode


def observe_two_agents(episode):
    assert episode.get_action({0: obs(0), 1: obs(1)}).keys() == {0, 1}


#: For each feature, the options of a site that has it, and a driver's use of it.
USES = {
    places.SEVERAL_AGENTS: ({"multi": True}, use(observe_two_agents)),
    places.CONCURRENT_EPISODES: ({}, step_two_episodes),
    places.UNTRAINED_EPISODES: ({}, lambda driver: play_episode(driver, training_enabled=False)),
    places.BEST_ACTIONS: ({}, lambda driver: play_episode(driver, explore=False)),
    places.LOGGED_ACTIONS: ({}, use(lambda episode: episode.log_action(obs(0), 1))),
    places.FALLBACKS: ({}, use(lambda episode: episode.get_action(obs(0), timeout=0, fallback=1))),
    places.REALTIME: ({"realtime": True}, play_episode),
}


def try_feature(place, feature):
    options, drive = USES[feature]
    with place.open(**options) as site:
        drive(site.driver)
        assert site.driver.episode_stats().started


def refusals():
    for place in PLACES:
        for feature, refusal in CANNOT.get(place.name, {}).items():
            for own in [place, CLIENT_REMOTE.behind(place), *([CONNECT_LOCAL.behind(place)] if place is FACE else [])]:
                yield case(own, feature, refusal, name=feature)


@pytest.mark.parametrize(("place", "feature", "refusal"), refusals())
def test_what_a_place_cannot_do_is_refused_with_the_way_out(place, feature, refusal):
    with pytest.raises(UnsupportedError, match=refusal.words) as raised:
        try_feature(place, feature)
    if samplers.HAS_RUNNER:
        assert "let the library's runner serve" in str(raised.value)


@pytest.mark.parametrize(
    ("place", "feature"),
    [case(place, feature, name=feature, slow=place is SNAPSHOT) for feature in USES for place in places.able(feature)],
)
def test_all_else_is_taken(place, feature):
    try_feature(place, feature)


@everywhere(among=RUNNERS)
def test_a_snapshot_serves_only_in_its_place(place):
    with place.open() as site:
        play_episode(site.driver, steps=20)
        eventually(lambda: site.trainer.rows)
        site.driver.close()
        site.driver.serving.result()
        served = site.trainer.worker.get_metrics()["external_env"]["actions_from_snapshot"].peek()
    assert (served > 0) == (place is SNAPSHOT)


@everywhere(among=LINKS)
def test_the_client_decides_only_in_local_mode(place):
    with place.open() as site:
        play_episode(site.driver, "a", steps=3)
        assert outcomes(site.env, 1) == {"a": "ended"}
        eventually(lambda: len(site.trainer.steps) == 4)
    assert [step.decisions is not None for step in site.trainer.steps[:3]] == [place.mode == "local"] * 3
