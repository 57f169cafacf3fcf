"""All that turns a raw observation into a command, frozen at one version of the weights."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core.turns import AgentId
from ..errors import InvalidPolicyError, InvalidStepError
from ..values.spaces import kind
from . import file_format, plain, structure
from .distributions import ActionDistribution, epsilon_greedy, refuse_nan
from .network import Network
from .preprocessing import Normalize, Preprocessor, to_stage
from .scaling import Scaling


class SnapshotDecision(NamedTuple):
    """What training needs to know of one action. All but ``version`` are sequences of arrays, a row of each."""

    action: Sequence[Any]  # The leaves, on the policy's scale.
    seen: Sequence[Any]  # The observation's leaves as the network saw them, or none if no stage changed them.
    outputs: Sequence[Any]  # The network's, which end in the next state.
    version: int


class Snapshot:
    """Immutable, so threads share it, and one action never mixes two versions.

    Attributes:
        preprocessors: By agent id, or under None for every agent.
        distribution: Turns the network's first output into actions. If None, its first outputs are the actions' leaves.
        state: The leaves of the recurrent state at the start of an episode.
        explore: Whether the trainer wants draws, rather than best actions.
        epsilon: For DQN, points of ``(steps since the snapshot, chance of a random action)``. It replaces the draw.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        preprocessors: Mapping[AgentId, Preprocessor],
        network: Network,
        distribution: ActionDistribution | None,
        scaling: Scaling,
        state: Sequence[Any] = (),
        version: int = 0,
        explore: bool = False,
        epsilon: Sequence[Sequence[float]] = (),
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.preprocessors, self.network, self.distribution, self.scaling = (
            preprocessors,
            network,
            distribution,
            scaling,
        )
        self.state, self.version, self.explore, self.epsilon = list(state), version, explore, epsilon
        self.observers, self.draw = preprocessors, distribution  # Former names.
        self.recurrent = bool(self.state)
        self._action_leaves = structure.leaves(action_space)

    def choose(self, outputs: list[Any], random: np.random.Generator | None = None, steps: int = 0) -> list[Any]:
        """The actions' leaves for a batch of the network's outputs: drawn with ``random``, or else the best."""
        if self.distribution is None:
            actions = outputs[: len(self._action_leaves)]
            for leaf in actions:
                refuse_nan(leaf)
            return actions
        inputs = outputs[0]
        refuse_nan(inputs)
        if random is None:
            return self.distribution.best(inputs)
        if self.epsilon:
            return [epsilon_greedy(inputs, self._epsilon_after(steps), random)]
        return self.distribution.sample(inputs, random)

    def same_as(self, other: Snapshot) -> bool:
        """For two snapshots of one module. A filter counts as a difference, since it is costly to compare."""
        filtered = any(isinstance(stage, Normalize) for own in self.preprocessors.values() for stage in own.stages)
        settings = [(own.network, own.version, own.explore, own.epsilon) for own in (self, other)]
        return not filtered and settings[0] == settings[1] and all(map(np.array_equal, self.state, other.state))

    def to_bytes(self) -> bytes:
        description = {
            "observation_space": plain.from_space(self.observation_space),
            "action_space": plain.from_space(self.action_space),
            "agents": [
                {"id": None if key is None else plain.from_key(key), "stages": [s.describe() for s in own.stages]}
                for key, own in self.preprocessors.items()
            ],
            "state": [plain.from_array(leaf) for leaf in self.state],
            "draw": self.distribution and self.distribution.kinds,
            "scaling": self.scaling.mode,
            "weights_version": self.version,
            "explore": self.explore,
            "epsilon": self.epsilon,
        }
        return file_format.pack(description, self.network.model)

    @staticmethod
    def from_bytes(data: bytes, name: str = "The policy") -> Snapshot:
        text, model = file_format.unpack(data, name)
        try:
            described = json.loads(text)
            observations, actions = (plain.to_space(described[f"{own}_space"]) for own in ("observation", "action"))
            snapshot = Snapshot(
                observations,
                actions,
                {
                    own["id"]: Preprocessor(observations, list(map(to_stage, own["stages"])))
                    for own in described["agents"]
                },
                Network(model),
                None if described["draw"] is None else ActionDistribution(described["draw"], actions),
                Scaling(described["scaling"], actions),
                list(map(plain.to_array, described["state"])),
                int(described["weights_version"]),
                bool(described["explore"]),
                [(float(steps), float(chance)) for steps, chance in described["epsilon"]],
            )
            snapshot._example  # noqa: B018 (a first run, which also spares the driver its cost)
        except ImportError:
            raise
        except Exception as error:  # ONNX Runtime's have no other common base.
            raise InvalidPolicyError(
                f"{name} cannot be run ({type(error).__name__}: {error}). Upgrade onnxruntime, or export it again."
            ) from error
        return snapshot

    def pack(self, decision: SnapshotDecision) -> dict[str, Any]:
        """A decision as a dict of lists of arrays, and an integer."""
        parts = {field: [np.asarray(leaf) for leaf in leaves] for field, leaves in zip(decision._fields, decision[:3])}
        return {**parts, "version": decision.version}

    def unpack(self, packed: Any) -> SnapshotDecision:
        """The inverse of ``pack``, for data from the network. Raises ``InvalidStepError``."""
        if not isinstance(packed, dict) or packed.keys() != set(SnapshotDecision._fields):
            raise InvalidStepError(f"Bad decision: expected a dict with the keys {list(SnapshotDecision._fields)}.")
        if type(packed["version"]) is not int or not 0 <= packed["version"] < 2**31:
            raise InvalidStepError("Bad decision: its version must be that of a snapshot from this server.")
        action, seen, outputs = (
            _like(packed[field], like, field) for field, like in zip(SnapshotDecision._fields[:3], self._example)
        )
        for leaf, space in zip(action, self._action_leaves):
            sizes = space.n if kind(space) == "Discrete" else getattr(space, "nvec", None)
            if sizes is not None and not np.all((leaf >= 0) & (leaf < sizes)):
                raise InvalidStepError(f"Bad decision: its action, counted from zero, is outside {space}.")
        if self.distribution and not self.epsilon:
            with np.errstate(all="ignore"):
                logp = self.distribution.logp(outputs[0][None], [np.asarray(leaf)[None] for leaf in action])
            if not np.isfinite(logp).all():
                raise InvalidStepError("Bad decision: its outputs give its action no finite log-probability.")
        return SnapshotDecision(action, seen, outputs, packed["version"])

    @cached_property
    def _example(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The arrays of a decision, for their shapes and types."""
        zeros = [
            np.zeros(leaf.shape, leaf.dtype) + getattr(leaf, "start", leaf.dtype.type(0))
            for leaf in structure.leaves(self.observation_space)
        ]
        observation = structure.joiner(self.observation_space)(zeros)
        for preprocessor in self.preprocessors.values():
            seen = preprocessor(observation)
            outputs = self.network([[*seen, *self.state]])
        if self.distribution and outputs[0].shape != (1, self.distribution.width):
            raise ValueError(f"an output of shape {outputs[0].shape} does not fit {self.action_space}")
        action = self.choose([np.nan_to_num(output) for output in outputs])
        self.scaling(action)
        return [leaf[0] for leaf in action], seen if preprocessor.stages else [], [output[0] for output in outputs]

    def _epsilon_after(self, steps: int) -> float:
        before, chance = self.epsilon[0]
        for after, then in self.epsilon[1:]:
            if steps < after:
                return chance + (then - chance) * (steps - before) / (after - before)
            before, chance = after, then
        return chance


def _like(given: Any, examples: list[Any], field: str) -> list[Any]:
    if not isinstance(given, (list, tuple)) or len(given) != len(examples):
        raise InvalidStepError(f"Bad decision: its {field} must be a list of {len(examples)} arrays.")
    for index, (leaf, like) in enumerate(zip(given, examples)):
        if not isinstance(leaf, (np.ndarray, np.generic)) or (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            raise InvalidStepError(
                f"Bad decision: {field}[{index}] must be a {like.dtype} array of shape {like.shape}."
            )
        masks = field == "outputs" and index == 0  # Minus infinity is the logit of a masked action.
        if not np.all(np.less(leaf, np.inf) if masks else np.isfinite(leaf)):
            raise InvalidStepError(f"Bad decision: {field}[{index}] holds NaN or infinity.")
    return [np.array(leaf)[()] for leaf in given]  # Copies: a view would keep its whole message alive.
