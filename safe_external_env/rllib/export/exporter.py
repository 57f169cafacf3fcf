"""Takes snapshots of a module and its connectors, and checks them against the real ones."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ...core.turns import AgentId
from ...errors import UnsupportedError
from ...policies import Snapshot, plain, structure
from ...policies.network import Network
from ...policies.preprocessing import Moments, Normalize, Preprocessor
from ...policies.scaling import Scaling
from ...values.converters import converter
from ...values.spaces import from_zero, to_zero
from . import connectors
from .forward import FlatForward, initial_state, is_plain_dqn, numpy_distribution
from .graph import TracedGraph
from .sources import PolicySource

_ROWS, _STEPS = 3, 4  # A check plays so many episodes side by side, for so many steps.
_LATE = 10**9  # A step by which any schedule of exploration has moved.
_TOLERANCE = 1e-4  # Of an output's largest value. Rounding stays far below it, and a mistake far above.
_MAX_GRAPHS = 32
_graphs: dict[tuple[Any, ...], TracedGraph] = {}  # A trace takes seconds, and an algorithm's runners need the same.


def missing_packages() -> str:
    return " and ".join(name for name in ("onnxruntime", "onnxscript") if importlib.util.find_spec(name) is None)


class Exporter:
    """Every method raises ``UnsupportedError``, with a clause that names the obstacle, rather than leave it out.

    With ``training``, snapshots must also explore as the module does, and give the same columns.
    """

    def __init__(self, source: PolicySource, training: bool) -> None:
        module = self._module = source.module
        self._source, self._training, self._name = source, training, type(module).__name__
        self.observation_connectors = connectors.observation_connectors(source.env_to_module, source.module_to_env)
        self.preprocessors = self.observation_connectors  # Former name.
        if not isinstance(module, TorchRLModule):
            raise UnsupportedError(f"{self._name} is not a TorchRLModule")
        module.eval()
        self._observation_space = self._shared(source.env_to_module.input_observation_space)
        self._action_space = self._shared(source.env_to_module.input_action_space)
        self._scaling = Scaling(connectors.scaling_mode(source.module_to_env), self._action_space)
        self._weights: list[bytes] | None = None
        self._network: Network | None = None
        with self._explaining("run on sample observations"):
            self._device = next(module.parameters(), torch.zeros(0)).device
            self._observations = _samples(self._observation_space, self._preprocessor(source.agents[0]))
            self._prepare()
        key = (type(module), repr(module), repr(module.model_config), training, *self._layout)
        if key in _graphs:
            with contextlib.suppress(UnsupportedError):  # The key does not see everything.
                self._use(_graphs[key])
                return
        try:
            self._use(self._trace(_ROWS))
        except UnsupportedError:  # Many modules can be traced only for a fixed number of rows.
            self._use(self._trace(1))
        _graphs[key] = self._graph
        if len(_graphs) > _MAX_GRAPHS:
            del _graphs[next(iter(_graphs))]

    def snapshot(self, **settings: Any) -> Snapshot:
        """The module and the filter as they are now. Nothing may change them meanwhile."""
        weights = self._graph.weights(self._forward)
        if self._network is None or weights != self._weights:
            self._network = None  # First, so that a failure leaves no stale one.
            with self._explaining("run by ONNX Runtime"):
                self._weights, self._network = weights, Network(self._graph.fill(weights))
        preprocessors = {agent_id: self._preprocessor(agent_id) for agent_id in self._source.agents}
        described = (
            [[stage.describe() for stage in own.stages] for own in preprocessors.values()]
            if len(preprocessors) > 1
            else []
        )
        if all(own == described[0] for own in described):
            preprocessors = {None: preprocessors[self._source.agents[0]]}
        parts = (preprocessors, self._network, self._distribution, self._scaling, initial_state(self._module))
        return Snapshot(self._observation_space, self._action_space, *parts, **settings)

    def spot_check(self, snapshot: Snapshot) -> None:
        """One forward pass. It notices what a trace froze and has changed since, such as a plain attribute."""
        with self._explaining("checked"):
            self._compare_outputs(snapshot, self._seen[:1], [snapshot.state], None)

    def check(self, snapshot: Snapshot) -> None:
        """Play short episodes of sample observations through both, and compare each part."""
        with self._explaining("checked"), torch.random.fork_rng(devices=[]):
            for agent_id in self._source.agents:
                preprocessor = snapshot.preprocessors.get(agent_id) or snapshot.preprocessors[None]
                for observation, real in zip(self._observations, self._really_seen(agent_id)):
                    _compare("its observations", preprocessor(observation), structure.splitter(self._seen_space)(real))
            states = [snapshot.state] * _ROWS
            for step in range(_STEPS):
                rows = self._seen[step * _ROWS :][:_ROWS]
                for t in (0, _LATE) if self._training else ():
                    self._compare_outputs(snapshot, rows, states, t)
                self._compare_outputs(snapshot, rows[:1], states[:1], None)
                outputs = self._compare_outputs(snapshot, rows, states, None)
                self._compare_actions(snapshot, rows, states, outputs)
                if snapshot.recurrent:
                    states = list(map(list, zip(*outputs[-len(snapshot.state) :])))

    def _prepare(self) -> None:
        module, preprocessor = self._module, self._preprocessor(self._source.agents[0])
        self._seen, self._seen_space = list(map(preprocessor, self._observations)), module.observation_space
        state = initial_state(module)
        self._inputs = self._tensors(self._seen[:_ROWS], [state] * _ROWS)
        self._names = [f"observation_{i}" for i in range(len(self._seen[0]))]
        self._names += [f"state_in_{i}" for i in range(len(state))]
        with torch.random.fork_rng(devices=[]):
            output = module.forward_inference(FlatForward(module, False, False).batch(self._inputs))
            self._distribution = None
            if Columns.ACTIONS not in output or is_plain_dqn(module):
                distribution = module.get_inference_action_dist_cls()
                self._distribution = numpy_distribution(distribution, self._action_space)
                if self._training:
                    exploring = numpy_distribution(module.get_exploration_action_dist_cls(), self._action_space)
                    if not (self._distribution and exploring and exploring.kinds == self._distribution.kinds):
                        raise UnsupportedError(f"{self._name} explores with a distribution of its own")
            self._forward = FlatForward(module, self._distribution is not None, self._training)
            outputs = self._run(self._inputs, None)
            self._outputs = list(outputs)
            # Before a trace, which takes seconds.
            for t in (None, 0, _LATE) if self._training else (None,):
                again = self._run(self._inputs, t)
                if list(again) != self._outputs or not all(map(_close, again.values(), outputs.values())):
                    how = "gives other outputs each time" if t is None else "explores in a way of its own"
                    raise UnsupportedError(f"{self._name} {how}")
        shapes = [(leaf.shape, leaf.dtype) for leaf in (*self._inputs, *outputs.values())]
        self._layout = (*self._outputs, *shapes, *((name, p.shape) for name, p in module.state_dict().items()))

    def _trace(self, rows: int) -> TracedGraph:
        with self._explaining("traced by torch.onnx.export"):
            return TracedGraph(self._forward, [leaf[:rows] for leaf in self._inputs], self._names, self._outputs)

    def _use(self, graph: TracedGraph) -> None:
        self._graph, self._network = graph, None
        self.check(self.snapshot())

    def _preprocessor(self, agent_id: AgentId) -> Preprocessor:
        return Preprocessor(self._observation_space, connectors.stages(self.observation_connectors, agent_id))

    def _shared(self, space: Any) -> Any:
        own, *others = (connectors.with_starts(connectors.of_agent(space, a)) for a in self._source.agents)
        plain.from_space(own)
        if not all(plain.same_space(own, other) for other in others):
            raise UnsupportedError(f"the agents {self._source.agents} share the module, but not their spaces")
        return own

    def _really_seen(self, agent_id: AgentId) -> Iterator[Any]:
        frozen = copy.deepcopy(self.observation_connectors)
        for connector in frozen:
            connector._update_stats = False
        for observation in self._observations:
            episode = SingleAgentEpisode(
                observations=[to_zero(observation, self._observation_space)], agent_id=agent_id
            )
            for connector in frozen:
                connector(rl_module=self._module, batch={}, episodes=[episode], explore=False, shared_data={})
            yield episode.get_observations(-1)

    def _tensors(self, rows: Sequence[list[Any]], states: Sequence[list[Any]]) -> list[Any]:
        columns = zip(*([*row, *state] for row, state in zip(rows, states)))
        return [convert_to_torch_tensor(np.array(column), self._device) for column in columns]

    def _run(self, inputs: list[Any], t: int | None) -> dict[str, Any]:
        with torch.no_grad():
            return {name: value.numpy(force=True) for name, value in self._forward.named(inputs, t).items()}

    def _compare_outputs(self, snapshot: Snapshot, rows: list[Any], states: list[Any], t: int | None) -> list[Any]:
        real = list(self._run(self._tensors(rows, states), t).values())
        _compare("its outputs", snapshot.network([[*row, *state] for row, state in zip(rows, states)]), real)
        return real

    def _compare_actions(self, snapshot: Snapshot, rows: list[Any], states: list[Any], outputs: list[Any]) -> None:
        """From the module's own outputs, so that rounding cannot tip a near tie."""
        module = self._module
        with torch.no_grad():
            output = module.forward_inference(self._forward.batch(self._tensors(rows, states)))
            output[Columns.ACTION_LOGP] = None  # RLlib cannot compute it for the best of several nested actions.
            GetActions()._get_actions(output, module, False)
        real = convert_to_numpy(output[Columns.ACTIONS])
        struct = get_base_struct_from_space(module.action_space)
        scale = {"unsquash": unsquash_action, "clip": clip_action}.get(self._scaling.mode, lambda action, _: action)
        split = structure.splitter(self._action_space)
        for row, action in enumerate(snapshot.scaling(snapshot.choose(outputs))):
            own = tree.map_structure(lambda leaf, at=(row, 0) if snapshot.recurrent else row: leaf[at], real)
            own = from_zero(scale(own, struct), self._action_space)
            _compare("its actions", *([np.ravel(leaf) for leaf in split(value)] for value in (action, own)))

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError:
            raise
        except Exception as error:
            cause = error.__cause__ or error  # PyTorch's own error is a page of advice.
            line = next(iter(str(cause).strip().splitlines()), "")[:300]
            raise UnsupportedError(f"{self._name} cannot be {what} ({type(cause).__name__}: {line})") from error


def _samples(space: Any, preprocessor: Preprocessor) -> list[Any]:
    random, leaves = np.random.default_rng(0), structure.leaves(space)
    join, convert = structure.joiner(space), converter(space, "observation", lambda *_: None)
    first = preprocessor.stages[0] if preprocessor.stages else None
    moments = first.moments if isinstance(first, Normalize) else [None] * len(leaves)
    return [convert(join([_sample(*pair, random) for pair in zip(leaves, moments)])) for _ in range(_ROWS * _STEPS)]


def _sample(leaf: Any, moments: Moments | None, random: np.random.Generator) -> Any:
    """A likely value. From all of a wide Box, most would saturate the network or the filter, and show nothing."""
    if leaf.dtype.kind != "f":
        seeded = copy.deepcopy(leaf)
        seeded.seed(int(random.integers(2**31)))
        return seeded.sample()
    noise = random.standard_normal(leaf.shape)
    if moments is not None and moments.count > 1:
        return moments.mean + moments.spread * noise
    return np.clip(np.clip(0, leaf.low, leaf.high) + noise, leaf.low, leaf.high)


def _compare(what: str, ours: Sequence[Any], real: Sequence[Any]) -> None:
    if len(ours) != len(real) or not all(map(_close, ours, real)):
        raise UnsupportedError(f"on sample observations, {what} differ from those of the real module and connectors")


def _close(ours: Any, real: Any) -> bool:
    ours, real = np.asarray(ours, np.float64), np.asarray(real, np.float64)
    # A masked action's logit is huge, and must not excuse the others.
    largest = np.abs(real[np.abs(real) < 1e6]).max(initial=1)
    return ours.shape == real.shape and np.allclose(ours, real, _TOLERANCE, _TOLERANCE * largest, equal_nan=True)
