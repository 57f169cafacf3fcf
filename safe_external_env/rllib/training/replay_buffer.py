"""A replay buffer in a file: RLlib's state of it, pickled in many small pieces.

One pickle of a million steps keeps the interpreter's lock for tenths of a second at a time. With ``listen``, the rigs
would wait for the server meanwhile.
"""

from __future__ import annotations

import copy
import pickle
from collections import defaultdict
from collections.abc import ItemsView
from itertools import islice
from pathlib import Path
from typing import Any

from ray import cloudpickle

_ITEMS_AT_ONCE = 500
_TREE_INDICES = "_tree_idx_to_sample_idx"  # Of a prioritized buffer: an attribute, and a key of its state.


def write(buffer: Any, path: Path) -> None:
    """First the state with its lists empty, and then a ``(key, items)`` for each piece of a list."""
    state = _state_of(buffer)
    lists = {key: iter(value) for key, value in state.items() if isinstance(value, (list, ItemsView))}
    with path.open("wb") as file:
        cloudpickle.dump((_kind_of(buffer), {**state, **{key: [] for key in lists}}), file)
        for key, items in lists.items():
            while piece := list(islice(items, _ITEMS_AT_ONCE)):
                cloudpickle.dump((key, piece), file)


def read_into(buffer: Any, path: Path) -> None:
    """``buffer`` must be empty."""
    with path.open("rb") as file:
        kind, state = pickle.load(file)
        while file.peek(1):
            key, piece = pickle.load(file)
            state[key] += piece
    if kind != _kind_of(buffer):
        _add_newest_episodes(buffer, state)
        return
    buffer.set_state(state)
    if hasattr(buffer, "sampled_timesteps_per_module"):  # RLlib restores these counts with lists for a default.
        buffer.sampled_timesteps_per_module = defaultdict(int, buffer.sampled_timesteps_per_module)


def _state_of(buffer: Any) -> dict[str, Any]:
    """As ``get_state``, which would copy a dict with an item for each step, in one call that keeps the lock."""
    if not hasattr(buffer, _TREE_INDICES):
        return dict(buffer.get_state())
    without_them = copy.copy(buffer)
    setattr(without_them, _TREE_INDICES, {})
    return {**without_them.get_state(), _TREE_INDICES: getattr(buffer, _TREE_INDICES).items()}


def _kind_of(buffer: Any) -> tuple[str, int]:
    return type(buffer).__name__, int(buffer.capacity)


def _add_newest_episodes(buffer: Any, state: dict[str, Any]) -> None:
    """The config asks for another buffer by now. The steps carry over, and their priorities do not."""
    buffer._set_episodes(state)
    episodes = list(buffer.episodes)
    buffer.episodes.clear()
    room = buffer.capacity
    fitting: list[Any] = []
    while episodes and (len(episodes[-1]) <= room or not fitting):
        fitting.append(episodes.pop())
        room -= len(fitting[-1])
    buffer.add(fitting[::-1])
