"""Numbers in the forms that ``np.asarray`` refuses, or takes wrongly."""

from __future__ import annotations

import math
import numbers
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

_PLAIN = frozenset({float, bool, np.float32, np.float64, np.int32, np.int64, np.bool_})
_LISTS = (list, tuple, deque)
_INT64 = 2**63


class MaskedError(ValueError):
    """``np.asarray`` would drop the mask, and give what it hides."""


def numbers_of(value: Any) -> Any:
    """``value`` in a form that ``np.asarray`` takes rightly. Raises for text; all else is left as it is."""
    cls = type(value)
    if cls in _PLAIN or (cls is int and -_INT64 <= value < _INT64):
        return value
    if isinstance(value, (str, bytes)):
        raise TypeError("text is not numbers")  # NumPy would pad each item of a list to the longest text: gigabytes.
    if isinstance(value, _LISTS):
        return value if _PLAIN.issuperset(map(type, value)) else [numbers_of(item) for item in value]
    if cls is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise MaskedError
        if hasattr(cls, "detach"):  # A tensor. NumPy has no gradients, no other devices and no bfloat16.
            value = value.detach().cpu()
            return value.double().numpy() if value.is_floating_point() else value.numpy()
        if isinstance(value, numbers.Number) and not isinstance(value, (complex, np.generic)):
            number = float(value)  # type: ignore[arg-type]
            whole = abs(number) < _INT64 and value == int(value)  # type: ignore[call-overload]
            return int(value) if whole else number  # type: ignore[call-overload]
    array = np.asarray(value)
    if array.dtype.kind != "O":
        return array
    items = array.tolist()
    return array if items is value else numbers_of(items)


def has_gap(value: Any, depth: int = 16) -> bool:
    """Whether there is a NaN, an infinity or a masked value anywhere in ``value``."""
    if isinstance(value, (float, np.floating)):
        return not math.isfinite(value)
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
            return True
        return value.dtype.kind == "f" and not np.isfinite(value).all()
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, _LISTS) else ()
    return depth > 0 and any(has_gap(part, depth - 1) for part in parts)
