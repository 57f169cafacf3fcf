"""What the installed Ray, if any, can do, and the config lines that errors recommend on it."""

from __future__ import annotations

import importlib
import logging
import re
import threading

from ..errors import UnsupportedError

__all__ = ["UpstreamEnv", "UpstreamMultiAgentEnv"]

try:
    import ray
    import ray.rllib
except ImportError as error:
    RAY: tuple[int, ...] = ()
    WHY_NO_RAY = str(error)
else:
    RAY = tuple(int(part) for part in re.findall(r"\d+", ray.__version__)[:2])


def _warn_of_missing_class(name: str, error: ImportError) -> None:
    if RAY:
        logging.getLogger("safe_external_env").warning(
            "This version of Ray has no %s (%s), so its old API stack will not know such an env for one. "
            "The new API stack and everything else work as before.",
            name,
            error,
        )


try:
    from ray.rllib.env.external_env import ExternalEnv as UpstreamEnv
except ImportError as error:
    _warn_of_missing_class("ExternalEnv", error)

    class UpstreamEnv(threading.Thread):  # type: ignore[no-redef]
        """All that is needed of RLlib's class, where there is none."""


try:
    from ray.rllib.env.external_multi_agent_env import ExternalMultiAgentEnv as UpstreamMultiAgentEnv
except ImportError as error:
    _warn_of_missing_class("ExternalMultiAgentEnv", error)

    class UpstreamMultiAgentEnv(UpstreamEnv):  # type: ignore[no-redef]
        pass


OLDEST_FOR_RUNNER = (2, 53)

HAS_TRUNCATION = RAY >= (2, 3)
HAS_NEW_STACK_BY_DEFAULT = RAY >= (2, 39)
HAS_CHOICE_OF_STACK = RAY >= (2, 38)  # Where DQN and SAC already default to the new one.
RUNNER_CHECKS_BOUNDS = (2, 38) <= RAY < (2, 48)  # It raises on a first observation that is outside its Box.
HAS_RUNNER = RAY >= OLDEST_FOR_RUNNER
SPACES = importlib.import_module("gym.spaces" if RAY and RAY < (2, 3) else "gymnasium.spaces")

# A module of the old API stack that calls ``reset()`` only to tell gym's API from Gymnasium's (Ray 2.3 to 2.9 or so).
# Code in checkpoints of release 0.1.0 reads this name here.
API_PROBE = "ray.rllib.env.utils"

OLD_STACK = "config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)"


def needs_runner(problem: str) -> UnsupportedError:
    """An error for what only the library's own runner can do."""
    upgrade = "{} Ray {}.{} or later and ".format("upgrade to" if RAY else "install", *OLDEST_FOR_RUNNER)
    return UnsupportedError(
        f"{problem}, or {'' if HAS_RUNNER else upgrade}let the library's runner serve the env. On RLlib's new API "
        "stack it does so by itself, if the env has no wrapper, each runner has one env, and the config names no "
        "other runner."
    )


def applied_is_not_trained_on(sampler: str) -> str:
    """The warning for ``log_applied`` on a sampler that stores an action before the driver sees it."""
    problem = (
        f"{sampler} has stored its own action by the time of log_applied, and trains on that one. The action that "
        'was applied is in the next info, under "applied_action". Read it there'
    )
    return str(needs_runner(problem))


def needs_another_sampler(problem: str) -> UnsupportedError:
    """An error for what the Gymnasium env cannot do, and both other samplers can."""
    if HAS_RUNNER or not RAY:
        return needs_runner(problem)
    if HAS_CHOICE_OF_STACK:
        return UnsupportedError(f"{problem}, or use RLlib's old API stack:\n    {OLD_STACK}")
    return UnsupportedError(f"{problem}, or give RLlib the env itself, with no Gymnasium wrapper around it.")
