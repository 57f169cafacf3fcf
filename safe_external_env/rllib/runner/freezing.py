"""A full collection of what Ray and PyTorch have allocated stops every thread for 100 ms or more."""

from __future__ import annotations

import gc

# Python 3.12 starts with a few hundred objects frozen. A program that has imported Ray has far more.
_FROZEN_BY_PYTHON = 10_000

_holders: set[object] = set()


def freeze(holder: object) -> None:
    """Keep the collector away from all that exists now, unless the program sees to that itself."""
    if _holders or gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        _holders.add(holder)
        if len(_holders) == 1:  # Otherwise another env is moving, and must not wait for a collection.
            gc.collect()
        gc.freeze()


def thaw(holder: object) -> None:
    if holder in _holders:
        _holders.remove(holder)
        if not _holders:
            gc.unfreeze()
