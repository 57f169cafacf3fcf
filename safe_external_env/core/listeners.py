"""The one way to hear what happens in an env. The recorder and both ends of a connection are listeners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from .episode_state import ByAgent, EpisodeState
from .turns import AgentId

ChosenBy = Literal["policy", "driver", "fallback"]


class Listener:
    """Override what you need, and pass an instance to ``Lifecycle.listen``.

    All but ``env_closed`` run under the lifecycle's lock, mostly in the driver's thread. One that blocked would
    freeze every episode, and one that raised would leave a change half made, so hand any real work to a thread.
    Values are by agent id. The sampler gets the same objects, so copy what you keep. ``now`` is the env's clock.
    """

    def start_failed(self, episode: EpisodeState) -> None:
        """Its start raised, so the episode will never open."""

    def opened(self, episode: EpisodeState, now: float) -> None:
        pass

    def observed(self, episode: EpisodeState, observations: ByAgent, now: float) -> None:
        """No policy has seen these yet. ``acted`` follows, unless the episode closes first or no agent is to act."""

    def acted(
        self,
        episode: EpisodeState,
        actions: ByAgent,
        chosen_by: ChosenBy,
        latency: float,
        weights_version: int | None,
        now: float,
    ) -> None:
        """The driver has these actions, after a wait of ``latency`` seconds."""

    def replaced(self, episode: EpisodeState, actions: ByAgent, fallback: bool) -> None:
        """The device got these in place of the last: by ``log_applied``, or as the ``fallback`` of a client."""

    def credited(
        self, episode: EpisodeState, rewards: Mapping[AgentId, float], infos: ByAgent, endings: Mapping[AgentId, bool]
    ) -> None:
        """``endings`` has True for each agent that has terminated, and False for each that is truncated."""

    def closed(self, episode: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        """``episode.report`` is set, and the hook has not begun. ``observations`` are the last, if any were given."""

    def hook_returned(self, episode: EpisodeState) -> None:
        pass

    def pauses_changed(self) -> None:
        """``Lifecycle.pause_reasons()`` or ``starts_held`` has changed. No start has acted on that yet."""

    def env_closed(self) -> None:
        """The env's hooks are done, and the process may be about to end. It may block briefly, and come twice."""
