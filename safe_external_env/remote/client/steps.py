"""A step of the client's env, as the request that makes the same step in the server's."""

from __future__ import annotations

from typing import Any

from ...core.records import ByAgent, Step
from ...core.reports import Outcome
from ...core.turns import REPEATED, SOLO
from .. import wire
from ..wire import Message


def request(step: Step, name: str, multi_agent: bool) -> Message:
    """A padding turn is left out: with nothing said of an action, the server closes it with padding too."""
    observations, rewards, infos, done = {}, {}, {}, {}
    padded = False
    for agent_id, turn in step.turns.items():
        info = turn.info
        if turn.done and REPEATED in info:
            info = {key: value for key, value in info.items() if key != REPEATED}
        else:
            observations[agent_id] = turn.observation
        if info:
            infos[agent_id] = wire.plain(info)
        if turn.padding:
            padded = True
        elif not turn.first:
            rewards[agent_id] = turn.reward
            if turn.done and multi_agent:
                done[agent_id] = "terminated" if turn.terminated else "truncated"

    message: Message = {"type": "get_action" if step.actions is None else "log_action", "episode": name}
    if step.last:
        report = step.episode.report
        assert report is not None
        if report.outcome is Outcome.ENDED and not padded:
            message.update(type="end", truncated=not step.terminated)
        else:
            message.update(type="abort", reason=step.episode.reason)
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
            message[field] = _by_agent(by_agent) if multi_agent else by_agent[SOLO]
    if step.late:
        message["late"] = True
    return message


def _by_agent(values: ByAgent) -> dict[Any, Any]:
    for agent_id in values:
        if not (wire.is_name(wire.plain(agent_id)) if isinstance(agent_id, str) else hasattr(agent_id, "__index__")):
            raise TypeError(f"agent {agent_id!r} needs an integer or a short printable string as its id")
    return dict(values)
