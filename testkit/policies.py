"""What the tests of snapshots share."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


VECTOR = spaces.Box(-50, 50, (3,), np.float32)
TORQUE = spaces.Box(np.float32([0, -2]), np.float32([10, 2]))
MIXED = spaces.Dict(
    {
        "speed": spaces.Box(-5, 5, (2,), np.float64),
        "gear": spaces.Discrete(3),
        "arm": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 9, (2, 2), np.float32)]),
    }
)
COMMANDS = spaces.Dict({"valve": spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 4])]), "pump": TORQUE})


def assert_same(ours, real, tolerance=1e-5):
    """The same nesting and shapes, and nearly the same numbers."""
    if isinstance(real, dict):
        assert ours.keys() == real.keys()
        for key in real:
            assert_same(ours[key], real[key], tolerance)
    elif isinstance(real, (tuple, list)):
        assert len(ours) == len(real)
        for pair in zip(ours, real):
            assert_same(*pair, tolerance)
    else:
        assert np.shape(ours) == np.shape(real)
        np.testing.assert_allclose(ours, real, rtol=0, atol=tolerance)


def fix_the_outputs(module, outputs):
    """Have one of RLlib's modules give these inputs to its distribution, whatever it sees."""
    import torch

    *_, last = (layer for layer in module.pi.modules() if isinstance(layer, torch.nn.Linear))
    last.weight.data.zero_()
    last.bias.data.copy_(torch.tensor(outputs))


# PPO with an LSTM, FlattenObservations and MeanStdFilter, from MIXED to COMMANDS. It must load for ever.
SAMPLE = Path(__file__).with_name("policy_version_1.onnx")


def sample_episode():
    """Observations, with the actions that RLlib's runner gave for them with the sample's weights."""
    return json.loads(SAMPLE.with_suffix(".json").read_text())
