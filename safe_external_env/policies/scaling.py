"""Between actions on the policy's scale and members of the env's space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..values.spaces import kind
from . import structure

MODES = ("unsquash", "clip", "none")  # RLlib's normalize_actions, its clip_actions, and neither.


class Scaling:
    """With ``within_bounds``, every Box is clipped to, as a deployed policy's must be.

    Attributes:
        clips_more: Whether ``within_bounds`` clips a Box that the mode alone would let an action leave.
    """

    def __init__(self, mode: str, space: Any, within_bounds: bool = False) -> None:
        if mode not in MODES:
            raise ValueError(f"{mode!r} is not a way to scale actions")
        self.mode = mode
        self._scales = [
            _BoxScale(mode, leaf, within_bounds) if kind(leaf) == "Box" else _CategoryScale(leaf)
            for leaf in structure.leaves(space)
        ]
        self.clips_more = any(isinstance(scale, _BoxScale) and scale.clips_more for scale in self._scales)
        self._join = structure.joiner(space)
        self._nested = kind(space) in ("Dict", "Tuple")

    def __call__(self, leaves: Sequence[Any]) -> Any:
        """From a batch for each leaf, a sequence of actions for the env, which share no memory with it."""
        if not self._nested:
            return self._scales[0].to_env(leaves[0])
        scaled = [scale.to_env(leaf) for scale, leaf in zip(self._scales, leaves)]
        return [self._join(row) for row in zip(*scaled)]

    def to_policy_scale(self, leaves: Sequence[Any]) -> list[Any]:
        """From a batch for each leaf of the env's actions, those that the policy would have given for them."""
        return [scale.to_policy(leaf) for scale, leaf in zip(self._scales, leaves)]


class _CategoryScale:
    """The policy counts categories from zero, wherever the space starts."""

    def __init__(self, space: Any) -> None:
        self._dtype, self._start = np.dtype(space.dtype), structure.start_of(space)

    def to_env(self, rows: Any) -> Any:
        return (rows if self._start is None else rows + self._start).astype(self._dtype)

    def to_policy(self, rows: Any) -> Any:
        return (rows if self._start is None else rows - self._start).astype(np.int32)


class _BoxScale:
    """As RLlib's ``unsquash_action`` and ``clip_action``. On the policy's side, each action is a flat vector."""

    def __init__(self, mode: str, space: Any, within_bounds: bool) -> None:
        self._dtype, self._shape = np.dtype(space.dtype), space.shape
        self._low, self._high = space.low.reshape(1, -1), space.high.reshape(1, -1)
        unsquashed = mode == "unsquash" and space.is_bounded()
        self._stretched = unsquashed and self._dtype in (np.float32, np.float64)  # From -1 to 1 becomes the bounds.
        self._shifted = unsquashed and self._dtype.kind in "iu"  # 0 becomes the lower bound.
        clipped_by_mode = self._stretched or mode == "clip"
        has_a_bound = bool(space.bounded_below.any() or space.bounded_above.any())
        self.clips_more = within_bounds and has_a_bound and not clipped_by_mode
        self._clipped = clipped_by_mode or self.clips_more
        if self._stretched:
            self._half_width = (self._high - self._low) / 2

    def to_env(self, rows: Any) -> Any:
        rows = rows.reshape(len(rows), -1)
        if self._stretched:
            rows = self._low + (rows + np.float32(1)) * self._half_width
        elif self._shifted:
            rows = self._low + rows
        if self._clipped:
            rows = np.minimum(np.maximum(rows, self._low), self._high)  # np.clip takes several times as long.
        return rows.astype(self._dtype).reshape(len(rows), *self._shape)

    def to_policy(self, rows: Any) -> Any:
        rows = rows.reshape(len(rows), self._low.size).astype(np.float64)
        if self._stretched:
            middle = self._low + self._half_width
            rows = (rows - middle) / np.where(self._half_width > 0, self._half_width, 1)
        elif self._shifted:
            rows = rows - self._low
        return rows.astype(np.float32)
