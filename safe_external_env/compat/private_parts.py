"""Read-only answers for subclasses that look into upstream's private tables, as public ones do."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from ..core.episode_state import EpisodeState
from ..core.turns import SOLO
from ..rllib import versions
from .subclassing import not_initialised

# Upstream's names for what an episode holds between two steps, and the fields of our Turn that hold the same.
_TURN_FIELDS = {"cur_reward": "reward", "cur_info": "info", "new_observation": "observation"}
_BEFORE_THE_FIRST_CALL: dict[str, Any] = {"reward": 0.0, "info": {}, "observation": None}


class PrivateParts:
    _safe_external_env: Any

    @property
    def _episodes(self) -> Mapping[str, object]:
        return _OpenEpisodes(self._safe_external_env)

    @_episodes.setter
    def _episodes(self, value: object) -> None:
        # Upstream's constructor sets this. A subclass that still calls that one is told which line to change.
        if sys._getframe(1).f_globals.get("__name__") == versions.UpstreamEnv.__module__:
            raise not_initialised(self)
        raise AttributeError("`_episodes` is read-only. Close episodes with end_episode() or idle_timeout.")

    @property
    def _finished(self) -> Collection[str]:
        return self._safe_external_env.lifecycle.history.closed.keys()  # type: ignore[no-any-return]

    def _get(self, episode_id: str) -> object:
        handle = self._safe_external_env
        with handle.lifecycle.lock:
            return _EpisodeView(handle, handle.lifecycle.renew(episode_id))


class _OpenEpisodes(Mapping[str, object]):
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getitem__(self, episode_id: str) -> object:
        return _EpisodeView(self._handle, self._handle.lifecycle.open[episode_id])

    def __iter__(self) -> Iterator[str]:
        with self._handle.lifecycle.lock:
            return iter(list(self._handle.lifecycle.open))

    def __len__(self) -> int:
        return len(self._handle.lifecycle.open)


class _EpisodeView:
    def __init__(self, handle: Any, episode: EpisodeState) -> None:
        # Through vars(), since __setattr__ refuses.
        vars(self).update(_handle=handle, _state=episode, multiagent=handle.schema.multi_agent)
        vars(self).update(episode_id=episode.episode_id, training_enabled=episode.training_enabled)

    def __getattr__(self, name: str) -> Any:
        field = _TURN_FIELDS.get(name.removesuffix("_dict"))
        if field is None or name.endswith("_dict") != self.multiagent:
            raise AttributeError(
                f"An episode has no `{name}`. It answers {', '.join(_TURN_FIELDS)}, each with _dict for several "
                "agents. For the rest, use open_episodes() and the report of on_episode_closed()."
            )
        with self._handle.lifecycle.lock:
            held = {agent_id: getattr(turn, field) for agent_id, turn in self._state.turn_buffer.held().items()}
        if self.multiagent:
            return copy.deepcopy(held)
        return copy.deepcopy(held.get(SOLO, _BEFORE_THE_FIRST_CALL[field]))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"An episode's `{name}` is read-only. Use log_returns(), get_action() or end_episode().")
