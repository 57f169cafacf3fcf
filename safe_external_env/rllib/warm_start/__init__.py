"""Starts an algorithm's training from recorded episodes. Importing this package needs neither Ray nor PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...errors import UnsupportedError
from .. import versions
from .report import ImitationFit, WarmStartReport

if TYPE_CHECKING:
    from ...recording import RecordedEpisode

__all__ = ["ImitationFit", "WarmStartReport", "warm_start"]


def warm_start(
    algorithm: Any, episodes: str | os.PathLike[str] | Iterable[RecordedEpisode], *, imitate: bool = True
) -> WarmStartReport:
    """Teach a built algorithm what a recording holds. The rig is neither started nor moved.

    A ``MeanStdFilter`` learns from the observations, and a replay buffer takes the steps. Whatever is refused,
    the algorithm is left as it was.

    Args:
        algorithm: PPO, APPO, IMPALA, SAC or DQN, on RLlib's new API stack.
        episodes: A recording's folder or file, a ``Recording``, or any iterable of its episodes.
        imitate: Fit the policy to the recorded actions, fallbacks aside, and its value estimate to the returns.
            DQN has no policy network, so it only takes the steps.

    Raises:
        UnsupportedError: This Ray, API stack or algorithm is not served. The message names the remedy.
        ValueError: The episodes have other spaces than the algorithm, hold no step, or overflow its buffer.
    """
    if not versions.HAS_RUNNER:
        remedy = "Upgrade Ray" if versions.RAY else "Run it on the trainer, where RLlib is installed"
        raise UnsupportedError("warm_start needs Ray {}.{} or later. {}.".format(*versions.OLDEST_FOR_RUNNER, remedy))
    from .procedure import run

    return run(algorithm, episodes, imitate)
