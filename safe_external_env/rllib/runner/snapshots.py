"""Chooses the path that serves, and keeps the snapshot that drivers' threads decide from up to date."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...policies import Snapshot, SnapshotDecider
from ...samplers.interface import EnvHandle
from ..export.exporter import Exporter, missing_packages
from ..export.forward import is_plain_dqn
from ..export.sources import PolicySource
from .decision_reader import DecisionReader
from .exploration import require_known_exploration

SWITCH = "SAFE_EXTERNAL_ENV_SNAPSHOTS"
_REASONS = {
    "turned_off": f"use_snapshots is False, or {SWITCH} is 0",
    "several_agents": "the env has several agents",
    "step_callback": "on_episode_step must run before each action",
    "no_extra": "the extra is not installed: pip install 'safe_external_env[onnx]'",
    "random_actions": "RLlib asked for random actions",
    "not_finite": "the weights hold NaN or infinity",
    "one_step_batches": "each batch is one step, so every action waits for new weights anyway",
}

logger = logging.getLogger("safe_external_env")


class SnapshotPublisher:
    """Gives snapshots to the drivers' threads and to an env's clients. The collector's lock guards it.

    Attributes:
        reason: Why the connectors serve, as a key of the metrics; None while a snapshot does.
        reader: For decided steps. It outlives the snapshots, since their steps may come late.
    """

    def __init__(
        self,
        handle: EnvHandle,
        source: PolicySource,
        *,
        seed: int | None,
        runners: int,
        wanted: bool,
        has_step_callback: bool,
    ) -> None:
        """Export the module, which may take seconds. ``runners`` is how many share an exploration schedule."""
        self._handle = handle
        self._runners = runners
        self._wanted = wanted
        self._has_step_callback = has_step_callback
        self._exporter: Exporter | None = None
        self._current: Snapshot | None = None
        self._logged_reasons: set[str | None] = set()
        self._why_not_exportable = ""
        self._obstacle_of_batch: str | None = None
        self._explore = False
        self._sampling = False
        # A stream of its own, so that a seed gives the same draws however the threads interleave.
        self.decider = SnapshotDecider(np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0]))
        self.reader: DecisionReader | None = None
        self.reason: str | None = None
        self._export(source)

    def begin(self, source: PolicySource, steps: int | None, explore: bool, random_actions: bool) -> None:
        """At the start of each ``sample()``, which wants so many ``steps``. Call ``refresh`` next."""
        self._explore = explore
        self._sampling = True
        if self._exported_parts != _parts(source):  # The user has replaced the module or a connector.
            self._export(source)
        self._obstacle_of_batch = self._obstacle_in_batch(steps, random_actions)

    def refresh(self, version: int, timestep: int) -> None:
        """Serve from the module and the filter as they are now. ``version`` is that of the weights."""
        previous = self._current
        if self._exporter:
            self.reason = self._obstacle_of_batch or self._obstacle_in_weights()
        try:
            self._current = None if self.reason else self._take(version, timestep)
        except UnsupportedError as error:
            self._give_up(error)
        if self._current is not previous:
            self.decider.swap(self._current)
            if previous is None or self._current is None:
                self._handle.set_decider(self.decider if self._current else None)
        self._handle.snapshots.publish(self._current, self._sampling)
        if self.reason not in self._logged_reasons:
            self._logged_reasons.add(self.reason)
            self._log_path()

    def stop_deciding(self) -> None:
        """Until the next ``begin``, every caller waits for the runner."""
        self.decider.allow(0)
        self._sampling = False
        self._handle.snapshots.publish(self._current, False)

    def _export(self, source: PolicySource) -> None:
        self._module = source.module
        self._exported_parts = _parts(source)
        self._exporter = None
        self.reason = self._obstacle()
        if self.reason is None:
            try:
                require_known_exploration(source.module)
                self._exporter = Exporter(source, training=True)
                self.reader = DecisionReader(source, self._exporter.snapshot(), self._exporter.observation_connectors)
            except UnsupportedError as error:
                self._give_up(error)

    def _obstacle(self) -> str | None:
        if not self._wanted or os.environ.get(SWITCH) == "0":
            return "turned_off"
        if self._handle.schema.multi_agent:
            return "several_agents"
        if self._has_step_callback:
            return "step_callback"
        return "no_extra" if missing_packages() else None

    def _obstacle_in_batch(self, steps: int | None, random_actions: bool) -> str | None:
        if random_actions:
            return "random_actions"
        if steps == 1 and not (self._handle.realtime or self._handle.snapshots.subscribed):
            return "one_step_batches"
        return None

    def _obstacle_in_weights(self) -> str | None:
        """A client would meet the NaN by itself, and training would never hear of it. The connectors raise."""
        finite = all(np.isfinite(own.numpy(force=True)).all() for own in self._module.parameters())
        return None if finite else "not_finite"

    def _take(self, version: int, timestep: int) -> Snapshot:
        assert self._exporter is not None
        require_known_exploration(self._module)
        new = self._exporter.snapshot(version=version, explore=self._explore, epsilon=self._epsilon(timestep))
        self._exporter.spot_check(new)
        if self._current and self._current.same_as(new):  # Keep the old object, or clients would fetch it again.
            return self._current
        return new

    def _epsilon(self, timestep: int) -> Sequence[tuple[float, float]]:
        """DQN's schedule from here on, in this runner's own steps."""
        module = self._module
        if not is_plain_dqn(module):
            return ()
        scheduler, runners = module.epsilon_schedule, self._runners
        points = scheduler._schedule.endpoints if scheduler.use_schedule else ()
        ahead = [((t - timestep) / runners, float(chance)) for t, chance in points if t > timestep]
        return [(0.0, float(scheduler.update(timestep))), *ahead]

    def _give_up(self, error: UnsupportedError) -> None:
        self._exporter = None
        self._current = None
        self.reason = "not_exportable"
        self._why_not_exportable = str(error)

    def _log_path(self) -> None:
        if self.reason is None:
            logger.info("Actions come from a snapshot of the policy, in the caller's thread.")
        else:
            surprising = self.reason == "not_exportable" and (
                self._handle.realtime or self._handle.snapshots.subscribed
            )
            why = _REASONS.get(self.reason) or self._why_not_exportable
            level = logging.WARNING if surprising else logging.INFO
            logger.log(level, "Actions come from the connectors, not from a snapshot, because %s.", why)


def _parts(source: PolicySource) -> list[Any]:
    return [source.module, *source.env_to_module.connectors, *source.module_to_env.connectors]
