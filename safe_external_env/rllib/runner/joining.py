"""Makes the chunks after a gap an episode of their own, since a replay buffer joins all chunks of one id."""

from __future__ import annotations

from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from ...core.ledger import AgentId

_SKIP = MultiAgentEpisode.SKIP_ENV_TS_TAG


class Sequel:
    """The episode that begins with ``first``. Each of its chunks is passed to ``adopt``, in order."""

    def __init__(self, first: Any) -> None:
        self._first = True
        if isinstance(first, MultiAgentEpisode):
            self._start: int = first.env_t_started
            self._agent_starts: dict[AgentId, int] = dict(first.agent_t_started)
        else:
            self._start = first.t_started

    def adopt(self, chunk: Any) -> None:
        suffix = f"-{self._start}"
        chunk.id_ += suffix
        if not isinstance(chunk, MultiAgentEpisode):
            chunk.t_started, chunk.t = chunk.t_started - self._start, chunk.t - self._start
            return
        chunk.env_t_started, chunk.env_t = chunk.env_t_started - self._start, chunk.env_t - self._start
        for agent_id, agent in chunk.agent_episodes.items():
            start = self._agent_starts.get(agent_id, 0)
            agent.id_, agent.multi_agent_episode_id = agent.id_ + suffix, chunk.id_
            agent.t_started, agent.t = agent.t_started - start, agent.t - start
            chunk.agent_t_started[agent_id] = agent.t_started
        # The buffer looks up each of an agent's steps here, counting from 0.
        for agent_id, times in chunk.env_t_to_agent_t.items():
            if agent_id in self._agent_starts:
                start = self._agent_starts[agent_id]
                times.data = [t if t == _SKIP else t - start for t in times.data]
                if self._first and 0 not in times.data:  # It has been waiting for its turn since before the gap.
                    times.data[times.lookback] = 0
        self._first = False
