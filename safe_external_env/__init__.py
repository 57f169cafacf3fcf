"""A drop-in ``ExternalEnv`` for Ray RLlib that cannot leak an episode."""

import copyreg
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from .compat import old_paths as _old_paths  # noqa: F401
from .compat.subclassing import _EnvType, _Guard
from .core.reports import EpisodeReport, EpisodeStats, OpenEpisode, Outcome
from .env import SafeExternalEnv
from .episode import AsyncEpisode, Episode
from .errors import (
    ActionTimeoutError,
    DeviceClaimedError,
    DriverStoppedError,
    EnvClosedError,
    EpisodeClosedError,
    InvalidPolicyError,
    InvalidStepError,
    LinkError,
    SafeExternalEnvError,
    TooManyEpisodesError,
    UnsupportedError,
)
from .multi_agent_env import SafeExternalMultiAgentEnv
from .samplers.play import play

if TYPE_CHECKING:
    from .policies import load_policy
    from .process.shutdown import close_all
    from .recording import RecordedEpisode, Recorder, Recording, load_recording
    from .remote.client.api import PolicyClient, connect
    from .remote.server.env import MultiAgentPolicyServer, PolicyServer
    from .rllib.export import export_policy
    from .rllib.runner import ExternalEnvRunner, ExternalMultiAgentEnvRunner
    from .rllib.warm_start import warm_start

__version__ = "0.3.0"

# Upstream's names, so that changing the import also redirects ``ExternalEnv.__init__(self, ...)``.
ExternalEnv = SafeExternalEnv
ExternalMultiAgentEnv = SafeExternalMultiAgentEnv

__all__ = [
    "ActionTimeoutError",
    "AsyncEpisode",
    "DeviceClaimedError",
    "DriverStoppedError",
    "EnvClosedError",
    "Episode",
    "EpisodeClosedError",
    "EpisodeReport",
    "EpisodeStats",
    "ExternalEnv",
    "ExternalEnvRunner",
    "ExternalMultiAgentEnv",
    "ExternalMultiAgentEnvRunner",
    "InvalidPolicyError",
    "InvalidStepError",
    "LinkError",
    "MultiAgentPolicyServer",
    "OpenEpisode",
    "Outcome",
    "PolicyClient",
    "PolicyServer",
    "RecordedEpisode",
    "Recorder",
    "Recording",
    "SafeExternalEnv",
    "SafeExternalEnvError",
    "SafeExternalMultiAgentEnv",
    "TooManyEpisodesError",
    "UnsupportedError",
    "close_all",
    "connect",
    "export_policy",
    "load_policy",
    "load_recording",
    "play",
    "warm_start",
]

# Imported when they are first used, so that whoever only swaps the import pays for none of them.
_ON_DEMAND = {
    "ExternalEnvRunner": ".rllib.runner",
    "ExternalMultiAgentEnvRunner": ".rllib.runner",
    "MultiAgentPolicyServer": ".remote.server",
    "PolicyClient": ".remote.client",
    "PolicyServer": ".remote.server",
    "RecordedEpisode": ".recording",
    "Recorder": ".recording",
    "Recording": ".recording",
    "close_all": ".process.shutdown",
    "connect": ".remote.client",
    "export_policy": ".rllib.export",
    "load_policy": ".policies",
    "load_recording": ".recording",
    "warm_start": ".rllib.warm_start",
}


def _at_top_level(value: Any) -> Any:
    """A checkpoint names a class or function by its module. Inner modules may move, and this one never will."""
    if not isinstance(value, _EnvType):  # Those keep their true module, so that ``inspect`` finds their source.
        value.__module__ = __name__
    return value


def _pickle_env_class(cls: type) -> Any:
    """Has pickle name our env classes by the top level all the same, and a user's subclass as it always does."""
    if cls.__module__.startswith(f"{__name__}."):
        return pkgutil.resolve_name, (f"{__name__}:{cls.__name__}",)
    return cls.__qualname__


copyreg.pickle(_EnvType, _pickle_env_class)


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = _at_top_level(getattr(importlib.import_module(_ON_DEMAND[name], __name__), name))
    return value


for _value in (_EnvType, _Guard, *(globals()[_name] for _name in __all__ if _name not in _ON_DEMAND)):
    _at_top_level(_value)
