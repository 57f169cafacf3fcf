"""What each user of the port makes of the driver's calls, row by row."""

import copy
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import play

from .support import conformance, samplers
from .support.conformance import Actor, conforms
from .support.envs import MultiRig, Rig


def cases(names, scripts):
    """The quick run tries only the first script under both batch modes."""
    return [
        pytest.param(name, script, mode, id=f"{name}-{script.name}-{mode}", marks=[pytest.mark.slow] * slow)
        for name in names
        for script in scripts
        for mode, slow in (("truncate_episodes", False), ("complete_episodes", script is not scripts[0]))
    ]


@pytest.mark.parametrize(
    ("sampler", "script", "mode"),
    cases(samplers.ALL, conformance.SERIAL)
    + cases(samplers.CONCURRENT, conformance.CONCURRENT)
    + cases(samplers.CONCURRENT, conformance.GAMES),
)
def test_the_batch_holds_what_the_driver_did(sampler, script, mode):
    conforms(sampler, script, mode)


@samplers.needs_runner  # The old API stack fails on a fragment that is shorter than one round of turns.
@pytest.mark.parametrize("fragment", [1, 2])
@pytest.mark.parametrize("script", conformance.GAMES[:1], ids=lambda script: script.name)
def test_a_fragment_may_be_shorter_than_a_round_of_turns(script, fragment):
    conforms("runner", script, fragment=fragment)


@pytest.mark.parametrize("script", conformance.SCRIPTS, ids=lambda script: script.name)
def test_play_shows_the_policy_each_observation_and_gives_the_driver_its_answer(script):
    actors, shown = [], defaultdict(list)

    def begin(number, **options):
        actors.append(actor := Actor(env, number, defaultdict(list), script.multi, **options))
        return actor

    def choose(observation):
        number, agent, time = map(int, observation)
        shown[number, agent].append(time)
        return (number + agent + time) % 10

    env = (MultiRig if script.multi else Rig)(lambda env: script.run(begin))
    stats = play(env, (lambda seen: {agent: choose(own) for agent, own in seen.items()}) if script.multi else choose)

    reports = {report.episode_id: report for report in env.reports}
    assert len(env.reports) == stats.started == len(actors)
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
        self.from_a_snapshot = runner.env.port._step_queue.decider is not None
        modules, self.rows = self.learner.module, self.rows + len(samplers.rows(episodes))
        pipeline = {"rl_module": modules, "batch": {}, "shared_data": {}, "metrics": self.learner.metrics}
        with torch.no_grad():
            for name, batch in self.learner._learner_connector(episodes=copy.deepcopy(episodes), **pipeline).items():
                inputs = modules[name].forward_train(batch)["action_dist_inputs"]
                logp = modules[name].get_train_action_dist_cls().from_logits(inputs).logp(batch["actions"])
                self.values += torch.exp(logp - batch["action_logp"])[batch["loss_mask"]].tolist()


@samplers.needs_runner
@pytest.mark.parametrize(
    ("actions", "lstm"),
    [(spaces.Discrete(10), False), (spaces.Box(0, 9, (1,)), False), (spaces.Box(0, 9, (1,)), True)],
    ids=["discrete", "box", "lstm"],
)
@pytest.mark.parametrize("script", conformance.LATE, ids=lambda script: script.name)
def test_the_batch_holds_what_the_motor_got_and_ppos_ratio_is_one(script, actions, lstm):
    holds_what_the_motor_got(script, actions, lstm)


def holds_what_the_motor_got(script, actions, lstm):
    model = {"fcnet_hiddens": [16], "use_lstm": lstm, "lstm_cell_size": 8, "max_seq_len": 3}
    ratios = Ratios()
    options = {"actions": actions, "adjust": lambda config: config.rl_module(model_config=model), "inspect": ratios}
    rows = conforms("runner", script, **options)
    kinds = {(row["late"], "proposed" in row) for row in rows}
    assert len(kinds) == 4
    assert len(ratios.values) == ratios.rows
    np.testing.assert_allclose(ratios.values, 1, atol=1e-4)
    return ratios


@samplers.needs_runner
@pytest.mark.slow
@pytest.mark.parametrize("lstm", [False, True], ids=["box", "lstm"])
def test_the_same_holds_when_a_snapshot_serves(lstm, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setenv("SAFE_EXTERNAL_ENV_SNAPSHOTS", "1")
    ratios = holds_what_the_motor_got(conformance.LATE[0], spaces.Box(0, 9, (1,)), lstm)
    assert ratios.from_a_snapshot
