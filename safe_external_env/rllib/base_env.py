"""Sampler 2: a ``BaseEnv`` for RLlib's old API stack, from Ray 2.2 on."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import Any

from ray.rllib.env.base_env import BaseEnv

from ..core.ledger import EVERYONE, SOLO, AgentId, Turn
from ..core.records import Record, Step
from ..process.driver import Driver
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

    def __init__(self, driver: Driver) -> None:
        if driver.realtime:
            problem = "RLlib's old API stack makes the driver wait for the learner. Drop realtime=True"
            raise versions.needs_runner(problem, driver.schema.multi_agent)
        self.external_env = driver.env
        self._driver = driver
        self._slots: dict[Record, _Slot] = {}
        self._unanswered: dict[int, Step] = {}
        # RLlib never drops an env id, and fills a fragment for each one by itself. Reusing the lowest
        # keeps its memory flat and its fragments filling.
        self._free_ids: list[int] = []
        self._ids_made = 0
        self._sampling = False

    @property
    def observation_space(self) -> Any:
        return self.external_env.observation_space

    @property
    def action_space(self) -> Any:
        return self.external_env.action_space

    def poll(self) -> tuple[ByEnv, ...]:
        if not self._sampling:
            self._driver.begin_sampling()
            self._sampling = True
        poll = _Poll(self._driver)
        while not poll.observations:
            for step in self._driver.lifecycle.handoff.take():
                self._add(step, poll)
        for env_id in poll.finished:  # Only now, or two episodes would share an id in one poll.
            heapq.heappush(self._free_ids, env_id)
        return poll.result()

    def send_actions(self, action_dict: Mapping[int, Mapping[AgentId, Any]]) -> None:
        steps, actions = [], []
        for env_id, by_agent in action_dict.items():
            step = self._unanswered.pop(env_id, None)
            if step is not None:
                steps.append(step)
                actions.append(by_agent)
        self._driver.answer(steps, actions)

    def try_reset(self, env_id: int | None = None, **_: Any) -> Any:
        """Only the driver starts episodes."""
        return (None, None) if versions.HAS_TRUNCATION else None

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return {0: self.external_env} if as_dict else [self.external_env]

    def get_agent_ids(self) -> set[AgentId]:
        schema = self._driver.schema
        return set(schema.observation.table or ()) if schema.multi_agent else {SOLO}

    def stop(self) -> None:
        self._driver.shut()

    def _add(self, step: Step, poll: _Poll) -> None:
        episode, turns = step.episode, step.turns
        slot = self._slots.get(episode)
        if slot is None:
            if episode.report is not None and episode.report.steps == 0:
                return  # Closed, with no action, since the step was queued.
            slot = self._slots[episode] = self._new_slot()
        if not episode.training_enabled:
            slot, turns = self._stretch(step, slot, poll)
        elif slot.endings or len(turns) > 1:
            turns = _hold_early_endings(step, slot)
        if step.last:
            del self._slots[episode]
        else:
            self._unanswered[slot.env_id] = step
            if step.logged is not None:
                poll.logged[slot.env_id] = dict(step.logged)
        poll.add(slot.env_id, turns, step.last)

    def _new_slot(self) -> _Slot:
        if self._free_ids:
            return _Slot(heapq.heappop(self._free_ids))
        self._ids_made += 1
        return _Slot(self._ids_made - 1)

    def _stretch(self, step: Step, slot: _Slot, poll: _Poll) -> tuple[_Slot, dict[AgentId, Turn]]:
        """Mark an untrained step, and move its episode to a new slot when the present one is full."""
        for turn in step.turns.values():
            turn.info["training_enabled"] = False
        slot.length += 1
        if slot.length > UNTRAINED_STRETCH and not step.last:
            poll.add(slot.env_id, _closing_turns(slot, step), last=True)
            slot = self._slots[step.episode] = self._new_slot()
        # An agent that has not acted in this stretch has nothing to finish in it.
        turns = {a: turn for a, turn in step.turns.items() if not turn.done or a in slot.latest}
        for agent_id, turn in turns.items():
            if turn.done:
                del slot.latest[agent_id]
                continue
            if agent_id not in slot.latest:
                turn.reward = 0.0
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
        turn = turns[agent_id] = Turn(observation, reward, {"training_enabled": False}, first=False)
        turn.done = True
    return turns


class _Poll:
    __slots__ = (
        "_schema",
        "finished",
        "infos",
        "logged",
        "observations",
        "rewards",
        "terminated",
        "truncated",
    )

    def __init__(self, driver: Driver) -> None:
        self._schema = driver.schema
        self.observations: ByEnv = {}
        self.rewards: ByEnv = {}
        self.terminated: ByEnv = {}
        self.truncated: ByEnv = {}
        self.infos: ByEnv = {}
        self.logged: ByEnv = {}
        self.finished: list[int] = []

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
        if last:
            self.finished.append(env_id)

    def result(self) -> tuple[ByEnv, ...]:
        if versions.HAS_TRUNCATION:
            return self.observations, self.rewards, self.terminated, self.truncated, self.infos, self.logged
        # Ray 2.2 has one flag for both, and gym's convention is all that can tell them apart.
        for env_id, truncateds in self.truncated.items():
            for agent_id, truncated in truncateds.items():
                if truncated:
                    self.terminated[env_id][agent_id] = True
                    if agent_id != EVERYONE:
                        self.infos[env_id][agent_id]["TimeLimit.truncated"] = True
        return self.observations, self.rewards, self.terminated, self.infos, self.logged
