"""Infos, copied into a form that can reach a learner in another process."""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Mapping
from typing import Any, Callable

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from .converters import deep_copy

_IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None), np.float32, np.float64, np.int64, np.bool_})
_DEEPEST = 32


class InfoCopier:
    """Call it with an info to get a copy, which is always a dict.

    A part that cannot be pickled is replaced by text, with a warning, or else Ray would fail to send its whole batch.
    In the methods, ``name`` is what a warning calls the value, and ``within`` has the ids of the containers around it.
    """

    #: Whether batches leave this process. Where they do not, a callback gets even what cannot be pickled.
    in_worker = False

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once

    def __call__(self, info: Any) -> dict[Any, Any]:
        if type(info) is not dict and not isinstance(info, Mapping):
            empty = info is None or (isinstance(info, (str, bytes, list, tuple, set)) and not info)
            return {} if empty else {"info": self._part(info, "info", ())}
        if _IMMUTABLE.issuperset(map(type, info.values())) and _IMMUTABLE.issuperset(map(type, info)):
            return dict(info)  # The usual case: flat, and so quick to copy.
        return self._mapping(info, "info", (id(info),))

    def _mapping(self, mapping: Mapping[Any, Any], name: str, within: tuple[int, ...]) -> dict[Any, Any]:
        copied = {}
        for key, part in mapping.items():
            if type(key) not in _IMMUTABLE:
                key = self._picklable(key, f"key of {name}")
            copied[key] = part if type(part) in _IMMUTABLE else self._part(part, f"{name}[{key!r}]", within)
        return copied

    def _part(self, value: Any, name: str, within: tuple[int, ...]) -> Any:
        cls = type(value)
        if cls in _IMMUTABLE:
            return value
        if cls is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if cls not in (dict, list, tuple):
            if _has_gradient(value):  # PyTorch refuses to copy such a tensor.
                value = value.detach()
            return self._picklable(deep_copy(value, name), name)
        if id(value) in within or len(within) > _DEEPEST:
            return self._replace(name, f"refers to itself, or is nested over {_DEEPEST} deep", "...")
        within = (*within, id(value))
        if cls is dict:
            return self._mapping(value, name, within)
        return cls([part if type(part) in _IMMUTABLE else self._part(part, name, within) for part in value])

    def _picklable(self, value: Any, name: str) -> Any:
        try:
            if self.in_worker:
                _check_picklable(value)
        except Exception as error:
            cause = f"holds a {type(value).__name__} that cannot be pickled ({type(error).__name__})"
            return self._replace(name, cause, reprlib.repr(value))
        return value

    def _replace(self, name: str, cause: str, text: str) -> str:
        self._warn_once(name, f"The {name} {cause}, so the text {text!r} is stored in its place. Pass plain data.")
        return text


def _has_gradient(value: Any) -> bool:
    return hasattr(type(value), "detach") and getattr(value, "requires_grad", False) is True


def _check_picklable(value: Any) -> None:
    try:
        pickle.dumps(value, protocol=5)
    except Exception:
        # What Ray sends with. It takes lambdas and local classes too, but slowly.
        cloudpickle.dumps(value)
