"""What a sampler can do. The core refuses the rest at the driver's call, before any of it could train wrongly."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable

from ..errors import UnsupportedError
from .episode_state import EpisodeState
from .waiting import Operation


class Feature(enum.Enum):
    """Things that a sampler may not support. Each value completes the message "<sampler> ..."."""

    REALTIME = "makes the driver wait for the learner. Drop realtime=True"
    SEVERAL_AGENTS = "steps one agent, but the env is multi-agent. Use one agent"
    CONCURRENT_EPISODES = "steps one episode at a time{detail}. End that one first"
    UNTRAINED_EPISODES = "trains on every episode. Drop training_enabled=False"
    BEST_ACTIONS = "explores in all episodes or in none. Drop explore=False"
    LOGGED_ACTIONS = "chooses every action. Drop log_action"
    FALLBACKS = "would train on the late action, which never reached the driver. Drop the fallback"


@dataclass
class Capabilities:
    """The checks run under the lifecycle's lock, before anything changes.

    Attributes:
        name: The sampler, as the subject of a sentence.
        lacks: For each feature that it lacks, a function that turns the message into an error, and adds its remedy.
        trains: A learner gets its steps. False for ``play``.
        overlapping: It may take more steps before it has answered those that it has.
        episodes: The env stops taking calls at the instant that so many episodes have closed.
        admit: Given an episode and its start's timeout, an operation that must succeed before it opens.
            A client asks its server in this way.
    """

    name: str = "The sampler"
    lacks: Mapping[Feature, Callable[[str], Exception]] = field(default_factory=dict)
    overlapping: bool = False
    trains: bool = True
    episodes: int | None = None
    admit: Callable[[EpisodeState, float | None], Operation] | None = None
    _stepping: EpisodeState | None = field(default=None, init=False, repr=False)

    def require(self, feature: Feature, detail: str = "") -> None:
        if feature in self.lacks:
            error = self.lacks[feature](f"{self.name} {feature.value.format(detail=detail)}")
            if isinstance(error, UnsupportedError):
                error.feature = feature
            raise error

    def check_env(self, realtime: bool, multi_agent: bool) -> None:
        if realtime:
            self.require(Feature.REALTIME)
        if multi_agent:
            self.require(Feature.SEVERAL_AGENTS)

    def check_start(self, episode: EpisodeState) -> None:
        if not episode.explore:
            self.require(Feature.BEST_ACTIONS)
        if not episode.training_enabled:
            self.require(Feature.UNTRAINED_EPISODES)

    def check_step(self, episodes: Sequence[EpisodeState], logged: bool, fallback: bool) -> None:
        if logged:
            self.require(Feature.LOGGED_ACTIONS)
        if fallback:
            self.require(Feature.FALLBACKS)
        if self.lacks and Feature.CONCURRENT_EPISODES in self.lacks:
            self._check_one_at_a_time(episodes)

    def _check_one_at_a_time(self, episodes: Sequence[EpisodeState]) -> None:
        """Several may be open, but once one has taken a step, no other may until that one has closed."""
        stepping = self._stepping
        for episode in episodes:
            if stepping is not None and stepping is not episode and stepping.report is None:
                self.require(
                    Feature.CONCURRENT_EPISODES,
                    f", but {episode.episode_id!r} asks for an action while {stepping.episode_id!r}, started at "
                    f"{stepping.started_at}, is open",
                )
            stepping = episode
        self._stepping = stepping
