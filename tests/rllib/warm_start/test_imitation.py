"""After a warm start, the rig gets the demonstrator's actions, in its own units, and the policy still explores."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import PolicyClient, PolicyServer, RecordedEpisode, export_policy, load_policy, play, warm_start
from safe_external_env.recording import RecordedSteps
from testkit.envs import MultiRig
from testkit.policies import needs
from testkit.runners import built_on
from testkit.samplers import built, configure

from .support import (
    FLOW,
    GEARS,
    LENGTH,
    LEVEL,
    Valve,
    config_for,
    flow_error,
    flow_for,
    gear_for,
    play_on,
    recorded,
    valve_of,
)

# isort: split
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor

from safe_external_env import ExternalEnvRunner

slow = pytest.mark.slow
pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(400)]

PRESSURE = spaces.Dict(pressure=spaces.Box(0, 2000, (1,), np.float32), gear=GEARS)


def as_pressure(levels):
    """Far from 0 and 1, so that a network without the filter would saturate."""
    return {"pressure": 1000 + 50 * levels, "gear": -np.ones(levels.shape[:-1], int)}


def filter_of(runner):
    [connector] = [own for own in runner._env_to_module.connectors if isinstance(own, MeanStdFilter)]
    connector.get_state()  # Makes its statistics, if nothing has yet.
    return connector._filters[None].running_stats


def pressure_config(runner=ExternalEnvRunner, **settings):
    """Unless ours is named, RLlib's runner serves a space with a ``start`` that the user's connectors read."""
    env = {"observations": PRESSURE, "show": as_pressure}
    config = config_for(env=env, connectors=[FlattenObservations, MeanStdFilter], **settings)
    return config.env_runners(env_runner_cls=runner)


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("runner_class", "lowest_gear"),  # RLlib's runner does not count from 0, so its one-hot of -1 is the last.
    [(ExternalEnvRunner, [1, 0, 0]), pytest.param(None, [0, 0, 1], marks=slow)],
    ids=["our runner", "RLlib's runner"],
)
def test_ppo_takes_on_the_actions_values_and_statistics_without_starting_the_rig(runner_class, lowest_gear, capsys):
    episodes = recorded(show=as_pressure, observation_space=PRESSURE, action_space=FLOW)
    for episode in episodes:
        episode.actions[::4], episode.chosen_by[::4] = 0, "fallback"
    untrained = recorded(lambda levels: 0 * levels, as_pressure, training_enabled=False)
    with built(pressure_config(runner_class, gamma=0.5)) as algorithm:
        runner, random = algorithm.env_runner, torch.get_rng_state()
        report = warm_start(algorithm, iter(episodes + untrained))
        assert not valve_of(runner).began
        assert torch.equal(torch.get_rng_state(), random)

        assert (report.episodes, report.skipped_episodes, report.steps, report.buffered_steps) == (30, 30, 240, 0)
        fit = report.fits["default_policy"]
        assert (fit.steps, fit.agreement) == (180, None)
        assert fit.action_error < 0.01
        returns = 2 - 0.5 ** np.arange(LENGTH)  # The valve does not show the time, so their mean is the best estimate.
        assert fit.value_error == pytest.approx(returns.std(), rel=0.1)
        assert "Imitating 180 steps" in capsys.readouterr().err

        pressures = np.concatenate([episode.observations["pressure"] for episode in episodes])
        statistic = filter_of(runner)
        assert statistic.n == len(pressures)
        np.testing.assert_allclose(statistic.mean, [*lowest_gear, pressures.mean()], rtol=1e-5)
        values = algorithm.learner_group._learner.module["default_policy"].compute_values({"obs": torch.zeros(1, 4)})
        assert values.item() == pytest.approx(returns.mean(), abs=0.15)

        assert flow_error(runner) < 0.2
        assert 0.7 < flow_error(runner, explore=True) < 1.3
        algorithm.train()
        assert flow_error(runner) < 0.3


def test_returns_go_on_past_a_time_limit_and_stop_at_the_end_of_the_task():
    from safe_external_env.rllib.warm_start.conversion import discounted_returns

    assert discounted_returns([0, 4, 2], 0.5, terminated=True).tolist() == [2.5, 5, 2]
    assert discounted_returns([0, 4, 2], 0.5, terminated=False).tolist() == [3.25, 6.5, 5]
    assert discounted_returns([0, 4, 2], 1.0, terminated=False).tolist() == [6, 6, 2]


QUICK = {
    "train_batch_size": 32,
    "rollout_fragment_length": 16,
    "min_sample_timesteps_per_iteration": 128,
    "num_learners": 0,
}
FLOW_CASES = {
    "PPO on the face": lambda: config_for(sampler="face"),
    "PPO, not normalised": lambda: config_for(normalize_actions=False, clip_actions=True),
    "APPO": lambda: config_for(APPOConfig, **QUICK),
    "IMPALA, LSTM": lambda: config_for(
        IMPALAConfig, model={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}, **QUICK
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.long if case.startswith("PPO") else slow) for case in FLOW_CASES]
)
def test_each_algorithm_imitates_and_its_first_updates_keep_that(case):
    with built(FLOW_CASES[case]()) as algorithm:
        warm_start(algorithm, recorded())
        assert not valve_of(algorithm.env_runner).began
        assert flow_error(algorithm.env_runner) < 0.3
        assert 0.7 < flow_error(algorithm.env_runner, explore=True) < 1.4
        if case == "APPO":
            for main, target in algorithm.learner_group._learner.module["default_policy"].get_target_network_pairs():
                assert all(map(torch.equal, main.parameters(), target.parameters()))
        algorithm.train()
        assert flow_error(algorithm.env_runner) < 0.8  # From new weights, it is near 1.7.


@slow
@pytest.mark.parametrize("discrete", [False, True], ids=["continuous", "discrete"])
def test_sacs_critics_hold_its_actor_at_the_demonstration(discrete):
    settings = {"train_batch_size": 32, "actor_lr": 3e-3, "min_sample_timesteps_per_iteration": 60, "gamma": 0.5}
    config = config_for(SACConfig, env={"actions": GEARS if discrete else FLOW}, **settings)
    with built(config.training(num_steps_sampled_before_learning_starts=0, critic_lr=1e-5)) as algorithm:
        report = warm_start(algorithm, recorded(gear_for if discrete else flow_for))
        assert report.buffered_steps == 240
        if not discrete:  # The report tells of the actions that the valve gets, whose range is 10.
            error = flow_error(algorithm.env_runner)
            assert 10 * report.fits["default_policy"].action_error == pytest.approx(error, rel=0.25)
        algorithm.train()
        if discrete:
            levels, gears = play_on(algorithm.env_runner)
            assert np.mean(gears == gear_for(levels)) > 0.85
        else:
            assert flow_error(algorithm.env_runner) < 0.8
            assert 0.6 < flow_error(algorithm.env_runner, explore=True) < 1.5


@slow
def test_sacs_best_action_is_the_demonstrated_one_up_to_the_bounds():
    def whole_range(levels):
        return 5 + 4.5 * levels

    with built(config_for(SACConfig, model={"fcnet_hiddens": [32, 32]})) as algorithm:
        report = warm_start(algorithm, recorded(whole_range))
        error = flow_error(algorithm.env_runner, whole_range)
    assert error < 0.15
    assert 10 * report.fits["default_policy"].action_error == pytest.approx(error, rel=0.4)


@slow
@pytest.mark.parametrize("sampler", ["runner", "face"])
def test_nested_actions_are_imitated_and_each_part_explores(sampler):
    actions = spaces.Dict(flow=FLOW, gear=GEARS)
    with built(config_for(sampler=sampler, env={"actions": actions})) as algorithm:
        report = warm_start(algorithm, recorded(lambda levels: {"flow": flow_for(levels), "gear": gear_for(levels)}))
        assert report.fits["default_policy"].agreement > 0.95
        levels, best = play_on(algorithm.env_runner)
        assert np.mean([action["gear"] for action in best] == gear_for(levels)) > 0.9
        np.testing.assert_allclose([action["flow"] for action in best], flow_for(levels), atol=0.5)
        levels, drawn = play_on(algorithm.env_runner, explore=True, episodes=100)
        clear = np.abs(levels[:, 0]) > 0.6  # Where the recording leaves no doubt.
        assert 0.02 < np.mean(([action["gear"] for action in drawn] != gear_for(levels))[clear]) < 0.15


def flow_for_level_before(levels):
    """For whole episodes in a row."""
    before = np.roll(levels, 1, axis=0)
    before[::LENGTH] = 0
    return flow_for(before)


@slow
def test_an_lstm_imitates_a_rule_that_needs_memory():
    # Every third step needs the state that the sequence before it left.
    with built(config_for(model={"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 3})) as algorithm:
        warm_start(algorithm, recorded(flow_for_level_before))
        assert flow_error(algorithm.env_runner, flow_for_level_before) < 0.4  # Without memory, 1.6 is the least.


class WithLevelBefore(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, observation_space, action_space):
        return spaces.Box(-1, 1, (2,), np.float32)

    def preprocess(self, observation, episode):
        return np.float32([observation[0], episode.get_observations(-2)[0] if len(episode) else 0])


class TenfoldRewards(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            self.add_n_batch_items(batch, "rewards", 10 * episode.get_rewards(), len(episode), episode)
        return batch


@slow
def test_the_users_own_connectors_shape_what_is_learned():
    config = config_for(connectors=[WithLevelBefore], gamma=0.0)
    with built(config.learners(learner_connector=lambda *_: TenfoldRewards())) as algorithm:
        warm_start(algorithm, recorded(flow_for_level_before))
        assert flow_error(algorithm.env_runner, flow_for_level_before) < 0.3
        values = algorithm.learner_group._learner.module["default_policy"].compute_values({"obs": torch.zeros(1, 2)})
        assert values.item() == pytest.approx(10, abs=0.1)


@slow
@pytest.mark.parametrize("local", [True, False], ids=["with a local runner", "all remote"])
def test_new_weights_and_statistics_reach_every_runner_of_an_algorithm_that_has_trained(local):
    config = pressure_config(runners=1, create_local_env_runner=local)
    if local:
        config.evaluation(evaluation_interval=100)
    else:
        config.learners(num_learners=1)
    with built(config) as algorithm:
        group = algorithm.env_runner_group
        algorithm.train()
        before = group.foreach_env_runner(lambda runner: filter_of(runner).n)[-1]
        warm_start(algorithm, recorded(show=as_pressure))
        assert set(group.foreach_env_runner(lambda runner: filter_of(runner).n)) == {before + 30 * (LENGTH + 1)}
        assert group.foreach_env_runner(flow_error, local_env_runner=False)[0] < 0.3
        if local:
            assert flow_error(algorithm.eval_env_runner) < 0.3
        algorithm.train()
        [(count, steps)] = group.foreach_env_runner(
            lambda runner: (filter_of(runner).n, len(valve_of(runner).seen)), local_env_runner=False
        )
        assert count - 30 * (LENGTH + 1) == pytest.approx(steps * (LENGTH + 1) / LENGTH, abs=5)  # Not merged again.
        assert group.foreach_env_runner(flow_error, local_env_runner=False)[0] < 0.4


@slow
@needs("onnxruntime", "onnxscript")
def test_new_weights_reach_the_snapshot_that_a_local_client_decides_from():
    class OnlyLocal(PolicyServer):
        def get_action(self, *args, **kwargs):
            raise AssertionError("the client has no snapshot")

    def worst_error():
        client.update_policy_weights()
        with client.episode(explore=False) as episode:
            levels = np.float32([[-0.8], [0], [0.5]])
            flows = [episode.get_action(level) for level in levels]
            episode.end(levels[0])
        return np.abs(flows - flow_for(levels)).max()

    server = OnlyLocal(FLOW, LEVEL, port=0, realtime=True)
    with built_on(server, config_for()) as algorithm:
        algorithm.env_runner.sample(num_timesteps=0)
        with PolicyClient(server.address, "local", link_timeout=120) as client:
            assert worst_error() > 1
            warm_start(algorithm, recorded())
            assert worst_error() < 0.3


@slow
@needs("mcap", "onnxscript")
def test_a_folder_that_play_recorded_becomes_a_policy_file(tmp_path):
    valve = Valve({"observations": PRESSURE, "show": as_pressure})
    play(valve, lambda seen: flow_for((seen["pressure"] - 1000) / 50), episodes=30, record=tmp_path / "runs")
    fixed_filter = [FlattenObservations, lambda: MeanStdFilter(update_stats=False)]
    with built(config_for(env={"observations": PRESSURE, "show": as_pressure}, connectors=fixed_filter)) as algorithm:
        assert warm_start(algorithm, tmp_path / "runs").steps == 30 * LENGTH
        algorithm.train()
        assert filter_of(algorithm.env_runner).n == 30 * (LENGTH + 1)
        export_policy(algorithm, tmp_path / "policy.onnx")
    policy = load_policy(tmp_path / "policy.onnx")
    for level in np.float32([[-0.8], [0], [0.5]]):
        assert policy(as_pressure(level)) == pytest.approx(flow_for(level), abs=0.3)


@slow
@pytest.mark.parametrize("declared", [True, False], ids=["declared agents", "any agent"])
def test_each_agent_teaches_the_module_that_the_config_maps_it_to(declared):
    rules = {"a": flow_for, "b": lambda levels: flow_for(-levels), "c": flow_for, "opponent": flow_for}
    mapping = {"a": "pair", "b": "single", "c": "pair", "opponent": "frozen"}
    by_agent = {agent: recorded(rule) for agent, rule in rules.items()}
    episodes = [
        RecordedEpisode(
            agents={a: RecordedSteps(own.observations, own.actions, own.rewards) for a, own in zip(rules, row)}
        )
        for row in zip(*by_agent.values())
    ]
    actions, observations = (dict.fromkeys(rules, space) if declared else space for space in (FLOW, LEVEL))
    config = configure(
        "runner",
        lambda _: MultiRig(actions=actions, observations=observations),
        policies=set(mapping.values()),
        mapping=mapping.get,
        policies_to_train=["pair", "single"],
    )
    if declared:
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))
    with built(config) as algorithm:
        frozen = algorithm.get_module("frozen").get_state()
        report = warm_start(algorithm, episodes)
        assert {module_id: fit.steps for module_id, fit in report.fits.items()} == {"pair": 480, "single": 240}
        high = {"obs": torch.tensor([[0.5 / (3**-0.5 if declared else 1)]])}
        for module_id, expected in (("pair", 0.3), ("single", -0.3)):
            mean = algorithm.get_module(module_id).forward_inference(high)["action_dist_inputs"][0, 0]
            assert mean.item() == pytest.approx(expected, abs=0.06)
        np.testing.assert_equal(algorithm.get_module("frozen").get_state(), frozen)
