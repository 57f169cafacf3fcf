"""From the env's observation to what the network sees: RLlib's two connectors for that, in NumPy."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Union

import numpy as np

from ..values.spaces import kind
from . import plain, structure

_SMALL = 1e-6  # What RLlib adds to a standard deviation.


class Flatten:
    """Joins some leaves into one float32 vector. Each is ``(its index, its numbers of categories or None)``."""

    def __init__(self, parts: Sequence[tuple[int, Sequence[int] | None]]) -> None:
        self._parts = [(index, None if sizes is None else [int(n) for n in sizes]) for index, sizes in parts]
        self._plan = [
            (index, 0, None) if sizes is None else (index, sum(sizes), np.cumsum([0, *sizes[:-1]]))
            for index, sizes in self._parts
        ]

    def __call__(self, leaves: list[Any], learn: bool) -> list[Any]:
        pieces = []
        for index, width, offsets in self._plan:
            if offsets is None:
                pieces.append(leaves[index].ravel())
            else:
                pieces.append(np.zeros(width, np.float32))
                pieces[-1][offsets + leaves[index]] = 1
        return [np.concatenate(pieces).astype(np.float32, copy=False)]

    def describe(self) -> dict[str, Any]:
        return {"type": "flatten", "parts": self._parts}


class Moments:
    """A leaf's count, mean and sum of squared deviations."""

    def __init__(self, count: int, mean: Any, squares: Any) -> None:
        self.count, self.mean, self.squares = int(count), np.array(mean, np.float64), np.array(squares, np.float64)
        self._measure()

    def push(self, value: Any) -> None:
        # New arrays each time, so that a shallow copy is a copy.
        self.count += 1
        deviation = value - self.mean
        self.mean = self.mean + deviation / self.count
        self.squares = self.squares + deviation * (value - self.mean)
        self._measure()

    def _measure(self) -> None:
        variance = self.squares / (self.count - 1) if self.count > 1 else np.zeros_like(self.squares)
        self.spread = np.sqrt(variance.astype(np.float32)) + np.float32(_SMALL)


class Normalize:
    """``MeanStdFilter``. ``moments`` has None for each leaf that it leaves alone."""

    def __init__(
        self, moments: Sequence[Moments | None], center: bool, scale: bool, clip: float | None, running: bool
    ) -> None:
        self.moments, self.running = list(moments), running
        self._center, self._scale, self._clip = center, scale, clip

    def __call__(self, leaves: list[Any], learn: bool) -> list[Any]:
        results = []
        for leaf, moments in zip(leaves, self.moments):
            value = leaf
            if moments is not None:
                if learn and self.running:
                    moments.push(leaf)
                if self._center:
                    value = value - moments.mean
                if self._scale:
                    value = value / moments.spread
                if self._clip:
                    value = np.minimum(np.maximum(value, -self._clip), self._clip)
                value = value.astype(leaf.dtype)
            results.append(value)
        return results

    def __copy__(self) -> Normalize:
        return Normalize(list(map(copy.copy, self.moments)), self._center, self._scale, self._clip, self.running)

    def describe(self) -> dict[str, Any]:
        moments = [
            m and {"count": m.count, "mean": plain.from_array(m.mean), "squares": plain.from_array(m.squares)}
            for m in self.moments
        ]
        settings = {"center": self._center, "scale": self._scale, "clip": self._clip, "running": self.running}
        return {"type": "normalize", "moments": moments, **settings}


Stage = Union[Flatten, Normalize]


class Preprocessor:
    """Splits an observation into leaves, counts its categories from zero, and passes it through the stages."""

    def __init__(self, space: Any, stages: Sequence[Stage]) -> None:
        self.space, self.stages = space, list(stages)
        self.learns = any(isinstance(stage, Normalize) and stage.running for stage in stages)
        self._split = structure.splitter(space)
        starts = [start_of(leaf) for leaf in structure.leaves(space)]
        self._starts = [(index, start) for index, start in enumerate(starts) if start is not None]
        self.is_idle = not (stages or self._starts or kind(space) in ("Dict", "Tuple"))  # It only wraps in a list.

    def __call__(self, observation: Any, learn: bool = False) -> list[Any]:
        """With ``learn``, which is not thread-safe, a running filter first takes the observation in."""
        leaves = self._split(observation)
        for index, start in self._starts:
            leaves[index] = leaves[index] - start
        for stage in self.stages:
            leaves = stage(leaves, learn)
        return leaves

    def fork(self) -> Preprocessor:
        """One that can learn without changing this one."""
        twin = copy.copy(self)
        twin.stages = list(map(copy.copy, self.stages))
        return twin


def start_of(leaf: Any) -> Any:
    """Where a space's categories start, or None if that is zero."""
    start = getattr(leaf, "start", 0) if kind(leaf) in ("Discrete", "MultiDiscrete") else 0
    return start if np.any(start) else None


def to_stage(described: dict[str, Any]) -> Stage:
    if described["type"] == "flatten":
        return Flatten(described["parts"])
    if described["type"] != "normalize":
        raise ValueError(f"{described['type']!r} is not a type of stage")
    moments = [
        m and Moments(m["count"], plain.to_array(m["mean"]), plain.to_array(m["squares"])) for m in described["moments"]
    ]
    return Normalize(moments, described["center"], described["scale"], described["clip"], described["running"])


Observer = Preprocessor  # Former name.
