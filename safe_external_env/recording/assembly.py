"""Puts an episode together from its messages."""

from __future__ import annotations

import bisect
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..core.reports import Outcome
from ..core.turns import EVERYONE, SOLO, AgentId
from . import json_values
from .episodes import RecordedEpisode, RecordedSteps
from .index import IndexEntry, to_datetime
from .layout import Layout, StepChannel
from .step_reader import StepMessage

Fields = dict[str, Any]


class Totals(NamedTuple):
    """What the close of an episode says of it."""

    steps: int
    reward: float
    late_actions: int


def add_up(messages: Iterable[StepMessage | None]) -> Totals:
    """For an episode that never closed."""
    steps, reward, late = 0, 0.0, set()
    for _, data in filter(None, messages):
        fields = json.loads(data)
        reward += fields.get("reward", 0.0)
        if "action" in fields:
            steps = max(steps, fields["step"] + 1)
        if fields.get("chosen_by") == "fallback":
            late.add(fields["step"])
    return Totals(steps, reward, len(late))


def assemble(entry: IndexEntry, messages: Iterable[StepMessage | None], frames: bool) -> RecordedEpisode:
    facts, layout = entry.facts, entry.writer_files.files[entry.start.file].layout
    parsed = _parse(messages, layout, entry.began, frames)
    duration = facts.get("duration", max((fields.get("time", 0.0) for fields in parsed), default=0.0))
    episode = _EpisodeSteps(facts, layout.multi_agent)
    while parsed:  # It is emptied on the way, so that a long episode is not in memory twice.
        episode.add(parsed.pop())
    episode.finish()

    terminated = facts.get("terminated", False)
    own: Fields = {}
    if layout.multi_agent:
        own["agents"] = {}
        for agent_id, agent in episode.agents.items():
            flag = terminated if agent.terminated is None else agent.terminated
            own["agents"][agent_id] = RecordedSteps(**agent.columns(layout.channel(agent_id)), terminated=flag)
    else:
        own = episode.agents.get(SOLO, _AgentSteps()).columns(layout.channel(SOLO))
    return RecordedEpisode(
        **own,
        id=entry.id,
        rig=entry.rig,
        began=to_datetime(entry.began),
        outcome=None if entry.outcome is None else Outcome(entry.outcome),
        reason=facts.get("reason", ""),
        terminated=terminated,
        duration=duration,
        training_enabled=facts["training_enabled"],
        explore=facts["explore"],
        missing_steps=episode.missing_steps(),
        observation_space=layout.observation_space,
        action_space=layout.action_space,
    )


def _parse(messages: Iterable[StepMessage | None], layout: Layout, began: int, frames: bool) -> list[Fields]:
    """The fields of each message, the last step's first. ``damaged`` marks a place where some may be gone."""
    parsed, highest = [], -1
    for message in messages:
        if message is None:
            parsed.append({"step": highest, "damaged": True})
            continue
        fields = json.loads(message[1])
        fields["time"] = (message[0] - began) / 1e9
        fields["agent"] = json_values.restore_key(fields["agent"]) if layout.multi_agent else SOLO
        if not frames and "observation" in fields:
            fields["observation"] = layout.channel(fields["agent"]).observation.without_bytes(fields["observation"])
        highest = max(highest, fields["step"])
        parsed.append(fields)
    parsed.sort(key=lambda fields: fields["step"])  # Stable, so the messages of a step keep their order.
    return parsed[::-1]


class _EpisodeSteps:
    """Deals an episode's messages out to its agents. Give them to ``add`` in the order of their steps."""

    def __init__(self, facts: Fields, multi_agent: bool) -> None:
        self.agents: dict[AgentId, _AgentSteps] = {}
        self._multi_agent = multi_agent
        self._steps: int | None = facts.get("steps")  # None if it never closed.
        self._steps_seen = 0
        self._lost = [bound for run in facts.get("lost", ()) for bound in (run["first"], run["last"] + 1)]
        self._doubtful: set[int] = set()  # Steps of which some agent's part may be gone.
        self._number = -1
        self._damaged = False
        self._everyone: bool | None = None  # The flag that "__all__" was given in this step.

    def add(self, fields: Fields) -> None:
        number = fields["step"]
        if "damaged" in fields:
            self._damaged = True
            return
        if bisect.bisect_right(self._lost, number) % 2:
            self._steps_seen = max(self._steps_seen, number + 1)
            return
        if number > self._number:
            self._flag_everyone()
        after_gap = number > self._number + 1
        if after_gap or self._damaged:
            self._note_gap()
        self._number = number
        if number == self._steps:  # A server had sent this action when it heard that the rig had stopped waiting.
            fields.pop("action", None)
        self._steps_seen = max(self._steps_seen, number + 1 if "action" in fields else number)
        if fields["agent"] == EVERYONE:
            if self._everyone is None:
                self._everyone = fields.get("terminated")
            return
        if fields["agent"] not in self.agents:
            self.agents[fields["agent"]] = _AgentSteps(after_gap)
        self.agents[fields["agent"]].add(fields)

    def finish(self) -> None:
        self._flag_everyone()
        if self._steps is not None and (self._damaged or self._number + 1 < self._steps):
            self._note_gap()
        for agent in self.agents.values():
            agent.finish()

    def missing_steps(self) -> int:
        present = {step["step"] for agent in self.agents.values() for step in agent.steps} - self._doubtful
        return (self._steps_seen if self._steps is None else self._steps) - len(present)

    def _flag_everyone(self) -> None:
        """As in training, the flag is not for agents that join later, and an agent's own comes before it."""
        if self._everyone is not None:
            for agent in self.agents.values():
                if agent.steps and agent.terminated is None:
                    agent.flag(self._everyone, self._number)
        self._everyone = None

    def _note_gap(self) -> None:
        """A step whose reward may be gone is left out, or it would be trained on as if that were 0.

        The writer loses whole steps. But with several agents, those hold rewards for the steps before them.
        """
        for agent in self.agents.values():
            if (self._damaged or self._multi_agent) and agent.awaits_rewards(self._number):
                self._doubtful.add(agent.steps.pop()["step"])
            agent.note_gap()
        self._damaged = False


class _AgentSteps:
    """One agent's messages, joined into steps. Each step is the fields of its messages."""

    def __init__(self, after_gap: bool = False) -> None:
        self.steps: list[Fields] = []
        self.terminated: bool | None = None
        self._flagged_at: int | None = None  # The step after which it was flagged as done.
        self._initial_info: dict[Any, Any] = {}
        self._observed: Fields | None = None  # The latest observation that has no action yet.
        self._following: Fields | None = None  # The observation that followed the last action.
        self._after_gap = after_gap  # Steps are missing since the last action, so what comes is not about that one.

    def note_gap(self) -> None:
        self._observed, self._after_gap = None, True

    def flag(self, terminated: bool, number: int) -> None:
        self.terminated, self._flagged_at = terminated, number

    def awaits_rewards(self, number: int) -> bool:
        """Whether what is logged from that step on may still be for its last action."""
        if self._flagged_at is not None and self._flagged_at < number:
            return False
        return bool(self.steps) and self._following is None and not self._after_gap

    def add(self, fields: Fields) -> None:
        # A flagged agent finishes with the next step's observation. In training too, all that comes later is void.
        steps_since_flag = 0 if self._flagged_at is None else fields["step"] - self._flagged_at
        if "observation" in fields and steps_since_flag <= 1:
            self._observe(fields)
        if steps_since_flag > 0:
            return
        if "action" in fields:
            self._act(fields)
        if "terminated" in fields:
            self.flag(fields["terminated"], fields["step"])
        if self._observed is not None and self._observed["step"] == fields["step"]:
            _amend(self._observed, fields)  # Another thread logged it while the action was awaited.
        elif self._after_gap:
            return
        elif self.steps:
            _amend(self.steps[-1], fields)
        elif "info" in fields:
            self._initial_info.update(json_values.restore(fields["info"]))

    def finish(self) -> None:
        """What was logged while an action was awaited that never came counts for the action before."""
        if self.steps and self._following is not None:
            last = self.steps[-1]
            if "reward" in self._following:
                _amend(last, {"reward": self._following["reward"]})
            last.setdefault("info", {}).update(self._following.get("info", {}))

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

    def _observe(self, fields: Fields) -> None:
        self._observed = {"step": fields["step"], "observation": fields["observation"], "time": fields["time"]}
        if self._following is None:
            if not (self._after_gap and self.steps):
                self._following = self._observed
        elif self._flagged_at is not None and self._following["step"] == fields["step"]:
            self._following = self._observed  # Until another agent acts, it may be observed again.

    def _act(self, fields: Fields) -> None:
        step = self._observed
        if step is None or step["step"] != fields["step"]:  # Its observation was in a file that is gone.
            self._after_gap = True
            return
        step["action"], step["chosen_by"] = fields["action"], fields["chosen_by"]
        step["latency"], step["weights_version"] = fields["latency"], fields.get("weights_version")
        self.steps.append(step)
        self._observed, self._following, self._after_gap = None, None, False


def _amend(step: Fields, fields: Fields) -> None:
    """Add to ``step`` what was logged for its action."""
    if "applied" in fields:
        step["applied"] = fields["applied"]
        if fields.get("chosen_by") == "fallback":  # On a server, which learns of a client's fallback afterwards.
            step["chosen_by"], step["weights_version"] = "fallback", None
    if "reward" in fields:
        step["reward"] = step["reward"] + fields["reward"] if "reward" in step else fields["reward"]
    if "info" in fields:
        step.setdefault("info", {}).update(json_values.restore(fields["info"]))


def _chosen_by(step: Fields) -> Any:
    """A driver may call ``log_applied`` at every step. It has overruled the policy only if the action changed."""
    overruled = step["chosen_by"] == "policy" and step.get("applied", step["action"]) != step["action"]
    return "driver" if overruled else step["chosen_by"]
