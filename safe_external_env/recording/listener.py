"""Copies what the driver sees and does, and hands it to the writer. It never waits for the disk."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ..core.episode_state import ByAgent, EpisodeState
from ..core.lifecycle import Lifecycle
from ..core.listeners import ChosenBy, Listener
from ..core.turns import AgentId
from ..values.schema import Schema
from . import json_values
from .events import Boundary, LiveEpisode, StepPart
from .layout import Codec, Layout
from .quota import Quota
from .writer import BackgroundWriter

_PART_SIZE = 500  # About the memory that a StepPart takes, without its observation, action or info.
_ANY_VALUE = Codec()


class RecordedEnv(Protocol):
    """What a recording needs of an ``EnvHandle``."""

    lifecycle: Lifecycle
    last_schema: Schema

    @property
    def schema(self) -> Schema: ...


class StepListener(Listener):
    """The core calls it under its lock, but for ``env_closed``.

    An observation belongs to the step that the next action completes, and all else to the step of the last action.
    """

    def __init__(self, handle: RecordedEnv, folder: Path, quota: Quota) -> None:
        self._handle = handle
        self._folder = folder
        self._quota = quota
        self._episodes: dict[EpisodeState, LiveEpisode] = {}
        self._writers: list[BackgroundWriter] = []
        self._adopt_spaces()

    def opened(self, state: EpisodeState, now: float) -> None:
        if self._handle.schema is not self._schema:
            self._adopt_spaces()
        self._begin(state, now)

    def observed(self, state: EpisodeState, observations: ByAgent, now: float) -> None:
        episode = self._episode_of(state, now)
        self._put_observations(episode, episode.steps, observations, now)

    def acted(
        self,
        state: EpisodeState,
        actions: ByAgent,
        chosen_by: ChosenBy,
        latency: float,
        weights_version: int | None,
        now: float,
    ) -> None:
        episode = self._episodes.get(state)
        if episode is None or not actions:
            return
        number = episode.steps
        episode.steps += 1
        if chosen_by == "fallback":
            episode.late_actions += 1
        for agent_id, action in actions.items():
            if agent_id in state.turn_buffer.finished:  # log_action may be given an action for it, which is void.
                continue
            fields: dict[str, Any] = {"chosen_by": chosen_by, "latency": latency}
            if weights_version is not None:
                fields["weights_version"] = int(weights_version)
            part = StepPart(episode, number, agent_id, now, fields, _PART_SIZE)
            self._put(part, "action", action, self._layout.channel(agent_id).action)
        if episode.losses.ranges:  # A lost observation counts only now that it has become a step.
            self._writer.count_losses(episode)

    def replaced(self, state: EpisodeState, actions: ByAgent, fallback: bool) -> None:
        episode = self._episodes.get(state)
        if episode is None:
            return
        if fallback:
            episode.late_actions += 1
        now = self._handle.lifecycle.clock.now()
        for agent_id, action in actions.items():
            fields = {"chosen_by": "fallback"} if fallback else {}
            part = StepPart(episode, episode.steps - 1, agent_id, now, fields, _PART_SIZE)
            self._put(part, "applied", action, self._layout.channel(agent_id).action)

    def credited(
        self, state: EpisodeState, rewards: Mapping[AgentId, float], infos: ByAgent, endings: Mapping[AgentId, bool]
    ) -> None:
        episode = self._episodes.get(state)
        if episode is None:
            return
        # While another thread awaits an action, what is logged is trained on with that action.
        number, now = episode.steps - (0 if state.progress.pending else 1), self._handle.lifecycle.clock.now()
        for agent_id, reward in rewards.items():
            self._writer.put_part(StepPart(episode, number, agent_id, now, {"reward": reward}, _PART_SIZE))
        for agent_id, info in infos.items():
            if info:
                self._put(StepPart(episode, number, agent_id, now, {}, _PART_SIZE), "info", info, _ANY_VALUE)
        for agent_id, terminated in endings.items():
            self._writer.put_part(StepPart(episode, number, agent_id, now, {"terminated": terminated}, _PART_SIZE))

    def closed(self, state: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        assert state.report is not None
        episode = self._episode_of(state, now)
        # If an action was awaited, the next step has its observations already, and these come after them.
        awaited = episode.steps <= state.report.steps < state.progress.made
        self._put_observations(episode, episode.steps + awaited, observations, now)
        del self._episodes[state]
        ending = {
            "outcome": state.report.outcome.value,
            "reason": state.reason,
            "terminated": bool(terminated),
            "duration": episode.age(now),
            "steps": min(episode.steps, state.report.steps),  # A server's last action may not have reached the rig.
            "return": state.report.total_reward,
            "late_actions": episode.late_actions,
        }
        self._writer.put_boundary(Boundary(episode, now, ending))

    def env_closed(self) -> None:
        for writer in self._writers:
            writer.stop()
            writer.wait()

    def _adopt_spaces(self) -> None:
        """A writer's files have one pair of spaces, and a subclass may replace the env's after ``__init__``."""
        for writer in self._writers:
            writer.stop()
        schema = self._schema = self._handle.schema
        self._layout = Layout.of(schema.observation.space, schema.action.space, schema.multi_agent)
        self._writer = BackgroundWriter(self._handle.lifecycle, self._folder, self._quota, self._layout)
        self._writers = [*(writer for writer in self._writers if writer.busy), self._writer]
        self._episodes.clear()

    def _episode_of(self, state: EpisodeState, now: float) -> LiveEpisode:
        if self._handle.last_schema is not self._schema:
            self._adopt_spaces()
        return self._episodes.get(state) or self._begin(state, now)

    def _put_observations(self, episode: LiveEpisode, number: int, observations: ByAgent, now: float) -> None:
        for agent_id, observation in observations.items():
            part = StepPart(episode, number, agent_id, now, {}, _PART_SIZE)
            self._put(part, "observation", observation, self._layout.channel(agent_id).observation)

    def _begin(self, state: EpisodeState, now: float) -> LiveEpisode:
        facts = {
            "id": json_values.store(state.episode_id),
            "training_enabled": state.training_enabled,
            "explore": state.explore,
        }
        if state.rig is not None:
            facts["rig"] = state.rig
        episode = self._episodes[state] = LiveEpisode(facts, now, self._handle.lifecycle.clock)
        self._writer.put_boundary(Boundary(episode, now))
        return episode

    def _put(self, part: StepPart, field: str, value: Any, codec: Codec) -> None:
        """Add a copy of ``value`` to ``part``, and queue that. The policy may edit the original."""
        try:
            part.fields[field] = codec.store(value)
        except Exception as error:  # From the user's own objects, which must not break the driver's call.
            self._writer.lose(part.episode, part.number, f"its {field} could not be copied ({type(error).__name__})")
            return
        part.size += codec.size or json_values.memory_of(part.fields[field])
        self._writer.put_part(part)
