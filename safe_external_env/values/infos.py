"""Infos, copied into a form that can reach a learner in another process."""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Mapping
from typing import Any, Callable

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from .converters import deep_copy
from .walker import InfoWalker, Path

_IMMUTABLE: frozenset[type] = frozenset(
    {bool, int, float, str, bytes, type(None), np.float32, np.float64, np.int64, np.bool_}
)


class InfoCopier(InfoWalker):
    """Call it with an info to get a copy, which is always a dict.

    A part that cannot be pickled is replaced by text, with a warning, or else Ray would fail to send its whole batch.
    """

    unchanged = _IMMUTABLE
    deepest = 33

    #: Whether batches leave this process. Where they do not, a callback gets even what cannot be pickled.
    in_worker = False

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once

    def __call__(self, info: Any) -> dict[Any, Any]:
        if type(info) is not dict and not isinstance(info, Mapping):
            empty = info is None or (isinstance(info, (str, bytes, list, tuple, set)) and not info)
            return {} if empty else {"info": self.walk(info)}
        if _IMMUTABLE.issuperset(map(type, info.values())) and _IMMUTABLE.issuperset(map(type, info)):
            return dict(info)  # The usual case: flat, and so quick to copy.
        copied: dict[Any, Any] = self.walk(info if type(info) is dict else dict(info))
        return copied

    def is_container(self, value: Any) -> bool:
        """Not their subclasses, which must keep their class and attributes."""
        return type(value) in (dict, list, tuple)

    def leaf(self, value: Any, path: Path, within: tuple[int, ...]) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if _has_gradient(value):  # PyTorch refuses to copy such a tensor.
            value = value.detach()
        return self._picklable(deep_copy(value, _name(path)), _name(path))

    def key(self, key: Any, path: Path, within: tuple[int, ...]) -> Any:
        return self._picklable(key, f"key of {_name(path)}")

    def collection(self, original: Any, items: list[Any]) -> Any:
        return type(original)(items)

    def too_deep(self, path: Path) -> Any:
        return self._replace(_name(path), f"refers to itself, or is nested over {self.deepest - 1} deep", "...")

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


def _name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)


def _has_gradient(value: Any) -> bool:
    return hasattr(type(value), "detach") and getattr(value, "requires_grad", False) is True


def _check_picklable(value: Any) -> None:
    try:
        pickle.dumps(value, protocol=5)
    except Exception:
        # What Ray sends with. It takes lambdas and local classes too, but slowly.
        cloudpickle.dumps(value)
