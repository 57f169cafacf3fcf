"""Values of any type, such as infos, as JSON and back. What JSON lacks is an object with a key like ``$tuple``."""

from __future__ import annotations

import base64
import json
import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

LONGEST_LIST = 256  # An array with more numbers is stored as bytes.

_AS_THEY_ARE = frozenset({bool, int, str, type(None)})
_DEEPEST = 64
_ARRAY_BYTES, _NUMBER_BYTES = 400, 32  # In memory: the dict that stands for an array, and each number in its list.

_describer = reprlib.Repr()
_describer.maxother = 500


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=_base64)


def dumps(stored: Any) -> bytes:
    """JSON text. Bytes become base64 here, in the writer's thread, and not in ``store``, which the driver waits for."""
    return _encoder.encode(stored).encode("ascii")


def store(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy of ``value`` for ``dumps``. What is not plain data becomes its ``repr``.

    Args:
        within: The ids of the containers around ``value``, by which one that holds itself is noticed.
    """
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, (float, np.floating)):
        return float(value) if math.isfinite(value) else {"$float": _name_of(float(value))}
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, (int, np.integer)) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)  # The text of an enum's member, and not its name.
    if isinstance(value, (bytes, bytearray)):
        return {"$bytes": bytes(value)}
    if isinstance(value, (Mapping, list, tuple, set, frozenset)):
        if id(value) in within or len(within) > _DEEPEST:
            return "..."
        return _store_container(value, (*within, id(value)))
    if hasattr(type(value), "__array__"):
        try:
            return _store_array(np.asarray(value), within)
        except Exception:
            pass  # Such as a tensor on a GPU.
    return _describer.repr(value)


def memory_of(stored: Any) -> int:
    """About the bytes that a result of ``store`` takes. For small arrays, that is many times what the original does."""
    if isinstance(stored, dict):
        if "$array" in stored and "values" in stored:
            return _ARRAY_BYTES + _NUMBER_BYTES * len(stored["values"])
        return sys.getsizeof(stored) + sum(map(memory_of, stored.values()))
    if isinstance(stored, list):
        return sys.getsizeof(stored) + sum(map(memory_of, stored))
    return sys.getsizeof(stored)


def restore(stored: Any) -> Any:
    """The inverse of ``store``, for what ``json.loads`` gave."""
    if isinstance(stored, list):
        return [restore(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "$float" in stored:
        return float(stored["$float"])
    if "$bytes" in stored:
        return base64.b64decode(stored["$bytes"])
    if "$tuple" in stored:
        return tuple(restore(stored["$tuple"]))
    if "$set" in stored:
        return frozenset(restore(stored["$set"]))
    if "$dict" in stored:
        return dict(restore(stored["$dict"]))
    if "$array" in stored:
        dtype = np.dtype(stored["$array"])
        if "values" in stored:
            return np.array(stored["values"], dtype).reshape(stored["shape"])
        return np.frombuffer(bytearray(base64.b64decode(stored["base64"])), dtype).reshape(stored["shape"])
    return {key: restore(part) for key, part in stored.items()}


def _name_of(number: float) -> str:
    """``repr`` leaves out the sign of a NaN."""
    sign = "-" if math.copysign(1.0, number) < 0 else ""
    return sign + repr(abs(number))


def _store_container(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: store(part, within) for key, part in value.items()}
        return {"$dict": [[store(key, within), store(part, within)] for key, part in value.items()]}
    items = [store(item, within) for item in value]
    if isinstance(value, list):
        return items
    return {"$tuple": items} if isinstance(value, tuple) else {"$set": items}


def _store_array(array: Any, within: tuple[int, ...]) -> Any:
    if array.dtype.kind in "OV":  # Objects and records have no bytes that mean anything elsewhere.
        return store(array.tolist(), (*within, id(array)))
    stored = {"$array": array.dtype.str, "shape": list(array.shape)}
    json_has_them = array.dtype.kind in "biuf" and array.itemsize <= 8
    if json_has_them and array.size <= LONGEST_LIST and np.isfinite(array).all():
        return {**stored, "values": array.ravel().tolist()}
    return {**stored, "base64": array.tobytes()}
