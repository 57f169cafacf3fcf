"""What ``warm_start`` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ImitationFit:
    """How well one module fits the steps that it was fitted to. It may do worse in states that they lack.

    Attributes:
        steps: Those whose actions were imitated, which leaves out fallbacks.
        action_error: The root mean square distance from the recorded continuous actions, as a share of their
            range. None if there are none.
        agreement: The share of the recorded discrete actions that are the policy's best. None if there are none.
        value_error: The root mean square distance from the value estimate to the discounted returns.
    """

    steps: int
    action_error: float | None
    agreement: float | None
    value_error: float


@dataclass(frozen=True)
class WarmStartReport:
    """What a warm start used.

    Attributes:
        episodes: Those that were used.
        skipped_episodes: Those with ``training_enabled=False``, with missing steps, or with no whole step.
        steps: Those of the episodes that were used. With several agents, each agent's are counted.
        buffered_steps: Those that went into a replay buffer.
        fits: By module id. Empty if nothing was imitated.
    """

    episodes: int
    skipped_episodes: int
    steps: int
    buffered_steps: int
    fits: Mapping[str, ImitationFit]
