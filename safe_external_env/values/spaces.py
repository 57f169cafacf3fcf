"""Spaces of ``gym`` and of ``gymnasium``, told apart and translated without importing the former."""

from __future__ import annotations

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Callable

import numpy as np

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple", "Text", "Sequence", "Space")


def kind(space: object) -> str | None:
    """One of ``_KINDS``, whichever library the space is from, or None for anything else."""
    return _kind_of_class(type(space))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=128)
def _kind_of_class(cls: type) -> str | None:
    names = {c.__name__ for c in cls.__mro__ if c.__module__.startswith(("gym.", "gymnasium."))}
    return next((name for name in _KINDS if name in names), None)


def translate(space: Any, library: ModuleType) -> Any:
    """``space`` in the classes of ``library``, a ``spaces`` module; the same object if it is already."""
    name = kind(space)
    if name is None:
        return {key: translate(s, library) for key, s in space.items()} if isinstance(space, Mapping) else space
    if isinstance(space, library.Space):
        return space
    if name == "Box":
        return library.Box(space.low, space.high, space.shape, space.dtype)
    if name == "Discrete":
        start = int(getattr(space, "start", 0))
        return library.Discrete(int(space.n), **({"start": start} if start else {}))
    if name == "MultiDiscrete":
        offset = {"start": space.start} if hasattr(space, "start") and space.start.any() else {}
        return library.MultiDiscrete(space.nvec, space.dtype, **offset)
    if name == "MultiBinary":
        return library.MultiBinary(space.n)
    if name == "Dict":
        return library.Dict(OrderedDict((key, translate(s, library)) for key, s in space.spaces.items()))
    if name == "Tuple":
        return library.Tuple([translate(s, library) for s in space.spaces])
    raise TypeError(
        f"{space!r} has no translation to {library.__name__}, which this Ray uses. Build it from that module."
    )


def by_agent(observation_space: Any, action_space: Any) -> tuple[Mapping[Any, Any] | None, ...]:
    """For each of a multi-agent env's two spaces, its spaces by agent id, or None if all share it.

    A plain dict holds one space for each agent. A ``Dict`` space does if the other has the same keys.
    """
    observations, actions = _parts_by_key(observation_space), _parts_by_key(action_space)
    if observations is not None and actions is not None and observations.keys() == actions.keys():
        return observations, actions
    return (None if kind(observation_space) else observations), (None if kind(action_space) else actions)


def _parts_by_key(space: Any) -> Mapping[Any, Any] | None:
    parts = space.spaces if kind(space) == "Dict" else space
    return parts if isinstance(parts, Mapping) else None


def zero_based(space: Any) -> Any:
    """``space`` as RLlib counts it: each ``Discrete`` and ``MultiDiscrete`` in it starts at 0.

    It is the same object if they all do already. A plain dict of spaces by agent, and None, may be passed too.
    """
    name = kind(space)
    if name in ("Discrete", "MultiDiscrete") and np.any(getattr(space, "start", 0)):
        # A checkpoint holds only the spaces that RLlib saw, so the real start goes with them, for export_policy.
        return _copy_with(space, start=space.start * 0, env_start=space.start)
    if name in ("Dict", "Tuple"):
        parts = zero_based(space.spaces)
        return space if parts is space.spaces else _copy_with(space, spaces=parts)
    if name is None and isinstance(space, (dict, tuple, list)):  # Subspaces, or spaces by agent.
        old = list(space.values() if isinstance(space, dict) else space)
        new = [zero_based(part) for part in old]
        if any(a is not b for a, b in zip(old, new)):
            return type(space)(zip(space, new) if isinstance(space, dict) else new)
    return space


def has_offset(space: Any) -> bool:
    """Whether a ``Discrete`` or ``MultiDiscrete`` in it starts elsewhere than at 0, so that values need a shift."""
    return zero_based(space) is not space


def to_zero(value: Any, space: Any) -> Any:
    """A member of ``space``, or a batch of them, as a member of ``zero_based(space)``."""
    return _shifted(value, space, operator.sub)


def from_zero(value: Any, space: Any) -> Any:
    """A member of ``zero_based(space)``, or a batch of them, as a member of ``space``."""
    return _shifted(value, space, operator.add)


def _shifted(value: Any, space: Any, shift: Callable[[Any, Any], Any]) -> Any:
    name = kind(space)
    if name in ("Discrete", "MultiDiscrete") and np.any(getattr(space, "start", 0)):
        return shift(np.asarray(value), np.asarray(space.start, space.dtype))
    if name == "Dict":
        container = OrderedDict if isinstance(value, OrderedDict) else dict
        return container((key, _shifted(part, space.spaces.get(key), shift)) for key, part in value.items())
    if name == "Tuple":
        return tuple(_shifted(part, child, shift) for part, child in zip(value, space.spaces))
    return value


def _copy_with(space: Any, **attributes: Any) -> Any:
    changed = copy.copy(space)  # The constructors differ by library and by version.
    vars(changed).update(attributes)
    return changed
