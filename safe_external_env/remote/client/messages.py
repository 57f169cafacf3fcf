"""The client's steps as requests to the server, and the server's errors as exceptions."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from ... import errors
from ...core.episode_state import ByAgent, Step
from ...core.messages import brief
from ...core.reports import Outcome
from ...core.turns import REPEATED, SOLO
from .. import wire
from ..wire import Message
from .in_flight import RelayedEpisode


def step_request(step: Step, episode: RelayedEpisode, multi_agent: bool, terminated: bool) -> Message:
    """The request that makes the same step in the server's env. ``terminated`` counts only for a last step.

    A padding turn has no reward, so none is sent. The server then closes that action with padding too.
    """
    observations, rewards, infos, done = {}, {}, {}, {}
    for agent_id, turn in step.turns.items():
        info = turn.info
        if turn.done and REPEATED in info:  # The server repeats the observation before, and marks it, itself.
            info = {key: value for key, value in info.items() if key != REPEATED}
        else:
            observations[agent_id] = turn.observation
        if info:
            infos[agent_id] = wire.plain(info)
        if not (turn.first or turn.padding):
            rewards[agent_id] = turn.reward
            if turn.done and multi_agent:
                done[agent_id] = "terminated" if turn.terminated else "truncated"

    if step.last:
        message = close_request(episode, terminated)
    else:
        message = {"type": "get_action" if step.actions is None else "log_action", "episode": episode.name}
    fields: dict[str, ByAgent | None] = {
        "observation": observations,
        "reward": rewards,
        "info": infos,
        "done": done,
        # An agent that is done before it has acted has no turn, so the server knows nothing of it.
        "action": _only(step.actions, observations),
        "applied": _only(step.applied, episode.last_observed),
    }
    for field, by_agent in fields.items():
        if by_agent:
            message[field] = _with_plain_ids(by_agent) if multi_agent else by_agent[SOLO]
    if step.late:
        message["late"] = True
    return message


def close_request(episode: RelayedEpisode, terminated: bool) -> Message:
    """The ``end`` or ``abort`` of an episode that has closed here, or never opened."""
    ending = episode.state.ending
    if ending is None:
        return {"type": "abort", "episode": episode.name, "reason": "because its start was given up", "fault": False}
    report = ending.report
    message: Message = {"episode": episode.name}
    if report.outcome is Outcome.ENDED:
        message.update(type="end", truncated=not terminated)
    else:
        message.update(type="abort", reason=ending.reason, outcome=report.outcome.value, fault=ending.fault)
    if report.error is not None:
        message["error"] = brief(report.error)
    if episode.steps_sent > report.steps:  # It closed while the driver waited for the last action.
        message["unreceived"] = True
    return message


def failure_request(error: BaseException, name: str) -> Message:
    """For an episode whose step could not be sent."""
    return {"type": "abort", "episode": name, "reason": f"by {brief(error)}", "error": brief(error)}


def has_reward(step: Step) -> bool:
    """Only such steps are trained on, so only they are counted when they are lost."""
    return any(not (turn.first or turn.padding) for turn in step.turns.values())


def error_of(message: Message) -> errors.SafeExternalEnvError:
    """For an ``error`` reply, or a ``closed`` notice. A newer server may name a class that this release lacks."""
    if "error" not in message:
        return errors.EpisodeClosedError(message.get("message"))
    kind = getattr(errors, message["error"], errors.EpisodeClosedError)
    if not (isinstance(kind, type) and issubclass(kind, errors.SafeExternalEnvError)):
        kind = errors.SafeExternalEnvError
    error: errors.SafeExternalEnvError = kind(message.get("message"))
    if isinstance(error, errors.TooManyEpisodesError):
        error.paused = message.get("paused") is True
    return error


def _only(by_agent: ByAgent | None, agents: Collection[Any]) -> ByAgent | None:
    return by_agent and {agent_id: value for agent_id, value in by_agent.items() if agent_id in agents}


def _with_plain_ids(values: ByAgent) -> dict[Any, Any]:
    converted = {}
    for agent_id, value in values.items():
        plain_id = _plain_id(agent_id)
        if not wire.is_agent_id(plain_id):
            raise TypeError(f"it has the agent {agent_id!r}. {wire.AGENT_IDS}")
        converted[plain_id] = value
    return converted


def _plain_id(agent_id: Any) -> Any:
    """An equal id of Python's own types, for one such as NumPy's string or a member of an ``IntEnum``."""
    if isinstance(agent_id, str):
        return str.__str__(agent_id)
    if isinstance(agent_id, tuple):
        return tuple(map(_plain_id, agent_id))
    if isinstance(agent_id, np.generic):
        return agent_id.item()
    # Python 3.9's operator.index returns a subclass of int as it is.
    return int(operator.index(agent_id)) if hasattr(agent_id, "__index__") else agent_id
