"""An episode as it is read back from a recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

import numpy as np

from ..core.reports import Outcome

_EPOCH = datetime.fromtimestamp(0, timezone.utc)


@dataclass(eq=False, repr=False)
class RecordedSteps:
    """What one agent saw and did. ``RecordedEpisode``, which is the class that users know, describes the fields."""

    observations: Any = None
    actions: Any = None
    rewards: Any = ()
    infos: Any = None
    times: Any = None
    latencies: Any = None
    chosen_by: Any = None
    weights_versions: Any = None
    step_numbers: Any = None
    initial_info: dict[Any, Any] = field(default_factory=dict)
    terminated: bool = False

    def __post_init__(self) -> None:
        self.rewards = np.asarray(self.rewards, np.float64)
        count = len(self.rewards)
        self.infos = [{} for _ in range(count)] if self.infos is None else list(self.infos)
        self.times = _column(self.times, [np.nan] * count, np.float64)
        self.latencies = _column(self.latencies, [np.nan] * count, np.float64)
        self.chosen_by = _column(self.chosen_by, ["driver"] * count, "U8")
        self.weights_versions = _column(self.weights_versions, [None] * count, object)
        self.step_numbers = _column(self.step_numbers, range(count), np.int64)

    def __len__(self) -> int:
        return len(self.rewards)

    def __bool__(self) -> bool:
        return True  # Or else an episode that was aborted before its first action would pass for no episode.

    def __repr__(self) -> str:
        return f"<RecordedSteps: {len(self)} steps>"


@dataclass(eq=False, repr=False)
class RecordedEpisode(RecordedSteps):
    """One episode of a recording. With one agent it has the steps itself; with several, ``agents[id]`` has them.

    ``len()`` is the number of steps. Their values are arrays with time first, nested in dicts and tuples as the space
    is; those of Text and such spaces are arrays of objects. To build an episode yourself, as for ``warm_start``, give
    ``observations``, ``actions`` and ``rewards``. The rest default to steps that the driver chose.

    Attributes:
        observations: One for each step, and one more if one followed the last action.
        actions: What the device got, so a fallback or an applied action where there was one.
        rewards: The sum of what was logged after each action.
        infos: A list of dicts: what was logged after each action, merged. A NumPy scalar in them has become Python's,
            and an object that is not plain data its ``repr``.
        initial_info: What was logged before the first observation.
        times: Seconds from the start of the episode to each step's observation.
        latencies: Seconds that the driver waited for each action; 0 for one that it chose.
        chosen_by: ``"policy"``, ``"driver"`` or ``"fallback"`` for each step. An action that ``log_applied`` has
            changed is the driver's.
        weights_versions: An integer for each step, or None where no versioned weights chose the action.
        step_numbers: Each step's place in the episode, from 0. Agents that acted together have the same number.
        terminated: Whether the task came to its end. False if it was truncated or aborted, or is still open.
        agents: None for a single-agent env. Otherwise each agent has all the fields above. As in training, nothing
            counts that was logged after its last observation.
        rig: The name that the rig was given, if any.
        began: When it started, in this machine's time zone.
        outcome: How it closed. None if it never did: it is still open, or its process was killed.
        reason: What closed it, such as ``"by ValueError: ..."``.
        duration: Seconds from the start to the close, or to the last that was recorded of it.
        missing_steps: Steps that the files lack, as after a full disk. Where there are any, an observation may
            not be the one that followed the action before it: see ``step_numbers``.
        observation_space: The env's, in Gymnasium's classes. None if it is of a kind that is not stored, such as Text.
    """

    id: Any = ""
    rig: str | None = None
    began: datetime = _EPOCH
    outcome: Outcome | None = None
    reason: str = ""
    duration: float = 0.0
    training_enabled: bool = True
    explore: bool = True
    missing_steps: int = 0
    agents: dict[Any, RecordedSteps] | None = None
    observation_space: Any = None
    action_space: Any = None

    def __len__(self) -> int:
        if self.agents:
            return len(np.unique(np.concatenate([steps.step_numbers for steps in self.agents.values()])))
        return len(self.rewards)

    def __repr__(self) -> str:
        began, outcome = self.began.isoformat(" ", "seconds"), self.outcome or "never closed"
        return f"<RecordedEpisode {self.id!r}: began {began}, {len(self)} steps, {outcome}>"


def _column(given: Any, default: Any, dtype: Any) -> Any:
    return np.asarray(default if given is None else given, dtype)
