"""Turns the decisions of a snapshot into the rows that RLlib's connectors would have stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...core.records import Step
from ...core.turns import SOLO
from ...policies import Snapshot, structure
from ...policies.preprocessing import Observer
from ...values.spaces import to_zero, zero_based
from ..export import connectors
from ..export.forward import is_plain_dqn
from .tracks import Rows


class Reader:
    """It needs only what all snapshots of one module share, and works on many steps at once."""

    def __init__(self, runner: Any, snapshot: Snapshot, preprocessors: Sequence[Any]) -> None:
        module, names = runner.module, snapshot.network.outputs
        self._module = module
        dqn = is_plain_dqn(module)
        self._seen_space = runner._env_to_module.observation_space
        self._space, self._rewritten = snapshot.observation_space, bool(snapshot.observers[None].stages)
        self._shifted = zero_based(self._space) is not self._space
        self._join_seen = structure.joiner(module.observation_space)
        self._join_action = structure.joiner(snapshot.action_space)
        first = int(dqn) if snapshot.draw else len(structure.leaves(snapshot.action_space))
        self._state_at = len(names) - len(snapshot.state)
        self._columns = list(enumerate(names))[first : self._state_at]
        self._draw = None if dqn or Columns.ACTION_LOGP in names else snapshot.draw
        self._state = _indices(module.get_initial_state()) if snapshot.recurrent else None
        self._filter = next((c for c in preprocessors if type(c) is MeanStdFilter), None)
        if self._filter is not None:
            before = connectors.stages(preprocessors[: preprocessors.index(self._filter)], None)
            self._unfiltered = Observer(snapshot.observation_space, before)

    def read(self, steps: Sequence[Step]) -> Rows:
        """Call it once for each step: the runner's filter takes their observations in, to share with the others."""
        actions, seen, outputs, versions = zip(*[step.decisions[SOLO] for step in steps])  # type: ignore[index]
        by_output = list(zip(*outputs))
        extras = {name: list(by_output[index]) for index, name in self._columns}
        if self._state is not None:
            extras[Columns.STATE_OUT] = [_nest(self._state, own[self._state_at :]) for own in outputs]
        if self._draw:
            logp = self._draw.logp if self._draw.has_rllibs_logp else self._logp_by_rllib
            extras[Columns.ACTION_LOGP] = list(logp(np.array(by_output[0]), list(map(np.array, zip(*actions)))))
        extras[WEIGHTS_SEQ_NO] = list(versions)
        if self._filter is not None and self._filter._update_stats:
            self._teach_filter(steps)
        observations = None
        if self._rewritten:
            observations = list(map(self._join_seen, seen))
        elif self._shifted:
            observations = [to_zero(step.turns[SOLO].observation, self._space) for step in steps]
        return Rows(steps, list(map(self._join_action, actions)), extras, observations, self._seen_space)

    def _logp_by_rllib(self, inputs: Any, leaves: Sequence[Any]) -> Any:
        distribution = self._module.get_exploration_action_dist_cls().from_logits(torch.from_numpy(inputs))
        return distribution.logp(self._join_action(list(map(torch.from_numpy, leaves)))).numpy()

    def _teach_filter(self, steps: Sequence[Step]) -> None:
        moments = connectors.stages([self._filter], None)[0].moments  # type: ignore[union-attr]
        taught = [(i, own) for i, own in enumerate(connectors.statistics(self._filter, None)) if moments[i]]
        for step in steps:
            leaves = self._unfiltered(step.turns[SOLO].observation)
            for index, statistic in taught:
                statistic.push(leaves[index])


def _indices(state: Any) -> Any:
    return tree.unflatten_as(state, range(len(tree.flatten(state))))


def _nest(indices: Any, leaves: Sequence[Any]) -> Any:
    """As ``tree.unflatten_as``, at a tenth of its cost."""
    if isinstance(indices, dict):
        return {key: _nest(own, leaves) for key, own in indices.items()}
    return leaves[indices] if isinstance(indices, int) else type(indices)(_nest(own, leaves) for own in indices)
