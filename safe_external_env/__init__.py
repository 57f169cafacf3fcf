"""A drop-in ``ExternalEnv`` for Ray RLlib that cannot leak an episode.

The code uses a few terms of its own:

- The *driver* is the user's loop that calls ``get_action``, usually ``run()``. It is not Ray's driver process.
- A *rig* is one device with its driver. Over a connection, it is known by the client's ``name``.
- A *sampler* takes the driver's steps, and answers them with actions.
- The *hook* is the env's method ``on_episode_closed``.
- A *snapshot* is an ONNX copy of the policy, with its preprocessing and scaling, which runs in the driver's thread.

To follow an action, read ``env.py``, ``core/get_action.py``, and ``samplers/interface.py``, which lists the samplers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .core.reports import EpisodeReport, EpisodeStats, OpenEpisode, Outcome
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
from .process.after_import import after_import as _after_import
from .samplers.play import play

if TYPE_CHECKING:
    from .env import SafeExternalEnv
    from .multi_agent_env import SafeExternalMultiAgentEnv
    from .policies import load_policy
    from .process.shutdown import close_all
    from .recording import RecordedEpisode, Recorder, Recording, load_recording
    from .remote.client.api import PolicyClient, connect
    from .remote.server.env import MultiAgentPolicyServer, PolicyServer
    from .rllib.export import export_policy
    from .rllib.runner import ExternalEnvRunner, ExternalMultiAgentEnvRunner
    from .rllib.warm_start import warm_start
    from .training import train

    ExternalEnv = SafeExternalEnv
    ExternalMultiAgentEnv = SafeExternalMultiAgentEnv

__version__ = "0.4.0"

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
    "train",
    "warm_start",
]

# Imported when they are first used. The envs derive from RLlib's, whose import takes seconds that a command lacks.
_ON_DEMAND = {
    "ExternalEnvRunner": ".rllib.runner",
    "ExternalMultiAgentEnvRunner": ".rllib.runner",
    "MultiAgentPolicyServer": ".remote.server",
    "PixelDQNCatalog": ".rllib.pixels",  # Not for users. Checkpoints name this and the next two.
    "PixelPPOCatalog": ".rllib.pixels",
    "PixelSACCatalog": ".rllib.pixels",
    "PolicyClient": ".remote.client",
    "PolicyServer": ".remote.server",
    "RecordedEpisode": ".recording",
    "Recorder": ".recording",
    "Recording": ".recording",
    "SafeExternalEnv": ".env",
    "SafeExternalMultiAgentEnv": ".multi_agent_env",
    "_EnvType": ".compat.subclassing",  # Checkpoints name this and the next.
    "_Guard": ".compat.subclassing",
    "close_all": ".process.shutdown",
    "connect": ".remote.client",
    "export_policy": ".rllib.export",
    "load_policy": ".policies",
    "load_recording": ".recording",
    "train": ".training",
    "warm_start": ".rllib.warm_start",
}

# Upstream's names, so that changing the import also redirects ``ExternalEnv.__init__(self, ...)``.
_ALIASES = {"ExternalEnv": "SafeExternalEnv", "ExternalMultiAgentEnv": "SafeExternalMultiAgentEnv"}


def _at_top_level(value: Any) -> Any:
    """A checkpoint names a class or function by its module. Inner modules may move, and this one never will."""
    if type(value).__name__ != "_EnvType":  # Envs keep their true module, so that ``inspect`` finds their source.
        value.__module__ = __name__
    return value


def __getattr__(name: str) -> Any:
    own_name = _ALIASES.get(name, name)
    if own_name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = _at_top_level(getattr(importlib.import_module(_ON_DEMAND[own_name], __name__), own_name))
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _prepare_for_rllib() -> None:
    """A script may never touch an env's class, if only its creator does, or only a checkpoint."""
    importlib.import_module(".rllib", __name__)
    importlib.import_module(".compat.old_paths", __name__)


for _name in globals().keys() & __all__:
    _at_top_level(globals()[_name])
_after_import("ray.rllib", _prepare_for_rllib)
