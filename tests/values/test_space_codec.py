"""The two stored forms of a space. The files beside this one were written by release 0.2.0, and must never change."""

import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import UnsupportedError
from safe_external_env.values import space_codec
from safe_external_env.values.space_codec import space_from_json, space_to_json

SPACES = {
    "unbounded": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "uneven": spaces.Box(np.array([-1.0, 0.1]), np.array([np.inf, 2.0]), dtype=np.float64),
    "image": spaces.Box(0, 255, (48, 64, 3), np.uint8),
    "scalar": spaces.Box(0, 1, (), np.float32),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32),
    "flags": spaces.MultiBinary(3),
    "grid of flags": spaces.MultiBinary([2, 3]),
    "nested": spaces.Dict(OrderedDict(z=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), a=spaces.Discrete(4))),
    "numbered": spaces.Dict({1: spaces.Discrete(2), 2: spaces.Discrete(3)}),
}
WIRE_ONLY = {
    "by agent": {"b": spaces.Discrete(2), "a": spaces.Discrete(3)},
    "text": spaces.Text(5),
    "text inside": spaces.Tuple([spaces.Text(5), spaces.Discrete(2)]),
    "none": None,
}


def golden(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return dict(line.split("\t") for line in lines)


@pytest.mark.parametrize("name", [*SPACES, *WIRE_ONLY])
def test_the_wire_s_bytes_stay_the_same(name):
    wire = pytest.importorskip("safe_external_env.remote.wire")
    space, stored = {**SPACES, **WIRE_ONLY}[name], bytes.fromhex(golden("spaces_on_the_wire.tsv")[name])
    assert wire.Encoder(True).encode({"type": "x", "space": space_codec.describe(space)}) == stored
    if name in SPACES or name == "by agent":
        assert space_codec.build(wire.decode(stored, True)[0]["space"]) == space


@pytest.mark.parametrize("name", SPACES)
def test_the_policy_file_s_text_stays_the_same(name):
    stored = golden("spaces_in_policy_files.tsv")[name]
    assert json.dumps(space_to_json(SPACES[name]), allow_nan=False) == stored
    assert json.dumps(space_to_json(space_from_json(json.loads(stored)))) == stored


@pytest.mark.parametrize("name", WIRE_ONLY)
def test_a_policy_file_refuses_what_it_cannot_describe(name):
    pytest.raises(UnsupportedError, space_to_json, WIRE_ONLY[name]).match("cannot describe")


@pytest.mark.parametrize("name", ["ByAgent", "Text"])
def test_a_policy_file_with_another_type_of_space_is_refused(name):
    pytest.raises(ValueError, space_from_json, {"type": name, "spaces": []}).match("not a type of space")
