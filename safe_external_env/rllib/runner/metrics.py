"""The env's health, under one key of ``train()``'s result."""

from __future__ import annotations

import os
from collections import Counter, deque
from typing import Any

import numpy as np

from ...port import Port

KEY = "external_env"
_RECENT = 1_000  # Percentiles are taken over at least this many actions, where there have been as many.


class Reporter:
    def __init__(self, port: Port, runners: int) -> None:
        self._port = port
        self._runners = runners
        self._reported: Counter[tuple[str, ...]] = Counter()
        self._recent: deque[float] = deque(maxlen=_RECENT)
        port.drain_latencies()

    def log(self, logger: Any, dropped_steps: int) -> None:
        stats = self._port.stats()
        lost, idlest = self._port.leaks()
        totals: Counter[tuple[str, ...]] = Counter()
        for name in ("started", "ended", "aborted", "reaped", "evicted"):
            totals[f"episodes_{name}",] = getattr(stats, name)
        totals["starts_rejected",] = stats.rejected
        totals["steps_dropped",] = dropped_steps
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
            logger.log_value((KEY, "action_latency_max_ms"), 1e3 * worst, reduce="max")


def _short(line: str) -> str:
    """TensorBoard would take the slashes of a path for levels of its tree."""
    return os.path.basename(line)
