"""For each kind of space, a function that checks a value and copies it into the space's own types."""

from __future__ import annotations

import copy
import math
import operator
import reprlib
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, Callable

import numpy as np

from ..errors import InvalidStepError
from .arrays import MaskedError, has_non_finite, numbers_of
from .spaces import kind

Converter = Callable[[Any], Any]
# Told of a value outside its Box, which is accepted, since sensors overshoot: its name, the value and the Box.
OnOvershoot = Callable[[str, Any, Any], None]

_INTEGERS = (int, np.integer)
_LOOP_UP_TO = 24  # Up to this size, Python checks bounds faster than NumPy does.
# To check values as one array is slower than one by one if they are fewer than this, or each has more numbers.
_FEWEST_AT_ONCE, _LARGEST_AT_ONCE = 8, 256


def converter(space: Any, name: str, on_overshoot: OnOvershoot) -> Converter:
    """The converter for ``space``. ``name`` is what errors call the value, such as ``observation['arm'][0]``."""
    space_kind = kind(space)
    if space_kind == "Box":
        return _box(space, name, on_overshoot)
    if space_kind == "Discrete":
        return _discrete(space, name)
    if space_kind in ("MultiDiscrete", "MultiBinary"):
        return _categories(space, name)
    if space_kind == "Dict":
        return _dict(space, name, on_overshoot)
    if space_kind == "Tuple":
        return _tuple(space, name, on_overshoot)
    if space_kind == "Text":
        return _text(space, name)
    if space_kind == "Sequence" and not getattr(space, "stack", False):
        return _sequence(space, name, on_overshoot)
    return _unknown(space, name)


def batch_converter(space: Any) -> Callable[[Collection[Any]], list[Any] | None]:
    """A faster way to convert many arrays for a Box, which checks them as one.

    It returns None unless all are within the bounds. The caller must then give each value to the space's
    ``converter``, which knows what else to accept, and what to say of the rest.
    """
    if kind(space) != "Box" or math.prod(space.shape) > _LARGEST_AT_ONCE:
        return lambda values: None
    dtype, shape, dtypes = np.dtype(space.dtype), tuple(space.shape), _dtypes_safe_within_bounds(space)
    low, high = _finite_bounds(space)

    def convert(values: Collection[Any]) -> list[Any] | None:
        if len(values) < _FEWEST_AT_ONCE:
            return None
        # Not rows of the batch: a single step that is kept would keep all of that alive.
        copies = [v.copy() for v in values if type(v) is np.ndarray and v.dtype in dtypes and v.shape == shape]
        if len(copies) < len(values):
            return None
        batch = np.array(copies)
        if not ((batch >= low) & (batch <= high)).all():
            return None
        return [own if own.dtype is dtype else own.astype(dtype) for own in copies]

    return convert


def clip(value: Any, space: Any) -> Any:
    """A converted value, with each Box component moved within its bounds."""
    space_kind = kind(space)
    if space_kind == "Box":
        return np.asarray(np.clip(value, space.low, space.high), dtype=space.dtype)
    if space_kind == "Dict":
        return type(value)((key, clip(part, space.spaces[key])) for key, part in value.items())
    if space_kind == "Tuple":
        return tuple(clip(part, child) for part, child in zip(value, space.spaces))
    return value


def deep_copy(value: Any, name: str) -> Any:
    """The driver may reuse its own object while a sampler still holds the step."""
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise refusal(name, "data that can be copied", value, f"Pass plain data ({error}).") from None


def refusal(name: str, expected: str, value: Any, remedy: str) -> InvalidStepError:
    """The error for a bad argument: what was ``expected``, what was given, and what to do."""
    given = f"{type(value).__name__} {reprlib.repr(value)}"
    if isinstance(value, np.ndarray):
        with np.printoptions(threshold=8):
            given = f"a {value.dtype} array of shape {value.shape}, {value!s}"
    return InvalidStepError(f"Bad {name}: expected {expected}, but got {given}. {remedy}")


def as_numbers(value: Any, name: str) -> Any:
    """``value`` as an array, which may share its memory. Its dtype is numeric only if it holds numbers."""
    try:
        return np.asarray(numbers_of(value))
    except MaskedError:
        remedy = "What lies under a mask is not a reading. Use .filled() with a value of your choice, or read again."
        raise refusal(name, "no masked value", value, remedy) from None
    except Exception:  # Ragged lists, and whatever else has no array.
        return np.asarray(None)


def _array(value: Any, space: Any, name: str) -> Any:
    """A fresh array of the space's shape and dtype, with the same finite numbers."""
    given = as_numbers(value, name)
    if given.dtype.kind not in "biuf":
        raise refusal(name, f"numbers for {space}", value, "Pass numbers, or a regular array of them.")
    if given.shape != space.shape:
        # A number may stand for an array of one, and the reverse.
        if {given.shape, space.shape} != {(), (1,)}:
            expected = f"shape {space.shape} for {space}"
            raise refusal(name, expected, value, f"Its shape is {given.shape}; reshape it, or change the space.")
        given = given.reshape(space.shape)
    if given.dtype.kind == "f" and not np.isfinite(given).all():
        raise refusal(name, "finite numbers", value, "Replace NaN and infinity, or read the sensor again.")
    with np.errstate(all="ignore"):
        array = given.astype(space.dtype)
    # A float may be rounded, but must not overflow. An integer must stay the same.
    survived = np.isfinite(array) if array.dtype.kind == "f" else array == given
    if not survived.all():
        expected = f"values that {array.dtype} can hold, for {space}"
        raise refusal(name, expected, value, "The cast would change them; round or scale, or change the dtype.")
    return array


def _box(space: Any, name: str, on_overshoot: OnOvershoot) -> Converter:
    dtype, shape, dtypes = np.dtype(space.dtype), tuple(space.shape), _dtypes_safe_within_bounds(space)
    within = _bounds_test(*_finite_bounds(space), dtype)

    def convert(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in dtypes and value.shape == shape:
            array = value.copy()  # Before the check, since another thread may be writing to it.
            if within(array):
                return array if array.dtype is dtype else array.astype(dtype)
        array = _array(value, space, name)
        if not within(array):
            on_overshoot(name, array, space)
        return array

    return convert


def _dtypes_safe_within_bounds(space: Any) -> tuple[np.dtype[Any], ...]:
    """Those whose cast to the Box's own needs no check but of the bounds. A float may be rounded."""
    dtype = np.dtype(space.dtype)
    return (dtype, np.dtype(np.float64), np.dtype(np.float32)) if dtype.kind == "f" else (dtype,)


def _finite_bounds(space: Any) -> tuple[Any, Any]:
    """The bounds of a Box, narrowed so that infinity is never within them. NaN fails every comparison anyway."""
    if np.dtype(space.dtype).kind != "f":
        return space.low, space.high
    limits = np.finfo(space.dtype)
    return np.maximum(space.low, limits.min), np.minimum(space.high, limits.max)


def _bounds_test(low: Any, high: Any, dtype: np.dtype[Any]) -> Callable[[Any], bool]:
    """A function that says whether an array is within the bounds."""
    if dtype.kind in "iu" and (low == np.iinfo(dtype).min).all() and (high == np.iinfo(dtype).max).all():
        return lambda array: True
    if low.size > _LOOP_UP_TO:
        return lambda array: bool(((array >= low) & (array <= high)).all())
    lows, highs = low.ravel().tolist(), high.ravel().tolist()

    def within(array: Any) -> bool:
        numbers = array.ravel().tolist()
        return all(map(operator.le, lows, numbers)) and all(map(operator.le, numbers, highs))

    return within


def _discrete(space: Any, name: str) -> Converter:
    first = int(getattr(space, "start", 0))
    last = first + int(space.n) - 1
    scalar = np.dtype(space.dtype).type

    def convert(value: Any) -> Any:
        number = int(value) if isinstance(value, _INTEGERS) else _array(value, space, name).item()
        if not first <= number <= last:
            expected = f"an integer from {first} to {last}, for {space}"
            raise refusal(name, expected, value, "Map it into that range, or widen the space.")
        return value if type(value) is scalar else scalar(number)

    return convert


def _categories(space: Any, name: str) -> Converter:
    """For MultiDiscrete, and for MultiBinary, which has two categories from 0."""
    first = getattr(space, "start", 0)
    beyond = first + getattr(space, "nvec", 2)

    def convert(value: Any) -> Any:
        array = _array(value, space, name)
        if not ((array >= first) & (array < beyond)).all():
            raise refusal(name, f"a member of {space}", value, "Map it into range, or widen the space.")
        return array

    return convert


def _dict(space: Any, name: str, on_overshoot: OnOvershoot) -> Converter:
    parts = {key: converter(child, f"{name}[{key!r}]", on_overshoot) for key, child in space.spaces.items()}
    # RLlib's preprocessor sorts a plain dict's keys, and then pairs the values with the subspaces in the space's
    # order. Where the two orders differ, only an OrderedDict keeps the parts from being mixed up.
    container = dict if list(parts) == sorted(parts, key=str) else OrderedDict

    def convert(value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise refusal(name, f"a dict with the keys {list(parts)}", value, "Pass such a dict.")
        if value.keys() != parts.keys():
            missing = [key for key in parts if key not in value]
            unknown = [key for key in value if key not in parts]
            remedy = f"Add the missing {missing}." if missing else f"Remove {unknown}, or add it to the space."
            raise refusal(name, f"a dict with the keys {list(parts)}", value, remedy)
        return container((key, part(value[key])) for key, part in parts.items())

    return convert


def _tuple(space: Any, name: str, on_overshoot: OnOvershoot) -> Converter:
    parts = [converter(child, f"{name}[{index}]", on_overshoot) for index, child in enumerate(space.spaces)]

    def convert(value: Any) -> Any:
        if not _is_sequence(value) or len(value) != len(parts):
            raise refusal(name, f"a tuple or list of {len(parts)} items", value, "Pass one for each subspace.")
        return tuple(part(item) for part, item in zip(parts, value))

    return convert


def _text(space: Any, name: str) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, str):
            raise refusal(name, f"a string for {space}", value, 'Pass one, or "" if there is no text.')
        return value

    return convert


def _sequence(space: Any, name: str, on_overshoot: OnOvershoot) -> Converter:
    part = converter(space.feature_space, f"item of the {name}", on_overshoot)

    def convert(value: Any) -> Any:
        if not _is_sequence(value):
            raise refusal(name, f"a tuple or list for {space}", value, "Pass one, empty if there are no items.")
        return tuple(part(item) for item in value)

    return convert


def _unknown(space: Any, name: str) -> Converter:
    """For a space whose members we cannot tell, or for none: refuses only what no policy can read."""

    def convert(value: Any) -> Any:
        if value is None and space is not None:
            raise refusal(name, f"a member of {space}", value, "Pass one.")
        if has_non_finite(value):
            remedy = "Replace NaN, infinity and masked values, or read the sensor again."
            raise refusal(name, "finite numbers and no masked value", value, remedy)
        return deep_copy(value, name)

    return convert


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)
