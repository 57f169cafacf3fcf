"""How an env's observations and actions appear in a recording's messages, and the JSON Schemas that say so.

A file is MCAP, with zstd chunks. Its timestamps, and ``began``, are nanoseconds since 1970. Beyond what
``docs/formats.md`` says, a reader needs this:

- The metadata record also has the fields of ``output_file.FileIdentity``, which put one writer's files in order. A
  writer's numbers for its episodes are unique over all its files, while an ``id`` may recur.
- Each file repeats the opening message, with ``continued``, of every episode that is still open. The closing message
  is the one with an ``outcome``. ``lost`` lists ranges of steps that were not written whole, and must be ignored.
- With several agents, a step's message has an ``agent``. Only an agent with spaces of its own has its own channel.
- A Dict or a Tuple is an object with its parts in the space's order. ``json_values`` has the form of all other values.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.turns import AgentId
from ..values import space_codec, spaces
from . import json_values

VERSION = 1
HEADER_NAME = "safe_external_env"  # Of the metadata record with which each file begins.
EPISODES_CHANNEL = 1  # Every other channel holds steps.

_BYTES_PER_NUMBER = 32  # In a Python list.
_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}
_ANYTHING = {"description": "Any value. What JSON lacks is an object with a key such as $tuple."}


class Codec:
    """Stores the members of one space. This base class serves any space, or none, by storing values of any type.

    Attributes:
        schema: The JSON Schema of a stored value.
        size: About the memory that a stored value takes; None if that varies.
    """

    schema: dict[str, Any] = _ANYTHING
    size: int | None = None

    def store(self, value: Any) -> Any:
        """A copy of ``value`` for ``json_values.dumps``."""
        return json_values.store(value)

    def without_bytes(self, stored: Any) -> Any:
        """``stored`` with None for each image or other large array."""
        return stored

    def stack(self, stored: Sequence[Any]) -> Any:
        """Stored values as one array with time first, or as such arrays nested as the space is."""
        values = np.empty(len(stored), object)
        for index, value in enumerate(stored):
            values[index] = json_values.restore(value)
        return values


class _Numbers(Codec):
    """A number, or a flat list of them, which other tools can plot."""

    def __init__(self, space: Any) -> None:
        self._dtype, self._shape = np.dtype(space.dtype), tuple(space.shape)
        count = int(np.prod(self._shape))
        number = {"type": _JSON_TYPES[self._dtype.kind]}
        self.schema = (
            {"type": "array", "items": number, "minItems": count, "maxItems": count} if self._shape else number
        )
        self.size = count * _BYTES_PER_NUMBER

    def store(self, value: Any) -> Any:
        return value.ravel().tolist() if self._shape else value.item()

    def stack(self, stored: Sequence[Any]) -> Any:
        return np.array(stored, self._dtype).reshape(len(stored), *self._shape)


class _Bytes(Codec):
    """An image or another large array, as its little-endian bytes."""

    def __init__(self, space: Any) -> None:
        self._dtype, self._shape = np.dtype(space.dtype).newbyteorder("<"), tuple(space.shape)
        description = f"{self._dtype.name}, little-endian, of shape {list(self._shape)}"
        self.schema = {"type": "string", "contentEncoding": "base64", "description": description}
        self.size = int(np.prod(self._shape)) * self._dtype.itemsize

    def store(self, value: Any) -> Any:
        return np.asarray(value, self._dtype).tobytes()

    def without_bytes(self, stored: Any) -> Any:
        return None

    def stack(self, stored: Sequence[Any]) -> Any:
        if None in stored:
            return np.broadcast_to(np.zeros((), self._dtype), (len(stored), *self._shape))
        values = np.empty((len(stored), *self._shape), self._dtype)
        for index, text in enumerate(stored):
            values[index] = np.frombuffer(base64.b64decode(text), self._dtype).reshape(self._shape)
        return values


class _Nested(Codec):
    """A Dict or a Tuple, as an object with its parts in the space's order."""

    def __init__(self, space: Any) -> None:
        self._is_tuple = spaces.kind(space) == "Tuple"
        parts = dict(enumerate(space.spaces)) if self._is_tuple else space.spaces
        names = [str(key) for key in parts]
        if len(set(names)) < len(names):  # Such as the keys 1 and "1".
            names = [str(index) for index in range(len(names))]
        self._parts = [(name, key, codec_for(part)) for name, (key, part) in zip(names, parts.items())]
        self.schema = _object({name: codec.schema for name, _, codec in self._parts}, required=names)
        sizes = [codec.size for _, _, codec in self._parts if codec.size is not None]
        self.size = sum(sizes) if len(sizes) == len(parts) else None

    def store(self, value: Any) -> Any:
        return {name: codec.store(value[key]) for name, key, codec in self._parts}

    def without_bytes(self, stored: Any) -> Any:
        return {name: codec.without_bytes(part) for (name, _, codec), part in zip(self._parts, stored.values())}

    def stack(self, stored: Sequence[Any]) -> Any:
        # By position and not by name: a key that is not plain data, such as an enum, prints otherwise once read back.
        rows = [list(value.values()) for value in stored]
        stacked = {key: codec.stack([row[index] for row in rows]) for index, (_, key, codec) in enumerate(self._parts)}
        return tuple(stacked.values()) if self._is_tuple else stacked


def codec_for(space: Any) -> Codec:
    name = spaces.kind(space)
    if name in ("Dict", "Tuple"):
        return _Nested(space)
    if name not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        return Codec()
    large = len(space.shape) > 2 or np.prod(space.shape) > json_values.LONGEST_LIST
    return _Bytes(space) if large or space.dtype.itemsize > 8 else _Numbers(space)


class StepChannel(NamedTuple):
    """The MCAP channel for the steps of one agent, or of all that share the env's spaces."""

    id: int
    topic: str
    observation: Codec
    action: Codec

    def schema(self) -> dict[str, Any]:
        properties = {
            "episode": {"type": "integer"},
            "step": {"type": "integer"},
            "agent": _ANYTHING,
            "observation": self.observation.schema,
            "action": self.action.schema,
            "applied": self.action.schema,
            "chosen_by": {"type": "string", "enum": ["policy", "driver", "fallback"]},
            "latency": {"type": "number"},
            "weights_version": {"type": "integer"},
            "reward": {"type": "number"},
            "info": {"type": "object"},
            "terminated": {"type": "boolean"},
        }
        return _object(properties, required=["episode", "step"])


class Layout:
    """An env's spaces and its channels. Writer and reader both build it from ``description``, so they agree."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        self.multi_agent: bool = description["multi_agent"]
        self.observation_space = _build(description["observation_space"])
        self.action_space = _build(description["action_space"])
        both = (self.observation_space, self.action_space)
        self._shared = StepChannel(EPISODES_CHANNEL + 1, "/steps", *map(codec_for, both))
        self._own: dict[AgentId, StepChannel] = {}
        if self.multi_agent:
            observations, actions = (table or {} for table in spaces.by_agent(*both))
            for channel_id, agent_id in enumerate({**observations, **actions}, self._shared.id + 1):
                observation = codec_for(observations.get(agent_id, self.observation_space))
                action = codec_for(actions.get(agent_id, self.action_space))
                self._own[agent_id] = StepChannel(
                    channel_id, f"/steps/{ascii(str(agent_id))[1:-1]}", observation, action
                )
        self.channels = [self._shared, *self._own.values()]

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, multi_agent: bool) -> Layout:
        return cls(
            {
                "multi_agent": multi_agent,
                "observation_space": space_codec.describe(observation_space),
                "action_space": space_codec.describe(action_space),
            }
        )

    def channel(self, agent_id: AgentId) -> StepChannel:
        return self._own.get(agent_id, self._shared)


def episode_schema() -> dict[str, Any]:
    types = {
        "episode": "integer",
        "rig": "string",
        "began": "integer",
        "training_enabled": "boolean",
        "explore": "boolean",
        "continued": "boolean",
        "outcome": "string",
        "reason": "string",
        "terminated": "boolean",
        "duration": "number",
        "steps": "integer",
        "return": "number",
        "late_actions": "integer",
    }
    properties: dict[str, Any] = {name: {"type": json_type} for name, json_type in types.items()}
    properties["id"] = _ANYTHING
    lost = _object({"first": {"type": "integer"}, "last": {"type": "integer"}}, required=["first", "last"])
    properties["lost"] = {"type": "array", "items": lost}
    return _object(properties, required=["episode", "id", "began", "training_enabled", "explore"])


def _object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _build(description: Any) -> Any:
    return None if description is None else space_codec.build(description)
