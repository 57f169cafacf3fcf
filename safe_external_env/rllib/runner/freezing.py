"""Hides the objects that exist already from Python's garbage collector, while a real-time env runs.

A full collection of what Ray and PyTorch have allocated stops every thread for 100 ms or more.
"""

from __future__ import annotations

import gc

from ...samplers.interface import EnvHandle

# Python 3.12 starts with a few hundred objects frozen. A program that has imported Ray has far more.
_FROZEN_BY_PYTHON = 10_000

_running: set[EnvHandle] = set()  # The envs for which objects are frozen.


def freeze_until_stopped(handle: EnvHandle) -> None:
    """Freeze all that exists now, until the last such env has stopped. A program's own freeze is left alone.

    Frozen objects are never collected, so the user's cycles among them would otherwise stay for ever.
    """
    if not _running and gc.get_freeze_count() >= _FROZEN_BY_PYTHON:
        return
    if not _running:  # Otherwise another env is moving, and must not wait for a collection.
        gc.collect()
    _running.add(handle)
    gc.freeze()
    handle.lifecycle.on_stop(lambda: _unfreeze(handle))


def _unfreeze(handle: EnvHandle) -> None:
    if handle in _running:
        _running.remove(handle)
        if not _running:
            gc.unfreeze()
