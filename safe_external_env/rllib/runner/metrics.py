"""The env's health, and the returns that are not the training policy's, under one key of ``train()``'s result."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.turns import AgentId
from ...samplers.interface import EnvHandle

KEY = "external_env"
_RECENT = 1_000  # Percentiles are taken over at least this many actions, where there have been as many.
MAX_NAMED_AGENTS = 100
OTHER_AGENTS = "other_agents"


class TotalsByAgent(NamedTuple):
    """In the order in which RLlib's multi-agent runner takes them."""

    agent_returns: dict[str, float]
    module_returns: dict[str, float]
    agent_steps: dict[str, int]


class EpisodeTotals(NamedTuple):
    length: int
    total_return: float
    seconds: float
    by_agent: TotalsByAgent | None = None


class EpisodeScore(NamedTuple):
    """A finished episode. Only those of the kind "policy" count in RLlib's own returns."""

    kind: Literal["policy", "evaluation", "driver"]
    totals: EpisodeTotals
    ended: bool  # By the driver, as opposed to cut short.

    def add_to_totals(self, logger: Any) -> None:
        """From these, ``train`` gets the mean return between two saves. RLlib's means are over a window."""
        logger.log_value((KEY, "ended_totals", self.kind, "episodes"), 1, reduce="lifetime_sum")
        logger.log_value((KEY, "ended_totals", self.kind, "return"), self.totals.total_return, reduce="lifetime_sum")

    def log_under_own_key(self, logger: Any, window: int) -> None:
        totals, key = self.totals, (KEY, f"{self.kind}_episodes")
        logger.log_value((*key, "count"), 1, reduce="lifetime_sum")
        logger.log_value((*key, "return_latest"), totals.total_return, window=1)
        logger.log_value((*key, "return_mean"), totals.total_return, window=window)
        logger.log_value((*key, "length_mean"), totals.length, window=window)
        if totals.by_agent is not None:
            for module_id, module_return in totals.by_agent.module_returns.items():
                logger.log_value((*key, "module_returns_mean", module_id), module_return, window=window)


class AgentNames:
    """RLlib keeps each key of its metrics for ever, so agents that come and go share one after the first few."""

    def __init__(self) -> None:
        self.named: set[AgentId] = set()

    def of(self, agent_id: AgentId) -> str:
        if len(self.named) < MAX_NAMED_AGENTS:
            self.named.add(agent_id)
        return str(agent_id) if agent_id in self.named else OTHER_AGENTS


class MetricsReporter:
    """Logs one env's counts and latencies. ``runners`` is how many runners report to the trainer."""

    def __init__(self, handle: EnvHandle, runners: int) -> None:
        self._handle = handle
        self._runners = runners
        self._reported: Counter[tuple[str, ...]] = Counter()
        self._recent_latencies: deque[float] = deque(maxlen=_RECENT)
        handle.step_queue.drain_latencies()  # The core keeps none until the first call.

    def log(self, logger: Any, dropped_steps: int, actions_by_path: Mapping[str, int]) -> None:
        stats = self._handle.lifecycle.stats()
        leaks, idlest = self._handle.lifecycle.leaks()
        counts = {
            "episodes_started": stats.started,
            "episodes_ended": stats.ended,
            "episodes_aborted": stats.aborted,
            "episodes_reaped": stats.reaped,
            "episodes_evicted": stats.evicted,
            "starts_rejected": stats.rejected,
            "late_actions": stats.late_actions,
            "steps_lost": stats.lost_steps,
            "steps_dropped": dropped_steps,
            "steps_unrecorded": stats.unrecorded_steps,
            "actions_from_snapshot": actions_by_path.get("snapshot", 0),
            "actions_from_connectors": actions_by_path.get("connectors", 0),
        }
        totals: Counter[tuple[str, ...]] = Counter({(name,): count for name, count in counts.items()})
        for line, count in leaks.items():
            totals["leaked_at", _file_and_line(line)] += count
        for key, total in totals.items():  # RLlib adds up all reports, so each has only what is new.
            logger.log_value((KEY, *key), total - self._reported[key], reduce="lifetime_sum")
        self._reported = totals

        # RLlib can add up all reports, or average them; the mean of this is the number on all runners.
        logger.log_value((KEY, "episodes_open"), stats.open * self._runners, reduce="mean")
        if idlest is not None:
            logger.log_value((KEY, "longest_idle_s", _file_and_line(idlest.started_at)), idlest.idle, reduce="max")
        self._log_latencies(logger)

    def _log_latencies(self, logger: Any) -> None:
        latencies, worst = self._handle.step_queue.drain_latencies()
        if not latencies:
            return
        self._recent_latencies.extend(latencies)
        ordered = np.sort(np.array(latencies if len(latencies) > _RECENT else self._recent_latencies))
        for name, share in (("p50", 0.5), ("p99", 0.99)):
            seconds = float(ordered[int(share * len(ordered))])
            logger.log_value((KEY, f"action_latency_{name}_ms"), 1e3 * seconds, reduce="mean")
        logger.log_value((KEY, "action_latency_max_ms"), 1e3 * max(worst, float(ordered[-1])), reduce="max")


def _file_and_line(line: str) -> str:
    """TensorBoard would take the slashes of a path for levels of its tree."""
    return os.path.basename(line)
