"""Spaces of ``gym`` and of ``gymnasium``, told apart and translated without importing the former."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple", "Space")


def kind(space: object) -> str | None:
    """One of ``_KINDS``, whichever library the space is from, or None for anything else."""
    names = {c.__name__ for c in type(space).__mro__ if c.__module__.startswith(("gym.", "gymnasium."))}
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
    spaces = (observation_space, action_space)
    tables = [s.spaces if kind(s) == "Dict" else s if isinstance(s, Mapping) else None for s in spaces]
    if tables[0] is not None and tables[1] is not None and tables[0].keys() == tables[1].keys():
        return tuple(tables)
    return tuple(table if kind(space) is None else None for space, table in zip(spaces, tables))
