"""From actions on the policy's scale to members of the env's space."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ..values.spaces import kind
from . import structure
from .preprocessing import start_of

MODES = ("unsquash", "clip", "none")  # RLlib's normalize_actions, its clip_actions, and neither.


class Scaling:
    def __init__(self, mode: str, space: Any) -> None:
        if mode not in MODES:
            raise ValueError(f"{mode!r} is not a way to scale actions")
        self.mode = mode
        self._scales = [_scale(mode, leaf) for leaf in structure.leaves(space)]
        self._join = structure.joiner(space)
        self._nested = kind(space) in ("Dict", "Tuple")

    def __call__(self, leaves: list[Any]) -> Any:
        """From a batch for each leaf, a sequence of actions, which share no memory with it."""
        if not self._nested:
            return self._scales[0](leaves[0])
        return list(map(self._join, zip(*(scale(leaf) for scale, leaf in zip(self._scales, leaves)))))


def _scale(mode: str, space: Any) -> Callable[[Any], Any]:
    dtype, shape = np.dtype(space.dtype), (-1, *space.shape)
    if kind(space) != "Box":
        start = start_of(space)
        return (lambda rows: rows.astype(dtype)) if start is None else lambda rows: (rows + start).astype(dtype)
    low, high = space.low.reshape(1, -1), space.high.reshape(1, -1)
    bounded = mode == "unsquash" and space.is_bounded()
    stretched, shifted = bounded and dtype in (np.float32, np.float64), bounded and dtype.kind in "iu"
    half, one = (high - low) / 2 if stretched else None, np.ones(low.shape, np.float32)
    clipped, flat = stretched or mode == "clip", len(space.shape) == 1

    def scale(rows: Any) -> Any:
        if not flat:
            rows = rows.reshape(len(rows), -1)
        if stretched:
            rows = low + (rows + one) * half
        elif shifted:
            rows = low + rows
        if clipped:
            rows = np.minimum(np.maximum(rows, low), high)
        rows = rows.astype(dtype, copy=not clipped)
        return rows if flat else rows.reshape(shape)

    return scale
