"""The multi-agent class: the same lifecycle, with upstream's argument names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .env import SafeExternalEnv
from .rllib import versions
from .values.schema import endings

ByAgent = Mapping[Any, Any]


class SafeExternalMultiAgentEnv(SafeExternalEnv, versions.UpstreamMultiAgentEnv):
    """A ``SafeExternalEnv`` whose observations, actions, rewards and infos are dicts by agent id.

    Agents may join, take turns and finish early. Each space is either one that all agents share, or a
    dict with one for each agent. Two ``Dict`` spaces with the same keys count as such dicts. A connector with a state
    for each agent, such as ``MeanStdFilter``, needs those, or the agents' ids in the attribute ``possible_agents``.
    """

    def get_action(
        self,
        episode_id: str,
        observation_dict: ByAgent,
        *,
        timeout: float | None = None,
        fallback: ByAgent | None = None,
    ) -> dict[Any, Any]:
        """Wait for an action for each agent that is given an observation and is not done.

        ``fallback`` has an action for each of those, and may have more.
        """
        actions = SafeExternalEnv.get_action(self, episode_id, observation_dict, timeout=timeout, fallback=fallback)
        return actions  # type: ignore[no-any-return]

    def log_action(self, episode_id: str, observation_dict: ByAgent, action_dict: ByAgent) -> None:
        """Record observations, and the action that the driver chose for each agent that is not done."""
        SafeExternalEnv.log_action(self, episode_id, observation_dict, action_dict)

    def log_returns(  # type: ignore[override]
        self,
        episode_id: str,
        reward_dict: ByAgent,
        info_dict: ByAgent | None = None,
        multiagent_done_dict: ByAgent | None = None,
        multiagent_terminated_dict: ByAgent | None = None,
        multiagent_truncated_dict: ByAgent | None = None,
    ) -> None:
        """Credit each agent's last action, and flag the agents that have finished.

        A flagged agent finishes with the next step, which may hold its last observation. Done means
        terminated, and the key ``"__all__"`` flags every agent. Only ``end_episode`` closes the episode.
        """
        handle = self._safe_external_env
        schema = handle.schema
        handle.lifecycle.keep_alive(episode_id)
        flags = endings(multiagent_done_dict, multiagent_terminated_dict, multiagent_truncated_dict)
        handle.lifecycle.credit(episode_id, schema.rewards(reward_dict), schema.infos(info_dict), flags)

    def end_episode(self, episode_id: str, observation_dict: ByAgent | None, *, truncated: bool = False) -> None:
        """Close the episode. An agent that is given no observation repeats its last, and keeps its reward."""
        SafeExternalEnv.end_episode(self, episode_id, observation_dict, truncated=truncated)
