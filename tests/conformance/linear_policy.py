"""A snapshot of a random linear policy, made with neither Ray nor PyTorch, for a server to give to local clients."""

import math

import numpy as np

from safe_external_env.policies import Snapshot, file_format, structure
from safe_external_env.values.space_codec import space_to_json
from safe_external_env.values.spaces import kind

_DRAWS = {"Box": "gaussian", "Discrete": "categorical", "MultiDiscrete": "multi_categorical"}
_OBSERVABLE = (*_DRAWS, "MultiBinary")


def linear_snapshot(observation_space, action_space, version=0, scale=1e-4):
    """None if a policy file cannot hold these spaces."""
    observed, chosen = structure.leaves(observation_space), structure.leaves(action_space)
    if not (all(kind(leaf) in _OBSERVABLE for leaf in observed) and all(kind(leaf) in _DRAWS for leaf in chosen)):
        return None
    if any(kind(leaf) == "MultiDiscrete" and leaf.nvec.ndim > 1 for leaf in chosen):
        return None
    inputs = sum(math.prod(leaf.shape) for leaf in observed)
    weights = np.random.default_rng(version).standard_normal((inputs, sum(map(_logits, chosen)))) * scale / inputs
    flatten = {"type": "flatten", "parts": [(index, None) for index in range(len(observed))]}
    description = {
        "observation_space": space_to_json(observation_space),
        "action_space": space_to_json(action_space),
        "agents": [{"id": None, "stages": [flatten]}],
        "state": [],
        "draw": [_DRAWS[kind(leaf)] for leaf in chosen],
        "scaling": "unsquash",
        "weights_version": version,
        "explore": True,
        "epsilon": [],
    }
    return Snapshot.from_bytes(file_format.pack(description, _model(weights)))


def _logits(leaf):
    if kind(leaf) == "Box":
        return 2 * math.prod(leaf.shape)
    return int(leaf.n if kind(leaf) == "Discrete" else leaf.nvec.sum())


def _model(weights):
    """An ONNX model of one MatMul. The ``onnx`` package is not installed on a device, so onnx.proto is spelt out."""
    inputs, outputs = weights.shape
    node = _message((1, b"observation"), (1, b"weights"), (2, b"action_dist_inputs"), (4, b"MatMul"))
    tensor = _message((1, inputs), (1, outputs), (2, 1), (8, b"weights"), (9, weights.astype("<f4").tobytes()))
    ends = [(11, _batch(b"observation", inputs)), (12, _batch(b"action_dist_inputs", outputs))]
    graph = _message((1, node), (2, b"linear"), (5, tensor), *ends)
    return _message((1, 8), (7, graph), (8, _message((2, 17))))  # The IR's version, and the operator set's.


def _batch(name, width):
    """A ValueInfoProto: any number of rows of float32."""
    shape = _message((1, _message((2, b"rows"))), (1, _message((1, width))))
    return _message((1, name), (2, _message((1, _message((1, 1), (2, shape))))))


def _message(*fields):
    data = b""
    for number, value in fields:
        if isinstance(value, int):
            data += _varint(number << 3) + _varint(value)
        else:
            data += _varint(number << 3 | 2) + _varint(len(value)) + value
    return data


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
