"""Many observations in one call are checked as an array, which must let nothing more through."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import InvalidStepError
from safe_external_env.core.turns import SOLO
from safe_external_env.values.converters import batch_converter
from testkit.envs import Rig, handle, waiting_steps

BOX = spaces.Box(-1, 1, (2,), np.float32)
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float32)
BYTES = spaces.Box(0, 255, (2,), np.uint8)
IDS = [str(number) for number in range(20)]
ODD = "13"  # The episode whose observation differs from the others'.


def f32(*numbers):
    return np.array(numbers, np.float32)


def members(space):
    """One for each episode. They are checked as an array, unless a test replaces one."""
    values = [np.array([n % 2, n if space is BYTES else n / 20], space.dtype) for n in range(len(IDS))]
    assert batch_converter(space)(values) is not None
    return dict(zip(IDS, values))


class Decider:
    batch = 1

    def __call__(self, steps, timeout):
        return [({SOLO: 0}, {SOLO: None}) for _ in steps]


def started(space):
    env = Rig(observations=space)
    handle(env).set_decider(Decider())
    for episode_id in IDS:
        env.start_episode(episode_id)
    return env


@pytest.mark.parametrize(
    ("space", "bad"),
    [
        (BOX, f32(0, np.nan)),
        (BOX, np.array([0, np.nan])),
        (UNBOUNDED, f32(0, np.inf)),
        (UNBOUNDED, f32(-np.inf, 0)),
        (UNBOUNDED, np.array([1e300, 0])),
        (BYTES, np.array([0.5, 0])),
        (BOX, f32(0, 0, 0)),
        (BOX, np.ma.masked_equal(f32(0.5, -1), -1)),
        (BOX, None),
    ],
)
def test_one_bad_observation_among_many_is_named_and_the_call_has_no_effect(space, bad):
    with started(space) as env:
        with pytest.raises(InvalidStepError, match=f"Episode '{ODD}': Bad observation"):
            env.get_actions({**members(space), ODD: bad})
        assert not waiting_steps(env)
        assert list(env.get_actions(members(space))) == IDS


@pytest.mark.parametrize(
    ("odd", "warnings"),
    [(f32(0.5, 0), 0), (np.array([0.1, 0]), 0), ([0.5, 0], 0), (f32(1.5, 0), 1), (np.array([-1.5, 0]), 1)],
)
def test_each_episode_gets_a_copy_of_its_own_observation_in_the_spaces_type(odd, warnings, caplog):
    given = {**members(BOX), ODD: odd.copy()}
    expected = {key: (np.float32, f32(*value).tolist()) for key, value in given.items()}
    with started(BOX) as env:
        env.get_actions(given)
        for value in given.values():
            value[0] = -1  # The driver reuses its buffers.
        stored = {step.episode.episode_id: step.turns[SOLO].observation for step in waiting_steps(env)}
    assert {key: (value.dtype, value.tolist()) for key, value in stored.items()} == expected
    assert caplog.text.count("is outside") == warnings
