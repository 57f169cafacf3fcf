"""Spaces as plain data, and back.

One walker writes two forms, both of which are stored and so cannot change. ``describe`` and ``build`` are for the
wire and for recordings, which can hold arrays. ``space_to_json`` and ``space_from_json`` are for the policy file.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import UnsupportedError
from .spaces import kind


class _Form:
    """The walker. Its subclasses supply the little in which the two forms differ."""

    kind_key: str  # The key under which a description names its kind of space.

    def describe(self, space: Any) -> Any:
        name = kind(space)
        details: dict[str, Any]
        if name == "Box":
            details = self.describe_box(space)
        elif name == "Discrete":
            details = {"n": int(space.n), "start": int(getattr(space, "start", 0))}
        elif name == "MultiDiscrete":
            start = np.broadcast_to(getattr(space, "start", 0), space.shape)
            details = {"nvec": space.nvec.tolist(), "start": start.tolist(), "dtype": space.dtype.name}
        elif name == "MultiBinary":
            details = {"shape": [int(n) for n in space.shape]}
        elif name == "Tuple":
            details = {"spaces": [self.describe(part) for part in space.spaces]}
        elif name == "Dict":
            details = {"spaces": [[key, self.describe(part)] for key, part in self.entries(space.spaces)]}
        else:
            return self.describe_other(space)
        return {self.kind_key: name, **details}

    def build(self, description: Any) -> Any:
        name = None if description is None else description[self.kind_key]
        if name == "Box":
            low, high = self.bounds(description)
            return spaces.Box(low, high, low.shape, low.dtype)
        if name == "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        if name == "MultiDiscrete":
            # Before Gymnasium 0.29 it takes no start.
            start: dict[str, Any] = {"start": description["start"]} if np.any(description["start"]) else {}
            return spaces.MultiDiscrete(description["nvec"], np.dtype(description["dtype"]).type, **start)
        if name == "MultiBinary":
            shape = description["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        if name == "Tuple":
            return spaces.Tuple([self.build(part) for part in description["spaces"]])
        if name == "Dict":
            return spaces.Dict(OrderedDict((key, self.build(part)) for key, part in _parts(description).items()))
        return self.build_other(name, description)

    def describe_box(self, space: Any) -> dict[str, Any]:
        raise NotImplementedError

    def bounds(self, description: Any) -> tuple[Any, Any]:
        """A Box's low and high, in its shape and dtype."""
        raise NotImplementedError

    def entries(self, parts: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """The keys and subspaces of a Dict, in the order in which they are stored."""
        return parts.items()

    def describe_other(self, space: Any) -> Any:
        raise NotImplementedError

    def build_other(self, name: str | None, description: Any) -> Any:
        raise ValueError(f"{name!r} is not a type of space")


class _WireForm(_Form):
    kind_key = "kind"

    def describe_box(self, space: Any) -> dict[str, Any]:
        shape = [int(n) for n in space.shape]
        return {"shape": shape, "dtype": space.dtype.name, "low": _compact(space.low), "high": _compact(space.high)}

    def bounds(self, description: Any) -> tuple[Any, Any]:
        shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
        low, high = np.broadcast_to(description["low"], shape), np.broadcast_to(description["high"], shape)
        return low.astype(dtype), high.astype(dtype)

    def describe_other(self, space: Any) -> Any:
        if kind(space) is None and isinstance(space, Mapping):
            return {"kind": "ByAgent", "spaces": [[agent_id, self.describe(own)] for agent_id, own in space.items()]}
        return None

    def build_other(self, name: str | None, description: Any) -> Any:
        if description is None:
            return spaces.Space()
        if name == "ByAgent":
            return {agent_id: self.build(own) for agent_id, own in _parts(description).items()}
        return super().build_other(name, description)


class _PolicyFileForm(_Form):
    kind_key = "type"

    def describe_box(self, space: Any) -> dict[str, Any]:
        return {"low": array_to_json(space.low), "high": array_to_json(space.high)}

    def bounds(self, description: Any) -> tuple[Any, Any]:
        return array_from_json(description["low"]), array_from_json(description["high"])

    def entries(self, parts: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        return [(key_to_json(key), parts[key]) for key in sorted(parts)]

    def describe_other(self, space: Any) -> Any:
        raise UnsupportedError(f"a policy file cannot describe the space {space!r}")


def describe(space: Any) -> Any:
    """``space``, or a plain dict of spaces by agent, for the wire. Text and other such kinds are None."""
    return _WireForm().describe(space)


def build(description: Any) -> Any:
    """The inverse of ``describe``, in Gymnasium's classes. None gives a bare ``Space``, which says nothing."""
    return _WireForm().build(description)


def same(one: Any, other: Any) -> bool:
    """Whether two results of ``describe`` are of one space. The order of a dict's keys does not matter."""
    if one is None or other is None:
        return one is other
    if {one["kind"], other["kind"]} <= {"Dict", "ByAgent"}:
        parts, others = _parts(one), _parts(other)
        return parts.keys() == others.keys() and all(same(parts[key], others[key]) for key in parts)
    if one["kind"] == other["kind"] == "Tuple":
        return len(one["spaces"]) == len(other["spaces"]) and all(map(same, one["spaces"], other["spaces"]))
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)


def space_to_json(space: Any) -> Any:
    """``space`` in JSON's types, for the policy file. Raises ``UnsupportedError`` for Text and other such kinds."""
    return _PolicyFileForm().describe(space)


def space_from_json(description: Any) -> Any:
    return _PolicyFileForm().build(description)


def same_space(space: Any, other: Any) -> bool:
    """Whether a policy file describes both spaces alike, whichever library each is from."""
    try:
        return bool(space_to_json(space) == space_to_json(other))
    except UnsupportedError:
        return False


def array_to_json(array: Any) -> dict[str, Any]:
    """An array for the policy file. JSON has no infinity, so that is written as text."""
    array = np.asarray(array)
    values = [value if math.isfinite(value) else str(value) for value in _compact(array).ravel().tolist()]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def array_from_json(stored: dict[str, Any]) -> Any:
    dtype = np.dtype(stored["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a type of numbers")
    values = np.array([float(value) if isinstance(value, str) else value for value in stored["values"]], dtype)
    return np.full(stored["shape"], values[0]) if len(values) == 1 else values.reshape(stored["shape"])


def key_to_json(key: Any) -> str | int:
    """The key of a Dict, or the id of an agent, for the policy file."""
    if isinstance(key, (int, np.integer)):
        return int(key)
    if not isinstance(key, str):
        raise UnsupportedError(f"a policy file names keys and agents by strings or integers, and {key!r} is neither")
    return key


def restore_key(key: Any) -> Any:
    """JSON and MessagePack both turn a tuple into a list, which cannot be a key."""
    return tuple(map(restore_key, key)) if type(key) is list else key


def _parts(description: Any) -> dict[Any, Any]:
    return {restore_key(key): part for key, part in description["spaces"]}


def _compact(array: Any) -> Any:
    """An array of one number if all are the same, as an image's bounds are, or else a copy of the whole."""
    if array.size and (array == array.flat[0]).all():
        return np.array(array.flat[0])
    return np.array(array)
