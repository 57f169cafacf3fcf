"""The mean return of the episodes that ended since the last save."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EVALUATION_RESULTS

from ..runner.metrics import KEY, EpisodeScore, EpisodeTotals

_TRAINING = [(ENV_RUNNER_RESULTS, KEY, "ended_totals", "policy")]
_EVALUATION = [
    (ENV_RUNNER_RESULTS, KEY, "ended_totals", "evaluation"),  # By the driver, between its training episodes.
    (EVALUATION_RESULTS, ENV_RUNNER_RESULTS, KEY, "ended_totals", "policy"),  # By RLlib's evaluation.
]


class Score(NamedTuple):
    mean: float | None
    episodes: int
    evaluated: bool


class Scorer:
    """Counts from when it is made. RLlib's own means are over a window, which reaches back to earlier weights."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._before = {False: self._totals(_TRAINING), True: self._totals(_EVALUATION)}

    def score(self) -> Score:
        evaluated = self._totals(_EVALUATION)[0] > 0
        episodes, total = self._totals(_EVALUATION if evaluated else _TRAINING)
        episodes_before, total_before = self._before[evaluated]
        count = round(episodes - episodes_before)
        mean = (total - total_before) / count if count else math.nan
        return Score(mean, count, evaluated) if math.isfinite(mean) else Score(None, 0, evaluated)

    def _totals(self, keys: Sequence[tuple[str, ...]]) -> list[float]:
        peek = self._algorithm.metrics.peek
        return [sum(float(peek((*key, name), default=0)) for key in keys) for name in ("episodes", "return")]


def have_totals_logged(runner: Any) -> None:
    """For RLlib's own runner, which serves wrapped envs and ordinary ones. Ours logs the totals by itself."""
    log_as_usual = runner._log_episode_metrics

    def log(length: int, total_return: float, seconds: float, *by_agent: Any) -> None:
        EpisodeScore("policy", EpisodeTotals(length, total_return, seconds), True).add_to_totals(runner.metrics)
        log_as_usual(length, total_return, seconds, *by_agent)

    runner._log_episode_metrics = log
