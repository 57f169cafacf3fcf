"""Puts an episode together from its messages."""

from __future__ import annotations

import json
from typing import Any

from ..core.reports import Outcome
from ..core.turns import EVERYONE, SOLO, AgentId
from . import json_values
from .cursor import StepMessage
from .episodes import RecordedEpisode, RecordedSteps
from .index import IndexEntry, to_datetime
from .layout import StepChannel

Fields = dict[str, Any]


class _AgentSteps:
    """One agent's messages, joined into steps. Each step is the fields of its messages, with its ``time``."""

    def __init__(self) -> None:
        self.steps: list[Fields] = []
        self.terminated: bool | None = None
        self._flagged_at: int | None = None  # The step after which it was flagged as done.
        self._initial_info: dict[Any, Any] = {}
        self._observed: Fields | None = None  # The latest observation that has no action yet.
        self._following: Fields | None = None  # The first observation since the last action.
        self._after_gap = False  # Steps are missing since the last action, so what comes is not about that one.

    def note_gap(self) -> None:
        self._after_gap = True

    def add(self, fields: Fields, time: float) -> None:
        if "observation" in fields:
            self._observed = {"step": fields["step"], "observation": fields["observation"], "time": time}
            if self._following is None and not (self._after_gap and self.steps):
                self._following = self._observed
        if self._flagged_at is not None and fields["step"] > self._flagged_at:
            return  # It finished with that observation. In training too, its later actions, rewards and flags are void.
        if "action" in fields:
            self._add_action(fields)
        if "terminated" in fields:
            self.terminated, self._flagged_at = fields["terminated"], fields["step"]
        if self._after_gap:
            return
        if self.steps:
            _amend(self.steps[-1], fields)
        elif "info" in fields:
            self._initial_info.update(json_values.restore(fields["info"]))

    def columns(self, channel: StepChannel) -> Fields:
        """The arguments of ``RecordedSteps``."""
        steps = self.steps
        observed = steps if self._following is None else [*steps, self._following]
        return {
            "observations": channel.observation.stack([step["observation"] for step in observed]),
            "actions": channel.action.stack([step.get("applied", step["action"]) for step in steps]),
            "rewards": [step.get("reward", 0.0) for step in steps],
            "infos": [step.get("info", {}) for step in steps],
            "times": [step["time"] for step in steps],
            "latencies": [step["latency"] for step in steps],
            "chosen_by": [_chosen_by(step) for step in steps],
            "weights_versions": [step["weights_version"] for step in steps],
            "step_numbers": [step["step"] for step in steps],
            "initial_info": self._initial_info,
        }

    def _add_action(self, fields: Fields) -> None:
        step = self._observed
        if step is None or step["step"] != fields["step"]:  # Its observation was in a file that is gone.
            self._after_gap = True
            return
        step["action"], step["chosen_by"] = fields["action"], fields["chosen_by"]
        step["latency"], step["weights_version"] = fields["latency"], fields.get("weights_version")
        self.steps.append(step)
        self._observed, self._following, self._after_gap = None, None, False


def _amend(step: Fields, fields: Fields) -> None:
    """Add to ``step`` what was logged after its action."""
    if "applied" in fields:
        step["applied"] = fields["applied"]
        if fields.get("chosen_by") == "fallback":  # On a server, which learns of a client's fallback afterwards.
            step["chosen_by"] = "fallback"
    if "reward" in fields:
        step["reward"] = step["reward"] + fields["reward"] if "reward" in step else fields["reward"]
    if "info" in fields:
        step.setdefault("info", {}).update(json_values.restore(fields["info"]))


def _chosen_by(step: Fields) -> Any:
    """A driver may call ``log_applied`` at every step. It has overruled the policy only if the action changed."""
    overruled = step["chosen_by"] == "policy" and step.get("applied", step["action"]) != step["action"]
    return "driver" if overruled else step["chosen_by"]


def assemble(entry: IndexEntry, messages: list[StepMessage]) -> RecordedEpisode:
    """It empties ``messages`` as it goes, so that a long episode is not in memory twice."""
    facts, layout = entry.facts, entry.series.layout
    last_timestamp = max((message.timestamp for message in messages), default=entry.began)
    agents, steps_seen = _join(entry, messages)
    everyone = agents.pop(EVERYONE, _AgentSteps())
    terminated = facts.get("terminated", False)
    present = {step["step"] for agent in agents.values() for step in agent.steps}

    own: Fields = {}
    if layout.multi_agent:
        own["agents"] = {}
        for agent_id, agent in agents.items():
            flags = (agent.terminated, everyone.terminated, terminated)
            first_flag = next(flag for flag in flags if flag is not None)
            own["agents"][agent_id] = RecordedSteps(**agent.columns(layout.channel(agent_id)), terminated=first_flag)
    else:
        own = agents.get(SOLO, _AgentSteps()).columns(layout.channel(SOLO))
    return RecordedEpisode(
        **own,
        id=entry.id,
        rig=entry.rig,
        began=to_datetime(entry.began),
        outcome=None if entry.outcome is None else Outcome(entry.outcome),
        reason=facts.get("reason", ""),
        terminated=terminated,
        duration=facts.get("duration", (last_timestamp - entry.began) / 1e9),
        training_enabled=facts["training_enabled"],
        explore=facts["explore"],
        missing_steps=facts.get("steps", steps_seen) - len(present),
        observation_space=layout.observation_space,
        action_space=layout.action_space,
    )


def _join(entry: IndexEntry, messages: list[StepMessage]) -> tuple[dict[AgentId, _AgentSteps], int]:
    """Each agent's steps, and how many steps the episode had at least."""
    lost = [range(run["first"], run["last"] + 1) for run in entry.facts.get("lost", ())]
    began = entry.began
    agents: dict[AgentId, _AgentSteps] = {}
    previous, steps_seen = -1, 0
    messages.sort(key=lambda message: message.number)  # Stable, so the messages of a step keep their order.
    messages.reverse()
    while messages:
        number, timestamp, data = messages.pop()
        if lost and any(number in run for run in lost):
            steps_seen = max(steps_seen, number + 1)
            continue
        if number > previous + 1:
            for agent in agents.values():
                agent.note_gap()
        fields = json.loads(data)
        agent_id = json_values.restore(fields.get("agent", SOLO))
        if agent_id not in agents:
            agents[agent_id] = _AgentSteps()
            if number > previous + 1:
                agents[agent_id].note_gap()
        agents[agent_id].add(fields, (timestamp - began) / 1e9)
        previous = number
        steps_seen = max(steps_seen, number + 1 if "action" in fields else number)
    return agents, steps_seen
