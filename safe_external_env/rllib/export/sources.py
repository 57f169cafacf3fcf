"""Finds a module and its connectors in an algorithm or a checkpoint."""

from __future__ import annotations

import copy
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ray.rllib import core
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.env_to_module import AgentToModuleMapping
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.checkpoints import try_import_msgpack
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...core.turns import AgentId
from ...errors import UnsupportedError
from .. import rollback
from .connectors import FLATTEN, observation_connectors

_OLD_STACK = "it is from RLlib's old API stack, which has no RLModule. Train it on the new one"
_TRIES = 32  # A mapping may choose by chance, or by the episode's id.


class PolicySource(NamedTuple):
    module: Any
    env_to_module: Any  # A pipeline of connectors, as is the next.
    module_to_env: Any
    agents: Sequence[AgentId] = (None,)  # Those that the module plays; None for a single-agent env's.
    version: int = 0  # Of the weights.


def find(origin: Any, module_id: str | None) -> PolicySource:
    if isinstance(origin, Algorithm):
        return _in_algorithm(origin, module_id)
    # Algorithm.save() and Tune return a result that has a checkpoint, which has a path.
    directory = getattr(origin, "checkpoint", origin)
    directory = getattr(directory, "path", directory)
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"export_policy needs an algorithm or a checkpoint's directory, but got {origin!r}.")
    return _in_checkpoint(Path(directory).resolve(), module_id)


def _in_algorithm(algorithm: Any, module_id: str | None) -> PolicySource:
    if not algorithm.config.enable_env_runner_and_connector_v2:
        raise UnsupportedError(_OLD_STACK)
    runner = algorithm.env_runner
    if runner is not None:
        pipelines = runner._env_to_module, runner._module_to_env
    else:
        pipelines = algorithm.env_to_module_connector, algorithm.module_to_env_connector
    if None in pipelines:
        raise UnsupportedError("the algorithm has no connectors to act in an env with")
    rollback.finish_updates(algorithm)  # Or the weights could be those of no version.
    weights = algorithm.learner_group.get_weights()  # A runner's may be older.
    module_id = _choose(list(weights), module_id)
    module = algorithm.get_module(module_id)
    source = _source(_for_inference(module, weights[module_id]), *pipelines, module_id)
    return source._replace(version=rollback.weights_version(algorithm))


def _in_checkpoint(directory: Path, module_id: str | None) -> PolicySource:
    modules = directory / core.COMPONENT_LEARNER_GROUP / core.COMPONENT_LEARNER / core.COMPONENT_RL_MODULE
    if not modules.is_dir():
        if (directory / "policies").is_dir():
            raise UnsupportedError(_OLD_STACK)
        raise FileNotFoundError(
            f"{directory} is not an algorithm's checkpoint. Pass the directory that algorithm.save_to_path() returned."
        )
    module_id = _choose(sorted(own.name for own in modules.iterdir() if own.is_dir()), module_id)
    module = RLModule.from_checkpoint(modules / module_id)
    runner = directory / core.COMPONENT_ENV_RUNNER
    names = core.COMPONENT_ENV_TO_MODULE_CONNECTOR, core.COMPONENT_MODULE_TO_ENV_CONNECTOR
    folders = [(runner if runner.is_dir() else directory) / name for name in names]
    if not all(folder.is_dir() for folder in folders):
        raise UnsupportedError("the checkpoint has no connectors to act in an env with")
    env_to_module, module_to_env = map(ConnectorPipelineV2.from_checkpoint, folders)
    source = _source(_for_inference(module, module.get_state()), env_to_module, module_to_env, module_id)
    return source._replace(version=_saved_version(modules.parent))


def _saved_version(learner: Path) -> int:
    """RLlib has no way to read a learner's state but to build the learner."""
    if (learner / "state.msgpack").is_file():
        state = try_import_msgpack(error=True).loads((learner / "state.msgpack").read_bytes(), strict_map_key=False)
    else:
        state = pickle.loads((learner / "state.pkl").read_bytes())
    return int(state.get(WEIGHTS_SEQ_NO, 0))


def _choose(module_ids: list[str], module_id: str | None) -> str:
    if module_id is None and len(module_ids) == 1:
        return module_ids[0]
    if module_id not in module_ids:
        raise ValueError(f"Pass one of {module_ids} as module_id, not {module_id!r}.")
    return module_id


def _for_inference(module: Any, weights: dict[str, Any]) -> Any:
    """A module of our own, as a runner would build it."""
    arguments, keywords = module.get_ctor_args_and_kwargs()
    with torch.random.fork_rng(devices=[]):  # An export must not change the course of a seeded run.
        fresh = type(module)(*arguments, **{**keywords, "inference_only": True})
    fresh.set_state(weights)
    return fresh


def _source(module: Any, env_to_module: Any, module_to_env: Any, module_id: str) -> PolicySource:
    mapping = next((c for c in env_to_module.connectors if isinstance(c, AgentToModuleMapping)), None)
    if mapping is None:
        if env_to_module.observation_space != module.observation_space and not observation_connectors(
            env_to_module, module_to_env
        ):
            # Our runners add this by themselves, and an algorithm with no local runner has not heard of it.
            env_to_module = copy.deepcopy(env_to_module)
            env_to_module.prepend(FLATTEN())
        return PolicySource(module, env_to_module, module_to_env)
    observation_spaces, action_spaces = mapping.input_observation_space, env_to_module.input_action_space
    fitting = [
        agent_id
        for agent_id, space in observation_spaces.items()
        if space == module.observation_space and action_spaces[agent_id] == module.action_space
    ]
    if not fitting:
        raise UnsupportedError(f"no agent of the env has the spaces of module {module_id!r}")
    mapped = [agent_id for agent_id in fitting if _plays(mapping._agent_to_module_mapping_fn, agent_id, module_id)]
    return PolicySource(module, env_to_module, module_to_env, mapped or fitting)


def _plays(mapping: Any, agent_id: AgentId, module_id: str) -> bool:
    """Whether the mapping may give the agent to the module."""
    try:
        return any(mapping(agent_id, MultiAgentEpisode()) == module_id for _ in range(_TRIES))
    except Exception:  # It needs a real episode, or the env declares no agents and these ids are the modules'.
        return True
