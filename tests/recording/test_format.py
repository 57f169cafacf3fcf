"""The stored format: as other tools see it, and as release 0.3.0 wrote it."""

import base64
import json
from datetime import datetime, timezone
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from mcap.reader import make_reader

from safe_external_env import load_recording
from testkit.envs import MultiRig, Rig, handle

from .support import bits

OBSERVATIONS = spaces.Dict(
    camera=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    state=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float32), spaces.Discrete(3, start=-1)]),
)
ACTIONS = spaces.Box(-1, 1, (1,), np.float64)
INFO = {"nan": float("nan"), "pair": (1, b"\x02"), "by number": {3: np.array([0.5], np.float32)}, "text": "左"}


def observation(t):
    return {"camera": np.full((2, 2, 3), t, np.uint8), "state": ([t / 3, -0.0], t - 1)}


def write_sample(folder):
    """What wrote the files in version_1/. Those must never be written again."""
    env = Rig(observations=OBSERVATIONS, actions=ACTIONS, record=folder)
    handle(env).rig = "left"
    env.start_episode("one", training_enabled=False)
    env.log_action("one", observation(0), [0.1])
    env.log_returns("one", 1.5, INFO)
    env.log_returns("one", 0.25)
    env.log_applied("one", [0.2])
    env.get_action("one", observation(1), timeout=0, fallback=[-1])
    env.end_episode("one", observation(2))
    env.close()
    env = MultiRig(observations={"a": spaces.Discrete(3)}, actions={"a": spaces.MultiBinary(2)}, record=folder)
    env.log_action(env.start_episode("two"), {"a": 2}, {"a": [1, 0]})
    env.log_returns("two", {"a": -1}, multiagent_done_dict={"a": True})
    env.close()


def assert_sample(folder):
    one, two = load_recording(folder)
    assert (one.id, one.rig, one.outcome, one.reason) == ("one", "left", "ended", "by end_episode()")
    assert (one.terminated, one.training_enabled, one.explore, one.missing_steps) == (True, False, True, 0)
    assert (one.observation_space, one.action_space) == (OBSERVATIONS, ACTIONS)
    camera = np.arange(3, dtype=np.uint8).repeat(12).reshape(3, 2, 2, 3)
    state = np.array([[0, -0.0], [1 / 3, -0.0], [2 / 3, -0.0]], np.float32), np.array([-1, 0, 1], np.int64)
    assert bits(one.observations) == bits({"camera": camera, "state": state})
    assert (one.actions.tolist(), one.rewards.tolist()) == ([[0.2], [-1]], [1.75, 0])
    assert (one.chosen_by.tolist(), bits(one.infos)) == (["driver", "fallback"], bits([INFO, {}]))
    agent = two.agents["a"]
    assert (two.outcome, two.terminated, agent.terminated) == ("aborted", False, True)
    assert (agent.observations.tolist(), agent.actions.tolist(), agent.rewards.tolist()) == ([2], [[1, 0]], [-1])
    return one


def test_the_files_of_version_1_are_still_read():
    episode = assert_sample(Path(__file__).with_name("version_1"))
    assert episode.began == datetime(2026, 12, 26, 21, 15, 50, 386418, tzinfo=timezone.utc)


def test_today_s_files_say_the_same(tmp_path):
    write_sample(tmp_path)
    assert_sample(tmp_path)


def test_mcap_s_own_reader_and_a_json_schema_validator_accept_the_files(tmp_path):
    write_sample(tmp_path)
    messages = {}
    for path in tmp_path.iterdir():
        with path.open("rb") as file:
            reader = make_reader(file, validate_crcs=True)
            assert [(m.name, m.metadata["version"]) for m in reader.iter_metadata()] == [("safe_external_env", "1")]
            for schema, channel, message in reader.iter_messages():
                assert (schema.encoding, channel.message_encoding) == ("jsonschema", "json")
                fields, schema = json.loads(message.data, parse_constant=pytest.fail), json.loads(schema.data)
                jsonschema.validate(fields, schema, jsonschema.Draft202012Validator)
                assert fields.keys() <= schema["properties"].keys()
                messages.setdefault(channel.topic, []).append((fields, schema))
    assert messages.keys() == {"/episodes", "/steps", "/steps/a"}
    first, schema = next(pair for pair in messages["/steps"] if "observation" in pair[0])
    assert first["observation"] == {"camera": base64.b64encode(bytes(12)).decode(), "state": {"0": [0, 0], "1": -1}}
    for wrong in ({"action": ["0.1"]}, {"action": [0, 0]}, {"observation": {"camera": ""}}):
        pytest.raises(jsonschema.ValidationError, jsonschema.validate, {**first, **wrong}, schema)
