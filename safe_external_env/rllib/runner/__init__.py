"""Sampler 3: the library's own env runners, for RLlib's new API stack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import UnsupportedError
from .. import versions

__all__ = ["ExternalEnvRunner", "ExternalMultiAgentEnvRunner"]

if TYPE_CHECKING or versions.HAS_RUNNER:
    from .runners import ExternalEnvRunner, ExternalMultiAgentEnvRunner
else:

    class _NeedsNewerRay:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            sampler = versions.OLD_STACK if versions.HAS_NEW_STACK_BY_DEFAULT else "RLlib's default sampler"
            raise UnsupportedError(
                "{} needs Ray {}.{} or later, and this is Ray {}.{}. Upgrade Ray, or drop env_runner_cls: "
                "{} does all but realtime=True.".format(
                    type(self).__name__, *versions.OLDEST_FOR_RUNNER, *versions.RAY, sampler
                )
            )

    class ExternalEnvRunner(_NeedsNewerRay):
        pass

    class ExternalMultiAgentEnvRunner(_NeedsNewerRay):
        pass
