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

    The steps pass through the algorithm's own scaling and connectors, and the result reaches every runner. A
    ``MeanStdFilter`` learns from the observations; with ``update_stats=False``, only if it is still empty. A replay
    buffer takes the steps, which count towards ``num_steps_sampled_before_learning_starts``, and are the first to go
    when it is full. Whatever is refused, the algorithm is left as it was.

    Args:
        algorithm: PPO, APPO, IMPALA, SAC or DQN, on RLlib's new API stack. Several agents follow its mapping and its
            ``policies_to_train``, but cannot have SAC, DQN or a connector of your own.
        episodes: A recording's folder or file, a ``Recording``, or any iterable of ``RecordedEpisode``s. They must fit
            in memory. Those with ``training_enabled=False`` or with missing steps are skipped.
        imitate: Fit the policy to the recorded actions, fallbacks aside, and its value estimate to the returns, for
            which a truncated episode is taken to go on as it ended. The policy still explores, by a tenth of each
            range, and draws a tenth of its discrete actions at random. DQN has no policy network to fit.

    Returns:
        A report with the counts ``episodes``, ``skipped_episodes``, ``steps`` and ``buffered_steps``, and with ``fits``
        by module id. A fit has ``action_error``, as a share of the range; ``agreement``, of the discrete actions; and
        ``value_error``. They are measured on the recording itself, so the policy may do worse elsewhere.

    Raises:
        UnsupportedError: This Ray, API stack or algorithm is not served. The message names the remedy.
        ValueError: The episodes have other spaces than the algorithm, hold no step, or overflow its buffer.
    """
    if not versions.HAS_RUNNER:
        remedy = "Upgrade Ray" if versions.RAY else "Run it on the trainer, where RLlib is installed"
        raise UnsupportedError("warm_start needs Ray {}.{} or later. {}.".format(*versions.OLDEST_FOR_RUNNER, remedy))
    from .procedure import run

    return run(algorithm, episodes, imitate)
