"""Nested spaces and values as flat lists of leaves, in RLlib's order: tuples as they are, dicts by sorted key."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, Callable

import numpy as np

from ..values.spaces import kind


def leaves(space: Any) -> list[Any]:
    children = _children(space)
    return [space] if children is None else [leaf for _, child in children for leaf in leaves(child)]


def start_of(leaf: Any) -> Any:
    """Where a space's categories start, or None if that is zero."""
    start = getattr(leaf, "start", 0) if kind(leaf) in ("Discrete", "MultiDiscrete") else 0
    return start if np.any(start) else None


def categories(leaf: Any) -> Any:
    """How many there are in each of a space's parts, or None if it is not a Discrete or a MultiDiscrete."""
    return [leaf.n] if kind(leaf) == "Discrete" else getattr(leaf, "nvec", None)


def splitter(space: Any) -> Callable[[Any], list[Any]]:
    """A function from a member of ``space`` to its leaves. The space is walked once, here, and not at each step."""
    children = _children(space)
    if children is None:
        return lambda value: [value]
    parts = [(key, splitter(child)) for key, child in children]
    return lambda value: [leaf for key, split in parts for leaf in split(value[key])]


def joiner(space: Any) -> Callable[[Sequence[Any]], Any]:
    """The inverse of ``splitter``."""
    if _children(space) is None:
        return itemgetter(0)
    build = _builder(space)
    return lambda leaves: build(iter(leaves))


def _builder(space: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that makes a member of ``space`` from the next leaves of an iterator."""
    children = _children(space)
    if children is None:
        return next
    parts = [(key, _builder(child)) for key, child in children]
    if kind(space) == "Dict":
        return lambda leaves: {key: build(leaves) for key, build in parts}
    return lambda leaves: tuple(build(leaves) for _, build in parts)


def _children(space: Any) -> list[tuple[Any, Any]] | None:
    """Each child with its key or index, or None for a leaf."""
    name = kind(space)
    if name == "Dict":
        return sorted(space.spaces.items(), key=itemgetter(0))
    return list(enumerate(space.spaces)) if name == "Tuple" else None
