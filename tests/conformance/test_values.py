"""Values of every space reach the trainer and the driver unchanged, and a bad one is refused at the call."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import InvalidStepError
from testkit import samplers
from testkit.envs import ACTIONS, eventually, obs
from testkit.samplers import plain

from .driving import outcomes
from .places import (
    BASE_ENV,
    FACE,
    LINKS,
    PLAY,
    SNAPSHOT,
    TRAINING,
    WITH_RAY,
    Driver,
    everywhere,
)

IMAGE = spaces.Box(0, 255, (480, 640, 3), np.uint8)
NUMBERS = spaces.Dict(
    {
        "arm": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 9, (2,), np.float32)]),
        "gear": spaces.Discrete(3),
        "speed": spaces.Box(-5, 5, (2,), np.float32),
    }
)
SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "float64": spaces.Box(-1, 1, (2, 2), np.float64),
    "float16": spaces.Box(-1, 1, (3,), np.float16),
    "scalar": spaces.Box(-1, 1, (), np.float32),
    "int32": spaces.Box(-9, 9, (2,), np.int32),
    "extremes": spaces.Tuple(
        [
            spaces.Box(-(2**62), 2**62, (2,), np.int64),
            spaces.Box(-1e300, 1e300, (2,), np.float64),
            spaces.MultiBinary(1),
        ]
    ),
    "bool": spaces.Box(0, 1, (2,), np.bool_),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi_binary": spaces.MultiBinary([2, 3]),
    "nested": NUMBERS,
    "integer_keys": spaces.Dict({1: spaces.Discrete(2), 2: spaces.Box(0, 1, (1,))}),
    "text": spaces.Text(20, min_length=0, charset='a,"\\\n\N{DEGREE SIGN}'),
    "image_beside_text": spaces.Dict({"camera": IMAGE, "task": spaces.Text(20)}),
    "sequence": spaces.Sequence(spaces.Box(0, 1, (2,))),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
}
if hasattr(spaces, "OneOf"):
    SPACES["one_of"] = spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
UNDESCRIBED = ("sequence", "graph", "one_of")  # The wire does not describe these, so their tuples arrive as lists.


def exactly(value, tuples=True):
    """Equal only for the same nesting, types and bits. Without ``tuples``, a tuple counts as a list."""
    if isinstance(value, dict):
        return {key: exactly(part, tuples) for key, part in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value).__name__ if tuples else "list", [exactly(part, tuples) for part in value]
    if value is None or isinstance(value, str):
        return value
    array = np.asarray(value)
    return array.dtype.name, array.shape, array.tobytes()


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def has_no_translation(name):
    """Ray 2.2 takes spaces of ``gym``, which had none of these."""
    return samplers.HAS_RAY and samplers.RAY < (2, 3) and name in ("text", "image_beside_text", *UNDESCRIBED)


@pytest.mark.parametrize("name", list(filter(has_no_translation, SPACES)))
def test_a_space_that_this_ray_cannot_take_is_refused_by_name(name):
    pytest.raises(TypeError, Driver, ACTIONS, SPACES[name]).match("no translation to gym.spaces")


@everywhere(among=[PLAY, FACE, *LINKS])  # RLlib's models take only some spaces, and it stores them flattened.
@pytest.mark.parametrize("name", [name for name in SPACES if not has_no_translation(name)])
def test_observations_and_actions_arrive_to_the_bit(place, name):
    observations = samples(SPACES[name], 1 if name == "image_beside_text" else 3)
    actions = spaces.Text(20) if name == "image_beside_text" else SPACES[name]
    with place.open(actions=actions, observations=SPACES[name]) as site:
        with site.driver.episode("a") as episode:
            actions = [episode.get_action(observation) for observation in observations]
            episode.end(None)
        assert outcomes(site.env, 1) == {"a": "ended"}
        eventually(lambda: len(site.trainer.choices) == len(actions))
    tuples = not (place.link and name in UNDESCRIBED)
    assert exactly(site.trainer.choices, tuples) == exactly(list(zip(observations, actions)), tuples)


@everywhere(among=WITH_RAY, slow=[SNAPSHOT])
def test_nested_values_pass_through_rllib(place):
    observations = samples(NUMBERS, 8)
    with place.open(actions=NUMBERS, observations=NUMBERS) as site, site.driver.episode() as episode:
        actions = [episode.get_action(observation) for observation in observations]
        eventually(lambda: site.trainer.rows)
    assert all(NUMBERS.contains(action) for action in actions)
    for row, observation, action in zip(site.trainer.rows, observations, actions):
        assert row.observation == spaces.flatten(NUMBERS, observation).tolist()
        if place is BASE_ENV:  # It stores an action's leaves in one row, with each Box on the policy's scale.
            assert [*row.action[:2], row.action[4]] == [*action["arm"][0], action["gear"]]
        else:
            assert (row.action["arm"][0], row.action["gear"]) == (plain(action["arm"][0]), action["gear"])


@everywhere()
def test_a_bad_value_is_refused_in_the_callers_thread_and_the_episode_goes_on(place):
    with place.open() as site:
        with site.driver.episode("a") as episode:
            episode.get_action(obs(0))
            for bad in ([0, 0], [math.nan, 0, 0], [math.inf, 0, 0], "abc", None, {"x": 1}):
                pytest.raises(InvalidStepError, episode.get_action, bad).match("observation")
            for bad in (math.nan, math.inf, "1", [1, 2], None):
                pytest.raises(InvalidStepError, episode.log_returns, bad).match("reward")
            pytest.raises(InvalidStepError, episode.log_applied, 10).match("action")
            pytest.raises(InvalidStepError, episode.end, [0, 0])
            episode.log_returns(np.float32(2))
            episode.end(obs(1))
        assert outcomes(site.env, 1) == {"a": "ended"}
        assert (site.env.reports[0].steps, site.env.reports[0].total_reward) == (1, 2)


@everywhere(among=TRAINING)
def test_an_info_of_plain_data_arrives_whole(place):
    info = {"nan": math.nan, "text": "a," * 300_000, "array": np.arange(4.0), "nested": {"flag": True, "none": None}}
    with place.open() as site:
        with site.driver.episode() as episode:
            for t in range(2):
                episode.get_action(obs(t))
                episode.log_returns(1, info if t == 0 else None)
            episode.end(obs(2))
        rows = site.rows()
    [arrived] = [row.info for row in rows if "text" in row.info]
    assert exactly({key: arrived[key] for key in info}) == exactly(info)
