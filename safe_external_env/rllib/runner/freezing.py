"""Hides the objects that exist already from Python's garbage collector, while a real-time env runs.

A full collection of what Ray and PyTorch have allocated stops every thread for 100 ms or more.
"""

from __future__ import annotations

import gc

# Python 3.12 starts with a few hundred objects frozen. A program that has imported Ray has far more.
_FROZEN_BY_PYTHON = 10_000

_holders: set[object] = set()


def freeze(holder: object) -> None:
    """Freeze all that exists now, until each holder has called ``unfreeze``. A program's own freeze is left alone."""
    if _holders or gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        _holders.add(holder)
        if len(_holders) == 1:  # Otherwise another env is moving, and must not wait for a collection.
            gc.collect()
        gc.freeze()


def unfreeze(holder: object) -> None:
    if holder in _holders:
        _holders.remove(holder)
        if not _holders:
            gc.unfreeze()
