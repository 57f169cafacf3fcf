"""Makes the driver's calls on a server's env, on behalf of the drivers on other machines.

It needs a few calls that an ordinary driver does not. Each goes through the env's public method where there is one,
so that a subclass's overrides and every check apply. ``get_action`` and a plain ``log_action`` need nothing extra, so
``requests.py`` calls those on the env.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from ...core import overrides
from ...core.capabilities import Feature
from ...core.episode_state import Abort, EpisodeState
from ...core.get_action import ChosenActions
from ...core.reports import Outcome
from ...core.turns import SOLO
from ...errors import SafeExternalEnvError
from ...samplers.interface import handle_of
from ...values.schema import Schema


class RemoteDriver:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._handle = handle_of(env)
        self._lifecycle = self._handle.lifecycle

    @property
    def max_concurrent(self) -> int | None:
        return self._lifecycle.slots.limit

    @property
    def idle_timeout(self) -> float | None:
        length = self._lifecycle.leases.length
        return length if length < math.inf else None

    @property
    def action_timeout(self) -> float | None:
        return self._lifecycle.action_timeout

    def refusal(self, feature: Feature) -> str | None:
        """Why the env's sampler cannot do this, or None if it can. It names no episode."""
        try:
            self._lifecycle.capabilities.require(feature)
        except SafeExternalEnvError as error:
            return str(error)
        return None

    def start(
        self,
        episode_id: str,
        training_enabled: Any = True,
        *,
        timeout: Any = None,
        explore: Any = None,
        started_at: str,
        rig: str | None = None,
        hold_slot: bool = False,
        pause_reason: Callable[[], str | None] | None = None,
    ) -> EpisodeState:
        """As ``start_episode``.

        Args:
            hold_slot: The episode keeps its slot until ``release_slot`` too.
            pause_reason: Says why this start is paused, or None, in place of the env's pauses. It is called under the
                env's lock. Call ``recheck_starts`` when its answer may have changed.
        """
        options = {name: value for name, value in (("timeout", timeout), ("explore", explore)) if value is not None}
        for_episode = {"rig": rig, "also_held": "at its client" if hold_slot else None, "pause_reason": pause_reason}
        request = overrides.StartRequest(options, started_at, for_episode=for_episode)
        kept = None
        try:
            _, kept = self._handle.start_requests.start(request, episode_id, training_enabled)
            return kept
        except BaseException as error:  # Such as from an override, after its super() had opened the episode.
            self._handle.abort([state for state in request.episodes if state.opened_at is not None], error)
            raise
        finally:
            for state in request.episodes:
                if state is not kept:  # No client knows of it, so none would ever release its slot.
                    self.release_slot(state)

    def release_slot(self, state: EpisodeState) -> None:
        """The client's hook has returned, or the client is gone. It may come before the close, and more than once."""
        self._lifecycle.release_slot(state)

    def recheck_starts(self) -> None:
        self._lifecycle.recheck_starts()

    def keep_alive(self, episode_id: str) -> None:
        self._lifecycle.keep_alive(episode_id)

    def log_info(self, episode_id: str, info: Any) -> None:
        """As ``log_returns`` with no reward. Even a reward of 0 would say that something came of the last action."""
        self._lifecycle.credit(episode_id, {}, self._handle.schema.infos(info))

    def log_fallback(self, episode_id: str, action: Any) -> None:
        """The last action reached the client too late, and its driver used this one."""
        self._lifecycle.replace_with_fallback(episode_id, self._handle.schema.actions(action))

    def note_unreceived(self, episode_id: str) -> None:
        """The last action never reached the client's driver, so it does not count as a step."""
        self._lifecycle.note_unreceived(episode_id)

    def log_decided(
        self,
        episode_id: str,
        observation: Any,
        action: Any,
        decision: Any,
        *,
        wait_until_read: bool = False,
        latency: float | None = None,
        client_times_out: bool = False,
    ) -> None:
        """As ``log_action``, for an action that the client's snapshot of the policy chose. See ``ChosenActions``.

        Args:
            client_times_out: The client enforces ``action_timeout`` itself. Each timeout here would let it send more,
                and run on with every step thrown away.
        """
        chosen = ChosenActions({}, "policy", {SOLO: decision}, wait_until_read, latency, not client_times_out)
        decided = DecidedByClient(self._handle.schema, observation, action, chosen)
        self._call("log_action", episode_id, observation, action, _decided=decided)

    def end(self, episode_id: str, observation: Any, truncated: Any = False) -> None:
        options = {} if truncated is False else {"truncated": truncated}
        self._call("end_episode", episode_id, observation, **options)

    def abort(
        self,
        episode_id: str,
        observation: Any,
        reason: str,
        error: BaseException | None = None,
        outcome: Outcome = Outcome.ABORTED,
        *,
        fault: bool = True,
    ) -> None:
        """``reason`` completes the sentence "It was aborted ...". ``observation`` is the last, or None."""
        observations = self._handle.schema.last_observations(observation)
        self._lifecycle.end_as_aborted(episode_id, observations, Abort(error, reason, outcome=outcome, fault=fault))

    def _call(self, name: str, episode_id: str, *args: Any, **options: Any) -> None:
        state = overrides.open_episode(self._lifecycle, episode_id)
        overrides.call(self._env, state, name, episode_id, *args, **options)


class DecidedByClient(NamedTuple):
    """Travels beside a call of ``log_action``, past any override, to our own method."""

    schema: Schema
    observation: Any
    action: Any
    if_unchanged: ChosenActions  # All but the actions, which are converted only once the override has seen them.

    def chosen(self, observation: Any, action: Any) -> ChosenActions:
        """Takes the arguments as they reached our own method."""
        if not (_equal(observation, self.observation) and _equal(action, self.action)):
            # An override has changed them. To train with the client's decision would pair it with another step.
            actions = self.schema.actions(action)
            return self.if_unchanged._replace(actions=actions, chooser="driver", decisions=None, latency=None)
        return self.if_unchanged._replace(actions=self.schema.policy_actions({SOLO: action}))


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_equal, one, other))
    return bool(np.array_equal(one, other))
