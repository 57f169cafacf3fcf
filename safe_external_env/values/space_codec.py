"""Spaces as plain data, so that a client can check its own against the server's, or build them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from .spaces import kind


def describe(space: Any) -> Any:
    """None for a space whose values the wire does not check."""
    name = kind(space)
    if name == "Box":
        low, high = (b.flat[0] if b.size and (b == b.flat[0]).all() else b for b in (space.low, space.high))
        shape = [int(n) for n in space.shape]
        return {"kind": name, "shape": shape, "dtype": space.dtype.name, "low": np.array(low), "high": np.array(high)}
    if name == "Discrete":
        return {"kind": name, "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if name == "MultiDiscrete":
        start = getattr(space, "start", 0 * space.nvec)
        return {"kind": name, "nvec": space.nvec.tolist(), "start": start.tolist(), "dtype": space.dtype.name}
    if name == "MultiBinary":
        return {"kind": name, "shape": [int(n) for n in space.shape]}
    if name == "Tuple":
        return {"kind": name, "spaces": [describe(part) for part in space.spaces]}
    if name == "Dict":
        return {"kind": name, "spaces": [[key, describe(part)] for key, part in space.spaces.items()]}
    if name is None and isinstance(space, Mapping):
        return {"kind": "ByAgent", "spaces": [[key, describe(part)] for key, part in space.items()]}
    return None


def build(description: Any) -> Any:
    if description is None:
        return spaces.Space()
    name = description["kind"]
    if name == "Box":
        shape = tuple(description["shape"])
        low, high = (np.broadcast_to(description[bound], shape).copy() for bound in ("low", "high"))
        return spaces.Box(low, high, shape, np.dtype(description["dtype"]).type)
    if name == "Discrete":
        return spaces.Discrete(description["n"], start=description["start"])
    if name == "MultiDiscrete":
        start: dict[str, Any] = {"start": description["start"]} if np.any(description["start"]) else {}
        return spaces.MultiDiscrete(description["nvec"], np.dtype(description["dtype"]).type, **start)
    if name == "MultiBinary":
        shape = description["shape"]
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if name == "Tuple":
        return spaces.Tuple([build(part) for part in description["spaces"]])
    parts = OrderedDict((key, build(part)) for key, part in description["spaces"])
    return spaces.Dict(parts) if name == "Dict" else dict(parts)


def same(one: Any, other: Any) -> bool:
    """Whether two descriptions are of one space. The order of a dict's keys does not matter."""
    if one is None or other is None:
        return one is other
    if {one["kind"], other["kind"]} <= {"Dict", "ByAgent"}:
        parts, others = dict(one["spaces"]), dict(other["spaces"])
        return parts.keys() == others.keys() and all(same(parts[key], others[key]) for key in parts)
    if one["kind"] == other["kind"] == "Tuple":
        return len(one["spaces"]) == len(other["spaces"]) and all(map(same, one["spaces"], other["spaces"]))
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)
