"""An open episode of the driver's, written into RLlib's episode classes one chunk at a time."""

from __future__ import annotations

import abc
import copy
from collections import defaultdict
from typing import Any, NamedTuple

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from ...core.ledger import SOLO, AgentId
from ...core.records import Record, Step

# RLlib's id is a fresh one, because drivers on different runners may use the same names.
DRIVERS_ID = "external_episode_id"


class Decision(NamedTuple):
    action: Any  # On the policy's scale, as it is stored.
    for_env: Any
    extras: dict[str, Any]


class Track(abc.ABC):
    """``episode`` is the live chunk. An action enters it with the observation that follows the action."""

    def __init__(self, record: Record, episode: Any, index: int) -> None:
        episode.custom_data[DRIVERS_ID] = record.episode_id
        self.record = record
        self.episode = episode
        self.index = index  # The ``env_index`` of callbacks: small, and unique among open episodes.
        self.decisions: dict[AgentId, Decision] = {}
        self.kept = record.training_enabled
        self.scored = True
        self.has_rows = False  # The live chunk holds at least one agent's step.
        self.uncounted = 0
        self.gaps = 0
        self.earlier_chunks: list[Any] = []
        self.length = 0
        self.total_return = 0.0

    @abc.abstractmethod
    def write(self, step: Step) -> int | None:
        """Add a step. Returns how many agents' actions it completed, or None if it added nothing."""

    @abc.abstractmethod
    def score(self) -> tuple[Any, ...]:
        """The arguments of the stock runner's ``_log_episode_metrics``, once the last chunk is cut."""

    def cut(self, lookback: int) -> Any:
        """Hand over the live chunk, and carry on in a successor unless it is done."""
        chunk = self.episode
        self.episode = None if chunk.is_done else self._successor(chunk, lookback)
        self.has_rows, self.uncounted = False, 0
        self.length += len(chunk)
        self.total_return += chunk.get_return()
        return chunk

    def _successor(self, chunk: Any, lookback: int) -> Any:
        return chunk.cut(len_lookback_buffer=lookback)

    def _duration(self) -> float:
        return self.record.report.duration if self.record.report else 0.0


class SingleAgentTrack(Track):
    def __init__(self, record: Record, index: int, env: Any, config: Any) -> None:
        episode = SingleAgentEpisode(observation_space=env.observation_space, action_space=env.action_space)
        super().__init__(record, episode, index)

    def write(self, step: Step) -> int | None:
        turn, episode = step.turns[SOLO], self.episode
        if turn.first:
            episode.add_env_reset(turn.observation, turn.info)
            return 0
        decision = self.decisions.pop(SOLO, None)
        if turn.padding or decision is None:
            episode.is_terminated, episode.is_truncated = turn.terminated, turn.truncated
            return None
        episode.add_env_step(
            turn.observation,
            decision.action,
            turn.reward,
            turn.info,
            terminated=turn.terminated,
            truncated=turn.done and not turn.terminated,
            extra_model_outputs=decision.extras,
        )
        self.has_rows = True
        return 1

    def score(self) -> tuple[Any, ...]:
        return self.length, self.total_return, self._duration()


class MultiAgentTrack(Track):
    def __init__(self, record: Record, index: int, env: Any, config: Any) -> None:
        episode = MultiAgentEpisode(agent_to_module_mapping_fn=config.policy_mapping_fn)
        super().__init__(record, episode, index)
        self._schema = env.port.schema
        self._agent_returns: dict[str, float] = defaultdict(float)
        self._module_returns: dict[str, float] = defaultdict(float)
        self._agent_steps: dict[str, int] = defaultdict(int)

    def write(self, step: Step) -> int | None:
        episode, decisions, self.decisions = self.episode, self.decisions, {}
        turns = {}
        for agent_id, turn in step.turns.items():
            acted = agent_id in decisions or agent_id in episode._hanging_actions_end
            if turn.first:
                episode.observation_space[agent_id] = self._schema.observation.space_of(agent_id)
                episode.action_space[agent_id] = self._schema.action.space_of(agent_id)
            elif turn.padding or not acted:
                decisions.pop(agent_id, None)
                episode._del_hanging(agent_id)
                continue
            turns[agent_id] = turn
        observations = {agent_id: turn.observation for agent_id, turn in turns.items()}
        infos = {agent_id: turn.info for agent_id, turn in turns.items()}
        if step.first:
            episode.add_env_reset(observations=observations, infos=infos)
        elif turns:
            episode.add_env_step(
                observations,
                {agent_id: decision.action for agent_id, decision in decisions.items()},
                {agent_id: turn.reward for agent_id, turn in turns.items()},
                infos,
                extra_model_outputs={agent_id: decision.extras for agent_id, decision in decisions.items()},
            )
        # Given the flags, RLlib would end the episode when its last known agent leaves as a new one joins.
        for agent_id, turn in step.turns.items():
            if turn.done:
                agent = episode.agent_episodes[agent_id]
                agent.is_terminated, agent.is_truncated = turn.terminated, turn.truncated
        if step.last:
            episode.is_terminated, episode.is_truncated = step.terminated, not step.terminated
        rows = sum(not turn.first for turn in turns.values())
        self.has_rows = self.has_rows or rows > 0
        return rows if turns else None

    def cut(self, lookback: int) -> Any:
        chunk = super().cut(lookback)
        for agent_id, agent in list(chunk.agent_episodes.items()):
            earned = agent.get_return()
            self._agent_returns[str(agent_id)] += earned
            self._module_returns[agent.module_id] += earned
            self._agent_steps[str(agent_id)] += len(agent)
            if not len(agent):  # The learner cannot take an agent with no step.
                del chunk.agent_episodes[agent_id]
        return chunk

    def score(self) -> tuple[Any, ...]:
        by_agent = (dict(self._agent_returns), dict(self._module_returns), dict(self._agent_steps))
        return self.length, self.total_return, self._duration(), *by_agent

    def _successor(self, chunk: Any, lookback: int) -> Any:
        """Cut each agent by itself.

        ``MultiAgentEpisode.cut`` looks back by env steps, so an agent that waits for its turn loses its
        recurrent state and its stacked frames.
        """
        live = {agent_id: agent for agent_id, agent in chunk.agent_episodes.items() if not agent.is_done}
        successor = MultiAgentEpisode(
            id_=chunk.id_,
            observation_space={agent_id: chunk.observation_space[agent_id] for agent_id in live},
            action_space={agent_id: chunk.action_space[agent_id] for agent_id in live},
            env_t_started=chunk.env_t,
            agent_t_started={agent_id: agent.t for agent_id, agent in live.items()},
            agent_module_ids={agent_id: agent.module_id for agent_id, agent in live.items()},
            agent_to_module_mapping_fn=chunk.agent_to_module_mapping_fn,
        )
        successor.custom_data.update(copy.deepcopy(chunk.custom_data))
        successor._len_lookback_buffers = env_lookback = min(lookback, chunk._len_lookback_buffers + len(chunk))
        for agent_id, agent in live.items():
            own = successor.agent_episodes[agent_id] = agent.cut(len_lookback_buffer=lookback)
            own.agent_id, own.module_id, own.multi_agent_episode_id = agent_id, agent.module_id, chunk.id_
            recent = chunk.env_t_to_agent_t[agent_id].data[-env_lookback - 1 :]
            successor.env_t_to_agent_t[agent_id] = InfiniteLookbackBuffer(recent, lookback=env_lookback)
            if agent_id in chunk._hanging_actions_end:
                for held in (
                    "_hanging_actions_end",
                    "_hanging_rewards_end",
                    "_hanging_extra_model_outputs_end",
                ):
                    getattr(successor, held)[agent_id] = getattr(chunk, held)[agent_id]
        return successor
