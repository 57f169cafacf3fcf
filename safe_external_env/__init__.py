"""A drop-in ``ExternalEnv`` for Ray RLlib that cannot leak an episode."""

from .core.reports import EpisodeReport, EpisodeStats, OpenEpisode, Outcome
from .env import SafeExternalEnv
from .episode import Episode
from .errors import (
    ActionTimeoutError,
    DeviceClaimedError,
    DriverStoppedError,
    EnvClosedError,
    EpisodeClosedError,
    InvalidStepError,
    SafeExternalEnvError,
    TooManyEpisodesError,
    UnsupportedError,
)
from .multi_agent_env import SafeExternalMultiAgentEnv
from .rllib.runner import ExternalEnvRunner, ExternalMultiAgentEnvRunner

__version__ = "0.1.0"

# Upstream's names, so that changing the import also redirects ``ExternalEnv.__init__(self, ...)``.
ExternalEnv = SafeExternalEnv
ExternalMultiAgentEnv = SafeExternalMultiAgentEnv

__all__ = [
    "ActionTimeoutError",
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
    "InvalidStepError",
    "OpenEpisode",
    "Outcome",
    "SafeExternalEnv",
    "SafeExternalEnvError",
    "SafeExternalMultiAgentEnv",
    "TooManyEpisodesError",
    "UnsupportedError",
]
