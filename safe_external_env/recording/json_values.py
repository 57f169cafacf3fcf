"""Values of any type, such as infos, as JSON and back. What JSON lacks is an object with a key like ``$tuple``.

``$float`` holds NaN or an infinity as text, ``$bytes`` base64, ``$tuple`` and ``$set`` a list, and ``$dict`` a list of
pairs. ``$array`` holds NumPy's code for the dtype, beside ``shape`` and either the flat ``values`` or ``base64``.
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..values.walker import InfoWalker, Path

LONGEST_LIST = 256  # An array with more numbers is stored as bytes.

_ARRAY_BYTES, _NUMBER_BYTES = 400, 32  # In memory: the dict that stands for an array, and each number in its list.

_describer = reprlib.Repr()
_describer.maxother = 500


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=_base64)


def dumps(stored: Any) -> bytes:
    """JSON text. Bytes become base64 here, in the writer's thread, and not in ``store``, which the driver waits for."""
    return _encoder.encode(stored).encode("ascii")


class _Storer(InfoWalker):
    unchanged = frozenset({bool, int, str, type(None)})
    deepest = 64

    def leaf(self, value: Any, path: Path, within: tuple[int, ...]) -> Any:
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
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(Exception):  # Such as for a tensor on a GPU.
                array = np.asarray(value)
                if array.dtype.kind in "OTV":  # The bytes of objects, StringDType's text and records mean nothing.
                    return self.walk(array.tolist(), path, (*within, id(array)))
                return _store_array(array)
        return _describer.repr(value)

    def mapping(self, original: Mapping[Any, Any], pairs: list[tuple[Any, Any]]) -> Any:
        if all(type(key) is str and not key.startswith("$") for key in original):
            return dict(pairs)
        return {"$dict": [list(pair) for pair in pairs]}

    def collection(self, original: Any, items: list[Any]) -> Any:
        if isinstance(original, list):
            return items
        return {"$tuple": items} if isinstance(original, tuple) else {"$set": items}


#: Gives a copy of a value for ``dumps``. What is not plain data becomes its ``repr``.
store = _Storer().walk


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
        return frozenset(map(restore_key, stored["$set"]))
    if "$dict" in stored:
        return {restore_key(key): restore(part) for key, part in stored["$dict"]}
    if "$array" in stored:
        return _restore_array(stored)
    return {key: restore(part) for key, part in stored.items()}


def restore_key(stored: Any) -> Any:
    """As ``restore``, for what had a hash: an id, a key of a dict, or a member of a set."""
    return _hashable(restore(stored))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # NumPy's dates, durations and complex numbers are stored with no dimension.
        return _hashable(value.tolist()) if value.shape else value[()]
    if isinstance(value, dict):
        return _hashable(list(value.items()))
    return tuple(map(_hashable, value)) if isinstance(value, (list, tuple)) else value


def _restore_array(stored: dict[str, Any]) -> Any:
    """One whose type this machine's NumPy lacks stays as it was stored."""
    try:
        if "values" in stored:
            return np.array(stored["values"], stored["$array"]).reshape(stored["shape"])
        data = bytearray(base64.b64decode(stored["base64"]))
        if stored["$array"].startswith(("StringDType", "|T")):
            texts = [_packed_text(data[start : start + 16]) for start in range(0, len(data), 16)]
            return np.array(texts, object).reshape(stored["shape"]).tolist()
        return np.ndarray(stored["shape"], stored["$array"], data)
    except (TypeError, ValueError):
        return stored


def _packed_text(packed: bytearray) -> str:
    """Release 0.3.0 stored a StringDType array's own memory. Only a text of up to 15 bytes is in that."""
    flags, length = divmod(packed[15], 16)
    return packed[:length].decode() if flags == 6 or not any(packed) else "..."


def _name_of(number: float) -> str:
    """``repr`` leaves out the sign of a NaN."""
    sign = "-" if math.copysign(1.0, number) < 0 else ""
    return sign + repr(abs(number))


def _store_array(array: Any) -> Any:
    stored = {"$array": array.dtype.str, "shape": list(array.shape)}
    json_has_them = array.dtype.kind in "biuf" and array.itemsize <= 8
    if json_has_them and array.size <= LONGEST_LIST and np.isfinite(array).all():
        return {**stored, "values": array.ravel().tolist()}
    return {**stored, "base64": array.tobytes()}
