"""From the env's observation to what the network sees: RLlib's two connectors for that, in NumPy."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Union

import numpy as np

from ..values.space_codec import array_from_json, array_to_json
from . import structure

_ADDED_TO_STD = np.float32(1e-6)  # As in RLlib, so that a constant input is not divided by zero.


class Flatten:
    """Joins some leaves into one float32 vector. Each is ``(its index, its numbers of categories or None)``."""

    def __init__(self, parts: Sequence[tuple[int, Sequence[int] | None]]) -> None:
        self._parts = [(index, None if sizes is None else [int(n) for n in sizes]) for index, sizes in parts]
        # For a leaf of categories, where the one-hot code of each of its numbers begins.
        self._offsets = {index: np.cumsum([0, *sizes[:-1]]) for index, sizes in self._parts if sizes is not None}

    def __call__(self, leaves: list[Any], learn: bool) -> list[Any]:
        pieces = []
        for index, sizes in self._parts:
            if sizes is None:
                pieces.append(leaves[index].ravel())
            else:
                one_hot = np.zeros(sum(sizes), np.float32)
                one_hot[self._offsets[index] + np.mod(leaves[index], sizes)] = 1  # In RLlib, -1 is the last category.
                pieces.append(one_hot)
        return [np.concatenate(pieces).astype(np.float32, copy=False)]

    def describe(self) -> dict[str, Any]:
        return {"type": "flatten", "parts": self._parts}


class Moments:
    """A leaf's count, mean and sum of squared deviations."""

    def __init__(self, count: int, mean: Any, squares: Any) -> None:
        self.count = int(count)
        self.mean = np.array(mean, np.float64)
        self.squares = np.array(squares, np.float64)
        self._update_std()

    def push(self, value: Any) -> None:
        # Not in place: a shallow copy shares these arrays with the snapshot, which must not change.
        self.count += 1
        deviation = value - self.mean
        self.mean = self.mean + deviation / self.count
        self.squares = self.squares + deviation * (value - self.mean)
        self._update_std()

    def describe(self) -> dict[str, Any]:
        return {"count": self.count, "mean": array_to_json(self.mean), "squares": array_to_json(self.squares)}

    def _update_std(self) -> None:
        variance = self.squares / (self.count - 1) if self.count > 1 else np.zeros_like(self.squares)
        self.std = np.sqrt(variance.astype(np.float32)) + _ADDED_TO_STD


class Normalize:
    """``MeanStdFilter``. ``moments`` has None for each leaf that it leaves alone. If ``running``, it learns."""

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
                    value = value / moments.std
                if self._clip:
                    value = np.minimum(np.maximum(value, -self._clip), self._clip)
                value = value.astype(leaf.dtype)
            results.append(value)
        return results

    def __copy__(self) -> Normalize:
        return Normalize(list(map(copy.copy, self.moments)), self._center, self._scale, self._clip, self.running)

    def describe(self) -> dict[str, Any]:
        moments = [None if own is None else own.describe() for own in self.moments]
        settings = {"center": self._center, "scale": self._scale, "clip": self._clip, "running": self.running}
        return {"type": "normalize", "moments": moments, **settings}


Stage = Union[Flatten, Normalize]


class Preprocessor:
    """Splits an observation into leaves, counts its categories from zero, and passes it through the stages.

    With ``keeps_starts``, categories stay as the env gives them, as they do on RLlib's own runner.
    """

    def __init__(self, space: Any, stages: Sequence[Stage], keeps_starts: bool = False) -> None:
        self.space, self.stages, self.keeps_starts = space, list(stages), keeps_starts
        self.learns = any(isinstance(stage, Normalize) and stage.running for stage in stages)
        self._split = structure.splitter(space)
        starts = [] if keeps_starts else [structure.start_of(leaf) for leaf in structure.leaves(space)]
        self._starts = [(index, start) for index, start in enumerate(starts) if start is not None]

    def __call__(self, observation: Any, learn: bool = False) -> list[Any]:
        """With ``learn``, which is not thread-safe, a running filter first takes the observation in."""
        leaves = self._split(observation)
        for index, start in self._starts:
            leaves[index] = leaves[index] - start
        for stage in self.stages:
            leaves = stage(leaves, learn)
        return leaves

    def describe(self) -> list[dict[str, Any]]:
        return [stage.describe() for stage in self.stages]

    def copy(self) -> Preprocessor:
        """One that can learn without changing this one."""
        other = copy.copy(self)
        other.stages = list(map(copy.copy, self.stages))
        return other


def to_stage(described: dict[str, Any]) -> Stage:
    """The inverse of a stage's ``describe``."""
    if described["type"] == "flatten":
        return Flatten(described["parts"])
    if described["type"] != "normalize":
        raise ValueError(f"{described['type']!r} is not a type of stage")
    moments = [
        None if own is None else Moments(own["count"], array_from_json(own["mean"]), array_from_json(own["squares"]))
        for own in described["moments"]
    ]
    return Normalize(moments, described["center"], described["scale"], described["clip"], described["running"])
