"""What each trainer makes of the driver's calls, row by row."""

import copy
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from testkit import conformance, samplers
from testkit.conformance import Actor
from testkit.envs import ACTIONS

from . import places
from .places import BASE_ENV, CONNECT_LOCAL, CONNECT_REMOTE, FACE, LINKS, PLAY, RUNNER, SNAPSHOT, everywhere

STOCK_RUNNER = places.rllib("stock_runner", "face", samplers.needs_face)
BASE_ENVS = [BASE_ENV, *(places.rllib("base_env_without_connectors", name) for name in samplers.BASE_ENVS[1:])]
EVERY_ENDING = conformance.SERIAL[0]
NEWEST = RUNNER if samplers.HAS_RUNNER else BASE_ENV


def conforms(place, script, actions=ACTIONS, **trainer):
    """Run ``script``, and compare what the trainer got with what it did. Returns the rows that were expected."""
    expected, actual = defaultdict(list), defaultdict(list)
    with place.open(actions=actions, multi=script.multi, trainer=trainer) as site:
        script.run(lambda number, **options: Actor(site.driver, number, expected, script.multi, **options))
        rows = site.rows(script.width)
    assert rows
    for row in rows:
        number, agent, _ = map(int, row.observation)
        actual[number, agent].append(row._replace(action=on_the_envs_scale(row.action, actions)))
    for key in {*expected, *actual}:
        conformance.compare(site.trainer.sampler, actual[key], expected[key])
    return [row for own in expected.values() for row in own]


def on_the_envs_scale(action, space):
    if not isinstance(space, spaces.Box):
        return action
    return pytest.approx(np.interp(action, [-1, 1], [space.low[0], space.high[0]]).item(), abs=1e-5)


def cases(among, scripts, quick=None):
    """With ``quick``, the other scripts are slow. Several agents have no snapshot, so it would add nothing there."""
    return [
        places.case(place, script, name=script.name, slow=quick is not None and script not in quick)
        for place in among
        for script in scripts
        if not (script.multi and place.trainer is SNAPSHOT.trainer)
    ]


def rllib_cases(serial, side_by_side):
    return cases([STOCK_RUNNER, *BASE_ENVS, RUNNER], serial) + cases([*BASE_ENVS, RUNNER], side_by_side)


@pytest.mark.parametrize(
    ("place", "script"),
    cases([FACE], conformance.SERIAL)
    + rllib_cases(conformance.SERIAL, conformance.CONCURRENT + conformance.GAMES)
    + cases([SNAPSHOT], conformance.SCRIPTS, quick=[EVERY_ENDING, conformance.CONCURRENT[3], *conformance.LATE])
    + cases(LINKS, conformance.SCRIPTS, quick=[EVERY_ENDING, conformance.CONCURRENT[2], *conformance.LATE]),
)
def test_the_batch_holds_what_the_driver_did(place, script):
    conforms(place, script)


@pytest.mark.parametrize(
    ("place", "script"),
    rllib_cases([EVERY_ENDING], [conformance.CONCURRENT[0], conformance.GAMES[0]])
    + cases([SNAPSHOT], [EVERY_ENDING, conformance.CONCURRENT[0]], quick=[]),
)
def test_so_does_a_batch_of_complete_episodes(place, script):
    conforms(place, script, batch_mode="complete_episodes")


@pytest.mark.parametrize(
    ("place", "script"),
    cases([CONNECT_REMOTE.behind(STOCK_RUNNER)], [EVERY_ENDING], quick=[])
    + cases([CONNECT_REMOTE.behind(NEWEST)], [EVERY_ENDING, conformance.GAMES[0]], conformance.GAMES[:1])
    + cases([CONNECT_REMOTE.behind(RUNNER)], conformance.LATE, quick=[])
    + cases([CONNECT_LOCAL.behind(RUNNER)], conformance.GAMES[:1], quick=[])
    + cases(
        [CONNECT_LOCAL.behind(SNAPSHOT)],
        [EVERY_ENDING, *conformance.CONCURRENT[2:4], *conformance.LATE],
        conformance.LATE[:1],
    ),
)
def test_so_does_the_batch_of_rllib_behind_a_server(place, script):
    """Every script runs above on each client and on each sampler, so a few show that the two fit together."""
    conforms(place, script)


@everywhere(among=[RUNNER])  # The old API stack fails on a fragment that is shorter than one round of turns.
@pytest.mark.parametrize("fragment", [1, 2])
def test_a_fragment_may_be_shorter_than_a_round_of_turns(place, fragment):
    conforms(place, conformance.GAMES[0], fragment=fragment)


@pytest.mark.parametrize("script", conformance.SCRIPTS, ids=lambda script: script.name)
def test_play_shows_the_policy_each_observation_and_gives_the_driver_its_answer(script):
    actors, shown = [], defaultdict(list)

    def begin(number, **options):
        actors.append(actor := Actor(site.driver, number, defaultdict(list), script.multi, **options))
        return actor

    def choose(observation):
        number, agent, time = map(int, observation)
        shown[number, agent].append(time)
        return (number + agent + time) % 10

    with PLAY.open(multi=script.multi) as site:
        site.trainer.policy = (lambda seen: {a: choose(own) for a, own in seen.items()}) if script.multi else choose
        script.run(begin)

    reports = {report.episode_id: report for report in site.driver.reports}
    assert len(site.driver.reports) == site.driver.episode_stats().started == len(actors)
    for actor in actors:
        report = reports[actor.block.id]
        assert (report.steps, report.total_reward) == (actor.steps, actor.earned)
        for key, rows in actor.expected.items():
            late = {row["observation"][2] for row in rows if row["late"]}  # The policy may or may not see these.
            served = [row for row in rows if row["asked"] and not row["late"]]
            assert [time for time in shown[key] if time not in late] == [row["observation"][2] for row in served]
            assert all(row.get("proposed", row["action"]) == sum(row["observation"]) % 10 for row in served)


class Ratios:
    """PPO's ratio for each row, as a learner with the runner's weights computes it for its first update."""

    def __init__(self):
        self.learner, self.values, self.rows = None, [], 0

    def __call__(self, runner, episodes):
        import torch

        if self.learner is None:
            self.learner = runner.config.build_learner(spaces=runner.get_spaces())
            weights = runner.module.get_state()
            self.learner.module.set_state(weights if runner.config.is_multi_agent else {"default_policy": weights})
        modules, self.rows = self.learner.module, self.rows + len(samplers.rows(episodes))
        pipeline = {"rl_module": modules, "batch": {}, "shared_data": {}, "metrics": self.learner.metrics}
        with torch.no_grad():
            for name, batch in self.learner._learner_connector(episodes=copy.deepcopy(episodes), **pipeline).items():
                inputs = modules[name].forward_train(batch)["action_dist_inputs"]
                logp = modules[name].get_train_action_dist_cls().from_logits(inputs).logp(batch["actions"])
                self.values += torch.exp(logp - batch["action_logp"])[batch["loss_mask"]].tolist()


@pytest.mark.parametrize(
    ("actions", "lstm"),
    [(spaces.Discrete(10), False), (spaces.Box(0, 9, (1,)), False), (spaces.Box(0, 9, (1,)), True)],
    ids=["discrete", "box", "lstm"],
)
@pytest.mark.parametrize(
    ("place", "script"),
    cases([RUNNER], conformance.LATE) + cases([SNAPSHOT, CONNECT_LOCAL.behind(SNAPSHOT)], conformance.LATE, quick=[]),
)
def test_the_batch_holds_what_the_motor_got_and_ppos_ratio_is_one(place, script, actions, lstm):
    model = {"fcnet_hiddens": [16], "use_lstm": lstm, "lstm_cell_size": 8, "max_seq_len": 3}
    ratios = Ratios()
    rows = conforms(place, script, actions, adjust=lambda config: config.rl_module(model_config=model), inspect=ratios)
    kinds = {(row["late"], "proposed" in row) for row in rows}
    assert len(kinds) == 4
    assert len(ratios.values) == ratios.rows
    np.testing.assert_allclose(ratios.values, 1, atol=1e-4)
