"""Nested spaces and values as flat lists of leaves, in RLlib's order: tuples as they are, dicts by sorted key."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, Callable

from ..values.spaces import kind


def leaves(space: Any) -> list[Any]:
    children = _children(space)
    return [space] if children is None else [leaf for _, child in children for leaf in leaves(child)]


def splitter(space: Any) -> Callable[[Any], list[Any]]:
    """A function from a member of ``space`` to its leaves."""
    children = _children(space)
    if children is None:
        return lambda value: [value]
    parts = [(itemgetter(key), splitter(child)) for key, child in children]
    return lambda value: [leaf for get, split in parts for leaf in split(get(value))]


def joiner(space: Any) -> Callable[[Sequence[Any]], Any]:
    """The inverse of ``splitter``."""
    if _children(space) is None:
        return itemgetter(0)
    take = _taker(space)
    return lambda parts: take(iter(parts))


def _taker(space: Any) -> Callable[[Iterator[Any]], Any]:
    children = _children(space)
    if children is None:
        return next
    parts = [(key, _taker(child)) for key, child in children]
    if kind(space) == "Dict":
        return lambda rest: {key: take(rest) for key, take in parts}
    return lambda rest: tuple([take(rest) for _, take in parts])


def _children(space: Any) -> list[tuple[Any, Any]] | None:
    name = kind(space)
    if name == "Dict":
        return sorted(space.spaces.items(), key=itemgetter(0))
    return list(enumerate(space.spaces)) if name == "Tuple" else None
