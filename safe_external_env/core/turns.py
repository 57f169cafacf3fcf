"""One episode's data between two steps: which reward, info and ending go with which observation.

A single-agent episode is an episode with the one agent ``SOLO``.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from ..errors import InvalidStepError

AgentId = Hashable
SOLO: AgentId = "agent0"  # The name that RLlib's old API stack gives to a lone agent.
EVERYONE = "__all__"
REPEATED = "observation_repeated"  # In the info of a last turn that had no new observation.
MAX_FINISHED_AGENTS = 10_000


class Turn(NamedTuple):
    """An agent's observation, with the reward and info that its previous action earned. Copy the info to edit it.

    Attributes:
        first: The agent has had no action yet.
        done: The agent takes no more actions.
        padding: The episode closed before anything came of the previous action. A sampler may drop that action.
    """

    observation: Any
    reward: float
    info: dict[Any, Any]
    first: bool
    done: bool = False
    terminated: bool = False
    padding: bool = False

    @property
    def truncated(self) -> bool:
        return self.done and not self.terminated


class _Agent:
    """One agent's next turn, so far."""

    __slots__ = ("acted", "info", "observation", "observed_since_action", "reward", "rewarded", "terminated")

    def __init__(self) -> None:
        self.acted = False
        self.observation: Any = None
        self.observed_since_action = False
        self.reward = 0.0
        self.rewarded = False
        self.info: dict[Any, Any] = {}
        self.terminated: bool | None = None  # None until the agent is flagged as done.

    def begin_next_turn(self) -> None:
        self.acted = True
        self.reward = 0.0
        self.rewarded = False
        self.info = {}


class TurnBuffer:
    """Gathers what the driver logs for each agent, until the agent's next observation makes a ``Turn`` of it.

    Not thread-safe: the lifecycle calls it under its lock.
    """

    __slots__ = ("_agents", "_leaving", "finished", "total_reward")

    def __init__(self) -> None:
        self.total_reward = 0.0
        self._agents: dict[AgentId, _Agent] = {}
        self._leaving: dict[AgentId, _Agent] = {}  # Flagged as done; the next step says so.
        self.finished: OrderedDict[AgentId, None] = OrderedDict()

    def credit(self, rewards: Mapping[AgentId, float], infos: Mapping[AgentId, dict[Any, Any]]) -> bool:
        """Hold rewards and infos for each agent's next turn. False if a reward was for an agent that has finished."""
        all_kept = True
        for agent_id, reward in rewards.items():
            self.total_reward += reward
            if agent_id in self.finished:
                if reward != 0:
                    all_kept = False
                continue
            agent = self._agent(agent_id)
            if agent.acted:  # No action earned a reward that comes before the first.
                agent.reward += reward
                agent.rewarded = True
        for agent_id, info in infos.items():
            if agent_id not in self.finished:
                self._agent(agent_id).info.update(info)
        return all_kept

    def flag_done(self, endings: Mapping[AgentId, bool]) -> None:
        """Flag agents as terminated (True) or truncated (False). An agent's own flag beats ``__all__``."""
        if EVERYONE in endings:
            others = (agent_id for agent_id in self._agents if agent_id not in self._leaving)
            endings = {**dict.fromkeys(others, endings[EVERYONE]), **endings}
        for agent_id, terminated in endings.items():
            if agent_id != EVERYONE and agent_id not in self.finished:
                agent = self._leaving[agent_id] = self._agent(agent_id)
                agent.terminated = terminated

    def held(self) -> dict[AgentId, Turn]:
        """What each agent's next turn holds so far, beside its latest observation."""
        return {key: Turn(a.observation, a.reward, a.info, not a.acted) for key, a in self._agents.items()}

    def check(
        self,
        observations: Mapping[AgentId, Any],
        logged: Mapping[AgentId, Any] | None,
        fallback: Mapping[AgentId, Any] | None,
    ) -> None:
        """Raise if ``observe`` could not take these."""
        if self.finished:
            for agent_id in observations:
                if agent_id in self.finished:
                    raise InvalidStepError(
                        f"Agent {agent_id!r} finished in an earlier step. Leave it out of the observations, "
                        "or let it rejoin under a new id."
                    )
        if logged is not None:
            acting = observations.keys() - self._leaving.keys()
            if not acting <= logged.keys() <= observations.keys():
                raise InvalidStepError(
                    f"log_action got actions for agents {list(logged)}, but the agents that observe and are "
                    f"not done are {list(acting)}. Pass one action for each of those."
                )
        if fallback is not None:
            missing = observations.keys() - self._leaving.keys() - fallback.keys()
            if missing:
                raise InvalidStepError(f"The fallback lacks the agents {list(missing)}. Give one to each that acts.")

    def observe(self, observations: Mapping[AgentId, Any]) -> dict[AgentId, Turn]:
        """The turns of the next step. Empty if no agent acts; then all is held for a later step."""
        turns = {}
        for agent_id, observation in observations.items():
            agent = self._agent(agent_id)
            agent.observation = observation
            if agent.terminated is not None:  # It is leaving, and this is its last observation.
                agent.observed_since_action = True
                continue
            turns[agent_id] = Turn(observation, agent.reward, agent.info, not agent.acted)
            agent.begin_next_turn()
        if turns and self._leaving:
            turns.update(self._let_leave())
        return turns

    def _let_leave(self) -> dict[AgentId, Turn]:
        """The last turns of the agents that are flagged as done."""
        turns = {}
        for agent_id, agent in self._leaving.items():
            if agent.acted:
                turns[agent_id] = _last_turn(agent, terminated=False, may_be_padding=False)
            del self._agents[agent_id]
            self.finished[agent_id] = None
            if len(self.finished) > MAX_FINISHED_AGENTS:
                self.finished.popitem(last=False)
        self._leaving.clear()
        return turns

    def retract(self, turns: Mapping[AgentId, Turn]) -> None:
        """Take back a step that no sampler has read, so that ``finish`` can close with its data."""
        for agent_id, turn in turns.items():
            agent = self._agent(agent_id)
            agent.acted = not turn.first
            agent.observation, agent.observed_since_action = turn.observation, True
            agent.reward += turn.reward
            agent.info = {**turn.info, **agent.info}
            if turn.done:
                agent.terminated = turn.terminated

    def finish(
        self,
        observations: Mapping[AgentId, Any],
        *,
        terminated: bool,
        abandoned: bool,
        unanswered: Collection[AgentId],
    ) -> dict[AgentId, Turn]:
        """The last turn of each agent that has acted.

        Args:
            abandoned: The episode closed without ``end_episode``.
            unanswered: Agents whose last action never reached the driver, so nothing came of it.
        """
        turns = {}
        for agent_id, agent in self._agents.items():
            if agent.acted:
                if agent_id in observations and agent_id not in unanswered:
                    agent.observation, agent.observed_since_action = observations[agent_id], True
                turns[agent_id] = _last_turn(agent, terminated, abandoned or agent_id in unanswered)
        self._agents.clear()
        self._leaving.clear()
        self.finished.clear()
        return turns

    def _agent(self, agent_id: AgentId) -> _Agent:
        """An agent joins when it is first named."""
        agent = self._agents.get(agent_id)
        if agent is None:
            agent = self._agents[agent_id] = _Agent()
        return agent


def _last_turn(agent: _Agent, terminated: bool, may_be_padding: bool) -> Turn:
    """``terminated`` is the episode's. An agent's own flag comes before it."""
    padding = may_be_padding and not agent.observed_since_action and not agent.rewarded and agent.terminated is None
    info = agent.info if agent.observed_since_action else {**agent.info, REPEATED: True}
    terminated = terminated if agent.terminated is None else agent.terminated
    return Turn(agent.observation, agent.reward, info, first=False, done=True, terminated=terminated, padding=padding)
