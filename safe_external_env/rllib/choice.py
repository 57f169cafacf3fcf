"""Chooses between RLlib's runner and ours, where the config names neither.

Nobody knows what a creator returns until it has run, and it may open a device, so it must run only once. Therefore
RLlib's runner is always begun, unchanged. It builds its env through ``gymnasium.make``, and an env of ours speaks up
when that gives it its ``spec``. If our runner can serve the env, RLlib's is abandoned there, and ours takes it over.
For any other env, none of our code runs, and the runner is of RLlib's own class.
"""

from __future__ import annotations

import functools
import inspect
import traceback
import weakref
from typing import Any, Callable

import gymnasium

from ..errors import UnsupportedError
from ..samplers.interface import handle_of
from ..values.spaces import has_offset
from . import callers

_STOCK_RUNNERS = ("SingleAgentEnvRunner", "MultiAgentEnvRunner", "OfflineSingleAgentEnvRunner")

#: For each of RLlib's runners that holds an env of ours, why ours does not.
reasons: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def is_open(group: Any) -> bool:
    """Whether this ``EnvRunnerGroup`` is on the new API stack, and its config names no runner."""
    return group._remote_config.env_runner_cls is None and group.env_runner_cls.__name__ in _STOCK_RUNNERS


def is_ours(runner: Any) -> bool:
    return getattr(runner, "serves_external_env", False)


def stand_in_for(stock: type, group: Any, *, is_local: bool) -> Callable[..., Any]:
    """What RLlib is to call, or to make an actor of, in place of its runner's class."""
    return functools.partial(_build_local, stock, group) if is_local else _actor_class(stock)


def _build_local(stock: type, group: Any, *, config: Any, **kwargs: Any) -> Any:
    # Beside remote runners it has no env. Yet it must have their connectors, since it saves and merges their states.
    has_no_env = config.num_env_runners and not config.create_env_on_local_worker
    if has_no_env and any(group.foreach_env_runner(is_ours, local_env_runner=False)):
        return our_class(config)(config=config, **kwargs)
    return build(stock, config=config, **kwargs)


def build(stock: type, *, config: Any, **kwargs: Any) -> Any:
    """A runner of the class ``stock``, or ours if the env turns out to be ours."""
    reason = None
    made: list[Any] = []

    def on_made(env: Any, spec_id: str, is_wrapped: bool) -> bool:
        nonlocal reason
        if not _is_made_for_rllib(spec_id, config):
            return False
        made.append(env)
        reason = _why_not_ours(env, config, is_wrapped or _gets_wrapped(spec_id, config))
        if reason is None:
            raise _TakeOver
        return True

    try:
        with callers.telling(callers.ON_MADE, on_made):
            runner = stock(config=config, **kwargs)
    except _TakeOver as found:
        _mark_as_closed(found)
    except UnsupportedError as refusal:
        if reason is None:
            raise
        _mark_as_closed(refusal)
        _close(made)
        raise UnsupportedError(f"{refusal}\nThe library's runner does not serve it here, because {reason}.") from None
    else:
        if reason:
            reasons[runner] = reason
        return runner
    try:
        return our_class(config)(config=config, built_env=made[-1], **kwargs)
    except BaseException:
        _close(made)
        raise


def _close(envs: list[Any]) -> None:
    """No runner will, and each may have opened its device."""
    for env in envs:
        handle_of(env).supervisor.close_env()


class _TakeOver(BaseException):
    """Not an ``Exception``, so that no handler in Gymnasium or RLlib takes it for a failure."""


def _mark_as_closed(error: BaseException) -> None:
    """RLlib's vector env for several agents was left half built, and would print a traceback when it is collected."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if type(frame.f_locals.get("self")).__name__ == "SyncVectorMultiAgentEnv":
            frame.f_locals["self"].closed = True


def our_class(config: Any) -> Any:
    from . import runner  # Only now, so that other envs do not pay for it.

    return runner.ExternalMultiAgentEnvRunner if config.is_multi_agent else runner.ExternalEnvRunner


def _is_made_for_rllib(spec_id: str, config: Any) -> bool:
    """False for a ``gymnasium.make`` inside the creator, which may go on to wrap the env."""
    from ray.tune import registry

    if spec_id.startswith("rllib-"):
        return True
    names = getattr(registry, "_global_registry", None)  # Private, so a later Ray may lack it.
    if not isinstance(config.env, str) or (names is not None and names.contains(registry.ENV_CREATOR, config.env)):
        return False
    return config.env.rpartition(":")[2] in (spec_id, spec_id.rpartition("-v")[0])


def _gets_wrapped(spec_id: str, config: Any) -> bool:
    """Whether ``gymnasium.make`` is about to add a wrapper that changes the episodes."""
    spec = gymnasium.spec(spec_id)
    limit_in_config = not spec_id.startswith("rllib-") and config.env_config.get("max_episode_steps")
    return bool(spec.max_episode_steps or spec.additional_wrappers or limit_in_config)


def _why_not_ours(env: Any, config: Any, is_wrapped: bool) -> str | None:
    if is_wrapped:
        return "it is inside a Gymnasium wrapper"
    if has_offset(env.observation_space) and _reads_observations_itself(config):
        # Ours counts observations from 0, which would change what such a policy's checkpoints do.
        return "its observation space has a `start`, and the config has a connector or a module of its own"
    return our_class(config).obstacle(config)  # type: ignore[no-any-return]


def _reads_observations_itself(config: Any) -> bool:
    """RLlib's runner has never served several agents of ours, so nothing is kept for those."""
    if config.is_multi_agent:
        return False
    spec = config._rl_module_spec
    has_own_module = getattr(spec, "module_class", None) or getattr(spec, "catalog_class", None)
    return bool(config._env_to_module_connector or has_own_module)


class _Actor:
    """Holds a remote runner. Ray fixes an actor's methods before it is built, so it cannot be the runner itself."""

    _stock: type

    def __init__(self, **kwargs: Any) -> None:
        self._runner = build(self._stock, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_runner":  # Not set yet. Looking it up below would recurse for ever.
            raise AttributeError(name)
        return getattr(self._runner, name)

    def __repr__(self) -> str:
        """Ray puts this before each line of the actor's output."""
        return type(vars(self).get("_runner", self)).__name__


@functools.cache
def _actor_class(stock: type) -> type:
    names = [name for name, _ in inspect.getmembers(stock, inspect.isfunction) if not name.startswith("__")]
    return type(stock.__name__, (_Actor,), {"_stock": stock, **{name: _forwarder(name) for name in names}})


def _forwarder(name: str) -> Callable[..., Any]:
    def forward(self: _Actor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._runner, name)(*args, **kwargs)

    forward.__name__ = name
    return forward
