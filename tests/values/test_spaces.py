import inspect
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from safe_external_env.values.spaces import from_zero, to_zero, zero_based

BOX = spaces.Box(-1, 1, (1,), np.float32)
GEARS = spaces.Discrete(3, start=-1)
CASES = [
    (GEARS, spaces.Discrete(3), np.int64(-1), np.int64(0)),
    (
        spaces.Dict(arm=spaces.Tuple([GEARS, spaces.Discrete(2)]), grip=BOX),
        spaces.Dict(arm=spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), grip=BOX),
        {"arm": (np.int64(1), np.int64(1)), "grip": np.float32([0.5])},
        {"arm": (np.int64(2), np.int64(1)), "grip": np.float32([0.5])},
    ),
]
if "start" in inspect.signature(spaces.MultiDiscrete).parameters:
    CASES.append(
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), spaces.MultiDiscrete([2, 3]), np.array([6, -1]), np.array([1, 0]))
    )


@pytest.mark.parametrize(("space", "counted", "member", "index"), CASES)
def test_a_space_with_a_start_is_counted_from_zero_and_back(space, counted, member, index):
    before = repr(space)
    assert zero_based(space) == counted
    assert zero_based({"agent": space}) == {"agent": counted}
    assert repr(space) == before
    assert data_equivalence(to_zero(member, space), index)
    assert data_equivalence(from_zero(index, space), member)


@pytest.mark.parametrize(
    "space", [None, BOX, spaces.MultiDiscrete([2]), spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), {"a": BOX}]
)
def test_a_space_with_no_start_is_the_same_object(space):
    assert zero_based(space) is space


def test_a_batch_is_shifted_too():
    assert from_zero(np.array([0, 2, 1]), GEARS).tolist() == [-1, 1, 0]


def test_a_shifted_space_remembers_its_start_through_a_pickle():
    assert pickle.loads(pickle.dumps(zero_based(GEARS))).env_start == -1
