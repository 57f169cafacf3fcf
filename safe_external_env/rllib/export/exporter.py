"""Takes snapshots of a module and its connectors, and has them checked against the real ones."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule

from ...core.turns import AgentId
from ...errors import UnsupportedError
from ...policies import Snapshot
from ...policies.distributions import ActionDistribution
from ...policies.network import Network
from ...policies.preprocessing import Preprocessor
from ...policies.scaling import Scaling
from ...values.space_codec import same_space, space_to_json
from ...values.spaces import has_offset
from . import connectors
from .forward import FlatForward, initial_state, is_plain_dqn, numpy_distribution
from .graph import TracedGraph
from .reference import ROWS, Reference, Samples
from .sources import PolicySource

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
        self._name = type(module).__name__
        self._agent_ids = source.agents
        self.observation_connectors = connectors.observation_connectors(source.env_to_module, source.module_to_env)
        if not isinstance(module, TorchRLModule):
            raise UnsupportedError(f"{self._name} is not a TorchRLModule")
        if not training:  # A runner looks for itself, each time that the weights change.
            _refuse_diverged(module)
        module.eval()
        self._observation_space = self._shared_space(source.env_to_module.input_observation_space)
        self._action_space = self._shared_space(source.env_to_module.input_action_space)
        # Our runners show RLlib a space that counts from zero. If it saw a start, it also saw the env's own numbers.
        shown = connectors.of_agent(source.env_to_module.input_observation_space, source.agents[0])
        self._keeps_starts = has_offset(shown)
        mode = connectors.scaling_mode(source.module_to_env)
        self._scaling = Scaling(mode, self._action_space, within_bounds=not training)
        self._weights: list[bytes] | None = None
        self._network: Network | None = None
        # What can be refused without a trace is refused first, since a trace takes seconds.
        with self._explaining("run on sample observations"), torch.random.fork_rng(devices=[]):
            self._samples = Samples(module, self._preprocessor(source.agents[0]))
            self._distribution = self._find_distribution(training)
            self._forward = FlatForward(module, self._distribution is not None, training)
            self._reference = Reference(self._forward, self.observation_connectors, self._samples, training)
            self._outputs = self._reference.repeatable_outputs()
        self._find_graph(training)

    def snapshot(self, **settings: Any) -> Snapshot:
        """The module and the filter as they are now. Nothing may change them meanwhile."""
        weights = self._graph.weights(self._forward)
        if self._network is None or weights != self._weights:
            self._network = None  # First, so that a failure leaves no stale one.
            with self._explaining("run by ONNX Runtime"):
                self._network = Network(self._graph.fill(weights))
            self._weights = weights
        return Snapshot(
            self._observation_space,
            self._action_space,
            self._preprocessors(),
            self._network,
            self._distribution,
            self._scaling,
            initial_state(self._module),
            **settings,
        )

    def spot_check(self, snapshot: Snapshot) -> None:
        """One forward pass. It notices what a trace froze and has changed since, such as a plain attribute."""
        with self._explaining("checked"):
            self._reference.check_one_pass(snapshot)

    def check(self, snapshot: Snapshot) -> None:
        """Play short episodes of sample observations through both, and compare each part."""
        with self._explaining("checked"), torch.random.fork_rng(devices=[]):
            self._reference.check_episodes(snapshot, self._agent_ids)

    def _find_distribution(self, training: bool) -> ActionDistribution | None:
        """None where the graph itself must compute the best action."""
        module = self._module
        output = module.forward_inference(FlatForward(module, False, False).batch(self._samples.first_inputs))
        if Columns.ACTIONS in output and not is_plain_dqn(module):
            return None
        distribution = numpy_distribution(module.get_inference_action_dist_cls(), self._action_space)
        if training:
            exploring = numpy_distribution(module.get_exploration_action_dist_cls(), self._action_space)
            if distribution is None or exploring is None or exploring.kinds != distribution.kinds:
                raise UnsupportedError(f"{self._name} explores with a distribution of its own")
        return distribution

    def _find_graph(self, training: bool) -> None:
        """Use the graph of an earlier trace of such a module, if it passes the check, or else trace this one."""
        module = self._module
        key = (
            type(module),
            repr(module),
            repr(module.model_config),
            training,
            tuple(self._outputs),
            tuple((leaf.shape, leaf.dtype) for leaf in (*self._samples.first_inputs, *self._outputs.values())),
            tuple((name, weights.shape) for name, weights in module.state_dict().items()),
        )
        if key in _graphs:
            with contextlib.suppress(UnsupportedError):  # Modules with one key may still differ in a plain attribute.
                self._use(_graphs[key])
                return
        try:
            self._use(self._trace(ROWS))
        except UnsupportedError:  # Many modules can be traced only for a fixed number of rows.
            self._use(self._trace(1))
        _graphs[key] = self._graph
        if len(_graphs) > _MAX_GRAPHS:
            del _graphs[next(iter(_graphs))]

    def _trace(self, rows: int) -> TracedGraph:
        inputs = [leaf[:rows] for leaf in self._samples.first_inputs]
        observed = len(self._samples.seen[0])
        names = [f"observation_{i}" for i in range(observed)]
        names += [f"state_in_{i}" for i in range(len(inputs) - observed)]
        with self._explaining("traced by torch.onnx.export"):
            return TracedGraph(self._forward, inputs, names, list(self._outputs))

    def _use(self, graph: TracedGraph) -> None:
        self._graph = graph
        self._network = None
        self.check(self.snapshot())

    def _preprocessor(self, agent_id: AgentId) -> Preprocessor:
        stages = connectors.stages(self.observation_connectors, agent_id)
        return Preprocessor(self._observation_space, stages, self._keeps_starts)

    def _preprocessors(self) -> dict[AgentId, Preprocessor]:
        """By agent id, or under None if they are all alike."""
        by_agent = {agent_id: self._preprocessor(agent_id) for agent_id in self._agent_ids}
        first, *others = by_agent.values()
        if all(other.describe() == first.describe() for other in others):
            return {None: first}
        return by_agent

    def _shared_space(self, space: Any) -> Any:
        """The env's own space, which all of the module's agents must have."""
        own, *others = (connectors.with_starts(connectors.of_agent(space, agent_id)) for agent_id in self._agent_ids)
        space_to_json(own)  # Raises for a space that a policy file cannot describe.
        if not all(same_space(own, other) for other in others):
            raise UnsupportedError(f"the agents {self._agent_ids} share the module, but not their spaces")
        return own

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        """Turns any error into "<the module> cannot be <what> (<the cause>)"."""
        try:
            yield
        except UnsupportedError:
            raise
        except Exception as error:
            cause = error.__cause__ or error  # PyTorch's own error is a page of advice.
            line = next(iter(str(cause).strip().splitlines()), "")[:300]
            raise UnsupportedError(f"{self._name} cannot be {what} ({type(cause).__name__}: {line})") from error


def _refuse_diverged(module: Any) -> None:
    """The checks would not notice an infinite bias: both sides agree on the full-scale command that it gives."""
    for name, weights in module.named_parameters():
        if not weights.isfinite().all():
            raise UnsupportedError(f"the weights {name!r} hold NaN or infinity. Training has diverged")
