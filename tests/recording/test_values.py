"""Values of every space, and infos of every type, come back as they went in."""

import base64
import enum
from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import load_recording
from safe_external_env.recording import json_values
from safe_external_env.rllib import versions
from testkit.envs import MultiRig, Rig, obs

from .support import bits, stacked


class Side(enum.Enum):
    LEFT = 1


def recorded(folder, values, infos=(), **options):
    env = Rig(record=folder, **options)
    env.start_episode("e")
    for observation in values:
        env.log_action("e", observation, 0)
    for info in infos:
        env.log_returns("e", 0, info)
    env.close()
    (episode,) = load_recording(folder)
    return episode, env.episode_stats()


SPACES = {
    **{dtype: spaces.Box(-np.inf, np.inf, (5,), dtype) for dtype in ("float16", "float32", "float64")},
    "large integers": spaces.Box(2**61, 2**62, (2,), np.int64),
    "bool": spaces.Box(0, 1, (3,), bool),
    "scalar": spaces.Box(-1, 1, (), np.float32),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float32),
    "long scan": spaces.Box(-1, 1, (1000,), np.float32),
    "image": spaces.Box(0, 255, (4, 5, 3), np.uint8),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([3, 4]),
    "multi-binary": spaces.MultiBinary(4),
    "odd keys": spaces.Dict(
        OrderedDict([("$float", spaces.Discrete(2)), (1, spaces.Discrete(3)), ("1", spaces.Discrete(9))])
    ),
    "nested": spaces.Tuple([spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), spaces.Box(-1, 1, (1,))]),
}


@pytest.mark.parametrize("name", SPACES)
def test_each_kind_of_space(tmp_path, name):
    space = SPACES[name]
    values = [space.sample() for _ in range(4)]
    episode, _ = recorded(tmp_path, values, observations=space)
    assert bits(episode.observations) == bits(stacked(values))
    assert episode.observation_space == load_recording(tmp_path).observation_space == space


@pytest.mark.skipif(versions.SPACES is not spaces, reason="this Ray's gym has no Text")
def test_text_beside_numbers(tmp_path):
    space = spaces.Dict(note=spaces.Text(9), level=spaces.Discrete(3))
    texts = ["", "naïve 左\n", "\ud800"]
    episode, _ = recorded(tmp_path, [{"note": text, "level": 2} for text in texts], observations=space)
    assert (episode.observations["note"].tolist(), episode.observations["level"].tolist()) == (texts, [2, 2, 2])


def test_values_of_no_space(tmp_path):
    values = [{"board": np.eye(2), "turn": (1, "x")}, [1, 2], 2.5]
    episode, _ = recorded(tmp_path, values, observations=None)
    assert bits(episode.observations) == bits(values)
    assert episode.observation_space is None


def test_plain_data_in_infos(tmp_path):
    info = {
        "floats": [float("nan"), -float("nan"), float("inf"), -float("inf"), -0.0, 5e-324, 1.0],
        "others": [None, True, 2**80, "nan", b"\x00\xff", (1, (2,)), {}, []],
        "like a tag": {"$float": "nan"},
        "keys": {(1, 2): 0, None: 1, 2.5: 2},
        "arrays": [np.zeros((0, 3)), np.array(1.5), np.arange(300), np.array(["a", "bc"]), np.array([1j, np.nan])],
    }
    episode, _ = recorded(tmp_path, [obs(0)], [info])
    assert bits(episode.infos) == bits([info])


def test_what_is_not_plain_data_is_stored_as_the_nearest_that_is(tmp_path):
    circle = OrderedDict()
    circle["self"] = circle
    info = {"f": np.float32(0.1), "i": np.uint8(3), "b": np.True_, "set": {1}, "enum": Side.LEFT, "circle": circle}
    episode, _ = recorded(tmp_path, [obs(0)], [info])
    nearest = {"f": float(np.float32(0.1)), "i": 3, "b": True, "set": frozenset({1}), "enum": "<Side.LEFT: 1>"}
    assert bits(episode.infos) == bits([{**nearest, "circle": {"self": "..."}}])


def test_a_value_that_breaks_when_it_is_read_costs_its_step_and_nothing_else(tmp_path):
    class Broken(list):
        def __iter__(self):
            raise RuntimeError("the sensor is gone")

        def __deepcopy__(self, memo):
            return self

    episode, stats = recorded(tmp_path, [obs(0), obs(1)], [{"reading": Broken()}])
    assert (len(episode), episode.missing_steps, stats.unrecorded_steps) == (1, 1, 1)


def test_agents_with_spaces_and_ids_of_their_own(tmp_path):
    observations = {"arm": spaces.Box(-1, 1, (2,)), ("cart", 1): spaces.Discrete(5)}
    actions = {"arm": spaces.Discrete(2), ("cart", 1): spaces.Box(-1, 1, (1,))}
    env = MultiRig(observations=observations, actions=actions, record=tmp_path)
    env.start_episode(7)
    env.log_action(7, {"arm": [0.5, 0.25]}, {"arm": 1})
    env.log_action(7, {("cart", 1): 4}, {("cart", 1): [-0.5]})
    env.log_returns(7, {"arm": 2.0}, multiagent_done_dict={"__all__": True}, multiagent_truncated_dict={"arm": True})
    env.end_episode(7, {"arm": [0, 0]}, truncated=True)
    env.close()
    (episode,) = load_recording(tmp_path)
    arm, cart = episode.agents["arm"], episode.agents["cart", 1]
    assert (episode.id, list(episode.agents), episode.action_space) == (7, ["arm", ("cart", 1)], actions)
    assert (arm.observations.tolist(), arm.rewards.tolist(), arm.terminated) == ([[0.5, 0.25], [0, 0]], [2], False)
    assert (cart.actions.tolist(), cart.step_numbers.tolist(), cart.terminated) == ([[-0.5]], [1], True)


def test_what_is_logged_for_an_agent_that_has_finished_is_no_step_of_it(tmp_path):
    env = MultiRig(record=tmp_path)
    env.log_action(env.start_episode("e"), {"a": obs(0), "b": obs(0)}, {"a": 1, "b": 1})
    env.log_returns("e", {"a": 1}, multiagent_terminated_dict={"a": True})
    env.log_action("e", {"a": obs(1), "b": obs(1)}, {"a": 2, "b": 2})
    env.log_returns("e", {"a": 100, "b": 5}, multiagent_truncated_dict={"a": True, "b": True})
    env.end_episode("e", {"b": obs(2)})
    env.close()
    (episode,) = load_recording(tmp_path)
    a, b = episode.agents["a"], episode.agents["b"]
    assert (a.observations[:, 0].tolist(), a.actions.tolist(), a.rewards.tolist()) == ([0, 1], [1], [1])
    assert (a.terminated, b.terminated, b.rewards.tolist(), episode.missing_steps) == (True, False, [0, 5], 0)


class FrozenDict(dict):
    def __hash__(self):
        return 0


def test_keys_and_members_that_are_no_plain_data_read_back(tmp_path):
    day, second = np.datetime64("2026-01-01"), np.timedelta64(1, "s")
    info = {"by day": {day: 1, (day, 2): 2, np.complex64(1j): 3}, "waits": {second}, "odd": {FrozenDict(a=[1]): 4}}
    episode, _ = recorded(tmp_path, [obs(0)], [info])
    assert episode.infos == [{**info, "odd": {(("a", (1,)),): 4}}]


def test_ids_that_are_dates_read_back(tmp_path):
    day = np.datetime64("2026-01-01")
    with MultiRig(record=tmp_path) as env:
        env.log_action(env.start_episode(day), {day: obs(0)}, {day: 1})
    (episode,) = load_recording(tmp_path)
    assert {episode.id} == set(episode.agents) == {day}


@pytest.mark.skipif(not hasattr(getattr(np, "dtypes", None), "StringDType"), reason="needs NumPy 2")
def test_an_array_of_string_dtype_reads_back_as_a_list(tmp_path):
    texts = [["", "左"], ["a text of over fifteen bytes", "b"]]
    episode, _ = recorded(tmp_path, [obs(0)], [{"notes": np.array(texts, np.dtypes.StringDType())}])
    assert episode.infos == [{"notes": texts}]


def test_arrays_that_cannot_be_rebuilt_give_what_the_file_has():
    # What release 0.3.0 wrote for the texts "", "abc", and one of 16 bytes.
    memory = bytes(16) + b"abc".ljust(15, b"\0") + b"c" + b"\x01".ljust(8, b"\0") + b"\x10".ljust(7, b"\0") + b"@"
    stored = {"$array": "StringDType()", "shape": [3], "base64": base64.b64encode(memory).decode()}
    assert json_values.restore(stored) == ["", "abc", "..."]
    of_another_machine = {"$array": "<f24", "shape": [0], "base64": ""}
    assert json_values.restore(of_another_machine) == of_another_machine


def test_a_flag_for_all_is_not_for_an_agent_that_joins_later(tmp_path):
    with MultiRig(record=tmp_path) as env:
        env.log_action(env.start_episode("e"), {"a": obs(0)}, {"a": 1})
        env.log_returns("e", {"a": 1}, multiagent_done_dict={"__all__": True})
        env.log_action("e", {"a": obs(1), "b": obs(1)}, {"a": 1, "b": 1})
        env.log_returns("e", {"a": 7, "b": 3})
        env.end_episode("e", {"a": obs(2), "b": obs(2)}, truncated=True)
    (episode,) = load_recording(tmp_path)
    told = {agent: (steps.rewards.tolist(), steps.terminated) for agent, steps in episode.agents.items()}
    assert told == {"a": ([1], True), "b": ([3], False)}
