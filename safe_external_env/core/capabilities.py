"""What a sampler cannot do, and what it wants to be told."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable

from .records import Record
from .waiting import Operation


class Feature(enum.Enum):
    """Each value goes on from the sampler's name, and ends with the driver's way out."""

    __hash__ = object.__hash__  # Enum's own is Python, and one is looked up for every action.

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
        lacks: For each feature that it refuses, what makes an error of the problem by adding the remedy.
        overlapping: It may take more steps before it has answered those that it has.
        episodes: The env stops taking calls at the instant that so many episodes have closed.
        admit: Given an episode and its start's timeout, an operation that must succeed before it opens.
        closed: Told, under the lock, of each episode that closes, or that went to ``admit`` and did not open.
    """

    name: str = "The sampler"
    lacks: Mapping[Feature, Callable[[str], Exception]] = field(default_factory=dict)
    overlapping: bool = False
    episodes: int | None = None
    admit: Callable[[Record, float | None], Operation] | None = None
    closed: Callable[[Record], object] | None = None
    _stepping: Record | None = field(default=None, init=False, repr=False)

    def require(self, feature: Feature, detail: str = "") -> None:
        if feature in self.lacks:
            raise self.lacks[feature](f"{self.name} {feature.value.format(detail=detail)}")

    def check_start(self, episode: Record) -> None:
        if not episode.explore:
            self.require(Feature.BEST_ACTIONS)
        if not episode.training_enabled:
            self.require(Feature.UNTRAINED_EPISODES)

    def check_step(self, episodes: Sequence[Record], logged: bool, fallback: bool) -> None:
        if logged:
            self.require(Feature.LOGGED_ACTIONS)
        if fallback:
            self.require(Feature.FALLBACKS)
        if Feature.CONCURRENT_EPISODES not in self.lacks:
            return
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
