"""The one walk through an info, which may be nested to any depth, and may even hold itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

#: The keys of the mappings around a value, outermost first.
Path = tuple[Any, ...]

_CONTAINERS = (Mapping, list, tuple, set, frozenset)


class InfoWalker:
    """Makes a copy of a value, part by part. A subclass says what each kind of part becomes.

    Attributes:
        unchanged: Types whose values are returned as they are. Their subclasses go to ``leaf``.
        deepest: How many containers may be nested.
    """

    unchanged: frozenset[type]
    deepest: int

    def walk(self, value: Any, path: Path = (), within: tuple[int, ...] = ()) -> Any:
        """``within`` has the ids of the containers around ``value``."""
        unchanged = self.unchanged
        if type(value) in unchanged:
            return value
        if not self.is_container(value):
            return self.leaf(value, path, within)
        if id(value) in within or len(within) >= self.deepest:
            return self.too_deep(path)
        within = (*within, id(value))
        if not isinstance(value, Mapping):
            items = [item if type(item) in unchanged else self.walk(item, path, within) for item in value]
            return self.collection(value, items)
        pairs = [
            (
                key if type(key) in unchanged else self.key(key, path, within),
                part if type(part) in unchanged else self.walk(part, (*path, key), within),
            )
            for key, part in value.items()
        ]
        return self.mapping(value, pairs)

    def is_container(self, value: Any) -> bool:
        return isinstance(value, _CONTAINERS)

    def leaf(self, value: Any, path: Path, within: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def key(self, key: Any, path: Path, within: tuple[int, ...]) -> Any:
        return self.walk(key, path, within)

    def mapping(self, original: Mapping[Any, Any], pairs: list[tuple[Any, Any]]) -> Any:
        return dict(pairs)

    def collection(self, original: Any, items: list[Any]) -> Any:
        return items

    def too_deep(self, path: Path) -> Any:
        """What stands for a container that holds itself, or is nested too deep."""
        return "..."
