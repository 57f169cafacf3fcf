"""Makes the chunks after a gap an episode of their own, since a replay buffer joins all chunks of one id."""

from __future__ import annotations

import itertools
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from ...core.turns import AgentId

_SKIP = MultiAgentEpisode.SKIP_ENV_TS_TAG


class Renumbering:
    """Gives chunks a new id, and counts their steps from the start of ``first``. Pass each to ``apply``, in order."""

    def __init__(self, first: Any) -> None:
        self._at_first_chunk = True
        if isinstance(first, MultiAgentEpisode):
            self._start: int = first.env_t_started
            self._agent_starts: dict[AgentId, int] = dict(first.agent_t_started)
        else:
            self._start = first.t_started

    def apply(self, chunk: Any) -> None:
        suffix = f"-{self._start}"
        chunk.id_ += suffix
        if not isinstance(chunk, MultiAgentEpisode):
            chunk.t_started, chunk.t = chunk.t_started - self._start, chunk.t - self._start
            return
        chunk.env_t_started, chunk.env_t = chunk.env_t_started - self._start, chunk.env_t - self._start
        for agent_id, times in chunk.env_t_to_agent_t.items():
            agent, start = chunk.agent_episodes.get(agent_id), self._agent_starts.get(agent_id)
            if start is not None and self._at_first_chunk:
                _count_from_zero(times)
            elif start and agent is not None and agent.t in times.data:
                # These count from the start of the episode. On Ray 2.53 they count within the chunk, and can stay.
                times.data = [t if t == _SKIP else t - start for t in times.data]
        for agent_id, agent in chunk.agent_episodes.items():
            start = self._agent_starts.get(agent_id, 0)
            agent.id_, agent.multi_agent_episode_id = agent.id_ + suffix, chunk.id_
            agent.t_started, agent.t = agent.t_started - start, agent.t - start
            chunk.agent_t_started[agent_id] = agent.t_started
        self._at_first_chunk = False


def _count_from_zero(times: Any) -> None:
    """Renumber one agent's steps, so that its latest observation before the chunk is number 0.

    ``times`` has the agent's step for each of the env's, or ``_SKIP`` where it had no turn. A replay buffer looks up
    each step that it samples there.
    """
    past = times.data[: times.lookback + 1]
    if all(t == _SKIP for t in past):  # It has been waiting for its turn since before the gap.
        past[-1] = 0
    numbers = itertools.count(1 - sum(t != _SKIP for t in past))
    times.data = [t if t == _SKIP else next(numbers) for t in past + times.data[len(past) :]]
