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

from ...core.episode_state import Step
from ...core.turns import SOLO
from ...policies import Snapshot, structure
from ...policies.preprocessing import Preprocessor
from ...values.spaces import has_offset, to_zero
from ..export import connectors
from ..export.forward import is_plain_dqn
from ..export.sources import PolicySource
from .builders import SnapshotRows


class DecisionReader:
    """One reader serves all snapshots of one module, and works on many steps at once.

    A decision holds the network's outputs in this order: the leaves of the best action, unless the action is drawn
    from the first output; the columns that RLlib stores; the leaves of the recurrent state.
    """

    def __init__(self, source: PolicySource, snapshot: Snapshot, preprocessors: Sequence[Any]) -> None:
        module, names = source.module, snapshot.network.outputs
        self._module = module
        self._env_space = snapshot.observation_space
        self._module_space = source.env_to_module.observation_space
        self._preprocessed = bool(snapshot.preprocessors[None].stages)
        self._has_offset = has_offset(self._env_space)
        self._join_observation = structure.joiner(module.observation_space)
        self._join_action = structure.joiner(snapshot.action_space)

        dqn = is_plain_dqn(module)
        if not snapshot.distribution:
            first_column = len(structure.leaves(snapshot.action_space))
        elif dqn:
            first_column = 1  # RLlib does not store the Q-values.
        else:
            first_column = 0
        self._first_state = len(names) - len(snapshot.state)
        self._columns = {names[index]: index for index in range(first_column, self._first_state)}
        self._state_layout = _numbered(module.get_initial_state()) if snapshot.recurrent else None
        needs_logp = not dqn and Columns.ACTION_LOGP not in names
        self._distribution = snapshot.distribution if needs_logp else None

        self._filter = next((c for c in preprocessors if type(c) is MeanStdFilter), None)
        if self._filter is not None:
            earlier_stages = connectors.stages(preprocessors[: preprocessors.index(self._filter)], None)
            self._before_filter = Preprocessor(snapshot.observation_space, earlier_stages)

    def read(self, steps: Sequence[Step]) -> SnapshotRows:
        """Call it once for each step, since the runner's filter learns from the observations here."""
        decisions = [step.decisions[SOLO] for step in steps]  # type: ignore[index]
        extras = {name: [own.outputs[index] for own in decisions] for name, index in self._columns.items()}
        if self._state_layout is not None:
            states = [own.outputs[self._first_state :] for own in decisions]
            extras[Columns.STATE_OUT] = [_nest(self._state_layout, leaves) for leaves in states]
        if self._distribution:
            logp = self._distribution.logp if self._distribution.has_rllibs_logp else self._logp_by_rllib
            inputs = np.array([own.outputs[0] for own in decisions])
            action_leaves = [np.array([own.action[i] for own in decisions]) for i in range(len(decisions[0].action))]
            extras[Columns.ACTION_LOGP] = list(logp(inputs, action_leaves))
        extras[WEIGHTS_SEQ_NO] = [own.version for own in decisions]
        if self._filter is not None and self._filter._update_stats:
            self._update_filter(steps)
        turns = [step.turns[SOLO] for step in steps]
        if self._preprocessed:
            observations = [self._join_observation(own.seen) for own in decisions]
        elif self._has_offset:
            observations = [to_zero(turn.observation, self._env_space) for turn in turns]
        else:
            observations = [turn.observation for turn in turns]
        return SnapshotRows(
            steps,
            observations,
            rewards=[turn.reward for turn in turns],
            infos=[turn.info for turn in turns],
            sizes=[step.nbytes for step in steps],
            actions=[self._join_action(own.action) for own in decisions],
            extras=extras,
            observation_space=self._module_space if self._preprocessed or self._has_offset else None,
        )

    def _logp_by_rllib(self, inputs: Any, leaves: Sequence[Any]) -> Any:
        distribution = self._module.get_exploration_action_dist_cls().from_logits(torch.from_numpy(inputs))
        return distribution.logp(self._join_action(list(map(torch.from_numpy, leaves)))).numpy()

    def _update_filter(self, steps: Sequence[Step]) -> None:
        moments = connectors.stages([self._filter], None)[0].moments  # type: ignore[union-attr]
        statistics = connectors.statistics(self._filter, None)
        filtered_leaves = [index for index, own in enumerate(moments) if own is not None]  # Not the discrete ones.
        for step in steps:
            leaves = self._before_filter(step.turns[SOLO].observation)
            for index in filtered_leaves:
                statistics[index].push(leaves[index])


def _numbered(state: Any) -> Any:
    """``state`` with each leaf replaced by its index."""
    return tree.unflatten_as(state, range(len(tree.flatten(state))))


def _nest(layout: Any, leaves: Sequence[Any]) -> Any:
    """As ``tree.unflatten_as``, at a tenth of its cost. ``layout`` comes from ``_numbered``."""
    if isinstance(layout, int):
        return leaves[layout]
    if isinstance(layout, dict):
        return {key: _nest(part, leaves) for key, part in layout.items()}
    return type(layout)(_nest(part, leaves) for part in layout)
