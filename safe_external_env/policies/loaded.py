"""A deployed policy: a snapshot from a file, which plays its best action."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.turns import SOLO, AgentId
from ..errors import InvalidPolicyError
from ..values.converters import converter
from ..values.schema import Schema
from ..values.space_codec import same_space
from .preprocessing import Preprocessor
from .snapshot import Snapshot


def load_policy(path: str | os.PathLike[str]) -> LoadedPolicy:
    """Read a file that ``export_policy`` wrote. It needs ONNX Runtime, and neither Ray nor PyTorch.

    Returns:
        A policy to give to ``play``, or to call as ``policy(observation)``. It has ``observation_space`` and
        ``action_space``. It gives its best action, clipped to the bounds, and its filter no longer learns. It computes
        in the caller's thread, on one core. A call checks the observation, and raises rather than return NaN.

        Under ``play``, it plays every agent, with a recurrent state for each episode and agent. If you call it
        yourself, as from a function that plays several files, pass ``policy(observation, agent_id)`` for that agent's
        own state and filter, and call ``policy.reset()`` between episodes.

    Raises:
        InvalidPolicyError: The file is damaged, foreign or too new, or it refers to other files. Its checksum is no
            signature, so a file that was changed on purpose may pass.
    """
    if os.path.isdir(path):
        raise InvalidPolicyError(f"{path} is a directory. If it is a checkpoint, make a file of it with export_policy.")
    name = os.fspath(path)
    return LoadedPolicy(Snapshot.from_bytes(Path(path).read_bytes(), name, within_bounds=True), name)


class LoadedPolicy:
    """Give it to ``play``, or call it with an observation.

    Attributes:
        snapshot: What a server publishes to the clients that compute their own actions.
    """

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self.observation_space, self.action_space = snapshot.observation_space, snapshot.action_space
        self.snapshot, self._name = snapshot, name
        self._check_observation = converter(self.observation_space, "observation", _no_warning)
        self._check_action = converter(self.action_space, "action from the policy", _no_warning)
        self._memory: dict[AgentId, Any] = {}

    def __repr__(self) -> str:
        return f"<policy {self._name!r}, from {self.observation_space} to {self.action_space}>"

    def __call__(self, observation: Any, agent_id: AgentId = None) -> Any:
        """The best action. A recurrent policy remembers its calls, for each ``agent_id``, until ``reset``."""
        action = self.act({agent_id: self._check_observation(observation)}, self._memory)[agent_id]
        return self._check_action(action)

    def reset(self) -> None:
        """Begin a new episode."""
        self._memory.clear()

    def act(self, observations: Mapping[AgentId, Any], memory: dict[AgentId, Any]) -> dict[AgentId, Any]:
        """Actions for observations that are checked already. ``memory`` is their episode's, and empty at its start."""
        if not observations:
            return {}
        snapshot = self.snapshot
        rows = [
            [*self._preprocessor(agent_id)(observation), *memory.get(agent_id, snapshot.state)]
            for agent_id, observation in observations.items()
        ]
        outputs = snapshot.network(rows)
        actions = snapshot.scaling(snapshot.choose(outputs))
        if snapshot.recurrent:
            for row, agent_id in enumerate(observations):
                memory[agent_id] = [leaf[row] for leaf in outputs[-len(snapshot.state) :]]
        return dict(zip(observations, actions))

    def check(self, schema: Schema) -> None:
        """Raise ``InvalidPolicyError`` unless every agent of the env has this policy's spaces."""
        for agent_id in schema.observation.table or schema.action.table or [SOLO]:
            whose = "the env's" if agent_id == SOLO else f"agent {agent_id!r}'s"
            for name in ("observation", "action"):
                space, own = getattr(schema, name).space_of(agent_id), getattr(self, f"{name}_space")
                if space is not None and not same_space(own, space):
                    raise InvalidPolicyError(
                        f"{self._name} was trained with the {name} space {own}, but {whose} is {space}. "
                        "Load the policy that was trained for this env, or restore its spaces."
                    )
            if not schema.multi_agent or agent_id != SOLO:
                self._preprocessor(agent_id)

    def _preprocessor(self, agent_id: AgentId) -> Preprocessor:
        preprocessors = self.snapshot.preprocessors
        if len(preprocessors) == 1:
            return next(iter(preprocessors.values()))
        if agent_id not in preprocessors:
            raise InvalidPolicyError(
                f"{self._name} normalises observations for each of the agents {list(preprocessors)} by itself, so "
                "it needs one of those ids. Call policy(observation, agent_id), or play it in the env that it was "
                "trained in."
            )
        return preprocessors[agent_id]


def _no_warning(*_: Any) -> None:
    """For a value outside its Box, which an env would warn of. A policy that is called directly has no env."""
