"""The env's health, and the returns that are not the training policy's, under one key of ``train()``'s result."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.turns import AgentId
from ...port import Port

KEY = "external_env"
_RECENT = 1_000  # Percentiles are taken over at least this many actions, where there have been as many.
MAX_NAMED_AGENTS = 100
OTHER_AGENTS = "other_agents"


class Score(NamedTuple):
    """A finished episode. ``figures`` are the arguments of the stock runner's ``_log_episode_metrics``."""

    kind: Literal["policy", "evaluation", "driver"]
    figures: tuple[Any, ...]

    def log_apart(self, logger: Any, window: int) -> None:
        length, total, _, *by_agent = self.figures
        key = (KEY, f"{self.kind}_episodes")
        logger.log_value((*key, "count"), 1, reduce="lifetime_sum")
        logger.log_value((*key, "return_latest"), total, window=1)
        logger.log_value((*key, "return_mean"), total, window=window)
        logger.log_value((*key, "length_mean"), length, window=window)
        for module_id, own in by_agent[1].items() if by_agent else ():
            logger.log_value((*key, "module_returns_mean", module_id), own, window=window)


class AgentNames:
    """RLlib keeps each key of its metrics for ever, so agents that come and go share one after the first few."""

    def __init__(self) -> None:
        self.named: set[AgentId] = set()

    def of(self, agent_id: AgentId) -> str:
        if len(self.named) < MAX_NAMED_AGENTS:
            self.named.add(agent_id)
        return str(agent_id) if agent_id in self.named else OTHER_AGENTS


class Reporter:
    def __init__(self, port: Port, runners: int) -> None:
        self._port = port
        self._runners = runners
        self._reported: Counter[tuple[str, ...]] = Counter()
        self._recent: deque[float] = deque(maxlen=_RECENT)
        port.drain_latencies()

    def log(self, logger: Any, dropped_steps: int, served: Mapping[str, int]) -> None:
        stats = self._port.stats()
        lost, idlest = self._port.leaks()
        totals: Counter[tuple[str, ...]] = Counter()
        for name in ("started", "ended", "aborted", "reaped", "evicted"):
            totals[f"episodes_{name}",] = getattr(stats, name)
        totals["starts_rejected",] = stats.rejected
        totals["late_actions",] = stats.late_actions
        totals["steps_lost",] = stats.lost_steps
        totals["steps_dropped",] = dropped_steps
        for path in ("snapshot", "connectors"):
            totals[f"actions_from_{path}",] = served.get(path, 0)
        for line, count in lost.items():
            totals["leaked_at", _short(line)] += count
        for key, total in totals.items():
            logger.log_value((KEY, *key), total - self._reported[key], reduce="lifetime_sum")
        self._reported = totals

        # RLlib can add up all reports, or average them; the mean of this is the number on all runners.
        logger.log_value((KEY, "episodes_open"), stats.open * self._runners, reduce="mean")
        if idlest is not None:
            logger.log_value((KEY, "longest_idle_s", _short(idlest.started_at)), idlest.idle, reduce="max")

        latencies, worst = self._port.drain_latencies()
        if latencies:
            self._recent.extend(latencies)
            ordered = np.sort(np.array(latencies if len(latencies) > _RECENT else self._recent))
            for name, share in (("p50", 0.5), ("p99", 0.99)):
                seconds = float(ordered[int(share * len(ordered))])
                logger.log_value((KEY, f"action_latency_{name}_ms"), 1e3 * seconds, reduce="mean")
            logger.log_value((KEY, "action_latency_max_ms"), 1e3 * max(worst, float(ordered[-1])), reduce="max")


def _short(line: str) -> str:
    """TensorBoard would take the slashes of a path for levels of its tree."""
    return os.path.basename(line)
