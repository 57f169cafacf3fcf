"""Arrays and spaces as JSON's types, and back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import UnsupportedError
from ..values.spaces import kind


def from_array(array: Any) -> dict[str, Any]:
    array = np.asarray(array)
    flat = array.ravel()
    values = flat[:1] if (flat == flat[:1]).all() else flat  # An image's bounds are one number.
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "values": [value if math.isfinite(value) else str(value) for value in values.tolist()],
    }


def to_array(plain: dict[str, Any]) -> Any:
    dtype = np.dtype(plain["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a type of numbers")
    values = np.array([float(value) if isinstance(value, str) else value for value in plain["values"]], dtype)
    return np.full(plain["shape"], values[0]) if len(values) == 1 else values.reshape(plain["shape"])


def from_space(space: Any) -> dict[str, Any]:
    name = kind(space)
    details: dict[str, Any]
    if name == "Box":
        details = {"low": from_array(space.low), "high": from_array(space.high)}
    elif name == "Discrete":
        details = {"n": int(space.n), "start": int(getattr(space, "start", 0))}
    elif name == "MultiDiscrete":
        start = np.broadcast_to(getattr(space, "start", 0), space.shape)
        details = {"nvec": space.nvec.tolist(), "start": start.tolist(), "dtype": space.dtype.name}
    elif name == "MultiBinary":
        details = {"shape": list(space.shape)}
    elif name == "Tuple":
        details = {"spaces": [from_space(child) for child in space.spaces]}
    elif name == "Dict":
        details = {"spaces": [[from_key(key), from_space(space.spaces[key])] for key in sorted(space.spaces)]}
    else:
        raise UnsupportedError(f"a policy file cannot describe the space {space!r}")
    return {"type": name, **details}


def to_space(plain: dict[str, Any]) -> Any:
    name = plain["type"]
    if name == "Box":
        low = to_array(plain["low"])
        return spaces.Box(low, to_array(plain["high"]), low.shape, low.dtype)
    if name == "Discrete":
        return spaces.Discrete(plain["n"], start=plain["start"])
    if name == "MultiDiscrete":
        start = {"start": plain["start"]} if np.any(plain["start"]) else {}  # New in Gymnasium 0.29.
        return spaces.MultiDiscrete(plain["nvec"], plain["dtype"], **start)
    if name == "MultiBinary":
        return spaces.MultiBinary(plain["shape"][0] if len(plain["shape"]) == 1 else plain["shape"])
    if name == "Tuple":
        return spaces.Tuple([to_space(child) for child in plain["spaces"]])
    if name == "Dict":
        return spaces.Dict({key: to_space(child) for key, child in plain["spaces"]})
    raise ValueError(f"{name!r} is not a type of space")


def same_space(space: Any, other: Any) -> bool:
    """Whether ``other`` has the same members as ``space``, whichever library it is from."""
    try:
        return from_space(space) == from_space(other)
    except UnsupportedError:
        return False


def from_key(key: Any) -> str | int:
    if isinstance(key, (int, np.integer)):
        return int(key)
    if not isinstance(key, str):
        raise UnsupportedError(f"a policy file names keys and agents by strings or integers, and {key!r} is neither")
    return key
