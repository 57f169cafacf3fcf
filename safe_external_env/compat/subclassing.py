"""What it takes for a class that was written for upstream to work on a new base.

Upstream's class has no ``reset``, ``step`` or ``close``, so subclasses and their mixins are free to
define them. Ours is also a ``gymnasium.Env``, which has all three.
"""

from __future__ import annotations

import abc
import copyreg
import functools
import inspect
import pkgutil
import sys
import traceback
from types import MethodType
from typing import Any, Callable

import gymnasium

from ..errors import UnsupportedError
from ..rllib import callers, versions
from ..samplers.interface import PRIVATE_NAME, EnvHandle

_TOP_LEVEL = "safe_external_env"  # The one module that a checkpoint may name, since inner ones may move.
# Classes from these packages are not the user's.
_LIBRARIES = ("safe_external_env", "gymnasium", "gym", "ray", "threading", "typing", "builtins")


class _EnvType(abc.ABCMeta):
    """The metaclass of the envs. It lets a user's ``close``, ``reset`` or ``step`` win over ours, and guards those.

    It derives from ``ABCMeta`` so that subclasses may mix in ``abc.ABC``.
    """

    __module__ = _TOP_LEVEL

    def __new__(mcls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kwargs: Any) -> _EnvType:
        if any(isinstance(base, _EnvType) for base in bases):
            # Ours inherits it already, and Python refuses a base that is listed before its subclass.
            bases = tuple(base for base in bases if base is not gymnasium.Env)
        cls = super().__new__(mcls, name, bases, namespace, **kwargs)
        for method in ("close", "reset", "step"):
            own = own_attribute(cls, method)
            # A function with that attribute is a guard of release 0.1.0, loaded from a checkpoint.
            if inspect.isfunction(own) and method != "step" and not hasattr(own, PRIVATE_NAME):
                own = _Guard(own, method)
            # In `class Arm(ExternalEnv, Mixin)`, our method would hide the mixin's, which upstream's class did not.
            if own is not None and own is not inspect.getattr_static(cls, method):
                setattr(cls, method, own)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        env = super().__call__(*args, **kwargs)
        if PRIVATE_NAME not in vars(env):
            raise not_initialised(env)
        callers.an_env_was_built.set()
        return env


EnvType = _EnvType  # Its name in checkpoints of release 0.1.0.


def _pickle_env_class(cls: type) -> Any:
    """Has pickle name our env classes by the top level, and a user's subclass as it always does."""
    if cls.__module__.startswith(f"{_TOP_LEVEL}."):
        return pkgutil.resolve_name, (f"{_TOP_LEVEL}:{cls.__name__}",)
    return cls.__qualname__


copyreg.pickle(_EnvType, _pickle_env_class)


class _Guard:
    """Wraps a subclass's own ``close`` or ``reset``.

    Its ``close`` may release the device, so the hooks must run first. Its ``reset`` may move the device, so a trainer
    that takes it for Gymnasium's must not reach it.
    """

    __module__ = _TOP_LEVEL

    def __init__(self, own: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, own)
        self._own, self._name = own, name

    def __get__(self, env: object, owner: type | None = None) -> Callable[..., Any]:
        return self if env is None else MethodType(self, env)

    def __call__(self, env: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._name == "close" and PRIVATE_NAME in vars(env):
            return vars(env)[PRIVATE_NAME].close(self._own, *args, **kwargs)
        caller = caller_module() if self._name == "reset" else ""
        if caller == versions.API_PROBE:  # RLlib only wants to see the shape of the result.
            return None, {}
        if caller.startswith("gymnasium.") and not is_ordinary_env_too(env):
            raise own_method_refusal(env, "reset")
        return self._own(env, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, (self._own, self._name)


class MissingHandle:
    """Stands in for the env's private attribute until ``__init__`` has set it, and says which call is missing."""

    def __get__(self, env: object, owner: type) -> EnvHandle:
        if env is None:
            return self  # type: ignore[return-value]
        raise not_initialised(env)


class CloseMethod:
    """Decorates our ``close``, since an instance may use that name for data, as in ``self.close = closing_prices``.

    The user's code then gets the data. Gymnasium's wrappers still get the method, or the env would never be closed.
    """

    def __init__(self, method: Callable[[Any], None]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, env: Any, owner: type) -> Callable[..., None]:
        if env is None:
            return self._method
        if "close" in vars(env) and not caller_module().startswith("gymnasium."):
            return vars(env)["close"]  # type: ignore[no-any-return]
        return self._method.__get__(env)  # type: ignore[no-any-return]

    def __set__(self, env: Any, value: Any) -> None:
        vars(env)["close"] = value

    def __delete__(self, env: Any) -> None:
        del vars(env)["close"]


def own_attribute(cls: type, name: str) -> Any:
    """What the user's own classes define under ``name``, even where one of ours comes first."""
    for base in cls.__mro__:
        if name in vars(base) and base.__module__.partition(".")[0] not in _LIBRARIES:
            return vars(base)[name]
    return None


def is_ordinary_env_too(env: object) -> bool:
    """Whether its own ``reset`` and ``step`` are meant for a Gymnasium trainer. A driver's helper takes no seed."""
    reset, step = (own_attribute(type(env), name) for name in ("reset", "step"))
    if not (callable(reset) and callable(step)):
        return False
    parameters = inspect.signature(reset).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def caller_module() -> str:
    """The module of the caller's own caller. Nothing else tells a trainer's call of a method from the driver's."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def not_initialised(env: object) -> TypeError:
    name = type(env).__name__
    return TypeError(
        f"{name}.__init__ has not called SafeExternalEnv.__init__. Before it uses the env, it must call "
        "`super().__init__(action_space, observation_space)`. If it calls `ExternalEnv.__init__(self, ...)`, "
        "change the import to `from safe_external_env import ExternalEnv` (or ExternalMultiAgentEnv)."
    )


def not_picklable(env: object) -> Exception:
    """A ``TypeError``, except for Ray itself, which would replace that with a message of its own."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(2)))
    pickler = next((module for module in modules if "cloudpickle" not in module), "")
    name = type(env).__name__
    return (UnsupportedError if pickler.startswith("ray.") else TypeError)(
        f"A {name} cannot be pickled or copied: it is a live thread, and may hold a device. Build the env "
        f"inside the creator, as in `register_env('name', lambda config: {name}(config))`, or pass the "
        f"class, as in `config.environment({name})`."
    )


def own_method_refusal(env: object, name: str) -> UnsupportedError:
    return versions.needs_another_sampler(
        f"{type(env).__name__} has a `{name}` of its own, which a Gymnasium trainer would call. Rename it"
    )
