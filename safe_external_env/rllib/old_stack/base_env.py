"""The env as a ``BaseEnv``, for RLlib's old API stack, from Ray 2.2 on.

RLlib keeps every step of an open episode that it does not train on, and every agent of any open episode, so an endless
one would fill the memory. Such an episode is cut into segments, and RLlib is shown each as an episode of its own.
No step is lost by that, but the remaining agents are truncated, and their recurrent state and returns start again.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, Callable

from ray.rllib.env.base_env import BaseEnv

from ...core.capabilities import Capabilities, Feature
from ...core.episode_state import ACTION_APPLIED, ByAgent, EpisodeState, Step
from ...core.turns import EVERYONE, SOLO, AgentId, Turn
from ...samplers.interface import STOPS, EnvHandle
from ...samplers.pause_log import PauseLog
from ...samplers.start_gate import StartGate
from ...values.schema import Schema
from ...values.spaces import from_zero, has_offset, to_zero
from .. import versions
from ..first_steps import FirstStepWatch
from .stalls import AbandonedEpisodeWatch, DeadSamplerWatch

# A segment ends at any of these.
MAX_UNTRAINED_STEPS = 1_000
MAX_FINISHED_AGENTS = 1_000
_MAX_STEPS_OF_NEWCOMERS = 32  # RLlib fails an assertion on a fragment in which no agent has completed an action.

_ENV_ID_STRIDE = 2**32  # Between the env ids of one episode's segments, so that they never meet another episode's.
_NAME = "RLlib's old API stack"

ByEnv = dict[int, dict[AgentId, Any]]


class _Segment:
    """What RLlib takes for one episode."""

    def __init__(self, env_id: int) -> None:
        self.env_id = env_id
        self.untrained_steps = 0
        self.steps_of_newcomers = 0  # Steps in a row at which only agents on their first turn acted.
        self.live: set[AgentId] = set()
        # RLlib never empties the buffer of an agent that is done, and would train on its rows again in every later
        # fragment. So each last turn is kept for the end of the segment.
        self.endings: dict[AgentId, Turn] = {}

    @property
    def full(self) -> bool:
        if self.untrained_steps > MAX_UNTRAINED_STEPS or len(self.endings) >= MAX_FINISHED_AGENTS:
            return True
        return bool(self.endings) and self.steps_of_newcomers >= _MAX_STEPS_OF_NEWCOMERS


class _SegmentedEpisode:
    """An agent moves to the present segment at its next turn. An earlier segment ends when all of its agents have."""

    def __init__(self, step: Step) -> None:
        # RLlib never drops an env id, and fills a fragment for each one by itself. Small, reused ones keep its
        # memory flat and its fragments filling.
        self.present = _Segment(step.episode.index)
        self.earlier: list[_Segment] = []
        self.previous_step = step

    def add(self, step: Step, turns: dict[AgentId, Turn], poll: _PollResult) -> None:
        present = self.present
        if not step.episode.training_enabled:
            turns = {agent_id: _with_info(turn, "training_enabled", False) for agent_id, turn in turns.items()}
            present.untrained_steps += 1
        if present.full and not step.last:
            self.earlier.append(present)
            env_id, in_use = step.episode.index, {segment.env_id for segment in self.earlier}
            while env_id in in_use:
                env_id += _ENV_ID_STRIDE
            present = self.present = _Segment(env_id)
        if self.earlier:
            turns = self._move_to_present(dict(turns), poll)
        acting = {}
        present.steps_of_newcomers += 1
        for agent_id, turn in turns.items():
            if turn.done:
                present.live.discard(agent_id)
                present.endings[agent_id] = turn
            else:
                present.live.add(agent_id)
                acting[agent_id] = turn
                if not turn.first:
                    present.steps_of_newcomers = 0
        poll.add(present.env_id, present.endings if step.last else acting, step.last)

    def _move_to_present(self, turns: dict[AgentId, Turn], poll: _PollResult) -> dict[AgentId, Turn]:
        """Make each turn of an agent in an earlier segment its last there, and its first in the present one."""
        for segment in self.earlier:
            for agent_id in [agent_id for agent_id in turns if agent_id in segment.live]:
                turn = turns.pop(agent_id)
                segment.live.remove(agent_id)
                segment.endings[agent_id] = turn._replace(done=True)
                if not turn.done:
                    turns[agent_id] = turn._replace(reward=0.0, first=True)
            if not segment.live:
                poll.add(segment.env_id, segment.endings, last=True)
        self.earlier = [segment for segment in self.earlier if segment.live]
        return turns


class ExternalBaseEnv(BaseEnv):
    """Each poll holds whatever steps are waiting, and never waits for more."""

    def __init__(self, handle: EnvHandle) -> None:
        lacking = (Feature.REALTIME, Feature.FALLBACKS, Feature.BEST_ACTIONS)
        lacks = dict.fromkeys(lacking, versions.needs_runner)
        handle.attach(Capabilities(_NAME, lacks))
        self.external_env = handle.env
        self._handle = handle
        self._episodes: dict[EpisodeState, _SegmentedEpisode] = {}
        self._unanswered: dict[int, Step] = {}
        self._pause_log = PauseLog(handle)
        self._first_step = FirstStepWatch()
        self._start_gate = StartGate(handle)
        self._start_gate.set_wanted(True)
        self._abandoned = AbandonedEpisodeWatch(handle)
        self._sampler_watch: DeadSamplerWatch | None = None
        self._multi_agent = handle.schema.multi_agent
        self._has_offset = has_offset(self.action_space)

    @property
    def observation_space(self) -> Any:
        return self.external_env.observation_space

    @property
    def action_space(self) -> Any:
        return self.external_env.action_space

    def poll(self) -> tuple[ByEnv, ...]:
        try:
            steps = self._take(sys._getframe(1))
        except Exception as error:
            self._first_step.failed(error)
            raise
        poll = _PollResult(self._handle.last_schema)
        for step in steps:
            self._add(step, poll)
        if not poll.observations:  # RLlib cannot take an empty poll.
            return self.poll()
        return poll.as_tuple()

    def send_actions(self, action_dict: Mapping[int, Mapping[AgentId, Any]]) -> None:
        steps, actions = [], []
        for env_id, by_agent in action_dict.items():
            step = self._unanswered.pop(env_id, None)
            if step is not None:
                steps.append(step)
                actions.append(self._shifted(by_agent, from_zero) if self._has_offset else by_agent)
        self._handle.answer(steps, actions)

    def try_reset(self, env_id: int | None = None, **_: Any) -> Any:
        """Only the driver starts episodes."""
        return (None, None) if versions.HAS_TRUNCATION else None

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return {0: self.external_env} if as_dict else [self.external_env]

    def get_agent_ids(self) -> set[AgentId]:
        schema = self._handle.schema
        return set(schema.observation.table or ()) if schema.multi_agent else {SOLO}

    def stop(self) -> None:
        self._handle.supervisor.close_env()

    def _take(self, caller: FrameType) -> list[Step]:
        if self._sampler_watch is None:
            self._sampler_watch = DeadSamplerWatch(self._handle, caller)
            self._handle.begin()
        self._start_gate.wants_more()
        try:
            steps = self._pause_log.take_steps()
        except STOPS:
            self._sampler_watch.cancel()  # This error ends the sampler, and says why.
            raise
        if not all(step.first for step in steps):
            self._first_step.stepped()
        return steps

    def _add(self, step: Step, poll: _PollResult) -> None:
        episode, turns, handle = step.episode, step.turns, self._handle
        segmented = self._episodes.get(episode)
        if segmented is None:
            if step.last:
                return  # An interrupt took its only other step.
            segmented = self._episodes[episode] = _SegmentedEpisode(step)
        self._abandoned.note(step)
        if step.last:
            del self._episodes[episode]
            if segmented.previous_step.never_delivered:
                late = turns.keys() & segmented.previous_step.turns.keys()
                turns = {**turns, **{key: _with_info(turns[key], ACTION_APPLIED, False) for key in late}}
        segmented.previous_step = step
        if step.applied is not None and not handle.notices.said("applied"):
            handle.notices.once("applied", versions.applied_is_not_trained_on(_NAME))
        if episode.training_enabled and not self._multi_agent:  # RLlib lets go of its steps, so it needs no segments.
            poll.add(episode.index, turns, step.last)
        else:
            segmented.add(step, turns, poll)
        if not step.last:
            env_id = segmented.present.env_id
            self._unanswered[env_id] = step
            if step.actions is not None:
                # RLlib stores these on the env's scale, with the log-probability of the policy's own action.
                poll.logged[env_id] = self._shifted(step.actions, to_zero) if self._has_offset else dict(step.actions)

    def _shifted(self, actions: ByAgent, shift: Callable[[Any, Any], Any]) -> dict[AgentId, Any]:
        space_of = self._handle.schema.action.space_of
        return {agent_id: shift(action, space_of(agent_id)) for agent_id, action in actions.items()}


def _with_info(turn: Turn, key: str, value: object) -> Turn:
    return turn._replace(info={**turn.info, key: value})


class _PollResult:
    """The dicts that ``poll()`` returns, each by env id and then by agent id."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.observations: ByEnv = {}
        self.rewards: ByEnv = {}
        self.terminated: ByEnv = {}
        self.truncated: ByEnv = {}
        self.infos: ByEnv = {}
        self.logged: ByEnv = {}

    def add(self, env_id: int, turns: Mapping[AgentId, Turn], last: bool) -> None:
        # RLlib copies the episode's flag to each agent, so it may say terminated only if all are.
        terminated = last and all(turn.terminated for turn in turns.values())
        observations = self.observations[env_id] = {}
        rewards = self.rewards[env_id] = {}
        infos = self.infos[env_id] = {}
        terminateds = self.terminated[env_id] = {EVERYONE: terminated}
        truncateds = self.truncated[env_id] = {EVERYONE: last and not terminated}
        for agent_id, turn in turns.items():
            # RLlib's preprocessor raises on every hundredth observation that is outside its space.
            observations[agent_id] = self._schema.within_bounds(agent_id, turn.observation)
            rewards[agent_id] = turn.reward
            infos[agent_id] = turn.info
            terminateds[agent_id] = turn.terminated
            truncateds[agent_id] = turn.done and not turn.terminated

    def as_tuple(self) -> tuple[ByEnv, ...]:
        if versions.HAS_TRUNCATION:
            return self.observations, self.rewards, self.terminated, self.truncated, self.infos, self.logged
        # Ray 2.2 has one flag for both, and gym's convention is all that can tell them apart.
        for env_id, truncateds in self.truncated.items():
            for agent_id, truncated in truncateds.items():
                if truncated:
                    self.terminated[env_id][agent_id] = True
                    if agent_id != EVERYONE:
                        infos = self.infos[env_id]
                        infos[agent_id] = {**infos[agent_id], "TimeLimit.truncated": True}
        return self.observations, self.rewards, self.terminated, self.infos, self.logged
