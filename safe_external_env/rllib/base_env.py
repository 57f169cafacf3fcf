"""Sampler 2: a ``BaseEnv`` for RLlib's old API stack, from Ray 2.2 on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ray.rllib.env.base_env import BaseEnv

from ..core.ledger import EVERYONE, SOLO, AgentId, Turn
from ..core.records import Record, Step
from ..core.terms import Feature, Terms
from ..port import Port
from . import versions

# RLlib keeps every step of an open episode, trained on or not. So it is shown an untrained episode as a
# series of episodes of this length.
UNTRAINED_STRETCH = 1_000

ByEnv = dict[int, dict[AgentId, Any]]


class _Slot:
    """An episode as RLlib knows it, under a small env id that is used again afterwards."""

    __slots__ = ("endings", "env_id", "latest", "length")

    def __init__(self, env_id: int) -> None:
        self.env_id = env_id
        self.endings: dict[AgentId, Turn] = {}  # Of agents that finished before the episode.
        self.length = 0
        self.latest: dict[AgentId, Any] = {}  # Untrained only: the last observation of each live agent.


class ExternalBaseEnv(BaseEnv):
    """Each poll holds whatever steps are waiting, and never waits for more."""

    def __init__(self, port: Port) -> None:
        lacking = (Feature.REALTIME, Feature.FALLBACKS, Feature.BEST_ACTIONS)
        lacks = dict.fromkeys(lacking, lambda problem: versions.needs_runner(problem, port.schema.multi_agent))
        port.attach(Terms("RLlib's old API stack", lacks))
        self.external_env = port.env
        self._port = port
        self._slots: dict[Record, _Slot] = {}
        self._unanswered: dict[int, Step] = {}
        self._sampling = False

    @property
    def observation_space(self) -> Any:
        return self.external_env.observation_space

    @property
    def action_space(self) -> Any:
        return self.external_env.action_space

    def poll(self) -> tuple[ByEnv, ...]:
        if not self._sampling:
            self._port.begin()
            self._sampling = True
        poll = _Poll(self._port)
        while not poll.observations:
            for step in self._port.take():
                self._add(step, poll)
        return poll.result()

    def send_actions(self, action_dict: Mapping[int, Mapping[AgentId, Any]]) -> None:
        steps, actions = [], []
        for env_id, by_agent in action_dict.items():
            step = self._unanswered.pop(env_id, None)
            if step is not None:
                steps.append(step)
                actions.append(by_agent)
        self._port.answer(steps, actions)

    def try_reset(self, env_id: int | None = None, **_: Any) -> Any:
        """Only the driver starts episodes."""
        return (None, None) if versions.HAS_TRUNCATION else None

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return {0: self.external_env} if as_dict else [self.external_env]

    def get_agent_ids(self) -> set[AgentId]:
        schema = self._port.schema
        return set(schema.observation.table or ()) if schema.multi_agent else {SOLO}

    def stop(self) -> None:
        self._port.close()

    def _add(self, step: Step, poll: _Poll) -> None:
        episode, turns = step.episode, step.turns
        slot = self._slots.get(episode)
        if slot is None:
            # RLlib never drops an env id, and fills a fragment for each one by itself. Small, reused
            # ones keep its memory flat and its fragments filling.
            slot = self._slots[episode] = _Slot(episode.index)
        if not episode.training_enabled:
            slot, turns = self._stretch(step, slot, poll)
        elif slot.endings or len(turns) > 1:
            turns = _hold_early_endings(step, slot)
        if step.last:
            del self._slots[episode]
        else:
            self._unanswered[slot.env_id] = step
            if step.actions is not None:
                poll.logged[slot.env_id] = dict(step.actions)
        poll.add(slot.env_id, turns, step.last)

    def _stretch(self, step: Step, slot: _Slot, poll: _Poll) -> tuple[_Slot, dict[AgentId, Turn]]:
        """Mark an untrained step, and move its episode to a new slot when the present one is full."""
        slot.length += 1
        if slot.length > UNTRAINED_STRETCH and not step.last:
            poll.add(slot.env_id, _closing_turns(slot, step), last=True)
            self._port.renumber(step.episode)
            slot = self._slots[step.episode] = _Slot(step.episode.index)
        # An agent that has not acted in this stretch has nothing to finish in it.
        turns = {a: turn for a, turn in step.turns.items() if not turn.done or a in slot.latest}
        for agent_id, turn in turns.items():
            reward = turn.reward if agent_id in slot.latest else 0.0
            turns[agent_id] = turn._replace(reward=reward, info={**turn.info, "training_enabled": False})
            if turn.done:
                del slot.latest[agent_id]
            else:
                slot.latest[agent_id] = turn.observation
        return slot, turns


def _hold_early_endings(step: Step, slot: _Slot) -> dict[AgentId, Turn]:
    """Keep an agent's last turn for the episode's last step.

    RLlib never empties the buffer of an agent that is done, and would train on its rows again in every
    later fragment of the episode.
    """
    if step.last:
        return {**slot.endings, **step.turns}
    slot.endings.update((agent_id, turn) for agent_id, turn in step.turns.items() if turn.done)
    return {agent_id: turn for agent_id, turn in step.turns.items() if not turn.done}


def _closing_turns(slot: _Slot, step: Step) -> dict[AgentId, Turn]:
    turns = {}
    for agent_id, observation in slot.latest.items():
        reward = step.turns[agent_id].reward if agent_id in step.turns else 0.0
        turns[agent_id] = Turn(observation, reward, {"training_enabled": False}, first=False, done=True)
    return turns


class _Poll:
    __slots__ = (
        "_schema",
        "infos",
        "logged",
        "observations",
        "rewards",
        "terminated",
        "truncated",
    )

    def __init__(self, port: Port) -> None:
        self._schema = port.schema
        self.observations: ByEnv = {}
        self.rewards: ByEnv = {}
        self.terminated: ByEnv = {}
        self.truncated: ByEnv = {}
        self.infos: ByEnv = {}
        self.logged: ByEnv = {}

    def add(self, env_id: int, turns: Mapping[AgentId, Turn], last: bool) -> None:
        if len(turns) == 1 and not last and not self._schema.overshot:  # Nearly every step; the same, faster.
            [(agent_id, turn)] = turns.items()
            self.observations[env_id] = {agent_id: turn.observation}
            self.rewards[env_id] = {agent_id: turn.reward}
            self.infos[env_id] = {agent_id: turn.info}
            self.terminated[env_id] = {EVERYONE: False}
            self.truncated[env_id] = {EVERYONE: False}
            return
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

    def result(self) -> tuple[ByEnv, ...]:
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
