"""A snapshot: the policy's network in ONNX, with its preprocessing and scaling, at one version of the weights.

``to_bytes`` writes it as a policy file. Beyond what ``docs/formats.md`` says, a reader of the description needs this:

- An infinity in an array is the text ``"inf"`` or ``"-inf"``. A Box has the arrays ``low`` and ``high``, and a Dict has
  its ``spaces`` as pairs of a key and a space.
- ``normalize`` has ``moments`` for each leaf, and leaves a leaf alone where they are null. Its square root counts as 0
  while ``count`` is under 2. A null ``clip`` clips nothing, and the result is cast back to the leaf's type.
- ``unsquash`` acts only on a Box whose bounds are all finite. To one of integers it only adds ``low``.
- ``within_bounds`` says that an action is clipped to its Box even where ``scaling`` would not do so.
- Only a client that trains uses the rest. ``explore`` says whether to draw actions, ``epsilon`` is DQN's chance of a
  random one, as points of ``[steps, chance]``, and a stage's ``running`` says that new observations update it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core.turns import AgentId
from ..errors import InvalidPolicyError, InvalidStepError
from ..values.space_codec import array_from_json, array_to_json, key_to_json, space_from_json, space_to_json
from . import file_format, structure
from .distributions import ActionDistribution, epsilon_greedy, refuse_infinite, refuse_nan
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
        distribution: Over the network's first output. If None, its first outputs are the actions' leaves.
        state: The leaves of the recurrent state at the start of an episode.
        explore: Whether the trainer wants draws, rather than best actions.
        epsilon: For DQN, which draws by these points of ``(steps since the snapshot, chance of a random action)``.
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
        self.preprocessors = preprocessors
        self.network = network
        self.distribution = distribution
        self.scaling = scaling
        self.state = list(state)
        self.version = version
        self.explore = explore
        self.epsilon = epsilon
        self.recurrent = bool(self.state)
        self._action_leaves = structure.leaves(action_space)

    def choose(self, outputs: list[Any], random: np.random.Generator | None = None, steps: int = 0) -> list[Any]:
        """The actions' leaves for a batch of the network's outputs: drawn with ``random``, or else the best."""
        if self.distribution is None:
            actions = outputs[: len(self._action_leaves)]
            for leaf in actions:
                refuse_infinite(leaf)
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
        if any(isinstance(stage, Normalize) for own in self.preprocessors.values() for stage in own.stages):
            return False
        return (
            self.network is other.network
            and (self.version, self.explore, self.epsilon) == (other.version, other.explore, other.epsilon)
            and all(map(np.array_equal, self.state, other.state))
        )

    def to_bytes(self) -> bytes:
        description = {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "agents": [
                {"id": None if key is None else key_to_json(key), "stages": own.describe()}
                for key, own in self.preprocessors.items()
            ],
            "state": [array_to_json(leaf) for leaf in self.state],
            "draw": None if self.distribution is None else self.distribution.kinds,
            "scaling": self.scaling.mode,
            "weights_version": self.version,
            "explore": self.explore,
            "epsilon": self.epsilon,
        }
        if self.scaling.clips_more:
            description["within_bounds"] = True
        keeps_starts = any(own.keeps_starts for own in self.preprocessors.values())
        if keeps_starts:
            description["keeps_starts"] = True
        squashed = self.distribution is not None and self.distribution.squashed
        needs_version_2 = self.scaling.clips_more or squashed or keeps_starts
        return file_format.pack(description, self.network.model, 2 if needs_version_2 else 1)

    @staticmethod
    def from_bytes(data: bytes, name: str = "The policy", *, within_bounds: bool = False) -> Snapshot:
        """With ``within_bounds``, actions are clipped to their Box even if the data does not ask for that."""
        text, model = file_format.unpack(data, name)
        try:
            described = json.loads(text)
            observations, actions = (space_from_json(described[f"{own}_space"]) for own in ("observation", "action"))
            keeps_starts = described.get("keeps_starts", False)
            snapshot = Snapshot(
                observations,
                actions,
                {
                    own["id"]: Preprocessor(observations, list(map(to_stage, own["stages"])), keeps_starts)
                    for own in described["agents"]
                },
                Network(model),
                None if described["draw"] is None else ActionDistribution(described["draw"], actions),
                Scaling(described["scaling"], actions, within_bounds or described.get("within_bounds", False)),
                list(map(array_from_json, described["state"])),
                int(described["weights_version"]),
                bool(described["explore"]),
                [(float(steps), float(chance)) for steps, chance in described["epsilon"]],
            )
            snapshot._example = snapshot._try_out()  # The first run is slow too, and should not be the driver's.
        except ImportError:
            raise
        except Exception as error:  # ONNX Runtime's have no other common base.
            raise InvalidPolicyError(
                f"{name} cannot be run ({type(error).__name__}: {error}). Upgrade onnxruntime, or export it again."
            ) from error
        return snapshot

    def pack(self, decision: SnapshotDecision) -> dict[str, Any]:
        """A decision as a dict of lists of arrays, and an integer."""
        return {
            "action": [np.asarray(leaf) for leaf in decision.action],
            "seen": [np.asarray(leaf) for leaf in decision.seen],
            "outputs": [np.asarray(leaf) for leaf in decision.outputs],
            "version": decision.version,
        }

    def unpack(self, packed: Any) -> SnapshotDecision:
        """The inverse of ``pack``, for data from the network. Raises ``InvalidStepError``."""
        if not isinstance(packed, dict) or packed.keys() != set(SnapshotDecision._fields):
            raise InvalidStepError(f"Bad decision: expected a dict with the keys {list(SnapshotDecision._fields)}.")
        if type(packed["version"]) is not int or not 0 <= packed["version"] < 2**31:
            raise InvalidStepError("Bad decision: its version must be that of a snapshot from this server.")
        action = _checked_arrays(packed["action"], self._example.action, "action")
        seen = _checked_arrays(packed["seen"], self._example.seen, "seen")
        outputs = _checked_arrays(packed["outputs"], self._example.outputs, "outputs")
        for leaf, space in zip(action, self._action_leaves):
            sizes = structure.categories(space)
            if sizes is not None and not np.all((leaf >= 0) & (leaf < sizes)):
                raise InvalidStepError(f"Bad decision: its action, counted from zero, is outside {space}.")
        if self.distribution and not self.epsilon:
            with np.errstate(all="ignore"):
                logp = self.distribution.logp(outputs[0][None], [np.asarray(leaf)[None] for leaf in action])
            if not np.isfinite(logp).all():
                raise InvalidStepError("Bad decision: its outputs give its action no finite log-probability.")
        return SnapshotDecision(action, seen, outputs, packed["version"])

    @cached_property
    def _example(self) -> SnapshotDecision:
        """A decision whose arrays have the shapes and types that all must have."""
        return self._try_out()

    def _try_out(self) -> SnapshotDecision:
        """Decide on an observation of zeros, which raises if the parts do not fit together."""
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
        seen = seen if preprocessor.stages else []
        return SnapshotDecision([leaf[0] for leaf in action], seen, [output[0] for output in outputs], self.version)

    def _epsilon_after(self, steps: int) -> float:
        for (start, first), (end, last) in zip(self.epsilon, self.epsilon[1:]):
            if steps < end:
                return first + (last - first) * (steps - start) / (end - start)
        return self.epsilon[-1][1]


def _checked_arrays(given: Any, examples: Sequence[Any], field: str) -> list[Any]:
    if not isinstance(given, (list, tuple)) or len(given) != len(examples):
        raise InvalidStepError(f"Bad decision: its {field} must be a list of {len(examples)} arrays.")
    for index, (leaf, like) in enumerate(zip(given, examples)):
        if not isinstance(leaf, (np.ndarray, np.generic)) or (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            raise InvalidStepError(
                f"Bad decision: {field}[{index}] must be a {like.dtype} array of shape {like.shape}."
            )
        may_mask = field == "outputs" and index == 0  # Minus infinity is the logit of a masked action.
        if not np.all(np.less(leaf, np.inf) if may_mask else np.isfinite(leaf)):
            raise InvalidStepError(f"Bad decision: {field}[{index}] holds NaN or infinity.")
    # Copies, since a view would keep its whole message alive. [()] makes a scalar of an array with no axes.
    return [np.array(leaf)[()] for leaf in given]
