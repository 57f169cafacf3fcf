"""The library's own env runners, for RLlib's new API stack.

To follow an action, begin at ``_sample`` in ``runners``. It has ``collectors`` take the driver's steps. ``processor``
writes those into RLlib's episodes, gets their actions from ``connector_policy``, and answers. Where it can,
``snapshots`` lets the driver's own thread compute the actions instead, and ``decision_reader`` makes rows of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import UnsupportedError
from .. import versions

__all__ = ["ExternalEnvRunner", "ExternalMultiAgentEnvRunner"]


def _stand_in(name: str, problem: str) -> type:
    """A class that explains itself when it is used, so that the rest of the package still imports."""

    def refuse(self: object, *args: Any, **kwargs: Any) -> None:
        sampler = versions.OLD_STACK if versions.HAS_CHOICE_OF_STACK else "RLlib's default sampler"
        raise UnsupportedError(
            f"{name} {problem}, or drop env_runner_cls: {sampler} does all but realtime=True, a fallback and "
            "explore=False."
        )

    obstacle = staticmethod(lambda config: f"{name} {problem}")
    return type(name, (), {"__init__": refuse, "obstacle": obstacle, "__module__": __name__})


def _runners() -> tuple[type, ...]:
    if not versions.RAY:
        problem = f"needs RLlib, which cannot be imported ({versions.WHY_NO_RAY}). Install ray[rllib]"
    elif not versions.HAS_RUNNER:
        problem = "needs Ray {}.{} or later, and this is Ray {}.{}. Upgrade Ray"
        problem = problem.format(*versions.OLDEST_FOR_RUNNER, *versions.RAY)
    else:
        try:
            from . import runners
        except ImportError as error:
            problem = f"cannot be used with this installation of Ray ({error}). Install PyTorch or an earlier Ray"
        else:
            return runners.ExternalEnvRunner, runners.ExternalMultiAgentEnvRunner
    return tuple(_stand_in(name, problem) for name in __all__)


if TYPE_CHECKING:
    from .runners import ExternalEnvRunner, ExternalMultiAgentEnvRunner
else:
    ExternalEnvRunner, ExternalMultiAgentEnvRunner = _runners()
