"""Numbers in forms that ``np.asarray`` refuses or takes wrongly: tensors, masked arrays, Decimals and the like."""

from __future__ import annotations

import math
import numbers
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

# NumPy takes these as they are.
_NUMPY_READY = frozenset({float, bool, np.float32, np.float64, np.int32, np.int64, np.bool_})
_LISTS = (list, tuple, deque)
_INT64_END = 2**63


class MaskedError(ValueError):
    """``np.asarray`` would drop the mask, and give what it hides."""


def numbers_of(value: Any) -> Any:
    """``value`` in a form that ``np.asarray`` takes rightly. Raises for text; all else is left as it is."""
    cls = type(value)
    if cls in _NUMPY_READY or (cls is int and -_INT64_END <= value < _INT64_END):
        return value
    if isinstance(value, (str, bytes)):
        raise TypeError("text is not numbers")  # NumPy would pad each item of a list to the longest text: gigabytes.
    if isinstance(value, _LISTS):
        return value if _NUMPY_READY.issuperset(map(type, value)) else [numbers_of(item) for item in value]
    if cls is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise MaskedError
        if hasattr(cls, "detach"):  # A tensor. NumPy has no gradients, no other devices and no bfloat16.
            value = value.detach().cpu()
            return value.double().numpy() if value.is_floating_point() else value.numpy()
        if isinstance(value, numbers.Number) and not isinstance(value, (complex, np.generic)):
            return _int_or_float(value)
    array = np.asarray(value)
    if array.dtype.kind != "O":
        return array
    items = array.tolist()
    if items is value:  # NumPy has only wrapped it, so it is no container, and looking again would never end.
        return array
    return numbers_of(items)


def _int_or_float(number: Any) -> int | float:
    """For a Decimal, a Fraction or a huge integer, of which NumPy would make an array of objects."""
    if abs(float(number)) < _INT64_END and number == int(number):
        return int(number)
    return float(number)


def has_non_finite(value: Any, depth: int = 16) -> bool:
    """Whether there is a NaN, an infinity or a masked value in ``value``, down to ``depth`` levels of nesting."""
    if isinstance(value, (float, np.floating)):
        return not math.isfinite(value)
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
            return True
        return value.dtype.kind == "f" and not np.isfinite(value).all()
    if depth == 0 or not isinstance(value, (Mapping, *_LISTS)):
        return False
    parts = value.values() if isinstance(value, Mapping) else value
    return any(has_non_finite(part, depth - 1) for part in parts)
