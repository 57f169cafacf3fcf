"""Checks of the public functions' settings. Each returns the value to use, or raises with the remedy."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from .spaces import kind

MAX_RIG_NAME = 200


def space(value: Any, name: str, multi_agent: bool) -> Any:
    if value is None or kind(value):
        return value
    if multi_agent and isinstance(value, Mapping) and value and all(kind(own) for own in value.values()):
        return value
    hint = ""
    if multi_agent:
        hint = ", or a dict of spaces by agent id"
    elif isinstance(value, Mapping):
        hint = " (wrap a dict in spaces.Dict)"
    raise TypeError(f"{name} must be a Gymnasium or gym space{hint}, but it is {value!r}.")


def same_agents(action_space: Any, observation_space: Any) -> None:
    both = (action_space, observation_space)
    if all(isinstance(s, Mapping) and not kind(s) for s in both) and set(action_space) != set(observation_space):
        raise ValueError(
            f"action_space has the agents {list(action_space)}, but observation_space has "
            f"{list(observation_space)}. Give each agent both spaces."
        )


def limit(value: Any, name: str = "max_concurrent") -> int | None:
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    remedy = f"{name} must be a whole number from 1 up, or None for no limit, but it is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(remedy)
    if not value >= 1 or value % 1:  # type: ignore[operator]  # Written so that NaN fails too.
        raise ValueError(remedy)
    return int(value)  # type: ignore[call-overload,no-any-return]


def on_limit(value: Any) -> str:
    if not isinstance(value, str) or value not in ("raise", "wait", "evict"):
        raise ValueError(f"on_limit must be 'raise', 'wait' or 'evict', but it is {value!r}.")
    return value


def seconds(value: Any, name: str, *, may_be_zero: bool = False) -> float | None:
    if value is None:
        return None
    lowest = "0 or more" if may_be_zero else "more than 0"
    remedy = f"{name} must be {lowest} seconds, or None for no limit, but it is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(remedy)
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a number of seconds. Pass None for no limit.") from None
    if not (number > 0 or (may_be_zero and number == 0)):
        raise ValueError(remedy)
    return None if number == math.inf else number


def switch(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def stop_function(value: Any) -> Callable[[], object] | None:
    """A mistake in it would otherwise show only when the device has to stop."""
    if value is None:
        return None
    if not callable(value):
        raise TypeError(f"stop must be a function, but it is {value!r}. Write `stop=motor.off`, with no parentheses.")
    if inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        raise TypeError(f"stop is {value!r}, which has a `yield`, so calling it would run none of its code.")
    try:
        inspect.signature(value, follow_wrapped=False).bind()
    except ValueError:  # Some functions that are written in C do not tell their parameters.
        pass
    except TypeError as error:
        raise TypeError(
            f"stop is called with no arguments, which {value!r} refuses: {error}. Write `stop=lambda: motor.write(0)`."
        ) from None
    return value  # type: ignore[no-any-return]


def rig_name(value: Any, name: str = "name") -> str | None:
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_RIG_NAME):
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(
        f"{name} must be the rig's name, such as 'left', of 1 to {MAX_RIG_NAME} characters, but it is {value!r}."
    )


def device_name(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value):
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"exclusive must be the device's name, such as 'left-arm', or None, but it is {value!r}.")
