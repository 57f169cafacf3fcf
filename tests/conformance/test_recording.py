"""In each place, a recording equals what the driver saw and did, to the bit."""

import contextlib
import copy
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import LinkError, load_recording
from testkit import conformance
from testkit.conformance import Actor
from testkit.envs import eventually, obs
from testkit.proxy import Proxy

from ..recording.support import bits, stacked
from .driving import report_of, step
from .places import (
    CLIENT_LOCAL,
    CLIENT_REMOTE,
    CONCURRENT_EPISODES,
    FALLBACKS,
    LINK_TIMEOUT,
    LINKS,
    LOGGED_ACTIONS,
    RUNNER,
    SEVERAL_AGENTS,
    SNAPSHOT,
    UNTRAINED_EPISODES,
    Client,
    everywhere,
)

SCRIPTS = {script.name: script for script in conformance.SCRIPTS}


def chosen_by(row):
    if row["late"]:
        return "fallback"
    return "policy" if row["asked"] and row.get("proposed", row["action"]) == row["action"] else "driver"


def run(place, name, **options):
    """Run a script of the suite. Returns its actors, each of which has written down its own rows."""
    script, actors = SCRIPTS[name], []

    def begin(number, trained=True, start=True):
        actor = Actor(site.driver, number, None, script.multi, trained, start=False)
        actor.block = site.driver.episode(str(number), trained)
        actor.id = actor.block.__enter__().id if start else None
        actor.expected, actor.trained = defaultdict(list), trained
        actors.append(actor)
        return actor

    with place.open(multi=script.multi, **options) as site:
        script.run(begin)
    reports = {report.episode_id: report for report in site.driver.reports}
    for actor in actors:
        actor.report = reports[str(actor.number)]
    return actors


def assert_recorded(folder, actors):
    episodes = {episode.id: episode for episode in load_recording(folder)}
    assert len(episodes) == len(actors)
    for actor in actors:
        episode = episodes[str(actor.number)]
        assert (episode.outcome, episode.training_enabled) == (actor.report.outcome, actor.trained)
        assert (len(episode), episode.missing_steps) == (actor.steps, 0)
        agents = episode.agents if actor.multi else {0: episode}
        assert {agent for agent, steps in agents.items() if len(steps)} == {agent for _, agent in actor.expected}
        for (_, agent), rows in actor.expected.items():
            steps, last = agents[agent], rows[-1]
            seen = [row["observation"] for row in rows] + ([] if last["repeated"] else [last["next"]])
            assert bits(steps.observations) == bits(np.array(seen, np.float32))
            assert bits(steps.actions) == bits(np.array([row["action"] for row in rows], np.int64))
            assert steps.rewards.tolist() == [row["reward"] or 0.0 for row in rows]
            assert steps.infos == [{"tag": row["tag"]} if "tag" in row else {} for row in rows]
            assert steps.chosen_by.tolist() == [chosen_by(row) for row in rows]
            assert steps.terminated == (last["ending"] == "terminated")
            assert (np.diff([0, *steps.times, episode.duration + 1e-6]) >= 0).all()
            assert ((steps.latencies >= 0) & (steps.latencies <= episode.duration)).all()


@everywhere()
@pytest.mark.parametrize("name", ["every_kind_of_ending", "takeovers", "one_task_at_a_time"])
def test_endings_aborts_and_applied_actions(place, name, tmp_path):
    assert_recorded(tmp_path, run(place, name, record=tmp_path))


@everywhere(CONCURRENT_EPISODES, LOGGED_ACTIONS, UNTRAINED_EPISODES)
@pytest.mark.parametrize("name", ["many_threads", "get_actions", "logged_beside_an_untrained_episode"])
def test_episodes_side_by_side_logged_and_untrained(place, name, tmp_path):
    assert_recorded(tmp_path, run(place, name, record=tmp_path))


@everywhere(FALLBACKS)
def test_fallbacks(place, tmp_path):
    assert_recorded(tmp_path, run(place, "fallbacks_and_takeovers", record=tmp_path))


@everywhere(SEVERAL_AGENTS, slow=[SNAPSHOT])
def test_several_agents(place, tmp_path):
    assert_recorded(tmp_path, run(place, "games_with_takeovers", record=tmp_path))


@everywhere(SEVERAL_AGENTS, FALLBACKS, slow=[SNAPSHOT])
def test_several_agents_with_fallbacks(place, tmp_path):
    assert_recorded(tmp_path, run(place, "games_with_fallbacks_and_takeovers", record=tmp_path))


@everywhere(among=LINKS)
def test_both_ends_of_a_link_record_the_same_steps_under_the_rig_s_name(place, tmp_path):
    options = {"name": "left", "record": tmp_path / "rig", "server": {"record": tmp_path / "server"}}
    with place.open(**options) as site:
        with site.driver.episode() as episode:
            for t in range(5):
                episode.get_action(obs(t / 3))
                episode.log_returns(t / 7, {"t": t})
            episode.log_action(obs(5), 3)
            episode.log_applied(4)
            episode.end(obs(6))
        eventually(lambda: site.env.reports)
    (rig,), (server,) = load_recording(tmp_path / "rig"), load_recording(tmp_path / "server")
    assert (rig.rig, server.rig, len(rig)) == ("left", "left", 6)
    assert rig.id in server.id
    for name in ("observations", "actions", "rewards", "chosen_by", "weights_versions", "terminated"):
        assert bits(getattr(server, name)) == bits(getattr(rig, name)), name
    assert server.infos[:5] == rig.infos[:5] == [{"t": t} for t in range(5)]
    assert list(rig.weights_versions) == [site.trainer.weights_version] * 5 + [None]


@everywhere(among=LINKS)
def test_the_server_records_a_clients_fallback_as_one(place, tmp_path):
    with place.open(server={"record": tmp_path}) as site:
        with site.driver.episode() as episode:
            actions = [episode.get_action(obs(0))]
            while not site.driver.episode_stats().late_actions:  # An answer may beat even this timeout.
                actions.append(episode.get_action(obs(1), timeout=0, fallback=3))
            last = episode.get_action(obs(2))
            episode.end(obs(3))
        eventually(lambda: site.env.reports)
    (recorded,) = load_recording(tmp_path)
    assert recorded.chosen_by.tolist() == ["policy"] * (len(actions) - 1) + ["fallback", "policy"]
    assert recorded.actions.tolist() == [*actions[:-1], 3, last]


@everywhere(among=[CLIENT_REMOTE, CLIENT_LOCAL])
def test_a_rig_records_the_steps_that_its_link_lost(place, tmp_path):
    with place.open(server={"record": tmp_path / "server"}) as site, contextlib.ExitStack() as link:
        proxy = link.enter_context(Proxy(int(site.env.address.rpartition(":")[2])))
        options = {"inference_mode": place.mode, "link_timeout": LINK_TIMEOUT, "record": tmp_path / "rig"}
        with Client(proxy.address, **options) as client, client.episode("a") as episode:
            actions = []
            for t in range(8):
                if t == 3:
                    eventually(lambda: len(site.trainer.steps) == 3)
                    proxy.silent = True
                late = {"timeout": 0, "fallback": 3} if proxy.silent and place.mode == "remote" else {}
                actions.append(episode.get_action(obs(t), **late))
                episode.log_returns(t)
            link.close()
            assert isinstance(report_of(client, "a").error, LinkError)
        assert client.episode_stats().lost_steps >= 5
    (rig,), (server,) = load_recording(tmp_path / "rig"), load_recording(tmp_path / "server")
    assert (rig.outcome, rig.missing_steps, len(server)) == ("aborted", 0, 3)
    assert rig.observations.tolist() == [obs(t) for t in range(8)]
    assert (rig.actions.tolist(), rig.rewards.tolist()) == (actions, list(range(8)))


@everywhere(among=[RUNNER])
def test_steps_that_the_backlog_dropped_are_recorded_each_with_its_weights_version(place, tmp_path):
    with place.open(realtime=True, record=tmp_path, trainer={"train_batch_size": 40}) as site:
        runner = site.trainer.worker
        with site.stalled(), site.driver.episode() as episode:
            while not site.trainer.asleep.wait(0.001):
                episode.log_action(obs(0), 0)
            for version in (3, 4):
                runner.set_state({"rl_module": runner.module.get_state(), "weights_seq_no": version})
                step(episode, 50)
            episode.end(obs(50))
            eventually(lambda: runner.get_metrics()["external_env"]["steps_dropped"].peek() > 0)
    (recorded,) = load_recording(tmp_path)
    logged = len(recorded) - 100
    assert (len(recorded), recorded.missing_steps) == (site.driver.reports[0].steps, 0)
    assert recorded.observations[logged:, 0].tolist() == [*range(50), *range(51)]
    assert list(recorded.weights_versions) == [None] * logged + [3] * 50 + [4] * 50


NESTED = spaces.Dict(
    {
        "camera": spaces.Box(0, 255, (42, 42, 3), np.uint8),
        "joints": spaces.Box(-np.inf, np.inf, (4,), np.float32),
        "status": spaces.Tuple([spaces.MultiBinary(3), spaces.Box(-1, 1, (2,), np.float64)]),
    }
)
COMMANDS = spaces.Tuple([spaces.Box(-50, 50, (2,), np.float32), spaces.Discrete(4)])


@everywhere(slow=[SNAPSHOT])
def test_nested_spaces_images_and_infos_with_nan(place, tmp_path):
    space, seen, got = copy.deepcopy(NESTED), [], []
    space.seed(0)
    info = {"nan": float("nan"), "range": (-np.inf, 0.1), "scan": np.array([np.nan, -0.0], np.float32), 7: b"\xff"}
    with place.open(observations=NESTED, actions=COMMANDS, record=tmp_path) as site, site.driver.episode() as episode:
        for t in range(4):
            seen.append(space.sample())
            seen[-1]["joints"][:3] = (-0.0, 1e-45, 1 / 3)
            if t < 3:
                got.append(episode.get_action(seen[-1]))
                episode.log_returns(0.1 * t, info)
        episode.end(seen[-1])
    (recorded,) = load_recording(tmp_path)
    assert bits(recorded.observations) == bits(stacked(seen))
    assert bits(recorded.actions) == bits(stacked(got))
    assert bits(recorded.rewards) == bits(np.array([0.0, 0.1, 0.2]))
    assert bits(recorded.infos) == bits([info] * 3)
    assert (recorded.observation_space, recorded.action_space) == (NESTED, COMMANDS)
