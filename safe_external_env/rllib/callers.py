"""What an env or a sampler knows of the code that calls it, since that code says nothing in its arguments.

The variables are set by ``wraps`` and ``choice``. The functions look at the stack, and so rely on names inside Ray or
Gymnasium. Each says why it is needed, and what happens once a name has changed. The tests try each on every supported
Ray that calls it. The only others that look are in ``compat/``, for a subclass's own ``reset``, ``step`` or ``close``.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, Callable, TypeVar

import gymnasium

from . import versions

_T = TypeVar("_T")

#: Within ``Algorithm.evaluate()``.
EVALUATING = ContextVar("evaluating", default=False)
#: While a runner is being chosen: call it with an env of ours that ``gymnasium.make`` has built, the spec's id, and
#: whether the env is wrapped. It returns whether that env is now sure to be stepped as a Gymnasium env.
ON_MADE: ContextVar[Callable[[Any, str, bool], bool] | None] = ContextVar("on_made", default=None)

an_env_was_built = threading.Event()  # In this process.

_SEED_PROBE = "ray.rllib.evaluation.rollout_worker"
_STOCK_RUNNER = "ray.rllib.env.single_agent_env_runner"


@contextlib.contextmanager
def telling(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def made_by_gymnasium(caller: FrameType) -> Any:
    """What the creator has returned, if the caller is ``gymnasium.make``, which is setting ``env.unwrapped.spec``.

    That is the first sign that a trainer has the env, and the only way to learn whether it is inside a wrapper. If
    it is missed, RLlib's runner gets the env, and what that cannot serve is refused at the first ``reset()``.
    """
    if _module_of(caller) == "gymnasium.envs.registration" and caller.f_code.co_name == "make":
        return caller.f_locals.get("env")
    return None


def without_checkers(env: Any) -> Any:
    """The env without the two wrappers that ``gymnasium.make`` always adds, which change nothing."""
    while type(env) in (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker):
        env = env.env
    return env


def is_probing_reset(caller: FrameType) -> bool:
    """The old API stack calls ``reset()`` while it builds a worker, to learn the env's API or to pass a seed.

    It never steps afterwards, so such a call must not take the driver's first observation. If one is missed, the
    driver waits for its first action, and nothing moves.
    """
    return _module_of(caller) in (versions.API_PROBE, _SEED_PROBE)


def action_counts_from_zero(env: Any, caller: FrameType) -> bool:
    """Whether ``step()`` has an action from a policy of RLlib's, which gives 0 to n-1 whatever the space's ``start``.

    Every other trainer gives members of the space, and so does RLlib when it samples random actions. The value cannot
    tell the two apart. Nor can RLlib be shown another space than the driver's, since both read the one attribute.
    This is asked only for an action space with a ``start``.

    Raises:
        UnsupportedError: RLlib's runner does not say whether the action is random. A guess could be the wrong command.
    """
    for frame in _outwards_from(caller):
        owner = frame.f_locals.get("self")
        if isinstance(owner, gymnasium.Wrapper):
            if owner.action_space != env.action_space:
                return False  # The wrapper translates.
        elif not _module_of(frame).startswith(("gymnasium.", "multiprocessing.")):
            break
    if not _module_of(frame).startswith("ray.rllib."):
        # A vector env's own process has no frame of the trainer's, unless it was forked. But RLlib names its envs.
        return str(getattr(env.spec, "id", "")).startswith("rllib-")
    sample = _find(frame, _STOCK_RUNNER, "sample")
    if sample is None:  # The old API stack, which has no random actions; or a vector env's forked process.
        return True
    if "random_actions" not in sample.f_locals:
        raise versions.needs_runner(
            f"On this version of Ray, the env cannot tell whether an action for {env.action_space} is counted from 0 "
            "or from its `start`. Use a space with no `start`"
        )
    return not sample.f_locals["random_actions"]


def sampling_generator(caller: FrameType) -> Generator[Any, Any, Any] | None:
    """The generator in which the old API stack calls ``poll()``. It ends at an error, and does not tell the env.

    If it is not found although ``is_old_stack_sampler``, the user is warned to set a timeout.
    """
    frame = _find(caller, "ray.rllib.evaluation.sampler", "get_data")
    if frame is None:
        return None
    generator = getattr(frame.f_locals.get("self"), "_env_runner", None)
    return generator if inspect.isgenerator(generator) else None


def is_old_stack_sampler(caller: FrameType) -> bool:
    return _module_of(caller).startswith("ray.rllib.evaluation.")


def _find(caller: FrameType, module: str, function: str) -> FrameType | None:
    """The innermost call of that function that is under way."""
    for frame in _outwards_from(caller):
        if frame.f_code.co_name == function and _module_of(frame) == module:
            return frame
    return None


def _outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
