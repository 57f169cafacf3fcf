"""An open episode of the driver's, written into RLlib's episode classes one chunk at a time."""

from __future__ import annotations

import abc
import copy
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from ...core.episode_state import EpisodeState, Step
from ...core.turns import SOLO, AgentId, Turn
from .gaps import Renumbering
from .metrics import AgentNames, EpisodeTotals, TotalsByAgent
from .served_env import ServedEnv

# RLlib's id is a fresh one, because drivers on different runners may use the same names.
DRIVERS_ID = "external_episode_id"

# Roughly the bytes that RLlib's classes take beside the observations and infos.
ROW_BYTES = 1_000
_AGENT_BYTES = 3_000
_POINTER_BYTES = 8


class AgentDecision(NamedTuple):
    """One agent's action, with what RLlib stores beside it."""

    action: Any  # On the policy's scale, as it is stored.
    for_env: Any  # On the env's scale. None if the driver has it already, from a snapshot.
    extras: dict[str, Any]  # The ``extra_model_outputs``, such as the log-probability.


class SnapshotRows(NamedTuple):
    """Steps that a snapshot decided, and what to store for them, by column."""

    steps: Sequence[Step]
    observations: list[Any]  # As the module saw them.
    rewards: list[float]
    infos: list[dict[Any, Any]]
    sizes: list[int]  # Each step's ``nbytes``.
    actions: list[Any]
    extras: dict[str, list[Any]]
    observation_space: Any  # None if the observations are as the driver gave them.

    def decision(self, row: int) -> AgentDecision:
        return AgentDecision(self.actions[row], None, {name: values[row] for name, values in self.extras.items()})


class EpisodeBuilder(abc.ABC):
    """Writes one episode. An action waits in ``decisions``, and is stored with the observation that follows it.

    Attributes:
        episode: The live chunk, which is an RLlib episode. None once the last chunk has been cut.
        turns: Those of the last step that was written, with each ``Discrete`` counted from 0.
        decisions: The actions that were chosen at that step.
        previous_decisions: The actions that led to it.
        in_batch: Whether the steps go into the backlog.
        scored: Whether the return counts in the metrics.
    """

    def __init__(self, state: EpisodeState, episode: Any, env: ServedEnv) -> None:
        episode.custom_data[DRIVERS_ID] = state.episode_id
        self._env = env
        self.state = state
        self.episode = episode
        self.index = state.index  # The ``env_index`` of callbacks.
        self.steps_written = 0
        self.turns: dict[AgentId, Turn] = {}
        self.decisions: dict[AgentId, AgentDecision] = {}
        self.previous_decisions: dict[AgentId, AgentDecision] = {}
        self.in_batch = state.training_enabled
        self.scored = True
        self.chosen_by_policy = 0

        # Of the chunks that have been cut.
        self.length = 0
        self.total_return = 0.0

        # Of the live chunk.
        self.has_rows = False  # At least one agent has completed an action in it.
        self.uncounted_steps = 0  # Not yet in the backlog's count.
        self.nbytes = 0
        self.starts_anew = False  # It must not be joined to the chunk before.

        # Kept here by the backlog.
        self.delivered_steps: int | None = 0  # Where the last chunk in a batch ends. None if that batch was lost.
        self.renumbering: Renumbering | None = None  # Since the last gap.
        self.earlier_chunks: deque[tuple[Any, int]] = deque()  # Each with its bytes, for ``on_episode_end``.
        self.earlier_bytes = 0

    def can_write(self, step: Step) -> bool:
        """False if an error or an interrupt has cost the step before this one, or the action chosen for it."""
        needs_no_action = step.first or (step.last and not step.terminated)
        if not (self.decisions or needs_no_action):
            return False
        skipped = step.number - self.steps_written
        # A step that is still unread when its episode closes is withdrawn, and the last step takes its place.
        return skipped == 0 or (skipped == 1 and step.last)

    def write(self, step: Step) -> int | None:
        """Add a step. Returns how many agents' actions it completed, or None if it added nothing."""
        self.turns = self._env.turns_of(step)
        self.previous_decisions = self.decisions
        self.decisions = {}
        self.steps_written += 1
        if not step.last and step.chooser != "driver":
            self.chosen_by_policy += 1
        if step.late:  # A fallback replaced the action that was counted at the step before.
            self.chosen_by_policy -= 1
        rows = self._write(step)
        if rows:
            self.has_rows = True
            self.nbytes += step.nbytes + rows * ROW_BYTES
        return rows

    def changes_columns(self, step: Step) -> bool:
        """Whether the step's row has other columns than the chunk, as when a module gives more while it explores."""
        return any(own.extra_model_outputs.keys() != extras.keys() for own, extras in self._completed_by(step))

    def refit_columns(self, step: Step) -> None:
        """Give a chunk that holds only its lookback the columns of the actions that ``step`` completes."""
        self.starts_anew = True
        for own, extras in self._completed_by(step):
            columns, lookback = own.extra_model_outputs, own.actions.lookback
            for name in columns.keys() - extras.keys():
                del columns[name]
            for name in extras.keys() - columns.keys():
                columns[name] = InfiniteLookbackBuffer([extras[name]] * lookback, lookback=lookback)

    @abc.abstractmethod
    def totals(self) -> EpisodeTotals:
        """Call it once the last chunk is cut."""

    def cut(self, lookback: int) -> Any:
        """Return the live chunk, and carry on in a new one unless the episode is done."""
        chunk = self.episode
        self.episode = None if chunk.is_done else self._successor(chunk, lookback)
        self.has_rows = False
        self.uncounted_steps = 0
        self.nbytes = 0
        self.starts_anew = False
        self.length += len(chunk)
        self.total_return += chunk.get_return()
        return chunk

    @abc.abstractmethod
    def _write(self, step: Step) -> int | None: ...

    @abc.abstractmethod
    def _completed_by(self, step: Step) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each agent's episode that has columns already, and those of the row that ``step`` will add to it."""

    def _successor(self, chunk: Any, lookback: int) -> Any:
        return chunk.cut(len_lookback_buffer=lookback)

    def _duration(self) -> float:
        return self.state.report.duration if self.state.report else 0.0


class SingleAgentBuilder(EpisodeBuilder):
    def __init__(self, state: EpisodeState, env: ServedEnv) -> None:
        episode = SingleAgentEpisode(observation_space=env.observation_space, action_space=env.action_space)
        super().__init__(state, episode, env)

    def extend(self, rows: SnapshotRows, start: int, stop: int) -> None:
        """As ``write`` and then ``set_decision`` for each row, at a fraction of the cost of RLlib's ``add_env_step``.

        None of the rows may be a first step, or have an action that was replaced.
        """
        episode, count = self.episode, stop - start
        episode.observations.data += rows.observations[start:stop]
        episode.rewards.data += rows.rewards[start:stop]
        episode.infos.data += rows.infos[start:stop]
        # Each observation completes the action before it, so the actions lag by one row.
        pending = self.decisions[SOLO]
        episode.actions.data += [pending.action, *rows.actions[start : stop - 1]]
        for name, values in rows.extras.items():
            if name not in episode.extra_model_outputs:
                episode.extra_model_outputs[name] = InfiniteLookbackBuffer()
            episode.extra_model_outputs[name].data += [pending.extras[name], *values[start : stop - 1]]
        episode.t += count
        episode._last_step_time = time.perf_counter()
        episode._start_time = episode._start_time or episode._last_step_time
        self.decisions = {SOLO: rows.decision(stop - 1)}
        self.steps_written += count
        self.chosen_by_policy += count
        self.has_rows = True
        self.nbytes += sum(rows.sizes[start:stop]) + count * ROW_BYTES

    def set_decision(self, rows: SnapshotRows, row: int) -> None:
        """Give the step that was just written the observation and the decision of its snapshot."""
        if rows.observation_space is not None:
            self.episode.observations.data[-1] = rows.observations[row]
            self.episode.observation_space = rows.observation_space
        self.decisions = {SOLO: rows.decision(row)}

    def _write(self, step: Step) -> int | None:
        turn, episode = self.turns[SOLO], self.episode
        if turn.first:
            episode.add_env_reset(turn.observation, turn.info)
            return 0
        decision = self.previous_decisions.get(SOLO)
        if turn.padding or decision is None:  # The episode ends, with no action since its last observation.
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
        return 1

    def _completed_by(self, step: Step) -> Iterator[tuple[Any, dict[str, Any]]]:
        if self.decisions and self.episode.extra_model_outputs:
            yield self.episode, self.decisions[SOLO].extras

    def totals(self) -> EpisodeTotals:
        return EpisodeTotals(self.length, self.total_return, self._duration())


class MultiAgentBuilder(EpisodeBuilder):
    def __init__(self, episode: EpisodeState, env: ServedEnv, module_of: Callable[..., str], names: AgentNames) -> None:
        super().__init__(episode, MultiAgentEpisode(agent_to_module_mapping_fn=module_of), env)
        self._name = names.of
        self._agent_returns: dict[str, float] = defaultdict(float)
        self._module_returns: dict[str, float] = defaultdict(float)
        self._agent_steps: dict[str, int] = defaultdict(int)

    def _write(self, step: Step) -> int | None:
        episode, decisions = self.episode, dict(self.previous_decisions)
        turns = {}
        for agent_id, turn in self.turns.items():
            # RLlib calls an action "hanging" while its agent waits for its next observation.
            acted = agent_id in decisions or agent_id in episode._hanging_actions_end
            if turn.first:
                episode.observation_space[agent_id], episode.action_space[agent_id] = self._env.spaces_of(agent_id)
                self.nbytes += _AGENT_BYTES + _POINTER_BYTES * episode.env_t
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
        # The flags are set by hand. If it were passed them, RLlib would end the episode when its last known agent
        # leaves as a new one joins.
        for agent_id, turn in step.turns.items():
            if turn.done:
                agent = episode.agent_episodes[agent_id]
                agent.is_terminated, agent.is_truncated = turn.terminated, turn.truncated
        if step.last:
            episode.is_terminated, episode.is_truncated = step.terminated, not step.terminated
        # RLlib notes each step for each agent, finished or not.
        self.nbytes += _POINTER_BYTES * len(episode.agent_episodes)
        if not turns:
            return None
        return len([turn for turn in turns.values() if not turn.first])

    def _completed_by(self, step: Step) -> Iterator[tuple[Any, dict[str, Any]]]:
        for agent_id in step.turns:
            own, decision = self.episode.agent_episodes.get(agent_id), self.decisions.get(agent_id)
            extras = decision.extras if decision else self.episode._hanging_extra_model_outputs_end.get(agent_id)
            if own is not None and own.extra_model_outputs and extras:
                yield own, extras

    def cut(self, lookback: int) -> Any:
        chunk = super().cut(lookback)
        for agent_id, agent in list(chunk.agent_episodes.items()):
            earned = agent.get_return()
            self._agent_returns[self._name(agent_id)] += earned
            self._module_returns[agent.module_id] += earned
            self._agent_steps[self._name(agent_id)] += len(agent)
            if not len(agent):  # The learner cannot take an agent with no step.
                del chunk.agent_episodes[agent_id]
        return chunk

    def totals(self) -> EpisodeTotals:
        by_agent = TotalsByAgent(dict(self._agent_returns), dict(self._module_returns), dict(self._agent_steps))
        return EpisodeTotals(self.length, self.total_return, self._duration(), by_agent)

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


def to_numpy(chunk: Any) -> None:
    """As ``chunk.to_numpy()``, which is slow for plain arrays: it stacks them in a Python loop."""
    if isinstance(chunk, SingleAgentEpisode) and len(chunk):
        for buffer in (chunk.observations, chunk.actions, *chunk.extra_model_outputs.values()):
            if not buffer.finalized and type(buffer.data[0]) is np.ndarray:
                buffer.data, buffer.finalized = np.array(buffer.data, buffer.data[0].dtype), True
    chunk.to_numpy()
