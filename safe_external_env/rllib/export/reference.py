"""The real module and connectors on sample observations: what a snapshot is checked against."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ...core.turns import AgentId
from ...errors import UnsupportedError
from ...policies import Snapshot, structure
from ...policies.preprocessing import Moments, Normalize, Preprocessor
from ...values.converters import converter
from ...values.spaces import from_zero, to_zero
from .forward import FlatForward, best_action, initial_state

ROWS, _STEPS = 3, 4  # A check plays so many episodes side by side, for so many steps.
_EXPLORATION_TIMES = (0, 10**9)  # The first step of training, and one by which any schedule of exploration has moved.
_TOLERANCE = 1e-4  # Of an output's largest value. Rounding stays far below it, and a mistake far above.


class Samples:
    """Observations of one space, as the env would give them and as the network would see them."""

    def __init__(self, module: Any, preprocessor: Preprocessor) -> None:
        space, random = preprocessor.space, np.random.default_rng(0)
        leaves = structure.leaves(space)
        first = preprocessor.stages[0] if preprocessor.stages else None
        moments = first.moments if isinstance(first, Normalize) else [None] * len(leaves)
        join, convert = structure.joiner(space), converter(space, "observation", lambda *_: None)
        self.observations = [
            convert(join([_likely_value(leaf, own, random) for leaf, own in zip(leaves, moments)]))
            for _ in range(ROWS * _STEPS)
        ]
        self.seen = [preprocessor(observation) for observation in self.observations]
        self._device = next(module.parameters(), torch.zeros(0)).device
        self.first_inputs = self.as_tensors(self.seen[:ROWS], [initial_state(module)] * ROWS)

    def as_tensors(self, seen: Sequence[list[Any]], states: Sequence[list[Any]]) -> list[Any]:
        """From each row's leaves, a batch for each of the network's inputs."""
        rows = [[*leaves, *state] for leaves, state in zip(seen, states)]
        return [convert_to_torch_tensor(np.array(column), self._device) for column in zip(*rows)]


class Reference:
    """Its checks raise ``UnsupportedError``. With ``training``, they cover exploration too."""

    def __init__(self, forward: FlatForward, connectors: Sequence[Any], samples: Samples, training: bool) -> None:
        self._forward = forward
        self._module = forward.module
        self._connectors = connectors
        self._samples = samples
        self._exploration_times = _EXPLORATION_TIMES if training else ()

    def repeatable_outputs(self) -> dict[str, Any]:
        """The module's outputs for the first samples, by name, if it gives the same whenever it is asked."""
        inputs, name = self._samples.first_inputs, type(self._module).__name__
        outputs = self._run(inputs, None)
        for t in (None, *self._exploration_times):
            again = self._run(inputs, t)
            if list(again) != list(outputs) or not all(map(_close, again.values(), outputs.values())):
                how = "gives other outputs each time" if t is None else "explores in a way of its own"
                raise UnsupportedError(f"{name} {how}")
        return outputs

    def check_one_pass(self, snapshot: Snapshot) -> None:
        self._check_outputs(snapshot, self._samples.seen[:1], [snapshot.state], None)

    def check_episodes(self, snapshot: Snapshot, agent_ids: Sequence[AgentId]) -> None:
        split = structure.splitter(self._module.observation_space)
        for agent_id in agent_ids:
            preprocessor = snapshot.preprocessors.get(agent_id) or snapshot.preprocessors[None]
            really_seen = self._through_connectors(agent_id, preprocessor)
            for observation, real in zip(self._samples.observations, really_seen):
                _compare("its observations", preprocessor(observation), split(real))
        states = [snapshot.state] * ROWS
        for step in range(_STEPS):
            seen = self._samples.seen[step * ROWS : (step + 1) * ROWS]
            for t in self._exploration_times:
                self._check_outputs(snapshot, seen, states, t)
            self._check_outputs(snapshot, seen[:1], states[:1], None)
            outputs = self._check_outputs(snapshot, seen, states, None)
            self._check_actions(snapshot, seen, states, outputs)
            if snapshot.recurrent:
                states = [[leaf[row] for leaf in outputs[-len(snapshot.state) :]] for row in range(ROWS)]

    def _through_connectors(self, agent_id: AgentId, preprocessor: Preprocessor) -> Iterator[Any]:
        frozen = copy.deepcopy(self._connectors)
        for connector in frozen:
            connector._update_stats = False
        for observation in self._samples.observations:
            shown = observation if preprocessor.keeps_starts else to_zero(observation, preprocessor.space)
            episode = SingleAgentEpisode(observations=[shown], agent_id=agent_id)
            for connector in frozen:
                connector(rl_module=self._module, batch={}, episodes=[episode], explore=False, shared_data={})
            yield episode.get_observations(-1)

    def _run(self, inputs: list[Any], t: int | None) -> dict[str, Any]:
        with torch.no_grad():
            return {name: value.numpy(force=True) for name, value in self._forward.named(inputs, t).items()}

    def _check_outputs(self, snapshot: Snapshot, seen: list[Any], states: list[Any], t: int | None) -> list[Any]:
        """Returns the module's."""
        real = list(self._run(self._samples.as_tensors(seen, states), t).values())
        _compare("its outputs", snapshot.network([[*leaves, *state] for leaves, state in zip(seen, states)]), real)
        return real

    def _check_actions(self, snapshot: Snapshot, seen: list[Any], states: list[Any], outputs: list[Any]) -> None:
        """The snapshot chooses from the module's own ``outputs``, so that rounding cannot tip a near tie."""
        module = self._module
        with torch.no_grad():
            output = module.forward_inference(self._forward.batch(self._samples.as_tensors(seen, states)))
            if Columns.ACTIONS not in output:
                distribution = module.get_inference_action_dist_cls().from_logits(output[Columns.ACTION_DIST_INPUTS])
                output[Columns.ACTIONS] = best_action(distribution)
        real_leaves = tree.flatten(convert_to_numpy(output[Columns.ACTIONS]))
        struct = get_base_struct_from_space(module.action_space)
        split, join = structure.splitter(snapshot.action_space), structure.joiner(snapshot.action_space)
        for row, action in enumerate(snapshot.scaling(snapshot.choose(outputs))):
            index = (row, 0) if snapshot.recurrent else row  # A recurrent module's have an axis of time.
            real = join([leaf[index] for leaf in real_leaves])
            if snapshot.scaling.mode == "unsquash":
                real = unsquash_action(real, struct)
            if snapshot.scaling.mode == "clip" or snapshot.scaling.clips_more:
                real = clip_action(real, struct)
            real = from_zero(real, snapshot.action_space)
            _compare("its actions", list(map(np.ravel, split(action))), list(map(np.ravel, split(real))))


def _likely_value(leaf: Any, moments: Moments | None, random: np.random.Generator) -> Any:
    """Drawn from all of a wide Box, most values would saturate the network or the filter, and show nothing."""
    if leaf.dtype.kind != "f":
        seeded = copy.deepcopy(leaf)
        seeded.seed(int(random.integers(2**31)))
        return seeded.sample()
    noise = random.standard_normal(leaf.shape)
    if moments is not None and moments.count > 1:
        return moments.mean + moments.std * noise
    return np.clip(np.clip(0, leaf.low, leaf.high) + noise, leaf.low, leaf.high)


def _compare(what: str, ours: Sequence[Any], real: Sequence[Any]) -> None:
    if len(ours) != len(real) or not all(map(_close, ours, real)):
        raise UnsupportedError(f"on sample observations, {what} differ from those of the real module and connectors")


def _close(ours: Any, real: Any) -> bool:
    ours, real = np.asarray(ours, np.float64), np.asarray(real, np.float64)
    # A masked action's logit is huge, and must not widen the tolerance for the others.
    largest = np.abs(real[np.abs(real) < 1e6]).max(initial=1)
    return ours.shape == real.shape and np.allclose(ours, real, _TOLERANCE, _TOLERANCE * largest, equal_nan=True)
