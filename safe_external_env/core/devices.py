"""Tells from two ``stop`` functions whether they switch off the same device.

A comparison with ``==`` would not do: a ``lambda`` or a ``partial`` in the driver's loop is a new object for each
episode. They are compared when the answer is needed, and not when the episodes start, since a variable that a
function has captured may have changed by then. That is under the lifecycle's lock, so no code of the user's is run.
"""

from __future__ import annotations

import contextlib
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

_COMPARED_AS_USUAL = (int, float, str, bytes, MethodType, BuiltinMethodType)
_DEPTH = 6  # A function may have captured itself.


def same_device(one: Any, other: Any, depth: int = _DEPTH, *, is_command: bool = False) -> bool:
    """Whether they do the same to the same objects.

    Args:
        is_command: These are arguments of one object's method, as in ``partial(arm.move, [0, 0])``. Lists, dicts and
            arrays then count by their contents. Anywhere else, two equal lists may be the buffers of two devices.
    """
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind in _COMPARED_AS_USUAL or issubclass(kind, np.number):
        return bool(one == other)
    if kind is np.ndarray and is_command:
        return bool(one.tobytes() == other.tobytes())
    if kind is FunctionType and one.__code__ is not other.__code__:
        return False
    if kind is partial:
        is_command = isinstance(one.func, (MethodType, BuiltinMethodType))
    elif kind not in (FunctionType, tuple) and not (is_command and kind in (list, dict)):
        return False
    if depth == 0:
        return True
    parts, other_parts = _parts(one), _parts(other)
    return len(parts) == len(other_parts) and all(
        same_device(part, other_part, depth - 1, is_command=is_command and kind is not FunctionType)
        for part, other_part in zip(parts, other_parts)
    )


def _parts(value: Any) -> list[object]:
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.items()]
    if type(value) is not FunctionType:
        return list(value.items() if type(value) is dict else value)
    captured = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            captured.append(cell.cell_contents)
    return captured
