"""Which weights a runner takes: never stale ones, but always those of a restored checkpoint.

RLlib numbers the weights by the learner's updates, and its runners ignore a number that is not higher than the last.
That keeps out weights that arrive late. It also keeps out a checkpoint's, so the policy that the user has just rolled
back would go on driving the rig.

A remote runner cannot tell the two apart, and RLlib does not even send it weights while an earlier call is in flight.
But the local runner sees the restore. It leaves the weights in a shared value, and the others look there whenever
RLlib calls them, which it does before ``restore_from_path`` returns.
"""

from __future__ import annotations

import logging
import pickle
import uuid
from typing import Any, NamedTuple

import ray
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from .shared_values import SharedValue, can_share

logger = logging.getLogger("safe_external_env")


class NumberedWeights(NamedTuple):
    module_state: Any
    version: int  # With 0, RLlib asks that they be taken whatever the runner has.

    def as_state(self) -> dict[str, Any]:
        return {COMPONENT_RL_MODULE: self.module_state, WEIGHTS_SEQ_NO: self.version}


class WeightsChooser:
    """Its methods may wait for the cluster, so call them while actions still flow.

    Args:
        algorithm: As for ``SharedValue``. None for a runner that belongs to no algorithm.
    """

    def __init__(self, runner: Any, algorithm: str | None) -> None:
        self._runner = runner
        self._sees_restores = runner.worker_index == 0 and not runner.config.in_evaluation
        self._follows_restores = algorithm is not None and not self._sees_restores
        # Two values, so that looking for a new restore does not fetch the weights.
        self._restore_id = SharedValue(algorithm or "", "restore")
        self._restored_weights = SharedValue(algorithm or "", "restored-weights")
        self._has_shared = False
        # A runner that is started after a restore gets newer weights from RLlib.
        self._known_restore_id = self._restore_id.get() if self._follows_restores else b""
        self._last_ignored: int | None = None

    def choose(self, state: dict[str, Any], restoring: bool) -> NumberedWeights | None:
        """The weights to load at this ``set_state``, if any. ``restoring`` says that it is part of a restore."""
        offered = None
        if COMPONENT_RL_MODULE in state:
            offered = NumberedWeights(state[COMPONENT_RL_MODULE], int(state.get(WEIGHTS_SEQ_NO, 0)))
        chosen = self._choose(offered, state, restoring)
        if chosen is None:
            return None
        self._last_ignored = None
        if isinstance(chosen.module_state, ray.ObjectRef):
            return chosen._replace(module_state=ray.get(chosen.module_state))
        return chosen

    def has_missed_a_restore(self) -> bool:
        return self._follows_restores and self._restore_id.get() not in (b"", self._known_restore_id)

    def close(self) -> None:
        """Free the cluster's copy of the weights."""
        if self._has_shared:
            self._has_shared = False
            self._restore_id.put(b"")
            self._restored_weights.put(b"")

    def _choose(
        self, offered: NumberedWeights | None, state: dict[str, Any], restoring: bool
    ) -> NumberedWeights | None:
        if self.has_missed_a_restore():
            self._known_restore_id = self._restore_id.get()
            restored: NumberedWeights = pickle.loads(self._restored_weights.get())
            return offered if offered is not None and self._came_after(offered, restored) else restored
        if offered is None:
            return None
        if restoring and self._sees_restores:
            self._share(offered)
            return offered
        if not self._is_stale(offered.version):
            return offered
        if self._nobody_shares_restores() and state.keys() == {COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO}:
            # Only ``sync_weights`` sends nothing but weights. It reads the learner as it sends, so it is never late.
            self._replace_on_state_server(offered)
            return offered
        self._ignore(offered.version)
        return None

    def _came_after(self, offered: NumberedWeights, restored: NumberedWeights) -> bool:
        if offered.version == 0:
            return True
        # What a state server gave may have been pulled just before the restore. If it was not, it is pulled again.
        return offered.version >= restored.version and self._state_server() is None

    def _is_stale(self, version: int) -> bool:
        """An equal number is not stale: it stays the same when only the learner's module is restored or set."""
        if version == 0 or version >= self._runner._weights_seq_no:
            return False
        # If the numbers rise from there, the learner really has been set back. RLlib's runners reason in the same way.
        return self._last_ignored is None or version <= self._last_ignored

    def _ignore(self, version: int) -> None:
        if self._sees_restores and self._last_ignored is None:  # Another runner may be about to learn of a restore.
            logger.warning(
                "Weights of version %d are ignored, since the runner has version %d. To roll back, use "
                "algorithm.restore_from_path().",
                version,
                self._runner._weights_seq_no,
            )
        self._last_ignored = version

    def _nobody_shares_restores(self) -> bool:
        return self._follows_restores and not (self._runner.config.create_local_env_runner and can_share())

    def _share(self, restored: NumberedWeights) -> None:
        self._replace_on_state_server(restored)
        self._has_shared = True
        self._restored_weights.put(pickle.dumps(restored))
        self._restore_id.put(uuid.uuid4().bytes)  # Second, so that whoever sees it finds the weights.

    def _replace_on_state_server(self, restored: NumberedWeights) -> None:
        """Otherwise each ``sample()`` would pull the abandoned weights from there, since their number is higher."""
        server = self._state_server()
        if server is not None:
            ray.get(server.push.remote(restored.as_state()))

    def _state_server(self) -> Any:
        """The actor from which the runners of APPO and IMPALA pull their weights, on Rays that have one."""
        return getattr(self._runner, "_env_runner_state_server", None)
