"""The client's steps as requests to the server, and the server's errors as exceptions."""

from __future__ import annotations

from typing import Any

from ... import errors
from ...core.records import ByAgent, Record, Step
from ...core.reports import Outcome
from ...core.turns import REPEATED, SOLO
from ...port import brief
from .. import wire
from ..wire import Message


def step_request(step: Step, name: str, multi_agent: bool) -> Message:
    """The request that makes the same step in the server's env, where the episode has the id ``name``.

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

    message: Message
    if not step.last:
        message = {"type": "get_action" if step.actions is None else "log_action", "episode": name}
    elif _has_ended(step.episode) and not any(turn.padding for turn in step.turns.values()):
        message = {"type": "end", "episode": name, "truncated": not step.terminated}
    else:
        message = _abort_request(step.episode, name)
    fields: dict[str, ByAgent | None] = {
        "observation": observations,
        "reward": rewards,
        "info": infos,
        "done": done,
        "action": step.actions,
        "applied": step.applied,
    }
    for field, by_agent in fields.items():
        if by_agent:
            message[field] = _with_checked_ids(by_agent) if multi_agent else by_agent[SOLO]
    if step.late:
        message["late"] = True
    return message


def close_request(record: Record, name: str) -> Message:
    """For an episode that closed with no last step, or never opened."""
    return {"type": "end", "episode": name} if _has_ended(record) else _abort_request(record, name)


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
    return error


def _has_ended(record: Record) -> bool:
    return record.report is not None and record.report.outcome is Outcome.ENDED


def _abort_request(record: Record, name: str) -> Message:
    report = record.report
    if report is None:
        return {"type": "abort", "episode": name, "reason": "because its start was given up"}
    message = {"type": "abort", "episode": name, "reason": record.reason, "outcome": report.outcome.value}
    if report.error is not None:
        message["error"] = brief(report.error)
    return message


def _with_checked_ids(values: ByAgent) -> dict[Any, Any]:
    for agent_id in values:
        fits = wire.is_name(wire.plain(agent_id)) if isinstance(agent_id, str) else hasattr(agent_id, "__index__")
        if not fits:
            raise TypeError(f"agent {agent_id!r} needs an integer or a short printable string as its id")
    return dict(values)
