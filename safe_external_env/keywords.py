"""Gets our extra keywords past a subclass's override that was written for upstream.

``episode.get_action(observation, timeout=0.01)`` must go through the user's ``get_action(self, episode_id,
observation)``, which neither takes a ``timeout`` nor passes one on. So ``call`` leaves the keyword in a context
variable, and when the override calls ``super()``, our own method picks it up with ``carried``.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import Any, Callable

# The env, the method's name and the keywords. A thread-local would not do, since tasks share a thread.
_carried: ContextVar[tuple[object, str, dict[str, Any]]] = ContextVar("keywords", default=(None, "", {}))


def call(env: object, name: str, *args: Any, **keywords: Any) -> Any:
    """Call the env's method. Each keyword goes to it if it has that parameter, and otherwise around it."""
    method = getattr(env, name)
    if not keywords:
        return method(*args)
    direct = {key: keywords.pop(key) for key in keywords.keys() & _parameters(method)}
    token = _carried.set((env, name, keywords))
    try:
        return method(*args, **direct)
    finally:
        _carried.reset(token)


def carried(env: object, name: str) -> dict[str, Any]:
    """The keywords that are on their way around the overrides of this method."""
    owner, method, keywords = _carried.get()
    return keywords if owner is env and method == name else {}


def _parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
