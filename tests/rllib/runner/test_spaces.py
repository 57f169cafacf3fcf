"""Spaces that RLlib cannot take as they are: those with a start, and those for which it has no encoder."""

import numpy as np
import pytest
import tree
from gymnasium import spaces

from safe_external_env import UnsupportedError
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.envs import MultiRig, Rig, obs
from testkit.runners import agents, column, config_for, for_agents, running
from testkit.samplers import built, configure, rows

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

both_rigs = pytest.mark.parametrize("rig", [Rig, MultiRig])
SHIFTED = [
    (spaces.Discrete(3, start=-1), -1),
    (spaces.MultiDiscrete([2, 3], start=[5, -4]), np.array([5, -4])),
    (spaces.Tuple([spaces.Discrete(2, start=7), spaces.Discrete(2)]), (7, 0)),
]


def numbers(value):
    return np.concatenate([np.ravel(part) for part in tree.flatten(value)])


@both_rigs
@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize(("space", "start"), SHIFTED, ids=["discrete", "multi-discrete", "nested"])
def test_the_driver_gets_members_of_a_space_with_a_start_and_rllib_counts_from_zero(rig, random, space, start):
    given = [start]

    def script(env):
        with env.episode() as episode:
            episode.log_action(for_agents(env, obs(0)), for_agents(env, start))
            for _ in range(30):
                action = episode.get_action(for_agents(env, obs(0)))
                given.append(action["a"] if rig is MultiRig else action)
            episode.end(for_agents(env, obs(0)))

    with running(rig(script, actions=space)) as runner:
        chunks = runner.sample(num_episodes=1, random_actions=random)
    assert all(map(space.contains, given))
    assert np.array_equal([numbers(row.action) + numbers(start) for row in rows(chunks)], list(map(numbers, given)))
    assert np.isfinite(column(chunks, "action_logp")).all()


def observing(observation):
    def script(env):
        while True:
            with env.episode() as episode:
                for _ in range(4):
                    episode.get_action(for_agents(env, observation, ["never", "declared"]))
                    episode.log_returns(for_agents(env, 1, ["never"]))
                episode.end(for_agents(env, observation, ["never", "declared"]))

    return script


@both_rigs
@pytest.mark.parametrize(
    ("space", "observation", "flat"),
    [
        (spaces.Discrete(3), 1, [0, 1, 0]),
        (spaces.Discrete(3, start=10), 12, [0, 0, 1]),
        (spaces.MultiDiscrete([2, 2], start=[-1, 0]), [-1, 1], [1, 0, 0, 1]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Box(0, 9, ()), 4, [4]),
        (spaces.Box(0, 9, (2, 2)), [[1, 2], [3, 4]], [1, 2, 3, 4]),
        (
            spaces.Dict(speed=spaces.Box(0, 1, (1,)), gear=spaces.Tuple([spaces.Discrete(2, start=1)])),
            {"speed": [0.5], "gear": [2]},
            [0, 1, 0.5],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_observation_with_no_encoder_is_flattened(rig, space, observation, flat):
    with running(rig(observing(observation), observations=space)) as runner:
        chunks = runner.sample(num_timesteps=3) + runner.sample(num_timesteps=3)
    assert {tuple(seen) for own in agents(chunks) for seen in own.get_observations().tolist()} == {tuple(flat)}


def test_only_the_agents_that_need_it_are_flattened():
    table = {"camera": spaces.Box(0, 1, (42, 42, 1)), "switch": spaces.Discrete(2)}

    def script(env):
        with env.episode() as episode:
            while True:
                episode.get_action({"camera": np.zeros((42, 42, 1)), "switch": 1})

    with running(MultiRig(script, observations=table), policies=set(table), mapping=str) as runner:
        [chunk] = runner.sample(num_timesteps=1)
    shapes = {agent_id: own.get_observations(0).shape for agent_id, own in chunk.agent_episodes.items()}
    assert shapes == {"camera": (42, 42, 1), "switch": (2,)}


def test_a_users_own_module_sees_its_space_unflattened():
    class Echo(TorchRLModule):
        def _forward(self, batch, **kwargs):
            return {"actions": batch["obs"]["gear"]}

    env = Rig(observing({"gear": 2}), observations=spaces.Dict(gear=spaces.Discrete(3)))
    with running(env, config_for(env).rl_module(rl_module_spec=RLModuleSpec(module_class=Echo))) as runner:
        assert rows(runner.sample(num_timesteps=1))[0][:2] == ({"gear": 2}, 2)


def test_a_policy_that_declares_another_unflattened_space_is_told_to_leave_it_out():
    env = MultiRig(observations=spaces.Discrete(3))
    policies = {"p": (None, spaces.Discrete(4), env.action_space, {})}
    with pytest.raises(UnsupportedError, match="Leave that space out"), running(env, policies=policies):
        pass


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("rig", "runners", "in_config"),
    [(MultiRig, 0, False), *(pytest.param(Rig, 1, given, marks=pytest.mark.slow) for given in (False, True))],
)
def test_the_learner_trains_on_flattened_observations_and_shifted_actions(rig, runners, in_config, tmp_path):
    given = {"observation_space": spaces.Discrete(3, start=10), "action_space": spaces.Discrete(3, start=-1)}
    own = dict(zip(["observations", "actions"], [None, None] if in_config else given.values()))
    script, policies = observing(11), {"p"} if rig is MultiRig else None
    config = configure("runner", lambda context: rig(script, **own), policies=policies, runners=runners)
    with built(config.environment(**given) if in_config else config) as algorithm:
        result = algorithm.train()
        algorithm.save_to_path(tmp_path)
    assert result["env_runners"]["episode_return_mean"] == 4
    assert np.isfinite(result["learners"]["p" if policies else "default_policy"]["total_loss"])
    saved = ConnectorPipelineV2.from_checkpoint(tmp_path / "env_runner" / "env_to_module_connector")
    assert type(saved.connectors[0]).__name__ == "FlattenObservations"
